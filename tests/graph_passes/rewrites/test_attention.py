import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_close, cases, check

B, H, Q, K, D = 2, 4, 9, 13, 16
ONE = {"attention": 1}
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def qkv(randn):
    return randn(B, H, Q, D), randn(B, H, K, D), randn(B, H, K, D)


@pytest.fixture
def keep(device):
    mask = torch.rand(B, 1, Q, K) > 0.4
    mask[..., 0] = True
    return mask.to(device)


def additive(keep):
    return torch.where(keep, 0.0, LOWEST)


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def in_place(q, k, v, keep):
    scores = q @ k.transpose(-2, -1)
    scores *= 0.3
    scores.masked_fill_(~keep, -math.inf)
    return scores.softmax(dim=3) @ v


def aten(q, k, v, keep):
    ops = torch.ops.aten
    scores = ops.mul.Tensor(ops.matmul.default(q, ops.permute.default(k, [0, 1, 3, 2])), 0.3)
    return ops.matmul(ops._softmax.default(ops.add.Tensor(scores, additive(keep)), -1, False), v)


def einsum(q, k, v, keep):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(keep == 0, -1e9).softmax(-1), v)


def folded_baddbmm(q, k, v, keep):
    bias = torch.arange(B * H * K, device=q.device).view(B * H, 1, K) / 50
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3)
    weights = (scores.view(B, H, Q, K) + additive(keep)).softmax(-1)
    return torch.bmm(weights.view(B * H, Q, K), v.flatten(0, 1))


def shifted(q, k, v, keep):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


SPELLINGS = {
    "odd scale": lambda q, k, v, keep: torch.softmax(q @ k.mT / 3, -1) @ v,
    "no scale": lambda q, k, v, keep: torch.matmul(F.softmax(q.matmul(k.permute(0, 1, 3, 2)), dim=-1), v),
    "scaled operands": lambda q, k, v, keep: ((q * 0.5) @ (k.mT / 3)).softmax(-1) @ v,
    "tensor scale": lambda q, k, v, keep: (q @ k.mT / torch.tensor(11.0).sqrt()).softmax(-1) @ v,
    "additive": lambda q, k, v, keep: (additive(keep) + 0.3 * (q @ k.mT)).softmax(-1) @ v,
    "scale after fill": lambda q, k, v, keep: ((q @ k.mT).masked_fill(~keep, -3.0) / 4).softmax(-1) @ v,
    "scale after bias": lambda q, k, v, keep: ((q @ k.mT + keep * 5.0) / 4).softmax(-1) @ v,
    "where": lambda q, k, v, keep: torch.where(keep, q @ k.mT / 4, -2.0).softmax(-1) @ v,
    "where, inverted": lambda q, k, v, keep: torch.where(~keep, -math.inf, q @ k.mT / 4).softmax(-1) @ v,
    "where as a method": lambda q, k, v, keep: (q @ k.mT / 4).where(keep, LOWEST).softmax(-1) @ v,
    "2-D mask": lambda q, k, v, keep: (q @ k.mT / 4).masked_fill(~keep[0, 0], -math.inf).softmax(-1) @ v,
    "bias and mask": lambda q, k, v, keep: (q @ k.mT + keep[:1] * 2.0).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "two masks": lambda q, k, v, keep: (q @ k.mT).where(keep, -2.0).where(keep[:1], -2.0).softmax(-1) @ v,
    "softcap": lambda q, k, v, keep: (torch.tanh(q @ k.mT * 0.3 / 2) * 2 + additive(keep)).softmax(-1) @ v,
    "uneven softcap": lambda q, k, v, keep: (3 * torch.tanh(q @ k.mT / 7)).softmax(-1) @ v,
    "idle dropout": lambda q, k, v, keep: F.dropout((q @ k.mT / 4).softmax(-1), 0.5, training=False) @ v,
    "3-D": lambda q, k, v, keep: (q[:, 0] @ k[:, 0].mT / 4 + additive(keep[:, 0])).softmax(-1) @ v[:, 0],
    "2-D": lambda q, k, v, keep: plain(q[0, 0], k[0, 0], v[0, 0]),
    "one key head": lambda q, k, v, keep: plain(q, k[:, :1], v[:, :1]),
    "ellipsis": lambda q, k, v, keep: torch.einsum("...id,...jd->...ij", q, k).softmax(-1) @ v,
    "in place": in_place,
    "aten": aten,
    "einsum": einsum,
    "folded baddbmm": folded_baddbmm,
    "shifted": shifted,
    "sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
    "sdpa, additive": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, additive(keep), scale=0.3),
    "sdpa, causal from the top left": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa, 3-D": lambda q, k, v, keep: F.scaled_dot_product_attention(q[0], k[0], v[0], keep[0]),
    "sdpa, grouped": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
}


@pytest.mark.parametrize("program", **cases(SPELLINGS))
def test_spellings(program, qkv, keep):
    check(program, *qkv, keep, fused=ONE)


@pytest.mark.parametrize("mask", [additive, torch.logical_not], ids=["added", "filled"])
def test_a_wholly_masked_row_is_uniform_as_in_eager(mask, qkv, keep):
    def program(q, k, v, mask):
        scores = q @ k.mT / 4
        return (scores + mask if mask.is_floating_point() else scores.masked_fill(mask, LOWEST)).softmax(-1) @ v

    keep[0, 0, 2] = False
    check(program, *qkv, mask(keep), fused=ONE)


HIDING = {
    "fill": lambda scores, bias, keep: scores.masked_fill(~keep, -math.inf),
    "finite fill": lambda scores, bias, keep: scores.masked_fill(~keep, LOWEST),
    "finite fill that overflows": lambda scores, bias, keep: scores.masked_fill(~keep, LOWEST) * 2,
    "bias, then fill": lambda scores, bias, keep: (scores + bias).masked_fill(~keep, -math.inf),
    "fill, then bias": lambda scores, bias, keep: scores.where(keep, -math.inf) + bias,
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("queries", [2, 20], ids=["decode", "prefill"])
@pytest.mark.parametrize("hide", **cases(HIDING))
def test_a_fill_hides_keys_that_are_not_finite(hide, queries, randn, device):
    def program(q, k, v, bias, keep):
        return hide(q @ k.mT / 4, bias, keep).softmax(-1) @ v

    q, k, v = (randn(1, 2, length, D, grad=False) for length in (queries, K, K))
    k[:, :, 3], k[:, :, 7, 0], k[:, :, -1] = math.nan, math.inf, math.nan
    keep = k[0, 0].isfinite().all(-1).repeat(queries, 1)
    keep[0, 3] = True
    operands, recorder = (q, k, v, randn(queries, K, grad=False), keep), Recorder()
    out = torch.compile(program, backend=recorder)(*operands)
    assert recorder.fused == ONE and out[:, :, 0].isnan().all() and out[:, :, 1:].isfinite().all()
    torch.testing.assert_close(out, program(*operands), equal_nan=True)


@pytest.mark.gpu
def test_a_fill_hides_a_nan_key_from_the_kernels_for_long_16_bit_calls(randn, device):
    def program(q, k, v, bias, keep):
        return HIDING["bias, then fill"](q @ k.mT / 16, bias, keep).softmax(-1) @ v

    q, k, v = (randn(1, 2, 256, 128, dtype=torch.bfloat16, grad=False) for _ in range(3))
    k[:, :, 200] = math.nan
    keep = torch.ones(256, 256, dtype=torch.bool, device=device).tril()
    operands, recorder = (q, k, v, randn(256, 256, dtype=torch.bfloat16, grad=False), keep), Recorder()
    out = torch.compile(program, backend=recorder)(*operands)
    assert recorder.fused == ONE and out[:, :, 200:].isnan().all()
    assert_close([out[:, :, :200]], [program(*operands)[:, :, :200]])


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("queries", [2, 20], ids=["decode", "prefill"])
def test_a_scale_that_keeps_the_scores_within_float16_still_does(queries, randn):
    q, k, v = (randn(1, 2, length, D, dtype=torch.float16, grad=False) for length in (queries, K, K))
    q[..., 0], k[:, :, 5, 0] = 400, 400
    check(lambda q, k, v: ((q * 0.125) @ k.mT).softmax(-1) @ v, q, k, v, fused=ONE)


def test_sinks(qkv, keep, randn):
    def program(q, k, v, keep, sinks):
        scores = torch.cat([q @ k.mT / 4 + additive(keep), sinks.view(1, H, 1, 1).expand(B, -1, Q, -1)], dim=-1)
        return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    assert check(program, *qkv, keep, randn(H), fused=ONE).argument("flash_attention", "sinks").shape == (H,)


def expanded(x):
    return x[:, :, None].expand(B, 2, 2, K, D).reshape(B, H, K, D)


REPEATS = {
    "expand": (expanded, 2),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, dim=1), 2),
    "before the transpose": (lambda x: x.transpose(1, 2).repeat_interleave(2, dim=2).transpose(1, 2), 2),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), H),
    "tiled by expand": (lambda x: x[:, None].expand(B, 2, 2, K, D).reshape(B, H, K, D), H),
}


@pytest.mark.parametrize(("repeat", "heads"), **cases(REPEATS))
def test_repeated_heads_are_undone_only_if_adjacent(repeat, heads, randn):
    def program(q, k, v):
        return plain(q, repeat(k), repeat(v))

    recorder = check(program, randn(B, H, Q, D), randn(B, 2, K, D), randn(B, 2, K, D), fused=ONE)
    assert recorder.argument("flash_attention", "k").shape[1] == heads


def test_keys_stay_repeated_if_values_are_not(qkv, randn):
    check(lambda q, k, v: plain(q, expanded(k), v), qkv[0], randn(B, 2, K, D), qkv[2], fused=ONE)


def test_operands_upcast_for_accuracy_are_read_as_stored(randn):
    def program(q, k, v):
        return plain(q.float(), k.float(), v.float()).to(q.dtype)

    recorder = check(program, *(randn(B, H, K, D, dtype=torch.bfloat16) for _ in range(3)), fused=ONE)
    assert not recorder.calls("to")


def test_autocast(qkv, device):
    def program(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return plain(q, k, v)

    recorder = check(program, *qkv, fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("flash_attention", "q").dtype == torch.bfloat16


def test_autocast_rounds_the_mask_of_sdpa(qkv, keep, device):
    def program(q, k, v, mask):
        with torch.autocast(device, torch.bfloat16):
            return F.scaled_dot_product_attention(q, k, v, mask)

    recorder = check(program, *qkv, additive(keep), fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("flash_attention", "mask").dtype == torch.bfloat16


def test_layers_share_a_summary_until_the_mask_changes(qkv, keep):
    def program(q, k, v, keep):
        for layer in range(4):
            if layer == 2:
                keep[..., 1:5] = False
            hidden = keep[:, :, :Q, :K].expand(B, H, Q, K) == 0
            q = (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v
        return q

    assert len(check(program, *qkv, keep, fused={"attention": 4}).calls("summarize_mask")) == 2


def test_a_summary_serves_one_fill_and_one_length(qkv, keep):
    def program(q, k, v, keep):
        settings = [(q, -math.inf), (q, -1.0), (q[:, :, :5], -1.0)]
        return [(q @ k.mT).where(keep[:, :, :1], fill).softmax(-1) @ v for q, fill in settings]

    assert len(check(program, *qkv, keep, fused={"attention": 3}).calls("summarize_mask")) == 3


def with_weights(q, k, v, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


DECLINED = {
    "weights returned": (with_weights, "also used elsewhere"),
    "learned scale": (lambda q, k, v, keep: (q @ k.mT * q[0, 0, 0, 0]).softmax(-1) @ v, "no option"),
    "negative scale": (lambda q, k, v, keep: (q @ k.mT * -0.3).softmax(-1) @ v, "not positive"),
    "mask before softcap": (lambda q, k, v, keep: (q @ k.mT + keep * 1.0).tanh().softmax(-1) @ v, "no option"),
    "scaled addend": (lambda q, k, v, keep: torch.add(q @ k.mT, keep * 1.0, alpha=2).softmax(-1) @ v, "no option"),
    "masked weights": (lambda q, k, v, keep: ((q @ k.mT).softmax(-1) * keep) @ v, "after the softmax"),
    "fill and bias": (lambda q, k, v, keep: ((q @ k.mT).where(keep, -2.0) + keep * 1.0).softmax(-1) @ v, "near 0"),
    "positive fill": (lambda q, k, v, keep: (q @ k.mT).where(keep, -LOWEST).softmax(-1) @ v, "positive value"),
    "quantised weights": (lambda q, k, v, keep: (q @ k.mT).softmax(-1).half().float() @ v, "rounds to"),
    "wide heads": (lambda q, k, v, keep: plain(q, k, v.repeat(1, 1, 1, 65)), "head size"),
    "broadcast batch": (lambda q, k, v, keep: plain(q, k[:1], v[:1]), "flash_attention"),
    "5-D": (lambda q, k, v, keep: plain(q[None], k[None], v[None]), "4-D"),
    "softmax over queries": (lambda q, k, v, keep: (q @ k.mT).softmax(-2) @ v, None),
    "no softmax": (lambda q, k, v, keep: (q @ k.mT).sigmoid() @ v, None),
    "first column cut": (lambda q, k, v, keep: (q @ k.mT).softmax(-1)[..., 1:] @ v[:, :, 1:], None),
    "last column cut": (lambda q, k, v, keep: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, 1:], None),
}


@pytest.mark.parametrize(("program", "reason"), **cases(DECLINED))
def test_near_misses(program, reason, qkv, keep):
    check(program, *qkv, keep, fused={}, declined=reason, functionalize=False)
