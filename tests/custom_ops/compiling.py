"""Compiling for a GPU that is not there."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from opweld.custom_ops.runtime.triton_internals import OPTIONS, repaired


class Resources(NamedTuple):
    shared_memory: int
    registers: int
    spilled_bytes: int


def compile_offline(kernel: Any, arch: int, arguments: Mapping[str, Any]) -> Any:
    """Compile a kernel for `arch` (90 for sm_90), specialised just as a launch with these arguments would be."""
    target, arguments = GPUTarget("cuda", arch, 32), {**OPTIONS, **arguments}
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, dict(arguments), *bound)
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    code = source(kernel, signature, constants, attributes)
    return repaired(lambda **more: triton.compile(code, target, options.__dict__ | more))


@functools.lru_cache(1)
def report_on(compiled: Any) -> str:
    """The assembler's own."""
    ptx, assembler = compiled.asm["ptx"], get_ptxas(compiled.metadata.target.arch)
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def resources_of(compiled: Any) -> Resources:
    """What one program of a compiled kernel occupies."""
    report = report_on(compiled)
    registers, spilled = (int(re.findall(rf"(\d+) {what}", report)[0]) for what in ("registers", "bytes spill stores"))
    return Resources(compiled.metadata.shared, registers, spilled)
