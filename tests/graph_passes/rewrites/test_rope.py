import pytest
import torch
import torch.nn.functional as F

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


def filled(x, cos, sin, cuts=(slice(0, None, 2), slice(1, None, 2))):
    out = torch.empty_like(x)
    out[..., cuts[0]], out[..., cuts[1]] = turned(x[..., cuts[0]], x[..., cuts[1]], cos, sin)
    return out.type_as(x)


def axial(x, cos, sin, tables=(0, 1)):
    cos, sin = cos.chunk(2, -1), sin.chunk(2, -1)
    return torch.cat([half(part, cos[i], sin[i]) for i, part in zip(tables, x.chunk(2, -1), strict=True)], -1)


def axial_with_late_heads(x, cos, sin):
    parts = zip(x.split(8, -1), cos[:, 0].split(8, -1), sin[:, 0].split(8, -1), strict=True)
    return torch.cat([half(part, c.unsqueeze(1), s.unsqueeze(1)) for part, c, s in parts], -1)


FORMS = {
    "axial": (axial, "axial", D, 0),
    "axial with late heads": (axial_with_late_heads, "axial", D, 0),
    "filled pairs": (filled, "interleaved", D, 0),
    "filled halves": (lambda *operands: filled(*operands, (slice(0, 8), slice(8, D))), "half", D, 0),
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


def read_midway(x, cos, sin):
    out, (a, b) = torch.zeros_like(x), turned(x[..., ::2], x[..., 1::2], cos, sin)
    out[..., ::2] = a
    seen = out * 2
    out[..., 1::2] = b
    return out, seen


def changed_midway(x, cos, sin):
    out, (a, b) = torch.zeros_like(x), turned(x[..., ::2], x[..., 1::2], cos, sin)
    out[..., ::2] = a
    a.zero_()
    out[..., 1::2] = b
    return out


def partly_filled(x, cos, sin):
    out = torch.zeros_like(x)
    out[..., :4], out[..., 4:8] = turned(x[..., :4], x[..., 4:8], cos, sin)
    return out


@pytest.mark.parametrize("program", [read_midway, changed_midway, partly_filled])
def test_assignments_that_are_no_join(program, operands):
    check(program, operands[0], *operands[2:], fused={})


def test_a_filled_tensor_keeps_its_strides_and_may_be_written_again(operands):
    def program(x, cos, sin):
        out = filled(x.transpose(1, 2), cos.transpose(1, 2), sin.transpose(1, 2))
        out[0] *= 2
        return out

    check(program, operands[0], *operands[2:], fused=ONE)


def head_norm(x, eps=0.1):
    return F.rms_norm(x, (D,), torch.arange(D, device=x.device).cos(), eps)


def token_norm(x):
    width = x.shape[1] * D
    normed = F.rms_norm(x.transpose(1, 2).flatten(2), (width,), torch.arange(width, device=x.device).cos(), 0.1)
    return normed.unflatten(2, (-1, D)).transpose(1, 2)


def joined(x, norm=head_norm):
    return torch.cat([norm(x[:, :, :3]), F.rms_norm(x[:, :, 3:], (D,), eps=0.1)], 2)


NORMED = {
    **{name: (head_norm, FORMS[name][0]) for name in ("half", "pairs", "filled pairs", "trailing", "heads second")},
    "before the transpose": (lambda x: head_norm(x.transpose(1, 2)).transpose(1, 2), half),
    "offset weight": (lambda x: F.rms_norm(x, (D,), eps=0.1) * (1 + torch.arange(D, device=x.device).cos()), leading),
    "packed tokens": (lambda x: x, lambda x, *t: half(head_norm(x[0].transpose(0, 1)), *(y[0, 0, :, None] for y in t))),
    "across heads": (token_norm, filled),
    "two streams": (joined, interleaved),
}


@pytest.mark.parametrize(("normalize", "rotate"), **cases(NORMED))
@torch.no_grad()
def test_the_norms_join_the_rotation(normalize, rotate, operands, either_path):
    def program(q, k, cos, sin):
        q, k = normalize(q), normalize(k)
        return rotate(q, cos, sin), rotate(k, cos, sin)

    assert check(program, *operands, fused=ONE).argument("qk_norm_rope", "k") is not None


def norm_used_again(q, k):
    q = head_norm(q)
    return q, head_norm(k), q.sum()


# With the number of norms in each.
NORMED_APART = {
    "other eps": (lambda q, k: (head_norm(q), head_norm(k, 0.2)), 2),
    "other extents": (lambda q, k: (head_norm(q), token_norm(k)), 2),
    "only the key": (lambda q, k: (q, head_norm(k)), 1),
    "layer norms": (lambda q, k: (F.layer_norm(q, (D,)), F.layer_norm(k, (D,))), 2),
    "one stream bare": (lambda q, k: (joined(q, torch.sin), joined(k, torch.sin)), 2),
    "only the query joined": (lambda q, k: (joined(q), head_norm(k)), 3),
    "joined by heads": (lambda q, k: [torch.cat([head_norm(x), head_norm(-x)], 1) for x in (q, k)], 4),
    "used again": (norm_used_again, 2),
}


@pytest.mark.parametrize(("normalize", "norms"), **cases(NORMED_APART))
@torch.no_grad()
def test_norms_that_stay_apart(normalize, norms, operands):
    def program(q, k, cos, sin):
        q, k, *others = normalize(q, k)
        return half(q, cos, sin), half(k, cos, sin), others

    assert check(program, *operands, fused=ONE | {"norm": norms}).calls("rope")


def test_norms_that_need_a_gradient_stay_apart(operands):
    check(lambda q, k, *table: [half(head_norm(x), *table) for x in (q, k)], *operands, fused=ONE | {"norm": 2})


@pytest.mark.parametrize("tables", [(1, 0), (0, 0)], ids=["swapped", "the same"])
def test_halves_that_do_not_turn_by_their_own_halves_of_the_tables_are_not_axial(tables, operands):
    q, _, cos, sin = operands
    recorder = check(lambda *operands: axial(*operands, tables), q, cos, sin, fused={"rope": len(set(tables))})
    assert {call.args[4] for call in recorder.calls("rope")} == {"half"}
