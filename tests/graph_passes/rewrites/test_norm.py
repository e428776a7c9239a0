import operator

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import cases, check

SHAPE, EPS = (2, 7, 64), 0.1
ONE = {"norm": 1}


def normalize(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def centered(x):
    return x - x.mean(-1, keepdim=True)


def in_place(x, w, b):
    variance = x.square().mean(-1, keepdim=True)
    variance += EPS
    y = x * variance.rsqrt_()
    y *= w
    return y


SPELLINGS = {
    "no weight": lambda x, w, b: normalize(x),
    "weight first": lambda x, w, b: w * normalize(x),
    "offset weight": lambda x, w, b: normalize(x) * (0.5 + w),
    "padded weight": lambda x, w, b: normalize(x) * w[None, None],
    "weight per row": lambda x, w, b: normalize(x) * w[:7, None],
    "bias after rms": lambda x, w, b: normalize(x) * w + b,
    "product": lambda x, w, b: torch.rsqrt(EPS + torch.mean(x * x, dim=2, keepdim=True)) * x * w,
    "division": lambda x, w, b: x / torch.sqrt((x**2).mean([-1], True) + EPS) * w,
    "power": lambda x, w, b: x * (x.square().mean(-1, keepdim=True) + EPS) ** -0.5,
    "reciprocal": lambda x, w, b: x * (x.square().mean(-1, keepdim=True) + EPS).sqrt().reciprocal(),
    "in place": in_place,
    "F.rms_norm": lambda x, w, b: F.rms_norm(x, (64,), w, EPS),
    "F.rms_norm, default eps": lambda x, w, b: F.rms_norm(x * 1e-4, (64,)) * w,
    "layer norm": lambda x, w, b: normalize(centered(x)) * w + b,
    "layer norm, offset weight": lambda x, w, b: normalize(centered(x)) * (1 + w),
    "var": lambda x, w, b: centered(x) / (x.var(-1, keepdim=True, unbiased=False) + EPS).sqrt() * w + b,
    "F.layer_norm": lambda x, w, b: F.layer_norm(x, (64,), w, b, EPS),
    "F.layer_norm, bias alone": lambda x, w, b: F.layer_norm(x, (64,), bias=b) * w,
    "F.layer_norm, two axes": lambda x, w, b: F.layer_norm(x, (7, 64)) * w,
}


@pytest.mark.parametrize("program", **cases(SPELLINGS))
def test_spellings(program, randn):
    check(program, randn(*SHAPE), randn(64), randn(64), fused=ONE)


def test_default_eps_in_16_bits(randn):
    check(lambda x: F.rms_norm(x * 1e-3, (64,)), randn(*SHAPE, dtype=torch.bfloat16), fused=ONE)


CAST_ORDERS = {
    "llama": (lambda x, w: w * normalize(x.float()).to(x.dtype), True, 0),
    "gpt-oss": (lambda x, w: (w * normalize(x.float())).to(x.dtype), False, 0),
    "gemma": (lambda x, w: (normalize(x.float()) * (1.0 + w.float())).type_as(x), False, 1),
}


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("program", "rounds", "offset"), **cases(CAST_ORDERS))
def test_cast_orders(program, rounds, offset, weight_dtype, randn):
    x, w = randn(*SHAPE, dtype=torch.bfloat16), randn(64, dtype=weight_dtype)
    recorder = check(program, x, w, fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("rms_norm", "round_before_weight") == rounds
    assert recorder.argument("rms_norm", "weight_offset") == offset
    assert not recorder.calls("to") + recorder.calls("float")


def test_a_cast_to_fp8_after_a_mixed_precision_norm_stays(randn):
    def program(x, residual, w):
        total = x + residual
        return (normalize(total.float()) * (1 + w)).to(torch.float8_e5m2).float(), total

    with torch.no_grad():
        x, residual = (randn(*SHAPE, dtype=torch.bfloat16) for _ in range(2))
        recorder = check(program, x, residual, randn(64), fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("add_rms_norm", "out_dtype") == torch.float32


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("op", ["add_rms_norm", "add_layer_norm"])
def test_residual(op, residual_dtype, randn):
    def program(x, residual, w):
        total = residual + x
        wide = total.float()
        return (normalize(wide if op == "add_rms_norm" else centered(wide)) * w).to(x.dtype), total

    x, residual = randn(*SHAPE, dtype=torch.bfloat16), randn(*SHAPE, dtype=residual_dtype)
    assert check(program, x, residual, randn(64), fused=ONE, precision=torch.bfloat16).calls(op)


def test_a_residual_stream_updated_in_place(randn):
    def program(x, w):
        x = x * 2
        for _ in range(3):
            x += (normalize(x.bfloat16().float()) * w).sin()
            x += F.layer_norm(x.clone(), (64,)).cos()
        return x

    with torch.no_grad():
        check(program, randn(*SHAPE), randn(64), fused={"norm": 6}, precision=torch.bfloat16)


def sum_needed_early(x, y):
    total = x + y
    return F.rms_norm(total, (64,), total.sum((0, 1)))


def addend_changed(x, y):
    total = x + y
    y.zero_()
    return normalize(total)


def input_updated(x, y):
    x += y
    return normalize(x)


UNFUSED_ADDS = {
    "broadcast": lambda x, y: normalize(x + y[0]),
    "scaled": lambda x, y: normalize(torch.add(x, y, alpha=2)),
    "sum needed early": sum_needed_early,
    "addend changed": addend_changed,
    "input updated": input_updated,
}


@pytest.mark.parametrize("program", **cases(UNFUSED_ADDS))
def test_the_norm_fuses_alone_when_its_add_cannot(program, randn):
    assert check(program, randn(*SHAPE), randn(*SHAPE), fused=ONE).calls("rms_norm")


NEAR_MISSES = {
    "another axis": lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + EPS),
    "two axes": lambda x: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + EPS),
    "no keepdim": lambda x: x[0, :, :7] * torch.rsqrt(x[0, :, :7].pow(2).mean(-1) + EPS),
    "fourth power": lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + EPS),
    "sum": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + EPS),
    "eps outside": lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + EPS),
    "another tensor": lambda x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS),
    "times the root": lambda x: x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS),
    "root over x": lambda x: torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS) / x,
    "detached": lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + EPS),
    "sample variance": lambda x: centered(x) * torch.rsqrt(x.var(-1, keepdim=True) + EPS),
    "not centered": lambda x: x * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + EPS),
}


@pytest.mark.parametrize("program", **cases(NEAR_MISSES))
def test_near_misses(program, randn):
    check(program, randn(*SHAPE), fused={}, functionalize=False)


def test_rms_norm_over_several_axes_is_declined(randn):
    check(lambda x: F.rms_norm(x, (7, 64)), randn(*SHAPE), fused={}, declined="several axes")


def layer_norm(x):
    return F.layer_norm(x, (64,), eps=EPS)


# With the `scale_offset` of each. A scale and a shift are [B, 1, 64].
MODULATIONS = {
    "flux": (lambda x, scale, shift: layer_norm(x) * (1 + scale) + shift, 1),
    "wan": (lambda x, scale, shift: (layer_norm(x.float()) * (1 + scale.float()) + shift.float()).type_as(x), 1),
    "axis added last": (lambda x, scale, shift: layer_norm(x) * (1 + scale[:, 0])[:, None, :] + shift, 1),
    "rms": (lambda x, scale, shift: shift + (scale + 0.5) * normalize(x), 0.5),
    "own weight": (lambda x, scale, shift: F.layer_norm(x, (64,), shift[0, 0], scale[0, 0]) * scale + shift, 0),
    "written-out weight": (lambda x, scale, shift: normalize(x) * shift[0, 0] * (1 + scale), 1),
    "for each token": (lambda x, scale, shift: layer_norm(x) * (1 + x.flip(0)) + x.flip(1), 1),
}


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (2, torch.float32)], ids=str)
@pytest.mark.parametrize(("program", "offset"), **cases(MODULATIONS))
def test_modulations(program, offset, batch, dtype, randn):
    x, projection = randn(batch, 7, 64, dtype=dtype, grad=False), randn(batch, 1, 128, dtype=dtype, grad=False)
    recorder = check(lambda x, both: program(x, *both.chunk(2, -1)), x, projection, fused=ONE)
    assert recorder.argument("modulated_norm", "scale_offset") == offset
    assert operator.mul not in [node.target for node in recorder.graphs[0].graph.nodes]


def gated_block(x, y, gate, scale, shift):
    x = (x.float() + y * gate).type_as(x)
    return (layer_norm(x.float()) * (1 + scale) + shift).type_as(x), x


def layer_scale(x, y, gate, scale, shift):
    x = x + gate[0, 0].to(x.dtype) * y
    return F.layer_norm(x.float(), (64,), scale[0, 0], shift[0, 0]).type_as(x), x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [gated_block, layer_scale])
def test_a_gated_residual_joins_the_norm(program, dynamic, randn, either_path):
    streams = randn(2, *SHAPE, dtype=torch.bfloat16, grad=False)
    recorder = check(program, *streams, *randn(3, 2, 1, 64, grad=False), fused=ONE, dynamic=dynamic)
    assert recorder.argument("add_modulated_norm", "gate") is not None


@pytest.mark.parametrize("program", [gated_block, layer_scale])
def test_a_modulated_norm_that_needs_a_gradient_is_fused_alone(program, randn):
    recorder = check(program, randn(*SHAPE), randn(*SHAPE), *randn(3, 2, 1, 64), fused=ONE)
    assert recorder.calls("add_layer_norm")


def test_a_scale_that_is_summed_in_16_bits_beside_float32_rows_stays_rounded(randn):
    x, factors = randn(*SHAPE, grad=False), randn(2, 2, 1, 64, dtype=torch.bfloat16, grad=False)
    assert check(MODULATIONS["flux"][0], x, *factors, fused=ONE).argument("modulated_norm", "scale_offset") == 0


def test_a_norm_reads_the_copy_that_made_its_rows_contiguous(randn):
    recorder = check(lambda x: layer_norm(x.mT.contiguous().float()), randn(2, 64, 7), fused=ONE)
    assert recorder.argument("layer_norm", "x").stride(-1) == 1


@pytest.mark.no_device
@pytest.mark.parametrize("computed", [False, True])
def test_a_scale_for_each_token_is_read_only_if_it_is_stored_anyway(computed):
    def program(x, both):
        scale, shift = (both + 0.5 if computed else both).chunk(2, -1)
        return layer_norm(x) * (1 + scale) + shift

    x, both = (torch.empty(1, 1 << 18, width, device="meta") for width in (64, 128))
    report = opweld.explain.on("sm_90")(program, x, both)
    assert report.fused["norm"] == (not computed)
    assert ["for each token" in site.reason for site in report.declined] == [True] * computed
