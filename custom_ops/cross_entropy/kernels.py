"""The cross-entropy of a slice of the classes, and its gradient. `products` is the linear layer's output there."""

import triton
import triton.language as tl

from opweld.custom_ops.runtime.numerics import INFINITY, tanh
from opweld.custom_ops.runtime.tiles import address_2d, load_float

_RUN_TIME_SIZES = ["first_class", "classes", "ignore_index"]


@triton.jit
def _logits_of(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and their derivatives. The approximate tanh would do for 16 bits, but the loss is float32."""
    logits, slopes = products * scale, scale
    if softcap is not None:
        squashed = tanh(logits / softcap, False)
        logits, slopes = softcap * squashed, scale * (1 - squashed * squashed)
    return logits, slopes


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def absorb_slice(
    losses: tl.tensor,
    lse: tl.tensor,
    products: tl.tuple,
    target: tl.tuple,
    width: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each token. Slices come from the last to the first, which concludes.

    Until then `lse` covers the slices so far, and `losses` holds what they take off the log-sum-exp.
    """
    token = tl.program_id(0)
    label = tl.load(target[0] + token.to(tl.int64) * target[1])
    resumes = first_class + width < classes
    top = tl.load(lse + token, resumes, -INFINITY)
    total, logit_sums = tl.full((), 1.0, tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        logits, _ = _logits_of(load_float(address_2d(products, token, columns), columns < width), scale, softcap)
        if smoothing is not None:
            logit_sums += logits
        logits = tl.where(columns < width, logits, -INFINITY)
        new_top = tl.maximum(top, tl.max(logits))
        base = tl.where(new_top == -INFINITY, 0.0, new_top)
        total = total * tl.exp(top - base) + tl.sum(tl.exp(logits - base))
        top = new_top

    column = label - first_class
    picked, _ = _logits_of(
        load_float(address_2d(products, token, column), (column >= 0) & (column < width)), scale, softcap
    )
    if smoothing is not None:
        picked = (1 - smoothing) * picked + smoothing / classes * tl.sum(logit_sums)
    picked += tl.load(losses + token, resumes, 0.0)
    result = picked
    if first_class == 0:
        result = tl.where((label >= 0) & (label < classes), top - picked + tl.log(total), float("nan"))
        result = tl.where(label == ignore_index, 0.0, result)
    tl.debug_barrier()  # Every warp has read what one of them now overwrites.
    tl.store(lse + token, top + tl.log(total))
    tl.store(losses + token, result)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def slice_gradient(
    grad_products: tl.tuple,
    grad: tl.tuple,
    lse: tl.tensor,
    products: tl.tuple,
    target: tl.tuple,
    width: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """`grad_products` may be `products` itself."""
    chunks = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // chunks).to(tl.int64)
    columns = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)
    label = tl.load(target[0] + token * target[1])
    counts = (label >= 0) & (label < classes) & (label != ignore_index)
    values = load_float(address_2d(products, token, columns), (columns < width) & counts)
    logits, slopes = _logits_of(values, scale, softcap)
    wanted = (first_class + columns == label).to(tl.float32)
    if smoothing is not None:
        wanted = (1 - smoothing) * wanted + smoothing / classes
    grads = (tl.exp(logits - tl.load(lse + token)) - wanted) * slopes * load_float(grad[0] + token * grad[1], counts)
    tl.store(address_2d(grad_products, token, columns), tl.where(counts, grads, 0.0), columns < width)
