"""Registration and autograd of packing and reducing."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.moe.dispatch import pack, reduce, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import dispatch as fake

moe_pack = Op(fake.moe_pack, reference.moe_pack, pack.moe_pack)
moe_pack_backward = Op(fake.moe_pack_backward, reference.moe_pack_backward, pack.moe_pack_backward)
moe_reduce = Op(fake.moe_reduce, reference.moe_reduce, reduce.moe_reduce)
moe_reduce_backward = Op(fake.moe_reduce_backward, reference.moe_reduce_backward, reduce.moe_reduce_backward)


@moe_pack.gradient(saves=("slots", "topk_weights"), outputs=("rows", "routes", "slots"))
def _moe_pack_gradient(
    call: SimpleNamespace, grad_rows: Tensor | None, grad_routes: Tensor | None, *_: None
) -> dict[str, Tensor | None]:
    gradients: dict[str, Tensor | None] = {}
    if "x" in call.needs:
        gradients["x"] = None if grad_rows is None else moe_reduce(grad_rows, call.slots)
    if "topk_weights" in call.needs:
        weights = call.topk_weights
        grad_routes = weights.new_empty(0, 2 * weights.shape[1] + 1) if grad_routes is None else grad_routes
        gradients["topk_weights"] = moe_pack_backward(grad_routes, call.slots, weights.dtype)
    return gradients


@moe_reduce.gradient(saves=("rows", "slots", "weights"), shapes=("rows",), saves_for={"weights": "rows"})
def _moe_reduce_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    grads = moe_reduce_backward(grad, call.slots, call.rows_shape[0], call.rows, call.weights)
    return dict(zip(("rows", "weights"), grads, strict=True))
