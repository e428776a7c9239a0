"""The quantised formats and products, against values that are worked out without the packing."""

import io
import math
import re
from unittest import mock

import pytest
import torch

import opweld
from opweld import QuantizedWeight
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.quantized import config
from opweld.custom_ops.gemm.quantized.rounding import round_matrix
from opweld.custom_ops.gemm.quantized.source import source_of
from opweld.custom_ops.runtime import devices
from opweld.testing.accuracy import assert_accurate, assert_meets_contract
from tests.custom_ops import gpus

pytestmark = pytest.mark.newest

FORMATS = ("int4", "int4-group32", "int8", "int8-group64", "fp8", "fp8-block128", "nvfp4", "mxfp4")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def every_code(kind, scale_dtype, with_zeros):
    """The arguments of `from_codes` with each code at each place of a word, and the weight that they stand for."""
    count = 16 if kind.endswith("4") else 256
    codes = ((torch.arange(40)[:, None] * 37 + torch.arange(256)) % count).to(torch.uint8)
    codes[(codes & 0x7F == 0x7F) & (kind == "fp8")] = 0
    scales = (2.0 ** torch.randint(-4, 2, (40, 2))).to(scale_dtype)
    zeros = torch.randint(count, (40, 2), dtype=torch.uint8) if with_zeros else None
    if kind.startswith("fp"):
        values = E2M1[codes.long()] if kind == "fp4" else codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float() - (count // 2 if zeros is None else zeros.repeat_interleave(128, 1))
    return (codes, kind, scales, 128, zeros), values * scales.float().repeat_interleave(128, 1)


@HALVES
@pytest.mark.parametrize(
    ("kind", "scale_dtype", "with_zeros"),
    [
        ("int4", torch.float16, True),
        ("int4", torch.float32, False),
        ("int8", torch.bfloat16, True),
        ("int8", torch.float32, False),
        ("fp4", torch.float8_e4m3fn, False),
        ("fp4", torch.float8_e8m0fnu, False),
        ("fp8", torch.float32, False),
        ("fp8", torch.float8_e8m0fnu, False),
    ],
    ids=str,
)
def test_every_code_is_decoded_exactly(kind, scale_dtype, with_zeros, dtype, device):
    parts, expected = every_code(kind, scale_dtype, with_zeros)
    weight, picks = QuantizedWeight.from_codes(*parts).to(device), torch.eye(256, dtype=dtype, device=device)
    assert torch.equal(weight.dequantize().cpu(), expected)
    for rows in (slice(None, None, 17), slice(None)):
        assert torch.equal(opweld.linear(picks[rows], weight).cpu().float(), expected.T[rows])


def test_every_scale_of_a_byte_is_kept(device):
    ones = torch.full((1, 127 * 16), 2, dtype=torch.uint8, device=device)
    for first, dtype in ((0, torch.float8_e4m3fn), (64, torch.float8_e8m0fnu)):
        codes = torch.arange(first, first + 127, device=device).clamp(max=189).to(torch.uint8)
        scales = codes.view(dtype)[None]
        dense = QuantizedWeight.from_codes(ones, "fp4", scales, 16).dequantize()
        assert torch.equal(dense[:, ::16], scales.float())


def test_fp4_ties_go_to_the_even_code():
    block = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, 7.9]])
    assert E2M1[round_matrix(block, "mxfp4").codes[0].long()].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -4, 6]


def test_nvfp4_scales_a_block_by_the_matrixs_peak():
    matrix = torch.zeros(1, 32)
    matrix[0, 0], matrix[0, 16:18] = 2.625, torch.tensor([0.75, -0.1875])
    rounded = round_matrix(matrix, "nvfp4")
    assert (rounded.global_scale, rounded.scales.view(torch.uint8)[0, 1]) == (1 / 1024, 0x70)
    assert rounded.codes[0, 16:18].tolist() == [0x7, 0xB]


@pytest.mark.parametrize(
    ("format", "error"), list(zip(FORMATS, (0.11, 0.09, 0.008, 0.007, 0.03, 0.03, 0.1, 0.13), strict=True))
)
def test_rounding_is_close_and_leaves_zeros_alone(format, error, randn):
    dense = randn(140, 300, grad=False)
    dense[:128, :128] = dense[130] = 0
    rounded = QuantizedWeight.quantize(dense, format).dequantize()
    assert 0.5 * error < (rounded - dense).norm() / dense.norm() < error
    assert not rounded[dense == 0].any()
    assert not QuantizedWeight.quantize(0 * dense, format).dequantize().any()


@pytest.mark.parametrize("format", ["int4", "int8-group64", "fp8-block128", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(("weights", "inputs"), [(1e-7, 1e4), (1e5, 1e-3)])
def test_weights_beyond_the_range_of_float16(format, weights, inputs, randn):
    weight = QuantizedWeight.quantize(randn(32, 256, grad=False) * weights, format)
    x = (randn(3, 256, grad=False) * inputs).half()
    exact = x.double() @ weight.dequantize(torch.float64).T
    assert (opweld.linear(x, weight) - exact).norm() / exact.norm() < 2**-10


@HALVES
def test_a_large_mean_does_not_drown_the_zero_points(dtype, randn):
    """With few rows the zero points are subtracted after the products."""
    weight = QuantizedWeight.quantize(randn(64, 1024, grad=False) / 32, "int4")
    x = (randn(8, 1024, grad=False) + 30).to(dtype)
    exact = x.double() @ weight.dequantize(torch.float64).T
    assert_accurate("out", opweld.linear(x, weight), x @ weight.dequantize(dtype).T, exact)


@HALVES
@pytest.mark.parametrize("outputs", [32, 20], ids=["one launch", "gated apart"])
def test_an_infinite_input_is_clamped_to_the_limit(outputs, dtype, randn):
    weight = QuantizedWeight.quantize(randn(2 * outputs, 256, grad=False).abs() + 1, "int4")
    x = randn(2, 256, dtype=dtype, grad=False)
    x[:, 5] = torch.inf
    ours = CASES["quantized_gate_up"].op(
        x=x, gate_weight=weight.data, up_weight=None, layout=weight.layout, outputs=outputs, limit=2.0
    )
    torch.testing.assert_close(ours, torch.full_like(ours, 4 / (1 + math.exp(-2))))


@pytest.mark.parametrize("rows", [3, 40])
def test_inputs_that_are_split_unevenly(rows, randn):
    weight = QuantizedWeight.quantize(randn(64, 4400, grad=False) / 64, "int4")
    x, bias = (randn(*shape, dtype=torch.bfloat16, grad=False) for shape in ((rows, 4400), (32,)))
    format = source_of(weight.data, weight.layout, weight.outputs, weight.inputs).format
    assert config.linear_tiles(devices.device_info(x.device), x.dtype, format, rows, 64).split_k > 1
    layers = {"gate_weight": weight.data, "up_weight": None, "layout": weight.layout, "outputs": 32, "up_bias": bias}
    assert_meets_contract(CASES["quantized_gate_up"], {"x": x, **layers}, differentiate=False)


@pytest.mark.parametrize("num_sms", [1, 46, 82, 132, 170])
def test_any_gpu_gets_tiles_that_cover_the_inputs_once(num_sms):
    for base in (gpus.RTX_3090, devices.H100):
        for inputs in (16, 2880, 5120, 11008):
            format = source_of(torch.empty(1, 1, dtype=torch.uint8), "v1:fp4:group16:e5m3", 1, inputs).format
            for rows, outputs in ((1, 64), (16, 34816), (17, 4096), (4096, 34816)):
                target = base._replace(num_sms=num_sms)
                tiles = config.linear_tiles(target, torch.bfloat16, format, rows, outputs)
                assert (
                    (tiles.split_k - 1) * tiles.k_per_split(inputs)
                    < inputs
                    <= tiles.split_k * tiles.k_per_split(inputs)
                )


def test_the_functions_take_either_kind_of_weight(randn, device):
    w13, w2 = (QuantizedWeight.quantize(randn(3, *shape, grad=False) / 6, "fp8") for shape in ((64, 32), (32, 32)))
    one = QuantizedWeight(w13.data[0], w13.layout, 64, 32)
    x, routing = randn(4, 32), (randn(4, 2), torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2]], device=device))
    calls = {
        opweld.linear: (one, randn(64)),
        opweld.linear_swiglu: (one,),
        opweld.group_gemm: (w13, torch.tensor([1, 0, 3], device=device)),
        opweld.fused_moe: (w13, w2, *routing),
    }
    for function, operands in calls.items():
        dense = [each.dequantize() if isinstance(each, QuantizedWeight) else each for each in operands]
        actual, expected = function(x, *operands), function(x, *dense)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().mean(), x) for out in (actual, expected)))


def test_training_keeps_no_dense_weight_and_no_input(randn):
    weight, kept = QuantizedWeight.quantize(randn(64, 64, grad=False), "int4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        opweld.linear(randn(5, 64), weight)
    assert [tensor.dtype for tensor in kept] == [torch.uint8]


def test_autocast_lowers_the_input(randn, device):
    weight, x = QuantizedWeight.quantize(randn(64, 64, grad=False), "int8"), randn(5, 64)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(opweld.linear(x, weight), opweld.linear(x.bfloat16(), weight))


def test_a_layer_is_replayed(randn):
    weight, op = QuantizedWeight.quantize(randn(64, 64, grad=False), "int4"), opweld.custom_ops.gemm.quantized.ops
    op.quantized_linear.replays.clear()
    with mock.patch.object(op.quantized_linear, "launcher", wraps=op.quantized_linear.launcher) as launcher:
        for _ in range(4):
            opweld.linear(randn(2, 1, 64, dtype=torch.float16, grad=False), weight)
    assert launcher.call_count == 2


def test_a_saved_weight_is_read_back_with_its_version(randn):
    weight = QuantizedWeight.quantize(randn(33, 70, grad=False), "nvfp4")
    torch.save(weight, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()))
    assert loaded.layout == "v1:fp4:group16:e5m3"
    assert torch.equal(loaded.dequantize(), weight.dequantize())


CODES, SCALES = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2)
WEIGHT, X = QuantizedWeight.from_codes(CODES, "int4", SCALES, 16), torch.ones(3, 32)
from_codes, quantize = QuantizedWeight.from_codes, QuantizedWeight.quantize

REFUSALS = {
    "format is 'int3', but must be one of": lambda: quantize(X, "int3"),
    "format is 'int4-group20'": lambda: quantize(X, "int4-group20"),
    "weight is infinite or NaN in places": lambda: quantize(X / 0, "fp8"),
    "weight is of shape [0, 32]": lambda: quantize(X[:0], "fp8"),
    "codes is up to 16, but must be below 16": lambda: from_codes(CODES + 16, "int4", SCALES, 16),
    "codes is NaN in places": lambda: from_codes(CODES + 255, "fp8", SCALES, 16),
    "scales is of shape [4, 2], but must be of shape [4, 1]": lambda: from_codes(CODES, "int4", SCALES),
    "scales is infinite or NaN": lambda: from_codes(CODES, "int4", SCALES / 0, 16),
    "the group size is 20, but must be a multiple of 16": lambda: from_codes(CODES, "int4", SCALES, 20),
    "fp4 codes have zero points": lambda: from_codes(CODES, "fp4", SCALES, 16, SCALES.byte()),
    "x is of shape [3, 31], but must be of shape [..., 32]": lambda: opweld.linear(X[:, 1:], WEIGHT),
    "weight is of shape [1, 896], but must be of shape [2, 896]": lambda: opweld.linear(
        X, QuantizedWeight(WEIGHT.data, WEIGHT.layout, 40, 32)
    ),
    "'v3:int4' is of a newer release": lambda: opweld.linear(X, QuantizedWeight(WEIGHT.data, "v3:int4", 4, 32)),
    "layout is 'int4'": lambda: opweld.linear(X, QuantizedWeight(WEIGHT.data, "int4", 4, 32)),
    "weight is of shape [3, 32], but must be of even height": lambda: opweld.linear_swiglu(X, quantize(X, "fp8")),
    "needs matrices of one layout and shape": lambda: QuantizedWeight.stack([WEIGHT, quantize(X, "fp8")]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message]()
