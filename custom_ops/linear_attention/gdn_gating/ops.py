"""Registration of the gating projections. They are for inference, and have no gradients."""

from opweld.custom_ops.linear_attention.gdn_gating import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import gdn_gating as fake

gdn_gating_proj = Op(fake.gdn_gating_proj, reference.gdn_gating_proj, launchers.gdn_gating_proj)
gdn_norm_gating_proj = Op(fake.gdn_norm_gating_proj, reference.gdn_norm_gating_proj, launchers.gdn_norm_gating_proj)
