"""KV caches: writing to one, and attention that reads one.

A cache tensor is [pages, key heads, page size, row]. A block table [batch, pages of a sequence] says where each
sequence's pages are. Without one, page `b` is the whole of sequence `b`, which is how transformers lays out its caches.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, accumulator_dtype, empty, empty_heads
from opweld.fake_impls.flash import MAX_LENGTH, check_mask, check_slopes, check_window
from opweld.fake_impls.rope import check_tables

MAX_HEAD_SIZE = 512
MAX_ROPE_SIZE = 128
# The rotation is a Hadamard matrix, and a group of codes is 64 wide.
QUANTIZED_HEAD_SIZES = (64, 128, 256)
SCALE_DTYPE = torch.float16
ROPE_LAYOUTS = ("half", "interleaved")


class Codec(NamedTuple):
    """How a row of keys or of values is stored."""

    kind: str
    dtype: torch.dtype | None = None
    group: int = 0
    """Channels that share a scale; 0 for the whole row."""
    codes_per_element: int = 1
    is_static: bool = False
    """Whether its scales are given. They were calibrated on keys as they come, which are therefore not rotated."""

    @property
    def rotates_keys(self) -> bool:
        return self.kind != "plain" and not self.is_static

    def scales_per_row(self, channels: int) -> int:
        return channels // (self.group or channels)


PLAIN = Codec("plain")
_INT8 = Codec("int8", torch.int8, group=64)
_INT4 = Codec("int4", torch.uint8, group=32, codes_per_element=2)
# The bits of float8_e4m3fn. Triton refuses a pointer to that dtype on GPUs before sm_89.
_FP8 = Codec("fp8", torch.uint8)

# The codecs of keys and of values. Quantised keys are rotated first, which spreads outlying channels over the row.
FORMATS = {"16-bit": (PLAIN, PLAIN), "int8-group64": (_INT8, _INT8), "fp8": (_FP8, _FP8), "rk8v4": (_INT8, _INT4)}
STATIC = "fp8-static"
CODECS = FORMATS | {STATIC: (_FP8._replace(is_static=True),) * 2}
"""With the format that needs a model's calibrated scales."""


# The scales have no default: the dispatcher drops trailing defaults, and torch then fails to find what was mutated.
def kv_cache_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str = "16-bit",
    counts: Tensor | None = None,
    static_scales: Tensor | None = None,
) -> None:
    """Write [B, heads, T, D] keys and values into a cache, quantising them to its format."""
    checks = Checks("kv_cache_append", k.device)
    _check_append(checks, k, v, k_cache, v_cache, positions, block_table, k_scales, v_scales, format, counts)
    _check_static_scales(checks, static_scales, format, k)


def rope_cache_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str = "16-bit",
    counts: Tensor | None = None,
    layout: str = "half",
    rotary_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    static_scales: Tensor | None = None,
) -> Tensor:
    """RMS norm and RoPE of each head of q and k, and the write of k and v to a cache, in one launch. Returns q."""
    checks = Checks("rope_cache_append", q.device)
    checks.tensor("q", q, shape=("batch", "heads", "tokens", "head size"))
    batch, _, tokens, head_size = q.shape
    checks.tensor("k", k, (q.dtype,), (batch, "key heads", tokens, head_size))
    _check_append(checks, k, v, k_cache, v_cache, positions, block_table, k_scales, v_scales, format, counts)
    _check_static_scales(checks, static_scales, format, k)
    checks.choice("layout", layout, ROPE_LAYOUTS)
    check_tables(checks, q, cos, sin, rotary_dim, start=0)
    checks.tensor("q_norm_weight", q_norm_weight, shape=(head_size,))
    checks.tensor("k_norm_weight", k_norm_weight, shape=(head_size,))
    checks.not_negative("eps", eps)
    return empty_heads(q)


def cache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    scale: float | None = None,
    causal: bool = True,
    bottom_right: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
    q_lengths: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over the filled part of a KV cache, paged or not, for decoding and short runs of tokens.

    It splits the keys among the SMs (split-KV), and reads each key once for all the query heads that share it. For a
    whole prompt, use `scaled_dot_product_attention`. It has no gradients.

    Slots before `starts` and from `lengths` on may hold anything, NaN included. Keys on a page that the cache does not
    have are hidden. A query that sees no key gives zeros.

    Args:
        q: [B, heads, T, D], with D up to 512.
        k_cache, v_cache, block_table, k_scales, v_scales, format: The cache, as the fields of a `KVCache`.
        lengths, starts: The filled positions are from `starts` up to `lengths`; all of them by default. Each is [B] or
            a scalar tensor, and is clipped to the capacity.
        scale: `D ** -0.5` by default.
        causal, bottom_right: By default the queries are the last tokens before `lengths`, and each sees the keys up to
            its own. Without `bottom_right`, the first query is aligned with the first key.
        window_left, window_right: The keys seen on each side of a query's own, -1 being no bound.
        softcap: If it is not 0, scores become `softcap * tanh(scores / softcap)` before they are masked.
        sinks: [heads]: a logit that joins each softmax, and has no value.
        alibi_slopes: [heads] or [B, heads]. A score loses the slope times the distance from the query's own key.
        mask: Boolean, where True is seen, or additive. It is 4-D, and broadcasts to [B, heads, T, capacity]. It does
            not shorten the read; `visible_range` finds the bounds that do.
        q_lengths: Each sequence's number of queries. The rows after those give zeros.
        q_rope, k_rope_cache: Up to 128 more channels for the scores, from an unquantised cache of their own, as in
            DeepSeek's latent attention.

    Returns:
        `(output, lse)`. The output is [B, heads, T, value size], stored as [B, T, heads, value size]. The log-sum-exp
        is float32 [B, heads, T].
    """
    checks = Checks("cache_attention", q.device)
    checks.tensor("q", q, shape=("batch", "heads", "queries", "head size"))
    batch, heads, q_len, _ = q.shape
    value_size = _check_cache(checks, q, k_cache, v_cache, block_table, k_scales, v_scales, format)
    _check_key_heads(checks, k_cache, heads)
    for name, vector in (("lengths", lengths), ("starts", starts), ("q_lengths", q_lengths)):
        _check_per_sequence(checks, name, vector, batch)
    check_window(checks, q_len, capacity_of(k_cache, block_table), window_left, window_right)
    checks.not_negative("softcap", softcap)
    checks.tensor("sinks", sinks, shape=(heads,))
    check_slopes(checks, alibi_slopes, batch, heads)
    if mask is not None:
        check_mask(checks, mask, (batch, heads, q_len, capacity_of(k_cache, block_table)))
    if (q_rope is None) != (k_rope_cache is None):
        raise checks.refuse("one of q_rope and k_rope_cache", None, "given along with the other")
    if q_rope is not None:
        checks.tensor("q_rope", q_rope, (q.dtype,), (batch, heads, q_len, "rope size"))
        checks.between("q_rope's size", q_rope.shape[3], 1, MAX_ROPE_SIZE)
        checks.tensor("k_rope_cache", k_rope_cache, (q.dtype,), (*k_cache.shape[:3], q_rope.shape[3]))
    return empty_heads(q, value_size), empty(q, q.shape[:3], accumulator_dtype(q))


def rope_cache_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    layout: str = "half",
    rotary_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    lengths: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    bottom_right: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """`rope_cache_append` of one token and then `cache_attention`, on a 16-bit cache without pages."""
    checks = Checks("rope_cache_attention", q.device)
    checks.tensor("q", q, shape=("batch", "heads", 1, "head size"))
    rotation = (layout, rotary_dim, q_norm_weight, k_norm_weight, eps, weight_offset)
    rope_cache_append(q, k, v, cos, sin, k_cache, v_cache, positions, None, None, None, "16-bit", None, *rotation)
    options = (scale, causal, bottom_right, window_left, window_right, softcap, sinks)
    return cache_attention(q, k_cache, v_cache, lengths, None, None, None, "16-bit", *options, None, mask, starts)[0]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of packed queries over a paged KV cache, for a step that mixes decoding with chunks of prompts.

    The work is shared out on the device, so one CUDA graph serves every step with the same T and S. A step that only
    decodes is quickest with T equal to S. It has no gradients.

    Slots that no query of a sequence sees may hold anything, NaN included. Keys whose entry is outside `pages`, or
    whose page the cache does not have, are hidden. A query that sees no key gives zeros, as does a row of no sequence.

    Args:
        q: [T, heads, D], with D up to 512.
        k_cache, v_cache, k_scales, v_scales, format: The cache, as the fields of a `KVCache`. It already holds the
            queries' own keys and values.
        cu_seqlens_q: [S + 1]. Sequence s has the rows from `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`, which may be
            none. Each entry is clipped to between the one before it and T.
        lengths: [S]. A sequence's queries are its last tokens before this position, which is clipped to 2^29.
        pages, page_offsets: One list of all sequences' pages, and [S] offsets into it. Position p of sequence s is on
            page `pages[page_offsets[s] + p // page size]`. An offset may be negative, so pages that have left a
            sliding window need not be listed.
        scale: `D ** -0.5` by default.
        window_left: The keys seen before a query's own, -1 being no bound.
        softcap: If it is not 0, scores become `softcap * tanh(scores / softcap)` before they are masked.
        sinks: [heads]: a logit that joins each softmax, and has no value.

    Returns:
        A contiguous [T, heads, value size].
    """
    checks = Checks("paged_attention", q.device)
    checks.tensor("q", q, shape=("tokens", "heads", "head size"))
    tokens, heads, _ = q.shape
    value_size = _check_rows(checks, q, k_cache, v_cache, k_scales, v_scales, format, "pages")
    _check_key_heads(checks, k_cache, heads)
    _check_page_size(checks, k_cache)
    checks.tensor("lengths", lengths, INDICES, ("sequences",))
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDICES, (lengths.shape[0] + 1,))
    checks.tensor("pages", pages, INDICES, ("listed pages",))
    checks.tensor("page_offsets", page_offsets, INDICES, lengths.shape)
    check_window(checks, tokens, 0, window_left, 0)
    checks.not_negative("softcap", softcap)
    checks.tensor("sinks", sinks, shape=(heads,))
    return empty(q, (tokens, heads, value_size))


def merge_attention_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys, such as a shared prefix and each sequence's own, from that over each.

    It has no gradients.

    Args:
        out_a, out_b: [B, heads, T, D], with D up to 1,024.
        lse_a, lse_b: [B, heads, T]: their log-sum-exps, as natural logarithms.

    Returns:
        `(output, lse)` over both sets.
    """
    checks = Checks("merge_attention_states", out_a.device)
    checks.tensor("out_a", out_a, shape=("batch", "heads", "queries", "head size"))
    checks.between("out_a's head size", out_a.shape[3], 1, 2 * MAX_HEAD_SIZE)
    checks.tensor("out_b", out_b, (out_a.dtype,), out_a.shape)
    checks.tensor("lse_a", lse_a, shape=out_a.shape[:3])
    checks.tensor("lse_b", lse_b, shape=out_a.shape[:3])
    return empty_heads(out_a), empty(lse_a, dtype=accumulator_dtype(out_a))


def capacity_of(cache: Tensor, block_table: Tensor | None) -> int:
    """The positions that one sequence can hold."""
    return cache.shape[2] * (1 if block_table is None else block_table.shape[1])


def check_head_size(checks: Checks, name: str, size: int, format: str) -> None:
    checks.between(name, size, 1, MAX_HEAD_SIZE)
    if CODECS[format][0] is not PLAIN and not any(size == allowed for allowed in QUANTIZED_HEAD_SIZES):
        raise checks.refuse(name, size, f"{' or '.join(map(str, QUANTIZED_HEAD_SIZES))} in format {format!r}")


def _check_cache(
    checks: Checks,
    like: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
) -> int:
    """Check a cache against the batch, head size and dtype of `like`. Returns the values' head size."""
    batch = like.shape[0]
    pages = batch if block_table is None else "pages"
    value_size = _check_rows(checks, like, k_cache, v_cache, k_scales, v_scales, format, pages)
    checks.tensor("block_table", block_table, INDICES, (batch, "pages of a sequence"))
    if block_table is not None:
        _check_page_size(checks, k_cache)
    if isinstance(capacity := capacity_of(k_cache, block_table), int):
        checks.between("the cache's capacity", capacity, 0, MAX_LENGTH)
    return value_size


def _check_rows(
    checks: Checks,
    like: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
    pages: int | str,
) -> int:
    """Check a cache's own tensors against the head size and dtype of `like`. Returns the values' head size."""
    checks.choice("format", format, CODECS)
    (key_codec, value_codec), head_size = CODECS[format], like.shape[-1]
    check_head_size(checks, "the head size", head_size, format)
    checks.tensor("k_cache", k_cache, (key_codec.dtype or like.dtype,), (pages, "key heads", "page size", head_size))
    slots = k_cache.shape[:3]
    checks.tensor("v_cache", v_cache, (value_codec.dtype or like.dtype,), (*slots, "row"))
    value_size = v_cache.shape[3] * value_codec.codes_per_element
    check_head_size(checks, "the values' head size", value_size, format)

    sides = (("k_scales", k_scales, key_codec, head_size), ("v_scales", v_scales, value_codec, value_size))
    for name, scales, codec, channels in sides:
        if (scales is None) != (codec is PLAIN):
            came, needed = (None, "given") if scales is None else ("given", "None")
            raise checks.refuse(name, came, f"{needed} in format {format!r}")
        checks.tensor(name, scales, (SCALE_DTYPE,), (*slots, codec.scales_per_row(channels)))
    return value_size


def _check_key_heads(checks: Checks, k_cache: Tensor, heads: int) -> None:
    if k_cache.shape[1] == 0 or heads % k_cache.shape[1]:
        raise checks.refuse("k_cache's head count", k_cache.shape[1], f"a divisor of q's {heads}")


def _check_page_size(checks: Checks, k_cache: Tensor) -> None:
    if k_cache.shape[2] == 0:
        raise checks.refuse("the page size", 0, "1 or more")


def _check_append(
    checks: Checks,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
    counts: Tensor | None,
) -> None:
    checks.tensor("k", k, shape=("batch", "key heads", "tokens", "head size"))
    value_size = _check_cache(checks, k, k_cache, v_cache, block_table, k_scales, v_scales, format)
    batch, heads, tokens, _ = k.shape
    if heads != k_cache.shape[1]:
        raise checks.refuse("k's head count", heads, f"k_cache's {k_cache.shape[1]}")
    checks.tensor("v", v, (k.dtype,), (batch, heads, tokens, value_size))
    if positions.dim() == 2:
        checks.tensor("positions", positions, INDICES, (1 if positions.shape[0] == 1 else batch, tokens))
    else:
        _check_per_sequence(checks, "positions", positions, batch)
    _check_per_sequence(checks, "counts", counts, batch)
    for name, written in (("k_cache", k_cache), ("v_cache", v_cache), ("k_scales", k_scales), ("v_scales", v_scales)):
        checks.writable(name, written)


def _check_static_scales(checks: Checks, scales: Tensor | None, format: str, k: Tensor) -> None:
    if (scales is None) == (format == STATIC):
        came, needed = (None, "given") if scales is None else ("given", "None")
        raise checks.refuse("static_scales", came, f"{needed} in format {format!r}")
    checks.tensor("static_scales", scales, shape=(2, k.shape[1]))


def _check_per_sequence(checks: Checks, name: str, vector: Tensor | None, batch: int) -> None:
    """One integer for each sequence, or one for them all."""
    if vector is not None:
        checks.tensor(name, vector, INDICES, None if vector.dim() < 2 and vector.numel() == 1 else (batch,))
