"""Results as a bar chart of speed-ups."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opweld.benchmarks.reporting.results import Measurement, Row

_TITLES = {"model": "Models", "op": "Ops"}
_WIN, _LOSS = "#2a78b5", "#c8401e"
_TICKS = (1 / 16, 0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 4, 8, 16, 64, 256, 1024)
# Beyond this span, as a ratio, only powers of two have room for a label.
_FINE_SPAN = 16

Line = str | tuple[Row, Measurement]
"""A group's heading, or one of opweld's results."""


def draw(rows: Sequence[Row]) -> Figure:
    """One bar for each of opweld's results, from 1x to its ratio to the fastest baseline of its row."""
    panels = {title: _lines([row for row in rows if row.kind == kind]) for kind, title in _TITLES.items()}
    panels = {title: lines for title, lines in panels.items() if lines}
    heights = [2 + len(lines) for lines in panels.values()]
    figure = Figure(figsize=(10, 0.9 + 0.24 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    name_devices = len({row.machine.device for row in rows}) > 1
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=True):
        _draw_panel(axes, lines, name_devices)
        axes.set_title(f"{title}: speed-up over the strongest baseline", loc="left", fontweight="bold")
    figure.supxlabel("\n".join(dict.fromkeys(str(row.machine) for row in rows)), fontsize="small", color="dimgray")
    return figure


def _lines(rows: Sequence[Row]) -> list[Line]:
    groups = dict.fromkeys(row.group for row in rows)
    lines: list[Line] = []
    for group in groups:
        if group or len(groups) > 1:
            lines.append(group or "Other")
        lines += [(row, each) for row in rows if row.group == group for each in row.measurements if each.ours]
    return lines


def _draw_panel(axes: Axes, lines: Sequence[Line], name_devices: bool) -> None:
    labels, ratios = [], [1.0]
    for place, line in enumerate(lines):
        if isinstance(line, str):
            labels.append(line)
            continue
        row, ours = line
        variant = [] if ours.contender == "opweld" else [ours.contender]
        labels.append(", ".join([row.name, *variant, *([row.machine.device] if name_devices else [])]))
        ratio = row.speedup(ours)
        wins, end = (ratio or 0) >= 1, ratio or 1.0
        ratios.append(end)
        axes.barh(place, end - 1, left=1, height=0.7, color=_WIN if wins else _LOSS)
        note, ink = _note(row, ours), "black" if wins else _LOSS
        axes.annotate(note, (max(end, 1), place), (4, 0), "data", "offset points", size="small", color=ink, va="center")

    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(lines)), labels)
    axes.tick_params(axis="y", length=0)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set(**{"fontweight": "bold"} if isinstance(line, str) else {"fontsize": "small"})
    axes.set_ylim(len(lines) - 0.4, -0.6)
    # On this scale, taking twice as long makes as long a bar as taking half as long.
    axes.set_xscale("log")
    low, high = min(0.8, min(ratios) / 1.05), max(1.25, *ratios)
    ticks = [tick for tick in _TICKS if high / low < _FINE_SPAN or math.log2(tick).is_integer()]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high * (high / low) ** 0.4)  # Room for the longest bar's note.
    axes.spines[["top", "right", "left"]].set_visible(False)


def _note(row: Row, ours: Measurement) -> str:
    if not ours.timed:
        return "not run" if ours.not_run else "failed"
    ratio = row.speedup(ours)
    note = "no baseline ran" if ratio is None else f"{ratio:.2f}x {row.strongest_baseline}"
    # One that has no time might have been the strongest.
    absent = [each.contender for each in row.measurements if not each.ours and not each.timed]
    return note + (f" (no time for {'; '.join(absent)})" if absent else "")
