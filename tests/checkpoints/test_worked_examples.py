"""Each format's bits, on numbers that can be checked by hand."""

import pytest
import torch

import opweld
from opweld.checkpoints.matrix import Stored
from opweld.checkpoints.schemes import reader_for
from tests.checkpoints.support import E4M3, E8M0

RAMP = [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5]


def words(word, *shape):
    return torch.full(shape, word, dtype=torch.int64).to(torch.int32)


def octets(byte, *shape):
    return torch.full(shape, byte, dtype=torch.uint8)


@pytest.fixture
def decode(device):
    def decode(settings, outputs, inputs, **tensors):
        codes = reader_for(settings)(Stored("layer", tensors, outputs, inputs, torch.device(device)))
        assert not tensors
        return opweld.QuantizedLinear(codes.pack(), order=codes.order).dequantize().cpu()

    return decode


def gptq(format, **settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": format} | settings


def groups(format, **weights):
    config = {"group": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": config}


@pytest.mark.parametrize(("format", "eights"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_gptq(format, eights, decode):
    tensors = {"qweight": words(0x76543210, 1, 8), "qzeros": words(eights, 1, 1), "scales": torch.full((1, 8), 0.5)}
    assert decode(gptq(format), 8, 8, **tensors).tolist() == [RAMP] * 8


@pytest.mark.parametrize(
    ("format", "bits", "word", "zeros"),
    [
        ("gptq", 4, 0x777771F7, [8, 0, 3, 8, 8, 8, 8, 8]),
        ("gptq", 4, 0xEF6DF76F, [0, 8, 8, 0, 15, 7, 0, 0]),
        ("gptq_v2", 4, 0x007F0880, [0, 8, 8, 0, 15, 7, 0, 0]),
        ("gptq", 8, 0xFEFE7EFF, [0, 128, 255, 255]),
        ("gptq_v2", 8, 0xFFFF8000, [0, 128, 255, 255]),
    ],
)
def test_a_zero_point_of_0_neither_wraps_nor_moves_its_neighbour(format, bits, word, zeros, decode):
    count = len(zeros)
    tensors = {"qweight": words(0, 1, count), "qzeros": words(word, 1, 1), "scales": torch.full((1, count), 2.0)}
    settings = gptq(format, bits=bits, sym=False, meta={"quantizer": ["gptqmodel:7.6.0"]})
    assert decode(settings, count, count, **tensors)[:, 0].tolist() == [-2 * zero for zero in zeros]


def test_zero_points_that_autogptq_may_have_damaged_get_a_warning(decode):
    tensors = {"qweight": words(0, 1, 8), "qzeros": words(0xFFFFFFF7, 1, 1), "scales": torch.ones(1, 8)}
    with pytest.warns(UserWarning, match="GPTQ v1 checkpoint has zero points of 0"):
        assert decode(gptq("gptq", sym=False), 8, 8, **tensors)[:2, 0].tolist() == [-8, 0]


def test_act_order_gives_each_input_the_scale_of_its_group(decode):
    scales, g_idx = torch.tensor([[1.0], [10.0]]).expand(2, 8), torch.tensor([1, 0] * 16, dtype=torch.int32)
    tensors = {"qweight": words(0x76543210, 4, 8), "qzeros": words(0, 2, 1), "scales": scales, "g_idx": g_idx}
    weight = decode(gptq("gptq_v2", group_size=16, desc_act=True), 8, 32, **tensors)
    assert weight[0].tolist() == [0, 1, 20, 3, 40, 5, 60, 7] * 4


def test_awq(decode):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16}
    tensors = {"qweight": words(0x75316420, 16, 1), "qzeros": words(0, 1, 1), "scales": torch.ones(1, 8)}
    assert decode(settings, 8, 16, **tensors)[:, 0].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("bits", "word", "values"), [(4, 0x76543210, list(range(-8, 0))), (8, 0xFF807F00, [-128, -1, 0, 127])]
)
def test_pack_quantized(bits, word, values, decode):
    settings = groups("pack-quantized", num_bits=bits, strategy="channel")
    weight = decode(settings, 1, len(values), weight_packed=words(word, 1, 1), weight_scale=torch.ones(1, 1))
    assert weight.tolist() == [values]


def test_nvfp4s_global_scale_multiplies_in_modelopt_and_divides_in_compressed_tensors(decode):
    codes, scale = octets(0xB7, 1, 8), octets(0x70, 1, 1).view(E4M3)
    theirs = decode(
        {"quant_algo": "NVFP4"}, 1, 16, weight=codes, weight_scale=scale, weight_scale_2=torch.tensor(2**-10)
    )
    settings = groups("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
    other = decode(settings, 1, 16, weight_packed=codes, weight_scale=scale, weight_global_scale=torch.tensor([1024.0]))
    assert theirs.tolist() == other.tolist() == [[0.75, -0.1875] * 8]


def test_mxfp4(decode):
    weight = decode({"quant_method": "mxfp4"}, 1, 32, blocks=octets(0xB7, 1, 1, 16), scales=octets(124, 1, 1))
    assert weight.tolist() == [[0.75, -0.1875] * 16]


def test_fp8_by_channel(decode):
    settings = groups("float-quantized", type="float", strategy="channel")
    weight = decode(settings, 2, 1, weight=octets(0xC4, 2, 1).view(E4M3), weight_scale=torch.tensor([[0.25], [2]]))
    assert weight.tolist() == [[-0.75], [-6]]


@pytest.mark.parametrize("stored_as", [lambda x: x, lambda x: x.to(E8M0), lambda x: x.to(E8M0).view(torch.uint8)])
def test_fp8_blocks_multiply_and_may_be_cut_short(stored_as, decode):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    scales = stored_as(torch.tensor([[1, 2], [0.25, 8]]))
    weight = decode(settings, 131, 144, weight=octets(0xC4, 131, 144).view(E4M3), weight_scale_inv=scales)
    assert weight[[127, 127, 130, 128], [127, 128, 5, 143]].tolist() == [-3, -6, -0.75, -24]


@pytest.mark.parametrize("format", ["fp8", "fp8-block128", "int4", "int8", "nvfp4", "mxfp4"])
def test_a_block_of_zeros_stays_zero_and_nothing_becomes_nan(format, device):
    layer = torch.nn.Linear(256, 256, bias=False, device=device)
    layer.weight.data[:128, :128] = layer.weight.data[0] = 0
    weight = opweld.quantize(layer, format).dequantize()
    assert not weight[:128, :128].any() and not weight[0].any() and weight[128:].any()
    assert layer(torch.randn(3, 256, device=device)).isfinite().all()


def test_a_stored_scale_of_zero_gives_zeros(decode):
    settings, codes = {"quant_method": "fp8", "weight_block_size": [128, 128]}, octets(0xC4, 1, 256).view(E4M3)
    weight = decode(settings, 1, 256, weight=codes, weight_scale_inv=torch.tensor([[0.0, 1]]))
    assert weight.tolist() == [[0] * 128 + [-3] * 128]
