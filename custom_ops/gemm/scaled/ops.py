"""Registration of the scaled products."""

from opweld.custom_ops.gemm.scaled import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import scaled as fake

scaled_linear = Op(fake.scaled_linear, reference.scaled_linear, launchers.scaled_linear)
scaled_qkv = Op(fake.scaled_qkv, reference.scaled_qkv, launchers.scaled_qkv)
scaled_gate_up = Op(fake.scaled_gate_up, reference.scaled_gate_up, launchers.scaled_gate_up)
scaled_linear_quantize = Op(
    fake.scaled_linear_quantize, reference.scaled_linear_quantize, launchers.scaled_linear_quantize
)
