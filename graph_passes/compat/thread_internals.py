"""Lets a thread that will end be the first to compile."""

import functools
import threading

import torch

from opweld.custom_ops.runtime.features import Feature

PASSING_THREADS = Feature("the preparation for compiling in another thread", "torch prepares itself there")
_fake_mode = PASSING_THREADS.get("torch._subclasses.fake_tensor:FakeTensorMode")


@functools.cache
def prepare_for_other_threads() -> None:
    """With no GPU, torch makes up a device guard for the whole process, in the memory of the first thread to trace.

    Once that thread had ended, the next trace would crash. So the first is one that does not end.
    """
    if not PASSING_THREADS.is_on or torch.cuda.is_available():
        return
    has_traced = threading.Event()

    def trace(stays: bool) -> None:
        with PASSING_THREADS.attempt(), _fake_mode():
            pass
        has_traced.set()
        if stays:
            threading.Event().wait()

    if threading.current_thread() is threading.main_thread():
        trace(stays=False)
    else:
        threading.Thread(target=trace, args=(True,), name="opweld-guard", daemon=True).start()
        has_traced.wait()
