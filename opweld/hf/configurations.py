"""Models that every command can build with random weights and no download.

Each has the widths of the published model; "8L" means that it keeps 8 layers, and "16E" 16 experts.
Whatever is not given is transformers' default for the model type.
"""

from typing import Any


def _llama3(rope_factor: float, **sizes: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 128256,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        **sizes,
    }


_DEEPSEEK_V3 = {
    "num_hidden_layers": 2,
    "n_routed_experts": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
}

CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "llama-1b": _llama3(32.0, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True),
    "llama-8b-8L": _llama3(8.0, hidden_size=4096, intermediate_size=14336, num_hidden_layers=8),
    "llama-8b": _llama3(8.0, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b-4L": {"model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b-4L": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
    "qwen3.5-9b-4L": {"model_type": "qwen3_5_text", "num_hidden_layers": 4},
    "deepseek-v3-2L-16E": {"model_type": "deepseek_v3", **_DEEPSEEK_V3},
    "deepseek-v3.2-2L-16E": {"model_type": "deepseek_v32", **_DEEPSEEK_V3},
    "deepseek-v4-4L-16E": {"model_type": "deepseek_v4", "num_hidden_layers": 4, "n_routed_experts": 16},
    "granite4-h-4L": {
        "model_type": "granitemoehybrid",
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "layer_types": ["mamba"] * 3 + ["attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 8192,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "num_key_value_heads": 8,
    },
    "kimi-linear-4L-16E": {
        "model_type": "kimi_linear",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_experts": 16,
    },
    "bert-base": {"model_type": "bert"},
    "modernbert-9L": {"model_type": "modernbert", "num_hidden_layers": 9},
}

# These take no tokens, so only the benchmarks can make up their inputs.
VISION_CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "vit-l-8L": {
        "model_type": "vit",
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}
SPEECH_CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "whisper-turbo": {
        "model_type": "whisper",
        "vocab_size": 51866,
        "num_mel_bins": 128,
        "d_model": 1280,
        "encoder_layers": 32,
        "decoder_layers": 4,
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 20),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 5120),
    },
}
VISION_LANGUAGE_CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "qwen3-vl-8b-4L": {
        "model_type": "qwen3_vl",
        "text_config": {"num_hidden_layers": 4, "intermediate_size": 12288, "num_key_value_heads": 8},
        "vision_config": {"depth": 4, "out_hidden_size": 4096, "deepstack_visual_indexes": [0, 1, 2]},
    },
}
# Each is a class of diffusers, and what differs from its defaults.
DIFFUSION_CONFIGURATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux-6L": ("FluxTransformer2DModel", {"num_layers": 2, "num_single_layers": 4}),
    "wan-3L": ("WanTransformer3DModel", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 3}),
}
