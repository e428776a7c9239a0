"""Makes transformers' `save_pretrained` describe the weights that a model holds when it is saved.

It cannot be settled earlier. A layer does not know the models that it is part of, and a config may serve dense models
too.
"""

import copy
import functools
from typing import Any

from transformers import PreTrainedModel

from opweld.quantized_modules import PackedWeight

# It has no `quant_method`. transformers raises at that, whereas it passes over an unknown one and draws random weights.
SAVED_CONFIG = {"load_with": "opweld.load_quantized", "version": 1}


@functools.cache
def extend_save_pretrained() -> None:
    original = PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        config = model.config
        is_packed = any(isinstance(module, PackedWeight) for module in model.modules())
        # A dense model has the mark if it was built from the config of a saved one.
        if not is_packed and getattr(config, "quantization_config", None) != SAVED_CONFIG:
            return original(model, *arguments, **keywords)
        described = copy.deepcopy(config)
        if is_packed:
            described.quantization_config = dict(SAVED_CONFIG)
            keywords["save_original_format"] = (
                False  # or it would cut and join tensors as the dense checkpoint has them
            )
        else:
            del described.quantization_config
        model.config = described
        try:
            return original(model, *arguments, **keywords)
        finally:
            model.config = config

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]
