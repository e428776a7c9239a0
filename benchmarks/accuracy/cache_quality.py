"""What each format of the KV cache saves, and what it costs in a model's predictions."""

from typing import Any

from torch import Tensor

from opweld.benchmarks.accuracy.quality import Quality, predict, stored_bytes
from opweld.fake_impls.kv_cache import FORMATS
from opweld.hf.cache import StepCache
from opweld.hf.interfaces import attention


def measure_formats(model: Any, windows: Tensor) -> list[Quality]:
    """Each window is one prefill. It reads every key and value back from the cache, as decoding does."""
    model.set_attn_implementation(attention.NAME)
    qualities = [Quality(format) for format in FORMATS]
    for window in windows:
        exact = None
        for quality in qualities:
            cache: Any = StepCache(model.config, len(window), quality.format)
            predicted = predict(model, window, past_key_values=cache)
            exact = predicted if exact is None else exact
            quality.add(window, predicted, exact)
            size = sum(stored_bytes(x[0, :, 0]) for layer in cache.layers for x in layer.tensors)
            quality.sizes = {"Bytes per token": f"{size:,}"}
    return qualities
