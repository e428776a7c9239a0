"""The `mode` and `options` of `torch.compile`, split into ours and Inductor's."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opweld.graph_passes import policy as rules
from opweld.graph_passes.compat.inductor_internals import Inductor
from opweld.graph_passes.rewrites import kinds

POLICIES = ("profitable", "always")
_POLICY, _DISABLE, _SHARE, _PRECISION = (
    f"opweld.{name}" for name in ("policy", "disable", "share_layers", "precision")
)


@dataclass(frozen=True)
class Options:
    policy: str
    disabled: frozenset[str]
    inductor: Inductor
    previewed: rules.Capability | None = None
    """For `explain`: the GPU to decide for, wherever the tensors are."""
    shares_layers: bool = True
    precision: str | None = None

    def capability(self, device: torch.device) -> rules.Capability | None:
        return self.previewed or (torch.cuda.get_device_capability(device) if device.type == "cuda" else None)

    def unfit_hardware(self, device: torch.device) -> str | None:
        return rules.too_old(self.previewed) if self.previewed else rules.hardware(device)

    @classmethod
    def parse(cls, mode: str | None = None, options: Mapping[str, Any] | None = None) -> "Options":
        rest = dict(options or {})
        if _POLICY in rest:
            policy = _policy(rest.pop(_POLICY), _POLICY)
        else:
            policy = _policy(os.environ.get("OPWELD_POLICY") or POLICIES[0], "OPWELD_POLICY")
        disabled = _kinds(rest.pop(_DISABLE, ()))
        if not isinstance(shares_layers := rest.pop(_SHARE, True), bool):
            raise TypeError(f"{_SHARE} must be True or False, got {shares_layers!r}")
        if (precision := rest.pop(_PRECISION, None)) not in (None, "fp8"):
            raise ValueError(f"{_PRECISION} must be 'fp8' or None, got {precision!r}")
        for name in rest:
            if name.startswith("opweld"):
                known = f"{_POLICY!r}, {_DISABLE!r}, {_PRECISION!r} and {_SHARE!r}"
                raise ValueError(f"unknown option {name!r}: opweld's options are {known}")
        return cls(policy, disabled, Inductor(mode, rest), shares_layers=shares_layers, precision=precision)


def _policy(value: object, origin: str) -> str:
    if not isinstance(value, str) or value not in POLICIES:
        raise ValueError(f"{origin} must be {' or '.join(map(repr, POLICIES))}, got {value!r}")
    return value


def _kinds(value: object) -> frozenset[str]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if not isinstance(value, Iterable):
        raise TypeError(f"{_DISABLE} must be a list of kinds, got {value!r}")
    named = list(value)
    for kind in named:
        if kind not in kinds():
            raise ValueError(f"{_DISABLE} names the unknown kind {kind!r}: the kinds are {', '.join(kinds())}")
    return frozenset(named)
