"""Calls that were written for flash-linear-attention. The references compute them, since no kernel sees a keyword."""

import pytest
import torch
import torch.nn.functional as F

from opweld import chunk_gated_delta_rule as chunked
from opweld import recurrent_gated_delta_rule as recurrent

FORMS = pytest.mark.parametrize("rule", [chunked, recurrent])
KEYS, VALUES, HEADS, BOUNDS = 8, 6, 2, torch.tensor([0, 2, 5])


@pytest.fixture(autouse=True)
def run_the_kernels(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def tokens(dtypes=(torch.float32,) * 3):
    q, k = F.normalize(torch.randn(2, 1, 5, 1, KEYS), dim=-1)
    operands = (x.to(dtype) for x, dtype in zip((q, k, torch.randn(1, 5, HEADS, VALUES)), dtypes, strict=True))
    return *operands, -torch.rand(1, 5, HEADS), torch.rand(1, 5, HEADS)


def by_definition(q, k, v, g, beta, state):
    outs = []
    for query, key, value, decay, rate in zip(*(x.double().unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state.double() * decay.exp()[..., None, None]
        error = value - (key[..., None] * state).sum(2)
        state = state + key[..., None] * (rate[..., None] * error)[:, :, None]
        outs.append((query[..., None] * state).sum(2) * KEYS**-0.5)
    return torch.stack(outs, 1), state


def assert_near(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(
    "keywords",
    [
        {"chunk_size": 16, "chunk_indices": torch.tensor([[0, 0], [1, 0]]), "cu_seqlens_cpu": BOUNDS},
        {"use_graph": True, "max_num_seqs": 2, "disable_recompute": True},
        {"cp_context": None, "return_intermediate_states": False, "transpose_state_layout": False},
    ],
    ids=", ".join,
)
def test_keywords_that_do_not_change_the_result(keywords):
    inputs, settings = tokens(), {"cu_seqlens": BOUNDS, "output_final_state": True}
    assert_near(chunked(*inputs, **settings, **keywords), chunked(*inputs, **settings), 0)


@FORMS
@pytest.mark.parametrize("keyword", ["state_v_first", "transpose_state_layout"])
def test_states_with_values_first(rule, keyword):
    inputs, state = tokens(), torch.randn(1, HEADS, VALUES, KEYS)
    out, final = rule(*inputs, initial_state=state, output_final_state=True, **{keyword: True})
    assert_near((out, final.mT), by_definition(*inputs, state.mT))


@FORMS
@pytest.mark.parametrize(("keywords", "rate"), [({}, 1.0), ({"use_beta_sigmoid_in_kernel": True}, 0.7310586)])
def test_by_default_g_is_0_and_beta_is_1(rule, keywords, rate):
    (q, k, v, g, beta), state = tokens(), torch.randn(1, HEADS, KEYS, VALUES)
    settings = keywords | {"initial_state": state, "output_final_state": True}
    rates = torch.full_like(beta, rate)
    assert_near(rule(q, k, v, g, **settings), by_definition(q, k, v, g, rates, state))
    assert_near(rule(q, k, v, **settings), by_definition(q, k, v, 0 * g, rates, state))


@FORMS
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float16, torch.float32, torch.float16),
        (torch.float16, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_operands_of_several_dtypes_lose_no_precision(rule, dtypes):
    inputs, state = tokens(dtypes), torch.randn(1, HEADS, KEYS, VALUES)
    out, final = rule(*inputs, initial_state=state, output_final_state=True)
    expected_out, expected_final = by_definition(*inputs, state)
    assert out.dtype == dtypes[0 if rule is chunked else 2]
    assert_near([out], [expected_out], max(torch.finfo(out.dtype).eps, 1e-5))
    assert_near([final], [expected_final])


def test_a_pool_takes_the_same_keywords():
    q, k, v, g, beta = tokens((torch.float32, torch.float32, torch.float16))
    pool = torch.randn(3, HEADS, VALUES, KEYS)
    _, expected = by_definition(q, k, v, g, torch.ones_like(beta), pool[2:].mT)
    keywords = {"transpose_state_layout": True, "gk": None, "gv": None}
    out, _ = recurrent(q, k, v, g, initial_state=pool, state_indices=torch.tensor([2]), **keywords)
    assert out.dtype == v.dtype
    assert_near([pool[2:].mT], [expected])


def test_under_autocast_the_chunked_form_multiplies_in_16_bits():
    q, k, *rest = tokens((torch.float32, torch.float32, torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = chunked(q, k, *rest)
    assert out.dtype == torch.float32
    assert torch.equal(out, chunked(q.bfloat16(), k.bfloat16(), *rest)[0].float())


@pytest.mark.parametrize("is_compiled", [False, True])
@FORMS
def test_a_layers_call(rule, is_compiled):
    def layer(q, k, v, a, state, A_log, dt_bias):
        gate = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
        hints = {"chunk_size": 32, "chunk_indices": None, "cp_context": None} if rule is chunked else {"gk": None}
        states = {"initial_state": state, "output_final_state": True, "transpose_state_layout": True}
        return rule(q=q, k=k, v=v, g=a, **gate, **hints, **states)

    def expected(q, k, v, a, state, A_log, dt_bias):
        out, final = by_definition(q, k, v, -A_log.exp() * F.softplus(a + dt_bias), torch.ones_like(a), state.mT)
        return out, final.mT

    def results(function):
        outputs = function(*leaves)
        if rule is recurrent:
            return outputs
        return *outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), leaves)

    inputs = tokens((torch.float32, torch.float32, torch.float16))[:4]
    inputs += (torch.randn(1, HEADS, VALUES, KEYS), torch.randn(HEADS), torch.randn(HEADS))
    leaves = [x.requires_grad_(rule is chunked) for x in inputs]
    ours = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if is_compiled else layer
    assert_near(results(ours), results(expected), torch.finfo(torch.float16).eps)


@pytest.mark.parametrize(
    ("rule", "keywords", "message"),
    [
        (chunked, {"cp_context": object()}, "cp_context is given, but must be None"),
        (chunked, {"return_intermediate_states": True}, "return_intermediate_states is True, but must be False"),
        (chunked, {"allow_neg_eigval": True}, "allow_neg_eigval is True, but must be False without"),
        (chunked, {"g": None, "use_gate_in_kernel": True}, "g is None, but must be given with use_gate_in_kernel"),
        (chunked, {"k": torch.ones(1, 5, 1, KEYS, dtype=torch.int32)}, "k is torch.int32"),
        (
            chunked,
            {"initial_state": torch.ones(1, HEADS, KEYS, VALUES), "state_v_first": True},
            r"initial_state is of shape \[1, 2, 8, 6\], but must be of shape \[sequences, 2, 6, 8\]",
        ),
        (recurrent, {"gk": torch.ones(1, 5, HEADS, KEYS)}, "gk is given, but must be None"),
        (recurrent, {"gv": torch.ones(1, 5, HEADS, VALUES)}, "gv is given, but must be None"),
        (recurrent, {"beta": torch.ones(1, 5, HEADS, VALUES)}, r"beta is of shape \[1, 5, 2, 6\]"),
        (recurrent, {"use_exp2": True}, "unexpected keyword argument 'use_exp2'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rule, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rule(**dict(zip(("q", "k", "v", "g", "beta"), tokens(), strict=True)) | keywords)
