"""Tiny models, and a winner for each of their products."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.families.family import Family
from autotune.ops.matmul import expression
from autotune.ops.matmul.regions import Region
from autotune.patching import recording
from autotune.workloads import models
from tests import winners

TINY = {
    "model_type": "llama",
    "torch_dtype": "float32",
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
TINY_GPT2 = {
    "model_type": "gpt2",
    "n_ctx": 4096,
    "n_positions": 4096,
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "layer_norm_epsilon": 1e-5,
    "vocab_size": 320,
}
TINY_EXPERTS = TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


def folder(parent, config=TINY, **changes):
    """A model's folder that holds only its config."""
    path = parent / "model"
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config | changes))
    return str(path)


def tiny(parent, packing=None, config=TINY, **changes):
    mx.random.seed(0)
    model, _ = models.build(folder(parent, config, **changes), None, packing)
    mx.eval(model.parameters())
    return model


def adapter(parent, name, layers):
    """A folder with a LoRA adapter of rank 8 for a model's last layers, as mlx-lm saves one."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    (path := parent / "adapter").mkdir()
    settings, (model, _) = {"rank": 8, "scale": 2.0, "dropout": 0.1}, models.build(name, None, None)
    model.freeze()
    linear_to_lora_layers(model, layers, settings)
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(path / "adapters.safetensors"), weights)
    config = {"num_layers": layers, "lora_parameters": settings}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return str(path)


def _why_unsupported(problem, backend):
    return None


def _plan(problem, params, backend):
    return lambda operands: expression.evaluate(problem, operands)


# It covers every problem, groups included, with the results of stock MLX.
PLAIN = Family("plain", frozenset(Region), {}, _why_unsupported, _plan, operation="matmul")


def force_plain(db, monkeypatch, problems):
    monkeypatch.setitem(registry.for_backend(backends.current().name), PLAIN.name, PLAIN)
    winners.store(db, *(winners.made_up(problem, PLAIN.name) for problem in problems))


def counted(call, *arguments):
    """The result of a call, and how many of its products were tuned and were not."""
    read = dispatcher.meter()
    return call(*arguments), recording.totals(read())
