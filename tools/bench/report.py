"""Results as Markdown tables and as a chart."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from scenarios import Result


def side(row: str) -> str:
    return next((side for side in ("mmweights", "limit") if row.startswith(side)), "peer")


def figures(result: Result) -> list[str]:
    found = dict.fromkeys(figure for row in result.samples.values() for figure in row)
    return sorted(found, key=lambda figure: "memory" in figure)


def column(result: Result, figure: str) -> dict[str, float]:
    """Medians, except for memory, where the worst case is what must fit."""
    rows = {row: samples[figure] for row, samples in result.samples.items() if figure in samples}
    return {row: max(v) if "memory" in figure else median(v) for row, v in rows.items()}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times_better(figure: str, value: float, other: float) -> float:
    if "memory" in figure:  # Below 1 MiB, a ratio would be of noise.
        value, other = max(value, 1), max(other, 1)
    return value / other if "steps/s" in figure else other / value


def ratio(figure: str, value: float, other: float, name: str) -> str:
    if figure.endswith("(s)") and min(value, other) <= 0:  # Time lost is a difference.
        return f"within the noise ({name})"
    return f"{times_better(figure, value, other):.2f}x ({name})"


def peers(result: Result, figure: str, row: str) -> dict[str, float]:
    """What a row of mmweights is held against."""
    values = column(result, figure)
    if figure == "pause (s)" and "overlap" not in row:
        # A peer that overlaps returns before it has copied, so its pause is no match for this one.
        if lost := column(result, "time lost (s)"):
            return {f"time lost by {name}": v for name, v in lost.items() if side(name) == "peer"}
        values = {name: value for name, value in values.items() if "overlap" not in name}
    return {name: value for name, value in values.items() if side(name) == "peer"}


def comparisons(result: Result, figure: str) -> list[list[str]]:
    """Each row of mmweights beside the best peer and the limit."""
    values = column(result, figure)
    best = max if "steps/s" in figure else min
    limit = best((r for r in values if side(r) == "limit"), key=values.__getitem__, default="")
    lines = []
    for row, value in values.items():
        others = peers(result, figure, row)
        peer = best(others, key=others.__getitem__, default="")
        if side(row) == "mmweights" and (peer or limit):
            ahead = ratio(figure, value, others[peer], peer) if peer else ""
            name = limit.removeprefix("limit: ")
            cost = ratio(figure, values[limit], value, name) if limit else ""
            lines.append([figure, row, ahead, cost])
    return lines


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, cells)) for cells in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def markdown(result: Result) -> str:
    parts = [f"## {result.title}"]
    columns = {figure: column(result, figure) for figure in figures(result)}
    rows = [
        [row, *(number(values[row]) if row in values else "" for values in columns.values())]
        for row in result.samples
    ]
    if rows:
        parts.append(table(["", *columns], rows))
    ratios = []
    for figure in columns:
        ratios += comparisons(result, figure)
    if ratios:
        header = ["figure", "of", "times better than the best peer", "times the limit's cost"]
        parts.append(table(header, ratios))
    parts += [f"Failed: {name}: {reason}" for name, reason in result.failures.items()]
    return "\n\n".join(parts)


def chart(results: list[Result], file: Path) -> None:
    """A panel for each figure: a bar for each row, with a line across its samples."""
    from matplotlib.figure import Figure

    panels = [(result, figure) for result in results for figure in figures(result)]
    colours = {"mmweights": "#1b6ac9", "peer": "#a9afb8", "limit": "#e0a030"}
    lines = max(1, (len(panels) + 1) // 2)
    canvas = Figure(figsize=(11, 3 * lines), layout="constrained")
    for place, (result, figure) in enumerate(panels, 1):
        values = column(result, figure)
        axes = canvas.add_subplot(lines, 2, place)
        axes.barh(list(values), list(values.values()), color=[colours[side(r)] for r in values])
        for y, (row, value) in enumerate(values.items()):
            low, high = min(result.samples[row][figure]), max(result.samples[row][figure])
            axes.hlines(y, low, high, color="black", linewidth=0.8)
            axes.text(high, y, f" {number(value)}", va="center", fontsize=9)
        axes.set_title(f"{result.scenario}: {figure}", loc="left")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(file)
