"""The private Triton APIs for compiling and launching a kernel."""

import atexit
import ctypes
import functools
import hashlib
import inspect
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld.custom_ops.runtime.assembler import with_separate_descriptors
from opweld.custom_ops.runtime.driver import TENSOR_MAP_BYTES, Parameter, PreparedLaunch, Shape
from opweld.custom_ops.runtime.features import Feature, Untested

BufferOf = Callable[[Tensor], int]
"""Which of a call's buffers a tensor starts at."""

_KNOWN_RELEASES = ((3, 6), (3, 9))
# What the kernels were tuned and verified with, unless a launch says otherwise. Triton's default changes in 3.10.
OPTIONS = {"enable_fp_fusion": True}
_SCALARS: dict[str, Any] = {
    **dict.fromkeys(("i1", "u1"), ctypes.c_bool),
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
}
_NULL = bytes(8)
_ROUNDS, _TMA_TF32 = "round_f32_to_tf32", 11


def check_release() -> None:
    """For what can change under the same name: Gluon's meaning, and the layout of a kernel's parameters."""
    oldest, newest = _KNOWN_RELEASES
    if not oldest <= tuple(map(int, triton.__version__.split(".")[:2])) <= newest:
        raise Untested(f"Triton {triton.__version__} is not a release that opweld knows")


QUICK_LAUNCH = Feature(
    "the quick launch of kernels",
    "they take Triton's public launch",
    check_release,
    "triton.backends.nvidia.driver:make_tensordesc_arg",
    "triton:knobs.runtime.launch_enter_hook",
)
REPAIRS_IN_CACHE = Feature(
    "the caching of repaired kernels",
    "each process assembles those again",
    "triton.runtime.cache:get_cache_manager",
)


def compile_for_launch(kernel: Any, arguments: Mapping[str, Any]) -> Any:
    """For the current device, or from Triton's caches."""
    compiled = repaired(lambda **more: kernel.warmup(grid=None, **{**OPTIONS, **arguments, **more}))
    if not hasattr(TensorDescriptor, _ROUNDS):
        descriptors = (arguments[name] for name in kernel.arg_names if hasattr(arguments[name], "block_shape"))
        for descriptor, description in zip(descriptors, compiled.metadata.tensordesc_meta or (), strict=False):
            if hasattr(descriptor, _ROUNDS):
                description["elem_type"] = _TMA_TF32
    return compiled


def rounding_to_tf32(descriptor: TensorDescriptor) -> TensorDescriptor:
    """TMA then rounds float32 as it loads. A compiled kernel must always be given such a descriptor there, or never.

    Triton 3.6 has no such field, so its description of that kernel's tensor map is changed instead.
    """
    setattr(descriptor, _ROUNDS, True)
    return descriptor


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


def profiler_is_listening() -> bool:
    """One such as Proton, which sees only Triton's own launches."""
    return bool(getattr(triton.knobs.runtime.launch_enter_hook, "calls", True))


def prepared_launch(
    compiled: Any, programs: int, values: Sequence[Any], buffer_of: BufferOf, device_index: int
) -> PreparedLaunch | None:
    """For a kernel that has been launched with these values, unless it needs more than the usual of its launcher."""
    if QUICK_LAUNCH.is_on:
        with QUICK_LAUNCH.attempt():
            about = compiled.metadata
            if about.global_scratch_size or about.profile_scratch_size or getattr(about, "instrumentation_mode", ""):
                return None
            parameters = parameters_of(compiled, values, buffer_of, _tensor_map)
            if [len(parameter.data) for parameter in parameters] != parameter_sizes(compiled.asm["ptx"]):
                raise Untested(f"Triton lays out the parameters of {about.name} in an unknown way")
            shape = Shape(programs, 32 * about.num_warps, about.shared, about.launch_pdl)
            return PreparedLaunch(compiled.function, shape, parameters, device_index)
    return None


def parameters_of(
    compiled: Any, values: Sequence[Any], buffer_of: BufferOf, encode: Callable[[Any, Any], bytes]
) -> list[Parameter]:
    """Tuples are flattened and constants left out. Pointers to two kinds of scratch memory come last."""
    descriptions, parameters = iter(compiled.metadata.tensordesc_meta or ()), []
    for kind, value in _flattened(tuple(compiled.src.signature.values()), values):
        if kind.startswith("*"):
            parameters.append(Parameter(_NULL, buffer_of(value)))
        elif kind.startswith("tensordesc"):
            parameters.append(Parameter(encode(value, next(descriptions)), buffer_of(value.base)))
            parameters += (Parameter(bytes(ctypes.c_int32(size))) for size in value.shape)
            parameters += (Parameter(bytes(ctypes.c_int64(stride))) for stride in value.strides)
        elif kind != "constexpr":
            parameters.append(Parameter(bytes(_SCALARS[kind](value))))
    return [*parameters, Parameter(_NULL), Parameter(_NULL)]


def _flattened(kind: Any, value: Any) -> list[tuple[str, Any]]:
    """Not a closure, whose reference to itself would keep the call's tensors alive until Python next collects."""
    if not isinstance(kind, tuple):
        return [(kind, value)]
    return [leaf for pair in zip(kind, value, strict=True) for leaf in _flattened(*pair)]


def parameter_sizes(ptx: str) -> list[int]:
    declared = ptx.partition(".entry")[2].partition(")")[0]
    found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _tensor_map(descriptor: Any, description: Any) -> bytes:
    """As Triton encodes it, which works round faults of some drivers. It is all that follows its object's header."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
    holder = make_tensordesc_arg(descriptor, description, *unused)[0]
    data = ctypes.string_at(id(holder) + type(holder).__basicsize__ - TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
    if not data.startswith(bytes(ctypes.c_uint64(descriptor.base.data_ptr()))):
        raise Untested("Triton holds its tensor maps in an unknown way")
    return data
