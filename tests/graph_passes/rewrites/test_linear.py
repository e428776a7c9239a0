from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from opweld.graph_passes import policy
from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

WIDTH = 32
OPS = ("fused_linear", "fused_qkv", "fused_gate_up")


@pytest.fixture
def operands(randn):
    """Rows, a weight that leaves them as wide, one that doubles them, a bias and a gain."""

    def make(rows=(2, 1), dtype=torch.float32):
        shapes = [(*rows, WIDTH), (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH,), (WIDTH,)]
        return [randn(*shape, dtype=dtype, grad=False) / 2 for shape in shapes]

    return make


def norm(x, gain):
    return F.rms_norm(x, (WIDTH,), gain, 0.1)


def shared_input(x, w, wide, b, gain):
    x = norm(x, gain)
    return F.linear(x, w, b), F.linear(x, wide), F.linear(x, w), F.linear(x, wide[1:])


def gated(x, w, wide, b, gain):
    x = norm(x, gain)
    return F.gelu(F.linear(x, w, b)) * F.linear(x, wide[WIDTH:])


def one_weight_for_gate_and_up(x, w, wide, b, gain):
    gate, up = F.linear(x, wide).chunk(2, -1)
    return F.linear(F.silu(gate) * up, w) + x


def gate_used_elsewhere(x, w, wide, b, gain):
    gate = F.linear(x, w)
    return F.silu(gate) * F.linear(x, wide[WIDTH:]), gate


def norm_used_elsewhere(x, w, wide, b, gain):
    x = norm(x, gain)
    return F.linear(x, w) + x


def added_in_place(x, w, wide, b, gain):
    x += F.linear(x, w)
    return x * 2


def input_changes_between(x, w, wide, b, gain):
    first = F.linear(x, w)
    x.mul_(2)
    return first, F.linear(x, wide)


def weight_from_the_first(x, w, wide, b, gain):
    first = F.linear(x, w)
    return F.linear(x, first.flatten(0, 1))


ALONE, TWO = {"fused_linear": 1}, {"fused_linear": 2}
PROGRAMS = {
    "norm and residual": (lambda x, w, wide, b, gain: x + F.linear(norm(x, gain), w, b), ALONE, {}),
    "shared input": (shared_input, ALONE | {"fused_qkv": 1}, {}),
    "gated": (gated, {"fused_gate_up": 1}, {}),
    "one weight for gate and up": (one_weight_for_gate_and_up, ALONE | {"fused_gate_up": 1}, {}),
    "gate used elsewhere": (gate_used_elsewhere, TWO, {"glu": 1}),
    "norm used elsewhere": (norm_used_elsewhere, ALONE, {"norm": 1}),
    "addend broadcasts": (lambda x, w, wide, b, gain: F.linear(x, w) + gain, ALONE, {}),
    "addend is scaled": (lambda x, w, wide, b, gain: torch.add(F.linear(x, w), x, alpha=2), ALONE, {}),
    "added in place": (added_in_place, ALONE, {}),
    "layer norm": (lambda x, w, wide, b, gain: F.linear(F.layer_norm(x, (WIDTH,)), w), ALONE, {"norm": 1}),
    "norm over parts": (
        lambda x, w, wide, b, gain: F.linear(F.rms_norm(x.view(2, 2, -1), (WIDTH // 2,)).view(2, WIDTH), w),
        ALONE,
        {"norm": 1},
    ),
    "input changes between": (input_changes_between, TWO, {}),
    "weight from the first": (weight_from_the_first, TWO, {}),
}


@pytest.mark.parametrize(("program", "ops", "others"), **cases(PROGRAMS))
def test_what_is_taken_in(program, ops, others, operands):
    recorder = check(program, *operands(), fused={"linear": sum(ops.values())} | others)
    assert Counter({op: len(recorder.calls(op)) for op in OPS}) == Counter(ops)


def test_the_weights_are_read_in_place(operands):
    recorder = check(one_weight_for_gate_and_up, *operands(dtype=torch.bfloat16), fused={"linear": 2})
    gate, up = (recorder.argument("fused_gate_up", name) for name in ("gate_weight", "up_weight"))
    assert gate.untyped_storage()._cdata == up.untyped_storage()._cdata
    assert recorder.argument("fused_linear", "residual") is not None


def project(x, w, *_):
    return F.linear(x, w)


@pytest.mark.parametrize(("rows", "fused"), [((), 1), ((policy.FEW_ROWS,), 1), ((policy.FEW_ROWS + 1,), 0)])
def test_only_few_rows_are_a_site(rows, fused, operands):
    check(project, *operands(rows), fused={"linear": fused})


def test_rows_that_may_grow_are_no_site(operands):
    check(project, *operands(), fused={}, dynamic=True)


def gate_changes_between(x, w, wide, b, gain):
    gate = F.linear(x, w)
    x.mul_(2)
    return F.silu(gate) * F.linear(x, w)


def gated_alone(x, wide):
    return F.silu(F.linear(x, wide[:WIDTH])) * F.linear(x, wide[WIDTH:])


MANY = (3, policy.FEW_ROWS)
PREFILLS = {
    "gated": (gated, {"fused_gate_up": 1}, {"norm": 1}, None),
    "one weight for gate and up": (one_weight_for_gate_and_up, {"fused_gate_up": 1, "fused_linear": 1}, {}, None),
    "gate used elsewhere": (gate_used_elsewhere, {}, {"glu": 1}, "used elsewhere"),
    "input changes between": (gate_changes_between, {}, {"glu": 1}, None),
    "two inputs": (lambda x, w, *_: F.silu(F.linear(x, w)) * F.linear(x * 2, w), {}, {"glu": 1}, None),
    "shared input": (shared_input, {"fused_qkv": 1}, {"norm": 1}, None),
    "an activated layer goes alone": (
        lambda x, w, wide, *_: (F.linear(x, w), F.gelu(F.linear(x, wide)), F.linear(x, w * 2)),
        {"fused_qkv": 1, "fused_linear": 1},
        {},
        None,
    ),
}


@pytest.mark.parametrize(("program", "ops", "others", "declined"), **cases(PREFILLS))
def test_many_rows_are_a_site_only_with_what_spares_a_pass_or_a_launch(program, ops, others, declined, operands):
    recorder = check(program, *operands(MANY), fused={"linear": sum(ops.values())} | others, declined=declined)
    assert Counter({op: len(recorder.calls(op)) for op in OPS}) == Counter(ops)


def test_blocks_that_attend_to_one_input_each_have_their_own_launch(operands):
    def program(x, w, wide, *_):
        q = x[:, None]
        for k_weight, v_weight in ((w, wide[:WIDTH]), (wide[WIDTH:], w)) * 2:
            q = F.scaled_dot_product_attention(q, F.linear(x, k_weight)[:, None], F.linear(x, v_weight)[:, None])
        return q

    recorder = check(program, *operands(MANY), fused={"attention": 4, "linear": 4})
    assert [node.args[3] for node in recorder.calls("fused_qkv")] == [None] * 4


def test_one_gated_graph_serves_every_number_of_rows(operands):
    recorder, (x, *rest) = Recorder(), operands((50,))
    compiled = torch.compile(one_weight_for_gate_and_up, backend=recorder, fullgraph=True, dynamic=True)
    for rows in (50, 7):
        assert_same_behaviour(compiled, one_weight_for_gate_and_up, (x[:rows], *rest))
    assert len(recorder.graphs) == len(recorder.calls("fused_gate_up")) == 1


def test_many_gated_rows_are_no_site_in_training_or_under_autocast(operands, device):
    x, _, wide, *_ = operands(MANY)
    check(torch.autocast(device, torch.bfloat16)(gated_alone), x, wide, fused={"glu": 1})
    check(gated_alone, x, wide.requires_grad_(), fused={"glu": 1})


def test_training_is_no_site(operands):
    x, w, *_ = operands()
    check(project, x, w.requires_grad_(), fused={})


def test_autocast_would_copy_the_weight(operands, device):
    def program(x, w, *_):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, w)

    check(program, *operands(), fused={}, declined="autocast")
