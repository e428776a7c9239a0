"""What each format of the weights saves, and what rounding to it costs in a model's predictions."""

import copy
import math
from typing import Any

from torch import Tensor

from opweld.benchmarks.accuracy.quality import Quality, predict, stored_bytes
from opweld.quantization.quantize import quantize
from opweld.quantized_modules import PackedWeight

FORMATS = ("dense", "int4", "int8", "fp8", "fp8-block128", "nvfp4", "mxfp4")


def measure_formats(model: Any, windows: Tensor) -> list[Quality]:
    if _packed_layers(model):
        raise ValueError("this rounds a dense model to each format, and the model is quantised already")
    return [_measure(model, format, windows) for format in FORMATS]


def _measure(dense: Any, format: str, windows: Tensor) -> Quality:
    """The dense predictions are made anew for each format: kept, they would take 0.4 GB a window or more."""
    shared = {id(parameter): parameter for parameter in dense.parameters()}
    model = dense if format == "dense" else quantize(copy.deepcopy(dense, shared), format)
    quality = Quality(format, _sizes(model))
    for window in windows:
        exact = predict(dense, window, use_cache=False)
        quality.add(window, exact if model is dense else predict(model, window, use_cache=False), exact)
    return quality


def _sizes(model: Any) -> dict[str, str]:
    packed = [layer.quantized for layer in _packed_layers(model)]
    weights = sum(math.prod(weight.shape) for weight in packed)
    bits = 8 * sum(weight.data.nbytes for weight in packed) / weights if packed else 16
    return {"Weights, MiB": f"{sum(map(stored_bytes, model.parameters())) / 2**20:,.2f}", "Bits": f"{bits:.2f}"}


def _packed_layers(model: Any) -> list[PackedWeight]:
    return [layer for layer in model.modules() if isinstance(layer, PackedWeight)]
