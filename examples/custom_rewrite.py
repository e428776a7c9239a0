"""An op of your own, `relu(x)²`, and a rewrite that swaps it into an unmodified model."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.fx import Node

import opweld
from opweld.extend import Match, Op, Rewrite, dtype, find, is_float, launch, number, register_call

BLOCK = 1024


def squared_relu(x: Tensor) -> Tensor:
    """The fake implementation, which gives the schema and allocates the output."""
    return x.new_empty(x.shape)


def reference(x: Tensor) -> Tensor:
    return x.relu().square()


@triton.jit
def kernel(out: tl.tensor, x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offs, offs < count).to(tl.float32)
    tl.store(out + offs, tl.where(values < 0, 0, values * values), offs < count)


def launcher(out: Tensor, x: Tensor) -> None:
    launch(kernel, triton.cdiv(x.numel(), BLOCK), x.device, out=out, x=x.contiguous(), count=x.numel(), BLOCK=BLOCK)


op = Op(squared_relu, reference, launcher, namespace="example")


@op.gradient(saves=("x",))
def gradient(call: Any, grad: Tensor) -> dict[str, Tensor]:
    return {"x": 2 * call.x.relu() * grad}


def match(anchor: Node, effects: object) -> Match | None:
    square = find(anchor, "square", "pow")
    if not square or (square.name == "pow" and number(square["exponent"]) != 2):
        return None
    relu = find(square.input, "relu")
    if not relu or not is_float(x := relu.input):
        return None
    return Match(
        results=[anchor],
        inputs=[x],
        build=lambda emit: [emit(op.overload, x)],
        dtype=dtype(x),
        features=(),
        profit=lambda setting: None,  # Or the reason why this site would not pay.
    )


register_call("relu", "input inplace=False")
opweld.register_rewrite(Rewrite("squared_relu", {"square", "pow"}, match))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.relu(self.up(x)) ** 2)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = MLP().to(device), torch.randn(100, 64, device=device)
    report = opweld.explain.on("sm_90")(model, x)
    print(report)
    assert report.fused["squared_relu"] == 1

    # The default policy fuses nothing on a CPU.
    compiled = torch.compile(model, backend="opweld", options={"opweld.policy": "always"} if x.is_cpu else None)
    results = [(y := each(x), torch.autograd.grad(y.sum(), model.up.weight)) for each in (compiled, model)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("The output and the gradient are eager's.")
