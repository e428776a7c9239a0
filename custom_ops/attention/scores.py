"""From products of q and k to masked scores, in base 2. Forward and backward must agree on these to the bit.

`extent` is (queries, keys, lowest, highest), the last two being the band. A `mask` is a strided tensor followed by the
number of keys: inside the tuple Triton notes whether that is a multiple of 16, and only then reads the mask in vectors.
"""

import triton
import triton.language as tl

from opweld.custom_ops.runtime.numerics import INFINITY, LN_2, LOG2_E, tanh
from opweld.custom_ops.runtime.tiles import address_4d


@triton.jit
def squash(products: tl.tensor, cap_scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The scores, short of a last positive factor that the caller folds into its exponential."""
    if cap_scale is not None:
        products = tanh(products * cap_scale, dtype != tl.float32)
    return products


@triton.jit
def in_band(rows: tl.tensor, columns: tl.tensor, extent: tl.tuple) -> tl.tensor:
    _, k_len, lowest, highest = extent
    return (columns >= rows + lowest) & (columns <= tl.minimum(rows + highest, k_len - 1))


@triton.jit
def load_mask(
    mask: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, q_len: tl.tensor
) -> tl.tensor:
    return tl.load(address_4d(mask, batch, head, rows, columns), (rows < q_len) & (columns < mask[5]), 0)


@triton.jit
def apply_mask(
    scores: tl.tensor,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    shifts: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    extent: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Mask an edge tile. Also returns where the result still depends on the scores.

    A row that is masked wholly by a huge finite value comes out uniform in eager mode, because the addition absorbs
    the scores. The same addition is made here, and the row's shift then brings the sum back to where base 2 does not
    overflow and the log-sum-exp is not absorbed in its turn.
    """
    visible = in_band(rows, columns, extent)
    live = visible
    if mask is not None:
        entries = load_mask(mask, batch, head, rows, columns, extent[0])
        if entries.dtype.is_floating():
            scores = (scores * LN_2 + entries.to(tl.float32) - shifts) * LOG2_E
        elif mask_fill is not None:
            live = entries != 0
            scores = tl.where(live, scores, (mask_fill - shifts) * LOG2_E)
        else:
            visible &= entries != 0
    return tl.where(visible, scores, -INFINITY), live
