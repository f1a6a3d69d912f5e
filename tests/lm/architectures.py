"""Small configs of popular architectures, each with every kind of layer that the real one has."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import _get_classes

WINDOW = 8
_DENSE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 96,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "norm_topk_prob": True,
}
_LATENT = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LINEAR = {
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 2,
}
_MAMBA = {
    "mamba_num_heads": 2,
    "mamba_head_dim": 32,
    "mamba_proj_bias": False,
    "ssm_state_size": 32,
    "conv_kernel": 4,
    "n_groups": 1,
    "mlp_bias": False,
    "attention_bias": False,
    "layer_norm_epsilon": 1e-5,
    "use_bias": False,
    "use_conv_bias": True,
    "hybrid_override_pattern": "ME*",
    "num_hidden_layers": 3,
    "moe_shared_expert_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
_SLIDING = {"sliding_window": WINDOW, "sliding_window_pattern": 2}
_TYPES = ["sliding_attention", "full_attention"]
_SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _TYPES * 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 96,
}
_GEMMA_3N = {
    "intermediate_size": [128] * 4,
    "rope_local_base_freq": 10000.0,
    "final_logit_softcapping": 30.0,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    "altup_num_inputs": 4,
    "altup_coef_clip": 120.0,
    "altup_correct_scale": True,
    "altup_active_idx": 0,
    "laurel_rank": 32,
}
_GEMMA_4 = {
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "tie_word_embeddings": True,
}
_LLAMA_4 = {
    "num_hidden_layers": 4,
    "attention_bias": False,
    "attention_chunk_size": 16,
    "interleave_moe_layer_step": 1,
    "intermediate_size_mlp": 128,
    "num_experts_per_tok": 1,
    "num_local_experts": 4,
    "rope_scaling": None,
    "use_qk_norm": True,
}


def _flat(kind, *parts):
    return (
        _DENSE
        | {name: value for part in parts for name, value in part.items()}
        | {"model_type": kind}
    )


def _nested(kind, inner, *parts):
    return {"model_type": kind, "vocab_size": 96, "text_config": _flat(inner, *parts)}


CONFIGS = {
    "llama": _flat("llama"),
    "qwen3": _flat("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": _flat("qwen3_moe", _EXPERTS),
    "qwen3_vl": _nested("qwen3_vl", "qwen3_vl_text"),
    "qwen3_next": _flat("qwen3_next", _EXPERTS, _LINEAR),
    "qwen3_5": _nested("qwen3_5", "qwen3_5_text", _LINEAR),
    "qwen3_5_moe": _nested("qwen3_5_moe", "qwen3_5_moe_text", _EXPERTS, _LINEAR),
    "deepseek_v3": _flat("deepseek_v3", _EXPERTS, _LATENT),
    "glm4_moe_lite": _flat("glm4_moe_lite", _EXPERTS, _LATENT),
    "gemma3": _nested("gemma3", "gemma3_text", _SLIDING),
    "gemma3n": _nested("gemma3n", "gemma3n_text", _SLIDING, _SHARED, _GEMMA_3N),
    "gemma4": _nested("gemma4", "gemma4_text", _SLIDING, _GEMMA_4),
    "gemma4_shared": _nested("gemma4", "gemma4_text", _SLIDING, _GEMMA_4, _SHARED),
    "gemma4_moe": _nested(
        "gemma4",
        "gemma4_text",
        _SLIDING,
        _GEMMA_4,
        _EXPERTS,
        {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "gpt_oss": _flat(
        "gpt_oss", _EXPERTS, _SLIDING, {"num_local_experts": 4, "layer_types": _TYPES}
    ),
    "llama4": _nested("llama4", "llama4_text", _LLAMA_4),
    "mistral3": _nested("mistral3", "mistral"),
    "nemotron_h": _flat("nemotron_h", _EXPERTS, _MAMBA),
    # Each of its layers has a list of two caches.
    "falcon_h1": _flat(
        "falcon_h1",
        {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32},
    ),
}


def build(name, dtype=mx.float32, bits=None, **changes):
    mx.random.seed(0)
    config = CONFIGS[name] | changes
    model_class, arguments_class = _get_classes(config)
    model = model_class(arguments_class.from_dict(config))
    model.eval()
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
    mx.eval(model.parameters())
    return model
