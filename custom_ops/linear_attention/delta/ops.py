"""Registration and autograd of the gated delta rule."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.linear_attention.delta import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import delta as fake

chunk_gated_delta_rule = Op(
    fake.chunk_gated_delta_rule, reference.chunk_gated_delta_rule, launchers.chunk_gated_delta_rule
)
chunk_gated_delta_rule_backward = Op(
    fake.chunk_gated_delta_rule_backward,
    reference.chunk_gated_delta_rule_backward,
    launchers.chunk_gated_delta_rule_backward,
)
recurrent_gated_delta_rule = Op(
    fake.recurrent_gated_delta_rule, reference.recurrent_gated_delta_rule, launchers.recurrent_gated_delta_rule
)
gated_delta_update = Op(
    fake.gated_delta_update, reference.gated_delta_update, launchers.gated_delta_update, mutates=("states",)
)

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")


@chunk_gated_delta_rule.gradient(saves=(*DIFFERENTIABLE, "cu_seqlens"))
def _chunk_gated_delta_rule_gradient(
    call: SimpleNamespace, grad: Tensor | None, grad_final_state: Tensor | None
) -> dict[str, Tensor]:
    grads = (
        call.v.new_zeros(call.v.shape) if grad is None else grad,
        grad_final_state if call.output_final_state else None,
    )
    tokens = (call.q, call.k, call.v, call.g, call.beta)
    settings = (call.scale, call.initial_state, call.use_qk_l2norm_in_kernel, call.cu_seqlens)
    return dict(zip(DIFFERENTIABLE, chunk_gated_delta_rule_backward(*grads, *tokens, *settings), strict=True))
