"""The primitives against torch's own functions."""

import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, ones
from torch.testing import assert_close

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.primitives.elementwise import ops as elementwise_ops
from opweld.custom_ops.primitives.reduction import ops as reduction_ops
from opweld.custom_ops.primitives.softmax import ops as softmax_ops
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.fake_impls.conventions import FP8
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations
from tests.custom_ops.runtime.test_replay import launcher_calls

assert_equal = partial(assert_close, rtol=0, atol=0, equal_nan=True)
TWO_MULTIPROCESSORS = devices.H100._replace(num_sms=2)


def with_gradients(function, *arguments):
    leaves = [argument.detach().requires_grad_(argument.is_floating_point()) for argument in arguments]
    out = function(*leaves)
    grad = torch.randint(-4, 5, out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out.detach(), *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad)


def assert_same(ours, torchs, *arguments, **tolerance):
    with poisoned_allocations():
        actual = with_gradients(ours, *arguments)
    assert_close(actual, with_gradients(torchs, *arguments), equal_nan=True, **tolerance)


ACTIVATIONS = {
    "relu": (opweld.relu, F.relu),
    "gelu": (opweld.gelu, F.gelu),
    "gelu tanh": (partial(opweld.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "silu": (opweld.silu, F.silu),
    "swish": (opweld.swish, F.silu),
    "sigmoid": (opweld.sigmoid, torch.sigmoid),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ours", "torchs"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_out_to_infinity(ours, torchs, dtype, randn, device):
    """In float64, since on some CPUs torch's float32 GELU makes NaN of infinity, which its others do not."""
    special = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1e4, -1e4, 90.0, -90.0], device=device)
    assert_same(ours, lambda x: torchs(x.double()).to(dtype), torch.cat((special, 3 * randn(200))).to(dtype))


def test_gelus_polynomial_is_as_close_as_float32_can_tell(device):
    far = torch.logspace(1, 38, 500, device=device)
    x = torch.cat((torch.linspace(-10, 10, 15_000, device=device), far, -far))
    assert_close(opweld.gelu(x).double(), F.gelu(x.double()), rtol=2e-7, atol=1.5e-7)


def test_activations_of_integers(device):
    x = torch.tensor([-(2**40), -3, 0, 5, 2**40 + 1], device=device)
    assert_equal(opweld.relu(x), x.relu())
    assert_close(opweld.sigmoid(x), x.sigmoid())


DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add_promotes_and_wraps_as_torch_does(dtype, device):
    values = torch.tensor([0, 1, 100, 127, -128, 2049, -3], device=device)
    for own in (values.to(dtype), values[3].to(dtype)):
        for other_dtype, index in itertools.product(DTYPES, (slice(None), 3)):
            other = values.flip(0)[index].to(other_dtype)
            assert_equal(opweld.add(own, other), own + other)
        for number in (True, 100, 0.25):
            assert_equal(opweld.add(own, number), own + number)
        assert_equal(opweld.add(own, own, alpha=2), torch.add(own, own, alpha=2))


def test_add_broadcasts_both_ways(randn, device):
    x, y = randn(3, 1, 5, 1, 7), randn(7, 2, 1, 4).permute(3, 2, 1, 0)
    assert_same(partial(opweld.add, alpha=-3), partial(torch.add, alpha=-3), x, y)
    assert_equal(opweld.add(torch.tensor(2.0), x), 2 + x)
    special = torch.tensor([nan, inf, -inf, 1.0], device=device)
    assert_equal(opweld.add(special[:, None], special), special[:, None] + special)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, *FP8], ids=str)
def test_transpose_moves_every_bit(dtype, device):
    bits = torch.randint(2 if dtype == torch.bool else 256, (2, 130, 70 * dtype.itemsize), dtype=torch.uint8)
    x = bits.to(device).view(dtype)
    for dims in ((), (0, 2), (1, 0)):
        expected = x.transpose(*dims or (1, 2)).contiguous()
        assert_equal(opweld.transpose(x, *dims).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dim", [None, (), 0, -1, (0, 2), (0, 1, 3), (3, 1)], ids=str)
def test_sum_over_any_dimensions(dim, randn):
    x = randn(3, 4, 5, 12)[..., :6]
    assert_same(lambda x: opweld.sum(x, dim), lambda x: x.sum(dim), x)
    assert_equal(opweld.sum(x.int().expand(2, *x.shape), dim, True), x.int().expand(2, *x.shape).sum(dim, True))


def test_sums_of_many_passes_and_of_nothing(randn):
    x = (4 * randn(130 * 128, 33, grad=False)).round()
    with poisoned_allocations():
        assert_equal(opweld.sum(x, 0), x.sum(0))
        assert_equal(opweld.sum(x[:0], 0), x[:0].sum(0))
        assert_equal(opweld.dot(x[:0, 0], x[:0, 0]), x[:0, 0] @ x[:0, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_rounded_only_at_the_end(dtype, device):
    """Each half overflows float16, and would swallow the 3 in bfloat16."""
    x = torch.tensor([256.0] * 10_000 + [3.0] + [-256.0] * 10_000, dtype=dtype, device=device)
    assert opweld.sum(x).item() == opweld.dot(x, torch.ones_like(x)).item() == 3


def test_dot_and_its_gradients(randn, device):
    assert_same(opweld.dot, torch.dot, randn(300), randn(600)[::2])
    for values in ([inf, 1.0], [inf, -inf], [nan, 1.0]):
        x = torch.tensor(values, device=device)
        assert_equal((opweld.sum(x), opweld.dot(x, x)), (x.sum(), x @ x))


@pytest.mark.parametrize("stand_in", [devices.H100, devices.A100], ids=["Hopper", "Ampere"])
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_code_is_summed_as_its_value(dtype, stand_in, randn, device, monkeypatch):
    monkeypatch.setattr(devices, "stand_in", stand_in)
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    assert_equal(opweld.sum(codes[:, None], 1), codes.float())
    x, y = randn(2, 9000, grad=False).mul(2).round()
    for other_dtype in FP8:
        assert_equal(opweld.dot(x.to(dtype), y.to(other_dtype)), x.to(dtype).float() @ y.to(other_dtype).float())
    _, grad, _ = with_gradients(opweld.dot, ones(4, device=device).to(dtype), x[:4].to(dtype))
    assert grad.dtype == dtype


def test_integer_sums_are_exact_past_int32(device):
    x = torch.full((140_000,), -128, dtype=torch.int8, device=device)
    assert_equal(opweld.dot(x, x), torch.tensor(140_000 * 128**2, device=device))
    for terms in (x[:9000], x[:9000].view(torch.uint8), x[:9000].bool(), x[:9000].int() << 24):
        assert_equal(opweld.sum(terms), terms.sum())


@pytest.mark.parametrize(
    ("shape", "dim", "stand_in"),
    [
        ((7, 100), -1, devices.H100),
        ((7, 16500), -1, devices.H100),
        ((7, 33000), -1, TWO_MULTIPROCESSORS),
        ((2, 1100, 40), 1, devices.H100),
        ((2, 1100, 40), 1, TWO_MULTIPROCESSORS),
    ],
    ids=["registers", "sliced", "walked", "sliced across", "walked across"],
)
def test_softmax_of_masked_and_broken_rows(shape, dim, stand_in, randn, monkeypatch):
    monkeypatch.setattr(devices, "stand_in", stand_in)
    x = 3 * randn(*shape, grad=False)
    rows = x if dim == -1 else x[0].T
    rows[0], rows[1, :-3], rows[2, -1], rows[3, -1] = -inf, -inf, nan, inf
    rows[4] = torch.finfo(torch.float32).min
    rows[5] = rows[5].sort().values + 1e3
    assert_close(opweld.softmax(x, dim), x.double().softmax(dim).float(), rtol=1e-5, atol=0, equal_nan=True)
    assert_same(partial(opweld.softmax, dim=dim), lambda x: x.double().softmax(dim).float(), x, rtol=1e-4, atol=1e-6)


def test_softmax_casts_its_input_first(randn):
    x = 30 * randn(4, 50, grad=False)
    assert_close(opweld.softmax(x, 1, torch.bfloat16), x.softmax(1, torch.bfloat16))
    assert_close(opweld.softmax(x.long(), 1, torch.float32), x.long().softmax(1, torch.float32))


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_the_widest_row_is_right_and_is_shared_out(name, randn):
    width = 262_144
    x, weight, bias = randn(3, width, grad=False)
    x = (x + torch.linspace(-20, 30, width, device=x.device))[None]
    ours, torchs = {
        "softmax": (lambda x, w: opweld.softmax(x * w), lambda x, w: (x * w).softmax(-1)),
        "rms_norm": (partial(opweld.rms_norm, eps=1e-6), lambda x, w: F.rms_norm(x, (width,), w, 1e-6)),
        "layer_norm": (
            lambda x, w: opweld.layer_norm(x, width, w, bias),
            lambda x, w: F.layer_norm(x, (width,), w, bias.double()),
        ),
    }[name]
    launches = []
    with intercepted_launches(lambda launch: (launches.append(launch), launch.run())):
        assert_same(ours, lambda x, w: torchs(x.double(), w.double()).float(), x, weight)
    assert min(launch.programs for launch in launches if "x" in launch.arguments) >= 64


def test_a_wide_norms_statistics_merge_in_several_steps(randn):
    arguments = {"x": 5 + randn(2, 16400, grad=False), "normalized_shape": (16400,)}
    with mock.patch("opweld.custom_ops.layers.norm.config.BLOCK_CHUNKS", 2):
        assert_meets_contract(CASES["layer_norm"], arguments)


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2, "scale_grad_by_freq": True}], ids=["plain", "options"])
def test_embedding_with_runs_of_every_length(options, randn, device):
    uses = torch.tensor([64, 0, 1, 200, 55, 129, 3, 70, 2])
    indices = torch.repeat_interleave(uses)[torch.randperm(524)].view(4, 131).to(device)
    assert_same(partial(opweld.embedding, **options), partial(F.embedding, **options), indices, randn(9, 24))


def test_an_index_out_of_range_gives_zeros_and_no_gradient(randn, device):
    indices = torch.tensor([-1, 2, 4, 2**32 + 1, -(2**62), 0] * 70, device=device)
    inside = ((indices >= 0) & (indices < 4))[:, None]
    assert_same(opweld.embedding, lambda i, table: F.embedding(i.clamp(0, 3), table) * inside, indices, randn(4, 8))


def test_max_norm_shrinks_the_named_rows_in_place(randn, device):
    ours, indices = randn(6, 16), torch.tensor([4, 1, 1, 2], device=device)
    ours.detach()[2] *= 0.01
    torchs = ours.detach().clone()
    looked_up = opweld.embedding(F.pad(indices, (0, 1), value=99), ours, max_norm=1.5, norm_type=1)
    assert_close(looked_up[:-1], F.embedding(indices, torchs, max_norm=1.5, norm_type=1))
    assert_close(ours, torchs)


def greedy(boxes, scores, threshold):
    def area(left, top, right, bottom):
        return (right - left) * (bottom - top)

    def overlaps(a, b):
        left, top, right, bottom = *map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])
        shared = max(right - left, 0) * max(bottom - top, 0)
        return shared > threshold * (area(*a) + area(*b) - shared)

    boxes, kept = boxes.tolist(), []
    for index, _ in sorted(enumerate(scores.tolist()), key=lambda entry: -entry[1]):
        if not any(overlaps(boxes[index], boxes[other]) for other in kept):
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64, device=scores.device)


def scattered_boxes(count, device):
    corners = torch.randint(30, (count, 2))
    boxes = torch.cat((corners, corners + torch.randint(12, (count, 2))), 1)
    return boxes.float().to(device), torch.randint(50, (count,)).float().to(device)


@pytest.mark.parametrize("count", [0, 1, pytest.param(330, marks=pytest.mark.slow)])
def test_nms_is_the_greedy_rule(count, device):
    boxes, scores = scattered_boxes(count, device)
    expected = greedy(boxes, scores, 0.25)
    with poisoned_allocations():
        assert_equal(opweld.nms(boxes, scores, 0.25), expected)
        for room in (70, 1500):
            indices, found = opweld.nms_padded(boxes, scores, 0.25, room)
            assert found == min(len(expected), room)
            assert_equal(indices, F.pad(expected, (0, room), value=-1)[:room])


def test_nms_keeps_every_other_box_of_a_chain(device):
    lefts = torch.arange(130.0, device=device)[:, None]
    boxes = torch.cat((lefts, lefts * 0, lefts + 4, lefts * 0 + 1), 1)
    assert opweld.nms(boxes, -lefts[:, 0], 0.5).tolist() == list(range(0, 130, 2))


def test_nms_at_torchvisions_edges(device):
    """The overlap of the first two is 3/10. A NaN score is the best, and a box with a NaN overlaps nothing."""
    boxes = torch.tensor([[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, nan, 1], [5, 5, 5, 5], [5, 5, 5, 5]], device=device)
    kept = opweld.nms(boxes, torch.tensor([2, 1, nan, 0, 0], device=device), 0.3).tolist()
    assert kept == ([2, 0, 3, 4] if device == "cpu" else [2, 0, 1, 3, 4])


def test_the_functions_trace_with_dynamic_shapes(randn, device):
    def model(ids, table, boxes, scores):
        x = opweld.gelu(opweld.add(opweld.embedding(ids, table), 0.5), "tanh")
        x = opweld.sum(opweld.softmax(opweld.transpose(opweld.sigmoid(x)), 0), 1)
        return opweld.dot(opweld.relu(x), opweld.swish(x)), opweld.nms(boxes[scores > 9], scores[scores > 9], 0.5)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((20, "default"), (33, "fail_on_recompile")):
        arguments = torch.randint(5, (count,), device=device), randn(5, 8), *scattered_boxes(count, device)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(*arguments), model(*arguments))


def test_plain_calls_are_replayed(randn):
    shapes = {elementwise_ops.add: [(3, 8), (8,)], elementwise_ops.transpose: [(3, 8)]}
    shapes |= {reduction_ops.sum: [(9000,)], reduction_ops.dot: [(8,), (8,)], softmax_ops.softmax: [(3, 8)]}
    for op, operands in shapes.items():
        assert launcher_calls(op, [[randn(*shape) for shape in operands] for _ in range(3)]) == 2, op.name


X, IDS = ones(3, 4), ones(2, dtype=torch.int64)
REFUSALS = {
    "add: other is of shape [3], but must be broadcastable with [3, 4]": lambda: opweld.add(X, ones(3)),
    "add: alpha is 0.5, but must be a whole number": lambda: opweld.add(IDS, IDS, alpha=0.5),
    "add: other is torch.complex64": lambda: opweld.add(X, X.cfloat()),
    "gelu: approximate is 'fast'": lambda: opweld.gelu(X, "fast"),
    "activation: input is torch.int64": lambda: opweld.silu(IDS),
    "transpose: dim1 is 2, but must be from -2 to 1": lambda: opweld.transpose(X, 0, 2),
    "sum: dim is [1, -1], but must be a list of distinct": lambda: opweld.sum(X, (1, -1)),
    "sum: dtype is torch.int32": lambda: opweld.sum(X, dtype=torch.int32),
    "dot: tensor is of shape [3], but must be of shape [4]": lambda: opweld.dot(X[0], X[:, 0]),
    "dot: tensor is torch.float16": lambda: opweld.dot(X[0], X[0].half()),
    "softmax: input is torch.int64": lambda: opweld.softmax(IDS, 0),
    "embedding: input is torch.float32": lambda: opweld.embedding(X, X, max_norm=0.1),
    "embedding: padding_idx is 3, but must be from -3 to 2": lambda: opweld.embedding(IDS, X, 3),
    "embedding: sparse is True": lambda: opweld.embedding(IDS, X, sparse=True),
    "nms: scores is of shape [4], but must be of shape [3]": lambda: opweld.nms(X, ones(4), 0.5),
    "nms: max_output is -1": lambda: opweld.nms_padded(X, ones(3), 0.5, -1),
    "nms: the number of boxes is 600000": lambda: opweld.nms(X[0].expand(600_000, 4), ones(600_000), 0.5),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
        REFUSALS[message]()
    assert X.eq(1).all()


def lookup(**settings):
    return lambda table: opweld.embedding(torch.tensor([[0, 2, 2], [1, 7, 2]], device=table.device), table, **settings)


TWICE_DIFFERENTIABLE = {
    **{name: getattr(opweld, name) for name in ("relu", "gelu", "silu", "sigmoid", "softmax")},
    "gelu_tanh": lambda x: opweld.gelu(x, "tanh"),
    "softmax of columns": lambda x: opweld.softmax(x, 0),
    "embedding": lookup(),
    "padded embedding by frequency": lookup(padding_idx=-2, scale_grad_by_freq=True),
    "activated product": lambda x: opweld.matmul(x, x.T, x[:, 0], "gelu"),
    "sum": lambda x: opweld.sum(x, 1),
    "dot": lambda x: opweld.dot(x[0], x[1]),
}


@pytest.mark.parametrize("name", TWICE_DIFFERENTIABLE)
def test_second_derivatives(name, randn):
    """Finite differences check the formulas in float64, and those the kernels."""
    function, x = TWICE_DIFFERENTIABLE[name], randn(3, 5, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(function, x)

    def gradient_of_a_penalty(x):
        (slopes,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), x)[0]

    torch.testing.assert_close(
        gradient_of_a_penalty(x.float()).double(), gradient_of_a_penalty(x), rtol=1e-4, atol=1e-4
    )
