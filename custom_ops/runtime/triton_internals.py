"""The private Triton APIs for launching, and for compiling for a GPU that is not there."""

import atexit
import functools
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton

from opweld.custom_ops.runtime.assembler import with_separate_descriptors
from opweld.custom_ops.runtime.features import Feature, Untested
from opweld.custom_ops.runtime.torch_internals import current_stream_handle

_KNOWN_RELEASES = ((3, 6), (3, 9))
# What the kernels were tuned and verified with, unless a launch says otherwise. Triton's default changes in 3.10.
_OPTIONS = {"enable_fp_fusion": True}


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
    return _repaired(lambda **more: kernel.warmup(grid=None, **{**_OPTIONS, **arguments, **more}))


def _repaired(compile_with: Callable[..., Any]) -> Any:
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


class Resources(NamedTuple):
    shared_memory: int
    registers: int
    spilled_bytes: int


def compile_offline(kernel: Any, arch: int, arguments: Mapping[str, Any]) -> Any:
    """Compile a kernel for `arch` (90 for sm_90), specialised just as a launch with these arguments would be."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import create_function_from_signature

    target, arguments = GPUTarget("cuda", arch, 32), {**_OPTIONS, **arguments}
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, dict(arguments), *bound)
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    code = source(kernel, signature, constants, attributes)
    return _repaired(lambda **more: triton.compile(code, target, options.__dict__ | more))


def resources_of(compiled: Any) -> Resources:
    """What one program of a compiled kernel occupies, by the assembler's own report."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptx, assembler = compiled.asm["ptx"], get_ptxas(compiled.metadata.target.arch)
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spilled = (int(re.findall(rf"(\d+) {what}", report)[0]) for what in ("registers", "bytes spill stores"))
    return Resources(compiled.metadata.shared, registers, spilled)
