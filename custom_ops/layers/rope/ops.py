"""Registration and autograd of rotary position embedding."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.layers.rope import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import rope as fake

rope = Op(fake.rope, reference.rope, launchers.rope)
rope_backward = Op(fake.rope_backward, reference.rope_backward, launchers.rope_backward)
qk_norm_rope = Op(fake.qk_norm_rope, reference.qk_norm_rope, launchers.qk_norm_rope)


@rope.gradient(saves=("cos", "sin"))
def _rope_gradient(call: SimpleNamespace, grad_q: Tensor | None, grad_k: Tensor | None) -> dict[str, Tensor | None]:
    rotation = (call.cos, call.sin, call.layout, call.rotary_dim, call.start)
    grad_k = grad_k if "k" in call.needs else None
    if grad_q is None:
        return {"q": None, "k": None if grad_k is None else rope_backward(grad_k, None, *rotation)[0]}
    rotated_q, rotated_k = rope_backward(grad_q, grad_k, *rotation)
    return {"q": rotated_q, "k": None if grad_k is None else rotated_k}
