"""From `qk` to masked scores, in base 2. Forward and backward must agree on these to the bit.

`extent` is (q_len, k_len, min_diag, max_diag), the last two being the local window. A `mask` is a strided tensor
followed by the number of keys: inside the tuple Triton notes whether that is a multiple of 16, and only then reads the
mask in vectors. The Gluon kernels get one that all queries share, as for padded keys, without a stride for the queries,
and read one row of it. Triton would choose a bad layout for that. In a call without a local window, a dense mask has
one more member, whose presence tells the kernels that they need not compare positions. A bias that TMA has brought
comes as its tile alone, with that member or without.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LN_2, LOG2_E, tanh
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def apply_softcap(qk: tl.tensor, cap_scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The scores, short of a last positive factor that the caller folds into its exponential."""
    if cap_scale is not None:
        qk = tanh(qk * cap_scale, dtype != tl.float32)
    return qk


@triton.jit
def load_alibi(
    slopes: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    extent: tl.tuple,
    OWNS_KEYS: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor] | None:
    """The bias for each position of distance, and the row and the column of a point on the diagonal near `start`."""
    alibi = None
    if slopes is not None:
        q_len, k_len, _, _ = extent
        slope = load_float(address_2d(slopes, sequence, head), (q_len > 0) & (k_len > 0))
        diagonal = k_len - q_len if BOTTOM_RIGHT else 0
        row = start - diagonal if OWNS_KEYS else start
        alibi = slope * -LOG2_E, row, row + diagonal
    return alibi


@triton.jit
def add_alibi(scores: tl.tensor, alibi: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor) -> tl.tensor:
    """A row and a column are converted to float32 rather than a tile. Counted from nearby, they stay exact."""
    if alibi is not None:
        step, row, column = alibi
        scores = tl.fma(tl.abs((offs_n - column).to(tl.float32) - (offs_m - row).to(tl.float32)), step, scores)
    return scores


@triton.jit
def in_window(offs_m: tl.tensor, offs_n: tl.tensor, extent: tl.tuple) -> tl.tensor:
    _, k_len, min_diag, max_diag = extent
    return (offs_n >= offs_m + min_diag) & (offs_n <= tl.minimum(offs_m + max_diag, k_len - 1))


@triton.jit
def load_mask(
    mask: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    q_len: tl.tensor,
    OUTSIDE: tl.constexpr = 0,
) -> tl.tensor:
    if len(mask) <= 2:
        entries = mask[0]
    elif len(mask) == 5:
        entries = tl.load(address_3d(mask, batch, head, offs_n), offs_n < mask[4], OUTSIDE)
    else:
        entries = tl.load(address_4d(mask, batch, head, offs_m, offs_n), (offs_m < q_len) & (offs_n < mask[5]), OUTSIDE)
    return entries


@triton.jit
def _plain_hide(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.where(bias == -INFINITY, -INFINITY, scores) * LOG2_E


@interpreted_as(_plain_hide)
@triton.jit
def _hide(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """To base 2, with -inf wherever the bias is, even for a NaN, as under a boolean mask. A comparison would spill.

    A GPU's minimum passes over a NaN. Under any other bias that leaves 3e38, which overflows in base 2, and so still
    makes its row NaN. The product must be rounded: fused with the subtraction of a huge maximum, it would not give 0.
    """
    hidden = tl.minimum(scores, tl.fma(bias, 1e-37, 3e38))
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, 1.4426950408889634;", "=f,f", [hidden], tl.float32, True, 1)


@triton.jit
def apply_mask(
    scores: tl.tensor,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    shifts: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    extent: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Masks a block's scores. Also returns where the result still depends on the scores.

    A row that is masked wholly by a huge finite value comes out uniform in eager mode, because the addition absorbs
    the scores. The same addition is made here, and the row's shift then brings the sum back to where base 2 does not
    overflow and the log-sum-exp is not absorbed in its turn.
    """
    visible = in_window(offs_m, offs_n, extent)
    live = visible
    IS_BIAS: tl.constexpr = mask is not None and (len(mask) <= 2 or mask[0].dtype.element_ty.is_floating())
    if mask is not None:
        entries = load_mask(mask, batch, head, offs_m, offs_n, extent[0], -INFINITY if IS_BIAS else 0)
        if IS_BIAS:
            bias = entries.to(tl.float32)
            if mask_fill is not None:
                live = bias > mask_fill
                scores = tl.where(live, scores, 0.0)
            scores = _hide(scores * LN_2 + bias - shifts, bias)
        elif mask_fill is not None:
            live = entries != 0
            scores = tl.where(live, scores, (mask_fill - shifts) * LOG2_E)
        else:
            visible &= entries != 0
    if not (IS_BIAS and (len(mask) == 7 or len(mask) == 2)):  # Such a bias has hidden the keys past the end.
        scores = tl.where(visible, scores, -INFINITY)
    return scores, live
