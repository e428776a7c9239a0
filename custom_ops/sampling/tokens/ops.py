"""Registration of the ops that draw tokens and filter logits."""

from opweld.custom_ops.runtime.registration import Op
from opweld.custom_ops.sampling.tokens import launchers, reference
from opweld.fake_impls import tokens as fake

sample_tokens = Op(fake.sample_tokens, reference.sample_tokens, launchers.sample_tokens, mutates=("counts",))
warp_logits = Op(fake.warp_logits, reference.warp_logits, launchers.warp_logits)
