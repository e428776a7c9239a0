"""Attention whose mask the program builds, and attention inside torch's own layer."""

from tests.graph_passes.fuzz.writer import Integers

_LOWEST = "torch.finfo(x.dtype).min"
# The op may skip a key under a finite fill even if the other scores are lower still, so they are kept in bounds.
_SCORES = "(x.clamp(-9, 9) @ y.clamp(-9, 9).mT / 4)"


def _window_steps(write):
    """Leaves a mask in `m` that shows each query its own key, so that no spelling has a row with nothing to see."""
    write.step("a", "torch.arange(T, device=device)", "torch.arange(2, T + 2, device=device) - 2")
    write.step("i", "a[:, None]", "a.unsqueeze(1) + 0", "a.view(1, 1, T, 1)", misses=("a[:, None] + 1", "a[None]"))
    write.step("j", "a", "a[None]", "a.clone().view(1, -1)", misses=("a - 1", "2 * a", "a.flip(0)", "T - 1 - a"))
    write.step(
        "c",
        "j <= i",
        "~(j > i)",
        "i - j > -1",
        "i >= 0",
        "(i - j).abs() <= 2",
        "torch.ones(T, T, device=device).tril() > 0",
        "torch.full((T, T), 2, device=device).triu(2) == 0",
        misses=("j < i", "j != i", "(j <= i) | (j < 2)", "(i - j).abs() >= 1", "j <= i + a[1]", "j + i < T"),
    )
    write.step(
        "m",
        "c",
        "c & (j > i - 3)",
        "torch.logical_and(j + 2 >= i, c)",
        "c.masked_fill(j < i - 1, False)",
        misses=("c | (j > i + 1)", "c ^ (j < i - 2)", "c & ~((j < i) & (j > i - 3))", "c == (j >= i - 2)"),
    )


def built_mask(write):
    write.size(T=(20, 3, 8), B=(20, 1, 2), N=(2, 1, 3), D=(8, 16))
    write.given(x="B N T D", y="B N T D", z="B N T D", p=Integers("B T", "0", "3"))
    _window_steps(write)
    write.step("g", "p > 0", "p.bool()", misses=("p.T > 0", "p[:, :1] > 0"))
    write.step(
        "m",
        "m",
        "m.expand(B, 1, T, T)",
        "m & g[:, None, None]",
        "m & g[torch.arange(B, device=device)[:, None, None, None], j]",
        misses=("m & g[:, None, :, None]", "m | g[:, None, None]", "m & g[:, a - 1][:, None, None]"),
    )
    write.step(
        "out",
        "F.scaled_dot_product_attention(x, y, z, m)",
        f"{_SCORES}.masked_fill(~m, {_LOWEST}).softmax(-1) @ z",
        f"({_SCORES}.float() + torch.where(m, 0.0, torch.finfo(torch.float32).min)).softmax(-1).to(x.dtype) @ z",
        misses=(
            f"{_SCORES}.masked_fill(m, {_LOWEST}).softmax(-1) @ z",
            f"{_SCORES}.masked_fill(~m, -2.0).softmax(-1) @ z",
            f"({_SCORES} + m.to(x.dtype)).softmax(-1) @ z",
            f"({_SCORES} - 3 * (1 - m.to(x.dtype))).softmax(-1) @ z",
        ),
    )
    return "flash_attention", "cache_attention"


def fill_among_masks(write):
    write.size(T=(8, 3, 20), B=(8, 1, 2), N=(8, 1, 3), D=(8, 16))
    write.given(x="B N T D", y="B N T D", z="B N T D", b="T T")
    _window_steps(write)
    fill = f"s.masked_fill(~m, {_LOWEST})"
    write.step("s", _SCORES)
    write.step("s", "s + b.clamp(-9, 9)", "b[0].clamp(-9, 9) + s", "s.masked_fill(j < i - 4, -torch.inf)")
    write.step(
        "s",
        fill,
        f"torch.where(m, s, {_LOWEST})",
        f"{fill} + b.clamp(-9, 9)",
        misses=("s.masked_fill(~m, -5.0)", f"{fill} / 8"),
    )
    write.step("out", "s.softmax(-1) @ z")
    return "flash_attention", "cache_attention"


def multi_head_attention(write):
    write.size(T=(8, 3, 20), B=(8, 1, 2), E=(8, 16))
    write.given(x="T B E", y="B T E", w="3*E E", c="3*E", b="T T", frozen="b")
    write.step("q", "x", "y.transpose(0, 1)", misses=("y",))
    write.step("k", "q", "x", "y.transpose(1, 0)")
    write.step("v", "k", "k * 2")
    write.step("m", "b", "torch.ones_like(b).triu(1) > 0", misses=("b.expand(2 * B, T, T)",))
    write.step("g", "(torch.arange(T, device=device) > 1).expand(B, T)", "b[:1].expand(B, T)")
    call = "F.multi_head_attention_forward(q, k, v, E, 2, w, c, None, None, False, 0.0, w[:E], c[:E], {})"
    masks = ("", "attn_mask=m", "key_padding_mask=g", "attn_mask=m, is_causal=True")
    misses = tuple(map(call.format, masks))
    write.step("out", *(call.format(mask) + "[0]" for mask in masks), misses=misses)
    return "flash_attention", "cache_attention"


PATTERNS = (built_mask, fill_among_masks, multi_head_attention)
