"""The cross-entropy of a slice of the classes, and its gradient. `products` is the linear layer's output there."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E, tanh
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.tiles import address_2d, load_float

_RUN_TIME_SIZES = ["first_class", "classes", "ignore_index"]


@triton.jit
def _logits_of(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and their derivatives. The approximate tanh would do for 16 bits, but the loss is float32."""
    logits, slopes = products * scale, scale
    if softcap is not None:
        capped = tanh(logits / softcap, False)
        logits, slopes = softcap * capped, scale * (1 - capped * capped)
    return logits, slopes


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def cross_entropy_forward(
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
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each token. Slices come from the last to the first, which finalizes the loss.

    Until then `lse` covers the slices so far, and `losses` holds what they take off the log-sum-exp.
    """
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(target[0] + token * target[1])
    resumes = first_class + width < classes
    row_max, row_sum = tl.load(lse + 2 * token, resumes, -INFINITY), tl.load(lse + 2 * token + 1, resumes, 0.0)
    logit_sums = tl.zeros((BLOCK_N,), tl.float32)
    for start_n in range(0, width, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        logits, _ = _logits_of(load_float(address_2d(products, token, offs_n), offs_n < width), scale, softcap)
        if smoothing is not None:
            logit_sums += logits
        logits = tl.where(offs_n < width, logits, -INFINITY)
        _, _, row_max, row_sum = online_softmax(logits, None, row_max, row_sum, LOG2_E, AXIS=None)

    column = label - first_class
    product = load_float(address_2d(products, token, column), (column >= 0) & (column < width))
    picked, _ = _logits_of(product, scale, softcap)
    # The last step weighs distances from the maximum, which are rounded less than large logits would be.
    origin = tl.where(first_class == 0, row_max, 0.0)
    result = picked - origin
    if smoothing is not None:
        result = (1 - smoothing) * result + smoothing * (tl.sum(logit_sums) / classes - origin)
    result += tl.load(losses + token, resumes, 0.0)
    if first_class == 0:
        result = tl.where((label >= 0) & (label < classes), tl.log(row_sum) - result, float("nan"))
        result = tl.where(label == ignore_index, 0.0, result)
    tl.debug_barrier()  # Every warp has read what one of them now overwrites.
    tl.store(lse + 2 * token, row_max)
    tl.store(lse + 2 * token + 1, row_sum)
    tl.store(losses + token, result)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def cross_entropy_backward(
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
    BLOCK_N: tl.constexpr,
) -> None:
    """`grad_products` may be `products` itself."""
    num_n_blocks = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // num_n_blocks).to(tl.int64)
    offs_n = tl.program_id(0) % num_n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    label = tl.load(target[0] + token * target[1])
    counts = (label >= 0) & (label < classes) & (label != ignore_index)
    values = load_float(address_2d(products, token, offs_n), (offs_n < width) & counts)
    logits, slopes = _logits_of(values, scale, softcap)
    wanted = (first_class + offs_n == label).to(tl.float32)
    if smoothing is not None:
        wanted = (1 - smoothing) * wanted + smoothing / classes
    p = tl.exp(logits - tl.load(lse + 2 * token)) * (1 / tl.load(lse + 2 * token + 1))
    grads = (p - wanted) * slopes * load_float(grad[0] + token * grad[1], counts)
    tl.store(address_2d(grad_products, token, offs_n), tl.where(counts, grads, 0.0), offs_n < width)
