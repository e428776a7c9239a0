"""Spells out the layers of `torch.nn` that Dynamo keeps as one call, so that every rewrite sees the steps inside.

Each is a function with the parameters of torch's own, which emits the steps. Unlike torch, they keep the batch first
and the heads apart from it, so that nothing is copied between a projection and attention.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import guard_scalar, is_plain
from opweld.graph_passes.matching.calls import spelling_of
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.safety import changes_metadata
from opweld.graph_passes.matching.values import dtype, is_tensor, rank, same_shape, shape, tensor, value
from opweld.graph_passes.matching.views import inverse, permutation, unexpanded

# The kinds of mask that torch's fused layers take: [queries, keys], [batch, keys], or one with all four axes.
_FOR_POSITIONS, _FOR_PADDING, _WHOLE = range(3)
_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class _Steps:
    emit: Emitter
    keeps_weights: bool  # whether the attention weights are used

    def linear(self, x: Node, weight: Node, bias: Node | None) -> Node:
        return self.emit(F.linear, x, weight, bias)

    def rows(self, parameter: Node | None, start: int, stop: int) -> Node | None:
        if parameter is None or (start, stop) == (0, guard_scalar(shape(parameter)[0])):
            return parameter
        return self.emit.slice(parameter, range(start, stop))

    def swapped(self, x: Node) -> Node:
        """With its first two axes swapped, which undoes the swap that a `batch_first` module has just made."""
        step = permutation(x)
        is_undone = step and step[1] == [1, 0, 2] and not self.emit.effects.writers(x)
        if step and is_undone and tensor(step[0]).requires_grad == tensor(x).requires_grad:
            return step[0]
        return self.emit("transpose", x, 0, 1)

    def project(self, sources: Sequence[Node], weight: Node, bias: Node | None) -> list[Node]:
        """The query, key and value from their stacked weights, in one product for each run of the same source."""
        width, start = guard_scalar(shape(weight)[1]), 0
        projected: list[Node] = []
        for stop in (1, 2, 3):
            if stop == 3 or sources[stop] is not sources[start]:
                parameters = (self.rows(each, start * width, stop * width) for each in (weight, bias))
                joint = self.emit(F.linear, sources[start], *parameters)
                projected += (
                    self.emit.outputs(self.emit("chunk", joint, stop - start, -1)) if stop - start > 1 else [joint]
                )
                start = stop
        return projected

    def by_head(self, x: Node, heads: int) -> Node:
        return self.emit("transpose", self.emit("unflatten", x, -1, (heads, -1)), 1, 2)

    def attend(
        self, qkv: Sequence[Node], mask: Node | None, dropout_p: float, causal: bool, averages: bool
    ) -> tuple[Node, Node | None]:
        """The heads' outputs side by side, and the weights. A boolean mask shows a key where it is true."""
        emit, (q, k, v), weights = self.emit, qkv, None
        mask = mask and emit.pad_rank(mask, 4)
        if self.keeps_weights:
            heads = (emit.size(q, 0), emit.size(q, 1))
            mask = mask and emit("flatten", emit("expand", mask, *heads, -1, -1), 0, 1)
            q, k, v = (emit("flatten", x, 0, 1) for x in qkv)
            q, k = emit("mul", q, guard_scalar(shape(q)[-1]) ** -0.5), emit("transpose", k, -2, -1)
            if mask and dtype(mask) != torch.bool:  # It is added before the product is rounded, which may overflow.
                scores = emit(torch.baddbmm, mask, q, k)
            else:
                scores = emit(torch.where, mask, emit("bmm", q, k), -torch.inf) if mask else emit("bmm", q, k)
            weights = emit("softmax", scores, -1)
            weights = emit(F.dropout, weights, dropout_p) if dropout_p else weights
            out, weights = (emit("unflatten", x, 0, heads) for x in (emit("bmm", weights, v), weights))
            weights = emit("mean", weights, 1) if averages else weights
        else:
            out = emit(F.scaled_dot_product_attention, q, k, v, mask, dropout_p, causal)
        return emit("flatten", emit("transpose", out, 1, 2), 2), weights

    def additive(self, mask: Node | None, like: Node) -> Node | None:
        if mask is None or dtype(mask) != torch.bool:
            return mask
        return self.emit("masked_fill", self.emit(torch.zeros_like, mask, dtype=dtype(like)), mask, -torch.inf)

    def for_keys(self, padding: Node) -> Node:
        return self.emit(operator.getitem, padding, (..., None, None, slice(None)))


def _multi_head_attention(
    steps: _Steps,
    query: Node,
    key: Node,
    value: Node,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Node,
    in_proj_bias: Node | None,
    bias_k: Node | None,
    bias_v: Node | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Node,
    out_proj_bias: Node | None,
    training: bool = True,
    key_padding_mask: Node | None = None,
    need_weights: bool = True,
    attn_mask: Node | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Node | None = None,
    k_proj_weight: Node | None = None,
    v_proj_weight: Node | None = None,
    static_k: Node | None = None,
    static_v: Node | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> list[Node | None]:
    emit, is_batched, width = steps.emit, rank(query) == 3, guard_scalar(shape(query)[-1])
    batched = {x: steps.swapped(x) if is_batched else emit.pad_rank(x, 3) for x in dict.fromkeys((query, key, value))}
    sources = [batched[x] for x in (query, key, value)]
    if use_separate_proj_weight:
        biases = [steps.rows(in_proj_bias, part * width, (part + 1) * width) for part in range(3)]
        weights = (q_proj_weight, k_proj_weight, v_proj_weight)
        projected = [emit(F.linear, *operands) for operands in zip(sources, weights, biases, strict=True)]
    else:
        projected = steps.project(sources, in_proj_weight, in_proj_bias)
    q, *rest = (steps.by_head(x, num_heads) for x in projected)
    for at, (learnt, given) in enumerate(((bias_k, static_k), (bias_v, static_v))):
        if learnt:
            extra = emit("expand", steps.by_head(learnt, num_heads), emit.size(q, 0), -1, -1, -1)
            rest[at] = emit(torch.cat, (rest[at], extra), 2)
        rest[at] = emit("unflatten", given, 0, (-1, num_heads)) if given else rest[at]
        rest[at] = emit(F.pad, rest[at], (0, 0, 0, 1)) if add_zero_attn else rest[at]

    # `is_causal` promises what `attn_mask` holds. torch takes its word only here, and so must we if that is broken.
    causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if causal else steps.additive(attn_mask, query)
    if mask and rank(mask) == 3:
        mask = emit("unflatten", mask, 0, (-1, num_heads))
    if padding := steps.additive(key_padding_mask, query):
        mask = emit("add", mask, steps.for_keys(padding)) if mask else steps.for_keys(padding)
    if mask and (extra_keys := (bias_k is not None) + add_zero_attn):
        mask = emit(F.pad, mask, (0, extra_keys))

    mixed, shares = steps.attend((q, *rest), mask, dropout_p if training else 0.0, causal, average_attn_weights)
    out = steps.linear(mixed, out_proj_weight, out_proj_bias)
    if is_batched:
        return [emit("transpose", out, 0, 1), shares]
    return [emit("squeeze", out, 0), shares and emit("squeeze", shares, 0)]


def _fused_attention(
    steps: _Steps,
    query: Node,
    key: Node,
    value: Node,
    embed_dim: int,
    num_head: int,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    mask: Node | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Node | None]:
    """What `nn.MultiheadAttention` may call in inference. In a mask of any dtype, all but 0 hides a key."""
    if mask and (mask_type, rank(mask)) not in ((_FOR_POSITIONS, 2), (_FOR_PADDING, 2), (_WHOLE, 4)):
        return []
    if mask:
        mask = steps.for_keys(mask) if mask_type == _FOR_PADDING else mask
        mask = steps.emit("eq", mask if steps.emit.effects.writers(mask) else unexpanded(mask), 0)
    qkv = [steps.by_head(x, num_head) for x in steps.project((query, key, value), qkv_weight, qkv_bias)]
    mixed, shares = steps.attend(qkv, mask, 0.0, False, average_attn_weights)
    return [steps.linear(mixed, proj_weight, proj_bias), shares]


def _fused_encoder_layer(
    steps: _Steps,
    src: Node,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Node,
    qkv_bias: Node,
    proj_weight: Node,
    proj_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Node,
    norm_bias_1: Node,
    norm_weight_2: Node,
    norm_bias_2: Node,
    ffn_weight_1: Node,
    ffn_bias_1: Node,
    ffn_weight_2: Node,
    ffn_bias_2: Node,
    mask: Node | None = None,
    mask_type: int | None = None,
) -> list[Node | None]:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    emit = steps.emit

    def norm(x: Node, weight: Node, bias: Node, *, now: bool) -> Node:
        return emit(F.layer_norm, x, (embed_dim,), weight, bias, eps) if now else x

    x = norm(src, norm_weight_1, norm_bias_1, now=norm_first)
    parameters = (embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias)
    if not (attended := _fused_attention(steps, x, x, x, *parameters, mask, mask_type=mask_type)):
        return []
    stream = norm(emit("add", src, attended[0]), norm_weight_1, norm_bias_1, now=not norm_first)
    x = steps.linear(norm(stream, norm_weight_2, norm_bias_2, now=norm_first), ffn_weight_1, ffn_bias_1)
    # On a GPU torch runs GELU in cuBLAS's epilogue, which has only the approximation.
    x = emit(F.gelu, x, approximate="tanh" if tensor(src).is_cuda else "none") if use_gelu else emit(F.relu, x)
    stream = emit("add", stream, steps.linear(x, ffn_weight_2, ffn_bias_2))
    return [norm(stream, norm_weight_2, norm_bias_2, now=not norm_first)]


# By name, as the fused ones are private. A function returns the call's results, or none to leave it as it is.
_COMPOSITES: dict[str, Callable[..., list[Node | None]]] = {
    "multi_head_attention_forward": _multi_head_attention,
    "_native_multi_head_attention": _fused_attention,
    "_transformer_encoder_layer_fwd": _fused_encoder_layer,
}


def inline_composites(editor: Editor, *, draws_as_eager_does: bool) -> None:
    for node in list(editor.graph.nodes):
        name = spelling_of(node)
        if name in _COMPOSITES and any(getattr(library, name, None) is node.target for library in (torch, F)):
            _inline(node, _COMPOSITES[name], editor, draws_as_eager_does)


def _inline(node: Node, spell_out: Callable[..., list[Node | None]], editor: Editor, draws_as_eager_does: bool) -> None:
    try:
        arguments = inspect.signature(spell_out).bind(None, *node.args, **node.kwargs).arguments
    except TypeError:  # a later release's new parameter
        return
    effects, results = editor.effects, _results(node)
    operands = [operand for operand in node.all_input_nodes if isinstance(value(operand), torch.Tensor)]
    tensors = [*operands, *results.values()]
    if 0 not in results or any(not is_plain(tensor(x)) or changes_metadata(x, effects) for x in tensors):
        return
    # A dropout draws in the order of its operand's memory, which is another one after this.
    if draws_as_eager_does and spell_out is _multi_head_attention and arguments.get("training", True):
        return
    out, device = results[0], tensor(results[0]).device.type
    autocast = device in effects.autocast_devices(node)
    if autocast and (spell_out is not _multi_head_attention or dtype(out) not in (torch.float16, torch.bfloat16)):
        return
    # This is not where Dynamo was when it met the call, so the graph's own changes of mode are not in force.
    mode = torch.autocast(device, dtype(out) if autocast else None, autocast, False) if device in _DEVICES else None
    with editor.emitting(node, out) as emit, mode or contextlib.nullcontext():
        built = dict(enumerate(spell_out(_Steps(emit, keeps_weights=1 in results), *node.args, **node.kwargs)))
        pairs = [(new, old) for index, old in results.items() if (new := built.get(index)) and same_shape(new, old)]
        if len(pairs) < len(results):
            return
        for new, old in pairs:
            editor.substitute(*_without_round_trip(emit.cast(new, dtype(old)), old, effects))
    editor.prune([user for old in results.values() for user in (old, *old.users)])
    editor.erase(node)
    editor.prune(operands)


def _without_round_trip(new: Node, old: Node, effects: Effects) -> tuple[Node, Node]:
    """A `batch_first` module swaps the axes of its result back, which would part the product from what follows it."""
    user = next(iter(old.users)) if len(old.users) == 1 else old
    there, back = permutation(new), permutation(user)
    if there and back and there[1] == inverse(back[1]) and effects.region(user) == effects.region(old):
        return there[0], user
    return new, old


def _results(node: Node) -> dict[int, Node]:
    """The node that holds each result that is used. Empty if they are used other than one by one."""
    if is_tensor(node):
        return {0: node}
    picks = {value(x.args[1]): x for x in node.users if x.target is operator.getitem and is_tensor(x)}
    picks = {index % 2: pick for index, pick in picks.items()}  # Each of these calls returns a pair.
    return picks if len(picks) == len(node.users) else {}
