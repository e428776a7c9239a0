"""One module per rewrite, each with a `REWRITE`."""

import opweld.custom_ops  # noqa: F401  (registers torch.ops.opweld)
from opweld.graph_passes.rewrites import attention, experts, glu, norm, rope, router

# The order matters. Experts take their ids straight from a fused router, and must come before the activation inside
# them is fused alone. Attention spells out the casts of autocast, which the rotary embedding can then absorb.
REWRITES = (router.REWRITE, experts.REWRITE, attention.REWRITE, rope.REWRITE, norm.REWRITE, glu.REWRITE)
KINDS = tuple(sorted({rewrite.kind for rewrite in REWRITES}))
