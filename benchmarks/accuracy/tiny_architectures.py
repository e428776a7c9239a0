"""Tiny versions of the architectures of transformers, timm and diffusers, with random weights, and a call for each."""

import copy
from typing import Any

import torch
import transformers

from opweld.benchmarks.accuracy import tiny_diffusers, tiny_timm, tiny_vision_language

_MODEL_TYPES = {
    "decoder": (
        "bloom codegen cohere cohere2 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj"
        " granite llama mistral mpt nemotron olmo olmo2 opt phi phi3 qwen2 qwen3 qwen3_5_text stablelm starcoder2"
        " bamba falcon_h1 granitemoehybrid mamba2 nemotron_h"
    ),
    "MoE decoder": (
        "deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe llama4_text mixtral olmoe phimoe qwen2_moe qwen3_moe"
        " deepseek_v2 deepseek_v32 glm4_moe_lite glm_moe_dsa kimi_linear"
    ),
    "encoder": "albert bert deberta-v2 distilbert electra esm modernbert mpnet roberta roformer",
    "encoder-decoder": "bart m2m_100 marian pegasus switch_transformers t5 t5gemma",
    "vision": "beit clip_vision_model convnext dinov2 dinov3_vit segformer siglip_vision_model swin swinv2 vit",
    "vision-language": " ".join(tiny_vision_language.MODELS),
    "speech": "audio-spectrogram-transformer hubert moonshine speech_to_text wav2vec2 wavlm whisper",
}
if "qwen4_text" in transformers.CONFIG_MAPPING:
    _MODEL_TYPES["decoder"] += " qwen4_text"
GROUPS = {name: group for group, names in _MODEL_TYPES.items() for name in names.split()}
"""By transformers' `model_type`, or by `library/name`."""
GROUPS |= {f"timm/{name}": "vision" for name in tiny_timm.MODELS}
GROUPS |= {f"diffusers/{name}": "diffusion" for name in tiny_diffusers.MODELS}

_BATCH, _TOKENS, _TARGET_TOKENS, _VOCABULARY, _PIXELS, _FRAMES, _MELS, _SAMPLES = 2, 19, 11, 128, 32, 40, 16, 2000

# Each size under all the names that configurations have for it.
_SIZES = {
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim": 64,
    "intermediate_size intermediate_size_mlp d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim": 96,
    "moe_intermediate_size shared_expert_intermediate_size": 32,
    "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "encoder_num_hidden_layers decoder_num_hidden_layers": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "encoder_num_attention_heads decoder_num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_kv query_pre_attn_scalar": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "sliding_window window_size local_attention attention_chunk_size rotary_dim patch_size": 8,
    "vocab_size decoder_vocab_size": _VOCABULARY,
    "image_size": _PIXELS,
    "num_mel_bins input_feat_per_channel": _MELS,
    "pad_token_id": 0,
    "bos_token_id cls_token_id decoder_start_token_id": 1,
    "eos_token_id sep_token_id": 2,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names.split()}

_LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
_SWIN = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "patch_size": 4, "window_size": 4, "num_layers": 2}
_WAVE = {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}
_T5_GEMMA = {name: _SMALL[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")} | {
    name: _SMALL[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window")
}
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 0, "shared_intermediate_size": 96},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "cohere2": _LOCAL_THEN_GLOBAL,
    "gemma3_text": _LOCAL_THEN_GLOBAL,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "glm4_moe_lite": _LATENT,
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "esm": {"vocab_size": _VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5gemma": {"encoder": _T5_GEMMA, "decoder": _T5_GEMMA},
    **tiny_vision_language.MODELS,
    "beit": {"use_relative_position_bias": True},
    "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "patch_size": 4},
    "segformer": {"hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4, "num_attention_heads": [1, 1, 2, 2]},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "audio-spectrogram-transformer": {"max_length": _FRAMES},
    "hubert": _WAVE,
    "wav2vec2": _WAVE,
    "wavlm": _WAVE,
    "speech_to_text": {"conv_channels": 32},
    "whisper": {"max_source_positions": _FRAMES // 2},
}
# With few heads, an indexer's scores often tie at zero, and torch.topk has no rule for ties.
_INDEXED = _SETTINGS["deepseek_v3"] | {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 4}
_SETTINGS |= dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), _INDEXED)
_SETTINGS["qwen4_text"] = _SETTINGS["qwen3_5_text"] | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_head_dim": 32,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# Speech models take a waveform, unless they are listed here.
_SPECTROGRAMS = {
    "audio-spectrogram-transformer": (_FRAMES, _MELS),
    "speech_to_text": (_FRAMES, _MELS),
    "whisper": (_MELS, _FRAMES),
}


class NoSuchAttention(Exception):
    """The library does not offer this implementation of attention for the architecture."""


def library_of(name: str) -> str:
    return name.rpartition("/")[0] or "transformers"


def tiny_model(name: str, attention: str) -> Any:
    """The model without a head, in float32 and in eval mode."""
    build = {"transformers": _from_transformers, "timm": tiny_timm.build, "diffusers": tiny_diffusers.build}
    torch.manual_seed(0)
    model = build[library_of(name)](name.rpartition("/")[2], attention)
    if model is None:
        raise NoSuchAttention
    # Unit gains, zero biases and near-uniform attention would hide many mistakes.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def _from_transformers(name: str, attention: str) -> Any:
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for key, size in _SMALL.items() if isinstance(defaults.get(key), int)}
    config = transformers.AutoConfig.for_model(name, **sizes | copy.deepcopy(_SETTINGS.get(name, {})))
    try:
        return transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=torch.float32)
    except ValueError as refusal:
        if "scaled_dot_product_attention" in str(refusal):
            return None
        raise


def inputs_for(name: str, model: Any) -> dict[str, Any]:
    """A batch of two. If it is text, the second sequence is padded."""
    torch.manual_seed(1)
    if library_of(name) != "transformers":
        library = tiny_timm if library_of(name) == "timm" else tiny_diffusers
        return library.inputs_for(name.rpartition("/")[2], _BATCH)
    if GROUPS[name] == "vision":
        return {"pixel_values": torch.randn(_BATCH, 3, _PIXELS, _PIXELS)}
    if GROUPS[name] == "vision-language":
        return tiny_vision_language.prompts_for(model.config, [[(3, 4), (2, 2)], [(2, 3)]]) | {"use_cache": False}
    if GROUPS[name] == "speech":
        inputs = {model.main_input_name: torch.randn(_BATCH, *_SPECTROGRAMS.get(name, (_SAMPLES,)))}
    else:
        shown = torch.arange(_TOKENS) < torch.tensor([[_TOKENS], [_TOKENS - 4]])
        inputs = {"input_ids": torch.randint(3, _VOCABULARY, shown.shape), "attention_mask": shown.long()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, _VOCABULARY, (_BATCH, _TARGET_TOKENS))
    return inputs
