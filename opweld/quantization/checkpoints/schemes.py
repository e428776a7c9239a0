"""Where a checkpoint says how it is quantised, and who reads that."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from opweld.quantization.checkpoints import config_groups, floats, fp8, gptq_awq, modelopt
from opweld.quantization.checkpoints.files import Files
from opweld.quantization.checkpoints.matrix import Reader
from opweld.quantization.checkpoints.overrides import by_layer
from opweld.quantization.checkpoints.refusals import malformed, unsupported
from opweld.quantization.checkpoints.settings import Settings
from opweld.quantized_saving import SAVED_CONFIG

_METHODS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": partial(by_layer, gptq_awq.gptq),
    "awq": partial(by_layer, gptq_awq.awq),
    "auto-round": partial(by_layer, gptq_awq.auto_round),
    "compressed-tensors": config_groups.compressed_tensors,
    "modelopt": modelopt.modelopt,
    "fp8": partial(by_layer, fp8.fp8),
    "mxfp8": partial(by_layer, fp8.mxfp8),
    "mxfp4": floats.mxfp4,
}
# From before config.json had a place for the settings. Where there are both, it may have only some of them.
# The first method is that of a file which names none.
_OWN_FILES = {
    "quantize_config.json": ("gptq", "fp8"),
    "quant_config.json": ("awq",),
    "hf_quant_config.json": ("modelopt",),
}


def find_settings(files: Files, config: Any) -> dict[str, Any] | None:
    """None for a dense checkpoint."""
    settings = _object(config, "quantization_config") or _object(
        config.get_text_config(decoder=True), "quantization_config"
    )
    if not settings and (older := _object(config, "compression_config")):
        settings = {"quant_method": "compressed-tensors"} | older
    if "load_with" in settings:
        return settings
    if not settings and files.has_packed_weights():  # saved without `save_pretrained`'s mark
        return dict(SAVED_CONFIG)
    for file, methods in _OWN_FILES.items():
        if settings.get("quant_method", methods[0]) in methods and (own := files.json(file)):
            # config.json has its keys sorted, which loses the order in which `dynamic` tries its patterns.
            differing = {key: value for key, value in settings.items() if key not in own or own[key] != value}
            return {"quant_method": methods[0]} | own | differing
    return settings or None


def reader_for(values: Mapping[str, Any], ignore_keys: Collection[str] = ()) -> Reader:
    """Raises for what is not supported, before any tensor is fetched."""
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        raise unsupported("quant_method", "bitsandbytes", _METHODS)
    settings = Settings(values, ignore_keys)
    unnamed = "modelopt" if "quant_algo" in settings or "quantization" in settings else None
    return _METHODS[settings.choice("quant_method", _METHODS, unnamed)](settings)


def _object(config: Any, key: str) -> dict[str, Any]:
    value = getattr(config, key, None)
    if not isinstance(value, dict | None):
        raise malformed(key, value, "a JSON object")
    return value or {}
