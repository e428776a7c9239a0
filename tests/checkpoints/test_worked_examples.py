"""Each format's bits, on numbers that can be checked by hand."""

import pytest
import torch

import opweld
from opweld.quantization.checkpoints.matrix import Stored
from opweld.quantization.checkpoints.schemes import reader_for
from tests.checkpoints.support import E4M3, E8M0

pytestmark = pytest.mark.newest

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


@pytest.mark.parametrize(
    ("settings", "divisors", "corners"),
    [
        ({"weight_scale_method": "tensor"}, 4.0, [-0.75] * 4),
        ({"weight_scale_method": "row"}, [4.0, 0.5], [-0.75, -0.75, -6, -6]),
        ({}, [4.0, 0.5], [-0.75, -0.75, -6, -6]),
        ({"weight_scale_method": "block", "weight_block_size": [2, 16]}, [[4.0, 0.5]], [-0.75, -6, -0.75, -6]),
        ({"weight_block_size": [2, 16], "dynamic": {"+:lay": {"weight_scale_method": "tensor"}}}, 2.0, [-1.5] * 4),
    ],
)
def test_gptqmodels_fp8_scales_divide(settings, divisors, corners, decode):
    settings = {"quant_method": "fp8", "weight_scale_semantics": "inverse"} | settings
    codes, divisors = octets(0xC4, 2, 32).view(E4M3), torch.tensor(divisors)
    assert decode(settings, 2, 32, weight=codes, weight_scale_inv=divisors)[:, [0, 31]].flatten().tolist() == corners
    for spoilt in (0, torch.inf):
        with pytest.raises(ValueError, match="infinite or NaN"):
            decode(settings, 2, 32, weight=codes, weight_scale_inv=divisors * spoilt)


@pytest.mark.parametrize(
    ("name", "scales", "corners"),
    [
        ("weight_scale", torch.tensor(2.0), [-6] * 4),
        ("weight_scale_inv", torch.tensor([[2.0]]), [-6] * 4),
        ("weight_scale", torch.arange(1.0, 131), [-3, -3, -390, -390]),
        ("weight_scale_inv", torch.arange(1.0, 131)[:, None], [-3, -3, -390, -390]),
        ("weight_scale_inv", torch.tensor([[1, 2], [0.25, 8]]), [-3, -6, -0.75, -24]),
    ],
)
def test_fp8_without_a_block_size_goes_by_the_scales_shape(name, scales, corners, decode):
    weight = decode({"quant_method": "fp8"}, 130, 144, weight=octets(0xC4, 130, 144).view(E4M3), **{name: scales})
    assert weight[[0, 0, 129, 129], [127, 128, 127, 128]].tolist() == corners


def test_a_vector_that_may_divide_is_not_multiplied(decode):
    with pytest.raises(ValueError, match=r"weight_scale_inv is of shape \[2\]"):
        decode({"quant_method": "fp8"}, 2, 16, weight=octets(0, 2, 16).view(E4M3), weight_scale_inv=torch.ones(2))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv"),
        ({"quant_method": "mxfp8"}, "weight_scale_inv"),
        ({"quant_algo": "MXFP8", "group_size": 32}, "weight_scale"),
    ],
)
def test_mxfp8(settings, name, decode):
    exponents = torch.tensor([[127, 125], [128, 130]], dtype=torch.uint8)
    weight = decode(settings, 2, 64, weight=octets(0xC4, 2, 64).view(E4M3), **{name: exponents})
    assert weight[:, 31:33].tolist() == [[-3, -0.75], [-6, -24]]


@pytest.mark.parametrize(
    ("packing", "eights"),
    [({}, 0x77777777), ({"packing_format": "auto_round:gptq"}, 0x77777777), ({"backend": "auto_round"}, 0x88888888)],
)
def test_auto_rounds_packings(packing, eights, decode):
    tensors = {"qweight": words(0x76543210, 1, 8), "qzeros": words(eights, 1, 1), "scales": torch.full((1, 8), 0.5)}
    assert decode({"quant_method": "auto-round", "bits": 4} | packing, 8, 8, **tensors).tolist() == [RAMP] * 8


@pytest.mark.parametrize(
    "overrides",
    [
        {"dynamic": {"-:(?i).*VISUAL": {}, "+:(?i)LAYER": {"bits": 4}}},
        {"dynamic": {"-:head": None, "ayer": {"bits": 2}, "^l(?i)AYER$": {"bits": 4}, ".*": {"bits": 3}}},
        {"extra_config": {"lay": {"bits": 16, "data_type": "float"}, "(?i)L.*R": {"bits": 4}}},
        {"extra_config": {".*": {"bits": 2}, "layer": {"bits": 4, "super_bits": None}}},
    ],
)
def test_settings_by_layer(overrides, decode):
    tensors = {"qweight": words(0x76543210, 1, 8), "qzeros": words(0x77777777, 1, 1), "scales": torch.full((1, 8), 0.5)}
    assert decode(gptq("gptq", bits=8) | overrides, 8, 8, **tensors).tolist() == [RAMP] * 8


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
