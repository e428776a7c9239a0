"""Train a layer of experts that are spread over the ranks, on GPUs if there are any and else on CPUs.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import opweld
import opweld.distributed

HIDDEN, WIDTH, EXPERTS_PER_RANK, TOP_K, MOST_TOKENS = 64, 32, 4, 2, 48


class Experts(nn.Module):
    """Every rank has the whole router, and its own experts."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS_PER_RANK * ranks, bias=False)
        self.w13 = nn.Parameter(torch.randn(EXPERTS_PER_RANK, 2 * WIDTH, HIDDEN) * HIDDEN**-0.5)
        self.w2 = nn.Parameter(torch.randn(EXPERTS_PER_RANK, HIDDEN, WIDTH) * WIDTH**-0.5)

    def forward(self, x: Tensor, capacity: int | None = None) -> Tensor:
        weights, ids = opweld.moe_topk_softmax(self.router(x), TOP_K)
        return opweld.distributed.fused_moe(x, self.w13, self.w2, weights, ids, capacity=capacity)


def train(device: torch.device) -> list[float]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    layer = Experts(ranks).to(device)
    dist.broadcast(layer.router.weight.data, 0)
    x = torch.randn(MOST_TOKENS // (rank + 1), HIDDEN, device=device)  # Ranks may hold different numbers of tokens.
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=1e-2), []
    for _ in range(20):
        loss = F.mse_loss(layer(x), x.sin()) / ranks
        optimizer.zero_grad()
        loss.backward()
        # An expert's gradient already covers the tokens of all ranks. The router's covers this rank's alone.
        dist.all_reduce(layer.router.weight.grad)
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item())

    # With a capacity every shape is fixed, so torch.compile(fullgraph=True) and CUDA graphs can take the layer.
    with torch.no_grad():
        torch.testing.assert_close(layer(x, capacity=MOST_TOKENS), layer(x))
    return losses


if __name__ == "__main__":
    on_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    # The timeout is how long the others wait for a rank that has died.
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(minutes=2))
    losses = train(device)
    if dist.get_rank() == 0:
        print(f"Loss on {dist.get_world_size()} ranks: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    dist.destroy_process_group()
