"""The KL divergence between two output layers, a slice of the classes at a time.

It is `sum(p * (log p - log q))`, where p is the teacher's softmax unless it is reversed.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.cross_entropy import config
from opweld.custom_ops.gemm.cross_entropy.kernels import logits_of
from opweld.custom_ops.gemm.cross_entropy.products import Head
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.fake_impls.checks import empty
from opweld.fake_impls.cross_entropy import slice_width


@triton.jit(do_not_specialize=["first_class"])
def divergence_forward(
    divergences: tl.tensor,
    lse: tl.tensor,
    of_p: tl.tuple,
    of_q: tl.tuple,
    width: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    scale: tl.tensor,
    p_softcap: tl.tensor,
    q_softcap: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each token. Until the last slice, `divergences` holds the gaps between the logits.

    Each is measured from the two maxima, and weighted by p's exponential.
    """
    token, resumes = tl.program_id(0).to(tl.int64), first_class > 0
    state = lse + 4 * token
    p_max, p_sum = tl.load(state, resumes, -INFINITY), tl.load(state + 1, resumes, 0.0)
    q_max, q_sum = tl.load(state + 2, resumes, -INFINITY), tl.load(state + 3, resumes, 0.0)
    gaps = tl.load(divergences + token, resumes, 0.0)
    for start_n in range(0, width, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask = offs_n < width
        p_logits = tl.where(
            mask, logits_of(load_float(address_2d(of_p, token, offs_n), mask), scale, p_softcap)[0], -INFINITY
        )
        q_logits = tl.where(
            mask, logits_of(load_float(address_2d(of_q, token, offs_n), mask), scale, q_softcap)[0], -INFINITY
        )
        weights, alpha, new_p_max, new_p_sum = online_softmax(p_logits, None, p_max, p_sum, LOG2_E, AXIS=None)
        _, _, new_q_max, q_sum = online_softmax(q_logits, None, q_max, q_sum, LOG2_E, AXIS=None)
        moved = tl.where(p_sum == 0, 0.0, alpha * (gaps + p_sum * ((p_max - new_p_max) - (q_max - new_q_max))))
        distances = (p_logits - new_p_max) - (q_logits - new_q_max)
        gaps = moved + tl.sum(tl.where(p_logits == -INFINITY, 0.0, weights * distances))
        p_max, p_sum, q_max = new_p_max, new_p_sum, new_q_max
    if first_class + width == classes:
        gaps = gaps / p_sum + tl.log(q_sum / p_sum)
    tl.debug_barrier()  # Every warp has read what one of them now overwrites.
    tl.store(state, p_max)
    tl.store(state + 1, p_sum)
    tl.store(state + 2, q_max)
    tl.store(state + 3, q_sum)
    tl.store(divergences + token, gaps)


@triton.jit
def divergence_backward(
    grad: tl.tuple,
    divergences: tl.tensor,
    lse: tl.tensor,
    of_p: tl.tuple,
    of_q: tl.tuple,
    width: tl.tensor,
    scale: tl.tensor,
    p_softcap: tl.tensor,
    q_softcap: tl.tensor,
    REVERSE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The student's products become their gradients."""
    num_n_blocks = tl.cdiv(width, BLOCK_N)
    token = (tl.program_id(0) // num_n_blocks).to(tl.int64)
    offs_n = tl.program_id(0) % num_n_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    mask, state = offs_n < width, lse + 4 * token
    p_logits, p_slopes = logits_of(load_float(address_2d(of_p, token, offs_n), mask), scale, p_softcap)
    q_logits, q_slopes = logits_of(load_float(address_2d(of_q, token, offs_n), mask), scale, q_softcap)
    p_logits, p_sum = p_logits - tl.load(state), tl.load(state + 1)
    q_logits, q_sum = q_logits - tl.load(state + 2), tl.load(state + 3)
    p = tl.exp(p_logits) / p_sum
    if REVERSE:
        excess = (p_logits - q_logits) + (tl.log(q_sum / p_sum) - tl.load(divergences + token))
        grads = tl.where(p_logits == -INFINITY, 0.0, p * excess) * p_slopes
    else:
        grads = (tl.exp(q_logits) / q_sum - p) * q_slopes
    target = address_2d(of_p if REVERSE else of_q, token, offs_n)
    tl.store(target, grads * tl.load(grad[0] + token * grad[1]).to(tl.float32), mask)


class _Pair:
    """The two heads, each with room for a slice."""

    def __init__(self, x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, *rest: Any) -> None:
        bias, teacher_bias, self.scale, softcap, teacher_softcap, self.reverse, most_logits = rest
        self.student, self.width = Head(x, weight, bias), slice_width(x, weight, most_logits)
        sides = [(Head(teacher_x, teacher_weight, teacher_bias), teacher_softcap), (self.student, softcap)]
        self.sides = [(*side, empty(x, (len(x), self.width))) for side in (sides[::-1] if self.reverse else sides)]

    def arguments(self, classes: slice) -> dict[str, Any]:
        block_n, num_warps = config.block_and_warps(classes.stop - classes.start)
        found = {"width": classes.stop - classes.start, "scale": float(self.scale), "enable_fp_fusion": False}
        for name, (head, softcap, buffer) in zip("pq", self.sides, strict=True):
            found |= {f"of_{name}": strided(head.logits(buffer, classes)), f"{name}_softcap": float(softcap) or None}
        return found | {"BLOCK_N": min(block_n, 4096), "num_warps": num_warps}


def linear_kl_div_forward(outputs: tuple[Tensor, Tensor], x: Tensor, weight: Tensor, *rest: Any) -> None:
    pair, named = _Pair(x, weight, *rest), {"divergences": outputs[0], "lse": outputs[1], "classes": len(weight)}
    for classes in pair.student.slices(pair.width):
        launch(divergence_forward, len(x), x.device, first_class=classes.start, **named, **pair.arguments(classes))


def linear_kl_div_backward(
    outputs: Sequence[Tensor], grad: Tensor, divergences: Tensor, lse: Tensor, *rest: Any
) -> None:
    pair = _Pair(*rest[:-2])
    named = {"grad": strided(grad), "divergences": contiguous(divergences), "lse": contiguous(lse)}

    def gradient_of(classes: slice) -> Tensor:
        arguments = pair.arguments(classes)
        programs = len(grad) * ceil_div(arguments["width"], arguments["BLOCK_N"])
        launch(divergence_backward, programs, grad.device, REVERSE=pair.reverse, **named, **arguments)
        return arguments["of_p" if pair.reverse else "of_q"][0]

    pair.student.backward(outputs, rest[-2:], pair.width, gradient_of)
