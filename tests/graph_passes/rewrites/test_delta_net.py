"""The gates, the rule and the gated norm of a gated delta net."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import cases, check

ops = torch.ops.opweld


@pytest.fixture
def rule_operands(randn):
    def make(tokens=3, grad=False):
        q, k, v = (randn(2, tokens, heads, 16, grad=grad) for heads in (2, 2, 4))
        g, beta = -randn(2, tokens, 4, grad=False).abs(), randn(2, tokens, 4, grad=False).sigmoid()
        return randn(2, 4, 16, 16, grad=False), q, k, v, g, beta

    return make


def repeated(x):
    return x.repeat_interleave(2, dim=2)


def rule(state, q, k, *rest, op=ops.chunk_gated_delta_rule, repeat=repeated):
    return op(repeat(q), repeat(k), *rest, None, state, True, True)


def step(state, *tokens, **settings):
    out, final_state = rule(state, *tokens, **settings)
    state.copy_(final_state)
    return out


def update(state, q, k, *rest):
    return ops.gated_delta_update(repeated(q), repeated(k), *rest, state, use_qk_l2norm_in_kernel=True)


def step_that_keeps_the_old_state(state, *tokens):
    out, final_state = rule(state, *tokens)
    out, old = out * 2, state.clone()
    state.copy_(final_state)
    return out, old


def step_into_another_state(state, *tokens):
    out, final_state = rule(state, *tokens)
    return out, torch.empty_like(state).copy_(final_state)


RULES = {
    "few tokens": (rule, {}, "recurrent_gated_delta_rule"),
    "many tokens": (step, {"tokens": 17}, "chunk_gated_delta_rule"),
    "gradients": (rule, {"grad": True}, "chunk_gated_delta_rule"),
    "written back": (step, {}, "gated_delta_update"),
    "recurrent": (lambda *operands: step(*operands, op=ops.recurrent_gated_delta_rule), {}, "gated_delta_update"),
    "in place": (update, {}, "gated_delta_update"),
    "in place for the state alone": (lambda *operands: [update(*operands)].clear(), {}, "gated_delta_update"),
    "old state kept": (step_that_keeps_the_old_state, {}, "recurrent_gated_delta_rule"),
    "written elsewhere": (step_into_another_state, {}, "recurrent_gated_delta_rule"),
}


@pytest.mark.parametrize(("program", "settings", "op"), **cases(RULES))
def test_the_rule_reads_each_key_head_once(program, settings, op, rule_operands):
    recorder = check(program, *rule_operands(**settings), fused={"gated_delta": 1})
    assert recorder.argument(op, "q").shape[2] == recorder.argument(op, "k").shape[2] == 2


def test_heads_that_are_tiled_stay_so(rule_operands):
    def tiled(*operands):
        return rule(*operands, repeat=lambda x: x.repeat(1, 1, 2, 1))

    recorder = check(tiled, *rule_operands(), fused={"gated_delta": 1}, functionalize=False)
    assert recorder.argument("recurrent_gated_delta_rule", "k").shape[2] == 4


def gates(x, a_weight, b_weight, log_rate, bias, *, softplus=F.softplus, rate=torch.exp, strength=torch.sigmoid):
    a, b = F.linear(x, a_weight), F.linear(x, b_weight)
    return -rate(log_rate.float()) * softplus(a.float() + bias), strength(b)


@pytest.fixture
def gate_operands(randn):
    def make(rows):
        return [randn(*shape, grad=False) for shape in ((rows, 32), (4, 32), (4, 32), (4,), (4,))]

    return make


@pytest.mark.parametrize(("rows", "op", "norms"), [(2, "gdn_norm_gating_proj", 0), (40, "gdn_gating_proj", 1)])
def test_gates_take_in_the_norm_of_a_decode_step(rows, op, norms, gate_operands, randn):
    def program(gain, x, *rest):
        return gates(F.rms_norm(x, (32,), gain, 1e-6), *rest)

    recorder = check(program, randn(32, grad=False), *gate_operands(rows), fused={"linear": 1, "norm": norms})
    assert recorder.calls(op)


OTHER_GATES = {
    "softplus": {"softplus": lambda x: F.softplus(x, beta=2)},
    "rate": {"rate": torch.abs},
    "strength": {"strength": torch.tanh},
}


@pytest.mark.parametrize("change", **cases(OTHER_GATES))
def test_other_gates(change, gate_operands):
    """Their two projections still share a launch."""
    recorder = check(
        lambda *operands: gates(*operands, **change), *gate_operands(40), fused={"linear": 1}, functionalize=False
    )
    assert recorder.calls("fused_qkv") and not recorder.calls("gdn_gating_proj")


def gated_norm(x, gate, weight, activation=F.silu, offset=None):
    wide = x.float()
    normalized = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    gain = weight if offset is None else weight.float() + offset
    return (gain * normalized * activation(gate.float())).to(x.dtype)


@pytest.mark.parametrize(("activation", "dtype"), [(F.silu, torch.bfloat16), (torch.sigmoid, torch.float32)])
def test_gated_norm(activation, dtype, randn):
    operands = (randn(*shape, dtype=dtype) for shape in ((6, 16), (6, 16), (16,)))
    recorder = check(gated_norm, *operands, activation, fused={"norm": 1})
    assert recorder.argument("gated_rms_norm", "activation") == activation.__name__
    assert recorder.argument("gated_rms_norm", "round_before_weight") == (dtype != torch.float32)


OTHER_NORMS = {
    "activation": (16, {"activation": torch.tanh}),
    "gain": (16, {"activation": torch.sigmoid, "offset": 1.0}),
    "one gate for a row": (1, {}),
}


@pytest.mark.parametrize(("gates", "change"), **cases(OTHER_NORMS))
def test_other_gated_norms(gates, change, randn):
    operands = (randn(6, 16), randn(6, gates), randn(16))
    assert check(gated_norm, *operands, **change, fused={"norm": 1}, functionalize=False).calls("rms_norm")
