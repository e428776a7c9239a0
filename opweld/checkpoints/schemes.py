"""Where a checkpoint says how it is quantised, and who reads that."""

from collections.abc import Callable, Mapping
from typing import Any

from opweld.checkpoints import config_groups, floats, gptq_awq
from opweld.checkpoints.files import Files
from opweld.checkpoints.matrix import Reader
from opweld.checkpoints.refusals import check_choice

_METHODS: dict[str, Callable[[Mapping[str, Any]], Reader]] = {
    "gptq": gptq_awq.gptq,
    "awq": gptq_awq.awq,
    "auto-round": gptq_awq.auto_round,
    "compressed-tensors": config_groups.compressed_tensors,
    "modelopt": floats.modelopt,
    "fp8": floats.fp8,
    "mxfp4": floats.mxfp4,
}
# From before config.json had a place for the settings. Where there are both, it may have only some of them.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def find_settings(files: Files, config: Any) -> dict[str, Any] | None:
    """None for a dense checkpoint."""
    text = config.get_text_config(decoder=True)
    settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None) or {}
    if not settings and (older := getattr(config, "compression_config", None)):
        settings = {"quant_method": "compressed-tensors"} | older
    for file, method in _OWN_FILES.items():
        if settings.get("quant_method", method) == method and (own := files.json(file)):
            return {"quant_method": method} | own | settings
    return settings or None


def reader_for(settings: Mapping[str, Any]) -> Reader:
    """Raises for what is not supported, before any tensor is fetched."""
    method = settings.get("quant_method")
    if method is None and ("quant_algo" in settings or "quantization" in settings):
        method = "modelopt"
    elif settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    check_choice("quant_method", method, _METHODS)
    return _METHODS[str(method)](settings)
