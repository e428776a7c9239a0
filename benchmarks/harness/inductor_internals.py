"""The private parts of Inductor that the benchmarks reach into."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden

COMPILER_MODULES = ("torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.codegen.triton")
"""What the first compilation would import. One that a release lacks is passed over."""

_CONFIG, _BENCHMARKER = "torch._inductor:config", "torch._inductor.runtime.benchmarking:benchmarker"
_SHARING_CORES = Feature(
    "sharing the cores between benchmarks", "each compiles on all", f"{_CONFIG}.compile_threads", on_request=True
)
_TUNING_ALONE = Feature(
    "tuning on an idle GPU", "tuned baselines are not run", f"{_BENCHMARKER}.benchmark_gpu", on_request=True
)


def set_compile_threads(threads: int) -> None:
    """Inductor reads its variable on import, which a forked process has behind it."""
    if _SHARING_CORES.is_on:
        pkgutil.resolve_name(_CONFIG).compile_threads = threads


@contextlib.contextmanager
def tuning_within(block: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Have Inductor time each candidate of a kernel in such a block. It compiles them outside."""

    def benchmark(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with block():
            return original(*args, **kwargs)

    _TUNING_ALONE.require()
    with overridden(pkgutil.resolve_name(_BENCHMARKER), "benchmark_gpu", benchmark):
        yield
