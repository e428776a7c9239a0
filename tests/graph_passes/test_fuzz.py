"""Hypothesis writes each pattern in many spellings, and spoils some. Whatever is fused, the results must be eager's."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.custom_ops.drawing import seeded
from tests.graph_passes.harness import Recorder, assert_same_behaviour, observe

# All sizes are equal, so that a step on the wrong axis still runs.
SIDE = 8
WHOLE, TABLE, ROW = (SIDE,) * 4, (SIDE, SIDE), (SIDE,)


class Writer:
    """Writes a program, a step to a line. It may spoil one step, by a near miss or by meddling with a result."""

    def __init__(self, data, steps=6):
        self.data, self.lines, self.results = data, [], []
        self.spoilt_step = self.pick(*range(steps)) if self.pick(True, True, False) else None
        self.is_spoilt = False

    def pick(self, *options):
        return options[self.data.draw(st.integers(0, len(options) - 1))]

    def step(self, name, *spellings, misses=()):
        spoils = len(self.lines) == self.spoilt_step
        misses_now = spoils and misses and self.pick(True, False)
        line = f"{name} = {self.pick(*(misses if misses_now else spellings))}"
        if spoils and not misses_now:
            line += "; " + self._meddle(name)
        self.is_spoilt |= spoils
        self.lines.append(line)

    def _meddle(self, name):
        victim = self.pick(name, "x", "w", *(line.partition(" ")[0] for line in self.lines))
        self.results.append("seen")
        return self.pick(
            f"seen = {victim}",
            f"seen = {victim}.transpose(0, -1)",
            f"seen = {victim} * 2",
            f"seen = {victim}.mul_(0.5)",
            f"seen = x + 1; {victim}[0] = 0.25",
            f"seen = x + 1; {victim}.transpose(0, -1)[1].add_(0.5)",
            f"seen = x + 1; {victim}.detach().mul_(0.5)",
            f"seen = x + 1; {victim} = {victim}.detach()",
            f"seen = x + 1; {victim} = {victim}.bfloat16().to({victim}.dtype)",
        )

    def source(self):
        body = [*self.lines, f"return {', '.join(['out', *self.results])}"]
        return "def program(x, y, z, w, b):\n" + "".join(f"    {line}\n" for line in body)


def rms_norm(write):
    write.step("h", "x", "x.float()", "x.to(torch.float32)", "(x + y).float()")
    write.step("s", "h.pow(2)", "h * h", "h ** 2", "torch.square(h)", misses=("h.pow(4)", "h.abs()", "(h * y).abs()"))
    write.step(
        "m",
        "s.mean(-1, keepdim=True)",
        "torch.mean(s, 3, True)",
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
    write.step(
        "out",
        "w * n.to(x.dtype)",
        "(n * w.float()).type_as(x)",
        "(n * (1 + w.float())).to(x.dtype)",
        "n.to(x.dtype)",
        misses=("w[:, None] * n", "n * (1 - w)", "n * w * w", "n * b", "n + w"),
    )
    return "norm"


def glu(write):
    gate, up = write.pick(("x", "y"), ("x.chunk(2, -1)[0]", "x[..., 4:]"), ("x[..., ::2]", "x[..., 1::2]"), ("x", "x"))
    write.step("g", gate, f"{gate}.clamp(max=0.7)", misses=(f"{gate}.clamp(-0.7, 0.7)",))
    write.step("u", up, f"{up}.clamp(-0.7, 0.7)", misses=(f"{up}.clamp(-0.2, 0.7)", f"{up}[:1]", f"{up}.float()"))
    write.step(
        "a",
        "F.silu(g)",
        "g * torch.sigmoid(g)",
        "F.gelu(g)",
        "F.gelu(g, approximate='tanh')",
        "g * (1.702 * g).sigmoid()",
        misses=(
            "g * u.sigmoid()",
            "F.relu(g)",
            "F.silu(g, inplace=True)",
            "g * (g + 1).sigmoid()",
            "F.silu(g.float())",
        ),
    )
    write.step(
        "out",
        "a * u",
        "u * a",
        "torch.mul(a, u)",
        "(u + 1) * a",
        misses=("a + u", "(1 - u) * a", "a * u.clamp(max=0.5)", "a * a"),
    )
    return "glu"


def rope(write):
    write.step("c", "b.cos()", "b.cos()[None, None]", misses=("w.cos()", "b.cos()[:, None, None]"))
    write.step("s", "b.sin()", "b.sin()[None, None]", misses=("w.sin()", "b.sin().T"))
    write.step(
        "p", "x[..., :4]", "x[..., 0:4]", "x.chunk(2, -1)[0]", misses=("x[..., 1:5]", "y[..., :4]", "x[..., ::2]")
    )
    write.step("q", "x[..., 4:]", "x[..., 4:8]", misses=("x[..., 3:7]", "y[..., 4:]", "x[..., 1::2]"))
    write.step(
        "r",
        "torch.cat((-q, p), dim=-1)",
        "torch.cat([q.neg(), p], 3)",
        misses=(
            "torch.cat((q, -p), -1)",
            "torch.cat((-p, q), -1)",
            "torch.stack((-q, p), -1).flatten(-2)",
            "torch.cat((-q, p), -2).view(x.shape)",
        ),
    )
    write.step(
        "out",
        "x * c + r * s",
        "s * r + c * x",
        "torch.add(x * c, r * s)",
        misses=("x * c - r * s", "y * c + r * s", "torch.add(x * c, r * s, alpha=2)", "x * s + r * c"),
    )
    return "rope"


def attention(write):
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
    return "attention"


@pytest.mark.parametrize("pattern", [rms_norm, glu, rope, attention])
def test_written_programs_behave_as_in_eager(pattern, randn):
    fired = []

    def check(data):
        write = Writer(data)
        kind, names = pattern(write), {"torch": torch, "F": F}
        hypothesis.note(write.source())
        exec(write.source(), names)
        dtype, grad = write.pick(torch.float32, torch.float32, torch.float16), write.pick(True, False)
        torch.manual_seed(0)
        inputs = [randn(*shape, dtype=dtype, grad=grad) for shape in (WHOLE, WHOLE, WHOLE, ROW, TABLE)]
        try:
            observe(names["program"], inputs)
        except (RuntimeError, IndexError):  # Such as a tensor overwritten that backward needs.
            hypothesis.reject()
        recorder = Recorder(functionalize=False)
        torch.compiler.reset()
        compiled = torch.compile(
            names["program"], backend=recorder, fullgraph=True, dynamic=write.pick(False, False, True)
        )
        assert_same_behaviour(compiled, names["program"], inputs, precision=dtype)
        if not write.is_spoilt:
            fired.append(kind in recorder.fused)

    seeded(pattern.__name__, 20, check)
    assert any(fired)
