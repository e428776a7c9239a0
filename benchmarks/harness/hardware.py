"""What the benchmarks need to know of the device they run on."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import statistics
from collections.abc import Iterator

import torch

from opweld.benchmarks.harness.timing import device_seconds, sample_device_seconds
from opweld.benchmarks.reporting.results import Machine

_PACKAGES = ("opweld", "torch", "triton", "transformers")
_COPY_BYTES = {"cuda": 2**31, "cpu": 2**26}
_MATMUL_SIDE = {"cuda": 8192, "cpu": 64}
# The dtype and torch's setting for each kind of arithmetic.
_ARITHMETIC = {"bf16": (torch.bfloat16, "ieee"), "tf32": (torch.float32, "tf32"), "fp32": (torch.float32, "ieee")}


def describe(device: torch.device) -> Machine:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    versions = {each: importlib.metadata.version(each) for each in _PACKAGES if importlib.util.find_spec(each)}
    return Machine(name, versions, _copy_rate(device), {kind: _matmul_rate(kind, device) for kind in _ARITHMETIC})


def arithmetic_of(dtype: torch.dtype, precision: str) -> str:
    """The ceiling for products of this dtype. All narrower ones are held against bfloat16's."""
    return next((kind for kind, own in _ARITHMETIC.items() if own == (dtype, precision)), "bf16")


@contextlib.contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    """Sets torch's precision for float32 products to "tf32" or "ieee"."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    if (before == "tf32") == (precision == "tf32"):  # torch refuses some queries once this has been set.
        yield
        return
    settings.fp32_precision = precision
    try:
        yield
    finally:
        settings.fp32_precision = before


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cache_bytes(device: torch.device) -> int:
    """The size of a GPU's L2 cache. On a CPU, where only the harness is being tried, caches are ignored."""
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def peak_bytes(device: torch.device) -> int:
    """The most memory in use since `torch.cuda.reset_peak_memory_stats`."""
    # A replayed CUDA graph allocates nothing: it works in a private pool, which the allocator counts as unused.
    held_by_graphs = sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != (0, 0)
    )
    return torch.cuda.max_memory_allocated(device) + held_by_graphs


def _copy_rate(device: torch.device) -> float:
    source = torch.randn(_COPY_BYTES[device.type] // 4, device=device)
    target = source.clone()
    seconds = statistics.median(device_seconds(lambda: target.copy_(source), 10, device) for _ in range(5))
    return 2 * source.nbytes / seconds


def _matmul_rate(kind: str, device: torch.device) -> float:
    (dtype, precision), side = _ARITHMETIC[kind], _MATMUL_SIDE[device.type]
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    with float32_precision(precision):
        seconds = statistics.median(sample_device_seconds(lambda: left @ right.T, device) for _ in range(5))
    return 2 * side**3 / seconds
