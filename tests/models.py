"""Tiny transformers models with random weights, one for each way that families spell the fused steps."""

import copy

import torch
import transformers

VOCABULARY = 128

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BASE = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_GQA = _BASE | {"num_key_value_heads": 2, "head_dim": 16}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_DEEPSEEK = _BASE | _GROUPED_EXPERTS | _LATENT | {"num_key_value_heads": 4}
_DELTA_NET = _GQA | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_KIMI_LINEAR = {**_BASE, **_LATENT, **_QWEN_EXPERTS} | {
    "num_key_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_head_dim": 16,
    "linear_num_heads": 2,
}
_MULTIMODAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
_DEEPSEEK_V4 = _BASE | {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
    "sliding_window": 8,
    "o_groups": 2,
    "o_lora_rank": 16,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "index_n_heads": 32,  # With few, scores often tie at zero, and torch.topk has no rule for ties.
    "index_head_dim": 16,
    "index_topk": 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_GRANITE_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 96}
_NEMOTRON_H = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
}
_MAMBA_2 = {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2}
_INDEXED = _DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 4}
_GEMMA_4 = {"global_head_dim": 512, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
_GPT = _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}

CONFIGS = {
    "llama": _GQA,
    "qwen3": _GQA,
    "gemma2": _GQA | _SLIDING | {"query_pre_attn_scalar": 16},
    "gemma4_text": _GQA | _SLIDING | _GEMMA_4,
    "gpt_oss": _GQA | _SLIDING | _LOCAL_EXPERTS | {"max_position_embeddings": 131072},
    "mixtral": _GQA | _LOCAL_EXPERTS,
    "qwen3_moe": _GQA | _QWEN_EXPERTS | {"norm_topk_prob": True},
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": _DEEPSEEK_V4,
    "qwen3_5_text": _DELTA_NET | {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT | {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT,
    "kimi_linear": _KIMI_LINEAR,
    "granitemoehybrid": _BASE | _MAMBA | _GRANITE_HYBRID | {"num_key_value_heads": 2, "num_local_experts": 0},
    "nemotron_h": {name: size for name, size in _GQA.items() if name != "num_hidden_layers"} | _NEMOTRON_H,
    "falcon_h1": _GQA | _MAMBA | {"mamba_d_ssm": 128},
    "mamba2": _TOKENS | _MAMBA_2 | {"chunk_size": 16},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 8},
    "gpt_neox": _BASE,
    "cohere": _GQA,
    "bloom": _TOKENS | {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "bert": _BASE,
}
INDEXED = ("deepseek_v32", "glm_moe_dsa")
# Only the newest transformers has it, so tests add it to `CONFIGS` for themselves.
QWEN4 = CONFIGS["qwen3_5_text"] | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}


def tiny_model(family, *, attention=None, experts=None, dtype=torch.float32, device="cpu", **overrides):
    """A two-layer model in eval mode. `attention` and `experts` name transformers' implementations."""
    settings = copy.deepcopy(CONFIGS[family] | overrides)
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][: settings["num_hidden_layers"]]
    config = transformers.AutoConfig.for_model(family, **settings)
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    implementations = {"attn_implementation": attention, "experts_implementation": experts}
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype, **{key: name for key, name in implementations.items() if name})
    _perturb(model)
    return model.to(device).eval()


@torch.no_grad()
def _perturb(model):
    """Fresh models have unit gains, zero biases and near-uniform attention, which would hide many mistakes."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
        elif name.endswith("tid2eid"):  # DeepSeek-V4's table of experts by token
            buffer.copy_(torch.rand(len(buffer), model.config.n_routed_experts).argsort()[:, : buffer.shape[1]])


def padded_batch(batch=2, length=19, device="cpu"):
    """Model arguments for random tokens, the last sequence padded on the right."""
    generator = torch.Generator().manual_seed(length)
    input_ids = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[-1, length - length // 4 :] = 0
    return {"input_ids": input_ids.to(device), "attention_mask": attention_mask.to(device)}
