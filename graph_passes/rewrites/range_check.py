"""torch fails an assertion at an index out of range. Our ops only stay in bounds, so their rewrites add it back."""

from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import assert_on_device
from opweld.graph_passes.matching.emitter import Emitter


def assert_in_range(
    emit: Emitter, indices: Node, stop: Node | int, what: str, *, start: int = 0, among: Node | None = None
) -> None:
    """Only the indices where `among` is true count, if it is given."""
    is_stray = emit("logical_or", emit("lt", indices, start), emit("ge", indices, stop))
    if among is not None:
        is_stray = emit("logical_and", is_stray, among)
    emit.keep(emit(assert_on_device, emit("logical_not", emit("any", is_stray)), f"{what} is out of range"))
