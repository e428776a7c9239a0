"""The steps of a transformer block. Each pattern returns the ops of which an unspoilt program must call one."""

from tests.graph_passes.fuzz.writer import Integers

_MODULATED = ("modulated_norm", "add_modulated_norm")


def _rms_norm_steps(write, x):
    """Leaves the normalised `x` in `n`."""
    write.step("h", x, f"{x}.float()", f"{x}.to(torch.float32)")
    write.step("s", "h.pow(2)", "h * h", "h ** 2", "torch.square(h)", misses=("h.pow(4)", "h.abs()", "(h * y).abs()"))
    write.step(
        "m",
        "s.mean(-1, keepdim=True)",
        "torch.mean(s, s.ndim - 1, True)",
        "s.mean(dim=[-1], keepdim=True)",
        misses=("s.mean(-2, keepdim=True)", "s.mean(-1)", "s.sum(-1, True)", "s.mean((-1, -2), True)"),
    )
    write.step("e", "m + 0.1", "0.1 + m", "torch.add(m, 0.1)", misses=("torch.add(m, 0.1, alpha=3)", "m * 0.1"))
    write.step(
        "n",
        "h * torch.rsqrt(e)",
        "e.rsqrt() * h",
        "h / e.sqrt()",
        "h * e.pow(-0.5)",
        misses=("y * e.rsqrt()", "h * e.sqrt()", "h / e", "e.sqrt() / (h.abs() + 1)", "h * e.pow(-0.25)"),
    )


def rms_norm(write):
    write.size(T=(8, 1, 3), B=(8, 1, 2), H=(8, 2, 20))
    write.given(x="B T H", y="B T H", w="H", b="T H")
    write.step("r", "x", "x + y", misses=("x + b", "x - y", "torch.add(x, y, alpha=2)"))
    _rms_norm_steps(write, "r")
    write.step(
        "out",
        "w * n.to(x.dtype)",
        "(n * w.float()).type_as(x)",
        "(n * (1 + w.float())).to(x.dtype)",
        "n.to(x.dtype)",
        misses=("w[:, None] * n", "n * (1 - w)", "n * w * w", "n * b", "n + w"),
    )
    return "rms_norm", "add_rms_norm"


def layer_norm(write):
    write.size(T=(8, 1, 3), B=(8, 1, 2), H=(8, 5, 20))
    write.given(x="B T H", y="B T H", w="H", b="H")
    write.step("h", "x", "x.float()", "x + y")
    write.step("m", "h.mean(-1, True)", misses=("h.mean(-2, True)", "y.mean(-1, True)", "h.mean(-1)"))
    write.step("c", "h - m", "torch.sub(h, m)", misses=("m - h", "h + m", "y - m", "torch.sub(h, m, alpha=2)"))
    write.step(
        "v",
        "c.pow(2).mean(-1, True)",
        "h.var(-1, False, True)",
        "torch.var(h, dim=-1, keepdim=True, correction=0)",
        misses=("h.var(-1, keepdim=True)", "h.var(-1, correction=2, keepdim=True)", "h.pow(2).mean(-1, True)"),
    )
    write.step("n", "c / (v + 0.1).sqrt()", "c * torch.rsqrt(v + 0.1)", misses=("c / (v.sqrt() + 0.1)", "h / v.sqrt()"))
    write.step("out", "w * n + b", "n * w", "n + b", "n", misses=("w * (n + b)", "n * (1 + w) + b", "n * w - b"))
    return "layer_norm", "add_layer_norm"


def gated_norm(write):
    write.size(T=(8, 1, 3), H=(8, 2, 20))
    write.given(x="T H", y="T H", w="H")
    _rms_norm_steps(write, "x")
    write.step("n", "w * n.to(x.dtype)", "n * w", misses=("n", "n * (1 + w.float())", "n * w[:, None]", "n + w"))
    write.step(
        "a",
        "F.silu(y.float())",
        "F.silu(y)",
        "y.sigmoid()",
        "F.silu(x)",
        misses=("F.silu(w)", "F.gelu(y)", "F.silu(y, inplace=True)", "F.silu(y[:, :1])", "F.silu(n)", "y.T.sigmoid()"),
    )
    write.step(
        "out", "(n * a).to(x.dtype)", "(a * n).type_as(x)", misses=("n + a", "n / (a + 2)", "n * a", "n.mul_(a)")
    )
    return ("gated_rms_norm",)


def modulated_norm(write):
    write.size(T=(8, 1, 3), B=(8, 1, 2), H=(8, 5, 20))
    write.given(x="B T H", y="B T H", m="B 3*H", w="H")
    write.step("g, s, b", "m[:, None].chunk(3, -1)", "m.view(B, 3, H).float().chunk(3, 1)", misses=("m[0].view(3, H)",))
    write.step(
        "r",
        "x",
        "x + y",
        "(x + g * y).to(x.dtype)",
        "(y * g + x.float()).type_as(x)",
        misses=("x - g * y", "x * g + y * s", "w + g * y", "x + g[..., :1] * y", "torch.addcmul(x, g, y, value=2)"),
    )
    write.step(
        "n",
        "F.layer_norm(r, (H,), eps=0.1)",
        "F.layer_norm(r.float(), (H,), w.float(), w.float(), 0.1)",
        "F.rms_norm(r, (H,), w, 0.1)",
        "F.rms_norm(r, (H,), None, 0.1) * w",
        misses=("F.layer_norm(r, (T, H), eps=0.1)", "F.layer_norm(r, (H,), eps=0.1) + w", "F.rms_norm(r, (H,)) * y"),
    )
    misses = ("1 - s", "torch.add(s, 1, alpha=3)", "(1 + s).mT", "1 + s[..., :1]", "(1 + s).view(1, B, H)", "1 + n")
    write.step("f", "1 + s", "s + 0.5", "(1 + s[:, 0])[:, None]", "1 + y", misses=(*misses, "(1 + s)[None]"))
    misses = ("(n + b) * f", "n * f - b", "n / (f * f + 1) + b", "n * f + b[..., :1]", "n * f + n", "n.mul_(f).add_(b)")
    write.step("out", "n * f + b", "(b + f * n).type_as(x), r", misses=misses)
    return ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm") if write.grad else _MODULATED


def glu(write):
    write.size(T=(8, 1, 3), H=(8, 2, 20))
    write.given(x="T H", y="T H")
    halves, pairs = ("x.chunk(2, -1)[0]", "x[..., H // 2 :]"), ("x[..., ::2]", "x[..., 1::2]")
    gate, up = write.pick(("x", "y"), halves, pairs, ("x", "x"))
    write.step("g", gate, f"{gate}.clamp(max=0.7)", misses=(f"{gate}.clamp(-0.7, 0.7)",))
    write.step("u", up, f"{up}.clamp(-0.7, 0.7)", misses=(f"{up}.clamp(-0.2, 0.7)", f"{up}[:1]", f"{up}.float()"))
    gating_steps(write, "out")
    return ("gated_activation",)


def gating_steps(write, result):
    """From the gate in `g` and the other factor in `u`."""
    write.step(
        "a",
        "F.silu(g)",
        "g * torch.sigmoid(g)",
        "F.gelu(g)",
        "F.gelu(g, approximate='tanh')",
        "g * (1.702 * g).sigmoid()",
        misses=("g * u.sigmoid()", "F.relu(g)", "F.silu(g, True)", "g * (g + 1).sigmoid()", "F.silu(g.float())"),
    )
    misses = ("a + u", "(1 - u) * a", "a * u.clamp(max=0.5)", "a * a")
    write.step(result, "a * u", "u * a", "torch.mul(a, u)", "(u + 1) * a", misses=misses)


def _table_steps(write):
    write.step("c", "b.cos()", "b.cos()[None, None]", misses=("b[0].cos()", "b.cos()[:, None, None]", "b[:, :1]"))
    write.step("s", "b.sin()", "b.sin()[None, None]", misses=("b[0].sin()", "b.sin().T", "b.sin()[:, None]"))


def rope(write):
    """`x * cos + swapped * sin`"""
    write.size(T=(8, 1, 3), B=(8, 1, 2), N=(8, 1, 3), D=(8, 4, 12))
    write.given(x="B N T D", y="B N T D", b="T D", frozen="b")
    _table_steps(write)
    halves = ("x[..., : D // 2], x[..., D // 2 :]", "x.chunk(2, -1)", "x.split(D // 2, 3)", "x.tensor_split(2, -1)")
    halves += ("x.unflatten(-1, (2, -1)).unbind(-2)", "x.view(B, N, T, 2, -1)[..., 0, :], x.narrow(-1, D // 2, D // 2)")
    pairs = ("x[..., ::2], x[..., 1::2]", "x.unflatten(-1, (-1, 2)).unbind(-1)")
    pairs += ("x.reshape(B, N, T, -1, 2).select(-1, 0), x[..., 1::2]",)
    by_half = ("torch.cat((-q, p), dim=-1)", "torch.cat([q.neg(), p], 3)", "torch.cat((-1 * q, p), -1)")
    by_half += ("torch.stack((-q, p), -2).flatten(-2)", "torch.cat((q, -p), -1)")
    by_pair = ("torch.stack((-q, p), -1).flatten(-2)", "torch.stack([-q, p], dim=4).reshape_as(x)")
    (cuts, joins), (other_cuts, other_joins) = write.pick(
        ((halves, by_half), (pairs, by_pair)), ((pairs, by_pair), (halves, by_half))
    )
    stray = ("x[..., 1 : D // 2 + 1], x[..., D // 2 :]", "x[..., : D // 2], y[..., D // 2 :]", "x.chunk(2, -1)[::-1]")
    stray += ("x.view(B, N, 2, T, -1).unbind(2)", "x.view(B, N, 2, T, -1)[:, :, 0], x[..., D // 2 :]")
    write.step("p, q", *cuts, misses=(*other_cuts, *stray))
    stray = ("torch.cat((-p, q), -1)", "torch.cat((-q, p), -2).view(x.shape)", "torch.cat((-2 * q, p), -1)")
    write.step("r", *joins, misses=(*other_joins, *stray, "torch.stack((-q, p), -3).view(x.shape)"))
    write.step(
        "out",
        "x * c + r * s",
        "s * r + c * x",
        "torch.add(x * c, r * s)",
        "x * c - r * s",
        "(x.float() * c + r.float() * s).to(x.dtype)",
        "torch.addcmul(x * c, r, s)",
        misses=("y * c + r * s", "torch.add(x * c, r * s, alpha=2)", "r * s - x * c", "(x * c).addcmul(r, s, value=2)"),
    )
    return ("rope",)


def rope_by_parts(write):
    """`join(a * cos - b * sin, b * cos + a * sin)`, for a query and a key"""
    write.size(T=(4, 1, 3), B=(4, 1, 2), N=(4, 1, 3), D=(4, 2, 6))
    write.given(x="B N T 2*D", y="B N T 2*D", b="T D", frozen="b")
    _table_steps(write)
    halves, pairs = "{0}.chunk(2, -1)", "{0}.view(B, N, T, D, 2).unbind(-1)"
    cut, join = write.pick(
        (halves, "torch.cat((f, g), -1)"),
        (halves, "torch.stack((f, g), -2).flatten(3)"),
        (pairs, "torch.stack((f, g), -1).flatten(-2)"),
        (pairs, "torch.cat((f, g), -1)"),
    )
    for operand, result in (("x", "first"), ("y", "second")):
        write.step(
            "p, q", cut.format(operand), misses=(halves.format("x"), pairs.format("y"), "x[..., :D], y[..., D:]")
        )
        write.step("f", "p * c - q * s", "c * p + -q * s", misses=("p * c + q * s", "q * s - p * c", "p * s - q * c"))
        write.step("g", "q * c + p * s", "p * s + q * c", misses=("q * c - p * s", "q * c + q * s", "q * c + p * b"))
        misses = ("torch.cat((g, f), -1)", "torch.stack((f, g), -1).flatten(-2)", "torch.cat((f, g, p), -1)")
        write.step(result, join, misses=(*misses, "torch.stack((f, g), 2).view(x.shape)"))
    write.step("out", "first, second")
    return ("rope",)


def qk_norm(write):
    """A query and a key of [B, T, N, D], each normalised, perhaps joined to other tokens, and rotated"""
    write.size(T=(4, 1, 3), B=(4, 1, 2), N=(4, 1, 3), D=(4, 2, 6))
    write.given(x="B T N D", y="B T N D", z="B T N D", w="D", v="N*D", b="2*T D", frozen="b")
    across = "F.rms_norm({0}.flatten(2), (N * D,), v, 0.1).view(B, T, N, D)"
    norm = write.pick("F.rms_norm({0}, (D,), w, 0.1)", "F.rms_norm({0}, (D,), None, 0.1)", across)
    strays = (across, "F.rms_norm({0}, (D,), w, 0.3)", "F.layer_norm({0}, (D,), w, w, 0.1)", "{0}")
    strays += ("F.rms_norm({0}.mT, (N,), None, 0.1).mT", "F.rms_norm({0}, (D,), w, 0.1).transpose(1, 2)")
    strays += (across + ".transpose(1, 2)", "F.rms_norm({0}.view(B, N, T * D), (T * D,), None, 0.1).view(x.shape)")
    joins = write.pick(False, True)
    write.step("c, s", "b.cos()[:, None], b.sin()[:, None]" if joins else "b[:T, None].cos(), b[:T, None].sin()")
    for operand, name in (("x", "q"), ("y", "k")):
        write.step(name, norm.format(operand), misses=[stray.format(operand) for stray in strays])
        if joins:
            write.step("p", norm.format("z"), misses=[stray.format("z") for stray in strays])
            misses = [f"torch.cat((p, {name}), {dim}).reshape(B, 2 * T, N, D)" for dim in (0, 2, 3)]
            write.step(name, f"torch.cat((p, {name}), 1)", f"torch.cat([{name}, p], dim=-3)", misses=misses)
    for name in "qk":
        write.step(name, f"{name} * c + torch.cat((-{name}[..., D // 2 :], {name}[..., : D // 2]), -1) * s")
    write.step("out", "q, k")
    return ("rope",) if write.grad else ("qk_norm_rope",)


def filled_rope(write):
    """The two parts of the result are assigned to slices of a blank tensor."""
    write.size(T=(4, 1, 3), B=(4, 1, 2), N=(4, 1, 3), D=(4, 2, 6))
    write.given(x="B N T 2*D", b="T D", frozen="b")
    _table_steps(write)
    first, second = write.pick(("0::2", "1::2"), (f":{write.sizes['D']}", f"{write.sizes['D']}:"))
    write.step("", "assert x.shape[-1] == 2 * D")  # As a head size is, and as the slices need it to be.
    write.step("p, q", f"x[..., {first}], x[..., {second}]")
    write.step("out", "torch.zeros_like(x)", misses=("x.clone()", "torch.zeros_like(x.mT).view(x.shape)"))
    write.step("f", "p * c - q * s", misses=("(p * c - q * s)[:1]", "(p * c - q * s).float()"))
    write.step("", f"out[..., {first}] = f", misses=(f"out[..., {first}] += f", f"out[:1, ..., {first}] = f[:1]"))
    write.step("g", "p * s + q * c", misses=(f"p * s + out[..., {first}] * c",))
    misses = (f"out[..., {first}] = g", "out[..., 1 : D + 1] = g", f"out[..., {second}] = 1")
    write.step("", f"out[..., {second}] = g", misses=misses)
    return ("rope",)


def attention(write):
    write.size(T=(8, 3, 20), B=(8, 1, 2), N=(8, 1, 3), D=(8, 16))
    write.given(x="B N T D", y="B N T D", z="B N T D", w="T", b="T T")
    write.step(
        "s",
        "x @ y.transpose(-1, -2)",
        "torch.matmul(x, y.mT)",
        "(x * 0.5) @ y.transpose(2, 3)",
        misses=("x @ y", "x @ y.transpose(1, 2)", "x @ b"),
    )
    write.step(
        "s",
        "s * 0.35",
        "s / 3",
        "0.35 * s",
        "(s / 5).tanh() * 5",
        misses=("s * w", "s * -0.3", "(s / 5).tanh() * -2", "torch.div(s, 3, rounding_mode='floor')"),
    )
    write.step(
        "s",
        "s + b",
        "b + s",
        "s.masked_fill(torch.ones_like(b).triu(1) > 0, -torch.inf)",
        "torch.where(b > -1, s, -1e4)",
        "s + w",
        "(s + b).masked_fill(torch.ones_like(b).triu(1) > 0, -torch.inf)",
        "torch.where(torch.ones_like(b).tril() > 0, s, -torch.inf) + w",
        "s.masked_fill(b > 0, torch.finfo(s.dtype).min)",
        "s.masked_fill(torch.ones_like(b).triu(1) > 0, torch.finfo(s.dtype).min) * 2",
        misses=(
            "s - b",
            "torch.add(s, b, alpha=2)",
            "s.masked_fill(b > 0, 0.5)",
            "torch.where(b > 0, -1.0, s)",
            "(s + b) * 0.5",
            "(s + b).tanh()",
            "s + z",
        ),
    )
    write.step(
        "p",
        "s.softmax(-1)",
        "F.softmax(s, dim=3, dtype=torch.float32).to(x.dtype)",
        "torch.softmax(s.float(), -1).type_as(x)",
        misses=("s.softmax(-2)", "s.log_softmax(-1)", "s.softmax(-1) * 2", "s.softmax(-1).mT", "s.softmax(1)"),
    )
    write.step("p", "p", "F.dropout(p, 0.0)", "F.dropout(p, 0.5, training=False)", misses=("p * b", "p.square()"))
    write.step(
        "out",
        "p @ z",
        "torch.matmul(p, z).transpose(1, 2).contiguous()",
        "p @ y",
        misses=("z @ p", "p @ z.mT", "p @ b", "p @ p"),
    )
    return "flash_attention", "cache_attention"


def sdpa(write):
    write.size(T=(8, 3, 20), B=(8, 1, 2), N=(8, 1, 3), D=(8, 16))
    write.given(x="B N T D", y="B N T D", z="B N T D", b="T T")
    misses = ("b[None, None, None]", "b[:, :1] > 0", "b.masked_fill(b > 0, torch.finfo(b.dtype).min)")
    write.step("m", "b", "b > 0", "b.masked_fill(b > 0, -torch.inf)", "b[:1]", misses=misses)
    call = "F.scaled_dot_product_attention(x, y, z, {})"
    write.step("out", *map(call.format, ("m", "attn_mask=m, scale=0.01", "is_causal=True")))
    return "flash_attention", "cache_attention"


def cross_entropy(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), H=(4, 9), V=(4, 2, 37))
    write.given(x="B T H", w="V H", b="V", t=Integers("B T", "0", "V"))
    write.step("z", "F.linear(x, w)", "F.linear(x, w, b)", misses=("F.linear(x, w, b[:1])", "F.linear(x, w) + b"))
    write.step(
        "z",
        "z",
        "z.float()",
        "z / 0.7",
        "(z / 3).tanh() * 3",
        "2 * torch.tanh(z.float() * -0.7)",
        "z.tanh()",
        misses=("z.tanh() * -2", "z * b", "z.tanh().tanh()", "z * 0", "z.transpose(0, 1)", "z.mT", "z + 1", "-1 * z"),
    )
    write.step(
        "z",
        "z.view(-1, V)",
        "z.flatten(0, 1)",
        "z.reshape(B * T, -1) * 1.5",
        misses=("z.mT", "z.view(V, -1).T", "z.reshape(-1, 2 * V).repeat(2, 1)", "z.flatten(0, 1).log_softmax(0)"),
    )
    write.step(
        "t",
        "t.flatten()",
        "t.view(-1).masked_fill(t.view(-1) == 1, -100)",
        misses=("t", "t.flatten() * 0 - 100", "F.one_hot(t.flatten(), V).to(z.dtype)"),
    )
    write.step(
        "out",
        "F.cross_entropy(z, t)",
        "F.cross_entropy(z, t, reduction='sum', label_smoothing=0.2)",
        "F.cross_entropy(input=z, target=t, reduction='none')",
        "F.cross_entropy(z, t.clamp(min=0), ignore_index=1, label_smoothing=1.0)",
        misses=("F.cross_entropy(z, t, b.detach().abs().to(z.dtype))", "F.nll_loss(z, t)"),
    )
    write.step("out", "out.nan_to_num()")  # the mean over no targets
    return ("linear_cross_entropy_forward",)


def embedding(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), V=(4, 2, 37), H=(4, 1, 9))
    write.given(i=Integers("B T", "0", "V"), w="V H")
    write.grad = True
    write.step("j", "i", "i.int()", "i.T", "i[0, 0]", misses=("i[:0]",))
    write.step("t", "w", "w.float()", "w.T.contiguous().T", misses=("w.detach()", "w[:1].expand(V, H)"))
    write.step(
        "e",
        "F.embedding(j, t)",
        "F.embedding(j, t, 1)",
        "F.embedding(input=j, weight=t, padding_idx=-1)",
        "F.embedding(j, t, scale_grad_by_freq=True)",
        misses=("torch.embedding(t, j)", "torch.embedding(t, j, -1)", "F.embedding(j, t, max_norm=0.5)", "t[j]"),
    )
    write.step("out", "e", "e * 2", "F.linear(e, t)", misses=("e.mul_(2)",))
    return ("embedding",)


def hyper_mix(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), C=(4, 1, 2), H=(4, 1, 9))
    write.given(x="B T C H", y="B T H", post="B T C", comb="B T C C")
    write.grad = False
    write.step(
        "p",
        "post[..., None]",
        "post.float().to(x.dtype).unsqueeze(-1)",
        "post.view(B, T, C, 1)",
        misses=("post[:, None]", "post[..., None, :]", "post[0, :, :, None]", "post.view(T, B, C, 1)", "comb[..., :1]"),
    )
    write.step("u", "y[..., None, :]", "y.unsqueeze(2)", "x[:, :, :1]", misses=("y[..., None]", "y[:, None]", "x"))
    write.step(
        "m",
        "comb.mT",
        "comb.transpose(3, 2)",
        "comb.to(x.dtype).transpose(-1, -2)",
        "comb.permute(0, 1, 3, 2)",
        misses=(
            "comb",
            "comb.transpose(1, 3)",
            "comb[0].mT",
            "comb.transpose(2, 2)",
            "comb.mT.mT",
            "comb.mT.bfloat16()",
        ),
    )
    write.step("z", "m @ x", "torch.matmul(m, x)", misses=("x @ m", "m @ x.mT", "m @ x[:1]", "m @ m"))
    misses = ("p * u - z", "torch.add(p * u, z, alpha=2)", "p * p + z", "p + u + z", "x.add_(p * u)")
    write.step("out", "p * u + z", "z + u * p", "z.add_(p * u)", misses=misses)
    return ("hyper_mix",)
