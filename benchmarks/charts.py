"""Draws the tables that ask for a chart, as SVG files for light and dark pages alike."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import EngFormatter, NullLocator
from msgspec.structs import astuple

from benchmarks.harness import Chart, Figure, Table
from benchmarks.report import number

# The background is clear, so every colour is a middle tone that shows on white and on black.
INK = "#757c85"
COLOURS = ["#2f81f7", "#d4700a", "#2a9d5c", "#b062d6", "#e0525e"]
STYLE = {
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.prop_cycle": matplotlib.cycler(color=COLOURS, marker=list("os^Dv")),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "legend.frameon": False,
    "savefig.transparent": True,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "unknot",  # the same figures give the same file
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": INK,
    "ytick.color": INK,
}


def draw(table: Table, chart: Chart, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        canvas = Canvas(figsize=(9, 3.4), layout="constrained")
        canvas.suptitle(table.title, fontweight="bold", wrap=True)
        {"bars": _bars, "lines": _lines}[chart.kind](canvas, table, chart)
        canvas.savefig(path, metadata={"Date": None})


def _figures(table: Table, column: str) -> dict[str, Figure]:
    """A column's numbers by row. A cell of text has no place on a chart."""
    cells = {label: row[table.columns.index(column)] for label, row in table.rows.items()}
    return {
        label: cell if isinstance(cell, Figure) else Figure.of([cell])
        for label, cell in cells.items()
        if not isinstance(cell, str)
    }


def _bars(canvas: Canvas, table: Table, chart: Chart) -> None:
    panels = canvas.subplots(1, len(chart.columns), sharey=True, squeeze=False)[0]
    short = EngFormatter(sep="")
    for panel, column in zip(panels, chart.columns, strict=True):
        figures = _figures(table, column)
        medians = [figure.median for figure in figures.values()]
        colours = [COLOURS[0] if label.startswith("unknot") else INK for label in figures]
        bars = panel.barh(list(figures), medians, color=colours, height=0.65)
        panel.bar_label(bars, [short(float(f"{value:.3g}")) for value in medians], padding=3)
        panel.set(title=column, xlabel=chart.x, xticks=[], xmargin=0.3)
        panel.spines.bottom.set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()


def _lines(canvas: Canvas, table: Table, chart: Chart) -> None:
    panel = canvas.subplots()
    for column in chart.columns:
        figures = _figures(table, column)
        sizes = [_number_in(label) for label in figures]
        medians, lows, highs = zip(*map(astuple, figures.values()), strict=True)
        (line,) = panel.plot(sizes, medians, label=column)
        panel.fill_between(sizes, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    panel.set(xscale="log", yscale="log", xlabel=chart.x, ylabel=chart.y)
    panel.set_xticks([_number_in(label) for label in table.rows])
    panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(lambda value, _: number(value))
        axis.set_minor_locator(NullLocator())
    panel.grid(color=INK, alpha=0.2)
    canvas.legend(loc="outside right center")


def _number_in(label: str) -> float:
    found = re.search(r"\d[\d,]*(\.\d+)?", label)
    if found is None:
        raise ValueError(f"a line chart needs a number in each row's label, and {label!r} has none")
    return float(found[0].replace(",", ""))
