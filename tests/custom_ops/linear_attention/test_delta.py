"""The gated delta rule against its definition, and at the edges that drawn samples do not reach."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.linear_attention.delta import config, reference
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import three_results
from tests.custom_ops import gpus
from tests.custom_ops.fitting import assert_fit

FORMS = pytest.mark.parametrize("rule", [opweld.chunk_gated_delta_rule, opweld.recurrent_gated_delta_rule])
RESULTS = ("out", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate")
UNIT = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}


def tokens(device, length, sizes=(16, 24), dtype=torch.float32, batch=1, key_heads=1, heads=2):
    q, k = torch.randn(2, batch, length, key_heads, sizes[0]).to(device, dtype)
    v = torch.randn(batch, length, heads, sizes[1]).to(device, dtype)
    g, beta = torch.randn(2, batch, length, heads).to(device)
    return [q, k, v, F.logsigmoid(g) / 16, beta.sigmoid().to(dtype)]


def states(inputs, count=None):
    _, k, v, _, _ = inputs
    return torch.randn(count or len(v), v.shape[2], k.shape[3], v.shape[3]).to(v.device)


def outputs_and_gradients(rule, inputs, state, **settings):
    leaves = [x.detach().requires_grad_() for x in (*inputs, state) if x is not None]
    outputs = rule(*leaves[:5], initial_state=None if state is None else leaves[5], **settings)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, cotangents)]


def assert_follows_the_recurrence(inputs, state, **settings):
    """In 16 bits, a result passes through about four roundings of a quarter of eps each."""
    ours = outputs_and_gradients(opweld.chunk_gated_delta_rule, inputs, state, **settings)
    widened, state = [x.double() for x in inputs], None if state is None else state.double()
    exact = outputs_and_gradients(reference.recurrent_gated_delta_rule, widened, state, **settings)
    allowed = max(2 * torch.finfo(inputs[0].dtype).eps, 1e-5)
    for name, actual, expected in zip(RESULTS[: len(exact)], ours, exact, strict=True):
        assert (actual - expected).norm() <= allowed * expected.norm(), name


@FORMS
def test_agrees_with_transformers(rule, device):
    inputs = tokens(device, 37, key_heads=2)
    theirs = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    settings = UNIT | {"initial_state": states(inputs)}
    torch.testing.assert_close(rule(*inputs, **settings), theirs(*inputs, **settings))


def test_gradients_are_those_of_the_recurrence(device):
    inputs = tokens(device, 70, (64, 64), torch.float16)
    assert_follows_the_recurrence(inputs, states(inputs), **UNIT)


def assert_as_accurate_as_eager(op, name, inputs, state):
    """With no allowance for the size of the terms, which would hide a rounding of the state."""
    arguments = dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=True)) | UNIT | {"initial_state": state}
    ours, eager, exact = three_results(CASES[op], arguments, differentiate=name.startswith("gradient"))[name]
    assert (ours - exact).norm() <= 2 * (eager - exact).norm() + torch.finfo(ours.dtype).eps * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_decays_gradient_when_tokens_hardly_touch_the_state(dtype, device):
    """It is then the inner product of the initial state and the final one's gradient, which are float32."""
    q, k, v, g, beta = tokens(device, 66, (64, 64), dtype, heads=4)
    inputs = (q * 1e-5, k, v, g, beta * 1e-3)
    assert_as_accurate_as_eager("chunk_gated_delta_rule", "gradient of g", inputs, states(inputs))


@pytest.mark.parametrize(("normalize", "cotangents"), [(False, 1.0), (True, 1e-3)])
def test_small_float16_values_underflow_no_sooner_than_eagers(normalize, cotangents, device):
    q, k, v, g, beta = tokens(device, 64, (48, 32), key_heads=2)
    inputs = [(q * 2e-4).half(), (k * 2e-4).half(), (v * 1e-3).half(), g, beta]
    grads = ((torch.randn_like(v) * cotangents).half(), states(inputs) * cotangents)

    def gradients(backward, grads, inputs):
        return backward(*grads, *inputs, None, None, normalize, None)[:5]

    ours = gradients(torch.ops.opweld.chunk_gated_delta_rule_backward, grads, inputs)
    eager = gradients(reference.chunk_gated_delta_rule_backward, grads, inputs)
    exact = gradients(reference.chunk_gated_delta_rule_backward, *([x.double() for x in xs] for xs in (grads, inputs)))
    for name, actual, theirs, expected in zip(RESULTS[2:7], ours, eager, exact, strict=True):
        assert (actual - expected).norm() <= 2 * (theirs - expected).norm(), name


@pytest.mark.parametrize(
    ("target", "sizes"), [(gpus.RTX_3090, (256, 64)), (devices.H100, (128, 128))], ids=["86", "90"]
)
def test_backward_with_float32_states_fits_the_gpu(target, sizes, monkeypatch):
    inputs, launches = tokens("cpu", 128, sizes, torch.bfloat16), []
    arguments = (inputs[2].clone(), states(inputs), *inputs, None, states(inputs), True, None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with mock.patch.object(devices, "stand_in", target), intercepted_launches(launches.append):
        torch.ops.opweld.chunk_gated_delta_rule_backward(*arguments)
    monkeypatch.delenv("TRITON_INTERPRET")
    _, *with_states = launches
    assert with_states[0].arguments["h"][0].dtype == torch.float32
    assert_fit(with_states, target)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", ["chunk_gated_delta_rule", "recurrent_gated_delta_rule"])
def test_a_steep_decay_of_a_float32_state(op, dtype):
    q, k, v, g, beta = tokens("cuda", 1, dtype=dtype, batch=64)
    inputs = (q, k, v, g - 16, 0 * beta)
    assert_as_accurate_as_eager(op, "output 1", inputs, states(inputs))


@pytest.mark.parametrize(("lengths", "values"), [(8000, 0.1), (0.002, 1000)], ids=["long", "short"])
def test_float16_queries_and_keys_of_any_length(lengths, values, device):
    q, k, v, g, beta = tokens(device, 70, (64, 64), key_heads=2)
    inputs = [(q * lengths).half(), (k * lengths).half(), (v * values).half(), g, beta]
    ours = opweld.chunk_gated_delta_rule(*inputs, **UNIT)
    exact = reference.recurrent_gated_delta_rule(*(x.double() for x in inputs), **UNIT)
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= 2 * torch.finfo(torch.float16).eps * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("is_varlen", [False, True])
@pytest.mark.parametrize(
    ("dtype", "normalize"), [(torch.bfloat16, True), (torch.float16, False), (torch.float16, True)], ids=str
)
@pytest.mark.parametrize("sizes", [*config.WARPGROUP_SIZES, (16, 16), (20, 7), (64, 40), (96, 192), (256, 64)], ids=str)
def test_every_tile_is_compiled_correctly(sizes, dtype, normalize, is_varlen):
    inputs = tokens("cuda", 333, sizes, dtype, key_heads=2, heads=2 if is_varlen else 4)
    if not normalize:
        inputs[:2] = (F.normalize(x, dim=-1) for x in inputs[:2])
    cu_seqlens = torch.tensor([0, 200, 333], device="cuda") if is_varlen else None
    settings = UNIT | {"use_qk_l2norm_in_kernel": normalize, "cu_seqlens": cu_seqlens}
    assert_follows_the_recurrence(inputs, states(inputs, 1 + is_varlen), **settings)
    if dtype == torch.bfloat16:  # Without an initial state, backward stores the chunks' states in 16 bits.
        assert_follows_the_recurrence(inputs, None, **settings)


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "g", "beta"])
def test_a_nan_is_never_lost_and_never_reaches_an_earlier_chunk_or_another_head(spoiled, device):
    inputs = tokens(device, 150, key_heads=2)
    inputs[["q", "k", "v", "g", "beta"].index(spoiled)][0, 100, 0] = torch.nan
    ours, _ = opweld.chunk_gated_delta_rule(*inputs, **UNIT)
    exact, _ = reference.recurrent_gated_delta_rule(*(x.double() for x in inputs), **UNIT)
    assert exact[0, 100, 0].isnan().all() and ours[exact.isnan()].isnan().all()
    assert ours[0, :64].isfinite().all() and ours[0, :, 1].isfinite().all()
    torch.testing.assert_close(ours[ours.isfinite()], exact[ours.isfinite()].float())


def test_a_chunk_of_equal_keys(device):
    """The worst case for the triangular system: all its entries are 1."""
    q, k, v, g, beta = tokens(device, 64, (64, 64), torch.bfloat16, heads=1)
    inputs = (q, k[:, :1].repeat(1, 64, 1, 1), v, 0 * g, torch.ones_like(beta))
    actual, expected = (
        opweld.chunk_gated_delta_rule(*inputs, **UNIT),
        reference.recurrent_gated_delta_rule(*inputs, **UNIT),
    )
    assert (actual[0] - expected[0]).norm() <= 0.03 * expected[0].norm()


@FORMS
def test_a_decay_of_minus_infinity_forgets_everything(rule, device):
    inputs = tokens(device, 12)
    inputs[3][:, 5] = -torch.inf
    out, state = rule(*inputs, **UNIT)
    torch.testing.assert_close((out[:, 5:], state), rule(*(x[:, 5:] for x in inputs), **UNIT), rtol=1e-4, atol=1e-5)


@FORMS
def test_varlen_sequences_use_this_calls_lengths_and_nothing_of_their_neighbours(rule, device):
    inputs, cu_seqlens = tokens(device, 40, heads=1), torch.zeros(5, dtype=torch.int32, device=device)
    for x in inputs:
        x[:, 38:] = torch.nan
    for bounds in ([0, 33, 33, 38, 40], [0, 1, 7, 38, 40]):
        out, state = rule(*inputs, cu_seqlens=cu_seqlens.copy_(torch.tensor(bounds)), **UNIT)
        for index, (start, end) in enumerate(itertools.pairwise(bounds[:-1])):
            alone = reference.recurrent_gated_delta_rule(*(x[:, start:end] for x in inputs), **UNIT)
            torch.testing.assert_close((out[:, start:end], state[index, None]), alone)


@FORMS
def test_boundaries_out_of_range_are_clamped(rule, device):
    inputs = tokens(device, 9)
    out, state = rule(*inputs, cu_seqlens=torch.tensor([-5, 2**40, 3], device=device), **UNIT)
    torch.testing.assert_close((out, state[:1]), rule(*inputs, **UNIT))


@pytest.mark.parametrize("kept", [0, 1, 3, 4])
def test_keeping_some_steps_gives_the_bits_of_taking_only_those(kept, device):
    inputs = tokens(device, 4, (128, 32), torch.bfloat16, batch=3)
    pool, indices = states(inputs, 4), torch.tensor([2, -1, 0], device=device)
    stepped, before = pool.clone(), pool.clone()
    settings = {"use_qk_l2norm_in_kernel": True, "state_indices": indices}
    steps = torch.full((3,), kept, device=device)
    out, returned = opweld.recurrent_gated_delta_rule(*inputs, initial_state=pool, steps=steps, **settings)
    for token in range(kept):
        opweld.recurrent_gated_delta_rule(*(x[:, token, None] for x in inputs), initial_state=stepped, **settings)
    assert returned is pool
    assert torch.equal(pool, stepped)
    assert torch.equal(pool[1::2], before[1::2])
    assert torch.equal(pool, before) == (kept == 0)
    initial = before[indices] * (indices >= 0)[:, None, None, None]
    assert torch.equal(out, opweld.recurrent_gated_delta_rule(*inputs, initial_state=initial, **UNIT)[0])


@FORMS
def test_raw_gates_and_transposed_states(rule, device):
    q, k, v, a, b = inputs = tokens(device, 5)
    state, (A_log, dt_bias) = states(inputs), torch.randn(2, 2).to(device)
    gates = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
    gates |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    out, final = rule(*inputs, initial_state=state.mT.contiguous(), state_v_first=True, **gates, **UNIT)
    g, beta = -A_log.exp() * F.softplus(a + dt_bias), 2 * b.sigmoid()
    torch.testing.assert_close((out, final.mT), rule(q, k, v, g, beta, initial_state=state, **UNIT))
    assert rule(*inputs)[1] is None


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ({"key_heads": 2, "heads": 3}, {}, "value heads is 3, but must be a multiple of the 2 key heads"),
        ({"sizes": (257, 8)}, {}, "key size is 257, but must be from 1 to 256"),
        ({"batch": 2}, {"cu_seqlens": torch.tensor([0, 3])}, "batch size is 2, but must be 1 with cu_seqlens"),
        ({}, {"initial_state": torch.zeros(1, 2, 24, 16)}, r"initial_state .* must be of shape \[1, 2, 16, 24\]"),
        ({}, {"use_gate_in_kernel": True}, "A_log is None"),
        ({}, {"head_first": True}, "unexpected keyword argument 'head_first'"),
    ],
)
@FORMS
def test_bad_input(rule, shape, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rule(*tokens("cpu", 3, **shape), **settings)


@pytest.mark.gpu
@FORMS
def test_more_programs_than_a_grids_second_axis_holds(rule):
    inputs = tokens("cuda", 32, (16, 16), torch.bfloat16, batch=10923, key_heads=6, heads=6)
    out, state = rule(*inputs, **UNIT)
    torch.testing.assert_close((out[-2:], state[-2:]), rule(*(x[-2:] for x in inputs), **UNIT), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_pool_beyond_2_to_the_31_elements():
    inputs, pool = tokens("cuda", 1, (128, 128)), torch.empty(65537, 2, 128, 128, dtype=torch.bfloat16, device="cuda")
    last, index = pool[-1:].normal_().clone(), torch.tensor([65536], device="cuda")
    out, _ = opweld.recurrent_gated_delta_rule(*inputs, initial_state=pool, state_indices=index, **UNIT)
    expected, state = opweld.recurrent_gated_delta_rule(*inputs, initial_state=last, **UNIT)
    torch.testing.assert_close((out, pool[-1:]), (expected, state.bfloat16()))


def assert_a_fading_state_stays_accurate(inputs):
    """With nothing written, the state ends at about 1e-24 of its start, far below float16's range."""
    inputs[2] = torch.zeros_like(inputs[2])
    assert_as_accurate_as_eager("chunk_gated_delta_rule", "output 1", inputs, states(inputs))


def test_a_fading_state_stays_accurate(device):
    q, k, v, g, beta = tokens(device, 70, (64, 64), torch.bfloat16)
    assert_a_fading_state_stays_accurate([q, k, v, g * 16, beta])


def test_a_large_beta_that_the_decays_keep_in_bounds(device):
    q, k, v, g, beta = tokens(device, 64, (64, 64), torch.bfloat16)
    inputs = [q, k[:, :1].repeat(1, 64, 1, 1), v, torch.full_like(g, -3.0), torch.full_like(beta, 4.0)]
    assert_as_accurate_as_eager("chunk_gated_delta_rule", "output 0", inputs, states(inputs))
