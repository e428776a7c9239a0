"""Lets a thread that will end be the first to compile."""

import torch

from opweld.custom_ops.runtime.features import Feature

PASSING_THREADS = Feature("the preparation for compiling in another thread", "torch prepares itself there")
_fake_mode = PASSING_THREADS.get("torch._subclasses.fake_tensor:FakeTensorMode")


def prepare_for_other_threads() -> None:
    """With no GPU, torch makes up a device guard for the whole process, in the memory of the first thread to trace.

    Once that thread has ended, the next trace would crash.
    """
    if PASSING_THREADS.is_on and not torch.cuda.is_available():
        with _fake_mode():
            pass
