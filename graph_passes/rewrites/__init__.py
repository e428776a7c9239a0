"""One module per rewrite, each with a `REWRITE`."""

import opweld.custom_ops  # noqa: F401  (registers torch.ops.opweld)
from opweld.graph_passes import capture
from opweld.graph_passes.matching.calls import is_known
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.rewrites import (
    attention,
    attention_calls,
    cache,
    conv,
    cross_entropy,
    delta_gates,
    dense_experts,
    eight_bit,
    embedding,
    experts,
    gated_delta,
    gated_norm,
    glu,
    hyper_mix,
    indexer,
    latent_attention,
    linear,
    log_probs,
    lora,
    norm,
    precision,
    quantize,
    quantized_experts,
    rope,
    router,
    scaled,
    sparse_attention,
    unused_rows,
)

# The order matters. Experts take their ids straight from a fused router, and must come before the activation inside
# them is fused alone. Attention spells out the casts of autocast, which the rotary embedding can then absorb. Cache
# writes and linear layers take in the rotations, norms and activations that would otherwise be fused alone.
# A delta net's gates go before other linear layers take their projections in, and before the rule absorbs their cast.
# Rows are dropped last, since only the fused router and experts are known to work on each row alone.
# A layer goes with its adapter, unless FP8 has taken it alone.
_DELTA_NET = (conv, delta_gates, gated_delta, gated_norm)
_MOE = (router, experts, dense_experts, quantized_experts)
_ATTENTION = (latent_attention, attention_calls, attention)  # The others are not for the calls that the last makes.
_SPARSE = (indexer, sparse_attention)  # A router also ends in a top-k, and attention would take the dense mask.
_EARLY = (cross_entropy, log_probs, *_SPARSE, *_MOE, *_ATTENTION, cache, rope, *_DELTA_NET, hyper_mix)
_LATE = (scaled, linear, norm, glu, quantize, embedding, unused_rows)
REWRITES: list[Rewrite] = [
    *(module.REWRITE for module in _EARLY),
    *(lora.IN_FP8, eight_bit.REWRITE, precision.REWRITE, lora.REWRITE, lora.MLP, lora.SIBLINGS),
    *(module.REWRITE for module in _LATE),
]


def kinds() -> list[str]:
    return sorted({*capture.KINDS, *(rewrite.kind for rewrite in REWRITES)})


def register_rewrite(rewrite: Rewrite, *, before: str | None = None) -> None:
    """Add a rewrite of your own, for every graph that is compiled or explained from now on.

    Its kind must be new. It is tried after all the others, or ahead of the kind named in `before`, which matters where
    their sites overlap.
    """
    order = [each.kind for each in REWRITES]
    if rewrite.kind in kinds():
        raise ValueError(f"opweld.register_rewrite: the kind {rewrite.kind!r} is taken")
    if before is not None and before not in order:
        raise ValueError(f"opweld.register_rewrite: before is {before!r}, but must be one of {sorted(set(order))}")
    if isinstance(rewrite.anchors, str) or not rewrite.anchors or not all(map(is_known, rewrite.anchors)):
        raise ValueError(
            f"opweld.register_rewrite: the anchors are {rewrite.anchors!r}, but must be a set of calls' names, as"
            " `find` takes them. Add a call with opweld.extend.register_call"
        )
    REWRITES.insert(len(order) if before is None else order.index(before), rewrite)
