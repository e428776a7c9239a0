"""The scales with which a checkpoint rounds its KV cache to FP8.

They go into the model's configuration, from which its caches are made, and with which it is saved.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.quantization.checkpoints.outline import Outline

ATTRIBUTE = "kv_cache_scales"
"""For each layer's index, the scales of its keys and of its values: one each, or one for each head."""

_KEY = re.compile(
    r"(?P<attention>.+?)(?:\.[kv]_proj)?\.(?P<side>k|v|kv)_scale|(?P<old>.+)\.(?P<of>[kv])_proj\.output_scale"
)


def read_cache_scales(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], outline: Outline
) -> dict[str, list[list[float]]]:
    indices = {name: getattr(module, "layer_idx", None) for name, module in outline.model.named_modules()}
    found: dict[str, dict[str, Tensor]] = {}
    for key, scales in tensors.items():
        parts = _KEY.fullmatch(key)
        if parts and (index := indices.get(parts["attention"] or parts["old"])) is not None and not outline.target(key):
            if not (scales.float().isfinite() & (scales.float() > 0)).all():
                raise ValueError(f"{key} must be positive and finite")
            found.setdefault(str(index), {}).update(
                dict.fromkeys(parts["side"] or parts["of"], scales.float().flatten())
            )
    if found and not _is_fp8(settings):
        warnings.warn("opweld: the checkpoint's KV cache is not in FP8, so it stays in 16 bits", stacklevel=1)
        return {}
    whole = {index: (sides["k"], sides["v"]) for index, sides in found.items() if len(sides) == 2}
    return {index: torch.stack(torch.broadcast_tensors(*sides)).tolist() for index, sides in whole.items()}


def _is_fp8(settings: Mapping[str, Any]) -> bool:
    """AutoFP8's checkpoints have the scales, and no setting."""
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or "fp8"
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).lower() == "fp8"
