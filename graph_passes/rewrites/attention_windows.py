"""Takes out of a site's masks what the graph proves of them: that they hide nothing, or all outside a window."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from opweld.custom_ops.attention.flash.reference import HIDING_GAP
from opweld.graph_passes.matching.conditions import Diagonals, Flags, read_choice
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.values import Size, at_most, hint, same
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, as_stored


class Masking(NamedTuple):
    masks: list[Mask]
    window: Window


def smallest_masking(written: Masking, queries: Size, keys: Size, effects: Effects) -> Masking:
    readings = (_factored(written, queries, keys, effects, diagonals) for diagonals in (True, False))
    return next(filter(None, readings), written)


def _factored(written: Masking, queries: Size, keys: Size, effects: Effects, diagonals: bool) -> Masking | None:
    """None if the op's window cannot stand in for the bounds that are found on the diagonals."""
    masks, bounds, fills = [], list[Diagonals](), set()
    for mask in written.masks:
        rest, own, fill = _split(mask, effects, diagonals)
        masks += [rest] if rest else []
        bounds += own
        fills |= {fill} if own else set()
    if not bounds:
        return Masking(masks, written.window)
    # A row with nothing to see attends to the keys under a finite fill, also to those outside the window. A row that
    # sees its own key does not.
    is_absolute = fills == {-math.inf} and not any(mask.has_finite_fill for mask in masks)
    if not is_absolute and (masks or max(fills) > -HIDING_GAP or not at_most(queries, keys)):
        return None
    window = _as_window([*bounds, *_as_bounds(written.window, keys - queries)], keys - queries)
    return window and Masking(masks, window)


def _split(mask: Mask, effects: Effects, diagonals: bool) -> tuple[Mask | None, list[Diagonals], float]:
    """What is left as a tensor, the bounds on the diagonals, and the value that is put or added outside those."""
    choice = read_choice(mask.node, effects, diagonals=diagonals)
    shown = choice and choice.led_by(0 if mask.fill is None else mask.keeps)
    if not shown:
        return mask, [], 0.0
    fill = mask.fill
    if fill is None:
        fill = as_stored(as_stored(shown.otherwise, mask.rounding or torch.float32) * mask.scale, torch.float32)
    if shown.terms and not fill <= 0:
        return mask, [], 0.0
    bounds = [term for term in shown.terms if isinstance(term, Diagonals)]
    flags = tuple(dict.fromkeys(term for term in shown.terms if isinstance(term, Flags)))
    if not flags:
        return None, bounds, fill
    if mask.fill is None and fill == -math.inf:
        return Mask(mask.node, mask.folded, fill=fill, flags=flags), bounds, fill
    smaller = replace(mask, keeps=True, flags=flags, penalty=shown.otherwise if mask.fill is None else None)
    return smaller if bounds or smaller.axes < mask.axes else mask, bounds, fill


def _as_bounds(window: Window, surplus: Size) -> list[Diagonals]:
    middle, right = surplus if window.bottom_right else 0, 0 if window.causal else window.window_right
    sides = ((window.window_left, middle - window.window_left, False), (right, middle + right, True))
    return [Diagonals(bound, upper) for reach, bound, upper in sides if reach >= 0]


def _as_window(bounds: list[Diagonals], surplus: Size) -> Window | None:
    """The op's window reaches a constant number of keys each way, from the first diagonal or from the last."""
    windows = []
    for bottom_right, middle in ((False, 0), (True, surplus)):
        reaches = [(each.bound - middle if each.upper else middle - each.bound, each.upper) for each in bounds]
        if all(hint(reach) >= 0 and same(reach, hint(reach)) for reach, _ in reaches):
            left, right = (
                min((hint(n) for n, upper in reaches if upper == side), default=-1) for side in (False, True)
            )
            windows.append(Window(right == 0, bottom_right, left, right or -1))
    return max(windows, key=lambda window: window.causal, default=None)
