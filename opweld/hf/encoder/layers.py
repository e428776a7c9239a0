"""One call of a model, whose own code runs on the padded batch and whose layers run on the packed tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.hf.encoder import attention
from opweld.hf.encoder.attention import MaskRequest, Unfit
from opweld.hf.encoder.packing import Packing
from opweld.hf.encoder.twin_internals import for_compiling, with_attention, with_forwards

RunLayer = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

# transformers hands these down to every layer. None reads them, and each new value would be compiled.
_NOT_FOR_LAYERS = ("num_items_in_batch", "output_hidden_states", "return_dict")
_PLAIN = (type(None), bool, int, float, str)


def run_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What is compiled. The weights are inputs of its graph, so equal layers share that."""
    return layer.forward(*args, **kwargs)


class PackedCall:
    def __init__(self, packing: Packing, run: RunLayer, by_kernel: bool, packed_for: int = 1) -> None:
        """The first `packed_for` calls of layers hand each other packed tokens, and later ones a padded batch.

        With 1, a layer depends on its arguments alone, and so can be run again for gradient checkpointing.
        """
        self._packing, self._run, self._by_kernel, self._packed_for = packing, run, by_kernel, packed_for
        self._configs = with_attention(attention.NAME)
        self._packed_arguments: dict[int, tuple[Tensor, Tensor]] = {}
        self._handed_on: Tensor | None = None
        self.calls = 0
        self.masks: set[MaskRequest] = set()

    def __call__(self, model: nn.Module, layers: Sequence[str], inputs: dict[str, Any]) -> Any:
        def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._layer(layer, args, kwargs)

        forwards: dict[str, Any] = {}
        for path in layers:
            *parents, last = path.split(".")
            table = forwards
            for name in parents:
                table = table.setdefault(name, {})
            table[last] = forward
        output = with_forwards(model, forwards, self._configs).forward(**inputs)
        if self._handed_on is not None:
            raise Unfit("it does not run the same layers in each call")
        return output

    def _layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or not isinstance(args[0], Tensor):
            raise Unfit(f"{type(layer).__name__} is not given its hidden states first")
        if self._handed_on is not None and args[0] is not self._handed_on:
            raise Unfit("it changes the hidden states between its layers")
        hidden = self._pack(args[0]) if self._handed_on is None else args[0]
        maybe_mark_dynamic(hidden, 1)
        args = (hidden, *map(self._argument, args[1:]))
        kwargs = {name: self._argument(value) for name, value in kwargs.items() if name not in _NOT_FOR_LAYERS}
        output = self._run(for_compiling(layer, self._configs), args, kwargs)

        hidden, *others = output if isinstance(output, tuple) else (output,)
        if any(other is not None for other in others):
            raise Unfit(f"{type(layer).__name__} returns more than its hidden states")
        self.calls += 1
        self._handed_on = hidden if self.calls < self._packed_for else None
        if self._handed_on is None:
            hidden = self._packing.unpack(hidden)
        return (hidden, *others) if isinstance(output, tuple) else hidden

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, MaskRequest):
            self.masks.add(value)
            return self._packing.attention(value.window, self._by_kernel)
        if type(value) in (tuple, list):
            return type(value)(map(self._argument, value))
        if not isinstance(value, Tensor):
            raise Unfit(f"its layers take a {type(value).__name__}")
        # What needs a gradient is packed anew, since a checkpoint's first run records none.
        if value.requires_grad or id(value) not in self._packed_arguments:
            self._packed_arguments[id(value)] = value, self._pack(value)
        return self._packed_arguments[id(value)][1]

    def _pack(self, tensor: Tensor) -> Tensor:
        if not self._packing.has_a_row_per_token(tensor):
            raise Unfit(
                "its layers take a position bias, a mask of its own, or another tensor with no row for each token"
            )
        packed = self._packing.pack(tensor)
        maybe_mark_dynamic(packed, 1)
        return packed
