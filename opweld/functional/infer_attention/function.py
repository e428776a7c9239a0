"""The public function, and its choice of op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.flash import MAX_HEAD_SIZE
from opweld.fake_impls.kv_cache import capacity_of
from opweld.functional.flash_attn import mark_empty_rows
from opweld.functional.infer_attention.layouts import LAYOUTS, heads_first, laid_out, pages_of
from opweld.functional.infer_attention.lengths import Lengths, per_sequence, running_totals
from opweld.functional.infer_attention.masking import UNBOUNDED, band_options, dense_mask, own_mask
from opweld.functional.packed_queries import attend_to_pages

_ops = torch.ops.opweld

# Up to here flash_attention has one tile of queries for each head, and cannot split the keys to fill the GPU.
_FEW_QUERIES = 16

# The original's other keywords, by the feature that each belongs to.
_UNSUPPORTED = {
    "quantisation": (
        *("dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2"),
        *("antiquant_scale", "antiquant_offset", "antiquant_mode", "key_rope_antiquant_scale"),
        *("key_antiquant_scale", "key_antiquant_offset", "key_antiquant_mode"),
        *("value_antiquant_scale", "value_antiquant_offset", "value_antiquant_mode"),
    ),
    "left padding": ("query_padding_size", "kv_padding_size"),
    "a shared prefix": ("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
}
_FEATURE_OF = {name: feature for feature, names in _UNSUPPORTED.items() for name in names}


class _Operands(NamedTuple):
    """In the ops' layouts."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_rope: Tensor | None
    k_rope: Tensor | None
    block_table: Tensor | None


def fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths | None = None,
    actual_seq_lengths_kv: Lengths | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    **unsupported: Any,
) -> tuple[Tensor, Tensor]:
    """Attention for inference, with the arguments of torch_npu's `npu_fused_infer_attention_score`.

    Scores are `scale * (q . k + query_rope . key_rope) + pse_shift`. Note that `scale` is 1.0 by default, and that True
    in `atten_mask` hides a key. Heads have up to 512 channels and 128 more for RoPE, or 256 in all if they are varlen
    and not paged.

    With query i at `p = i + keys - queries`, each `sparse_mode` shows it key j if:

    - 0: `atten_mask`, if any, allows it. With a mask and more than one query, also
      `i - pre_tokens <= j <= i + next_tokens`.
    - 1: `atten_mask` allows it.
    - 2: `j <= i`.
    - 3: `j <= p`.
    - 4: `p - pre_tokens <= j <= p + next_tokens`.

    Modes 2 to 4 hold for a single query too, where torch_npu may drop them.

    Args:
        query, key, value: One tensor each, in `input_layout`. Lists of tensors raise.
        pse_shift: [B or 1, N, S, keys], or larger. It raises with a varlen layout, as does a dense `atten_mask`.
        atten_mask: bool, int8 or uint8: [S, keys], [B, S, keys] or [B, 1, S, keys], and [B, keys] where S is 1. It may
            be larger than needed. In modes 2 to 4 it is None or the 2048 x 2048 template, which is not read.
        actual_seq_lengths, actual_seq_lengths_kv: Each sequence's length, or one for all. For varlen tensors they are
            running totals, with no leading 0. Paged keys always have plain lengths. A list is checked, and copied to
            the device in each call, so give tensors to capture a CUDA graph.
        block_table, block_size: Key and value are [pages, block_size, H] or [pages, N, block_size, D], whatever the
            layout.
        query_rope, key_rope: Further channels of query and key, laid out as those are.
        num_heads, num_key_value_heads: N, and the key heads, where 0 stands for N.
        pre_tokens, next_tokens: One that is negative, or would hide keys in a mode that does not use it, raises.
        input_layout: "BSH", "BSND", "BNSD", or the varlen "TND" and "NTD". "BNSD_BSND", "BSH_NBSD", "BSND_NBSD",
            "BNSD_NBSD", "TND_NTD" and "NTD_TND" name the output's layout second.
        inner_precise: 0 to 3 all give float32 sums.
        unsupported: The original's arguments for quantisation, left padding and a shared prefix, which raise if set.

    Returns:
        `(output, lse)`. With `softmax_lse_flag` the log-sum-exp is [B, N, S, 1], or varlen [T, N, 1], and otherwise a
        single 0. A row that sees no key, or lies past its sequence's length, gives zeros and `+inf`.
    """
    checks = Checks("fused_infer_attention_score", query.device)
    _check_left_out(checks, unsupported)
    checks.choice("input_layout", input_layout, LAYOUTS)
    # Every setting allows what the kernels do: sums in float32, and zeros for a row that sees no key.
    checks.between("inner_precise", inner_precise, 0, 3)
    layouts = input_layout.split("_")
    heads = (num_heads, num_key_value_heads or num_heads)
    operands = _operands(checks, query, key, value, query_rope, key_rope, block_table, layouts[0], heads, block_size)
    if block_table is not None and actual_seq_lengths_kv is None:
        raise checks.refuse("actual_seq_lengths_kv", None, "given along with a block_table")

    q_len = operands.q.shape[-2]
    k_len = operands.k.shape[-2] if block_table is None else capacity_of(operands.k, block_table)
    atten_mask = own_mask(checks, sparse_mode, atten_mask)
    options = band_options(checks, sparse_mode, atten_mask is not None, pre_tokens, next_tokens, q_len, k_len)
    options["scale"] = scale
    if "T" in input_layout:
        if atten_mask is not None or pse_shift is not None:
            name = "atten_mask" if pse_shift is None else "pse_shift"
            raise checks.refuse(name, "given", "None with a packed layout, which takes no dense mask or bias")
        out, lse = _attend_packed(checks, operands, actual_seq_lengths, actual_seq_lengths_kv, k_len, options)
        lse = lse.T
    else:
        batch = operands.q.shape[0]
        options["mask"] = dense_mask(checks, atten_mask, pse_shift, (batch, num_heads, q_len, k_len))
        q_lengths = per_sequence(checks, "actual_seq_lengths", actual_seq_lengths, batch, q_len)
        k_lengths = per_sequence(checks, "actual_seq_lengths_kv", actual_seq_lengths_kv, batch, k_len)
        out, lse = _attend_batched(operands, q_lengths, k_lengths, options)
    lse = mark_empty_rows(lse)[..., None].contiguous() if softmax_lse_flag else lse.new_zeros(1)
    return laid_out(out, layouts[-1]), lse


def _attend_batched(
    operands: _Operands, q_lengths: Tensor | None, k_lengths: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    q, k, v, q_rope, k_rope, block_table = operands
    width = max(q.shape[3] + (0 if q_rope is None else q_rope.shape[3]), v.shape[3])
    is_dense = block_table is None and q_lengths is None and k_lengths is None
    if is_dense and q.shape[2] > _FEW_QUERIES and width <= MAX_HEAD_SIZE:
        return _ops.flash_attention(_joined(q, q_rope), _joined(k, k_rope), v, **options)[:2]
    return _ops.cache_attention(
        q, k, v, k_lengths, block_table, q_lengths=q_lengths, q_rope=q_rope, k_rope_cache=k_rope, **options
    )


def _attend_packed(
    checks: Checks,
    operands: _Operands,
    q_ends: Lengths | None,
    k_lengths: Lengths | None,
    k_len: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Packed keys have running totals for lengths, as the queries do. Paged ones have plain lengths."""
    q, k, v, q_rope, k_rope, block_table = operands
    q_totals, longest = running_totals(checks, "actual_seq_lengths", q_ends, q.shape[1])
    sequences = q_totals.shape[0] - 1
    if block_table is not None:
        lengths = per_sequence(checks, "actual_seq_lengths_kv", k_lengths, sequences, k_len)
        return attend_to_pages(q, k, v, q_totals, longest, lengths, block_table, q_rope, k_rope_cache=k_rope, **options)
    k_totals, _ = running_totals(checks, "actual_seq_lengths_kv", k_lengths, k_len)
    if k_totals.shape != q_totals.shape:
        raise checks.refuse("the length of actual_seq_lengths_kv", k_totals.shape[0] - 1, f"the batch's {sequences}")
    return _ops.varlen_attention(_joined(q, q_rope), _joined(k, k_rope), v, q_totals, k_totals, **options)[:2]


def _joined(x: Tensor, rope: Tensor | None) -> Tensor:
    return x if rope is None else torch.cat((x, rope), -1)


def _operands(
    checks: Checks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    block_table: Tensor | None,
    layout: str,
    head_counts: tuple[int, int],
    block_size: int,
) -> _Operands:
    heads, key_heads = head_counts
    if heads < 1:
        raise checks.refuse("num_heads", heads, "1 or more")
    if key_heads < 1 or heads % key_heads:
        raise checks.refuse("num_key_value_heads", key_heads, f"0 or a divisor of num_heads, {heads}")
    checks.tensor("block_table", block_table, INDICES, ("batch", "pages of a sequence"))

    def key_side(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise checks.refuse(name, "not a tensor", "one tensor for the whole batch")
        checks.dtype(name, tensor.dtype, (query.dtype,))
        if block_table is None:
            return heads_first(checks, name, tensor, layout, key_heads)
        return pages_of(checks, name, tensor, key_heads, block_size)

    q, k, v = heads_first(checks, "query", query, layout, heads), key_side("key", key), key_side("value", value)
    if query_rope is None and key_rope is None:
        return _Operands(q, k, v, None, None, block_table)
    if query_rope is None or key_rope is None:
        raise checks.refuse("one of query_rope and key_rope", None, "given along with the other")
    q_rope, k_rope = heads_first(checks, "query_rope", query_rope, layout, heads), key_side("key_rope", key_rope)
    # Once the two parts are joined, the op can no longer tell if they were split at different channels.
    checks.tensor("query_rope, heads first,", q_rope, (q.dtype,), (*q.shape[:-1], "rope size"))
    checks.tensor("key_rope, heads first,", k_rope, (q.dtype,), (*k.shape[:-1], q_rope.shape[-1]))
    return _Operands(q, k, v, q_rope, k_rope, block_table)


def _check_left_out(checks: Checks, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _FEATURE_OF:
            raise TypeError(f"opweld.{checks.op}: there is no argument named {name}")
        if value is not None and not (name.endswith("_mode") and value == 0):
            raise checks.refuse(name, "given", f"left out, since {_FEATURE_OF[name]} is not supported")
