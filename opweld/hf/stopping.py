"""Has `generate()` learn one step late that it may stop, so that the host prepares a step while the GPU runs the last.

transformers has the means, and uses them on CUDA only in newer releases, for steps that it compiled itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from transformers.generation.utils import DeferredStopCheck


def deferred_stop_checks(is_ours: Callable[[Any], bool]) -> AbstractContextManager[Any]:
    """Applies to the caches that `is_ours` accepts. One that is returned could not take the step too many back."""
    is_supported = DeferredStopCheck.is_supported

    def supports(device: torch.device, cache: Any, cache_is_returned: bool, *args: Any, **kwargs: Any) -> bool:
        if is_ours(cache):
            return device.type == "cuda" and not cache_is_returned
        return is_supported(device, cache, cache_is_returned, *args, **kwargs)

    return mock.patch.object(DeferredStopCheck, "is_supported", staticmethod(supports))
