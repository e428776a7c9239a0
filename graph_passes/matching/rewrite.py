"""A kind of site, and how to find it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx import Node

from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.match import Match


@dataclass(frozen=True)
class Rewrite:
    """`match` is tried at each call named in `anchors`. It returns None where there is no site, and never edits.

    kind: its name in `explain`'s report and in the option "opweld.disable".
    finish: work across a graph's sites, once all are replaced.
    precision: if given, it is tried only with that value of the option "opweld.precision".
    prepare: edits that change no result, before any site is matched.
    """

    kind: str
    anchors: Collection[str]
    match: Callable[[Node, Effects], Match | None]
    finish: Callable[[Editor], None] | None = None
    precision: str | None = None
    prepare: Callable[[Editor], None] | None = None
