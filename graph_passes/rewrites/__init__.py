"""One module per rewrite, each with a `REWRITE`."""

import opweld.custom_ops  # noqa: F401  (registers torch.ops.opweld)
from opweld.graph_passes.rewrites import attention, cache, experts, glu, linear, norm, quantized_experts, rope, router

# The order matters. Experts take their ids straight from a fused router, and must come before the activation inside
# them is fused alone. Attention spells out the casts of autocast, which the rotary embedding can then absorb. Cache
# writes and linear layers take in the rotations, norms and activations that would otherwise be fused alone.
_MODULES = (router, experts, quantized_experts, attention, cache, rope, linear, norm, glu)
REWRITES = tuple(module.REWRITE for module in _MODULES)
KINDS = tuple(sorted({rewrite.kind for rewrite in REWRITES}))
