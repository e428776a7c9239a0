"""Registration of the fused linear layers. They are for inference, and have no gradients."""

from opweld.custom_ops.linear import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import linear as fake

fused_linear = Op(fake.fused_linear, reference.fused_linear, launchers.fused_linear)
fused_qkv = Op(fake.fused_qkv, reference.fused_qkv, launchers.fused_qkv)
fused_gate_up = Op(fake.fused_gate_up, reference.fused_gate_up, launchers.fused_gate_up)
