"""The rules as the driver applies them, on a pretended GPU. Thresholds are read, so that tuning breaks no test."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes import policy


@pytest.fixture
def any_hardware(monkeypatch):
    monkeypatch.setattr(policy, "hardware", lambda device: None)


@pytest.mark.parametrize(("capability", "accepted"), [((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_old_gpus_are_declined(capability, accepted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (policy.hardware(torch.device("cuda:1")) is None) == accepted


@pytest.mark.usefixtures("any_hardware")
@pytest.mark.parametrize(
    ("dtype", "masked", "fused"), [(torch.bfloat16, True, 1), (torch.bfloat16, False, 0), (torch.float32, True, 0)]
)
def test_sdpa_is_fused_when_it_has_a_mask_in_16_bits(dtype, masked, fused):
    q = torch.empty(1, 8, 2048, 64, dtype=dtype, device="meta")
    mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta") if masked else None
    report = opweld.explain(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), q, mask)
    assert (report.matched["attention"], report.fused["attention"]) == (1, fused)


@pytest.mark.usefixtures("any_hardware")
@pytest.mark.parametrize(("width", "rate", "learns"), [(512, 0.0, False), (64, 0.1, False), (64, 0.0, True)])
def test_attention_that_has_not_been_timed_is_left_to_inductor(width, rate, learns):
    q = torch.empty(1, 8, 64, width, dtype=torch.bfloat16, device="meta")
    bias = q.new_empty(64, 64).requires_grad_(learns)
    (site,) = opweld.explain(lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias, rate), q, bias).declined
    assert "not been timed" in site.reason


@pytest.mark.usefixtures("any_hardware")
@pytest.mark.parametrize(("rows", "fused"), [(1, 0), (policy.MIN_NORM_ELEMENTS // 1024, 1)])
def test_small_norms_are_left_to_inductor(rows, fused):
    x = torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta")
    report = opweld.explain(lambda x: F.rms_norm(x, (1024,)), x)
    assert (report.matched["norm"], report.fused["norm"]) == (1, fused)


@pytest.mark.usefixtures("any_hardware")
@pytest.mark.parametrize(("rows", "fused"), [(policy.FEW_ROWS, 1), (4096, 0)])
def test_the_gating_of_a_prefill_has_not_been_timed(rows, fused):
    x, gate, up = (torch.empty(height, 64, dtype=torch.bfloat16, device="meta") for height in (rows, 128, 128))
    report = opweld.explain(lambda x: F.silu(F.linear(x, gate)) * F.linear(x, up), x)
    assert (report.matched["linear"], report.fused["linear"]) == (1, fused)
    assert all("not been timed" in site.reason for site in report.declined if site.kind == "linear")
