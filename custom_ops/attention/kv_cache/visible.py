"""From a dense mask to the part of a cache that attention has to read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.flash.reference import needed_keys
from opweld.custom_ops.runtime.registration import composite
from opweld.fake_impls.checks import FLOATS, Checks
from opweld.fake_impls.flash import check_mask


@composite
def visible_range(mask: Tensor, k_len: int) -> tuple[Tensor, Tensor]:
    """The `starts` and `lengths` for `cache_attention` that enclose the keys which a 4-D mask shows."""
    checks = Checks("visible_range", mask.device)
    checks.tensor("mask", mask, (torch.bool, *FLOATS), ("batch", "heads", "queries", "keys"))
    check_mask(checks, mask, (*mask.shape[:3], k_len), None)
    needed = mask if mask.dtype == torch.bool else needed_keys(mask.float())
    keys = torch.arange(k_len, dtype=torch.int32, device=mask.device)
    return _by_sequence(keys, needed, k_len).amin(1), _by_sequence(keys + 1, needed, 0).amax(1)


def _by_sequence(values: Tensor, needed: Tensor, neutral: int) -> Tensor:
    flat = values.where(needed, neutral).flatten(1)
    return flat if flat.shape[1] else F.pad(flat, (0, 1), value=neutral)
