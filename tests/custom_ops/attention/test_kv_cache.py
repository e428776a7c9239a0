"""KV caches against torch's own attention, and at the edges of their memory."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld import KVCache
from opweld.custom_ops.attention.kv_cache.codec_reference import decode, hadamard
from opweld.fake_impls.kv_cache import FORMATS
from opweld.testing.accuracy import assert_accurate
from opweld.testing.drawing import with_layout
from tests import gpu_codegen

every_format = pytest.mark.parametrize("format", FORMATS)
_TENSORS = ("k", "v", "k_scales", "v_scales")


@pytest.fixture
def heads(randn):
    return lambda batch, count, length, dtype=torch.bfloat16: randn(batch, count, length, 128, dtype=dtype, grad=False)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, device=device)


def changed(cache, change):
    tensors = {name: getattr(cache, name) for name in _TENSORS}
    return dataclasses.replace(cache, **{name: change(x) for name, x in tensors.items() if x is not None})


def filled_with(byte):
    return lambda x: torch.full_like(x.view(torch.uint8), byte).view(x.dtype)


def contents(cache):
    """Each sequence's keys and values in order, in float64 and with the keys rotated back."""
    key_codec, value_codec = FORMATS[cache.format]
    k, v = decode(cache.k, cache.k_scales, key_codec).double(), decode(cache.v, cache.v_scales, value_codec).double()
    k = k if cache.k_scales is None else hadamard(k)
    if cache.block_table is None:
        return k, v
    return tuple(x[cache.block_table].transpose(1, 2).flatten(2, 3) for x in (k, v))


def assert_matches_sdpa(out, q, k, v, mask=None):
    def attend(dtype):
        return F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, enable_gqa=True)

    assert_accurate("out", out, attend(q.dtype), lambda: attend(torch.float64))


def paged(format, page_size, device, dtype=torch.bfloat16):
    """Room for two sequences of 128 tokens and two heads, on shuffled pages."""
    table = torch.randperm(256 // page_size, device=device).view(2, -1)
    return KVCache.allocate(table.numel(), 2, page_size, 128, format, block_table=table, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("format", "dtype", "page_size", "q_len"),
    [
        *((format, torch.bfloat16, 64, 1) for format in FORMATS),
        ("16-bit", torch.float32, 16, 5),
        ("int8-group64", torch.float16, 16, 2),
        ("fp8", torch.float16, 64, 3),
        ("rk8v4", torch.bfloat16, 16, 16),
    ],
    ids=str,
)
def test_attention_over_a_ragged_batch_matches_sdpa(format, dtype, page_size, q_len, heads, ints, device):
    cache, lengths = paged(format, page_size, device, dtype), ints([100, 33])
    q, k, v = heads(2, 8, q_len, dtype), heads(2, 2, 100, dtype), heads(2, 2, 100, dtype)
    cache.append(k, v, ints(0), counts=lengths)
    stored_k, stored_v = contents(cache)
    own_keys = lengths.view(2, 1, 1, 1) - q_len + torch.arange(q_len, device=device)[:, None]
    assert_matches_sdpa(cache.attend(q, lengths), q, stored_k, stored_v, torch.arange(128, device=device) <= own_keys)

    # Rounding to a step leaves an error of step / sqrt(12), and a group's largest value is under 3 deviations or so.
    allowed = {"plain": 0, "int8": 0.008, "fp8": 0.03, "int4": 0.11}
    for stored, given, codec in zip((stored_k, stored_v), (k, v), FORMATS[format], strict=True):
        assert (stored[0, :, :100] - given[0]).norm() <= allowed[codec.kind] * given[0].double().norm()
        assert not stored[1, :, 33:].any()


@every_format
@pytest.mark.parametrize("page_size", [64, 8])
def test_what_lies_outside_the_filled_part_changes_nothing(format, page_size, heads, ints, device):
    """Bytes of 0xFF are NaN as floats, as scales and as fp8."""
    clean, starts, lengths = paged(format, page_size, device), ints([5, 0]), ints([42, 0])
    q, k, v = heads(2, 2, 1), heads(2, 2, 37), heads(2, 2, 37)
    outs = []
    for cache in (clean, changed(clean, filled_with(0xFF))):
        cache.append(k, v, starts, counts=lengths - starts)
        outs.append(cache.attend(q, lengths, starts=starts))
    assert torch.equal(*outs)
    assert outs[0][0].all() and not outs[0][1].any()


@every_format
def test_places_out_of_range_are_neither_written_nor_read(format, heads, ints, device):
    """The cache is the middle two of six pages, and the table the middle of a wider one that points into the cache."""
    whole = changed(KVCache.allocate(6, 1, 64, 128, format, device=device), filled_with(0xFF))
    table = ints([[1, 1, 0, -1, 2, 1 << 32, 1, 1]])[:, 2:6]
    cache = dataclasses.replace(changed(whole, lambda x: x[2:4]), block_table=table)
    positions = ints([[-1, -65, 64, 128, 192, 256, 1 << 32, -(1 << 63), (1 << 63) - 1, 63]])
    k, v = heads(1, 1, 10), heads(1, 1, 10)
    cache.append(k, v, positions)
    for tensor in whole.tensors:
        assert (tensor.view(torch.uint8) != 0xFF).any(-1).nonzero().tolist() == [[2, 0, 63]]

    out = cache.attend(heads(1, 1, 1), ints(1 << 40), starts=ints(63))
    value = decode(cache.v, cache.v_scales, FORMATS[format][1])[0, 0, 63]
    torch.testing.assert_close(out.flatten(), value.to(out.dtype))


def test_a_sequence_without_a_table_does_not_spill_into_its_neighbours(heads, ints, device):
    cache, k = KVCache.allocate(3, 1, 4, 128, device=device), heads(3, 1, 3)
    cache.append(k, k, ints([3, 4, -2]))
    assert cache.k.any(-1).nonzero().tolist() == [[0, 0, 3], [2, 0, 0]]
    assert torch.equal(cache.k[0, 0, 3], k[0, 0, 0]) and torch.equal(cache.v[2, 0, 0], k[2, 0, 2])


@pytest.mark.parametrize("layout", ["offset", "stepped"])
@pytest.mark.parametrize("format", ["int8-group64", "rk8v4"])
def test_codes_that_do_not_lie_in_whole_words(format, layout, heads, ints, device):
    cache, q = KVCache.allocate(1, 1, 20, 128, format, device=device), heads(1, 4, 1)
    cache.append(heads(1, 1, 20), heads(1, 1, 20), ints(0))
    assert_matches_sdpa(changed(cache, lambda x: with_layout(x, layout)).attend(q), q, *contents(cache))


@pytest.mark.parametrize("format", list(FORMATS)[1:])
def test_rope_append_quantises_the_keys_that_it_would_store_plain(format, heads, randn, ints, device):
    q, k, v = heads(1, 2, 3), heads(1, 1, 3), heads(1, 1, 3)
    cos, sin, gain = randn(3, 64, grad=False), randn(3, 64, grad=False), randn(128, grad=False)
    plain, fused, apart = (KVCache.allocate(1, 1, 8, 128, each, device=device) for each in ("16-bit", format, format))
    queries = [cache.rope_append(q, k, v, cos, sin, ints(2), k_norm_weight=gain) for cache in (plain, fused)]
    apart.append(plain.k[:, :, 2:5], v, ints(2))
    assert torch.equal(*queries)
    assert all(map(torch.equal, fused.tensors, apart.tensors))
    assert fused.k[:, :, 2:5].any(-1).all()


def test_the_states_of_two_halves_merge_into_that_of_the_whole(heads, ints):
    q, k, v = (heads(3, count, length, torch.float32) for count, length in ((2, 2), (1, 30), (1, 30)))
    cache, middle = KVCache(k, v), ints([13, 0, 30])
    halves = [
        cache.attend(q, end, starts=start, causal=False, return_lse=True)
        for start, end in ((ints([0, 0, 0]), middle), (middle, ints([30, 30, 30])))
    ]
    # Other libraries leave the output of a row without keys unwritten.
    halves[0][0][1] = torch.nan
    out, lse = opweld.merge_attention_states(*halves[0], *halves[1])
    assert_matches_sdpa(out, q, k, v)
    torch.testing.assert_close(lse, (q.double() @ k.double().mT * 128**-0.5).logsumexp(-1).float())


def test_two_empty_states_merge_into_an_empty_one(device):
    state = torch.full((1, 1, 1, 8), torch.nan, device=device), torch.full((1, 1, 1), -torch.inf, device=device)
    out, lse = opweld.merge_attention_states(*state, *state)
    assert not out.any() and lse.item() == -torch.inf


def test_an_infinite_log_sum_exp_stays_so_in_a_merge(device):
    out = torch.ones(1, 1, 3, 8, device=device)
    parts = torch.tensor([[torch.inf] * 3, [0, torch.inf, torch.nan]], device=device).view(2, 1, 1, 3)
    _, lse = opweld.merge_attention_states(out, parts[0], out, parts[1])
    torch.testing.assert_close(lse, parts.logsumexp(0), equal_nan=True)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_visible_range_encloses_what_attention_needs(hidden, heads, device):
    shown = torch.zeros(3, 1, 2, 40, dtype=torch.bool, device=device)
    shown[0, 0, 0, 3:9] = shown[0, 0, 1, 20] = shown[1, 0, :, 39] = True
    mask = shown if hidden is False else torch.where(shown, 0.0, hidden)
    starts, lengths = opweld.visible_range(mask, 40)
    assert (starts[:2].tolist(), lengths[:2].tolist()) == ([3, 39], [21, 40])
    # A row that a finite value hides wholly attends to every key.
    assert (lengths - starts)[2].clamp(min=0) == (0 if hidden in (False, -torch.inf) else 40)

    q, cache = heads(3, 1, 2, torch.float32), KVCache(heads(3, 1, 40, torch.float32), heads(3, 1, 40, torch.float32))
    bounded = cache.attend(q, lengths, starts=starts, mask=mask, causal=False)
    torch.testing.assert_close(bounded, cache.attend(q, mask=mask, causal=False))


def test_visible_range_of_a_broadcast_mask_and_of_no_keys(device):
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    assert [bound.item() for bound in opweld.visible_range(mask, 7)] == [0, 7]
    assert [bound.item() for bound in opweld.visible_range(mask[..., :0], 0)] == [0, 0]


@pytest.mark.no_device
@pytest.mark.parametrize("queries", [1, 4])
def test_visible_range_of_a_dynamic_length_compiles_for_a_gpu(queries, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    torch.compiler.reset()
    mask = (torch.arange(40) // 10 == 1).repeat(2, 1, queries, 1)
    with gpu_codegen.checking_each_graph(monkeypatch, tmp_path) as kernels:
        bounds = torch.compile(lambda mask: opweld.visible_range(mask, mask.shape[3]), dynamic=True)(mask)
    assert [bound.tolist() for bound in bounds] == [[10, 10], [20, 20]]
    assert kernels


def test_a_decode_loop_compiles_once_and_updates_the_cache(heads, ints, device):
    def step(q, k, v, position):
        cache.append(k, v, position)
        return cache.attend(q, position + 1)

    cache, q, k, v = KVCache.allocate(1, 1, 8, 128, device=device), heads(1, 2, 3), heads(1, 1, 3), heads(1, 1, 3)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    outs = []
    for at in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            outs.append(compiled(*(x[:, :, at : at + 1].clone() for x in (q, k, v)), ints(at)))
    assert_matches_sdpa(torch.cat(outs, 2), q, k, v, torch.ones(3, 3, dtype=torch.bool, device=device).tril())


def _allocate(format="int8-group64", **fields):
    return dataclasses.replace(KVCache.allocate(1, 2, 8, 64, format), **fields)


_ROWS, _FIRST = torch.ones(1, 2, 1, 64, dtype=torch.bfloat16), torch.tensor(0)
REFUSALS = {
    "format is 'int3', but must be '16-bit' or": lambda: KVCache.allocate(1, 1, 8, 64, "int3"),
    "head_size is 96, but must be 64 or 128 or 256 in format 'fp8'": lambda: KVCache.allocate(1, 1, 8, 96, "fp8"),
    "value_size is 513, but must be from 1 to 512": lambda: KVCache.allocate(1, 1, 8, 64, value_size=513),
    "dtype is torch.int8, but must be torch.float16": lambda: KVCache.allocate(1, 1, 8, 64, dtype=torch.int8),
    "k_scales is None, but must be given in format": lambda: _allocate(k_scales=None).attend(_ROWS),
    "v_scales is given, but must be None": lambda: _allocate("16-bit", v_scales=_ROWS).attend(_ROWS),
    "k_cache is torch.bfloat16, but must be torch.float16": lambda: _allocate("16-bit").attend(_ROWS.half()),
    "k_cache's head count is 2, but must be a divisor of q's 1": lambda: _allocate().attend(_ROWS[:, :1]),
    "lengths is torch.float32, but must be torch.int32": lambda: _allocate().attend(_ROWS, torch.ones(1)),
    "one of q_rope and k_rope_cache is None": lambda: _allocate().attend(_ROWS, q_rope=_ROWS),
    "block_table is of shape [2, 1], but must be of shape [1, pages of a sequence]": (
        lambda: _allocate(block_table=_FIRST.expand(2, 1)).attend(_ROWS)
    ),
    "k's head count is 1, but must be k_cache's 2": lambda: _allocate().append(_ROWS[:, :1], _ROWS[:, :1], _FIRST),
    "positions is of shape [1, 2], but must be of shape [1, 1]": (
        lambda: _allocate().append(_ROWS, _ROWS, _FIRST.expand(1, 2))
    ),
    "v_cache is an expanded tensor": (
        lambda: _allocate("16-bit", v=_ROWS.expand(1, 2, 8, 64)).append(_ROWS, _ROWS, _FIRST)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError)) as refusal:
        REFUSALS[message]()
    assert message in str(refusal.value)
