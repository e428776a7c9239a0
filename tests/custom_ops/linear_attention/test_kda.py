"""The delta rule with a decay for each channel against its definition, at every steepness."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.kimi_linear import modeling_kimi_linear

import opweld
from opweld.custom_ops.linear_attention.delta import config, reference
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from tests.custom_ops.fitting import assert_fit
from tests.custom_ops.linear_attention import test_delta
from tests.custom_ops.linear_attention.test_delta import UNIT, assert_follows_the_recurrence, states

FORMS = pytest.mark.parametrize("rule", [opweld.chunk_kda, opweld.fused_recurrent_kda])
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def tokens(device, length, sizes=(16, 24), dtype=torch.float32, steepness=1 / 16, **heads):
    q, k, v, g, beta = test_delta.tokens(device, length, sizes, dtype, **heads)
    return [q, k, v, (F.logsigmoid(torch.randn(*g.shape, sizes[0])) * steepness).to(device), beta]


def spiked(g):
    """Channels of every steepness side by side, and tokens that wipe a channel out between gentle ones."""
    g = g * torch.logspace(-2, 3, g.shape[3], device=g.device)
    return torch.where(torch.rand(g.shape).to(g.device) < 0.02, -1e4, g)


@FORMS
def test_agrees_with_transformers(rule, device):
    inputs = tokens(device, 37, key_heads=2)
    theirs = inspect.unwrap(modeling_kimi_linear.recurrent_kimi_delta_attention)
    settings = UNIT | {"initial_state": states(inputs)}
    torch.testing.assert_close(rule(*inputs, **settings), theirs(*inputs, **settings))


def test_it_runs_kernels_of_its_own(device):
    launches = []
    with intercepted_launches(launches.append):
        opweld.chunk_kda(*tokens(device, 5))
    assert [each.kernel.__name__ for each in launches] == ["fill_signs", "chunk_kda_solve", "chunk_fwd_h"]


@DTYPES
@pytest.mark.parametrize("steepness", [0, 0.05, 5, 60])
def test_outputs_and_gradients_are_those_of_the_recurrence(steepness, dtype, device):
    inputs = tokens(device, 70, (48, 24), dtype, steepness, heads=1)
    assert_follows_the_recurrence(inputs, states(inputs), **UNIT)


@DTYPES
def test_steep_and_gentle_channels_together(dtype, device):
    inputs = tokens(device, 70, (64, 64), dtype, heads=1)
    inputs[3] = spiked(inputs[3])
    assert_follows_the_recurrence(inputs, states(inputs), **UNIT)


def test_shared_keys_that_are_not_normalised_in_packed_sequences(device):
    inputs = tokens(device, 75, dtype=torch.bfloat16, steepness=2)
    inputs[:2] = (F.normalize(x, dim=-1) for x in inputs[:2])
    settings = {"output_final_state": True, "cu_seqlens": torch.tensor([2, 35, 35, 36, 70], device=device)}
    assert_follows_the_recurrence(inputs, states(inputs, 4), scale=0.7, **settings)


@pytest.mark.no_device
def test_the_scans_fit_hopper_with_float32_states_in_either_layout(monkeypatch):
    inputs, launches = tokens("cpu", 128, (128, 128), torch.bfloat16), []
    state, bounds = states(inputs), torch.tensor([0, 128])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with mock.patch.object(devices, "stand_in", devices.H100), intercepted_launches(launches.append):
        torch.ops.opweld.chunk_gated_delta_rule_backward(inputs[2], state, *inputs, None, state, True, None)
        torch.ops.opweld.gated_delta_update(*inputs, state.mT, cu_seqlens=bounds)
    monkeypatch.delenv("TRITON_INTERPRET")
    scans = [each for each in launches if "NUM_STAGES" in each.arguments]
    assert len(scans) == 3
    assert_fit(scans, devices.H100)


@pytest.mark.gpu
@pytest.mark.parametrize("is_varlen", [False, True])
@pytest.mark.parametrize("is_steep", [False, True])
@pytest.mark.parametrize("sizes", config.WARPGROUP_SIZES, ids=str)
def test_every_size_that_uses_warpgroups(sizes, is_steep, is_varlen):
    inputs = tokens("cuda", 333, sizes, torch.bfloat16, key_heads=2, heads=2 if is_varlen else 4)
    inputs[3] = spiked(inputs[3]) if is_steep else inputs[3]
    settings = UNIT | {"cu_seqlens": torch.tensor([0, 200, 333], device="cuda") if is_varlen else None}
    for state in (states(inputs, 1 + is_varlen), None):
        assert_follows_the_recurrence(inputs, state, **settings)


@FORMS
def test_a_decay_of_minus_infinity_forgets_everything(rule, device):
    inputs = tokens(device, 12)
    inputs[3][:, 5] = -torch.inf
    out, state = rule(*inputs, **UNIT)
    torch.testing.assert_close((out[:, 5:], state), rule(*(x[:, 5:] for x in inputs), **UNIT))


def test_a_nan_in_the_decays_is_never_lost_and_reaches_no_earlier_chunk_or_other_head(device):
    inputs = tokens(device, 110, key_heads=2)
    inputs[3][0, 100, 0, 3] = torch.nan
    out, _ = opweld.chunk_kda(*inputs, **UNIT)
    assert out[0, 100:, 0].isnan().all() and out[0, :64].isfinite().all() and out[0, :, 1].isfinite().all()


def test_a_step_of_prompts_and_single_tokens_updates_their_slots_in_place(device):
    inputs, bounds, slots = tokens(device, 75), [0, 1, 41, 41, 44, 75], [4, 0, 1, 5, 2]
    pool = states(inputs, 6)
    expected = pool.clone()
    step = {"cu_seqlens": torch.tensor(bounds, device=device), "state_indices": torch.tensor(slots, device=device)}
    out, returned = opweld.fused_recurrent_kda(*inputs, initial_state=pool, **step, **UNIT)
    for slot, (start, end) in zip(slots, itertools.pairwise(bounds), strict=True):
        alone, expected[slot, None] = reference.recurrent_gated_delta_rule(
            *(x[:, start:end] for x in inputs), initial_state=expected[slot, None], **UNIT
        )
        torch.testing.assert_close(out[:, start:end], alone)
    assert returned is pool
    torch.testing.assert_close(pool, expected)


@FORMS
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_raw_gates_and_transposed_states(rule, lower_bound, device):
    q, k, v, a, b = inputs = tokens(device, 5)
    state, A_log, dt_bias = states(inputs), torch.randn(2).to(device), torch.randn(32).to(device)
    gates = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
    gates |= {"use_beta_sigmoid_in_kernel": True}
    out, final = rule(*inputs, initial_state=state.mT.contiguous(), state_v_first=True, **gates, **UNIT)
    rate, a = A_log.exp()[:, None], a + dt_bias.view(2, 16)
    g = -rate * F.softplus(a) if lower_bound is None else lower_bound * torch.sigmoid(rate * a)
    torch.testing.assert_close((out, final.mT), rule(q, k, v, g, b.sigmoid(), initial_state=state, **UNIT))


@FORMS
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"g": torch.zeros(1, 3, 2)}, r"_kda: g .* must be of shape \[1, 3, 2, 16\]"),
        ({"use_gate_in_kernel": True, "dt_bias": torch.zeros(2)}, "elements in dt_bias is 2, but must be 32"),
    ],
)
def test_bad_input(rule, settings, message):
    with pytest.raises(ValueError, match=message):
        rule(**dict(zip(("q", "k", "v", "g", "beta"), tokens("cpu", 3), strict=True)) | settings)


def test_a_fading_state_stays_accurate(device):
    test_delta.assert_a_fading_state_stays_accurate(tokens(device, 70, (64, 64), torch.bfloat16, steepness=1))


def test_the_gradient_of_a_late_decay_is_not_lost_beside_the_early_ones(device):
    inputs = tokens(device, 30, steepness=1)
    inputs[1], state = torch.zeros_like(inputs[1]), states(inputs)
    ours, exact = (
        test_delta.outputs_and_gradients(rule, [x.to(dtype) for x in inputs], state.to(dtype), **UNIT)[5][:, -1]
        for rule, dtype in ((opweld.chunk_kda, torch.float32), (reference.recurrent_gated_delta_rule, torch.float64))
    )
    assert exact.norm() < 1e-6 and (ours - exact).norm() < 1e-4 * exact.norm()
