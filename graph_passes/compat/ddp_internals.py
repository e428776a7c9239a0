"""The private torch APIs with which a graph is rewritten whole under DistributedDataParallel.

Dynamo cuts a graph where DDP's buckets of parameters end, so that gradients are reduced while backward runs, and hands
the backend the pieces. A large weight fills a bucket, so every layer of experts would be cut between its projections.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature
from opweld.graph_passes.compat.backend_internals import ddp_splitter
from opweld.graph_passes.compat.torch_internals import Compiler

WHOLE_GRAPHS = Feature(
    "the rewriting of whole graphs under DistributedDataParallel",
    "a site that lies across two buckets is not fused",
    "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn",
)
# The one restart that a backend may ask for.
_Restart = WHOLE_GRAPHS.get("torch._dynamo.exc:TensorifyScalarRestartAnalysis")


def insist_on_whole_graph() -> None:
    """If the backend was given a piece, have Dynamo trace the frame again and leave it uncut."""
    splitter = ddp_splitter()
    if splitter is None:
        return
    with WHOLE_GRAPHS.attempt():
        buckets, _, _ = splitter.buckets, splitter.first_bucket_cap, splitter.bucket_bytes_cap
    if WHOLE_GRAPHS.is_on and len(buckets) > 1:
        splitter.as_it_was = copy.copy(splitter)
        splitter.first_bucket_cap = splitter.bucket_bytes_cap = math.inf
        raise _Restart


def compile_by_bucket(compiler: Compiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Make the cuts that `insist_on_whole_graph` put off, if it did."""
    splitter = getattr(ddp_splitter(), "as_it_was", None)
    if splitter is None:
        return compiler(module, inputs)
    splitter.backend_compile_fn = compiler
    return splitter.compile_fn(module, inputs)
