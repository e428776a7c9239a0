"""Clocks and profiles for a call that takes no arguments."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from opweld.benchmarks.reporting.results import Kernel

Call = Callable[[], object]

# Long enough to dwarf the clock's resolution, short enough that all contenders of a round meet the same clock speed.
SAMPLE_SECONDS = 0.02
PROFILED_CALLS = 3
# A GPU gives each process turns of a millisecond or more, and alone it answers in some microseconds.
_PROMPT_SECONDS, _PROMPT_ANSWERS, _LONGEST_BACKLOG_SECONDS = 5e-4, 20, 3.0


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def wall_seconds(call: Call, repeats: int, device: torch.device, waits: bool = True) -> float:
    """Mean time per call on the host's clock. Unless it `waits` for the device, that is the launch overhead alone."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if waits:
        synchronize(device)
    return (time.perf_counter() - start) / repeats


def wait_until_idle(device: torch.device) -> None:
    """Wait for the kernels that other processes had queued when they were suspended."""
    if device.type == "cpu":
        return
    probe, prompt, deadline = torch.empty(1, device=device), 0, time.monotonic() + _LONGEST_BACKLOG_SECONDS
    while prompt < _PROMPT_ANSWERS and time.monotonic() < deadline:
        prompt = prompt + 1 if wall_seconds(probe.zero_, 1, device) < _PROMPT_SECONDS else 0


def medians_in_turns(calls: Mapping[str, Call], clock: Callable[[Call], float], rounds: int) -> dict[str, float]:
    """The median of what `clock` gives for each call. A round that compiles and warms up goes first."""
    _, *samples = [{name: clock(call) for name, call in calls.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(seconds[name] for seconds in samples) for name in calls}


def device_seconds(call: Call, repeats: int, device: torch.device) -> float:
    """Mean time per call by the device's own clock."""
    if device.type == "cpu":
        return wall_seconds(call, repeats, device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # Keeps the device busy while the host launches the first timed call.
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def sample_device_seconds(call: Call, device: torch.device) -> float:
    """Time about `SAMPLE_SECONDS` of calls."""
    repeats = math.ceil(SAMPLE_SECONDS / device_seconds(call, 1, device))
    return device_seconds(call, repeats, device)


def waits_for_device(call: Call) -> bool:
    """Whether the call reads a result back to the host, which a CUDA graph cannot record."""
    torch.cuda.set_sync_debug_mode("error")  # An extension's warnings would not reach Python.
    try:
        call()
    except RuntimeError as error:
        if "called a synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def capture(call: Call, repeats: int) -> Call:
    """Record `repeats` calls in one CUDA graph, and return its replay."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # cuBLAS and cuDNN set up each stream on first use, which must not happen during capture.
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(repeats):
                call()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def profile_kernels(
    call: Call,
    device: torch.device,
    alone: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> list[Kernel]:
    """The kernels of a call (on a CPU, its operators), those that take longest first."""
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile, alone():
        wall_seconds(call, PROFILED_CALLS, device)
    kernels = [
        Kernel(
            name=event.key,
            seconds=(event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6 / PROFILED_CALLS,
            launches=event.count / PROFILED_CALLS,
        )
        for event in profile.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    ]
    return sorted(kernels, key=lambda kernel: kernel.seconds, reverse=True)
