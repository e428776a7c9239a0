"""Baselines for the norms."""

import importlib.util
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.layers.norm import reference


def _aten_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _liger_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # In place, backward would move as many bytes, and overwrite the gradient that the next call reads.
    weight_offset, in_place = 0.0, False
    return LigerRMSNormFunction.apply(x, weight, eps, weight_offset, "llama", in_place)


def _aten_layer_norm(x: Tensor, **settings: Any) -> Tensor:
    return F.layer_norm(x, **settings)


_LIGER: Lineup = {"Liger": as_is(_liger_rms_norm)} if importlib.util.find_spec("liger_kernel") else {}

LINEUPS: dict[str, Lineup] = {
    "rms_norm": {"ATen": as_is(_aten_rms_norm), "Inductor": under_inductor(reference.rms_norm), **_LIGER},
    "layer_norm": {"ATen": as_is(_aten_layer_norm), "Inductor": under_inductor(reference.layer_norm)},
}
