"""Compiles the kernels of calls that are still to come, side by side, and beside whatever the caller does next.

A launcher is run on meta tensors, so nothing is allocated or launched. A wrong guess of a call costs only the work.
"""

import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from opweld.custom_ops.runtime.devices import bind_context, standing_in_for
from opweld.custom_ops.runtime.launch import Launch, compilations, intercepted_launches
from opweld.custom_ops.runtime.registration import Op
from opweld.custom_ops.runtime.triton_internals import compile_for_launch

_MOST_THREADS = 8

log = logging.getLogger("opweld")


def compile_ahead(op: Op, arguments: Sequence[Any], device: torch.device) -> None:
    """`arguments` are all of the call's, with meta tensors for those on the device."""
    launches: list[Launch] = []
    try:
        with standing_in_for(device), intercepted_launches(launches.append):
            op.launcher(op.fake(*arguments), *arguments)
    except Exception:  # The real call will raise whatever is wrong with it.
        log.debug("could not foresee the kernels of %s", op.name, exc_info=True)
    if launches and device.type == "cuda":
        triton.runtime.driver.active.get_current_device()  # Triton sets its driver up without a lock.
    for launch in launches:
        compilations.setdefault(id(launch.kernel), []).append(_threads(os.getpid()).submit(_load, launch, device))


def _load(launch: Launch, device: torch.device) -> None:
    """An error stays in the future, since the real launch meets it again."""
    bind_context(device)
    with torch.cuda.device(device):
        compile_for_launch(launch.kernel, launch.arguments)[launch.programs, 1, 1]  # This builds its launcher too.


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), thread_name_prefix="opweld-compile")
