"""The marlin call contract, from checkpoints' words that are packed here one field at a time."""

import re

import pytest
import torch

import opweld
from opweld.custom_ops.gemm.marlin.reference import tiled
from opweld.testing.accuracy import assert_accurate

BATCH, ROWS, K, N = 2, 3, 96, 64
ORDERS = {"gptq": "01234567", "awq": "02461357", "gptq_grouped_n": "02461357"}


def words(fields, order, dim=-1):
    """Digit i of `order` names the element in nibble i."""
    eights = fields.movedim(dim, -1).unflatten(-1, (-1, 8))
    return sum(eights[..., int(digit)] << 4 * nibble for nibble, digit in enumerate(order)).int().movedim(-1, dim)


def spread(factors, group_size, across):
    """For each element of a [B, K, N] weight."""
    size = N if across else K
    full = factors.repeat_interleave(size if group_size == -1 else group_size, 1)
    return full.mT if across else full


def assert_is_product(actual, inputs, dense, bias=0):
    exact = inputs.double() @ dense.double() + bias
    assert actual.dtype == inputs.dtype
    assert (actual - exact).norm() / exact.norm() < torch.finfo(inputs.dtype).eps


@pytest.mark.parametrize("group_size", [-1, 32])
@pytest.mark.parametrize("pack_order", ["default", "01234567", "02461357"])
@pytest.mark.parametrize("weight_format", ORDERS)
def test_w4a16(weight_format, pack_order, group_size, randn, device):
    across, order = weight_format.endswith("_n"), ORDERS[weight_format] if pack_order == "default" else pack_order
    format, groups = "k16n32" + "_grouped_n" * across, 1 if group_size == -1 else (N if across else K) // group_size
    codes = torch.randint(16, (BATCH, K, N), device=device)
    zeros = torch.randint(16, (BATCH, groups, K if across else N), device=device)
    scales, inputs, bias = (randn(*shape, dtype=torch.float16) for shape in (zeros.shape, (BATCH, ROWS, K), (N,)))
    stored = words(codes, order, -1 if weight_format == "awq" else 1), scales.detach(), words(zeros, order)
    repacked = opweld.marlin_w4_weight_repack(*stored, weight_format, format, pack_order)
    assert [tensor.shape for tensor in repacked] == [(BATCH, K // 16, N // 32, 64), scales.shape, stored[2].shape]
    dense = (codes - spread(zeros, group_size, across)) * spread(scales, group_size, across).double()
    assert_is_product(opweld.marlin_w4a16(inputs, *repacked, bias, group_size, format), inputs, dense, bias)


@pytest.mark.parametrize("group_size", [-1, 16])
@pytest.mark.parametrize("format", ["k16n16", "k16n16_grouped_n"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 4e-6)], ids=str)
def test_w8a16_with_rows_first_into_given_outputs(dtype, scale, format, group_size, randn, device):
    across = format.endswith("_n")
    groups = 1 if group_size == -1 else (N if across else K) // group_size
    codes = torch.randint(-128, 128, (BATCH, K, N), dtype=torch.int8, device=device)
    scales, inputs = randn(BATCH, groups, K if across else N, grad=False) * scale, randn(ROWS, BATCH, K, dtype=dtype)
    weights, outputs = opweld.marlin_w8_weight_repack(codes, reformat=format), inputs.new_empty(ROWS, BATCH, N)
    assert weights.shape == (BATCH, K // 16, N // 16, 64)
    assert opweld.marlin_w8a16(inputs, weights, scales, None, group_size, format, False, outputs) is outputs
    assert_is_product(outputs.transpose(0, 1), inputs.transpose(0, 1), codes * spread(scales, group_size, across))


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("format", ["k16n16", "k16n16_grouped_n", "k16n32"])
def test_large_scales_overflow_float16_only_where_a_weight_does(format, rows, randn, device):
    """The depth fills no whole step, so the kernel decodes codes past the last input too."""
    depth, across = 48, format.endswith("_n")
    codes, inputs = torch.randint(-1, 2, (1, depth, N), device=device), randn(1, rows, depth, dtype=torch.float16) / 64
    scales = torch.full((1, N // 16, depth) if across else (1, depth // 16, N), 2.0**14, device=device)
    if format == "k16n32":
        weights = opweld.marlin_w4_weight_repack(words(codes + 8, ORDERS["gptq"], 1))
        actual = opweld.marlin_w4a16(inputs, weights, scales.half(), None, None, 16)
    else:
        weights = opweld.marlin_w8_weight_repack(codes.to(torch.int8), reformat=format)
        actual = opweld.marlin_w8a16(inputs, weights, scales, None, 16, format)
    assert_is_product(actual, inputs, codes * 2**14)


def test_zero_points_of_both_gptq_versions(device):
    """Version 1 subtracts from the whole word, so that the 0 here borrows from the 3."""
    zeros = torch.tensor([8, 0, 3, 8, 15, 8, 8, 8] * 4, device=device).view(1, 1, 32)
    second, scales = words(zeros, ORDERS["gptq"]), torch.ones(1, 1, 32, dtype=torch.float16, device=device)
    assert (second - 0x11111111)[0, 0, 0] == 0x777E71F7
    for stored, gptq_v1 in ((second, False), (second - 0x11111111, True)):
        repacked = opweld.marlin_w4_weight_repack(second.new_zeros(1, 2, 32), scales, stored, gptq_v1=gptq_v1)
        assert torch.equal(opweld.marlin_w4a16(scales[..., :16] / 16, *repacked), -zeros.half())


def test_the_weights_alone_may_be_repacked_into_a_given_tensor():
    stored, target = torch.randint(2**31, (1, 4, 32), dtype=torch.int32), torch.empty(1, 2, 1, 64, dtype=torch.int32)
    assert opweld.marlin_w4_weight_repack(stored, torch.ones(1, 1, 32).half(), repack_weight=target) is target
    assert torch.equal(target, opweld.marlin_w4_weight_repack(stored))


W4, SCALES, X = torch.zeros(1, 2, 1, 64, dtype=torch.int32), torch.ones(1, 1, 32).half(), torch.ones(1, 3, 32).half()
STORED = torch.zeros(1, 4, 32, dtype=torch.int32)

REFUSALS = {
    "format is 'k16n16', but must be 'k16n32' or": lambda: opweld.marlin_w4a16(X, W4, SCALES, None, format="k16n16"),
    "group_size is 24, but must be -1 or a multiple of 16": lambda: opweld.marlin_w4a16(X, W4, SCALES, None, None, 24),
    "scales is of shape [1, 1, 32], but must be of shape [1, 2, 32]": lambda: opweld.marlin_w4a16(
        X, W4, SCALES, None, None, 16
    ),
    "inputs is of shape [1, 3, 32], but must be of shape [M, 1, 32]": lambda: opweld.marlin_w4a16(
        X, W4, SCALES, None, batch_first=False
    ),
    "outputs is of shape [1, 1, 32]": lambda: opweld.marlin_w4a16(X, W4, SCALES, None, outputs=SCALES),
    "scales is torch.float16, but must be torch.float32": lambda: opweld.marlin_w8a16(X, W4, SCALES[..., :16]),
    "[K, N] is [32, 24], but must be positive multiples of 16 and 32": lambda: opweld.marlin_w4_weight_repack(
        STORED[..., :24]
    ),
    "pack_order is '76543210'": lambda: opweld.marlin_w4_weight_repack(STORED, pack_order="76543210"),
    "scales is None, but must be given along with zeros": lambda: opweld.marlin_w4_weight_repack(
        STORED, zeros=STORED[:, :1, :4], gptq_v1=True
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
        REFUSALS[message]()


def test_bfloat16_scales_below_float16s_range_keep_their_bits(randn, device):
    codes = torch.randint(16, (1, K, N), device=device)
    scales = randn(1, K // 32, N, dtype=torch.bfloat16, grad=False) * 1e-6
    inputs = randn(1, 20, K, dtype=torch.float16, grad=False) * 1000
    out = torch.ops.opweld.marlin_w4a16(inputs, tiled(codes.byte(), 4), scales, None, group_size=32)
    dense = (codes - 8) * spread(scales, 32, False).double()
    assert_accurate("out", out, inputs @ dense.half(), inputs.double() @ dense)
