"""A token's write joins the attention that follows it, unless something could tell."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import cases, check
from tests.graph_passes.rewrites.test_cache import rotate

CAPACITY, SIZE = 80, 16
FUSED = {"cache": 1, "attention": 1}


@pytest.fixture
def step(randn, device):
    def make(tokens=1, position=70):
        caches = [randn(2, 2, CAPACITY, SIZE, grad=False) for _ in "kv"]
        new = [randn(2, heads, tokens, SIZE, grad=False) for heads in (4, 2, 2)]
        tables = [randn(1, 1, tokens, SIZE, grad=False) for _ in range(2)]
        return *caches, torch.arange(position, position + tokens, device=device), *new, *tables

    return make


def layer(between=lambda **_: None, seen=0):
    def program(keys, values, positions, q, k, v, cos, sin):
        mask = torch.arange(CAPACITY, device=q.device) <= positions[:, None] + seen
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        other = between(keys=keys, q=q, v=v, positions=positions)
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True), other

    return program


@pytest.mark.parametrize("position", [0, 63, 64, CAPACITY - 1])
@pytest.mark.parametrize("seen", [0, 5], ids=["last", "among others"])
def test_they_become_one_call(seen, position, step):
    recorder = check(layer(seen=seen), *step(position=position), fused=FUSED)
    assert len(recorder.calls("rope_cache_attention")) == 1
    assert not recorder.calls("rope_cache_append") + recorder.calls("cache_attention")


def test_a_token_that_is_hidden_is_written_all_the_same(step):
    assert check(layer(seen=-20), *step(), fused=FUSED).calls("rope_cache_attention")


BETWEEN = {
    "the cache is read": lambda keys, **_: keys.sum(),
    "the cache is written": lambda keys, **_: keys.mul_(2).sum(),
    "the new value is overwritten": lambda v, **_: v.zero_(),
    "the position moves on": lambda positions, **_: positions.sub_(3),
    "the query is returned": lambda q, **_: q,
}


@pytest.mark.parametrize("case", **cases(BETWEEN))
def test_they_stay_apart(case, step):
    recorder = check(layer(case), *step(), fused=FUSED)
    assert recorder.calls("rope_cache_append") and not recorder.calls("rope_cache_attention")


def test_several_tokens_stay_apart(step):
    assert not check(layer(), *step(tokens=2), fused=FUSED).calls("rope_cache_attention")


@pytest.mark.parametrize("with_lse", [False, True])
def test_a_users_own_calls_join_unless_the_log_sum_exp_is_used(with_lse, step):
    def program(keys, values, positions, q, k, v, cos, sin):
        q = opweld.rope_cache_append(q, k, v, cos[0], sin[0], keys, values, positions[None])
        return opweld.cache_attention(q, keys, values, positions + 1)[: 1 + with_lse]

    assert len(check(program, *step(), fused={}).calls("rope_cache_attention")) == (not with_lse)
