"""Reads one rotary embedding.

All spellings turn pairs of channels (a, b) into (a cos - b sin, b cos + a sin). They differ in which channels pair up,
in where the results go, and in whether they work on a whole tensor, on its two parts or on complex numbers. An
axial one turns each half of the channels by itself.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import Call, name_of, parse
from opweld.graph_passes.matching.channels import as_pairs, channels, common_channels, pairing
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import (
    along_last_axis,
    consumers,
    either_order,
    find,
    fingerprint,
    is_identity,
    next_call,
    number,
    rounded,
    source,
    split_constant,
    strip,
)
from opweld.graph_passes.matching.sharing import shared
from opweld.graph_passes.matching.values import (
    Size,
    axis,
    dtype,
    hint,
    is_float,
    is_tensor,
    rank,
    same,
    same_shape,
    same_sizes,
    shape,
)
from opweld.graph_passes.matching.views import reshape_operand

_SUMS = ("add", "sub", "addcmul")
ANCHORS = frozenset({*_SUMS, "cat", "stack", "view_as_real"})
# How the op names (which channels pair up, where the results go).
_LAYOUTS = {
    ("half", "half"): "half",
    ("interleaved", "interleaved"): "interleaved",
    ("interleaved", "half"): "interleaved_to_half",
}


@dataclass(frozen=True)
class Rotation:
    """`result` is the channels `window` of `base`, of which those in `rotated` turn."""

    result: Node
    base: Node
    window: range
    rotated: range
    layout: str
    cos: Node
    sin: Node | None  # None if `cos` is complex and holds both
    clockwise: bool = False
    twins: tuple[Node, ...] = ()  # other nodes with the values of `cos` and `sin`, which the second half reads
    missing_axis: int | None = None  # the `head_axis`, if the tables get it only once they are split

    @property
    def tables(self) -> list[Node]:
        return [self.cos] if self.sin is None else [self.cos, self.sin]

    @property
    def precision(self) -> torch.dtype:
        return torch.promote_types(dtype(self.base), dtype(self.result))

    @property
    def head_axis(self) -> int | None:
        """Which of the three axes before the channels the angles broadcast over. One is added to a 3-D operand."""
        if self.missing_axis is not None:
            return self.missing_axis
        batch, first, second = (1, 1, 1, *shape(self.base)[:-1])[-3:]
        over_batch, over_first, over_second = (1, 1, 1, *shape(self.cos)[:-1])[-3:]
        if rank(self.base) > 4 or not (same(over_batch, 1) or same(over_batch, batch)):
            return None
        if same(over_first, 1) and same(over_second, second):
            return 1
        if same(over_first, first) and same(over_second, 1):
            return 2
        return 0 if same(batch, 1) and same(over_first, first) and same(over_second, second) else None

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation that puts the heads second. It is its own inverse."""
        return {0: (1, 0, 2, 3), 1: (0, 1, 2, 3), 2: (0, 2, 1, 3)}[self.head_axis or 0]

    @property
    def features(self) -> list[Size]:
        return [shape(node)[-1] for node in (self.base, *self.tables)]

    def operand(self, emit: Emitter) -> Node:
        x = self.base
        if len(self.window) < hint(shape(x)[-1]):
            x = emit("narrow", x, -1, self.window.start, len(self.window))
        return emit.permute(emit.pad_rank(emit.cast(x, self.precision), 4), self.order)

    def cos_and_sin(self, emit: Emitter) -> list[Node]:
        if self.sin is None:
            parts = emit(torch.view_as_real, emit("resolve_conj", self.cos))
            tables = [emit("select", parts, -1, index) for index in (0, 1)]
        else:
            tables = [self.cos, emit("neg", self.sin) if self.clockwise else self.sin]
        if self.missing_axis is not None:
            return [shared(emit, emit.pad_rank(table, 3)) for table in tables]
        return [shared(emit, emit("squeeze", emit.pad_rank(table, 4), self.head_axis)) for table in tables]


@dataclass(frozen=True)
class _Term:
    sign: int
    factors: tuple[Node, Node]


def _signed(node: Any) -> tuple[int, Any]:
    if negation := find(node, "neg"):
        return -1, negation.input
    operand, factor = split_constant(node, "mul") or (node, 1)
    return (-1, operand) if factor == -1 else (1, node)


def _term(sign: int, *factors: Any) -> _Term | None:
    if not all(is_float(factor) and rank(factor) for factor in factors):
        return None
    (left_sign, left), (right_sign, right) = map(_signed, factors)
    return _Term(sign * left_sign * right_sign, (left, right))


def _product(sign: int, node: Any) -> _Term | None:
    own_sign, node = _signed(node)
    product = find(node, "mul")
    return _term(sign * own_sign, product.input, product["other"]) if product else None


def _terms(node: Any) -> list[_Term]:
    """`node` as the sum of two signed products, or []."""
    total = find(node, *_SUMS)
    if not total:
        return []
    if total.name == "addcmul":
        sign = number(total["value"])
        second = _term(int(sign), total["tensor1"], total["tensor2"]) if sign and abs(sign) == 1 else None
    else:
        second = _product(1 if total.name == "add" else -1, total["other"])
    first = _product(1, total.input)
    return [first, second] if first and second else []


def _readings(terms: list[_Term]) -> Iterator[tuple[Node, Node, int, Node, Node]]:
    """Every way to read two terms as `x * cos + sign * y * sin`."""
    for direct, crossed in itertools.permutations(terms, 2):
        if direct.sign > 0:
            for x, cos in itertools.permutations(direct.factors):
                for y, sin in itertools.permutations(crossed.factors):
                    yield x, cos, crossed.sign, y, sin


def _joined(node: Any) -> tuple[str, list[Node]] | None:
    """The tensors that `node` lays side by side, in "half"s (with any others after those), or "interleaved"."""
    if is_tensor(node) and (cat := find(node, "cat")) and along_last_axis(cat):
        return ("half", list(cat.input)) if isinstance(cat.input, list | tuple) and len(cat.input) > 1 else None
    flat = find(node, "reshape")
    stack = flat and find(flat.input, "stack")
    if not flat or not stack or not isinstance(stack.input, list | tuple) or len(stack.input) != 2:
        return None
    ndim = rank(stack.node)
    joins: dict[int | None, str] = {ndim - 1: "interleaved", ndim - 2: "half"}
    join = joins.get(axis(stack["dim"], ndim))
    merges_last_two = ndim > 1 and same_sizes(shape(flat.node)[:-1], shape(stack.node)[:-2])
    return (join, list(stack.input)) if join and merges_last_two else None


def _whole_form(total: Node) -> Rotation | None:
    """`x * cos + join(-b, a) * sin`"""
    for x, cos, sign, swapped, sin in _readings(_terms(total)):
        join, parts = _joined(swapped) or (None, [])
        if len(parts) != 2:
            continue
        (b_sign, b), (a_sign, a) = map(_signed, parts)
        base, picked = (a_sign != b_sign and common_channels(x, a, b)) or (None, [])
        if base and pairing(*picked[1:]) == (join, picked[0]):
            return Rotation(total, base, picked[0], picked[0], str(join), cos, sin, clockwise=sign * a_sign < 0)
    return None


def _split_form(node: Node, effects: Effects) -> Rotation | None:
    """`join(a * cos - b * sin, b * cos + a * sin)`"""
    joined = _joined(node)
    if not joined:
        return None
    join, parts = joined
    for first, second in itertools.product(_readings(_terms(parts[0])), _readings(_terms(parts[1]))):
        (a, cos, b_sign, b, sin), (b_again, cos_again, a_sign, a_again, sin_again) = first, second
        base, picked = (a_sign != b_sign and common_channels(a, b, a_again, b_again)) or (None, [])
        split, rotated = (base and picked[:2] == picked[2:] and pairing(*picked[:2])) or (None, None)
        layout = _LAYOUTS.get((str(split), str(join)))
        if not base or not rotated or not layout or hint(shape(cos)[-1]) != len(picked[0]):
            continue
        if fingerprint((cos, sin), node, effects) == fingerprint((cos_again, sin_again), node, effects):
            twins = (source(cos_again), source(sin_again))
            rotation = Rotation(node, base, rotated, rotated, layout, cos, sin, clockwise=a_sign < 0, twins=twins)
            return _with_unrotated(rotation, node, [], parts[2:])
    return None


def _complex_form(real: Call) -> Rotation | None:
    """`view_as_real(view_as_complex(pairs) * turns).flatten(-2)`"""
    flat = next_call(real.node, "reshape")
    for operand, turns in either_order(find(real.input, "mul")):
        pairs = find(operand, "view_as_complex")
        x = pairs and as_pairs(pairs.input)
        if flat and x and is_tensor(turns) and dtype(turns) == torch.complex64 and same_shape(flat.node, x):
            base, picked = next(iter(channels(x).items()))
            if rank(turns) and hint(shape(turns)[-1]) * 2 == len(picked):
                return Rotation(flat.node, base, picked, picked, "interleaved", turns, None)
    return None


def _axial_form(cat: Call) -> Rotation | None:
    """`cat` of the "half" rotations of a tensor's two halves, by the two halves of the tables"""
    first, second = map(_whole_form, cat.input) if len(cat.input) == 2 else (None, None)
    if not first or not second or first.head_axis is None or first.sin is None or second.sin is None:
        return None
    forms = {(each.layout, each.clockwise, each.window, each.head_axis) for each in (first, second)}
    if forms != {("half", first.clockwise, range(hint(shape(first.base)[-1])), first.head_axis)}:
        return None
    base, window = _halves_of(first.base, second.base) or (None, None)
    cos, sin = (_whole_table(*parts, first) for parts in ((first.cos, second.cos), (first.sin, second.sin)))
    if not base or not window or not cos or not sin or not same_shape(cos, sin):
        return None
    missing_axis = None if rank(cos) == rank(first.cos) else first.head_axis
    return Rotation(cat.node, base, window, window, "axial", cos, sin, first.clockwise, missing_axis=missing_axis)


def _halves_of(first: Node, second: Node) -> tuple[Node, range] | None:
    base, picked = common_channels(first, second) or (None, [])
    split, window = (base and pairing(*picked)) or (None, None)
    return (base, window) if base and window and split == "half" else None


def _whole_table(first: Node, second: Node, rotation: Rotation) -> Node | None:
    """The table of which these are the halves. They may have got the heads' axis since."""
    leading = list((1, 1, 1, *shape(rotation.cos)[:-1])[-3:])
    if not same_shape(first, rotation.cos) or not same_shape(second, rotation.cos):
        return None
    parts = [source(first), source(second)]
    if all(unsqueezed := [reshape_operand(part) for part in parts]):
        parts = [part for part in unsqueezed if part and rank(part) == rank(first) - 1 > 0]
        del leading[rotation.head_axis or 0]
    table, window = (len(parts) == 2 and _halves_of(*parts)) or (None, None)
    if not table or window != range(2 * len(rotation.window)) or len(window) != hint(shape(table)[-1]):
        return None
    return table if same_sizes((1, 1, 1, *shape(table)[:-1])[-len(leading) :], leading) else None


def _with_unrotated(rotation: Rotation, result: Node, before: list[Node], after: list[Node]) -> Rotation | None:
    """Extends the rotation to `result`, which has the operand's other channels before and after it."""
    found = common_channels(rotation.base, *before, *after) if all(map(is_float, before + after)) else None
    if not found:
        return None
    base, (inner, *others) = found
    rotated = inner[rotation.rotated.start : rotation.rotated.stop]
    pieces = [*others[: len(before)], rotated, *others[len(before) :]]
    pieces = [piece for piece in pieces if piece]
    if any(piece.step != 1 for piece in pieces) or any(a.stop != b.start for a, b in itertools.pairwise(pieces)):
        return None
    return replace(rotation, result=result, base=base, window=range(pieces[0].start, pieces[-1].stop), rotated=rotated)


def find_rotation(anchor: Node, effects: Effects) -> Rotation | None:
    call = parse(anchor)
    if not call or not is_float(anchor):
        return None
    if call.name in _SUMS:
        rotation = _whole_form(anchor)
    elif call.name == "view_as_real":
        rotation = _complex_form(call)
    else:
        joining = call if call.name == "cat" else next_call(anchor, "reshape")
        rotation = _split_form(joining.node, effects) if joining else None
    if not rotation:
        return None
    cat = next_call(rotation.result, "cat")
    if cat and along_last_axis(cat) and rotation.window == rotation.rotated:
        parts = list(cat.input)
        position = [strip(part) for part in parts].index(rotation.result)
        extended = _with_unrotated(rotation, cat.node, parts[:position], parts[position + 1 :])
        rotation = extended or _axial_form(cat) or rotation
    tables = {"cos": source(rotation.cos), "sin": source(rotation.sin)}
    return replace(rotation, result=_past_idle_casts(rounded(rotation.result)), **tables)


def _past_idle_casts(result: Node) -> Node:
    """As a user of the query's result, such a cast would need it before the key's operands are ready."""
    while len(users := consumers(result)) == 1 and name_of(users[0]) == "cast" and is_identity(users[0]):
        result = users[0]
    return result
