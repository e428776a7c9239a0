"""`opweld.explain`: what the backend would do to a model, without generating code."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from opweld.custom_ops.runtime.features import turned_off
from opweld.graph_passes.compat.backend_internals import confirm_tracing_for
from opweld.graph_passes.compat.ddp_internals import insist_on_whole_graph
from opweld.graph_passes.compat.explain_internals import fake_meta_constants, scratch_compilation, uncompiled
from opweld.graph_passes.compat.torch_internals import REWRITING
from opweld.graph_passes.driver import rehearse
from opweld.graph_passes.options import POLICIES, Options
from opweld.graph_passes.report import Report


class Explain:
    """Report what `torch.compile(model, backend="opweld")` would fuse in the call `model(*args, **kwargs)`.

    It generates no code and needs no GPU. The model runs once, unfused, on copies of its buffers and of the arguments.
    The outcome depends on the device, dtype, sizes and grad mode of the call, and on `OPWELD_POLICY`.

    Returns:
        A `Report`, which prints as tables of what is fused, and of why the rest is not.
    """

    def __call__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        return _report(Options.parse(), model, args, kwargs)

    def on(self, gpu: str | None = None, options: Mapping[str, Any] | None = None) -> Callable[..., Report]:
        """An `explain` for a `gpu` such as "sm_90", or for these `options` of `torch.compile`, or both.

        With a `gpu`, the model may be on any device, even meta, and `OPWELD_POLICY` is not read.
        """
        if gpu is None and options is not None:
            parsed = Options.parse(options=options)
        elif isinstance(gpu, str) and (named := re.fullmatch(r"sm_(\d\d?)(\d)[af]?", gpu)):
            parsed = Options.parse(options={"opweld.policy": POLICIES[0], **(options or {})})
            parsed = dataclasses.replace(parsed, previewed=(int(named[1]), int(named[2])))
        else:
            raise ValueError(f'the GPU is {gpu!r}, but must be an architecture, such as "sm_80" or "sm_90"')
        return lambda model, /, *args, **kwargs: _report(parsed, model, args, kwargs)


explain = Explain()


def _report(options: Options, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    if not callable(model):
        raise TypeError(f"explain needs a module or a function, got {type(model).__name__}")
    if not REWRITING.is_on:
        return Report(turned_off=turned_off())
    model, report = uncompiled(model), Report()

    def survey(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        confirm_tracing_for(survey)
        insist_on_whole_graph()
        rehearse(module, options, report)
        return module.forward

    survey.rewrite_options = lambda *_: options  # type: ignore[attr-defined]

    # Dynamo caches by code object. Entering through one of ours keeps the entry off the model's own.
    def call() -> Any:
        return model(*args, **kwargs)

    copies: dict[int, Any] = {}
    args = tuple(_copy(value, copies) for value in args)
    kwargs = {name: _copy(value, copies) for name, value in kwargs.items()}
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _spare_buffers(model, copies), torch.random.fork_rng(gpus), scratch_compilation(), fake_meta_constants():
        torch.compile(call, backend=survey, dynamic=False)()
    report.turned_off = turned_off()
    return report


class _CloneTensors(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that have a `grad_fn`, as those in a KV cache may."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().requires_grad_(args[0].requires_grad).clone()
        return func(*args, **(kwargs or {}))


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, torch.nn.Module):
        return value
    with contextlib.suppress(TypeError, copy.Error), _CloneTensors():  # a lock, say, is passed as it is
        return copy.deepcopy(value, copies)
    return value


@contextlib.contextmanager
def _spare_buffers(model: object, copies: dict[int, Any]) -> Iterator[None]:
    """Running statistics and built-in caches are buffers, which a forward pass updates."""
    owner = getattr(model, "__self__", model)
    with contextlib.ExitStack() as restore:
        for module in owner.modules() if isinstance(owner, torch.nn.Module) else ():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                restore.callback(setattr, module, name, buffer)
                setattr(module, name, _copy(buffer, copies))
        yield
