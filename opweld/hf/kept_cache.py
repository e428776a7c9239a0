"""The cache that a caller keeps between calls. It is transformers' own, unless its keys and values are quantised."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from opweld.fake_impls.kv_cache import STATIC
from opweld.functional.kv_cache import KVCache
from opweld.hf.interfaces.attention import Stored
from opweld.quantization.checkpoints.cache_scales import ATTRIBUTE

QUANTIZED_TENSORS = ("keys", "values", "key_scales", "value_scales")


def static_scales_of(config: PreTrainedConfig, layer: int, format: str) -> Tensor | None:
    """[2, 1 or heads], if the format needs them."""
    if format != STATIC:
        return None
    if not (scales := getattr(config.get_text_config(decoder=True), ATTRIBUTE, {}).get(str(layer))):
        raise ValueError(f"opweld: the cache {STATIC!r} needs a checkpoint's scales, and layer {layer} has none")
    return torch.tensor(scales, device="cpu")


def for_each_head(scales: Tensor | None, keys: Tensor) -> Tensor | None:
    return None if scales is None else scales.to(keys.device).expand(2, keys.shape[1]).contiguous()


def allocate(keys: Tensor, values: Tensor, capacity: int, format: str) -> KVCache:
    batch, heads, _, head_size = keys.shape
    return KVCache.allocate(batch, heads, capacity, head_size, format, value_size=values.shape[3], device=keys.device)


class KeptQuantizedLayer(DynamicLayer):
    """Codes and scales, which only `attn_implementation="opweld"` can read. `crop` leaves the scales longer."""

    static_scales: Tensor | None = None

    def __init__(self, format: str, static_scales: Tensor | None) -> None:
        super().__init__()
        self.format, self.static_scales = format, static_scales

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        past = self.get_seq_length()
        length = past + key_states.shape[2]
        cache = allocate(key_states, value_states, length, self.format)
        cache.static_scales = self.static_scales = for_each_head(self.static_scales, key_states)
        for name, tensor in zip(QUANTIZED_TENSORS, cache.tensors, strict=True) if past else ():
            tensor[:, :, :past] = getattr(self, name)[:, :, :past]
        start = torch.full((), past, device=key_states.device)
        cache.append(key_states, value_states, start)
        self.lazy_initialization(key_states, value_states)
        vars(self).update(zip(QUANTIZED_TENSORS, cache.tensors, strict=True))
        stored = Stored(cache, start + key_states.shape[2])
        return stored, stored

    def batch_select_indices(self, indices: Any) -> None:
        if self.get_seq_length():
            vars(self).update({name: getattr(self, name)[indices] for name in QUANTIZED_TENSORS})

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.get_seq_length():
            self.batch_select_indices(beam_idx.to(self.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.get_seq_length():
            self.batch_select_indices(torch.arange(len(vars(self)["keys"])).repeat_interleave(repeats))


class GenerationCache(DynamicCache):
    """A `DynamicCache` in one of opweld's quantised formats. A sliding window keeps every token."""

    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, format: str) -> None:
        super().__init__(config=config)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, DynamicLayer):
                self.layers[index] = KeptQuantizedLayer(format, static_scales_of(config, index, format))
        self.format = format

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "capacity" in state:  # Format version 1 has the layers of a `StepCache`.
            length = max(int(vars(layer).get("cumulative_length", 0)) for layer in state["layers"])
            state["layers"] = [layer.keep(layer.new_kept(), length) for layer in state["layers"]]
            del state["capacity"]
        vars(self).update(state)
