from functools import partial

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes.rewrites.cache_positions import OVERFLOW
from tests.graph_passes.harness import Recorder, cases, check

CAPACITY, TOKENS, SIZE = 12, 3, 16
ONE = {"cache": 1}


@pytest.fixture
def step(randn, device):
    """The caches, the counter, a query, a key, a value, the tables and a gain."""

    def make(length=4):
        caches = [randn(2, 2, CAPACITY, SIZE, grad=False) for _ in "kv"]
        new = [randn(2, heads, TOKENS, SIZE, grad=False) for heads in (4, 2, 2)]
        tables = [randn(1, 1, TOKENS, SIZE, grad=False) for _ in range(2)]
        return *caches, torch.tensor(length, device=device), *new, *tables, randn(SIZE, grad=False)

    return make


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def write(keys, values, counter, k, v, *, advance=True):
    positions = torch.arange(TOKENS, device=k.device) + counter
    if advance:
        counter.add_(TOKENS)
    keys.index_copy_(2, positions, k)
    values.index_copy_(2, positions, v)


def plain(keys, values, counter, q, k, v, *_, **options):
    write(keys, values, counter, k, v, **options)
    return keys + values


def rotated(keys, values, counter, q, k, v, cos, sin, gain, eps=(), returns_key=False):
    if eps:
        q, k = F.rms_norm(q, (SIZE,), gain, eps[0]), F.rms_norm(k, (SIZE,), gain, eps[1])
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    write(keys, values, counter, k, v)
    return (q, k) if returns_key else q


def scattered(keys, values, counter, q, k, v, *_):
    positions = (torch.arange(TOKENS, device=k.device) * 5 + counter) % CAPACITY
    return keys.index_copy_(2, positions, k) * 2, values.index_copy_(-2, positions, v) * 2


def reads_the_counter_again(keys, values, counter, q, k, v, *_):
    write(keys, values, counter, k, v)
    return counter * 2


def twice(keys, values, counter, q, k, v, *_):
    write(keys, values, counter, k, v)
    write(keys, values, counter, v, k)
    return q + 1


def moved_and_copied(keys, values, counter, q, k, v, *_, offsets_move=False):
    offsets = torch.arange(TOKENS, device=k.device)
    if offsets_move:
        offsets[0] = -2
    positions = offsets.clone() + counter
    if not offsets_move:
        positions[0] = 0
    positions = positions.clone()
    counter.add_(TOKENS)
    return keys.index_copy_(2, positions, k) + values.index_copy_(2, positions, v)


FUSED = {
    "positions moved and copied": (moved_and_copied, ONE, "kv_cache_append"),
    "offsets moved and copied": (partial(moved_and_copied, offsets_move=True), ONE, "kv_cache_append"),
    "plain": (plain, ONE, "kv_cache_append"),
    "counter stays": (partial(plain, advance=False), ONE, "kv_cache_append"),
    "any positions": (scattered, ONE, "kv_cache_append"),
    "counter read again": (reads_the_counter_again, ONE, "kv_cache_append"),
    "one counter for two writes": (twice, {"cache": 2}, "kv_cache_append"),
    "rotated": (rotated, ONE, "rope_cache_append"),
    "normed": (partial(rotated, eps=(0.1, 0.1)), ONE, "rope_cache_append"),
    "norms that differ": (partial(rotated, eps=(0.1, 0.5)), ONE | {"norm": 2}, "rope_cache_append"),
    "key used elsewhere": (partial(rotated, returns_key=True), ONE | {"rope": 1}, "kv_cache_append"),
}


@pytest.mark.parametrize(("program", "fused", "op"), **cases(FUSED))
def test_writes(program, fused, op, step):
    assert len(check(program, *step(), fused=fused).calls(op)) == fused["cache"]


def test_the_last_slots_can_be_written(step):
    check(plain, *step(CAPACITY - TOKENS), fused=ONE)


@pytest.mark.parametrize("length", [CAPACITY - TOKENS + 1, -1])
@pytest.mark.parametrize("advance", [True, False])
def test_a_position_outside_the_cache_raises_as_in_eager(length, advance, step):
    operands = [tensor.cpu() for tensor in step(length)]  # an assertion on a GPU would end the process's use of it
    with pytest.raises(RuntimeError, match=OVERFLOW):
        torch.compile(plain, backend=Recorder(), fullgraph=True)(*operands, advance=advance)


def test_the_users_own_call_drops_what_does_not_fit(step):
    def program(keys, values, counter, q, k, v, *_):
        opweld.kv_cache_append(k, v, keys, values, counter)
        return q + 1

    check(program, *step(CAPACITY - 1), fused={})


def calls_the_op(keys, values, counter, q, k, v, cos, sin, gain, reads_first=False):
    q, k = (rotate(F.rms_norm(x, (SIZE,), gain, 1e-6), cos, sin) for x in (q, k))
    before = keys * 2 if reads_first else None
    opweld.kv_cache_append(k, v, keys, values, counter)
    return q, before, keys + values


@pytest.mark.parametrize("length", [4, CAPACITY - 1])
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_call_of_the_op_takes_in_the_norms_and_the_rotation(length, reads_first, step):
    recorder = check(partial(calls_the_op, reads_first=reads_first), *step(length), fused=ONE)
    assert recorder.argument("rope_cache_append", "q_norm_weight") is not None
    assert not recorder.calls("kv_cache_append")


def test_a_call_of_the_op_stays_if_the_query_is_needed_before_the_cache_is_read(step):
    def program(keys, values, counter, q, k, v, cos, sin, gain):
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        early = q.sum() + keys
        opweld.kv_cache_append(k, v, keys, values, counter)
        return early, keys * 1

    check(program, *step(), fused={"rope": 1}, declined="used midway")


def other_positions(keys, values, counter, q, k, v, *_):
    positions = torch.arange(TOKENS, device=k.device) + counter
    return keys.index_copy_(2, positions, k) + values.index_copy_(2, positions + 1, v)


def positions_move(keys, values, counter, q, k, v, *_):
    positions = torch.arange(TOKENS, device=k.device) + counter
    return keys.index_copy_(2, positions, k) + values.index_copy_(2, positions.add_(1), v)


def out_of_place(keys, values, counter, q, k, v, *_):
    positions = torch.arange(TOKENS, device=k.device) + counter
    return keys.index_copy(2, positions, k) + values.index_copy(2, positions, v)


def one_tensor(keys, values, counter, q, k, v, *_):
    write(keys, keys, counter, k, v)
    return q + 1


def read_between(keys, values, counter, q, k, v, *_):
    positions = torch.arange(TOKENS, device=k.device) + counter
    total = keys.index_copy_(2, positions, k) + values
    return values.index_copy_(2, positions, v) + total


def values_from_the_keys(keys, values, counter, q, k, v, *_):
    old = keys[:, :, 3 : 3 + TOKENS]
    write(keys, values, counter, k, old)
    return q + 1


NEAR_MISSES = {
    "other positions": (other_positions, None),
    "positions move": (positions_move, None),
    "out of place": (out_of_place, None),
    "one tensor": (one_tensor, None),
    "read between": (read_between, "used midway"),
    "values from the keys": (values_from_the_keys, "modified midway"),
}


@pytest.mark.parametrize(("program", "reason"), **cases(NEAR_MISSES))
def test_near_misses(program, reason, step):
    check(program, *step(), fused={}, declined=reason)


def test_a_cache_that_needs_a_gradient_stays(step):
    operands = step()
    operands[4].requires_grad_()
    check(plain, *operands, fused={}, declined="needs a gradient")
