"""Registration and autograd of Mamba-2's ops."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.linear_attention.ssm import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import ssm as fake

ssm_chunk_scan = Op(fake.ssm_chunk_scan, reference.ssm_chunk_scan, launchers.ssm_chunk_scan)
ssm_chunk_scan_backward = Op(
    fake.ssm_chunk_scan_backward, reference.ssm_chunk_scan_backward, launchers.ssm_chunk_scan_backward
)
ssm_varlen_update = Op(
    fake.ssm_varlen_update, reference.ssm_varlen_update, launchers.ssm_varlen_update, mutates=("states",)
)
selective_state_update = Op(
    fake.selective_state_update, reference.selective_state_update, launchers.selective_state_update, mutates=("state",)
)

DIFFERENTIABLE = ("x", "dt", "A", "B", "C", "D", "dt_bias", "initial_states")
_TENSORS = (*DIFFERENTIABLE, "seq_idx", "cu_seqlens")


@ssm_chunk_scan.gradient(saves=_TENSORS)
def _ssm_chunk_scan_gradient(
    call: SimpleNamespace, grad: Tensor | None, grad_final_states: Tensor | None
) -> dict[str, Tensor]:
    grads = ssm_chunk_scan_backward(
        call.x.new_zeros(call.x.shape) if grad is None else grad,
        grad_final_states if call.return_final_states else None,
        *(getattr(call, name) for name in (*_TENSORS, "dt_softplus", "dt_min", "dt_max")),
    )
    return dict(zip(DIFFERENTIABLE, grads, strict=True))
