"""FlashAttention-2's interface, against attention written out for each sequence."""

import inspect
import itertools
import re

import pytest
import torch
from torch import ones

from opweld import flash_attn
from opweld.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.custom_ops.attention.oracle import assert_matches, attend, in_each_dtype

HEADS, KEY_HEADS, SIZE = 2, 1, 64


@pytest.fixture
def ints(device):
    return lambda values: None if values is None else torch.tensor(values, dtype=torch.int32, device=device)


def slopes_of(case, sequences, device, heads=HEADS):
    """The argument, and each sequence's row of it."""
    if "alibi" not in case:
        return None, [None] * sequences
    slopes = torch.rand((heads,) if case["alibi"] == "by head" else (sequences, heads), device=device) / 4
    return slopes, slopes.expand(sequences, heads)


def settings_of(case):
    """In the order of the interface, and of the oracle."""
    return case.get("scale"), case.get("causal", False), case.get("window", (-1, -1)), case.get("softcap", 0.0)


def test_the_signatures_are_flash_attentions():
    def spelt(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name + ("" if each.default is each.empty else f"={each.default}") for each in parameters)

    band = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
    options = f"dropout_p=0.0 {band} alibi_slopes=None deterministic=False return_attn_probs=False"
    assert spelt(flash_attn_func) == f"q k v {options}"
    assert spelt(flash_attn_varlen_func) == (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {options} block_table=None"
    )
    assert spelt(flash_attn.flash_attn_qkvpacked_func) == f"qkv {options}"
    assert spelt(flash_attn.flash_attn_kvpacked_func) == f"q kv {options}"
    assert spelt(flash_attn.flash_attn_varlen_qkvpacked_func) == f"qkv cu_seqlens max_seqlen {options}"
    assert spelt(flash_attn.flash_attn_varlen_kvpacked_func) == (
        f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {options}"
    )
    assert spelt(flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None "
        f"cache_leftpad=None block_table=None {band} rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )


BATCHES = {
    "plain": {"lengths": (5, 9)},
    "empty_rows": {"lengths": (9, 5), "causal": True, "scale": 0.3},
    "window": {"lengths": (7, 12), "window": (3, 1), "softcap": 2.0, "alibi": "by head"},
    "alibi": {"lengths": (20, 150), "causal": True, "alibi": "by sequence"},
}


@in_each_dtype(BATCHES, on_kernels=["alibi"])
def test_batch(case, dtype, randn, device):
    (q_len, k_len), (slopes, rows) = case["lengths"], slopes_of(case, 2, device)

    def ours(q, k, v):
        out, lse, dropped = flash_attn_func(q, k, v, 0.0, *settings_of(case), slopes, return_attn_probs=True)
        assert out.is_contiguous() and dropped.numel() == 0
        return out, lse

    def oracle(q, k, v):
        each = [attend(q[b], k[b], v[b], *settings_of(case), rows[b]) for b in range(2)]
        return [torch.stack(results) for results in zip(*each, strict=True)]

    shapes = ((q_len, HEADS), (k_len, KEY_HEADS), (k_len, KEY_HEADS))
    assert_matches(ours, oracle, [randn(2, *shape, SIZE, dtype=dtype) for shape in shapes])


def totals_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def attend_to_each(queries, keys, values, case, slopes):
    each = [attend(*row[:3], *settings_of(case), row[3]) for row in zip(queries, keys, values, slopes, strict=True)]
    return torch.cat([out for out, _ in each]), torch.cat([lse for _, lse in each], 1)


PACKS = {
    "self": {"q": [140, 0, 70], "causal": True},
    "cross": {"q": [3, 20, 2], "k": [200, 7, 0], "window": (150, 2), "softcap": 3.0, "alibi": "by sequence"},
    "one_query_each": {"q": [1, 1], "k": [5, 9], "causal": True, "alibi": "by head", "scale": 0.2},
}


@in_each_dtype(PACKS, on_kernels=["self", "cross"])
def test_packed(case, dtype, randn, ints, device):
    q_lens, k_lens = case["q"], case.get("k", case["q"])
    q_totals = ints(totals_of(q_lens))
    k_totals = ints(totals_of(k_lens)) if "k" in case else q_totals
    slopes, rows = slopes_of(case, len(q_lens), device)

    def ours(q, k, v):
        lengths = (q_totals, k_totals, max(q_lens), max(k_lens))
        out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, 0.0, *settings_of(case), slopes, False, True)
        assert out.is_contiguous()
        return out, lse

    def oracle(q, k, v):
        return attend_to_each(q.split(q_lens), k.split(k_lens), v.split(k_lens), case, rows)

    shapes = ((sum(q_lens), HEADS), (sum(k_lens), KEY_HEADS), (sum(k_lens), KEY_HEADS))
    assert_matches(ours, oracle, [randn(*shape, SIZE, dtype=dtype) for shape in shapes])


@pytest.mark.parametrize("size", [SIZE, 20], ids=["descriptors", "pointers"])
def test_nans_in_another_sequence_or_in_the_padding_stay_there(size, randn, ints):
    totals = ints([0, 20, 30])

    def ours(*operands):
        nans = torch.full_like(operands[0][:13], torch.nan)
        poisoned = [torch.cat((x, nans)) for x in operands]
        out = flash_attn_varlen_func(*poisoned, totals, totals, 20, 20)
        assert out[20:30].isnan().all() and not out[30:].any()
        return (out[:20],)

    assert_matches(ours, lambda *qkv: attend(*qkv)[:1], [randn(20, 1, size, dtype=torch.bfloat16) for _ in "qkv"])


def test_many_sequences(randn, ints):
    """More than `find_bounds` takes in a step, with a total at the step's end that later ones fall short of."""
    totals, (q, k, v) = (
        ints([0] * 30 + [3, 1, 1, 5]),
        (randn(5, 1, SIZE, dtype=torch.bfloat16, grad=False) for _ in "qkv"),
    )
    assert_matches(
        lambda *qkv: (flash_attn_varlen_func(*qkv, totals, totals, 3, 3),),
        lambda *qkv: attend_to_each(*(x.split([3, 2]) for x in qkv), {}, [None, None])[:1],
        (q, k, v),
    )


@in_each_dtype(
    {"causal": {"causal": True, "alibi": "by sequence"}, "window": {"window": (4, 1)}}, on_kernels=["causal"]
)
def test_packed_over_pages(case, dtype, randn, ints, device):
    q_lens, k_lens, table = [3, 0, 5], [20, 4, 3], ints([[3, 0], [1, -1], [2, -1]])
    slopes, rows = slopes_of(case, 3, device)

    def ours(q, k, v):
        lengths = (ints(totals_of(q_lens)), ints(totals_of(k_lens)), 5, 20)
        return flash_attn_varlen_func(q, k, v, *lengths, 0.0, *settings_of(case), slopes, False, True, table)[:2]

    def oracle(q, *caches):
        keys, values = ([x[table[b]].flatten(0, 1)[: k_lens[b]] for b in range(3)] for x in caches)
        return attend_to_each(q.split(q_lens), keys, values, case, rows)

    shapes = ((8, HEADS), (4, 16, KEY_HEADS), (4, 16, KEY_HEADS))
    assert_matches(ours, oracle, [randn(*shape, SIZE, dtype=dtype, grad=False) for shape in shapes])


def test_over_pages_a_sequence_beyond_the_stated_maximum_is_nan_and_padding_is_zero(randn, ints):
    q, pages = (randn(*shape, 1, 8, dtype=torch.float64, grad=False) for shape in ((6,), (2, 4)))
    out = flash_attn_varlen_func(q, pages, pages, ints([0, 2, 5]), ints([0, 4, 8]), 2, 4, block_table=ints([[0], [1]]))
    torch.testing.assert_close(out[:2], attend(q[:2], pages[0], pages[0])[0])
    assert out[2:5].isnan().all() and not out[5:].any()


def turned(x, cos, sin, interleaved):
    """Each pair of [S, heads, D] as a complex number."""
    pairs = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = (
        torch.complex(x[..., real].double(), x[..., imaginary].double())
        * torch.complex(cos.double(), sin.double())[:, None]
    )
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


STEPS = {
    "whole_cache": {"queries": 2},
    "read_only": {"queries": 3, "seqlens": [2, 30], "causal": True, "scale": 0.2},
    "int_length": {"queries": 1, "new": 1, "seqlens": 31, "softcap": 2.0},
    "decode": {"queries": 1, "new": 1, "seqlens": [17, 3], "pairs": 32, "table": [[2, 0], [1, -1]], "causal": True},
    "chosen_rows": {"queries": 3, "new": 3, "seqlens": [9, 20], "rows": [2, 0], "leftpad": [4, 0], "pairs": 16,
                    "interleaved": False, "alibi": "by sequence"},
    "local": {"queries": 3, "new": 3, "seqlens": [0, 20], "pairs": 8, "window": (5, -1), "alibi": "by head"},
    "more_queries": {"queries": 4, "new": 2, "seqlens": [1, 8], "pairs": 8, "causal": True, "leftpad": [0, 5]},
}  # fmt: skip


@in_each_dtype(STEPS, on_kernels=["decode", "chosen_rows"])
def test_cache(case, dtype, randn, ints, device):
    q_len, new, seqlens, interleaved = (
        case["queries"],
        case.get("new", 0),
        case.get("seqlens"),
        case.get("interleaved", True),
    )
    (slopes, slope_rows), page = slopes_of(case, 2, device, heads=4), 16 if "table" in case else 32
    angles = torch.rand(32, case.get("pairs", 0), device=device) * 6
    cos, sin = (angles.cos().bfloat16(), angles.sin().bfloat16()) if "pairs" in case else (None, None)

    def ours(q, k_cache, v_cache, k, v):
        given = (k, v) if new else (None, None)
        places = (
            ints(seqlens) if isinstance(seqlens, list) else seqlens,
            *(ints(case.get(name)) for name in ("rows", "leftpad", "table")),
        )
        out, lse = flash_attn_with_kvcache(
            q, k_cache, v_cache, *given, cos, sin, *places, *settings_of(case), interleaved, slopes, 0, True
        )
        assert out.is_contiguous()
        return out, lse, k_cache, v_cache

    def oracle(q, k_cache, v_cache, k, v):
        each, (keys, values) = [], (cache.flatten(0, 1) for cache in (k_cache, v_cache))
        for b in range(2):
            pages = case["table"][b] if "table" in case else [case.get("rows", (0, 1))[b]]
            slots = [number * page + slot for number in pages for slot in range(page)]
            old = seqlens[b] if isinstance(seqlens, list) else seqlens or 32
            queries, new_keys = q[b], k[b]
            if cos is not None:
                at = [old + i * ("causal" in case or "window" in case) for i in range(q_len)]
                queries = turned(queries, cos[at], sin[at], interleaved)
                new_keys = turned(new_keys, cos[old : old + new], sin[old : old + new], interleaved)
            keys[slots[old : old + new]], values[slots[old : old + new]] = new_keys, v[b]
            seen = slots[case.get("leftpad", (0, 0))[b] : old + new]
            each.append(attend(queries, keys[seen], values[seen], *settings_of(case), slope_rows[b]))
        out, lse = (torch.stack(results) for results in zip(*each, strict=True))
        return out, lse, k_cache, v_cache

    shapes = ((2, q_len, 4), (3, page, 2), (3, page, 2), (2, new, 2), (2, new, 2))
    assert_matches(ours, oracle, [randn(*shape, SIZE, dtype=dtype, grad=False) for shape in shapes])


def every_function(q, kv, cache, totals, seqlens, table, cos, slopes):
    k, v = kv.unbind(2)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    trained = flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes).flatten(0, 1)
    trained = trained + flash_attn_varlen_func(*packed, totals, totals, 6, 6, causal=True)
    with torch.no_grad():
        caches = cache.unbind(2)
        step = flash_attn_with_kvcache(q, *caches, k, v, cos, cos, seqlens, block_table=table, causal=True)
        paged = flash_attn_varlen_func(packed[0], *caches, totals, totals, 6, 6, block_table=table)
    return trained, step, paged, cache


def test_all_three_compile_to_one_graph(randn, ints):
    cos, slopes = (randn(*shape, dtype=torch.float64, grad=False) for shape in ((8, 2), (2,)))
    rest = (ints([0, 2, 6]), ints([4, 1]), ints([[0, 2], [1, -1]]), cos, slopes)
    compiled = torch.compile(every_function, fullgraph=True, backend="aot_eager")
    operands = [randn(2, 3, 2, 8, dtype=torch.float64), randn(2, 3, 2, 1, 8, dtype=torch.float64)]
    cache = randn(3, 4, 2, 1, 8, dtype=torch.float64, grad=False)
    assert_matches(lambda *x: compiled(*x, *rest), lambda *x: every_function(*x, *rest), [*operands, cache])


def test_stacked_operands_give_the_results_of_separate_ones(randn, ints):
    slopes, totals, other_totals = randn(2, dtype=torch.float64, grad=False), ints([0, 2, 5]), ints([0, 3, 5])
    options = (0.0, 0.3, True, (2, -1), 5.0, slopes)

    def stacked(qkv):
        q, kv = qkv[:, :, 0], qkv[:, :, 1:]
        return (
            flash_attn.flash_attn_qkvpacked_func(qkv, *options),
            flash_attn.flash_attn_kvpacked_func(q, kv, *options),
            flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], totals, 3, *options),
            flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], totals, other_totals, 3, 3, *options),
        )

    def separate(qkv):
        batched = flash_attn_func(*qkv.unbind(2), *options)
        packed = [flash_attn_varlen_func(*qkv[0].unbind(1), totals, x, 3, 3, *options) for x in (totals, other_totals)]
        return batched, batched, *packed

    compiled = torch.compile(stacked, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, separate, [randn(2, 5, 3, 2, 8, dtype=torch.float64)])


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_lengths(randn, ints):
    q, k, v = (randn(210, heads, SIZE, dtype=torch.bfloat16) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    totals, graph = ints([0, 70, 140, 210]), torch.cuda.CUDAGraph()

    def step():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = flash_attn_varlen_func(*leaves, totals, totals, 70, 70, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, q.detach())

    for _ in range(3):  # The third call and those after it are replays.
        first = step()
    with torch.cuda.graph(graph):
        captured = step()
    totals.copy_(ints([0, 3, 190, 200]))
    graph.replay()
    assert not torch.equal(captured[0], first[0])
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


Q, PACKED, TOTALS, ZERO = ones(1, 2, 4, 8), ones(2, 4, 8), torch.tensor([0, 2]), torch.tensor([0])

REFUSALS = {
    "dropout_p is 0.1, but must be 0 with return_attn_probs": lambda: flash_attn_func(
        Q, Q, Q, 0.1, return_attn_probs=True
    ),
    "k is of shape [1, 2, 4, 4], but must be of shape [1, keys, key heads, 8]": lambda: flash_attn_func(
        Q, Q[..., :4], Q
    ),
    "alibi_slopes is of shape [3], but must be of shape [4]": lambda: flash_attn_func(Q, Q, Q, alibi_slopes=ones(3)),
    "flash_attn_varlen_func: dropout_p is -0.5, but must be from 0 to 1": lambda: flash_attn_varlen_func(
        *[PACKED] * 3, TOTALS, TOTALS, 2, 2, -0.5
    ),
    "q is of shape [1, 2, 4, 8], but must be of shape [tokens,": lambda: flash_attn_varlen_func(
        Q, Q, Q, TOTALS, TOTALS, 2, 2
    ),
    "cu_seqlens_k is of shape [1], but must be of shape [2]": lambda: flash_attn_varlen_func(
        *[PACKED] * 3, TOTALS, ZERO, 2, 2
    ),
    "qkv is of shape [1, 2, 4, 8], but must be of shape [batch, tokens, 3,": lambda: (
        flash_attn.flash_attn_qkvpacked_func(Q)
    ),
    "cu_seqlens_q's length is 0": lambda: flash_attn_varlen_func(*[PACKED] * 3, ZERO[:0], ZERO[:0], 2, 2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message]()


CACHE_REFUSALS = {
    "one of k and v is None": {"v": None},
    "cache_seqlens is None, but must be given along with k and v": {"cache_seqlens": None},
    "cache_seqlens is 5, but must be from 0 to 4": {"cache_seqlens": 5},
    "cache_batch_idx is given, but must be None with a block_table": {
        "cache_batch_idx": ZERO,
        "block_table": ZERO[None],
    },
    "k_cache's batch is 1, but must be at least q's 2": {"q": ones(2, 2, 4, 8)},
    "k_cache's head count is 4, but must be a divisor of q's 6": {"q": ones(1, 2, 6, 8)},
    "one of rotary_cos and rotary_sin is None": {"rotary_cos": ones(6, 4)},
    "k is None, but must be given along with rotary_cos": {
        "k": None,
        "v": None,
        "rotary_cos": ones(6, 4),
        "rotary_sin": ones(6, 4),
    },
    "rotary_cos's length is 5, but must be at least the cache's capacity, 6": {
        "rotary_cos": ones(5, 4),
        "rotary_sin": ones(5, 4),
    },
    "rotary_cos's width is 8, but must be from 1 to 4": {"rotary_cos": ones(6, 8), "rotary_sin": ones(6, 8)},
    "cache_leftpad is of shape [2]": {"cache_leftpad": TOTALS},
    "alibi_slopes is of shape [3]": {"alibi_slopes": ones(3)},
    "window_left is -2": {"window_size": (-2, 0)},
    "softcap is -1.0": {"softcap": -1.0},
}


@pytest.mark.parametrize("message", CACHE_REFUSALS)
def test_a_refused_call_leaves_the_cache_alone(message):
    caches = torch.zeros(2, 1, 6, 4, 8)
    arguments = {"q": Q, "k_cache": caches[0], "v_cache": caches[1], "k": Q, "v": Q, "cache_seqlens": 0}
    with pytest.raises(ValueError, match=re.escape(f"flash_attn_with_kvcache: {message}")):
        flash_attn_with_kvcache(**arguments | CACHE_REFUSALS[message])
    assert not caches.any()


def test_slopes_have_no_gradient():
    with pytest.raises(RuntimeError, match="no gradient for alibi_slopes"):
        flash_attn_func(*[Q.double()] * 3, alibi_slopes=ones(4, requires_grad=True)).sum().backward()
