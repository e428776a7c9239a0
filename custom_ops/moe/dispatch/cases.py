"""Test and benchmark cases of packing and reducing. The workloads are one rank's of eight, with its most tokens."""

from collections.abc import Callable
from functools import partial

import torch

from opweld.custom_ops.moe.dispatch import ops, reference
from opweld.custom_ops.moe.experts.cases import sample_ids
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal

RANKS = 8
# Experts, experts for each token, hidden width and tokens, in GPU MODE's all-to-all contest.
SHAPES = ((8, 2, 6144, 16), (64, 6, 2048, 32), (128, 4, 2880, 128), (128, 8, 4096, 256), (256, 8, 7168, 256))


def _sample_pack(draw: Draw) -> Arguments:
    """Many groups make the tile of tokens short, so that a few tokens fill several."""
    tokens, top_k, experts, groups = draw.choice(
        (5, 3, 12, 3), (9, 2, 300, 300), (0, 2, 4, 2), (1, 1, 31, 31), (4, 8, 4, 2)
    )
    return {
        "x": draw.floats((tokens, draw.choice(64, 1, 8200, 0))),
        "topk_weights": draw.floats((tokens, top_k), draw.choice(torch.float32, draw.dtype)),
        "topk_ids": sample_ids(draw, tokens, top_k, experts),
        "num_experts": experts,
        "groups": groups,
        "capacity": draw.choice(None, 2, tokens + 2),
    }


def _sample_reduce(draw: Draw) -> Arguments:
    tokens, top_k, width = draw.choice(4, 1, 0), draw.choice(3, 1, 10), draw.choice(64, 1, 1100, 0)
    slots = draw.floats((tokens * top_k,)).argsort().view(tokens, top_k) - draw.choice(0, 3)
    return {
        "rows": draw.floats((draw.choice(tokens * top_k + 2, 5, 0), width)),
        "slots": draw.lay_out(slots.to(draw.choice(torch.int32, torch.int64))),
        "weights": draw.choice(None, draw.floats((tokens, top_k), draw.choice(torch.float32, draw.dtype))),
    }


def pack_workload(device: torch.device, experts: int, top_k: int, width: int, tokens: int) -> Arguments:
    weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
    routed = {"x": normal(device, tokens, width).half(), "topk_weights": weights, "topk_ids": ids.int()}
    return routed | {"num_experts": experts, "groups": RANKS, "capacity": None, "zero_padding": False}


def reduce_workload(device: torch.device, experts: int, top_k: int, width: int, tokens: int) -> Arguments:
    sent = pack_workload(device, experts, top_k, width, tokens)
    routes, slots, _ = reference.plan(sent["topk_weights"], sent["topk_ids"], experts, RANKS, None)
    return {"rows": normal(device, routes.shape[0], width).half(), "slots": slots}


def _pack_cost(arguments: Arguments) -> Cost:
    """Rows of padding are not written, and not counted."""
    x, *routing = (arguments[name] for name in ("x", "topk_weights", "topk_ids", "num_experts", "groups", "capacity"))
    routes, slots, counts = reference.plan(*routing)
    return Cost(bytes_of(x, *routing, routes, slots, counts) + int(counts.sum()) * bytes_of(x[0]), 0)


def _reduce_cost(arguments: Arguments) -> Cost:
    rows, slots = arguments["rows"], arguments["slots"]
    return Cost(bytes_of(slots) + (int((slots >= 0).sum()) + len(slots)) * bytes_of(rows[0]), 0)


def _workloads(make: Callable[..., Arguments]) -> dict[str, Callable[[torch.device], Arguments]]:
    return {
        f"E{experts}-k{top_k}-H{width}-T{tokens}": partial(
            make, experts=experts, top_k=top_k, width=width, tokens=tokens
        )
        for experts, top_k, width, tokens in SHAPES
    }


CASES = (
    OpCase.of(ops.moe_pack, _sample_pack, _workloads(pack_workload), ("x", "topk_weights"), _pack_cost),
    OpCase.of(ops.moe_reduce, _sample_reduce, _workloads(reduce_workload), ("rows", "weights"), _reduce_cost),
)
