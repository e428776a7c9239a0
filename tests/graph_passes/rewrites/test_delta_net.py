"""The gates, the rule and the gated norm of a gated delta net."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import opweld
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, cases, check, launches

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


def varlen_layer(x, cu_seqlens, slots, history, states, qkv_weight, z_weight, taps, gain, *gate_parameters):
    """Qwen3.5's, with two key heads and four value heads of 16."""
    mixed = ops.causal_conv1d_update(F.linear(x, qkv_weight).mT, history, taps, None, "silu", slots, None, cu_seqlens)
    q, k, v = (part.reshape(1, x.shape[1], -1, 16) for part in mixed.mT.split([32, 32, 64], -1))
    g, beta = gates(x, *gate_parameters)
    out = ops.gated_delta_update(repeated(q), repeated(k), v, g, beta, states, slots, None, None, True, cu_seqlens)
    return gated_norm(out.reshape(-1, 16), F.linear(x, z_weight).reshape(-1, 16), gain)


@pytest.fixture
def varlen_operands(randn, device):
    def make(length, bounds, dtype=torch.float32):
        shapes = ((1, length, 32), (5, 128, 4), (128, 32), (64, 32), (128, 4), (16,), (4, 32), (4, 32), (4,), (4,))
        x, history, *parameters = (randn(*shape, dtype=dtype, grad=False) / 2 for shape in shapes)
        step = torch.tensor(bounds, device=device), torch.arange(len(bounds) - 1, device=device).flip(0)
        return x, *step, history, randn(5, 4, 16, 16, dtype=torch.float32, grad=False), *parameters

    return make


def test_one_graph_serves_varlen_steps_of_every_size(varlen_operands):
    recorder = Recorder()
    compiled = torch.compile(varlen_layer, backend=recorder, fullgraph=True)

    def with_dynamic_sizes(x, cu_seqlens, slots, *rest):
        for tensor, axis in ((x, 1), (cu_seqlens, 0), (slots, 0)):
            torch._dynamo.mark_dynamic(tensor, axis)
        return compiled(x, cu_seqlens, slots, *rest)

    for step in ((50, [0, 1, 41, 41, 44]), (2, [0, 1, 2]), (700, [0, 1, 2, 690])):
        assert_same_behaviour(with_dynamic_sizes, varlen_layer, varlen_operands(*step))
    assert len(recorder.graphs) == 1 and not recorder.reasons
    assert recorder.calls("gdn_gating_proj") and recorder.calls("gated_rms_norm")
    assert recorder.argument("gated_delta_update", "k").shape[2] == 2
    assert isinstance(recorder.argument("gated_delta_update", "cu_seqlens").shape[0], torch.SymInt)


def test_the_default_policy_fuses_around_a_varlen_step(varlen_operands):
    operands = varlen_operands(50, [0, 1, 41, 41, 44], torch.bfloat16)
    torch._dynamo.mark_dynamic(operands[0], 1)
    report = opweld.explain.on("sm_90")(varlen_layer, *operands)
    assert report.fused == {"gated_delta": 1, "linear": 2, "norm": 1}


def test_inductor_updates_the_pools_of_a_varlen_step_in_place(varlen_operands):
    x, cu_seqlens, slots, history, *rest = varlen_operands(50, [0, 1, 41, 41, 44])
    operands = (x, cu_seqlens, slots, history.mT.contiguous().mT, *rest)
    compiled = torch.compile(varlen_layer, backend="opweld", options=ALWAYS, fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(assert_same_behaviour, compiled, varlen_layer, operands)
    assert launches(code) == [
        "fused_qkv",
        "causal_conv1d_update",
        "gdn_gating_proj",
        "gated_delta_update",
        "gated_rms_norm",
    ]
