"""The steps of decoding: linear layers on few rows, and the writes of caches and states."""

from tests.graph_passes.fuzz.blocks import gating_steps
from tests.graph_passes.fuzz.writer import Integers


def _norm_step(write, x, result="n", width="H"):
    write.step(
        result,
        x,
        f"F.rms_norm({x}, ({width},), gain, 0.1)",
        f"gain * ({x}.float() * ({x}.float().pow(2).mean(-1, True) + 0.1).rsqrt()).to({x}.dtype)",
        f"(F.rms_norm({x}.float(), ({width},), eps=0.1) * (1 + gain.float())).type_as({x})",
        f"F.rms_norm({x}, ({width},), eps=0.3)",
        misses=(
            f"F.layer_norm({x}, ({width},), gain)",
            f"F.rms_norm({x}, {x}.shape[-2:])",
            f"F.rms_norm({x}.mT, {x}.shape[-2:-1]).mT",
            f"F.rms_norm({x}.unflatten(-1, (2, -1)), ({width} // 2,)).flatten(-2)",
            f"F.rms_norm({x}, ({width},)) * gain[:, None]",
            f"F.rms_norm({x}, ({width},), gain).bfloat16().type_as({x})",
        ),
    )


def _few_rows(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), H=(4, 16), N=(4, 2, 10))
    write.given(x="B T H", y="B T N", w="N H", w2="N H", b="N", gain="H")
    write.grad = write.dynamic = False
    _norm_step(write, "x")


def linear(write):
    _few_rows(write)
    write.step("n", "n", "n.reshape(-1, H)", misses=("n[0, 0]", "n.mT", "n.view(B, H, T).mT", "n[:, :1]"))
    misses = ("F.linear(n, w, b[:1])", "F.linear(n, w[0])", "F.linear(n, w.T)", "F.linear(n, w, y[0, :1])")
    write.step("p", "F.linear(n, w)", "F.linear(n, w, b)", "F.linear(input=n, weight=w, bias=None)", misses=misses)
    write.step("p", "p.view(B, T, N)", "F.dropout(p, 0.5, False).reshape(y.shape)", misses=("p.view(T, B, N)", "p.mT"))
    write.step(
        "out",
        "p",
        "y + p",
        "p.add_(y)",
        "p + y, F.linear(n, w2)",
        "p, F.linear(n, w2, b), F.linear(n, w), F.linear(n, w2)",
        misses=("y - p", "p + b", "p + p", "y.add_(p)", "torch.add(y, p, alpha=2)", "p + y.float()", "p + x", "p + 1"),
    )
    return "fused_linear", "fused_qkv"


def linear_epilogue(write):
    write.size(T=(20, 1, 3), B=(20, 1, 2), H=(20, 16), N=(20, 2, 10))
    write.given(x="B T H", y="B T N", w="N H", b="N", gate="B 1 N")
    write.grad = False
    write.step("p", "F.linear(x, w)", "F.linear(x, w, b)", misses=("F.linear(x, w, b[:1])", "F.linear(x[:1], w)"))
    write.step(
        "p",
        "p",
        "F.gelu(p)",
        "F.gelu(p.float(), approximate='tanh').type_as(p)",
        "p.relu_()",
        "p * torch.sigmoid(1.702 * p)",
        misses=("F.elu(p)", "p * torch.sigmoid(1.7 * p)", "p * torch.sigmoid(y)", "F.gelu(p) + p", "F.gelu(p.mT).mT"),
    )
    write.step(
        "p",
        "p",
        "gate * p",
        "p.mul_(b)",
        "(p.float() * gate.float()).type_as(p)",
        misses=("p * y", "p * gate[..., :1]", "p * gate.transpose(0, 1)", "p / (gate.abs() + 1)", "p * p"),
    )
    write.step(
        "out",
        "y + p",
        "(p.float() + y.float()).type_as(y)",
        "F.dropout(p, 0.5, False).add_(y)",
        misses=("y - p", "p + b", "p + p", "y.add_(p)", "torch.add(y, p, alpha=2)", "p + y.float()", "p + gate"),
    )
    return ("fused_linear",)


def unused_rows(write):
    write.size(T=(4, 3, 40), B=(4, 1, 2), H=(4, 16))
    write.given(x="B T H", w="H H", gain="H")
    write.grad = False
    write.step("p", "x + F.linear(x.cumsum(1), w)", "F.linear(x.cumsum(1), w, gain) + x")
    _norm_step(write, "p")
    write.step("n", "n", "n.reshape(-1, H)", misses=("n.mT", "n.view(T, B, H)", "n.flip(1)", "n + x[0]"))
    write.step("q", "F.gelu(F.linear(n, w))", "F.linear(n, w).tanh() * n", misses=("F.linear(n, w).softmax(0)",))
    write.step("q", "p + q.view(B, T, H)", misses=("q / q.abs().amax(1, keepdim=True)", "q * p[:, :1]"))
    write.step("out", "q[:, -1] * 2", "F.linear(q[:, 1:], w)", "q[..., :1, :].exp()", misses=("q[:, 1]", "q[0] * 2"))
    return ["fused_linear"]


def gated_linear(write):
    _few_rows(write)
    write.step("p", "F.linear(n, w)", "F.linear(n, w, b)")
    write.step(
        "g, u",
        "p, F.linear(n, w2)",
        "F.linear(n, w2, b), p",
        "p.chunk(2, -1)",
        "p[..., 1::2], p[..., ::2]",
        "p.view(B, T, -1, 2).unbind(-1)",
        misses=(
            "p, F.linear(x * 2, w2)",
            "p, y",
            "p.chunk(2, 0)",
            "p, p",
            "p[..., 1:], F.linear(n, w2)[..., :-1]",
            "p[:, :1], F.linear(n, w2)[:, -1:]",
            "p[..., :0], p[..., 1:1]",
            "p[..., :1], p[..., -1:]",
        ),
    )
    gating_steps(write, "out")
    return ("fused_gate_up",)


def cache(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), N=(4, 1, 2), D=(4, 8), C=(16,))
    write.given(
        **dict.fromkeys(("q", "k", "v"), "B N T D"),
        **dict.fromkeys(("keys", "values"), "B N C D"),
        **dict.fromkeys(("cos", "sin"), "T D"),
        gain="D",
        length=Integers("", "1", "4"),
    )
    write.grad = False
    write.step(
        "at",
        "torch.arange(T, device=device)",
        "torch.arange(0, T, device=device)",
        "torch.arange(T, device=device).flip(0)",
        misses=(
            "torch.arange(0, 2 * T, 2, device=device)",
            "torch.arange(1, T + 1, device=device)",
            "torch.arange(1, end=T + 1, device=device)",
            "torch.arange(T, device=device) * 2",
        ),
    )
    write.step("at", "at + length", "length + at", "at", misses=("torch.add(at, length, alpha=2)", "at.add_(length)"))
    write.step("", "length.add_(T)", "length += T", "pass", misses=("length.mul_(2)", "length.add_(1, alpha=2)"))
    if write.pick(True, False):
        for name in "qk":
            _norm_step(write, name, name, "D")
            turned = f"{name} * cos + torch.cat((-{name}[..., D // 2 :], {name}[..., : D // 2]), -1) * sin"
            write.step(name, turned, misses=(name, turned.replace("* sin", "* cos"), turned.replace("+", "-")))
    write.step(
        "",
        "keys.index_copy_(2, at, k)",
        "keys.index_copy_(dim=-2, index=at, source=k)",
        misses=(
            "keys = keys.index_copy(2, at, k)",
            "keys.index_copy_(2, at, q)",
            "keys[:, :, 1:].index_copy_(2, at, k)",
        ),
    )
    write.step(
        "",
        "values.index_copy_(2, at, v)",
        misses=(
            "values.index_copy_(2, at + 1, v)",
            "keys.index_copy_(2, at, v)",
            "values.index_copy_(2, at, k)",
            "values.index_copy_(2, at, q)",
            "values.index_copy_(2, at, keys[:, :, :T])",
            "values[..., :2].index_copy_(2, at, v[..., :2])",
        ),
    )
    write.step("out", "q + 1", "q @ keys.mT", "keys + values, length * 2")
    return "kv_cache_append", "rope_cache_append"


def latent_attention(write):
    write.size(T=(4, 9, 20), B=(4, 1, 2), N=(4, 2), S=(3, 1), C=(4, 12), D=(4, 8), R=(4, 2))
    write.given(q="B N S D+R", c="B T C", r="B T R", w="N*2*D C", b="S T")
    write.grad = False
    write.step("u", "F.linear(c, w)", "F.linear(c[:, None], w)", misses=("F.linear(c, w, w[:, 0])", "c @ w.T * 2"))
    write.step(
        "u",
        "u.view(B, T, N, 2 * D).transpose(1, 2)",
        "u.reshape(B, T, N, -1).permute(0, 2, 1, 3)",
        misses=("u.view(B, N, T, 2 * D)", "u.view(B, T, 2 * D, N).permute(0, 3, 1, 2)"),
    )
    write.step("k, v", "u.split(D, -1)", "u[..., D:], u[..., :D]", misses=("u[..., ::2], u[..., 1::2]",))
    write.step("p", "r[:, None].expand(B, N, T, R)", misses=("r[:1, None].expand(B, N, T, R)",))
    write.step(
        "",
        "k = torch.cat((k, p), -1)",
        "e = k.new_empty(B, N, T, D + R); e[..., :D].copy_(k); e[..., D:].copy_(p); k = e",
        misses=(
            "k = torch.cat((p, k), -1)",
            "e = k.new_zeros(B, N, T, D + R); e[..., :D].copy_(k); e[..., D - 1 : -1].copy_(p); k = e",
            "e = k.new_zeros(B, N, T, D + R); f = e[..., :D].copy_(k); e[..., D:].copy_(p); f.mul_(2); k = e",
        ),
    )
    call = "F.scaled_dot_product_attention(q, k, v, {})"
    write.step("out", *map(call.format, ("b > 0", "b", "scale=0.1")), "(q @ k.mT / 4).softmax(-1) @ v")
    return "mla_decode", "cache_attention"


def _conv_inputs(write):
    write.size(T=(4, 1, 3, 20), B=(4, 1, 2), C=(4, 1, 6), W=(4, 2, 3), S=(4, 3, 6))
    write.given(x="B C T", history="B C S", w="C 1 W", b="C")


def _activation_step(write):
    write.step("o", "F.silu(o)", "o", "F.silu(o.float()).to(x.dtype)", misses=("F.silu(F.silu(o))", "F.silu(o, True)"))


def conv(write):
    _conv_inputs(write)
    write.step(
        "o",
        "F.conv1d(x, w, padding=W - 1, groups=C)",
        "torch.conv1d(x, w, b, [1], [W - 1], [1], C)",
        "F.conv1d(x.mT.contiguous().mT, w, bias=b, padding=(W - 1,), groups=C)",
        misses=(
            "F.conv1d(x, w, padding=W, groups=C)",
            "F.conv1d(x, w, padding='same', groups=C)",
            "F.conv1d(x, w, padding=W - 1, dilation=2, groups=C)",
            "F.conv1d(x, w, padding=W - 1, stride=2, groups=C)",
            "F.conv1d(x, w.repeat(2, 1, 1), padding=W - 1, groups=C)",
            "F.conv1d(x, w, groups=C)",
            "F.conv1d(x[0], w, padding=W - 1, groups=C)",
        ),
    )
    misses = ("o[..., -T:]", "o[..., 1 : T + 1]", "o[:, :T]", "o[..., : T - 1]", "o[..., :T:2]", "o[..., :T][..., 1:]")
    write.step("o", "o[..., :T]", "o[:, :, : 1 - W]", "o[..., 0:T]", misses=misses)
    _activation_step(write)
    write.step("out", "o * 2", "o.mT.contiguous() + 1", misses=("o", "o[..., -1:]", "o[..., -1]"))
    return ("causal_conv1d",)


def conv_with_history(write):
    _conv_inputs(write)
    write.grad &= write.pick(True, False)
    write.step(
        "j",
        "torch.cat([history, x], -1)",
        "torch.cat((history, x), dim=2).to(w.dtype)",
        misses=("torch.cat([x, history], -1)", "torch.cat([history, x, x], -1)", "torch.cat([history[..., 1:], x], 2)"),
    )
    write.step(
        "",
        "history.copy_(j[..., -S:])",
        "history.copy_(j[:, :, T:])",
        "pass",
        misses=(
            "history.copy_(j[..., :S])",
            "history.copy_(j[..., -1:])",
            "history.copy_(j[:1, :, -S:])",
            "history.copy_(j[..., -S - 1 : -1])",
            "history[..., 1:].copy_(j[..., 1 - S :])",
            "history.copy_(j[..., -S:].bfloat16())",
            "x.copy_(j[..., -T:])",
        ),
    )
    write.step(
        "o",
        "F.conv1d(j, w, b, groups=C)[..., -T:]",
        "F.conv1d(j, w, padding=W - 1, groups=C)[..., : S + T][..., S:]",
        misses=(
            "F.conv1d(j, w, groups=C)",
            "F.conv1d(j, w, groups=C)[..., :T]",
            "F.conv1d(j, w, padding=W - 1, groups=C)[..., -T:]",
            "F.conv1d(j, w, groups=C)[..., -1:]",
        ),
    )
    _activation_step(write)
    write.step("out", "o * 2", misses=("o", "o, history * 2", "o * 2, j"))
    return "causal_conv1d", "causal_conv1d_update"


def delta_gates(write):
    write.size(T=(4, 1, 40), H=(4, 16), N=(4, 1, 6))
    write.given(x="T H", wa="N H", wb="N H", rate="N", bias="N", gain="H")
    write.grad = False
    _norm_step(write, "x")
    write.step(
        "a", "F.linear(n, wa)", "F.linear(n, wa).float()", misses=("F.linear(n, wa, bias)", "F.linear(x * 2, wa)")
    )
    write.step("b", "F.linear(n, wb)", misses=("F.linear(n, wb, bias)", "a", "F.linear(n, wb[:1])", "F.linear(wb, n)"))
    write.step(
        "beta", "b.sigmoid()", "torch.sigmoid(b.float())", misses=("b.tanh()", "(b * 2).sigmoid()", "b.sigmoid_()")
    )
    write.step(
        "p",
        "F.softplus(a + bias)",
        "F.softplus(bias[None] + a, 1, 20)",
        misses=(
            "F.softplus(a + bias, 2)",
            "F.softplus(a + bias, 1, 0.5)",
            "F.softplus(a - bias)",
            "F.softplus(a + bias[:, None])",
        ),
    )
    write.step(
        "g",
        "-rate.float().exp() * p",
        "p * torch.exp(rate).neg()",
        misses=(
            "rate.exp() * p",
            "(-rate).exp() * p",
            "-rate.exp()[:, None] * p",
            "-p.exp() * p",
            "-rate[:1].exp() * p",
        ),
    )
    write.step("out", "g, beta", "g * beta")
    return "gdn_gating_proj", "gdn_norm_gating_proj"


def delta_rule(write):
    write.size(T=(2, 1, 3, 17), B=(2, 1), N=(2, 1), D=(16,))
    write.given(q="B T N D", k="B T N D", v="B T 2*N D", g="B T 2*N", beta="B T 2*N", state="B 2*N D D")
    for name in "qk":
        write.step(
            name,
            f"{name}.repeat_interleave(2, dim=2)",
            f"{name}[:, :, :, None].expand(B, T, N, 2, D).reshape(B, T, -1, D)",
            misses=(f"{name}.repeat(1, 1, 2, 1)", f"{name}.repeat_interleave(2, 3).view(v.shape)", "v"),
        )
    write.step("g", "-g.abs()", "(-g.float().abs()).to(v.dtype)")
    write.step("s", "state.float()", misses=("None", "state.float() * 2", "state.float().mT"))
    call = "torch.ops.opweld.{}_gated_delta_rule(q, k, v, g, beta.sigmoid(), {}, s, True, True)"
    write.step("o, final", call.format("chunk", None), call.format("chunk", 0.3))
    write.step(
        "",
        "state.copy_(final)",
        "pass",
        misses=("state.copy_(final.mT)", "state.add_(final)", "state[:1].copy_(final[:1])", "state.copy_(final[:1])"),
    )
    write.step("out", "o", "o * 2, state + 1", misses=("o, final", "final", "state * 2"))
    return "chunk_gated_delta_rule", "recurrent_gated_delta_rule", "gated_delta_update"
