"""The cross-entropy of a slice of the classes, and its gradient. `products` is the linear layer's output there."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E, tanh
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.dense.config import BOUND_STEP

_RUN_TIME_SIZES = ["first_class", "classes", "ignore_index"]
_BOUND_STEP, _HIGHEST = tl.constexpr(BOUND_STEP), tl.constexpr(2**31 - 1)


@triton.jit
def logits_of(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and their derivatives. The approximate tanh would do for 16 bits, but the loss is float32."""
    logits, slopes = products * scale, scale
    if softcap is not None:
        capped = tanh(logits / softcap, False)
        logits, slopes = softcap * capped, scale * (1 - capped * capped)
    return logits, slopes


@triton.jit
def _ranks_of(logits: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with NaN above them all, as `argmax` has it."""
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    return tl.where(logits == logits, bits ^ (bits >> 31 & _HIGHEST), _HIGHEST)


@triton.jit
def _counts(token: tl.tensor, label: tl.tensor, count: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    counts = token >= 0 if count is None else token < tl.load(count)
    return counts if ignore_index is None else counts & (label != ignore_index)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def cross_entropy_forward(
    losses: tl.tensor,
    entropy: tl.tensor,
    mean_logits: tl.tensor,
    top_class: tl.tensor,
    lse: tl.tensor,
    products: tl.tuple,
    target: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each token. Slices come from the last to the first, which finalizes the results.

    Until then `lse` covers the slices so far, `losses` holds what they take off the log-sum-exp, and `entropy` their
    distances from the maximum, weighted by their exponentials. `top_class` has its logit's rank in its high half.
    With an `entropy`, `losses` ends as the log-probability.
    """
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(target[0] + token * target[1])
    counts, resumes = _counts(token, label, count, ignore_index), first_class + width < classes
    row_max, row_sum = tl.load(lse + 2 * token, resumes, -INFINITY), tl.load(lse + 2 * token + 1, resumes, 0.0)
    logit_sums, top_rank, top_start = tl.zeros((BLOCK_N,), tl.float32), tl.full((), -_HIGHEST, tl.int32), 0
    distances = 0.0 if entropy is None else tl.load(entropy + token, resumes, 0.0)
    for start_n in range(0, tl.where(counts, width, 0), BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        logits, _ = logits_of(load_float(address_2d(products, token, offs_n), offs_n < width), scale, softcap)
        if smoothing is not None or entropy is not None:
            logit_sums += logits
        logits = tl.where(offs_n < width, logits, -INFINITY)
        p, alpha, new_max, new_sum = online_softmax(logits, None, row_max, row_sum, LOG2_E, AXIS=None)
        if entropy is not None:
            distances = tl.where(row_sum == 0, 0.0, alpha * (distances + row_sum * (row_max - new_max)))
            distances += tl.sum(tl.where(logits == -INFINITY, 0.0, p * (logits - new_max)))
            rank = tl.max(_ranks_of(logits))
            top_rank, top_start = tl.maximum(top_rank, rank), tl.where(rank > top_rank, start_n, top_start)
        row_max, row_sum = new_max, new_sum

    column = label - first_class
    product = load_float(address_2d(products, token, column), (column >= 0) & (column < width))
    picked, _ = logits_of(product, scale, softcap)
    # The last step weighs distances from the maximum, which are rounded less than large logits would be.
    origin = tl.where(first_class == 0, row_max, 0.0)
    result = picked - origin
    if smoothing is not None:
        result = (1 - smoothing) * result + smoothing * (tl.sum(logit_sums) / classes - origin)
    result += tl.load(losses + token, resumes, 0.0)
    if entropy is not None:
        offs = top_start + tl.arange(0, BLOCK_N)
        again, _ = logits_of(load_float(address_2d(products, token, offs), (offs < width) & counts), scale, softcap)
        first = tl.min(tl.where((_ranks_of(again) == top_rank) & (offs < width), first_class + offs, _HIGHEST))
        top = top_rank.to(tl.int64) << 32 | (_HIGHEST - first)
        top = tl.maximum(top, tl.load(top_class + token, resumes, top))
        mean = tl.sum(logit_sums) / classes + tl.load(mean_logits + token, resumes, 0.0)
    if first_class == 0:
        loss = tl.where((label >= 0) & (label < classes), tl.log(row_sum) - result, float("nan"))
        result = tl.where(counts, loss if entropy is None else -loss, 0.0)
        if entropy is not None:
            distances = tl.where(counts, tl.log(row_sum) - distances / row_sum, 0.0)
            top = tl.where(counts, _HIGHEST - (top & _HIGHEST), -1)
    tl.debug_barrier()  # Every warp has read what one of them now overwrites.
    tl.store(lse + 2 * token, row_max)
    tl.store(lse + 2 * token + 1, row_sum)
    tl.store(losses + token, result)
    if entropy is not None:
        tl.store(entropy + token, distances)
        tl.store(mean_logits + token, mean)
        tl.store(top_class + token, top)


@triton.jit(do_not_specialize=_RUN_TIME_SIZES)
def cross_entropy_backward(
    grad_products: tl.tuple,
    grad: tl.tuple,
    grad_entropy: tl.tuple,
    entropy: tl.tensor,
    lse: tl.tensor,
    products: tl.tuple,
    target: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """`grad_products` may be `products` itself. Past `count`, it clears only the rows that a bounded product reads."""
    num_n_blocks = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // num_n_blocks).to(tl.int64)
    offs_n = tl.program_id(0) % num_n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    label = tl.load(target[0] + token * target[1])
    counts, is_class = _counts(token, label, count, ignore_index), (label >= 0) & (label < classes)
    if grad_entropy is None:
        counts &= is_class
    if True if count is None else token < tl.maximum(tl.load(count), 1) + _BOUND_STEP:
        values = load_float(address_2d(products, token, offs_n), (offs_n < width) & counts)
        logits, slopes = logits_of(values, scale, softcap)
        wanted = (first_class + offs_n == label).to(tl.float32)
        if smoothing is not None:
            wanted = (1 - smoothing) * wanted + smoothing / classes
        distances, row_sum = logits - tl.load(lse + 2 * token), tl.load(lse + 2 * token + 1)
        p = tl.exp(distances) * (1 / row_sum)
        grads = (p - wanted) * load_float(grad[0] + token * grad[1], counts & is_class)
        if grad_entropy is not None:
            surprise = distances + (tl.load(entropy + token) - tl.log(row_sum))
            weight = load_float(grad_entropy[0] + token * grad_entropy[1], counts)
            grads -= tl.where(logits == -INFINITY, 0.0, p * surprise) * weight
        tl.store(address_2d(grad_products, token, offs_n), tl.where(counts, grads * slopes, 0.0), offs_n < width)
