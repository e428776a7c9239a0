"""One module per rewrite, each with a `REWRITE`."""

import opweld.custom_ops  # noqa: F401  (registers torch.ops.opweld)
from opweld.graph_passes import capture
from opweld.graph_passes.rewrites import (
    attention,
    cache,
    conv,
    cross_entropy,
    delta_gates,
    dense_experts,
    embedding,
    experts,
    gated_delta,
    gated_norm,
    glu,
    hyper_mix,
    linear,
    norm,
    quantized_experts,
    rope,
    router,
)

# The order matters. Experts take their ids straight from a fused router, and must come before the activation inside
# them is fused alone. Attention spells out the casts of autocast, which the rotary embedding can then absorb. Cache
# writes and linear layers take in the rotations, norms and activations that would otherwise be fused alone.
# A delta net's gates go before other linear layers take their projections in, and before the rule absorbs their cast.
_DELTA_NET = (conv, delta_gates, gated_delta, gated_norm)
_MOE = (router, experts, dense_experts, quantized_experts)
_MODULES = (cross_entropy, *_MOE, attention, cache, rope, *_DELTA_NET, hyper_mix, linear, norm, glu, embedding)
REWRITES = tuple(module.REWRITE for module in _MODULES)
KINDS = tuple(sorted({*capture.KINDS, *(rewrite.kind for rewrite in REWRITES)}))
