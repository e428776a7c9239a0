"""The patterns of fine-tuning: adapters, gated MLPs and log-probabilities."""

from tests.graph_passes.fuzz.writer import Integers


def adapter(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), H=(4, 9), N=(4, 17), R=(2, 1, 3))
    write.given(x="B T H", w="N H", c="N", a="R H", b="N R", frozen=write.pick("w c", ""))
    write.step("y", "F.linear(x, w)", "F.linear(x, w, c)", "x @ w.T", misses=("F.linear(x, w)[:1]", "c"))
    write.step(
        "z",
        "F.linear(x, a)",
        "x @ a.T",
        "F.linear(F.dropout(x, 0.5, False), a)",
        "F.linear(x, a) * 0.5",
        misses=(
            "F.linear(x, a).relu()",
            "F.linear(x, a, a[:, 0])",
            "F.linear(x[:1], a)",
            "F.linear(x, a).transpose(0, 1)",
        ),
    )
    write.step(
        "z",
        "F.linear(z, b)",
        "F.linear(z, b) * 2",
        "z @ b.T / 4",
        misses=("F.linear(z, b, c)", "F.linear(z, b) * c", "F.linear(z, b[:1])", "F.linear(z, b) * 0"),
    )
    write.step("out", "y + z", "z + y", misses=("y - z", "y * z", "torch.add(y, z, alpha=3)", "y + z + z"))
    return ("lora_linear",)


def adapted_mlp(write):
    write.size(T=(4, 1, 3), H=(4, 9), N=(4, 17), R=(2, 1))
    write.given(x="T H", g="N H", u="N H", d="H N", a="R H", b="N R", frozen=write.pick("g u d", ""))
    update = " + F.linear(F.linear(x, a), b)"
    write.step("y", f"F.linear(x, g){update}", misses=(f"F.linear(x.flip(0), g){update}",))
    write.step("z", "F.linear(x, u)", f"F.linear(x, u){update} * 2", misses=("y", "F.linear(x * 2, u)"))
    write.step("h", "F.silu(y) * z", "z * F.gelu(y)", "F.silu(z) * y", misses=("F.silu(y) + z", "F.silu(y) * z * z"))
    write.step("out", "F.linear(h, d)", misses=("F.linear(h, d) + F.linear(h, d * 2)", "F.linear(h.T, d)"))
    return "gated_mlp", "lora_linear"


def log_probs(write):
    write.size(T=(4, 1, 3), B=(4, 1, 2), H=(4, 9), V=(4, 2, 37))
    write.given(x="B T H", w="V H", b="V", t=Integers("B T", "0", "V"), frozen=write.pick("w b", ""))
    write.step("z", "F.linear(x, w)", "F.linear(x, w, b)", misses=("F.linear(x, w) + b", "F.linear(x, w).mT"))
    write.step("z", "z", "z.float() / 0.7", "(z / 3).tanh() * 3", misses=("z * b", "z.transpose(0, 1)", "z * 0"))
    write.step("t", "t[..., None]", "t.unsqueeze(-1)", misses=("t[:1, :, None]", "torch.stack([t, t], -1)"))
    write.step(
        "out",
        "z.log_softmax(-1).gather(-1, t)",
        "torch.gather(F.log_softmax(z, 2), 2, t).squeeze(-1)",
        "z.gather(-1, t) - z.logsumexp(-1, True)",
        misses=(
            "z.log_softmax(1).gather(-1, t)",
            "z.log_softmax(-1).gather(0, t)",
            "z.gather(-1, t) + z.logsumexp(-1, True)",
        ),
    )
    return ("linear_log_probs_forward",)


PATTERNS = (adapter, adapted_mlp, log_probs)
