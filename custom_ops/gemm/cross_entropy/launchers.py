"""The launches of the cross-entropy and of log-probabilities, between the output layer's products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.cross_entropy import config, kernels
from opweld.custom_ops.gemm.cross_entropy.products import Head, part_of
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.fake_impls.checks import empty

# A probability's gradient is computed ahead at this scale, which keeps small ones within float16's range.
_SLOPE_GAIN = 2.0**14


def linear_cross_entropy_forward(
    outputs: tuple[Tensor, Tensor, Tensor], x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> None:
    losses, lse, buffer = outputs
    _forward((losses, None, None, None, lse), buffer, Head(x, weight, bias), target, rest[:4])


def linear_cross_entropy_backward(
    outputs: Sequence[Tensor],
    grad: Tensor,
    lse: Tensor,
    first_slice: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> None:
    head, buffer = Head(x, weight, bias), empty(first_slice)
    _backward(outputs, rest[4:], (grad, None, None, lse), first_slice, buffer, head, target, rest[:4])


def linear_log_probs_forward(
    outputs: Sequence[Tensor], x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> None:
    """Slopes need a whole row's softmax at once, so for them it is the tokens that are cut."""
    (*results, kept), (count, ignore_index, scale, softcap, most_logits, keeps_slopes) = outputs, rest
    settings, classes = (ignore_index, 0.0, scale, softcap), slice(0, len(weight))
    if not keeps_slopes:
        _forward(results, kept, Head(x, weight, bias, count), target, settings)
        return
    height, gain = config.tokens_at_once(len(x), len(weight), most_logits), _SLOPE_GAIN / max(abs(scale), 1)
    buffer, grad = empty(x, (height, len(weight))), torch.full((), -gain, device=x.device)
    for first in range(0, len(x), height):
        rows = slice(first, first + height)
        head = Head(x[rows], weight, bias, None if count is None else count - first)
        logits = _forward([each[rows] for each in results], buffer, head, target[rows], settings)
        incoming = (grad.expand(len(logits)), None, None, results[4][rows])
        grads = _logit_gradients(logits, logits, incoming, head, target[rows], classes, settings)
        torch.div(head.counted(head.towards_x(grads, classes)), gain, out=kept[rows])


def linear_log_probs_backward(
    outputs: Sequence[Tensor],
    grad: Tensor,
    grad_entropy: Tensor | None,
    entropy: Tensor,
    lse: Tensor,
    first_slice: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *rest: Any,
) -> None:
    bias, count, ignore_index, scale, softcap, _, *needs = rest
    head, buffer = Head(x, weight, bias, count), empty(first_slice)
    incoming = (-grad, grad_entropy, entropy, lse)
    _backward(outputs, needs, incoming, first_slice, buffer, head, target, (ignore_index, 0.0, scale, softcap))


def _forward(results: Sequence[Any], buffer: Tensor, head: Head, target: Tensor, settings: Sequence[Any]) -> Tensor:
    """The first slice comes last, and so stays in the buffer for backward."""
    named = dict(zip(("losses", "entropy", "mean_logits", "top_class", "lse"), results, strict=True))
    for classes in reversed(head.slices(buffer.shape[1])):
        logits = head.logits(buffer, classes)
        arguments = _arguments(logits, head, target, classes, *settings)
        arguments["BLOCK_N"] = min(arguments["BLOCK_N"], config.most_block(has_entropy=results[1] is not None))
        launch(kernels.cross_entropy_forward, len(logits), logits.device, **named, **arguments)
    return logits


def _backward(
    outputs: Sequence[Tensor],
    needs: Sequence[bool],
    incoming: Sequence[Any],
    first_slice: Tensor,
    buffer: Tensor,
    head: Head,
    target: Tensor,
    settings: Sequence[Any],
) -> None:
    def gradient_of(classes: slice) -> Tensor:
        logits = head.logits(buffer, classes) if classes.start else first_slice
        out = part_of(buffer, len(logits), classes)
        return _logit_gradients(out, logits, incoming, head, target, classes, settings)

    head.backward(outputs, needs, buffer.shape[1], gradient_of)


def _logit_gradients(
    out: Tensor,
    logits: Tensor,
    incoming: Sequence[Any],
    head: Head,
    target: Tensor,
    classes: slice,
    settings: Sequence[Any],
) -> Tensor:
    """`incoming` are the gradients of the loss and of the entropy, the entropy and `lse`."""
    (grad, grad_entropy, entropy, lse), arguments = incoming, _arguments(logits, head, target, classes, *settings)
    launch(
        kernels.cross_entropy_backward,
        len(logits) * ceil_div(logits.shape[1], arguments["BLOCK_N"]),
        logits.device,
        grad_products=strided(out),
        grad=strided(grad),
        grad_entropy=strided(grad_entropy),
        entropy=None if grad_entropy is None else contiguous(entropy),
        lse=contiguous(lse),
        **arguments,
    )
    return out


def _arguments(
    products: Tensor,
    head: Head,
    target: Tensor,
    classes: slice,
    ignore_index: int | None,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
) -> dict[str, Any]:
    block_n, num_warps = config.block_and_warps(products.shape[1])
    return {
        "products": strided(products),
        "target": strided(target),
        "count": head.count,
        "width": products.shape[1],
        "first_class": classes.start,
        "classes": len(head.weight),
        "ignore_index": ignore_index,
        "smoothing": float(label_smoothing) or None,
        "scale": float(logit_scale),
        "softcap": float(softcap) or None,
        "BLOCK_N": block_n,
        "num_warps": num_warps,
        # Fused into the subtraction of its row's maximum, a scaled logit would be unrounded where the maximum is not.
        "enable_fp_fusion": logit_scale == 1 and not softcap,
    }
