"""Multi-head latent attention (MLA) with its up-projections: after a shared prefix, and over a paged cache."""

from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, empty
from opweld.fake_impls.flash import MAX_HEAD_SIZE
from opweld.fake_impls.paging import MAX_POSITIONS, check_paged
from opweld.fake_impls.sparse import MOST_CHANNELS, MOST_ROPE_CHANNELS


def typhoon_mla(
    q: Tensor,
    naive_k_cache: Tensor | None,
    naive_v_cache: Tensor | None,
    absorb_kv_cache: Tensor,
    absorb_pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    kv_seqlens: Tensor,
    softmax_scale: float,
    block_table: Tensor | None = None,
    prefix_kv_cache: Tensor | None = None,
    prefix_pe_cache: Tensor | None = None,
) -> Tensor:
    """A decode step of multi-head latent attention (MLA), for a batch whose sequences all start with one prefix.

    It attends to the prefix and to each sequence's own latent cache, and merges the two. Give the prefix expanded,
    latent or in both forms. With both, the expanded one is used from a batch of 23 on, which is where they cross on an
    H200 at DeepSeek-V3's sizes.

    Capture the call in a CUDA graph, since it takes the host about 1 ms. It has no gradients.

    Args:
        q: [B, heads, D], with D up to 256, of which the last are the rotary channels, up to 128.
        naive_k_cache, naive_v_cache: The prefix expanded, [tokens, heads, D] and [tokens, heads, value size]. This form
            takes fewer operations.
        absorb_kv_cache, absorb_pe_cache: The sequences' own caches, [pages, page size, 1, latent size] and
            [pages, page size, 1, rotary size], for a latent size up to 512.
        wkv_b1, wkv_b2: The up-projections of keys and values, [heads, D - rotary size, latent size] and
            [heads, value size, latent size]. These products run on cuBLAS.
        kv_seqlens: [B + 1]: the prefix's length, and then each sequence's own.
        softmax_scale: The factor of the scores.
        block_table: [B, pages of a sequence]. Without one, page b is the whole of sequence b.
        prefix_kv_cache, prefix_pe_cache: The prefix in latent form, [tokens, latent size] and [tokens, rotary size].
            This form takes fewer bytes.

    Returns:
        [B, heads, value size], for a value size up to 256.
    """
    checks, dtypes = Checks("typhoon_mla", q.device), (q.dtype,)
    checks.tensor("q", q, shape=("batch", "heads", "head size"))
    batch, heads, head_size = q.shape
    latent_size, rope_size, value_size = _check_projections(checks, q, wkv_b1, wkv_b2)

    check_paged(checks, "absorb_kv_cache", absorb_kv_cache, "block_table", block_table, batch, dtypes, latent_size)
    checks.tensor("absorb_pe_cache", absorb_pe_cache, dtypes, (*absorb_kv_cache.shape[:3], rope_size))
    checks.tensor("kv_seqlens", kv_seqlens, INDICES, (batch + 1,))

    expanded = (
        ("naive_k_cache", naive_k_cache, (heads, head_size)),
        ("naive_v_cache", naive_v_cache, (heads, value_size)),
    )
    latent = (("prefix_kv_cache", prefix_kv_cache, (latent_size,)), ("prefix_pe_cache", prefix_pe_cache, (rope_size,)))
    _check_prefix(checks, q, expanded, latent)
    return empty(q, (batch, heads, value_size))


def paged_mla(
    q: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    softmax_scale: float,
    max_expanded: int = 0,
    min_expanded_queries: int = 192,
    prefix_pages: int = 0,
) -> Tensor:
    """`paged_attention` for multi-head latent attention (MLA), over a cache that holds only the latents.

    A query absorbs its up-projection and reads the latents, unless so many read the same keys that expanding them takes
    less time. The last three arguments say where to do that, and change a result by rounding at most. Expanded keys
    last only for the call.

    Capture the call in a CUDA graph, since it has many launches. It has no gradients.

    Args:
        q: [T, heads, D], with D up to 256, of which the last are the rotary channels, up to 128.
        kv_cache, pe_cache: [pages, 1, page size, latent size] and [pages, 1, page size, rotary size], as
            `kv_cache_append` writes them. They already hold the queries' own.
        wkv_b1, wkv_b2: As in `typhoon_mla`.
        cu_seqlens_q, lengths, pages, page_offsets: As in `paged_attention`, for S sequences.
        softmax_scale: The factor of the scores.
        max_expanded, min_expanded_queries: Sequences of at least so many queries have their keys expanded, in order,
            until those would be more than `max_expanded`. It is quickest if they come last.
        prefix_pages: So many of the first `pages` are expanded once, and read as in `typhoon_mla` by the sequences that
            start with them and have their queries among the first S.

    Returns:
        [T, heads, value size], for a value size up to 256.
    """
    checks, dtypes = Checks("paged_mla", q.device), (q.dtype,)
    checks.tensor("q", q, shape=("tokens", "heads", "head size"))
    latent_size, rope_size, value_size = _check_projections(checks, q, wkv_b1, wkv_b2)
    checks.tensor("kv_cache", kv_cache, dtypes, ("pages", 1, "page size", latent_size))
    checks.tensor("pe_cache", pe_cache, dtypes, (*kv_cache.shape[:3], rope_size))
    checks.between("the page size", kv_cache.shape[2], 1, MAX_POSITIONS)
    checks.tensor("lengths", lengths, INDICES, ("sequences",))
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDICES, (lengths.shape[0] + 1,))
    checks.tensor("pages", pages, INDICES, ("listed pages",))
    checks.tensor("page_offsets", page_offsets, INDICES, lengths.shape)
    checks.not_negative("max_expanded", max_expanded)
    checks.not_negative("min_expanded_queries", min_expanded_queries)
    checks.not_negative("prefix_pages", prefix_pages)
    return empty(q, (*q.shape[:2], value_size))


def _check_projections(checks: Checks, q: Tensor, wkv_b1: Tensor, wkv_b2: Tensor) -> tuple[int, int, int]:
    """Returns the latent, the rotary and the value size."""
    _, heads, head_size = q.shape
    checks.tensor("wkv_b1", wkv_b1, (q.dtype,), (heads, "head size without RoPE", "latent size"))
    _, plain_size, latent_size = wkv_b1.shape
    checks.tensor("wkv_b2", wkv_b2, (q.dtype,), (heads, "value size", latent_size))
    rope_size, value_size = head_size - plain_size, wkv_b2.shape[1]
    checks.between("q's head size", head_size, 1, MAX_HEAD_SIZE)
    checks.between("q's head size less wkv_b1's", rope_size, 1, MOST_ROPE_CHANNELS)
    checks.between("the value size", value_size, 1, MAX_HEAD_SIZE)
    checks.between("the latent size", latent_size, 1, MOST_CHANNELS)
    return latent_size, rope_size, value_size


_Part = tuple[str, Tensor | None, tuple[int, ...]]
"""A name, the tensor, and the shape of one token in it."""


def _check_prefix(checks: Checks, q: Tensor, expanded: tuple[_Part, _Part], latent: tuple[_Part, _Part]) -> None:
    tokens: int | str = "prefix tokens"
    for form in (expanded, latent):
        for (name, tensor, row), (other_name, other, _) in (form, form[::-1]):
            if tensor is not None:
                checks.tensor(name, tensor, (q.dtype,), (tokens, *row))
                tokens = tensor.shape[0]
            elif other is not None:
                raise checks.refuse(name, None, f"given along with {other_name}")
    if isinstance(tokens, str):
        raise checks.refuse("naive_k_cache", None, "given unless prefix_kv_cache is")
    checks.between("the prefix's capacity", tokens, 0, MAX_POSITIONS)
