"""The private Triton APIs for compiling and launching a kernel."""

import atexit
import functools
import hashlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import triton

from opweld.custom_ops.runtime.assembler import with_separate_descriptors
from opweld.custom_ops.runtime.features import Feature, Untested
from opweld.custom_ops.runtime.torch_internals import current_stream_handle

_KNOWN_RELEASES = ((3, 6), (3, 9))
# What the kernels were tuned and verified with, unless a launch says otherwise. Triton's default changes in 3.10.
OPTIONS = {"enable_fp_fusion": True}


def check_release() -> None:
    """For what can change under the same name: Gluon's meaning, and the order of a launcher's arguments."""
    oldest, newest = _KNOWN_RELEASES
    if not oldest <= tuple(map(int, triton.__version__.split(".")[:2])) <= newest:
        raise Untested(f"Triton {triton.__version__} is not a release that opweld knows")


QUICK_LAUNCH = Feature(
    "the quick launch of kernels",
    "they take Triton's public launch",
    check_release,
    "triton.compiler:CompiledKernel.run",
    "triton:knobs.runtime.launch_enter_hook",
)
REPAIRS_IN_CACHE = Feature(
    "the caching of repaired kernels",
    "each process assembles those again",
    "triton.runtime.cache:get_cache_manager",
)


def compile_for_launch(kernel: Any, arguments: Mapping[str, Any]) -> Any:
    """For the current device, or from Triton's caches."""
    return repaired(lambda **more: kernel.warmup(grid=None, **{**OPTIONS, **arguments, **more}))


def repaired(compile_with: Callable[..., Any]) -> Any:
    compiled = compile_with()
    return compile_with(ir_override=path) if (path := _file_of_repair(compiled)) else compiled


@functools.cache
def _file_of_repair(compiled: Any) -> str | None:
    ptx = compiled.asm.get("ptx", "")
    if (repaired := with_separate_descriptors(ptx)) == ptx:
        return None
    if not REPAIRS_IN_CACHE.is_on:
        with tempfile.NamedTemporaryFile("w", suffix=".ptx", delete=False) as file:
            file.write(repaired)
        atexit.register(Path(file.name).unlink, missing_ok=True)
        return file.name
    from triton.runtime.cache import get_cache_manager

    # Triton's caches know the file only by its path, so that depends on the text.
    return get_cache_manager(hashlib.sha256(repaired.encode()).hexdigest()).put(repaired, "repaired.ptx", binary=False)


def relauncher(compiled: Any, programs: int, device_index: int) -> Callable[..., None]:
    """Launches a compiled kernel on the current stream, given all its arguments by position."""
    run_with_hooks, settings = compiled[programs, 1, 1], triton.knobs.runtime
    if QUICK_LAUNCH.is_on:
        with QUICK_LAUNCH.attempt():
            function, metadata = compiled.function, compiled.packed_metadata
    if not QUICK_LAUNCH.is_on:
        return run_with_hooks
    run = compiled.run

    def relaunch(*values: Any) -> None:
        if getattr(settings.launch_enter_hook, "calls", True):  # A profiler is listening.
            run_with_hooks(*values)
        else:
            run(programs, 1, 1, current_stream_handle(device_index), function, metadata, None, None, None, *values)

    return relaunch
