"""Compiling a kernel only as far as it takes to see that it suits a GPU."""

import re
from typing import NamedTuple
from unittest import mock

from triton.backends.nvidia.compiler import CUDABackend

from tests.custom_ops.compiling import compile_offline
from tests.custom_ops.races import leaves_barriers_valid, races_in

_INSTRUCTION = re.compile(r"(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)", re.MULTILINE)
_FLOAT_RESULT = re.compile(r"\b(?:add|sub|mul|fma|div|min|max|abs|neg|selp)[\w.]*\.f32\s+(%r\d+),")
_NARROW_STORE = re.compile(r"\bst\.[\w.:]*\.b(?:8|16)\s+\[[^]]*\], (%r\d+);")
_TENSOR_MEMORY_COLUMNS = 512
_assembled = set()


class Lowered(NamedTuple):
    shared_memory: int
    ttgir: str
    ptx: str
    tensor_memory: int
    """In columns. Only sm_100 has any."""


class _NothingNew(BaseException):
    pass


def lowered(kernel, arch, arguments):
    """The assembler takes a third of the time, so it sees only kernels with an instruction that is new to the GPU."""
    seen, to_llvm, assemble = {}, CUDABackend.make_llir, CUDABackend.make_cubin

    def note_ttgir(backend, module, *rest):
        seen["ttgir"] = str(module)
        return to_llvm(backend, module, *rest)

    def assemble_if_new(backend, ptx, metadata, *rest):
        seen.update(shared=metadata["shared"], ptx=ptx, columns=metadata["tmem_size"])
        used = {(arch, name) for name in _INSTRUCTION.findall(ptx)}
        if used <= _assembled:
            raise _NothingNew
        # Triton would now ask for debugging information, which no launch does, and on which the assembler can crash.
        with mock.patch.dict("os.environ", TRITON_DISABLE_LINE_INFO="1"):
            binary = assemble(backend, ptx, metadata, *rest)
        _assembled.update(used)
        return binary

    # Without optimisation the assembler still checks each instruction, and much sooner.
    with (
        mock.patch.multiple(CUDABackend, make_llir=note_ttgir, make_cubin=assemble_if_new),
        mock.patch.dict("os.environ", DISABLE_PTXAS_OPT="1"),
    ):
        try:
            compiled = compile_offline(kernel, arch, arguments)
        except _NothingNew:
            return Lowered(seen["shared"], seen["ttgir"], seen["ptx"], seen["columns"] or 0)
    metadata = compiled.metadata
    return Lowered(metadata.shared, compiled.asm["ttgir"], compiled.asm["ptx"], metadata.tmem_size or 0)


def stores_part_of_a_float(ptx):
    """Triton 3.6's assembler then stores the float's value, converted, where its low bits were meant."""
    return not set(_FLOAT_RESULT.findall(ptx)).isdisjoint(_NARROW_STORE.findall(ptx))


def assert_fit(launches, target):
    for kernel, _, _, arguments in launches:
        shared_memory, ttgir, ptx, tensor_memory = lowered(kernel, target.arch, arguments)
        assert shared_memory <= target.shared_memory, kernel.__name__
        assert tensor_memory <= _TENSOR_MEMORY_COLUMNS, kernel.__name__
        assert not races_in(ttgir) and not leaves_barriers_valid(ttgir), kernel.__name__
        assert not stores_part_of_a_float(ptx), kernel.__name__
