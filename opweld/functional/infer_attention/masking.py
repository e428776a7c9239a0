"""From `sparse_mode`, `atten_mask` and `pse_shift` to the ops' band and mask."""

from typing import Any

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks

UNBOUNDED = 2**31 - 1
OPTIONAL_MASK, GIVEN_MASK, TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL, BAND = 0, 1, 2, 3, 4
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
# The causal triangle from which the original kernels cut their tiles' masks in modes 2 to 4.
_TEMPLATE_SIZE = 2048


def own_mask(checks: Checks, sparse_mode: int, atten_mask: Tensor | None) -> Tensor | None:
    """`atten_mask`, unless it is the template."""
    checks.between("sparse_mode", sparse_mode, OPTIONAL_MASK, BAND)
    checks.tensor("atten_mask", atten_mask, _MASK_DTYPES)
    if atten_mask is None:
        if sparse_mode == GIVEN_MASK:
            raise checks.refuse("atten_mask", None, f"given in sparse_mode {sparse_mode}")
        return None
    if sparse_mode <= GIVEN_MASK:
        return atten_mask
    if atten_mask.shape[-2:] != (_TEMPLATE_SIZE, _TEMPLATE_SIZE) or atten_mask.numel() != _TEMPLATE_SIZE**2:
        needed = f"None or the {_TEMPLATE_SIZE} x {_TEMPLATE_SIZE} template in sparse_mode {sparse_mode}"
        raise checks.refuse("atten_mask", f"of shape {list(atten_mask.shape)}", needed)
    return None


def band_options(
    checks: Checks, sparse_mode: int, has_mask: bool, pre_tokens: int, next_tokens: int, q_len: int, k_len: int
) -> dict[str, Any]:
    """The ops' arguments for the band. A reach that the mode has no use for must be one that would hide nothing."""
    causal = sparse_mode in (TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL)
    windowed = sparse_mode == BAND or (sparse_mode == OPTIONAL_MASK and has_mask and q_len > 1)
    farthest = max(q_len, k_len) - 1

    def window(name: str, reach: int, harmless: int) -> int:
        checks.not_negative(name, reach)
        if reach >= UNBOUNDED:
            return -1
        if not windowed and reach < harmless:
            needed = "left out: it applies in sparse_mode 4, and in mode 0 with a mask and more than one query"
            raise checks.refuse(name, reach, needed)
        return reach if windowed else -1

    return {
        "causal": causal,
        "bottom_right": sparse_mode >= BOTTOM_RIGHT_CAUSAL,
        "window_left": window("pre_tokens", pre_tokens, farthest),
        "window_right": window("next_tokens", next_tokens, 0 if causal else farthest),
    }


def dense_mask(
    checks: Checks, atten_mask: Tensor | None, pse_shift: Tensor | None, scores: tuple[int, int, int, int]
) -> Tensor | None:
    """One mask for the ops: boolean, or additive if there is a bias."""
    checks.tensor("pse_shift", pse_shift, shape=("B or 1", "N or 1", "queries", "keys"))
    bias = None if pse_shift is None else _cropped(checks, "pse_shift", pse_shift, scores)
    if atten_mask is None:
        return bias
    checks.between("atten_mask's number of dimensions", atten_mask.dim(), 2, 4)
    if atten_mask.dim() == 2:
        # Its rows are the queries, or the batch where each sequence has one query.
        atten_mask = atten_mask[:, None] if scores[2] == 1 else atten_mask[None]
    visible = _cropped(checks, "atten_mask", atten_mask[:, None] if atten_mask.dim() == 3 else atten_mask, scores) == 0
    return visible if bias is None else bias.where(visible, -torch.inf)


def _cropped(checks: Checks, name: str, mask: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
    """Callers pad masks for alignment."""
    batch, heads, q_len, k_len = scores
    mask_batch, mask_heads, rows, columns = mask.shape
    if mask_batch not in (1, batch) or mask_heads not in (1, heads) or 1 != rows < q_len or columns < k_len:
        needed = f"for 1 or {batch} sequences, 1 or {heads} heads, and at least {q_len} queries and {k_len} keys"
        raise checks.refuse(name, f"read as {list(mask.shape)}", needed)
    return mask[:, :, :q_len, :k_len]
