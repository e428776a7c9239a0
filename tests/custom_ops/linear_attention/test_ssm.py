"""Mamba-2's ops against the recurrence itself, and their public functions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.linear_attention.ssm import config
from opweld.testing.accuracy import assert_meets_contract

ops = torch.ops.opweld


def tokens(device, length, batch=1, heads=2, groups=1, sizes=(8, 4), dtype=torch.float32):
    """They decay slowly, so that every segment shows in the last."""
    generator = torch.Generator().manual_seed(length)

    def floats(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    return {
        "x": floats(batch, length, heads, sizes[0]),
        "dt": floats(batch, length, heads),
        "A": -0.01 * floats(heads, dtype=torch.float32).abs(),
        **{name: floats(batch, length, groups, sizes[1]) / 4 for name in "BC"},
        "D": floats(heads),
        "dt_bias": floats(heads),
        "dt_softplus": True,
    }


def recurrence(call, span=slice(None), state=0.0, limit=(0, math.inf)):
    x, dt, B, C = (call[name][:, span].double() for name in ("x", "dt", "B", "C"))
    dt = F.softplus(dt + call["dt_bias"]).clamp(*limit)[..., None, None]
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2)[:, :, :, None] for each in (B, C))
    ys = []
    for t in range(x.shape[1]):
        state = (dt[:, t] * call["A"][:, None, None]).exp() * state + dt[:, t] * x[:, t, ..., None] * B[:, t]
        ys.append((state * C[:, t]).sum(3) + call["D"].view(x.shape[2], -1) * x[:, t])
    return torch.stack(ys, 1).float(), state.float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_segments_join_into_the_recurrence(device):
    call = tokens(device, 400, batch=2, heads=4, groups=2)
    initial = torch.randn(2, 4, 8, 4, device=device)
    settings = {"initial_states": initial, "dt_limit": (0.2, 1.0), "return_final_states": True}
    actual = opweld.mamba_chunk_scan_combined(**call, chunk_size=256, **settings)
    assert_close(actual, recurrence(call, state=initial, limit=(0.2, 1.0)))


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_pass_through_every_segment(packed, device):
    call = tokens(device, 400) | {"initial_states": torch.randn(1 + packed, 2, 8, 4, device=device)}
    bounds = {"cu_seqlens": torch.tensor([0, 270, 400], device=device)} if packed else {}
    assert_meets_contract(CASES["ssm_chunk_scan"], call | bounds | {"return_final_states": True})


def test_both_ways_of_packing_keep_sequences_apart(device):
    call, bounds = tokens(device, 200), [0, 3, 150, 200]
    ys, states = zip(*(recurrence(call, slice(*span)) for span in itertools.pairwise(bounds)), strict=True)
    cu_seqlens = torch.tensor(bounds, device=device)
    seq_idx = torch.repeat_interleave(cu_seqlens.diff())[None].int()
    by_index = opweld.mamba_chunk_scan_combined(**call, chunk_size=64, seq_idx=seq_idx, return_final_states=True)
    assert_close(by_index, (torch.cat(ys, 1), states[-1]))
    wanted = {"return_final_states": True, "return_varlen_states": True}
    by_bounds = opweld.mamba_chunk_scan_combined(**call, chunk_size=64, cu_seqlens=cu_seqlens, **wanted)
    assert_close(by_bounds, (torch.cat(ys, 1), states[-1], torch.cat(states)))


def test_a_gate_and_a_skip_for_each_channel(device):
    call = tokens(device, 9) | {"D": torch.randn(2, 8, device=device)}
    z = torch.randn_like(call["x"])
    expected = recurrence(call, slice(7))[0] * F.silu(z[:, :7])
    call["x"][:, 7:] = z[:, 7:] = torch.nan
    y = opweld.mamba_chunk_scan_combined(**call, chunk_size=64, z=z, cu_seqlens=torch.tensor([0, 7], device=device))
    assert_close(y, F.pad(expected, (0, 0, 0, 0, 0, 2)))


def test_a_mixed_step_continues_each_slot_and_keeps_a_nan_in_its_sequence(device):
    call, bounds, slots = tokens(device, 340), [0, 1, 291, 291, 295, 335], [3, 0, 4, 1, 2]
    pool = torch.randn(6, 2, 8, 4, device=device)
    expected_y, expected_pool = torch.zeros_like(call["x"]), pool.clone()
    call["x"][:, 291:295] = call["x"][:, 335:] = torch.nan
    for (bos, eos), slot in zip(itertools.pairwise(bounds), slots, strict=True):
        if bos < eos:
            limit = (0.5, 0.6) if eos - bos > 1 else (0, math.inf)
            expected_y[:, bos:eos], expected_pool[slot] = recurrence(call, slice(bos, eos), pool[slot, None], limit)
    places = {"cu_seqlens": torch.tensor(bounds, device=device), "state_indices": torch.tensor(slots, device=device)}
    y = ops.ssm_varlen_update(**call, states=pool, **places, dt_min=0.5, dt_max=0.6)
    torch.testing.assert_close((y, pool), (expected_y, expected_pool), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("has_heads", [True, False])
def test_a_decode_step_goes_on_from_a_scan(has_heads, device):
    call = tokens(device, 6, batch=2, heads=1)
    y, final = recurrence(call)
    state = recurrence(call, slice(5))[1]
    x, B, C = (call[name][:, 5] for name in "xBC")
    dt, A = call["dt"][:, 5, :, None].expand_as(x), call["A"][:, None, None].expand(1, 8, 4)
    D, dt_bias = (call[name][:, None].expand(1, 8) for name in ("D", "dt_bias"))
    if has_heads:
        actual = opweld.selective_state_update(state, x, dt, A, B, C, D, None, dt_bias, True)
    else:
        operands = (state[:, 0], x[:, 0], dt[:, 0], A[0], B[:, 0], C[:, 0], D[0], None, dt_bias[0])
        actual = opweld.selective_state_update(*operands, True)[:, None]
    assert_close((actual, state), (y[:, 5], final))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": torch.ones(3)}, r"A is of shape \[3\], but must be of shape \[2\]"),
        ({name: torch.ones(1, 5, 3, 4) for name in "BC"}, "a positive multiple of the 3 groups"),
        ({name: torch.ones(1, 5, 1, 257) for name in "BC"}, "the state size is 257"),
        ({"return_varlen_states": True}, "cu_seqlens is None"),
        ({"dt_limit": (1.0, 0.5)}, "dt_limit is"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        opweld.mamba_chunk_scan_combined(**tokens("cpu", 5) | change, chunk_size=64)


def test_the_public_scan_traces_whole(device):
    def scan(call):
        return opweld.mamba_chunk_scan_combined(**call, chunk_size=64, z=call["x"], return_final_states=True)

    call = tokens(device, 9)
    assert_close(torch.compile(scan, backend="aot_eager", fullgraph=True)(call), scan(call))


def test_segments_fill_the_gpu_only_where_the_batch_does_not():
    assert config.segment_chunks(264, programs=64, chunks=128) == 32
    assert config.segment_chunks(264, programs=512, chunks=128) == 128


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sizes", [*config.WARPGROUP_SIZES, (32, 256)], ids=str)
def test_every_size_with_deep_pipelines(sizes, packed):
    call = tokens("cuda", 2500, heads=32, groups=2, sizes=sizes, dtype=torch.bfloat16)
    bounds = {"cu_seqlens": torch.tensor([0, 1700, 1707, 2500], device="cuda")} if packed else {}
    assert_meets_contract(CASES["ssm_chunk_scan"], call | bounds | {"return_final_states": True})


def test_a_write_beyond_float16_has_its_whole_gradient(device):
    call = tokens(device, 1, dtype=torch.float16)
    call |= {"x": call["x"] * 100, "dt": call["dt"].abs() + 2000}
    B, exact = call["B"].requires_grad_(), call["B"].detach().float().requires_grad_()
    state, expected = ops.ssm_chunk_scan(**call, return_final_states=True)[1], recurrence(call | {"B": exact})[1]
    grad = torch.full_like(state, 2.0**-10)
    found, expected = torch.autograd.grad(state, B, grad)[0], torch.autograd.grad(expected, exact, grad)[0]
    torch.testing.assert_close(found.float(), expected, rtol=2e-3, atol=0)


def test_a_last_state_that_overflows_unread_spoils_no_gradient(device):
    call = tokens(device, 1, dtype=torch.float16)
    call |= {"x": call["x"] * 100, "dt": call["dt"].abs() + 2000, "C": call["C"] / 4000}
    B = call["B"].requires_grad_()
    y, _ = ops.ssm_chunk_scan(**call)
    assert y.isfinite().all() and torch.autograd.grad(y, B, torch.full_like(y, 0.01))[0].isfinite().all()
