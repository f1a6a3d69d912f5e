"""Builds each of mlx-lm's architectures small, by giving its config's fields small values."""

import dataclasses
import importlib
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map

from tests.lm.architectures import CONFIGS

# By value, the fields that take it.
_SIZES = {
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts
        num_shared_experts decoder_sparse_step moe_layer_freq interleave_moe_layer_step""",
    2: """num_attention_heads n_head n_heads num_heads num_key_value_heads n_kv_heads num_kv_heads
        num_experts_per_tok top_k moe_topk moe_k mamba_num_heads mamba_n_heads linear_num_key_heads
        linear_num_value_heads full_attention_interval sliding_window_pattern index_n_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers num_experts num_local_experts conv_kernel
        n_routed_experts moe_num_experts linear_conv_kernel_dim mamba_d_conv time_step_rank""",
    16: "qk_rope_head_dim qk_nope_head_dim sliding_window",
    32: """head_dim v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size mamba_head_dim
        shared_expert_intermediate_size moe_shared_expert_intermediate_size state_size mamba_d_head
        ssm_state_size mamba_d_state linear_key_head_dim linear_value_head_dim index_head_dim""",
    64: """hidden_size n_embd d_model model_dim hidden_dim dim intermediate_size n_inner
        ffn_hidden_size mamba_d_ssm""",
    96: "vocab_size vocab_size_per_layer_input embedding_size",
    512: "max_position_embeddings n_positions n_ctx original_max_position_embeddings index_topk",
}
SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
SMALL |= {"partial_rotary_factor": 0.5, "rotary_pct": 0.5, "rotary_dim": 16, "kv_channels": 32}
SMALL |= {"time_step_limit": (0.0, 1e3), "share_expert_dim": 32, "num_experts_per_token": 2}
SMALL |= dict.fromkeys(("dense_intermediate_size", "shared_intermediate_size", "block_dim"), 64)
SMALL |= dict.fromkeys(("moe_top_k", "n_shared_head", "num_dense_layers"), 2)
# For a field that has no default, by its type or its name.
_REQUIRED = {"bool": False, "float": 1e-2, "int": 2, "List": [], "list": []}
_MIXED = ["sliding_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4, "rope_theta": 1e4}
_NAMED = {"rope_theta": 1e4, "routed_scaling_factor": 1.0, "layer_types": _MIXED}
_NAMED |= {"rope_parameters": _ROPE, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_BY_LAYER = {"rope_parameters": dict.fromkeys(_MIXED, _ROPE), "layer_types": _MIXED}
_SCALED = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}}
_DELTA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 2, "head_dim": 32}
_DELTA["short_conv_kernel_size"] = 4
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3, "block_ff_dim": 64}
_LONGCAT = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"}
_BLOCK = {"attention": {"n_heads_in_group": 1}, "ffn": {"ffn_mult": 1.0}}
_OWN = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": _YARN},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {"rope_scaling": {"alpha": 2.0, "factor": 1.0, "type": "dynamic"}},
    "jamba": {"attn_layer_offset": 1, "expert_layer_offset": 1},
    "kimi_k3": {"linear_attn_config": _DELTA},
    "kimi_linear": {"linear_attn_config": _DELTA},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama4_text": {"no_rope_layers": [True, False] * 2},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mellum": _BY_LAYER,
    "mimo_v2_flash": {"moe_layer_freq": [0, 1] * 2, "hybrid_layer_pattern": [0, 1] * 2}
    | {"swa_head_dim": 32, "swa_v_head_dim": 32, "sliding_window_size": 4},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 512}},
    "minimax_m3_vl": {"moe_layer_freq": [0, 1] * 2},
    "ministral3": _SCALED,
    "mistral4": _SCALED,
    "muse_spark": {"layer_rope_theta": [1e4] * 4, "moe_hidden_size": 32, "num_shared_experts": 0},
    "nemotron-nas": {"block_configs": [_BLOCK] * 4},
    "openelm": {"num_query_heads": [2, 2], "num_kv_heads": [1, 1], "ffn_multipliers": [1, 1]},
    # It bans some tokens by their numbers.
    "phi3small": {"vocab_size": 100352},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 16},
    "spark2_5": _BY_LAYER,
}
# The text models that these wrap.
_INNER = {"lfm2-vl": "lfm2", "qwen3_vl_moe": "qwen3_moe", "muse_spark": "muse_spark"}


def names():
    files = sorted(Path(mlx_lm.models.__path__[0]).glob("*.py"))
    # OLMo's file needs a package of its own.
    return [f.stem for f in files if "\nclass Model(" in f.read_text() and f.stem != "olmo"]


def _module(name):
    return importlib.import_module(f"mlx_lm.models.{name}")


def _config(name, inner=False):
    module = _module(name)
    found = {"model_type": name}
    kind = getattr(module, "TextArgs", module.ModelArgs) if inner else module.ModelArgs
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        spelled = getattr(field.type, "__name__", str(field.type))
        if field.name in SMALL:
            found[field.name] = SMALL[field.name]
        elif field.name == "text_config":
            plain = CONFIGS["llama"] | SMALL | _OWN.get(name, {}) | {"model_type": "llama"}
            found[field.name] = _config(_INNER[name], True) if name in _INNER else plain
        elif required and field.name != "model_type":
            found[field.name] = _NAMED.get(field.name, _REQUIRED.get(spelled))
    return found | _OWN.get(name, {})


def build(name):
    mx.random.seed(0)
    module = _module(name)
    config = CONFIGS.get(name) or _config(name)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.eval()
    # Some weights are built as zeros, which would hide whatever they multiply.
    model.update(tree_map(_varied, model.parameters()))
    mx.eval(model.parameters())
    return model


def _varied(weight):
    floating = mx.issubdtype(weight.dtype, mx.floating)
    return (
        weight + (mx.random.normal(weight.shape) / 20).astype(weight.dtype) if floating else weight
    )
