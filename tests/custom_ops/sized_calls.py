"""A call of each op for any number of sequences and of tokens. Its sequences do not affect one another."""

import functools

import torch

from opweld import QuantizedWeight

WIDTH, HEADS, EXPERTS = 256, 2, 4


@functools.cache
def _packed(*shape):
    generator = torch.Generator().manual_seed(0)
    return QuantizedWeight.quantize(torch.randn(shape, generator=generator).div(16).bfloat16(), "int4")


def sized_call(name, batch, tokens, device):
    """The leading arguments, by position. An op with no independent sequences takes no notice of `batch`."""

    def floats(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=device)

    def integers(*shape, below, dtype=torch.int32):
        return torch.randint(below, shape, device=device).to(dtype)

    def lengths(count=batch):
        return torch.full((count,), tokens, device=device)

    def rows(*shape, **options):
        return floats(batch * tokens, *(shape or [WIDTH]), **options)

    def per_sample():
        return floats(batch, 1, WIDTH)

    def heads(length=tokens):
        return floats(batch, HEADS, length, 64)

    def weight(*shape):
        return floats(*(shape or (WIDTH, WIDTH))) / 16

    def packed(*shape):
        return _packed(*(shape or (WIDTH, WIDTH))).data.to(device)

    def scaled(values):
        return (values.float() * 64).to(torch.float8_e4m3fn), values[..., :1].float().abs() / 64

    def scaled_layers(count):
        return *scaled(rows()), *(each for _ in range(count) for each in scaled(weight()))

    def latent(size):
        return floats(batch, tokens, 1, size)

    def fp8_rows():
        return integers(batch, tokens, 1, 640, below=126, dtype=torch.uint8)

    def choices():
        return rows(2), integers(batch * tokens, 2, below=EXPERTS)

    def delta():
        q, k, v = (floats(batch, tokens, HEADS, 64) / 8 for _ in "qkv")
        return q, k, v, -floats(batch, tokens, HEADS).abs(), floats(batch, tokens, HEADS).sigmoid()

    def ssm(batch=batch, tokens=tokens):
        x, B, C = (floats(batch, tokens, count, 64) / 4 for count in (HEADS, 1, 1))
        return x, floats(batch, tokens, HEADS).abs(), -floats(HEADS).abs(), B, C

    def ssm_step():
        x, dt, _, B, C = (each[:, 0] if each.dim() > 1 else each for each in ssm(tokens=1))
        return x, dt[..., None].expand_as(x), -floats(HEADS, 64, 64).abs(), B, C, floats(batch, HEADS, 64, 64)

    def gating():
        return rows(), weight(16, WIDTH), weight(16, WIDTH), floats(16), floats(16)

    def indexer(dtype):
        """Small integers make every score exact."""
        q, k = (integers(batch, tokens, count, 128, below=4, dtype=dtype) for count in (16, 1))
        return q, k, integers(batch, tokens, 16, below=4, dtype=torch.bfloat16)

    def indexer_scales():
        return [integers(batch, tokens, count, below=3, dtype=torch.float32) for count in (16, 1)]

    def marlin(strip, scale_dtype):
        words = integers(batch, WIDTH // 16, WIDTH // strip, 64, below=2**31 - 1)
        return floats(batch, tokens, WIDTH), words, floats(batch, 1, WIDTH, dtype=scale_dtype) / 256

    def slots():
        """Every sequence but the last is skipped."""
        return torch.arange(batch * tokens, device=device) - (batch - 1) * tokens

    def experts():
        return rows(), weight(EXPERTS, 2 * WIDTH, WIDTH), weight(EXPERTS, WIDTH, WIDTH), *choices()

    def caches():
        return heads(), heads(), integers(batch, below=1), None, None, None

    def compressor():
        tables = floats(2, batch, -(-tokens // 4), 16, dtype=torch.float32)
        layer = (weight(64, WIDTH), weight(64, WIDTH), None, floats(4, 64, dtype=torch.float32), floats(64))
        return floats(batch, tokens, WIDTH), *layer, *tables, None, None, None, None, 16

    def sampling():
        share, seeds = rows(1).float().sigmoid()[:, 0], integers(batch * tokens, below=WIDTH, dtype=torch.int64)
        return rows(), share, seeds, share, None, seeds, seeds, None, None, None

    def typhoon():
        prefix = (floats(tokens, HEADS, 48), floats(tokens, HEADS, 32))
        layer = (weight(HEADS, 32, 128), weight(HEADS, 32, 128))
        return floats(batch, HEADS, 48), *prefix, latent(128), latent(16), *layer, lengths(batch + 1), 0.1

    layout, flat = _packed(WIDTH, WIDTH).layout, (tokens, WIDTH)
    makers = {
        "flash_attention": lambda: (heads(), heads(), heads()),
        "varlen_attention": lambda: (*floats(3, tokens, HEADS, 64).transpose(1, 2), lengths(2).cumsum(0) - tokens),
        "summarize_mask": lambda: (integers(batch, 1, tokens, tokens, below=2, dtype=torch.bool), tokens, tokens),
        "blitz_sparse_attention": lambda: (heads(), heads(), heads(), None, 0.1),
        "cache_attention": lambda: (heads(1), heads(), heads(), lengths()),
        "paged_attention": lambda: (
            rows(HEADS, 64), heads(4), heads(4), lengths(batch + 1).cumsum(0) - tokens, lengths(),
            integers(tokens, below=1), integers(batch, below=1),
        ),
        "kv_cache_append": lambda: (heads(), heads(), *caches()),
        "rope_cache_append": lambda: (heads(), heads(), heads(), floats(tokens, 32), floats(tokens, 32), *caches()),
        "rope_cache_attention": lambda: (
            *floats(3, batch, HEADS, 1, 64), floats(1, 32), floats(1, 32), *caches()[:3], "half", None, None, None,
            1e-6, 0.0, lengths(),
        ),
        "merge_attention_states": lambda: tuple(x for _ in "ab" for x in (heads(), floats(batch, HEADS, tokens))),
        "compressor": compressor,
        "causal_conv1d": lambda: (floats(batch, tokens, WIDTH).mT, floats(WIDTH, 4)),
        "causal_conv1d_update": lambda: (floats(batch, tokens, WIDTH).mT, floats(batch, WIDTH, 4), floats(WIDTH, 4)),
        "linear_cross_entropy_forward": lambda: (rows(), weight(), integers(batch * tokens, below=WIDTH)),
        "linear_log_probs_forward": lambda: (rows(), weight(), integers(batch * tokens, below=WIDTH)),
        "linear_kl_div_forward": lambda: (rows(), weight(), rows(), weight()),
        "chunk_gated_delta_rule": delta,
        "recurrent_gated_delta_rule": delta,
        "gated_delta_update": lambda: (*delta(), floats(batch, HEADS, 64, 64)),
        "ssm_chunk_scan": ssm,
        "ssm_varlen_update": lambda: (
            *ssm(1, batch * tokens), floats(batch, HEADS, 64, 64), lengths(batch + 1).cumsum(0) - tokens,
        ),
        "selective_state_update": ssm_step,
        "moe_pack": lambda: (floats(*flat), floats(tokens, 2), integers(tokens, 2, below=EXPERTS), EXPERTS, 2),
        "moe_reduce": lambda: (floats(*flat), torch.arange(tokens, device=device)[:, None]),
        "add": lambda: (rows(), floats(WIDTH)),
        "activation": lambda: (rows(), "gelu"),
        "transpose": lambda: (rows(),),
        "embedding": lambda: (integers(batch, tokens, below=WIDTH), weight()),
        "gdn_gating_proj": gating,
        "gdn_norm_gating_proj": lambda: (*gating(), floats(WIDTH), 1e-6),
        "gated_activation": lambda: (rows(), rows()),
        "hyper_connection": lambda: (rows(4, 64), weight(24, WIDTH), floats(24), floats(3)),
        "hyper_head": lambda: (rows(4, 64), weight(4, WIDTH), floats(4), floats(1)),
        "hyper_mix": lambda: (rows(4, 64), rows(64), rows(4), rows(4, 4)),
        "lightning_indexer": lambda: (*indexer(torch.bfloat16), None, None, None, None, 16),
        "quant_lightning_indexer": lambda: (*indexer(torch.int8), *indexer_scales(), None, None, None, None, 16),
        "quant_lightning_indexer_metadata": lambda: (lengths(1), tokens),
        "indexer_topk": lambda: (*(x.squeeze(2) for x in indexer(torch.bfloat16)), min(tokens, 16)),
        "indexer_quantize": lambda: (rows(128), torch.int8),
        "indexer_compress_epilog": lambda: (
            rows(128), integers(1, tokens, 1, 128, below=1, dtype=torch.int8), floats(1, tokens, 1).float(), slots()
        ),
        "fused_linear": lambda: (rows(), weight()),
        "fused_qkv": lambda: (rows(), weight(), weight()),
        "fused_gate_up": lambda: (rows(), weight(), weight()),
        "linear_swiglu": lambda: (rows(), weight()),
        "marlin_w4a16": lambda: (*marlin(32, torch.bfloat16), None),
        "marlin_w8a16": lambda: marlin(16, torch.float32),
        "matmul": lambda: (rows(), weight()),
        "moe_route": lambda: (rows(), 8),
        "moe_sort": lambda: (integers(tokens, 2, below=EXPERTS), EXPERTS),
        "group_gemm": lambda: (floats(*flat), weight(EXPERTS, WIDTH, WIDTH), lengths(EXPERTS) // EXPERTS),
        "moe_combine": lambda: (floats(2 * batch * tokens, WIDTH), rows(2)),
        "fused_moe": experts,
        "fused_moe_step": experts,
        "nms_padded": lambda: (floats(tokens, 4), floats(tokens), 0.5),
        "rms_norm": lambda: (rows(), floats(WIDTH), 1e-6),
        "add_rms_norm": lambda: (rows(), rows(), floats(WIDTH), 1e-6),
        "layer_norm": lambda: (rows(), [WIDTH], floats(WIDTH), floats(WIDTH)),
        "add_layer_norm": lambda: (rows(), rows(), [WIDTH], floats(WIDTH), floats(WIDTH)),
        "gated_rms_norm": lambda: (rows(), rows(), floats(WIDTH), 1e-6),
        "modulated_norm": lambda: (floats(batch, tokens, WIDTH), per_sample(), per_sample(), 1e-6),
        "add_modulated_norm": lambda: (
            floats(batch, tokens, WIDTH), floats(batch, tokens, WIDTH), per_sample(), per_sample(), per_sample(), 1e-6
        ),
        "dequantize": lambda: (packed(), layout, WIDTH, WIDTH, torch.bfloat16),
        "quantized_linear": lambda: (rows(), packed(), layout, WIDTH),
        "quantized_qkv": lambda: (rows(), packed(), packed(), None, layout, [WIDTH, WIDTH]),
        "quantized_gate_up": lambda: (rows(), packed(), packed(), layout, WIDTH),
        "quantized_group_gemm": lambda: (
            floats(*flat), packed(EXPERTS, WIDTH, WIDTH), layout, WIDTH, lengths(EXPERTS) // EXPERTS
        ),
        "quantized_moe": lambda: (
            rows(), packed(EXPERTS, 2 * WIDTH, WIDTH), packed(EXPERTS, WIDTH, WIDTH), layout, layout, WIDTH, *choices()
        ),
        "quantize_rows": lambda: (rows(), "fp8"),
        "norm_quantize": lambda: (rows(), "fp8-block128", 1e-6, False, floats(WIDTH)),
        "quantize_blocks": lambda: (floats(batch, tokens, WIDTH), 1, 128),
        "scaled_linear": lambda: (*scaled_layers(1), torch.bfloat16),
        "scaled_qkv": lambda: (*scaled_layers(3), torch.bfloat16),
        "scaled_gate_up": lambda: (*scaled_layers(2), torch.bfloat16),
        "scaled_linear_quantize": lambda: (*scaled_layers(2), torch.bfloat16, None, None, "silu"),
        "scaled_group_gemm": lambda: (
            *scaled(floats(*flat)), *scaled(weight(EXPERTS, WIDTH, WIDTH)), lengths(EXPERTS) // EXPERTS, torch.bfloat16
        ),
        "lora_linear": lambda: (rows(), weight(), None, weight(16, WIDTH), weight(WIDTH, 16)),
        "gated_mlp": lambda: (rows(), weight(), weight(), weight()),
        "fp8_linear_forward": lambda: (rows(), weight()),
        "fp8_moe_forward": experts,
        "sum": lambda: (rows(), [1]),
        "dot": lambda: (floats(tokens), floats(tokens)),
        "rope": lambda: (heads(), heads(), floats(batch, tokens, 32), floats(batch, tokens, 32)),
        "qk_norm_rope": lambda: (
            heads(), heads(), floats(batch, tokens, 32), floats(batch, tokens, 32), floats(64), floats(64), 1e-6
        ),
        "softmax": lambda: (rows(),),
        "sparse_attn_sharedkv": lambda: (floats(batch, tokens, 16, 512), latent(512)),
        "sparse_mla": lambda: (
            floats(batch, tokens, 16, 128), floats(batch, tokens, 16, 16), latent(128), latent(16),
            integers(batch, tokens, 1, 16, below=max(tokens, 1)), 0.1,
        ),
        "kv_quant_sparse_attn_sharedkv": lambda: (floats(batch, 1, 16, 512), fp8_rows()),
        "mla_decode": lambda: (floats(batch, 16, 512), floats(batch, 16, 64), latent(512), latent(64), 0.04),
        "sparse_attn_sharedkv_metadata": lambda: (lengths(1), tokens, 64),
        "kv_quant_sparse_attn_sharedkv_metadata": lambda: (lengths(1), tokens, 64),
        "kv_compress_epilog": lambda: (rows(512), integers(1, tokens, 1, 640, below=1, dtype=torch.uint8), slots()),
        "accept_drafts": lambda: (rows(2, WIDTH), integers(batch * tokens, 1, below=WIDTH), rows(2).float().sigmoid()),
        "sample_tokens": sampling,
        "warp_logits": lambda: (rows(), 0.7, 20, 0.9, 0.01, 1.1, integers(batch * tokens, 3, below=WIDTH)),
        "typhoon_mla": typhoon,
        "paged_mla": lambda: (
            rows(HEADS, 48), floats(batch, 1, 4, 128), floats(batch, 1, 4, 16), weight(HEADS, 32, 128),
            weight(HEADS, 32, 128), lengths(batch + 1).cumsum(0) - tokens, lengths(), integers(tokens, below=1),
            integers(batch, below=1), 0.1,
        ),
    }  # fmt: skip
    return makers[name]()
