import pytest
import torch

from tests.graph_passes.harness import cases, check

B, H, S, D = 2, 4, 9, 16
ONE = {"rope": 1}


@pytest.fixture
def operands(randn):
    """The tables are unrelated random numbers, so that no identity between angles can cover up a mistake."""
    return randn(B, H, S, D), randn(B, 2, S, D), randn(B, 1, S, D, grad=False), randn(B, 1, S, D, grad=False)


def half(x, cos, sin):
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-b, a), dim=-1) * sin


def interleaved(x, cos, sin):
    return sin * torch.stack((-x[..., 1::2], x[:, :, :, ::2]), dim=-1).flatten(-2) + cos * x


def turned(a, b, cos, sin):
    cos, sin = cos[..., : a.shape[-1]], sin[..., : a.shape[-1]]
    return [a * cos - b * sin, b * cos + a * sin]


def clockwise(x, cos, sin):
    (a, b), cos, sin = x.split(D // 2, dim=3), cos[..., :8], sin[..., :8]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def pairs(x, cos, sin):
    x = x.float().reshape(*x.shape[:-1], -1, 2)
    return torch.stack(turned(x[..., 0], x[..., 1], cos, sin), -1).flatten(3)


def leading(x, cos, sin):
    return torch.cat([half(x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]], dim=-1)


def trailing(x, cos, sin):
    return torch.cat([x[..., :-8], interleaved(x[..., -8:], cos[..., :8], sin[..., :8])], dim=-1)


def three_parts(x, cos, sin):
    return torch.cat([*turned(x[..., :4], x[..., 4:8], cos, sin), x[..., 8:]], dim=-1)


FORMS = {
    "half": (half, "half", D, 0),
    "interleaved": (interleaved, "interleaved", D, 0),
    "two halves": (lambda x, *table: torch.cat(turned(*x.chunk(2, -1), *table), -1), "half", D, 0),
    "clockwise": (clockwise, "half", D, 0),
    "pairs": (pairs, "interleaved", D, 0),
    "to halves": (lambda x, *t: torch.cat(turned(x[..., 0::2], x[..., 1::2], *t), -1), "interleaved_to_half", D, 0),
    "leading": (leading, "half", 8, 0),
    "trailing": (trailing, "interleaved", 8, 8),
    "three parts": (three_parts, "half", 8, 0),
    "slice": (lambda x, cos, sin: torch.cat(turned(x[..., 4:8], x[..., 8:12], cos, sin), -1), "half", 8, 0),
    "shared table": (lambda x, cos, sin: half(x, cos[0, 0], sin[0, 0]), "half", D, 0),
    "heads second": (lambda *operands: half(*(x.transpose(1, 2) for x in operands)), "half", D, 0),
    "packed tokens": (lambda *operands: half(*(x[0].transpose(0, 1) for x in operands)), "half", D, 0),
    "no heads": (lambda *operands: half(*(x[:, 0] for x in operands)), "half", D, 0),
}


@pytest.mark.parametrize(("rotate", "layout", "width", "start"), **cases(FORMS))
def test_query_and_key_share_one_call(rotate, layout, width, start, operands):
    def program(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    recorder = check(program, *operands, fused=ONE)
    assert [recorder.argument("rope", name) for name in ("layout", "rotary_dim", "start")] == [layout, width, start]


def test_complex_numbers(operands):
    def program(q, k, turns):
        turned = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) * turns for x in (q, k))
        return [torch.view_as_real(x).flatten(3).type_as(q) for x in turned]

    q, k, cos, sin = operands
    check(program, q, k, torch.complex(cos[..., :8], sin[..., :8]), fused=ONE)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_float32_tables_with_16_bit_operands(out_dtype, operands, randn):
    x = randn(B, H, S, D, dtype=torch.bfloat16)
    recorder = check(lambda *args: half(*args).to(out_dtype), x, *operands[2:], fused=ONE)
    assert recorder.argument("rope", "q").dtype == out_dtype


def table_changed(q, k, cos, sin):
    q = half(q, cos, sin)
    cos.mul_(2)
    return q, half(k, cos, sin)


def query_needed_early(q, k, cos, sin):
    q = half(q, cos, sin)
    return half(k + q.mean(), cos, sin)


APART = {
    "other tables": lambda q, k, cos, sin: (half(q, cos, sin), half(k, sin, cos)),
    "other layouts": lambda q, k, cos, sin: (half(q, cos, sin), interleaved(k, cos, sin)),
    "twice": lambda q, k, cos, sin: half(half(q, cos, sin), cos, sin),
    "table changed": table_changed,
    "query needed early": query_needed_early,
}


@pytest.mark.parametrize("program", **cases(APART))
def test_rotations_that_cannot_share_a_call(program, operands):
    with torch.no_grad():
        check(program, *operands, fused={"rope": 2})


def mixed_tables(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos[..., :8] - b * sin[..., :8], b * cos[..., 8:] + a * sin[..., :8]], -1)


NEAR_MISSES = {
    "no negation": (lambda x, cos, sin: x * cos + torch.cat((x[..., 8:], x[..., :8]), -1) * sin, None),
    "no swap": (lambda x, cos, sin: x * cos + torch.cat((-x[..., :8], x[..., 8:]), -1) * sin, None),
    "uneven": (lambda x, cos, sin: x * cos + torch.cat((-x[..., 6:], x[..., :6]), -1) * sin, None),
    "pairs to halves": (lambda x, cos, sin: x * cos + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * sin, None),
    "another tensor": (lambda x, cos, sin: x.sin() * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin, None),
    "along heads": (lambda x, cos, sin: x * cos + torch.cat((-x[:, 2:], x[:, :2]), 1) * sin, None),
    "halves to pairs": (lambda x, *table: torch.stack(turned(*x.chunk(2, -1), *table), -1).flatten(-2), None),
    "mixed tables": (mixed_tables, None),
    "angles per head": (lambda x, cos, sin: half(x, x.detach().cos(), x.detach().sin()), "shared by the heads"),
    "learned angles": (lambda x, cos, sin: half(x, cos * x.mean(), sin), "need a gradient"),
}


@pytest.mark.parametrize(("program", "reason"), **cases(NEAR_MISSES))
def test_near_misses(program, reason, operands):
    check(program, operands[0], *operands[2:], fused={}, declined=reason, functionalize=False)
