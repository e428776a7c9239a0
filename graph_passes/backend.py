"""`torch.compile(model, backend="opweld")`: rewrite the Dynamo graph, then hand it to Inductor."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.registration import OPS
from opweld.graph_passes import tied_gradient
from opweld.graph_passes.compat.backend_internals import ddp_splitter
from opweld.graph_passes.compat.cuda_graph_internals import reset_cuda_graphs
from opweld.graph_passes.compat.ddp_internals import compile_by_bucket, insist_on_whole_graph
from opweld.graph_passes.compat.inductor_internals import call_directly
from opweld.graph_passes.compat.random_internals import inputs_never_recomputed
from opweld.graph_passes.compat.scheduler_internals import keep_writes_after_reads
from opweld.graph_passes.compat.torch_internals import REWRITING, Compiler
from opweld.graph_passes.cudagraphs.lifting import compile_with_lifted_integers
from opweld.graph_passes.cudagraphs.stepping import compile_as_step
from opweld.graph_passes.driver import rewrite
from opweld.graph_passes.kernels_ahead import compile_kernels_ahead
from opweld.graph_passes.options import Options
from opweld.graph_passes.repeats.compiling import compile_in_pieces
from opweld.graph_passes.returned_logits import compile_without_their_gradient
from opweld.graph_passes.source_hash import source_hash

log = logging.getLogger("opweld")


class Backend:
    """Dynamo finds this through the `torch_dynamo_backends` entry point, and would reject a second registration."""

    __name__ = "opweld"
    rewrite_options = staticmethod(Options.parse)  # see `capture`

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,  # newer releases pass on the label given to torch.compile
    ) -> Callable[..., Any]:
        parsed = Options.parse(mode, options)
        if REWRITING.is_on:
            insist_on_whole_graph()
            log.info("rewrote %s:\n%s", name or "a graph", report := rewrite(module, parsed))
            if parsed.precision and not report.fused["fp8"]:
                for reason in {site.reason for site in report.declined if site.kind == "fp8"}:
                    _say_that_precision_is_idle(reason)
            compile_kernels_ahead(module.graph)
            tied_gradient.install()
        call_directly(op.overload for op in OPS)
        keep_writes_after_reads()
        # torch's caches key on the forward graph, which names our ops but not their backward formulas or layouts.
        tag = f"{torch.compiler.config.cache_key_tag}+opweld.{source_hash()}"
        with torch.compiler.config.patch(cache_key_tag=tag), inputs_never_recomputed():  # type: ignore[attr-defined]
            by_bucket = functools.partial(compile_by_bucket, functools.partial(_compile, parsed))
            return compile_without_their_gradient(by_bucket, module, example_inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        reset_cuda_graphs()


@functools.cache
def _say_that_precision_is_idle(reason: str) -> None:
    log.warning("opweld.precision leaves every layer of a graph as it is: %s", reason)


def _compile(options: Options, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    inductor = options.inductor
    if not REWRITING.is_on:
        return inductor.compile(module, inputs)
    divides = options.shares_layers and not inductor.needs_whole_graphs and ddp_splitter() is None
    divide = compile_in_pieces if divides else _compile_whole
    if not inductor.records_cuda_graphs:
        return divide(inductor.compile, module, inputs)
    if "cache" in options.disabled:
        return inductor.compile(module, inputs)
    return compile_with_lifted_integers(module, inputs, functools.partial(compile_as_step, inductor.compile, divide))


def _compile_whole(compiler: Compiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return compiler(module, inputs)


backend = Backend()
