"""Compiling a kernel only as far as it takes to see that it suits a card."""

import re
from typing import NamedTuple
from unittest import mock

from triton.backends.nvidia.compiler import CUDABackend

from opweld.custom_ops.runtime.triton_internals import compile_offline

_INSTRUCTION = re.compile(r"(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)", re.MULTILINE)
_assembled = set()


class Lowered(NamedTuple):
    shared_memory: int
    ttgir: str


class _NothingNew(BaseException):
    pass


def lowered(kernel, capability, arguments):
    """The assembler takes a third of the time, so it sees only kernels with an instruction that is new to the card."""
    seen, to_llvm, assemble = {}, CUDABackend.make_llir, CUDABackend.make_cubin

    def note_ttgir(backend, module, *rest):
        seen["ttgir"] = str(module)
        return to_llvm(backend, module, *rest)

    def assemble_if_new(backend, ptx, metadata, *rest):
        seen["shared"], used = metadata["shared"], {(capability, name) for name in _INSTRUCTION.findall(ptx)}
        if used <= _assembled:
            raise _NothingNew
        binary = assemble(backend, ptx, metadata, *rest)
        _assembled.update(used)
        return binary

    # Without optimisation the assembler still checks each instruction, and much sooner.
    with (
        mock.patch.multiple(CUDABackend, make_llir=note_ttgir, make_cubin=assemble_if_new),
        mock.patch.dict("os.environ", DISABLE_PTXAS_OPT="1"),
    ):
        try:
            compiled = compile_offline(kernel, capability, arguments)
        except _NothingNew:
            return Lowered(seen["shared"], seen["ttgir"])
    return Lowered(compiled.metadata.shared, compiled.asm["ttgir"])
