"""Registration of the quantisers."""

from opweld.custom_ops.layers.quantize import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import quantize as fake

quantize_rows = Op(fake.quantize_rows, reference.quantize_rows, launchers.quantize_rows)
norm_quantize = Op(fake.norm_quantize, reference.norm_quantize, launchers.norm_quantize)
quantize_blocks = Op(fake.quantize_blocks, reference.quantize_blocks, launchers.quantize_blocks)
