"""Registration of the hyper-connections. They are for inference, and have no gradients."""

from opweld.custom_ops.layers.hyper_connections import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import hyper_connections as fake

hyper_connection = Op(fake.hyper_connection, reference.hyper_connection, launchers.hyper_connection)
hyper_head = Op(fake.hyper_head, reference.hyper_head, launchers.hyper_head)
hyper_mix = Op(fake.hyper_mix, reference.hyper_mix, launchers.hyper_mix)
