"""Tiny random models with vision towers, as mlx-vlm loads them, and a prompt with an image."""

import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from tests.lm.architectures import CONFIGS

IMAGE = 90
_ROPE = {"type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 96,
    "out_hidden_size": 64,
    "num_heads": 1,
    "patch_size": 2,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [],
}
_GEMMA_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "patch_size": 2,
    "pooling_kernel_size": 2,
    "default_output_length": 4,
    "position_embedding_size": 16,
}


def config(name):
    common = {"image_token_id": IMAGE, "vocab_size": 96}
    if name == "llava_next":
        tower = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 2}
        tower |= {"hidden_size": 32, "intermediate_size": 96}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 1}
        return {"model_type": name, "text_config": CONFIGS["llama"], "vision_config": tower}
    if name == "qwen3_vl":
        text = CONFIGS["qwen3"] | {"rope_scaling": {"type": "default", "mrope_section": [6, 5, 5]}}
        tower = _QWEN_TOWER | {"model_type": name}
        return config("qwen3_5") | {"model_type": name, "text_config": text, "vision_config": tower}
    found = CONFIGS[name] | common
    if name.startswith("gemma4"):
        return found | {"vision_config": _GEMMA_TOWER, "audio_config": None}
    rope = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}}
    return found | {
        "text_config": found["text_config"] | rope,
        "vision_config": _QWEN_TOWER | {"model_type": name},
        "vision_start_token_id": IMAGE + 1,
        "video_token_id": IMAGE + 2,
    }


def saved(folder, name, dtype=mx.float32, bits=None):
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    mx.random.seed(0)
    stated = config(name)
    package = get_model_and_args(stated)[0]
    whole = package.ModelConfig.from_dict(json.loads(json.dumps(stated)))
    model = package.Model(update_module_configs(whole, package, stated, ["text", "vision"]))
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model.language_model, 32, bits)
        stated["quantization"] = {"group_size": 32, "bits": bits}
    folder.mkdir(exist_ok=True)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def with_image(name, seed):
    """The tokens, the pixels, and the generator's other keywords, for one of several images."""
    key, rows = mx.random.key(seed), 4 + 4 * seed
    if name.startswith("gemma4"):
        pixels = mx.random.uniform(shape=(1, 3, 8, 8), key=key)
        return mx.array([[1, 2, *[IMAGE] * 4, 5, 6 + seed]]), pixels, {}
    tokens = mx.array([[1, 2, IMAGE + 1, *[IMAGE] * rows, 5, 6]])
    pixels = mx.random.normal((4 * rows, 24), key=key)
    return tokens, pixels, {"image_grid_thw": mx.array([[1, rows, 4]])}
