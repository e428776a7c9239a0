"""Registration and autograd of the quantised experts. Their weights and biases are frozen."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.gemm.quantized.ops import Gradients, dequantize
from opweld.custom_ops.moe.experts import ops as moe
from opweld.custom_ops.moe.quantized import grouped_gemm, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import quantized_experts as fake

quantized_group_gemm = Op(fake.quantized_group_gemm, reference.quantized_group_gemm, grouped_gemm.quantized_group_gemm)
quantized_moe = Op(fake.quantized_moe, reference.quantized_moe, grouped_gemm.quantized_moe)


@quantized_group_gemm.gradient(saves=("weight", "sizes"), shapes=("x",))
def _group_gemm_gradient(call: SimpleNamespace, grad: Tensor) -> Gradients:
    weight = dequantize(call.weight, call.layout, call.outputs, call.x_shape[1], grad.dtype)
    return {"x": moe.group_gemm(grad, weight.mT, call.sizes)}


@quantized_moe.gradient(saves=("x", "w13", "w2", "topk_weights", "topk_ids", "b13", "b2"))
def _moe_gradient(call: SimpleNamespace, grad: Tensor) -> Gradients:
    x, hidden = call.x, call.x.shape[1]
    w13 = dequantize(call.w13, call.w13_layout, 2 * call.width, hidden, x.dtype)
    w2 = dequantize(call.w2, call.w2_layout, hidden, call.width, x.dtype)
    operands = (x, w13, w2, call.topk_weights, call.topk_ids, call.b13, call.b2)
    gating = (call.activation, call.alpha, call.limit, call.up_offset, call.interleaved)
    _, projection = moe.fused_moe_forward(*operands, *gating, True, call.max_pairs)
    grad_x, grad_topk_weights, *_ = moe.fused_moe_backward(grad, projection, *operands, *gating, False)
    return {"x": grad_x, "topk_weights": grad_topk_weights, "residual": grad}
