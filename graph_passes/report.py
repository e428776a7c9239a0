"""What the rewrites found in a model, and why they left some of it alone."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple


class Declined(NamedTuple):
    """A site that was recognised and not fused. `source` is the `path:line` that computes it."""

    kind: str
    source: str
    reason: str


@dataclass(repr=False)
class Report:
    """What `explain` found, over all graphs of one call. Each matched site is either fused or declined.

    Attributes:
        matched, fused: The number of sites of each kind, such as "attention".
        declined: For each site that matched and was not fused, its `kind`, `source` line and `reason`.
        in_fp8: The layers that `"opweld.precision"` runs in FP8.
        graphs: The number of graphs. No site is matched across a graph break.
        turned_off: The reason for each feature that these releases of torch, Triton and transformers do not allow.
    """

    matched: Counter[str] = field(default_factory=Counter)
    fused: Counter[str] = field(default_factory=Counter)
    declined: list[Declined] = field(default_factory=list)
    graphs: int = 0
    turned_off: dict[str, str] = field(default_factory=dict)
    in_fp8: list[str] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        self.matched += other.matched
        self.fused += other.fused
        self.declined += other.declined
        self.in_fp8 += other.in_fp8
        self.graphs += other.graphs

    def add_fused(self, kind: str) -> None:
        self.matched[kind] += 1
        self.fused[kind] += 1

    def add_declined(self, kind: str, source: str, reason: str) -> None:
        self.matched[kind] += 1
        self.declined.append(Declined(kind, source, reason))

    def __repr__(self) -> str:
        sections = []
        if self.matched:
            counts = [(kind, n, self.fused[kind], n - self.fused[kind]) for kind, n in sorted(self.matched.items())]
            sections.append(_table(("kind", "matched", "fused", "declined"), counts))
        else:
            sections.append("Nothing matched.")
        if self.declined:
            repeats = sorted(Counter(self.declined).items())
            reasons = [(site.kind, n, PurePath(site.source).name, site.reason) for site, n in repeats]
            sections.append(_table(("declined", "sites", "source", "reason"), reasons))
        if self.in_fp8:
            alike = Counter(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in self.in_fp8)
            sections.append(_table(("in FP8", "layers"), list(alike.items())))
        if self.graphs > 1:
            sections.append(f"Graph breaks cut the call into {self.graphs} graphs; no site is matched across a break.")
        if self.turned_off:
            sections.append(_table(("turned off", "reason"), sorted(self.turned_off.items())))
        return "\n\n".join(sections)


def _table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join(f"{cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in (header, rule, *rows)
    )
