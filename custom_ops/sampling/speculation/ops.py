"""Registration of the op that accepts drafts."""

from opweld.custom_ops.runtime.registration import Op
from opweld.custom_ops.sampling.speculation import launchers, reference
from opweld.fake_impls import speculation as fake

accept_drafts = Op(fake.accept_drafts, reference.accept_drafts, launchers.accept_drafts)
