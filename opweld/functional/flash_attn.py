"""FlashAttention-2's interface on opweld's kernels: code written for `flash_attn` changes only its import.

Queries are aligned with the last keys. A row that sees no key gives zeros, and a log-sum-exp of +inf.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.flash import check_running_totals, check_slopes, check_window
from opweld.functional import dropout_of
from opweld.functional.packed_queries import attend_to_pages

_ops = torch.ops.opweld


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """FlashAttention-2's function for a batch of sequences, with gradients.

    Query i has the position `p = i + keys - S`. A row that sees no key gives zeros, and a log-sum-exp of `+inf`.

    Args:
        q: [B, S, heads, D], with D up to 1,024. float32 and any strides are accepted too.
        k, v: [B, keys, key heads, D]. v may have a head size of its own.
        dropout_p: Other weights are dropped than FlashAttention-2 would drop for the same seed.
        softmax_scale: `D ** -0.5` by default.
        causal: A query sees the keys up to p.
        window_size: `(left, right)`: it sees those from `p - left` to `p + right`. -1 is no bound, and less raises.
        softcap: If it is not 0, scores become `softcap * tanh(scores / softcap)`. A negative one raises.
        alibi_slopes: [heads] or [B, heads], with no gradient. `-slope * abs(p - j)` is added after the softcap.
        deterministic: It has no effect, since results are always deterministic.
        return_attn_probs: Returns `(out, lse, empty tensor)`, with a log-sum-exp of [B, heads, S]. It raises with
            dropout.

    Returns:
        [B, S, heads, D].
    """
    checks = Checks("flash_attn_func", q.device)
    _check_dropout(checks, dropout_p, return_attn_probs)
    checks.tensor("q", q, shape=("batch", "queries", "heads", "head size"))
    _check_keys(checks, q, k, v, ("k", "v"), (q.shape[0], "keys"))
    left, right = window_size
    operands = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    settings = (softmax_scale, causal, True, left, right, softcap, None, alibi_slopes)
    out, lse, _ = _ops.flash_attention(*operands, None, None, None, *settings, **dropout_of(*operands[:2], dropout_p))
    out = out.transpose(1, 2)
    return (out, mark_empty_rows(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention within each of up to 2^22 sequences that lie end to end, with the options of `flash_attn_func`.

    Tokens outside every sequence get zeros, as do their gradients. A NaN in one sequence or in the padding reaches no
    other.

    Args:
        q: [tokens, heads, D], as is the result. The log-sum-exp is [heads, tokens].
        k, v: [tokens, key heads, D].
        cu_seqlens_q, cu_seqlens_k: [sequences + 1], int32 or int64. They are read on the device, so one CUDA graph
            serves any lengths.
        max_seqlen_q, max_seqlen_k: They have no effect without a `block_table`.
        block_table: [sequences, pages of a sequence], for k and v of [pages, page size, key heads, D], with any page
            size and D up to 512. There are then no gradients and no dropout. The queries and the output pass through a
            copy that is padded to `max_seqlen_q`, and a sequence with more queries comes out as NaN.
    """
    checks = Checks("flash_attn_varlen_func", q.device)
    _check_dropout(checks, dropout_p, return_attn_probs, block_table)
    checks.tensor("q", q, shape=("tokens", "heads", "head size"))
    _check_keys(checks, q, k, v, ("k", "v"), ("tokens",) if block_table is None else ("pages", "page size"))
    left, right = window_size
    if block_table is None:
        operands = (q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1))
        # A call in which two arguments are one tensor is never replayed.
        totals = (cu_seqlens_q, None if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k)
        settings = (softmax_scale, causal, True, left, right, softcap, alibi_slopes)
        out, lse, _ = _ops.varlen_attention(*operands, *totals, *settings, **dropout_of(*operands[:2], dropout_p))
    else:
        check_running_totals(checks, cu_seqlens_q, cu_seqlens_k)
        operands = (q.transpose(0, 1), k.transpose(1, 2), v.transpose(1, 2))
        out, lse = attend_to_pages(
            *operands,
            cu_seqlens_q,
            max_seqlen_q,
            cu_seqlens_k.diff(),
            block_table,
            scale=softmax_scale,
            causal=causal,
            window_left=left,
            window_right=right,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
        )
    out = out.transpose(0, 1)
    return (out, mark_empty_rows(lse).contiguous(), q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func` of `qkv`, [B, S, 3, heads, D]. It is read in place, and backward stacks a copy."""
    q, k, v = _unstack("flash_attn_qkvpacked_func", "qkv", qkv, ("batch", "tokens"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func` with keys and values in `kv`, [B, keys, 2, key heads, D], which is read in place."""
    k, v = _unstack("flash_attn_kvpacked_func", "kv", kv, ("batch", "keys"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func` of `qkv`, [tokens, 3, heads, D], with one `cu_seqlens` and one `max_seqlen`."""
    q, k, v = _unstack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, ("tokens",))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func` with keys and values in `kv`, [tokens, 2, key heads, D], which is read in place."""
    k, v = _unstack("flash_attn_varlen_kvpacked_func", "kv", kv, ("tokens",))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Write k and v to the caches, in place, and then attend to what those hold. It has no gradients.

    The arguments that are not listed here are those of `flash_attn_func`.

    Args:
        q: [B, S, heads, D], with D up to 512. So is the result.
        k_cache, v_cache: [sequences, capacity, key heads, D], or [pages, page size, key heads, D] with a `block_table`.
        k, v: [B, new tokens, key heads, D], to be written from position `cache_seqlens`.
        rotary_cos, rotary_sin: [positions, rotary_dim / 2], with a row for each position of the cache. They rotate k
            and q from position `cache_seqlens` on. If the call is neither causal nor windowed, every query is rotated
            as the first.
        cache_seqlens: The filled positions, `cache_leftpad` included. An int that leaves no room for k raises. With a
            [B] tensor, the tokens that do not fit are dropped, and the sequence is taken to end at the capacity.
        cache_batch_idx: [B]: each sequence's row of an unpaged cache.
        cache_leftpad: [B]: each sequence's first filled position, in a paged cache too.
        block_table: [B, pages of a sequence], for any page size.
        rotary_interleaved: Pairs neighbouring channels, and not the two halves.
        num_splits: It has no effect, since the splits follow from the shapes.
        return_softmax_lse: Returns `(out, lse)`, with a log-sum-exp of [B, heads, S].
    """
    # Whatever attention could refuse is checked here, since by then the caches have been written.
    checks = Checks("flash_attn_with_kvcache", q.device)
    checks.tensor("q", q, shape=("batch", "queries", "heads", "head size"))
    (batch, q_len, heads, _), (left, right) = q.shape, window_size
    _check_keys(checks, q, k_cache, v_cache, ("k_cache", "v_cache"), ("pages", "page size"))
    table = _page_table(checks, batch, k_cache.shape[0], cache_batch_idx, block_table)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    new_tokens = _count_new_tokens(checks, q, k_cache, v_cache, k, v, cache_seqlens)
    lengths = _lengths_tensor(checks, cache_seqlens, batch, capacity - new_tokens)
    _check_rotary(checks, q, k, rotary_cos, rotary_sin, capacity)
    checks.tensor("cache_leftpad", cache_leftpad, INDICES, (batch,))
    check_window(checks, q_len, capacity, left, right)
    check_slopes(checks, alibi_slopes, batch, heads)
    checks.not_negative("softcap", softcap)

    if table is None and k_cache.shape[0] != batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    q, k_cache, v_cache = q.transpose(1, 2), k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    if k is not None and v is not None and lengths is not None:
        k, v, place = k.transpose(1, 2), v.transpose(1, 2), (k_cache, v_cache, lengths, table, None, None)
        if rotary_cos is None or rotary_sin is None:
            _ops.kv_cache_append(k, v, *place)
        else:
            layout = "interleaved" if rotary_interleaved else "half"
            rotation = {"layout": layout, "rotary_dim": 2 * rotary_cos.shape[1]}
            queries_advance = causal or left >= 0 or right >= 0 or q_len == 1
            k_angles = _angles(rotary_cos, rotary_sin, lengths, new_tokens, advance=True)
            if queries_advance and q_len == new_tokens:
                q = _ops.rope_cache_append(q, k, v, *k_angles, *place, **rotation)
            else:
                q, _ = _ops.rope(q, None, *_angles(rotary_cos, rotary_sin, lengths, q_len, queries_advance), **rotation)
                _ops.kv_cache_append(_ops.rope(k, None, *k_angles, **rotation)[0], v, *place)
        lengths = lengths + new_tokens

    out, lse = _ops.cache_attention(
        *(q, k_cache, v_cache, lengths, table),
        scale=softmax_scale,
        causal=causal,
        window_left=left,
        window_right=right,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        starts=cache_leftpad,
    )
    out = out.transpose(1, 2)
    return (out, mark_empty_rows(lse)) if return_softmax_lse else out


def mark_empty_rows(lse: Tensor) -> Tensor:
    """The ops give -inf for a row that sees no key, and other libraries +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _unstack(function: str, name: str, stacked: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    Checks(function, stacked.device).tensor(name, stacked, shape=(*leading, len(name), "heads", "head size"))
    return stacked.unbind(-3)


def _angles(cos: Tensor, sin: Tensor, starts: Tensor, tokens: int, advance: bool) -> tuple[Tensor, Tensor]:
    """The tables' rows for each sequence's tokens. Clamping moves only positions that are outside the cache."""
    positions = starts[:, None]
    if advance and tokens != 1:
        positions = positions + torch.arange(tokens, device=starts.device)
    positions = positions.clamp(0, cos.shape[0] - 1).expand(-1, tokens)
    return cos[positions], sin[positions]


def _page_table(
    checks: Checks, batch: int, pages: int, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    """A cache's row is one page, so `cache_batch_idx` is a table with one column."""
    checks.tensor("cache_batch_idx", cache_batch_idx, INDICES, (batch,))
    checks.tensor("block_table", block_table, INDICES, (batch, "pages of a sequence"))
    if cache_batch_idx is not None and block_table is not None:
        raise checks.refuse("cache_batch_idx", "given", "None with a block_table")
    if cache_batch_idx is None and block_table is None and pages < batch:
        raise checks.refuse("k_cache's batch", pages, f"at least q's {batch}")
    return block_table if cache_batch_idx is None else cache_batch_idx[:, None]


def _count_new_tokens(
    checks: Checks,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: int | Tensor | None,
) -> int:
    if (k is None) != (v is None):
        raise checks.refuse("one of k and v", None, "given along with the other")
    if k is None:
        return 0
    if cache_seqlens is None:
        raise checks.refuse("cache_seqlens", None, "given along with k and v")
    checks.tensor("k", k, (q.dtype,), (q.shape[0], "tokens", *k_cache.shape[2:]))
    checks.tensor("v", v, (q.dtype,), (*k.shape[:2], *v_cache.shape[2:]))
    return k.shape[1]


def _lengths_tensor(checks: Checks, cache_seqlens: int | Tensor | None, batch: int, most: int) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        checks.tensor("cache_seqlens", cache_seqlens, INDICES, (batch,))
        return cache_seqlens
    checks.between("cache_seqlens", cache_seqlens, 0, most)
    return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=checks.device)


def _check_rotary(
    checks: Checks, q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, capacity: int
) -> None:
    if (cos is None) != (sin is None):
        raise checks.refuse("one of rotary_cos and rotary_sin", None, "given along with the other")
    if cos is None:
        return
    if k is None:
        raise checks.refuse("k", None, "given along with rotary_cos")
    checks.tensor("rotary_cos", cos, shape=("positions", "pairs"))
    checks.tensor("rotary_sin", sin, shape=cos.shape)
    checks.between("rotary_cos's width", cos.shape[1], 1, q.shape[3] // 2)
    if cos.shape[0] < max(capacity, 1):
        raise checks.refuse("rotary_cos's length", cos.shape[0], f"at least the cache's capacity, {capacity}")


def _check_keys(
    checks: Checks, q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str], leading: tuple[int | str, ...]
) -> None:
    """The ops check these too, but would report the shapes of transposed views."""
    checks.tensor(names[0], k, (q.dtype,), (*leading, "key heads", q.shape[-1]))
    checks.tensor(names[1], v, (q.dtype,), (*k.shape[:-1], "value size"))
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise checks.refuse(f"{names[0]}'s head count", k.shape[-2], f"a divisor of q's {q.shape[-2]}")


def _check_dropout(checks: Checks, dropout_p: float, returns_probs: bool, block_table: Tensor | None = None) -> None:
    checks.share("dropout_p", dropout_p)
    if dropout_p and (returns_probs or block_table is not None):
        raise checks.refuse(
            "dropout_p", dropout_p, "0 with return_attn_probs" if returns_probs else "0 with a block_table"
        )
