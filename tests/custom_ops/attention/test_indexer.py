"""The lightning indexer against transformers' scorer, and at its edges."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4IndexerScorer

from opweld.custom_ops.attention.indexer import config, reference
from opweld.custom_ops.runtime import devices

ops = torch.ops.opweld


@torch.no_grad()
def test_chunks_of_queries_choose_as_transformers_does(device, monkeypatch):
    monkeypatch.setattr(config, "SCORE_BYTES", 2048)
    scorer = DeepseekV4IndexerScorer(DeepseekV4Config(hidden_size=8, index_n_heads=4, index_head_dim=16)).to(device)
    query, key, x = (torch.randn(shape, device=device).half() for shape in ((2, 5, 4, 16), (2, 90, 16), (2, 5, 8)))
    expected = scorer(query, key, x.float()).topk(7).indices.sort().values
    chosen = ops.lightning_indexer(
        query, key[:, :, None], scorer.weights_proj(x.float()), sparse_count=7, sparse_mode=0
    )
    assert torch.equal(chosen[:, :, 0], expected.int())


def test_topk_in_chunks_is_torchs_over_packed_sequences(device, monkeypatch):
    monkeypatch.setattr(config, "SCORE_BYTES", 4096)
    query, key, weights = (torch.randn(shape, device=device) for shape in ((1, 9, 20, 16), (1, 200, 16), (1, 9, 20)))
    ends = torch.tensor([[3, 40, 0, 75, 100, 190, 200, 200, 131]], device=device)
    starts, keys = ends // 70 * 70, torch.arange(200, device=device)
    key[0, 150] = torch.nan
    scores = (torch.einsum("bshd,bnd->bshn", query, key).relu() * weights[..., None]).sum(2)
    scores = scores.where((keys >= starts[..., None]) & (keys < ends[..., None]), -torch.inf)
    best, chosen = ops.indexer_topk(query, key, weights, 7, starts, ends)
    assert (chosen.diff() > 0).all()
    torch.testing.assert_close(best, scores.gather(2, chosen.long()), equal_nan=True)
    torch.testing.assert_close(best.sort(descending=True).values, scores.topk(7).values, equal_nan=True)


@pytest.mark.parametrize("count", [5, 2048])
@pytest.mark.parametrize("pattern", ["equal", "one lane", "not finite"])
def test_selection_is_exact_whatever_the_scores(pattern, count, device):
    entries = 4200 if count > 5 else 700
    key = torch.ones(entries) if pattern == "equal" else torch.rand(entries) + (torch.arange(entries) % 128 < 2)
    scales = torch.where(torch.arange(entries) % 200 > 0, torch.nan, torch.inf) if pattern == "not finite" else key
    codes, one = torch.ones(1, entries, 1, 1, dtype=torch.int8, device=device), torch.ones(1, 1, 1, device=device)
    arguments = (codes[:, :1], codes, one, one, scales.view(1, -1, 1).to(device))
    expected = reference.quant_lightning_indexer(*arguments, sparse_count=count)
    assert torch.equal(ops.quant_lightning_indexer(*arguments, sparse_count=count), expected)


@pytest.mark.parametrize(
    "target", [devices.DeviceInfo(86, 2, 101_376, 1 << 16), devices.DeviceInfo(90, 2, 232_448, 1 << 16)]
)
def test_no_plan_changes_the_result(target, device, monkeypatch):
    monkeypatch.setattr(devices, "stand_in", target)
    query, key = (torch.randint(-3, 4, (3, n, h, 16)).to(device, torch.float8_e4m3fn) for n, h in ((1, 4), (300, 1)))
    weights, lengths = torch.randint(-3, 4, (3, 1, 4)).float().to(device), torch.tensor([300, 0, 40], device=device)
    arguments = (query, key, weights, weights.abs(), torch.ones(3, 300, 1, device=device), None, lengths, None)
    expected = reference.quant_lightning_indexer(*arguments, sparse_count=9)
    for planned_for in (lengths, lengths.flip(0), lengths[:2]):
        plan = ops.quant_lightning_indexer_metadata(planned_for, len(planned_for))
        assert torch.equal(ops.quant_lightning_indexer(*arguments, plan, 9), expected)


def test_fp8_rows_keep_their_values_and_a_zero_row_has_a_finite_scale(device):
    x = torch.randn(3, 128, device=device) * torch.tensor([[1.0], [0.0], [1e4]], device=device)
    codes, scales = ops.indexer_quantize(x, torch.float8_e4m3fn)
    assert torch.equal(codes.view(torch.uint8), reference.indexer_quantize(x, torch.uint8)[0])
    torch.testing.assert_close(codes.float() * scales[:, None], x, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"sparse_count": 2049}, "sparse_count is 2049"), ({"sparse_mode": 1}, "sparse_mode is 1")],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(ValueError, match=message):
        ops.lightning_indexer(torch.ones(1, 1, 2, 8), torch.ones(1, 4, 1, 8), torch.ones(1, 1, 2), **setting)
