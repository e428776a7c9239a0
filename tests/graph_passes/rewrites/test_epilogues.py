import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

WIDTH = 32


@pytest.fixture(params=[40, 1], ids=["prefill", "decode"])
def operands(request, randn):
    """Rows, a weight, a bias, and a factor for each sequence and output."""
    shapes = [(2, request.param, WIDTH), (WIDTH, WIDTH), (WIDTH,), (2, 1, WIDTH)]
    return [randn(*shape, dtype=torch.bfloat16, grad=False) / 2 for shape in shapes]


def gpt2_gelu(y):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


ACTIVATIONS = {
    "gelu": (F.gelu, "gelu"),
    "tanh": (lambda y: F.gelu(y, approximate="tanh"), "gelu_tanh"),
    "written out": (gpt2_gelu, "gelu_tanh"),
    "in float32": (lambda y: F.gelu(y.float()).to(y.dtype), "gelu"),
    "relu in place": (lambda y: F.relu(y, inplace=True), "relu"),
    "silu": (lambda y: y * y.sigmoid(), "silu"),
    "CLIP's": (lambda y: y * torch.sigmoid(1.702 * y), "quick_gelu"),
}


@pytest.mark.parametrize(("function", "name"), **cases(ACTIVATIONS))
def test_an_activation_is_taken_in(function, name, operands):
    recorder = check(lambda x, w, b, _: function(F.linear(x, w, b)), *operands, fused={"linear": 1})
    assert recorder.argument("fused_linear", "activation") == name


def wan(x, w, b, gate):
    return (x.float() + F.linear(x, w, b).float() * gate.float().exp()).type_as(x)


RESIDUALS = {
    "after dropout": (lambda x, w, b, gate: F.dropout(F.linear(x, w, b), 0.1, training=False) + x, {"residual"}),
    "gated": (lambda x, w, b, gate: x + gate * F.linear(x, w, b), {"residual", "gate"}),
    "gated in float32": (wan, {"residual", "gate"}),
    "layer scale": (lambda x, w, b, gate: x + F.linear(x, w) * b, {"residual", "gate"}),
    "all three": (lambda x, w, b, gate: x + F.gelu(F.linear(x, w)) * gate, {"residual", "gate", "activation"}),
    "activation used twice": (lambda x, w, b, gate: ((y := F.gelu(F.linear(x, w))) + x, y), {"activation"}),
}


@pytest.mark.parametrize(("program", "taken"), **cases(RESIDUALS))
def test_a_residual_is_taken_in_with_its_gate(program, taken, operands):
    (node,) = check(program, *operands, fused={"linear": 1}).calls("fused_linear")
    assert {*node.kwargs, *["residual"] * (node.args[3] is not None)} == taken


def gate_changes_between(x, w, b, gate):
    scaled = F.linear(x, w) * gate
    gate.add_(1)
    return x + scaled


NEAR_MISSES = {
    "squared": (lambda x, w, b, gate: F.relu(F.linear(x, w)).square(), None),
    "another slope": (lambda x, w, b, gate: (y := F.linear(x, w)) * torch.sigmoid(1.5 * y), None),
    "a float32 stream": (lambda x, w, b, gate: x.float().exp() + F.linear(x, w), None),
    "a float32 result": (lambda x, w, b, gate: F.gelu(F.linear(x, w).float()), None),
    "added to itself": (lambda x, w, b, gate: (y := F.linear(x, w)) + y, None),
    "a gate for each row": (lambda x, w, b, gate: x + F.linear(x, w) * gate[..., :1], None),
    "a gate that adds a batch": (lambda x, w, b, gate: x + F.linear(x[:1], w) * gate, None),
    "product used elsewhere": (lambda x, w, b, gate: (F.gelu(y := F.linear(x, w)), y), "used elsewhere"),
    "gate changes between": (gate_changes_between, "modified midway"),
    "rounded to float16": (lambda x, w, b, gate: F.gelu(F.linear(x, w).half()).bfloat16(), None),
}


@pytest.mark.parametrize("operands", [40], indirect=True)
@pytest.mark.parametrize(("program", "declined"), **cases(NEAR_MISSES))
def test_near_misses_stay(program, declined, operands):
    check(program, *operands, fused={}, declined=declined)


def flux_single_block(x, w, b, gate):
    return x + gate * F.linear(torch.cat([x[..., :8] * 2, x[..., 8:].tanh()], 2), w, b)


@pytest.mark.parametrize("operands", [40], indirect=True)
@pytest.mark.parametrize(("dtype", "widths"), [(torch.bfloat16, [8, 24]), (torch.float16, [32])])
def test_a_concatenated_input_is_read_in_its_parts(dtype, widths, operands):
    recorder = check(flux_single_block, *(x.to(dtype) for x in operands), fused={"linear": 1})
    assert [node.args[0].meta["example_value"].shape[-1] for node in recorder.calls("fused_linear")] == widths


@pytest.mark.parametrize("operands", [40], indirect=True)
def test_one_graph_serves_every_number_of_rows(operands):
    def mlp(x, w, b, gate):
        return x + gate * F.linear(F.gelu(F.linear(x, w, b)), w)

    recorder, (x, *rest) = Recorder(), operands
    compiled = torch.compile(mlp, backend=recorder, fullgraph=True, dynamic=True)
    for tokens in (40, 7):
        assert_same_behaviour(compiled, mlp, (x[:, :tokens], *rest))
    assert len(recorder.graphs) == 1 and len(recorder.calls("fused_linear")) == 2


@pytest.mark.parametrize("needs_gradient", range(4))
def test_whatever_needs_a_gradient_gets_it(needs_gradient, randn):
    shapes = [(2, 40, WIDTH), (WIDTH, WIDTH), (2, 40, WIDTH), (2, 1, WIDTH)]
    operands = [randn(*shape, grad=index == needs_gradient) for index, shape in enumerate(shapes)]
    check(lambda x, w, residual, gate: residual + gate * F.linear(x, w), *operands, fused={})
