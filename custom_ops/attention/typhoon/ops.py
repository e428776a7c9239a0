"""Registration of MLA after a shared prefix. It is for inference, and has no gradient."""

from opweld.custom_ops.attention.typhoon import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import typhoon as fake

typhoon_mla = Op(fake.typhoon_mla, reference.typhoon_mla, launchers.typhoon_mla)
