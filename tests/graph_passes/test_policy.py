"""The rules as the driver applies them, in a preview of Hopper. Thresholds are read, so that tuning breaks no test."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes import policy
from tests.graph_passes.rewrites.test_delta_net import gates

explain = opweld.explain.on("sm_90")


@pytest.mark.parametrize(("capability", "accepted"), [((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_old_gpus_are_declined(capability, accepted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (policy.hardware(torch.device("cuda:1")) is None) == accepted


@pytest.mark.parametrize(
    ("dtype", "masked", "fused"), [(torch.bfloat16, True, 1), (torch.bfloat16, False, 0), (torch.float32, True, 0)]
)
def test_sdpa_is_fused_when_it_has_a_mask_in_16_bits(dtype, masked, fused):
    q = torch.empty(2, 8, 2048, 64, dtype=dtype, device="meta")
    mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta") if masked else None
    report = explain(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), q, mask)
    assert (report.matched["attention"], report.fused["attention"]) == (1, fused)


@pytest.mark.parametrize(
    ("width", "mask_heads", "trains", "fused"),
    [(512, 1, False, 1), (512, 1, True, 0), (64, 1, True, 1), (64, 8, True, 1), (64, 8, False, 0)],
)
def test_wide_heads_gain_in_inference_and_a_bias_in_training(width, mask_heads, trains, fused):
    q = torch.empty(1, 8, 64, width, dtype=torch.bfloat16, device="meta", requires_grad=trains)
    bias = q.new_empty(1, mask_heads, 64, 64).requires_grad_(trains)
    report = explain(lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias, 0.1), q, bias)
    assert (report.matched["attention"], report.fused["attention"]) == (1, fused)


@pytest.mark.parametrize(("rows", "fused"), [(1, 0), (policy.MIN_NORM_ELEMENTS // 1024, 1)])
def test_small_norms_are_left_to_inductor(rows, fused):
    x = torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta")
    report = explain(lambda x: F.rms_norm(x, (1024,)), x)
    assert (report.matched["norm"], report.fused["norm"]) == (1, fused)


def gated(x, weight, residual):
    return F.silu(F.linear(x, weight)) * F.linear(x, weight * 2)


def activated(x, weight, residual):
    return F.gelu(F.linear(x, weight))


def added(x, weight, residual):
    return F.linear(x, weight) + residual


@pytest.mark.parametrize(
    ("program", "rows", "outputs", "inputs", "fused"),
    [
        (gated, policy.FEW_ROWS, 128, 64, 1),
        (gated, policy.FEW_ROWS + 1, 128, 64, 1),
        (activated, 64, 2048, 2048, 1),
        (activated, 64, 2040, 2048, 0),
        (activated, 64, 2048, 4096, 0),
        (activated, 128, 2048, 4096, 1),
        (added, policy.MIN_RESIDUAL_ELEMENTS // 1024, 1024, 1024, 1),
        (added, policy.MIN_RESIDUAL_ELEMENTS // 1024 - 1, 1024, 1024, 0),
        (added, policy.MIN_NARROW_RESIDUAL_ELEMENTS // 512, 512, 1024, 1),
        (added, policy.MIN_NARROW_RESIDUAL_ELEMENTS // 512 - 1, 512, 1024, 0),
    ],
)
def test_a_layer_is_fused_where_it_keeps_up_with_cublas(program, rows, outputs, inputs, fused):
    report = explain(program, empty(rows, inputs), empty(outputs, inputs), empty(rows, outputs))
    assert report.fused["linear"] == fused and report.matched["linear"]


@pytest.mark.parametrize(
    ("batch", "length", "head_size", "causal", "fused"),
    [
        (128, 197, 64, False, 1),
        (128, 197, 32, False, 0),
        (64, policy.SHORT_ATTENTION - 128, 64, False, 1),
        (64, policy.SHORT_ATTENTION, 64, False, 0),
        (64, 577, 64, False, 1),
        (2, 1024, 64, True, 1),
        (3, 1024, 64, True, 0),
        (2, 1024, 128, True, 1),
        (2, 1024, 128, False, 0),
        (1, policy.LONG_ATTENTION - 128, 128, True, 0),
        (1, policy.LONG_ATTENTION, 128, True, 1),
        (1, policy.LONG_ATTENTION, 128, False, 0),
        (1, policy.LONG_ATTENTION + 512, 128, False, 1),
    ],
)
def test_unmasked_attention_goes_to_the_faster_kernel(batch, length, head_size, causal, fused):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=causal)

    q = empty(batch, 16, length, head_size)
    assert explain(attend, q).fused["attention"] == fused
    assert not opweld.explain.on("sm_80")(attend, q).fused
    assert not explain(attend, q.requires_grad_()).fused


@pytest.mark.parametrize(("logits", "fused"), [(policy.MIN_LOGITS // 2, 0), (policy.MIN_LOGITS, 1)])
def test_a_loss_is_fused_when_it_has_many_logits(logits, fused):
    x, weight = (torch.empty(height, 64, dtype=torch.bfloat16, device="meta") for height in (logits >> 16, 1 << 16))
    target = x.new_empty(len(x), dtype=torch.int64)
    report = explain(lambda x: F.cross_entropy(F.linear(x, weight), target), x)
    assert (report.matched["cross_entropy"], report.fused["cross_entropy"]) == (1, fused)


@pytest.mark.parametrize(
    ("dtype", "rows", "fused"), [(torch.bfloat16, 1, 1), (torch.float32, 1, 0), (torch.float16, 0, 0)]
)
def test_only_large_16_bit_tables_are_fused(dtype, rows, fused):
    table = torch.empty(1 + rows * policy.MIN_TABLE_ELEMENTS // 64, 64, dtype=dtype, device="meta", requires_grad=True)
    report = explain(F.embedding, table.new_empty(5, dtype=torch.int64), table)
    assert (report.matched["embedding"], report.fused["embedding"]) == (1, fused)


@pytest.mark.parametrize("rows", [1, 4096])
def test_a_delta_nets_gates_are_fused_at_any_length(rows):
    shapes = (rows, 64), (4, 64), (4, 64), (4,), (4,)
    report = explain(gates, *(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    assert report.fused == {"linear": 1}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("dtype", "inputs", "fused"), [(torch.bfloat16, 64, 1), (torch.float32, 64, 0), (torch.bfloat16, 72, 0)]
)
def test_a_decode_steps_weights_must_be_read_in_16_bit_vectors(dtype, inputs, fused):
    x, gate, up = (empty(height, inputs, dtype=dtype) for height in (1, 128, 128))
    report = explain(lambda x: F.silu(F.linear(x, gate)) * F.linear(x, up), x)
    assert (report.matched["linear"], report.fused["linear"]) == (1, fused)


@pytest.mark.parametrize("by_token", [True, False])
def test_a_convolution_is_fused_when_a_tokens_channels_are_adjacent(by_token):
    x, weight = empty(1, 512, 64).mT if by_token else empty(1, 64, 512), empty(64, 1, 4)
    report = explain(lambda x: F.silu(F.conv1d(x, weight, padding=3, groups=64)[..., :512]), x)
    assert (report.matched["conv"], report.fused["conv"]) == (1, by_token)


@pytest.mark.parametrize(("rows", "fused"), [(64, 0), (policy.MIN_NORM_ELEMENTS // 128, 1)])
def test_a_gated_norm_by_itself_is_fused_only_when_large(rows, fused):
    x, gate, weight = empty(rows, 128), empty(rows, 128), empty(128)
    report = explain(lambda x, gate: F.rms_norm(x, (128,), weight) * F.silu(gate), x, gate)
    assert (report.fused["norm"], report.matched["norm"]) == (fused, 2 - fused)
