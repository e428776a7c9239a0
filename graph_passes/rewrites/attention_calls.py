"""A call of our own attention ops takes as its options what the graph proves of a mask with a row for each query."""

import operator

from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, is_float, shape
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, merge
from opweld.graph_passes.rewrites.attention_windows import Masking, smallest_masking

_DEFAULTS = {"flash_attention": Window(), "cache_attention": Window(causal=True, bottom_right=True)}
# With any of these, the mask or the window has a further meaning.
_OBSTACLES = ("summary", "mask_fill", "noise", "alibi_slopes", "lengths", "starts", "q_lengths", "block_table")


def _match(anchor: Node, effects: Effects) -> Match | None:
    given = named_arguments(anchor)
    used = [user for user in anchor.users if user.users]
    if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
        return None
    window = Window(*(given.pop(name, default) for name, default in _DEFAULTS[opweld_op(anchor)]._asdict().items()))
    mask, (q, k, *_) = given.pop("mask", None), anchor.args or (None, None)
    if not isinstance(mask, Node) or not isinstance(q, Node) or not isinstance(k, Node):
        return None
    if nodes_in(window) or any(given.get(name) is not None for name in _OBSTACLES):
        return None
    written = Mask.additive(mask, q) if is_float(mask) else Mask.boolean(mask, q, keeps=True)
    masks, window = smallest_masking(Masking([written], window), shape(q)[2], shape(k)[2], effects)
    if -2 not in written.axes or any(-2 in each.axes for each in masks):
        return None

    def build(emit: Emitter) -> list[Node]:
        smaller = merge(emit, masks, 1).mask if masks else None
        return emit.outputs(emit(anchor.target, **given, **window._asdict(), mask=smaller))[:1]

    inputs = [*nodes_in(given), written.node]
    return Match(used, inputs, build, dtype(q), features=(), profit=policy.saves_launches)


REWRITE = Rewrite("attention", set(_DEFAULTS), _match)
