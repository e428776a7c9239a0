"""Attention against torch's own, and the masks that other kernels have got wrong."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld import scaled_dot_product_attention as attention
from opweld.custom_ops.attention.flash import call, config, saved_grads
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_meets_contract, results_of
from tests.graph_passes.harness import assert_same_behaviour


@pytest.fixture
def qkv(randn):
    def make(q_len, k_len, heads=1, dtype=torch.float32, grad=False):
        return [randn(1, heads, length, 16, dtype=dtype, grad=grad) for length in (q_len, k_len, k_len)]

    return make


def by_hand(q, k, v, visible=None, softcap=None, sinks=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
    if sinks is None:
        return scores.softmax(-1) @ v
    return torch.cat((scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)), -1).softmax(-1)[..., :-1] @ v


def test_a_float32_row_with_one_key_gives_its_query_no_gradient(randn):
    q, k, v = (randn(1, 1, 20, 256) for _ in "qkv")
    out = attention(q, k, v, window=1)
    (grad,) = torch.autograd.grad(out, q, randn(*out.shape, grad=False))
    assert grad.square().mean().sqrt() <= torch.finfo(torch.float32).eps


TORCH_CALLS = {
    "no batch": ((9, 8), (7, 8), None, {}),
    "3-D": ((2, 9, 8), (2, 7, 8), (9, 7), {"scale": 0.7}),
    "5-D": ((2, 2, 2, 9, 8), (2, 2, 2, 7, 8), (2, 1, 1, 9, 7), {}),
    "shared keys": ((2, 2, 9, 8), (1, 1, 7, 8), (2, 1, 1, 7), {}),
    "grouped": ((1, 4, 9, 8), (1, 2, 7, 8), None, {"enable_gqa": True, "is_causal": True}),
}


@pytest.mark.parametrize(("q_shape", "k_shape", "mask_shape", "options"), TORCH_CALLS.values(), ids=TORCH_CALLS)
def test_takes_torchs_arguments(q_shape, k_shape, mask_shape, options, randn):
    operands = (randn(*q_shape), randn(*k_shape), randn(*k_shape), mask_shape and randn(*mask_shape, grad=False))
    assert_same_behaviour(
        lambda *operands: attention(*operands, **options).flatten(),
        lambda *operands: F.scaled_dot_product_attention(*operands, **options).flatten(),
        operands,
    )


@pytest.mark.parametrize("shape", [(2, 2, 70, 66), (1, 2, 70, 66), (2, 1, 1, 66), (1, 1, 70, 1)], ids=str)
def test_the_gradient_of_a_bias_is_summed_where_that_is_broadcast(shape, randn):
    q, k, v = (randn(2, heads, length, 16, dtype=torch.float16) for heads, length in ((2, 70), (1, 66), (1, 66)))
    arguments = {"q": q, "k": k, "v": v, "mask": randn(*shape), "causal": True, "sinks": randn(2)}
    noise = torch.ops.opweld.dropout_noise(q, k)
    assert_meets_contract(CASES["flash_attention"], arguments | {"dropout_p": 0.2, "noise": noise})


def test_a_float32_bias_of_a_rows_only_key_has_no_gradient(qkv, randn):
    bias = randn(1, 1, 20, 20)
    out = attention(*qkv(20, 20, dtype=torch.bfloat16), bias, window=1, dropout_p=0.3)
    (grad,) = torch.autograd.grad(out, bias, torch.ones_like(out))
    assert grad.abs().max() <= 1e-5


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((512, 512), torch.bfloat16),
        ((1024, 72), torch.float16),
        pytest.param((24, 300), torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_wide_heads(sizes, dtype, randn, device):
    k_len = 140 if dtype == torch.bfloat16 else 20
    q, k = (randn(1, heads, length, sizes[0], dtype=dtype) for heads, length in ((2, 20), (1, k_len)))
    v = randn(1, 1, k_len, sizes[1], dtype=dtype)
    assert_meets_contract(CASES["flash_attention"], {"q": q, "k": k, "v": v, "mask": randn(1, 1, 20, k_len)})
    totals = {"cu_seqlens_q": torch.tensor([0, 3, 20], device=device), "causal": True}
    assert_meets_contract(CASES["varlen_attention"], {"q": q[0], "k": k[0, :, :20], "v": v[0, :, :20], **totals})


WIDE_CALLS = {
    "causal, with grouped heads": ((2, 3, 1), {"causal": True}),
    "a window off the grid": ((1, 2, 2), {"window_left": 30, "window_right": 3, "bottom_right": True}),
    "every option": (
        (1, 2, 1),
        {"softcap": 2.0, "dropout_p": 0.3, "alibi_slopes": (2,), "sinks": (2,), "mask": (270,)},
    ),
}


@pytest.mark.parametrize("name", WIDE_CALLS)
def test_wide_heads_take_their_gradients_from_saved_scores(name, randn, device, monkeypatch):
    """The scratch memory holds two heads, and starts out as NaN."""
    (batch, heads, kv_heads), settings = WIDE_CALLS[name]
    shapes = {"q": (heads, 140, 264), "k": (kv_heads, 270, 264), "v": (kv_heads, 270, 40)}
    arguments = {key: randn(batch, *shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    arguments |= {key: randn(*x, grad=False).abs() / 8 if isinstance(x, tuple) else x for key, x in settings.items()}
    if "mask" in arguments:
        arguments["mask"] = arguments["mask"].view(1, 1, 1, -1) > 0.02
        arguments["noise"] = torch.ops.opweld.dropout_noise(arguments["q"], arguments["k"])
    made, allocate = [], saved_grads.allocate
    monkeypatch.setattr(config, "SAVED_BYTES", 2 * 2 * 6 * 128 * 128 * 2)
    monkeypatch.setattr(saved_grads, "allocate", lambda *sizes: made.append(sizes) or allocate(*sizes).fill_(math.nan))
    assert_meets_contract(CASES["flash_attention"], arguments)
    assert made


@pytest.mark.parametrize("name", ["flash_attention", "varlen_attention"])
def test_saved_probabilities_give_the_results_of_computing_them_again(name, randn, device, monkeypatch):
    """With two SMs and room for one wave, the tiles take several launches."""
    q, k, v = (
        randn(1, *shape, dtype=torch.bfloat16, grad=False) for shape in ((3, 40, 24), (1, 270, 24), (1, 270, 520))
    )
    arguments = {"q": q, "k": k, "v": v, "mask": torch.arange(270, device=device) >= 5, "sinks": q[0, :, 0, 0]}
    arguments["mask"] = arguments["mask"].view(1, 1, 1, -1)
    if name == "varlen_attention":
        totals = [torch.tensor(each, device=device) for each in ([0, 3, 40], [0, 20, 270])]
        arguments = {"q": q[0, :1], "k": k[0], "v": v[0], "cu_seqlens_q": totals[0], "cu_seqlens_k": totals[1]}
    small, results = devices.device_info(q.device)._replace(num_sms=2), {}
    monkeypatch.setattr(call, "device_info", lambda device: small)
    for room in (0, 2 * 128 * 384 * 2):
        monkeypatch.setattr(config, "SAVED_BYTES", room)
        launches = []
        with intercepted_launches(lambda launch, seen=launches: (seen.append(launch.kernel.__name__), launch.run())):
            results[room] = results_of(CASES[name].op, CASES[name], arguments, differentiate=False)
        assert ("_saved_pv" in launches) == bool(room)
    torch.testing.assert_close(*results.values())


def test_follows_autocast(qkv, device):
    with torch.autocast(device, torch.bfloat16):
        assert attention(*qkv(4, 4)).dtype == torch.bfloat16


def test_window_softcap_and_sinks_mean_what_transformers_means(qkv, randn, device):
    distance = torch.arange(40, device=device)[:, None] - torch.arange(40, device=device)
    visible = (distance >= 0) & (distance < 6)
    assert_same_behaviour(
        lambda q, k, v, sinks: attention(q, k, v, is_causal=True, window=6, softcap=1.5, sinks=sinks).flatten(),
        lambda q, k, v, sinks: by_hand(q, k, v, visible, 1.5, sinks).flatten(),
        (*qkv(40, 40, heads=2, grad=True), randn(2)),
    )


@pytest.mark.parametrize(("bottom_right", "seen_by_first"), [(False, 1), (True, 4)])
def test_causal_alignment(bottom_right, seen_by_first, qkv):
    q, k, v = qkv(2, 5)
    expected = by_hand(q[:, :, :1], k[:, :, :seen_by_first], v[:, :, :seen_by_first])
    torch.testing.assert_close(attention(q, k, v, is_causal=True, bottom_right=bottom_right)[:, :, :1], expected)


def test_rows_that_see_nothing_are_zero_and_pass_no_gradient(qkv):
    q, k, v = qkv(4, 2, grad=True)
    out, lse = attention(q, k, v, is_causal=True, bottom_right=True, return_lse=True)
    assert not out[:, :, :2].any() and (lse[:, :, :2] == -math.inf).all()
    torch.testing.assert_close(lse[:, :, 3], (q[:, :, 3:] @ k.mT / 4).logsumexp(-1)[..., 0])
    grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert all(grad.isfinite().all() for grad in grads) and not grads[0][:, :, :2].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_masked_by_the_minimum_are_uniform_as_in_eager(dtype, qkv, device):
    q, k, v = qkv(3, 200, dtype=dtype)
    mask = torch.full((3, 200), torch.finfo(dtype).min, dtype=dtype, device=device)
    torch.testing.assert_close(attention(q, k, v, mask), v.mean(2, keepdim=True).expand_as(q))


@pytest.mark.parametrize("hide", [False, -math.inf, torch.finfo(torch.float16).min])
def test_hidden_blocks_are_never_read(hide, qkv, device):
    """NaN keys and values would poison any tile that touched them. The first tiles being hidden is the hard case."""
    q, k, v = qkv(130, 640, dtype=torch.float16, grad=True)
    visible = (torch.arange(640, device=device) // 128).remainder(2).bool()[None]
    mask = visible if hide is False else torch.zeros(1, 640, dtype=q.dtype, device=device).masked_fill(~visible, hide)

    def poisoned(q, k, v):
        return attention(q, *(x.masked_fill(~visible.T, math.nan) for x in (k, v)), mask).flatten()

    def without_them(q, k, v):
        return by_hand(q.float(), *(x[:, :, visible[0]].float() for x in (k, v))).half().flatten()

    assert_same_behaviour(poisoned, without_them, (q, k, v))


@pytest.mark.parametrize("value", [-1e9, -1.1e30])
def test_a_huge_bias_over_the_first_blocks_of_keys_leaves_the_rest(value, randn, device):
    q, k, v = (randn(1, 2, length, 64, dtype=torch.bfloat16, grad=False) for length in (70, 300, 300))
    bias = randn(70, 300, grad=False)
    bias[:, :200] = value * (1 + bias[:, :200].abs())
    found, expected = (
        torch.ops.opweld.flash_attention(q, k[:, :, first:], v[:, :, first:], mask=bias[None, None, :, first:])[0]
        for first in (0, 200)
    )
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


def test_a_nan_in_the_mask_reaches_its_row_alone(qkv, device):
    mask = torch.full((2, 300), -math.inf, device=device)
    mask[:, :5], mask[1, 290] = 0, math.nan
    assert attention(*qkv(2, 300, dtype=torch.float16), mask).isnan().all(-1).flatten().tolist() == [False, True]


def test_a_shared_summary_gives_the_same_bits(qkv, device):
    operands = qkv(140, 300, dtype=torch.float16)
    mask = torch.ones(1, 1, 140, 300, dtype=torch.bool, device=device).tril(20)
    summary = opweld.summarize_mask(mask, 140, 300)
    assert torch.equal(attention(*operands, mask, mask_summary=summary), attention(*operands, mask))


def test_a_corrupt_summary_stays_in_bounds(qkv, device):
    operands = qkv(140, 300, dtype=torch.float16, grad=True)
    mask = torch.ones(1, 1, 140, 300, dtype=torch.bool, device=device)
    summary = torch.randint_like(opweld.summarize_mask(mask, 140, 300), -(2**30), 2**30)
    out = attention(*operands, mask, mask_summary=summary)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), operands))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales_that_are_not_positive(scale, qkv):
    q, k, v = qkv(70, 200, dtype=torch.float16)
    assert_meets_contract(CASES["flash_attention"], {"q": q, "k": k, "v": v, "scale": scale, "causal": True})


@pytest.mark.gpu
def test_lengths_do_not_multiply_compilations(qkv):
    from triton import knobs

    with mock.patch.object(knobs.runtime, "jit_post_compile_hook", mock.Mock(return_value=None)) as compiled:
        for length in range(1000, 50_000, 997):
            q, k, v = (x.transpose(1, 2) for x in torch.randn(3, 1, length, 2, 48, device="cuda").half())
            attention(q, k, v, is_causal=True)
    # Hopper has tiles for short and for long sequences. An earlier test may have compiled their counter's reset.
    kernels = [call.kwargs["fn"].name.rpartition(".")[2] for call in compiled.mock_calls]
    expected = ["attention_forward"]
    if devices.device_info(q.device).specializes_warps:
        expected = ["forward_of_narrow_heads"] * 2
    assert kernels.count("reset_counter") <= 1 and [name for name in kernels if name != "reset_counter"] == expected


def test_a_row_that_sees_nothing_is_zero_beside_a_nan_sink(qkv, device):
    (q, k, v), sinks = qkv(3, 20, heads=2), torch.full((2,), math.nan, device=device)
    mask = torch.zeros(1, 1, 3, 20, dtype=torch.bool, device=device)
    assert not attention(q, k, v, mask, sinks=sinks).any()
    assert not opweld.KVCache(k, v).attend(q, mask=mask, sinks=sinks).any()
