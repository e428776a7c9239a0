"""The logits of the gates: partial products and sums of squares in one pass over the streams, and their totals."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import accumulate, awaited
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit
def _add_product(sums: tl.tensor, x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    if x.dtype == weights.dtype and x.dtype != tl.float32:
        sums = awaited(tl.dot(x, weights, sums))
    elif x.dtype == tl.bfloat16:
        # Two halves keep 16 bits of a wider weight, twice those of the results, and stay on the tensor cores.
        high = weights.to(tl.float32).to(tl.bfloat16)
        low = tl.where(tl.abs(weights) == INFINITY, 0.0, weights.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(x, high, tl.dot(x, low, sums))
    else:
        sums = accumulate(x.to(tl.float32), weights.to(tl.float32), "ieee", sums)
    return sums


@triton.jit(do_not_specialize=["token_count"])
def project(
    products: tl.tensor,
    squares: tl.tensor,
    flat: tl.tuple,
    weight: tl.tuple,
    token_count: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    LOGIT_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    LOGITS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`products` is [tokens, SPLITS, LOGIT_COUNT], and `squares` [tokens, SPLITS]."""
    split = tl.program_id(0) % SPLITS
    tokens = (tl.program_id(0) // SPLITS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    logits = tl.arange(0, LOGITS)[None, :]
    sums, squared = tl.zeros((TOKENS, LOGITS), tl.float32), tl.zeros((TOKENS, DEPTH), tl.float32)
    gdc_wait_and_launch(USE_GDC)
    for step in range(steps):
        channels = (split * steps + step).to(tl.int64) * DEPTH + tl.arange(0, DEPTH)
        across, down = channels[None, :], channels[:, None]
        x = tl.load(address_2d(flat, tokens, across), (tokens < token_count) & (across < width), 0.0)
        weights = tl.load(address_2d(weight, logits, down), (logits < LOGIT_COUNT) & (down < width), 0.0)
        sums = _add_product(sums, x, weights)
        squared += x.to(tl.float32) * x.to(tl.float32)
    rows = tokens * SPLITS + split
    tl.store(products + rows * LOGIT_COUNT + logits, sums, (tokens < token_count) & (logits < LOGIT_COUNT))
    tl.store(squares + rows, tl.sum(squared, 1, keep_dims=True), tokens < token_count)


@triton.jit
def logits_of(
    gating: tl.tuple,
    tokens: tl.tensor,
    logits: tl.tensor,
    inside: tl.tensor,
    GROUP: tl.constexpr,
    LOGIT_COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """The scaled and shifted logits of one group. `tokens` and `logits` broadcast to the shape of `inside`."""
    products, squares, base, scale, width, norm_eps = gating
    product, square = tl.zeros(inside.shape, tl.float32), tl.zeros(inside.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        rows = tokens * SPLITS + split
        product += tl.load(products + rows * LOGIT_COUNT + logits, inside, 0.0)
        square += tl.load(squares + rows + logits * 0, inside, 1.0)
    normed = product / tl.sqrt(square / width + norm_eps)
    return normed * tl.load(scale + GROUP).to(tl.float32) + load_float(base + logits + tokens * 0, inside)
