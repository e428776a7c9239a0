"""Registration and autograd of the 8-bit experts."""

from opweld.custom_ops.moe.experts.ops import register_gradient
from opweld.custom_ops.moe.scaled import layer, reference, training
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import fp8, scaled

scaled_group_gemm = Op(scaled.scaled_group_gemm, reference.scaled_group_gemm, layer.scaled_group_gemm)
fp8_moe_forward = Op(fp8.fp8_moe_forward, reference.fp8_moe_forward, training.fp8_moe_forward)
fp8_moe_backward = Op(fp8.fp8_moe_backward, reference.fp8_moe_backward, training.fp8_moe_backward)

register_gradient(fp8_moe_forward, fp8_moe_backward)
