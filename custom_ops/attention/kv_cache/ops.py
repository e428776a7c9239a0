"""Registration of the cache ops. They are for inference, and have no gradients."""

from opweld.custom_ops.attention.kv_cache import (
    launchers,
    reference,
    visible,  # noqa: F401  (visible registers an op)
)
from opweld.custom_ops.attention.kv_cache.paged import launchers as paged_launchers
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import kv_cache as fake

_CACHE = ("k_cache", "v_cache", "k_scales", "v_scales")

kv_cache_append = Op(fake.kv_cache_append, reference.kv_cache_append, launchers.kv_cache_append, _CACHE)
rope_cache_append = Op(fake.rope_cache_append, reference.rope_cache_append, launchers.rope_cache_append, _CACHE)
cache_attention = Op(fake.cache_attention, reference.cache_attention, launchers.cache_attention)
rope_cache_attention = Op(
    fake.rope_cache_attention, reference.rope_cache_attention, launchers.rope_cache_attention, _CACHE[:2]
)
paged_attention = Op(fake.paged_attention, reference.paged_attention, paged_launchers.paged_attention)
merge_attention_states = Op(
    fake.merge_attention_states, reference.merge_attention_states, launchers.merge_attention_states
)
