"""Registration and autograd of attention."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import backward_launchers, launchers, reference
from opweld.custom_ops.attention.flash.call import summarize_mask as launch_summary
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import flash as fake

summarize_mask = Op(fake.summarize_mask, reference.summarize_mask, launch_summary)
flash_attention = Op(fake.flash_attention, reference.flash_attention, launchers.flash_attention)
flash_attention_backward = Op(
    fake.flash_attention_backward, reference.flash_attention_backward, backward_launchers.flash_attention_backward
)
biased_attention_backward = Op(
    fake.biased_attention_backward, reference.biased_attention_backward, backward_launchers.flash_attention_backward
)
varlen_attention = Op(fake.varlen_attention, reference.varlen_attention, launchers.varlen_attention)
varlen_attention_backward = Op(
    fake.varlen_attention_backward, reference.varlen_attention_backward, backward_launchers.varlen_attention_backward
)


@composite
def dropout_noise(q: Tensor, k: Tensor) -> Tensor:
    """The random words that decide one attention call's dropout, from torch's generator."""
    return torch.randint(-(2**31), 2**31, fake.noise_shape(q, k), dtype=torch.int32, device=q.device)


@flash_attention.gradient(
    saves=("out", "shifted_lse", "q", "k", "v", "mask", "summary", "sinks", "alibi_slopes", "noise"),
    outputs=("out", "lse", "shifted_lse"),
    constant_outputs=("shifted_lse",),
)
def _flash_attention_gradient(
    call: SimpleNamespace, grad_out: Tensor | None, grad_lse: Tensor | None, _: None
) -> dict[str, Tensor]:
    grads = (biased_attention_backward if "mask" in call.needs else flash_attention_backward)(
        torch.zeros_like(call.out) if grad_out is None else grad_out,
        grad_lse,
        *(call.out, call.shifted_lse, call.q, call.k, call.v, call.mask, call.summary, call.sinks, call.scale),
        *(call.causal, call.bottom_right, call.window_left, call.window_right, call.softcap, call.mask_fill),
        *(call.alibi_slopes, call.dropout_p, call.noise),
    )
    return dict(zip(("q", "k", "v", "sinks", "mask"), grads, strict=False))


@varlen_attention.gradient(
    saves=("out", "shifted_lse", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "noise"),
    outputs=("out", "lse", "shifted_lse"),
    constant_outputs=("shifted_lse",),
)
def _varlen_attention_gradient(
    call: SimpleNamespace, grad_out: Tensor | None, grad_lse: Tensor | None, _: None
) -> dict[str, Tensor]:
    grads = varlen_attention_backward(
        torch.zeros_like(call.out) if grad_out is None else grad_out,
        grad_lse,
        *(call.out, call.shifted_lse, call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k, call.scale),
        *(call.causal, call.bottom_right, call.window_left, call.window_right, call.softcap, call.alibi_slopes),
        *(call.dropout_p, call.noise),
    )
    return dict(zip(("q", "k", "v"), grads, strict=True))
