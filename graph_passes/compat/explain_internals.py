"""The private torch APIs with which explain traces a model and leaves nothing behind."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.compat.torch_internals import without_recompile_limit

SCRATCH = Feature(
    "the tidying up after explain",
    "explain ends with torch.compiler.reset()",
    "torch._dynamo:OptimizedModule",
    "torch._dynamo:reset_code",
    "torch._dynamo.convert_frame:input_codes.seen",
    "torch._dynamo.convert_frame:input_codes.seen_ids",
    "torch._dynamo.eval_frame:innermost_fn",
    "torch._dynamo.pgo:_CODE_STATE",
)
META_CONSTANTS = Feature(
    "explain's help with constants on the meta device",
    "a model that calls torch.tensor there must be explained on another device",
    "torch._dynamo.utils:run_node",
)


@contextmanager
def scratch_compilation() -> Iterator[None]:
    """Dynamo forgets the shapes it sees in this block, and the code it compiles for the first time."""
    if not SCRATCH.is_on:
        with without_recompile_limit(), ExitStack() as afterwards:
            afterwards.callback(torch.compiler.reset)
            yield
        return
    from torch._dynamo import convert_frame, pgo

    known_code = len(convert_frame.input_codes.seen)
    known_shapes, pgo._CODE_STATE = pgo._CODE_STATE, None
    try:
        with without_recompile_limit():
            yield
    finally:
        pgo._CODE_STATE = known_shapes
        tracker = convert_frame.input_codes
        for reference in tracker.seen[known_code:]:
            if code := reference():
                torch._dynamo.reset_code(code)
                tracker.seen_ids.discard(id(code))
        del tracker.seen[known_code:]


def fake_meta_constants() -> AbstractContextManager[None]:
    """On the meta device, `torch.tensor(0.0)` would come out of tracing as a real tensor among the fake ones."""
    if not META_CONSTANTS.is_on:
        return nullcontext()
    from torch._dynamo import utils

    def run_node(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if type(result) is not torch.Tensor or not result.is_meta:
            return result
        return torch.empty(result.shape, dtype=result.dtype, device="meta", requires_grad=result.requires_grad)

    return overridden(utils, "run_node", run_node)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What was given to `torch.compile`, if `model` came from there."""
    if not SCRATCH.is_on:
        return model
    if isinstance(model, torch._dynamo.OptimizedModule):
        return getattr(model, "_orig_mod", model)
    return torch._dynamo.eval_frame.innermost_fn(model)
