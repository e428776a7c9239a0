"""Results as a bar chart of speed-ups."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opweld.benchmarks.reporting.results import Row

_TITLES = {"model": "Models", "op": "Ops"}
_WIN, _LOSS = "#2a78b5", "#d1603d"
_TICKS = (0, 1, 2, 4, 16, 64, 256, 1024)


def draw(rows: Sequence[Row]) -> Figure:
    """One bar for each of opweld's results, against the fastest baseline of its row."""
    panels = {title: own for kind, title in _TITLES.items() if (own := [row for row in rows if row.kind == kind])}
    heights = [2 + sum(each.ours for row in own for each in row.measurements) for own in panels.values()]
    figure = Figure(figsize=(10, 0.9 + 0.27 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    name_devices = len({row.machine.device for row in rows}) > 1
    for axes, (title, own) in zip(grid.flat, panels.items(), strict=True):
        _draw_panel(axes, own, name_devices)
        axes.set_title(f"{title}: speed-up over the fastest baseline", loc="left", fontweight="bold")
    figure.supxlabel("\n".join(dict.fromkeys(str(row.machine) for row in rows)), fontsize="small", color="dimgray")
    return figure


def _draw_panel(axes: Axes, rows: Sequence[Row], name_devices: bool) -> None:
    labels, ratios, notes = [], [], []
    for row in rows:
        for ours in (each for each in row.measurements if each.ours):
            variant = [] if ours.contender == "opweld" else [ours.contender]
            labels.append(", ".join([row.name, *variant, *([row.machine.device] if name_devices else [])]))
            baseline, ratio = next(iter(row.speedups(ours).items()), (None, 0.0))
            ratios.append(ratio)
            notes.append(f"{ratio:.2f}x {baseline}" if baseline else "no baseline ran" if ours.timed else "failed")
    bars = axes.barh(range(len(labels)), ratios, height=0.7, color=[_WIN if ratio >= 1 else _LOSS for ratio in ratios])
    axes.bar_label(bars, notes, padding=4, fontsize="small", bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    # Linear around 1, where wins and losses part, and logarithmic beyond, so that one huge ratio flattens no other.
    axes.set_xscale("symlog", base=2, linthresh=2, linscale=2)
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_xlim(0, 1.35 * max(1.0, *ratios) ** 1.3)  # Room for the longest bar's note.
    axes.spines[["top", "right"]].set_visible(False)
