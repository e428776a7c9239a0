"""Registration of the compressor. It is for inference, and has no gradients."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.compressor import launchers, reference
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import compressor as fake
from opweld.fake_impls.checks import absent

_MUTATES = ("state_cache",)

compressor_forward = Op(fake.compressor_forward, reference.compressor, launchers.compressor, _MUTATES)


def _with_some_state(x: Tensor, wkv: Tensor, wgate: Tensor, state_cache: Tensor | None, *rest: Any) -> Tensor:
    """Inductor in torch 2.11 fails on an op with one output when all that it could mutate is None."""
    return compressor_forward(x, wkv, wgate, absent(x) if state_cache is None else state_cache, *rest)


composite(_with_some_state, "compressor", torch.library.infer_schema(fake.compressor_forward, mutates_args=_MUTATES))
compressor = torch.ops.opweld.compressor.default
