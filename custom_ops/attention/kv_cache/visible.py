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
    """The bounds that enclose the keys which a mask shows, so that `cache_attention` reads no others.

    Args:
        mask: Boolean, where True is seen, or additive. It is 4-D, and broadcasts to [B, heads, T, k_len].
        k_len: The cache's capacity.

    Returns:
        `(starts, lengths)`, each int32 with an entry for each of the mask's sequences.
    """
    checks = Checks("visible_range", mask.device)
    checks.tensor("mask", mask, (torch.bool, *FLOATS), ("batch", "heads", "queries", "keys"))
    check_mask(checks, mask, (*mask.shape[:3], k_len))
    needed = mask if mask.dtype == torch.bool else needed_keys(mask.float())
    keys = torch.arange(k_len, device=mask.device)
    return _by_sequence(keys, needed, k_len).amin(1), _by_sequence(keys + 1, needed, 0).amax(1)


def _by_sequence(values: Tensor, needed: Tensor, neutral: int) -> Tensor:
    """The cast comes last: in torch 2.11's GPU kernels, whatever involves a dynamic size is 64 bits wide until then."""
    flat = values.where(needed, neutral).flatten(1)
    return (flat if flat.shape[1] else F.pad(flat, (0, 1), value=neutral)).int()
