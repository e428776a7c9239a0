"""Registration of MLA after a shared prefix, and over pages. Both are for inference, and have no gradient."""

from opweld.custom_ops.attention.typhoon import launchers, paged, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import typhoon as fake

typhoon_mla = Op(fake.typhoon_mla, reference.typhoon_mla, launchers.typhoon_mla)
paged_mla = Op(fake.paged_mla, reference.paged_mla, paged.paged_mla)
