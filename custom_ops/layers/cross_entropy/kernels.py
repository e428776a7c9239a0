"""The cross-entropy of a slice of the classes, and its gradient. `products` is the linear layer's output there."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, tanh
from opweld.custom_ops.common.tiles import address_2d, load_float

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
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(target[0] + token * target[1])
    resumes = first_class + width < classes
    top, total = tl.load(lse + 2 * token, resumes, -INFINITY), tl.load(lse + 2 * token + 1, resumes, 0.0)
    logit_sums = tl.zeros((COLUMNS,), tl.float32)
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
    # The last step weighs distances from the maximum, which are rounded less than large logits would be.
    origin = tl.where(first_class == 0, top, 0.0)
    result = picked - origin
    if smoothing is not None:
        result = (1 - smoothing) * result + smoothing * (tl.sum(logit_sums) / classes - origin)
    result += tl.load(losses + token, resumes, 0.0)
    if first_class == 0:
        result = tl.where((label >= 0) & (label < classes), tl.log(total) - result, float("nan"))
        result = tl.where(label == ignore_index, 0.0, result)
    tl.debug_barrier()  # Every warp has read what one of them now overwrites.
    tl.store(lse + 2 * token, top)
    tl.store(lse + 2 * token + 1, total)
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
    probabilities = tl.exp(logits - tl.load(lse + 2 * token)) * (1 / tl.load(lse + 2 * token + 1))
    grads = (probabilities - wanted) * slopes * load_float(grad[0] + token * grad[1], counts)
    tl.store(address_2d(grad_products, token, columns), tl.where(counts, grads, 0.0), columns < width)
