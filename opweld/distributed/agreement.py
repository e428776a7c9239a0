"""Ranks compare their arguments before they exchange rows. A mismatch there would hang, or read the wrong bytes.

Each rank's header has the same length whatever it was given: its terms, the rows that it has for each rank, and the
token-expert pairs in those. All ranks see all headers, so all reach the same verdict.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.distributed.collective_internals import all_gather, size_of
from opweld.fake_impls.checks import FLOATS
from opweld.graph_passes.compat.torch_internals import assert_on_device

_REFUSED = -1
_DIFFERENTIABLE = ("the tokens", "the routing weights", "the experts")


class Terms(NamedTuple):
    hidden: int
    top_k: int
    experts: int
    expert_width: int
    capacity: int
    """0 stands for None."""
    dtype: int
    routes_dtype: int
    gradients: int
    """Backward has collectives of its own, which every rank must take part in."""


def gradient_bits(*tensors: Tensor | None) -> int:
    """Which of `_DIFFERENTIABLE` need a gradient. All tensors after the first two are the experts'."""
    needs = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
    return needs[0] + 2 * needs[1] + 4 * any(needs[2:])


def _needing_gradients(bits: int) -> str:
    return " and ".join(name for place, name in enumerate(_DIFFERENTIABLE) if bits >> place & 1) or "nothing"


_WORDING: Sequence[tuple[str, Callable[[int], Any]]] = (
    ("the hidden size", int),
    ("the number of experts for each token", int),
    ("the number of experts in all", int),
    ("the experts' width", int),
    ("the capacity", lambda capacity: capacity or None),
    ("the tokens' dtype", FLOATS.__getitem__),
    ("the dtype in which routing weights are sent", FLOATS.__getitem__),
    ("what needs a gradient", _needing_gradients),
)
_TERM_COUNT, _CAPACITY = len(Terms._fields), Terms._fields.index("capacity")


def gather_headers(terms: Sequence[int], counts: Tensor, group_name: str, pairs: Tensor | None = None) -> Tensor:
    """Where nobody will read the pairs, the counts hold their place."""
    # Filled in on the device, since a copy from the host would wait for it, and could not be captured.
    filled = (counts.new_full((1,), term) for term in terms)
    return all_gather(torch.cat([*filled, counts, counts if pairs is None else pairs]), group_name)


def announce_refusal(device: torch.device, group_name: str) -> None:
    """Take part in the comparison, so that the other ranks stop too."""
    counts = torch.zeros(size_of(group_name), dtype=torch.int32, device=device)
    gather_headers([_REFUSED] * _TERM_COUNT, counts, group_name)


def agreed_counts(op: str, headers: Tensor) -> tuple[list[list[int]], list[list[int]]]:
    """The rows and the pairs that each rank has for each, read on the host. Raises unless the exchange can go ahead."""
    table = headers.tolist()
    if refusing := [rank for rank, header in enumerate(table) if header[0] == _REFUSED]:
        raise ValueError(f"opweld.{op}: rank {refusing[0]} refused its arguments, and its own error says why")
    for (subject, describe), values in zip(_WORDING, zip(*table, strict=True), strict=False):
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            sides = f"rank 0 has {describe(values[0])}, and rank {odd[0]} has {describe(values[odd[0]])}"
            raise ValueError(f"opweld.{op}: the ranks disagree on {subject}: {sides}")
    counts, capacity = [header[_TERM_COUNT : -len(table)] for header in table], table[0][_CAPACITY]
    most, source, target = max((count, -s, -t) for s, row in enumerate(counts) for t, count in enumerate(row))
    if 0 < capacity < most:
        raise RuntimeError(
            f"opweld.{op}: rank {-source} has {most} tokens for rank {-target}, but the capacity is {capacity}"
        )
    return counts, [header[-len(table) :] for header in table]


@torch.library.custom_op("opweld::once_agreed", mutates_args=())
def once_agreed(tensor: Tensor, headers: Tensor, op: str) -> Tensor:
    """A copy of `tensor`, if the headers agree. No compiler can move what reads the copy ahead of the check."""
    if headers.is_cpu:
        agreed_counts(op, headers)
    else:
        terms, counts = headers[:, :_TERM_COUNT], headers[:, _TERM_COUNT : -len(headers)]
        advice = "call it with capacity=None to learn more" if op.endswith("fused_moe") else "compare their arguments"
        assert_on_device((terms == terms[0]).all(), f"opweld.{op}: the ranks disagree; {advice}")
        overflow = f"opweld.{op}: a rank has more tokens for another than the capacity"
        assert_on_device((counts <= terms[0, _CAPACITY]).all(), overflow)
    return tensor.clone()


once_agreed.register_fake(lambda tensor, headers, op: torch.empty_like(tensor))
once_agreed.register_autograd(lambda ctx, grad: (grad, None, None))
