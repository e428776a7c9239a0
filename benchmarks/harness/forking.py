"""Start workers from a server that has done their imports, which can take as long as a compilation."""

import contextlib
import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import forkserver
from typing import Any

import torch

from opweld.benchmarks.harness.inductor_internals import COMPILER_MODULES

log = logging.getLogger("opweld")


def start_server(modules: Sequence[str]) -> None:
    """Returns at once, so that the caller can plan the run while the server imports."""
    forkserver.set_forkserver_preload([*COMPILER_MODULES, "opweld.benchmarks.harness.worker", *modules])
    environment = {
        # A process that has started CUDA cannot hand it to a fork. This way, asking for a GPU does not start it.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # The server must find the modules that this process does, and none in the working folder besides.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
        # A worker then sets its share, but newer releases of Inductor keep that to the thread that sets it.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with environment_with(environment):
        forkserver.ensure_running()


@functools.cache
def context_for(device: torch.device) -> Any:
    """The `multiprocessing` context whose processes can use the device."""
    forking = multiprocessing.get_context("forkserver")
    probe = forking.Process(target=_use, args=(device,))
    probe.start()
    probe.join()
    if probe.exitcode == 0:
        return forking
    log.warning("opweld bench: a forked process cannot use %s, so each one starts afresh, which is slower", device)
    return multiprocessing.get_context("spawn")


def lead_a_group() -> None:
    """In a worker: make signals reach the compilers that it starts, and make sure that it is never left suspended.

    The kernel ends a suspended group once its parent is gone. So the server must end with the process that started it,
    and not wait for its forks, each of which holds a descriptor that keeps it alive.
    """
    os.setpgid(0, 0)
    server = getattr(forkserver, "_forkserver", None)
    if descriptor := getattr(server, "_forkserver_alive_fd", None):
        os.close(descriptor)


@contextlib.contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """For the processes that are started in this block."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        replace_environment(before)


@contextlib.contextmanager
def hidden(package: str) -> Iterator[None]:
    """In this block a package seems not to be installed, unless it has been imported already."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def cache_variables(folder: str) -> dict[str, str]:
    """The environment in which Inductor and Triton keep all that they compile in this folder."""
    return {
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(folder, "inductor"),
        "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
    }


def _use(device: torch.device) -> None:
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        sys.exit(str(error))
