"""What a call's arguments ask for, and the zeros in its outputs."""

from typing import Any

import torch
from torch import Tensor

from opweld.hf.encoder.probe import Plan

_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
_HIDDEN_STATES = "output_hidden_states"
_IGNORED_LABEL = -100


def real_tokens(inputs: dict[str, Any]) -> Tensor | None:
    """[sequences, length], or None if the mask is anything but an entry for each token."""
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if tokens is None and isinstance(embeddings := inputs.get("inputs_embeds"), Tensor) and embeddings.numel():
        tokens = embeddings[..., 0]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.numel():
        return None
    if mask is None:
        return torch.ones_like(tokens, dtype=torch.bool).flatten(0, -2)
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
        return None
    return mask.to(tokens.device, torch.bool).flatten(0, -2)


def setting(inputs: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if inputs.get(name) is None else inputs[name]


def wants_hidden_states(inputs: dict[str, Any], config: Any) -> bool:
    """The newer releases take layers' indices too, of which 0 is one."""
    return setting(inputs, config, _HIDDEN_STATES) not in (None, False) or type(inputs.get(_HIDDEN_STATES)) is int


def obstacle_in(inputs: dict[str, Any], config: Any, plan: Plan) -> str | None:
    """Why this call cannot be packed. The probe has tried none of these."""
    if setting(inputs, config, "is_causal"):
        return "it has is_causal=True"
    if inputs.get("attention_mask") is None and plan.infers_mask:
        return "it has no attention_mask"
    if inputs.get("attention_mask") is None and inputs.get("position_ids") is not None:
        return "it has position_ids and no mask, which can stand for sequences that are packed already"
    for name, value in inputs.items():
        is_plain = isinstance(value, bool | int | float | str | None) or (isinstance(value, Tensor) and not value.dim())
        if is_plain or name in (*_BY_TOKEN, _HIDDEN_STATES):
            continue
        if not isinstance(value, Tensor) or not name.endswith(("label", "labels", "_positions")):
            return f"it has {name}"
        if plan.tags and not _labels_tokens(inputs, name):
            return f"the loss for {name} may read padded positions"
    return None


def labelled_tokens(inputs: dict[str, Any], plan: Plan, real: Tensor) -> Tensor | None:
    """Those that the loss reads."""
    if not (plan.tags and _labels_tokens(inputs, "labels")):
        return None
    return (inputs["labels"] != _IGNORED_LABEL).to(real.device).reshape_as(real)


def _labels_tokens(inputs: dict[str, Any], name: str) -> bool:
    tokens, labels = inputs.get("input_ids"), inputs.get(name)
    shape = inputs["inputs_embeds"].shape[:-1] if tokens is None else tokens.shape
    return name == "labels" and isinstance(labels, Tensor) and labels.shape == shape


def zero_padding(output: Any, real: Tensor) -> None:
    """Goes by name as well as by shape, since a pooled output may be as wide as the batch is long."""
    padded = ~real

    def zeroed(tensor: Any, rank: int, is_logits: bool = False) -> Any:
        if not isinstance(tensor, Tensor) or tensor.dim() != rank or tensor.shape[:2] != real.shape:
            return tensor
        # A vocabulary's logits are too large to copy. Hidden states may be the caller's own embeddings.
        fill = tensor.masked_fill_ if is_logits and not tensor.requires_grad else tensor.masked_fill
        return fill((padded if rank == 2 else padded[..., None]).to(tensor.device), 0)

    for name, value in list(output.items()):
        if name == "hidden_states" and isinstance(value, tuple):
            output[name] = tuple(zeroed(state, 3) for state in value)
        elif name in ("start_logits", "end_logits"):
            output[name] = zeroed(value, 2)
        elif name == "last_hidden_state" or name.endswith("logits"):
            output[name] = zeroed(value, 3, is_logits=name.endswith("logits"))
