"""Modules that hold a `QuantizedWeight`, and the entries that they make in a state dict."""

import json
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.weight_layout import parse_layout
from opweld.functional import products
from opweld.quantized_weight import QuantizedWeight


class Header(NamedTuple):
    """What packed bytes mean. It is saved as JSON in a uint8 tensor, since safetensors holds nothing but tensors."""

    layout: str
    outputs: int
    inputs: int
    reordered: bool

    def encode(self) -> Tensor:
        return torch.tensor(list(json.dumps(self._asdict()).encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def decode(tensor: Tensor) -> "Header":
        try:
            fields = json.loads(bytes(tensor.tolist()))
            parse_layout(fields["layout"])  # first, since a newer version may have other fields
            return Header(**fields)
        except (TypeError, KeyError, UnicodeDecodeError, json.JSONDecodeError) as error:
            raise ValueError(f"opweld: the header is damaged ({error})") from error


class InputOrder(nn.Module):
    """A module, because one that layers share stays shared when they are moved, and a buffer does not."""

    indices: Tensor

    def __init__(self, indices: Tensor) -> None:
        super().__init__()
        self.register_buffer("indices", indices, persistent=False)


class PackedWeight(nn.Module):
    """A frozen quantised matrix, or one for each expert, with its bias.

    With an `order`, column `k` of the weight meets input `order[..., k]`.
    """

    weight: Tensor
    bias: Any

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        nn.Module.__init__(self)  # not that of nn.Linear, which would allocate a dense weight
        self.hold(weight, bias, order)

    def hold(self, weight: QuantizedWeight, bias: Tensor | None, order: Tensor | None) -> None:
        checks, experts = Checks(type(self).__name__, weight.data.device), weight.shape[:-2]
        packed_shape = parse_layout(weight.layout).shape(weight.outputs, weight.inputs)
        checks.tensor("weight.data", weight.data, (torch.uint8,), (*experts, *packed_shape))
        checks.tensor("bias", bias, shape=(*experts, weight.outputs))
        input_order = _input_order(weight, order)
        self.layout, self.out_features, self.in_features = weight.layout, weight.outputs, weight.inputs
        # A parameter, since DistributedDataParallel sends every buffer at every step.
        self.weight = nn.Parameter(weight.data, requires_grad=False)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)
        self.input_order = input_order
        _prepare_saving()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _prepare_saving()

    @property
    def quantized(self) -> QuantizedWeight:
        """The `QuantizedWeight`, which shares this layer's bytes."""
        return QuantizedWeight(self.weight, self.layout, self.out_features, self.in_features)

    @property
    def order(self) -> Tensor | None:
        """The input that each column of the weight meets, or None for the identity."""
        return None if self.input_order is None else self.input_order.indices

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weight [..., outputs, inputs], for inputs in their own order."""
        dense = self.quantized.dequantize(dtype)
        return dense if self.order is None else dense.take_along_dim(self.order.argsort()[..., None, :], -1)

    def extra_repr(self) -> str:
        return f"{list(self.quantized.shape)}, layout={self.layout!r}, bias={self.bias is not None}"

    def _header(self) -> Header:
        return Header(self.layout, self.out_features, self.in_features, self.order is not None)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}header"] = self._header().encode()
        if self.order is not None:
            destination[f"{prefix}order"] = self.order.clone()  # safetensors refuses tensors that share memory

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reporting: Any) -> None:
        header, order = state_dict.pop(f"{prefix}header", None), state_dict.pop(f"{prefix}order", None)
        if (data := state_dict.get(f"{prefix}weight")) is not None:
            try:
                input_order = self._check_saved(data, header, order)
            except (ValueError, TypeError) as error:
                reporting[-1].append(f"{prefix}weight: {str(error).removeprefix('opweld: ')}")
                return
        super()._load_from_state_dict(state_dict, prefix, *reporting)
        if data is not None and not _same(self.order, order):  # replaced, not overwritten: others may share it
            self.input_order = input_order and input_order.to(self.weight.device)

    def _check_saved(self, data: Tensor, header: Tensor | None, order: Tensor | None) -> InputOrder | None:
        if header is None:
            raise ValueError(f"it has no header, so it is not a packed weight of the layout {self.layout!r}")
        saved, own = Header.decode(header), self._header()
        if saved._replace(reordered=own.reordered) != own:
            raise ValueError(f"it was saved with {saved}, but this layer has {own}")
        if saved.reordered != (order is not None):
            raise ValueError(f"its order is {'missing' if saved.reordered else 'unexpected'}")
        if (data.dtype, data.shape) != (torch.uint8, self.weight.shape):
            raise ValueError(f"it is {data.dtype} {list(data.shape)}, not uint8 {list(self.weight.shape)}")
        return _input_order(self.quantized, order)


class QuantizedLinear(PackedWeight, nn.Linear):
    """`nn.Linear` with a frozen `QuantizedWeight`, as `quantize` and `load_quantized` make it.

    It is a subclass, so that peft and the like find it.

    Args:
        weight: [outputs, inputs].
        bias: [outputs].
        order: A permutation, for act-order checkpoints: column k of the weight meets input `order[k]`.

    Attributes:
        weight: The packed bytes, as a frozen uint8 parameter. `requires_grad_(True)` on it, or on the whole model,
            raises.
        layout, in_features, out_features, bias: As given.
    """

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        if len(weight.shape) != 2:
            checks = Checks("QuantizedLinear", weight.data.device)
            raise checks.refuse("weight", f"of shape {list(weight.shape)}", "a matrix")
        super().__init__(weight, bias, order)

    @property
    def W_q(self) -> Tensor:
        """The packed weight. By this name, PEFT knows to call `dequantize` for DoRA."""
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.order is not None:
            if x.shape[-1] != self.in_features:  # the gather would hide a surplus
                needed = f"of shape [..., {self.in_features}]"
                raise Checks("QuantizedLinear", x.device).refuse("x", f"of shape {list(x.shape)}", needed)
            x = x.index_select(-1, self.order)
        return products.linear(x, self.quantized, self.bias)


class ScaledActivation(nn.Module):
    """AWQ's: an activation divided by the scales that the next layer's weight was multiplied by."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


def share_orders(model: nn.Module) -> None:
    """Give layers with equal orders one tensor, by which the backend sees that they gather the same input."""
    known: dict[tuple[Any, ...], InputOrder | None] = {}
    for layer in list(model.modules()):
        if isinstance(layer, QuantizedLinear) and layer.order is not None:
            layer.input_order = known.setdefault((layer.order.device, *layer.order.tolist()), layer.input_order)


def _prepare_saving() -> None:
    """Only where there is a packed weight, and a model of transformers that may hold it."""
    if "transformers.modeling_utils" in sys.modules:
        from opweld.quantized_saving import extend_save_pretrained

        extend_save_pretrained()


def _input_order(weight: QuantizedWeight, order: Tensor | None) -> InputOrder | None:
    if order is None:
        return None
    checks = Checks("QuantizedLinear", order.device)
    checks.tensor("order", order, INDICES, (*weight.shape[:-2], weight.inputs))
    identity = torch.arange(weight.inputs, device=order.device)
    if (order.sort().values != identity).any():
        raise checks.refuse("order", "something else", f"a permutation of the {weight.inputs} inputs")
    if (order == identity).all():
        return None
    return InputOrder(order.to(order.device if weight.data.is_meta else weight.data.device, torch.int64, copy=True))


def _same(own: Tensor | None, other: Tensor | None) -> bool:
    if own is None or other is None:
        return own is other
    return not own.is_meta and torch.equal(own, other.to(own))
