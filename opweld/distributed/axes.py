"""Along which axes each op can be split over ranks, in a notation like einsum's.

Each tensor has a letter for each dimension, or a dot for one that is never split. Where an axis is split, an operand
without it is replicated, and a result without it is a partial sum. A capital stands for two halves that each run along
the small letter's axis, as the gate's and the other factor's rows do in w13.
"""

import string
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from torch import Tensor

Call = SimpleNamespace
"""An op's arguments by name."""


@dataclass(frozen=True)
class Axes:
    operands: Mapping[str, str]
    """The first that is already split along one of its axes decides. Those left out are replicated."""
    results: Mapping[str, str]
    even: str = ""
    """Axes that may be split only into equal parts."""
    followers: Collection[str] = ()
    """Operands that never decide."""
    private: Collection[str] = ()
    """Operands that are taken as the op's own forward left them."""
    once: Mapping[str, str] = field(default_factory=dict)
    """Addends and their gradients, with the axes along which only the first rank may count them."""
    ids: Mapping[str, str] = field(default_factory=dict)
    """Operands that hold positions along an axis, which each rank counts from its own first."""


def _leading(tensor: Tensor, whole: int) -> str:
    return string.ascii_lowercase[: tensor.dim() - whole] + "." * whole


def _broadcast(tensor: Tensor | None, axes: str, like: Tensor, like_axes: str) -> str:
    """The trailing `axes` that the tensor has, without those along which it is broadcast to `like`."""
    if tensor is None:
        return ""
    sized = zip(axes[len(axes) - tensor.dim() :], tensor.shape, strict=True)
    return "".join("." if axis == "." or size != like.shape[like_axes.index(axis)] else axis for axis, size in sized)


def _alike(axes: str, operands: str, results: str, parameters: str = "") -> Axes:
    """An op that treats each row by itself. The gradients of its `parameters` are sums over the rows."""
    summed = dict.fromkeys(parameters.split(), "")
    return Axes(dict.fromkeys(operands.split(), axes), dict.fromkeys(results.split(), axes) | summed)


def _rows(call: Call) -> str:
    return _leading(call.x, len(getattr(call, "normalized_shape", "1")))


def _rope(call: Call, q: str, k: str) -> Axes:
    table = _broadcast(call.cos, "bs.", getattr(call, q), "bhs.")
    return Axes({q: "bhs.", k: "bhs.", "cos": table, "sin": table}, {q: "bhs.", k: "bhs."})


def _attention(call: Call, k: str = "k", v: str = "v") -> Axes:
    def of(name: str, axes: str) -> str:
        return _broadcast(getattr(call, name, None), axes, call.q, "bh..")

    keys = "b..." if getattr(call, k).shape[1] == 1 else "bh.."
    operands = {"q": "bh..", k: keys, v: keys, "mask": of("mask", "bh.."), "summary": of("summary", "bh.")}
    operands |= {"sinks": "h", "alibi_slopes": of("alibi_slopes", "bh"), "noise": "bh."}
    # Only equal parts keep each query head with its key head.
    return Axes(operands, {"out": "bh..", "lse": "bh.", "shifted_lse": "bh."}, even="h")


def _attention_backward(call: Call, differentiated: str) -> Axes:
    forward = _attention(call)
    saved = {**forward.results, "grad_out": "bh..", "grad_lse": "bh."}
    gradients = {name: forward.operands[name] for name in differentiated.split()}
    return replace(forward, operands={**forward.operands, **saved}, results=gradients)


def _cache_attention(call: Call) -> Axes:
    if call.block_table is not None or call.format != "16-bit" or call.q_rope is not None:
        raise NotImplementedError("opweld.cache_attention takes DTensors only with a plain, unpaged 16-bit cache")
    forward = _attention(call, "k_cache", "v_cache")
    bounds = {name: _broadcast(getattr(call, name), "b", call.q, "bh..") for name in ("lengths", "starts", "q_lengths")}
    return replace(forward, operands={**forward.operands, **bounds}, results={"out": "bh..", "lse": "bh."})


def _experts(call: Call) -> Axes:
    """The weights come first, since they are the last thing to move."""
    rows = "w" if call.interleaved else "W"
    parameters = {"w13": f"e{rows}.", "w2": "e.w", "b13": f"e{rows}", "b2": "e."}
    tokens = dict.fromkeys(("x", "topk_weights", "topk_ids", "residual"), "t.")
    # Each rank's projection is in its own sorted order, and is good for nothing but that rank's backward.
    results = {"out": "t.", "projection": f"t{rows}"}
    return Axes(parameters | tokens, results, "ew", once={"b2": "w", "residual": "ew"}, ids={"topk_ids": "e"})


def _experts_backward(call: Call) -> Axes:
    """Split as forward was, so that the projection stays where it is."""
    forward = _experts(call)
    saved = {"grad": "t.", "projection": forward.results["projection"]}
    gradients = {name: forward.operands[name] for name in ("x", "topk_weights", "w13", "w2", "b13", "b2")}
    return replace(
        forward, operands={**forward.operands, **saved}, results=gradients, followers=saved, private=["projection"]
    )


RULES: dict[str, Callable[[Call], Axes]] = {
    "rms_norm": lambda call: _alike(_rows(call), "x", "out"),
    "layer_norm": lambda call: _alike(_rows(call), "x", "out"),
    "add_rms_norm": lambda call: _alike(_rows(call), "x residual", "out sum"),
    "add_layer_norm": lambda call: _alike(_rows(call), "x residual", "out sum"),
    "norm_backward": lambda call: _alike(_rows(call), "x grad grad_sum", "x", "weight bias"),
    "gated_rms_norm": lambda call: _alike(_rows(call), "x gate", "out"),
    "gated_rms_norm_backward": lambda call: _alike(_rows(call), "x gate grad", "x gate", "weight"),
    "gated_activation": lambda call: _alike(_leading(call.gate, 0), "gate up", "out"),
    "gated_activation_backward": lambda call: _alike(_leading(call.gate, 0), "gate up grad", "gate up"),
    "rope": lambda call: _rope(call, "q", "k"),
    "rope_backward": lambda call: _rope(call, "grad_q", "grad_k"),
    "summarize_mask": lambda call: Axes({"mask": "bh.."}, {"summary": "bh."}),
    "flash_attention": _attention,
    "flash_attention_backward": lambda call: _attention_backward(call, "q k v sinks"),
    "biased_attention_backward": lambda call: _attention_backward(call, "q k v sinks mask"),
    "cache_attention": _cache_attention,
    "moe_route": lambda call: _alike("t.", "logits ids", "weights ids"),
    "moe_route_backward": lambda call: _alike("t.", "logits ids grad_weights", "logits"),
    "fused_moe_forward": _experts,
    "fused_moe_step": lambda call: replace(_experts(call), results={"out": "t."}),
    "fused_moe_backward": _experts_backward,
}
