"""A cache during one round: the model reads all it is given, and only the accepted tokens are kept.

Keys and values are written at once, since those past the length are masked and later overwritten. A delta net's states
cannot be taken back, so they stay as they are, and the inputs are kept to be replayed.

These objects live only inside a round, so a compiled round leaves nothing behind in Python.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from opweld.functional.kv_cache import KVCache
from opweld.hf.cache import QuantizedLayer, StateLayer, StepCache
from opweld.hf.interfaces.attention import Stored


class _TentativeStates(LinearAttentionLayer):
    """It is also what the model takes for its recurrent state, and hands to the delta rule, which calls `attend`."""

    # Keeps a step of one token from updating the convolution's history in place.
    record_past = True

    def __init__(self, layer: StateLayer, convolution: nn.Conv1d) -> None:
        # The base class would allocate on the CPU, which rules CUDA graphs out.
        self.conv_states, self.has_previous_state = layer.conv_states, layer.has_previous_state
        self.history, self.state = layer.states
        self.convolution = convolution
        self.inputs: list[Tensor] = []
        self.operands: list[tuple[Tensor, ...]] = []

    @property
    def recurrent_states(self) -> Any:  # type: ignore[override]
        return {0: self}

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.inputs.append(conv_states)
        return torch.cat((self.history, *self.inputs), -1)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalizes: bool) -> tuple[Tensor, None]:
        """A later step of the round runs the earlier ones again, which costs less than storing a state."""
        self.operands.append((q, k, v, g, beta))
        self.normalizes = normalizes
        out, _ = torch.ops.opweld.recurrent_gated_delta_rule(*self.all_operands(), None, self.state, False, normalizes)
        return out if len(self.operands) == 1 else out[:, -q.shape[1] :], None

    def commit(self, steps: Tensor) -> None:
        weight = self.convolution.weight.squeeze(1)
        torch.ops.opweld.causal_conv1d_update(_joined(self.inputs, -1), self.history, weight, steps=steps)
        torch.ops.opweld.gated_delta_update(
            *self.all_operands(), self.state, steps=steps, use_qk_l2norm_in_kernel=self.normalizes
        )

    def all_operands(self) -> list[Tensor]:
        return [_joined(list(parts), 1) for parts in zip(*self.operands, strict=True)]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


class Tentative(Cache):
    """All layers share one length, which the caller keeps: their own counters would each take a launch to rewind.

    It is a scalar, or [B, 1] if each row has its own.
    """

    layers: list[Any]

    def __init__(self, cache: StepCache, convolutions: Mapping[int, nn.Conv1d], length: Tensor, mask: Tensor) -> None:
        layers = list(cache.layers)
        for index, convolution in convolutions.items():
            layers[index] = _TentativeStates(layers[index], convolution)
        super().__init__(layers)
        self.start = self.end = self.places = length
        self.mask = mask

    def open_step(self, tokens: int) -> None:
        self.start, self.end = self.end, self.end + tokens
        self.places = torch.arange(tokens, device=self.start.device) + self.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.mask.size(1), 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """None makes a model fail that would compute with one length for rows that have several."""
        return None if self.start.dim() else self.start

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx]
        if isinstance(layer, QuantizedLayer):
            stored = Stored(layer.codes(), self.end.squeeze(-1))
            stored.cache.append(key_states, value_states, self.start.squeeze(-1))
            return stored, stored
        if self.start.dim():
            KVCache(layer.keys, layer.values).append(key_states, value_states, self.start.squeeze(-1))
        else:
            layer.keys.index_copy_(2, self.places, key_states)
            layer.values.index_copy_(2, self.places, value_states)
        return layer.keys, layer.values

    def commit(self, steps: Tensor) -> None:
        """Keep the first `steps[b]` tokens that row b has read in this round."""
        for layer in self.layers:
            if isinstance(layer, _TentativeStates):
                layer.commit(steps)
