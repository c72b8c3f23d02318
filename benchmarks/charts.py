"""Draws the tables that ask for a chart, as SVG files for light and dark pages alike."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import EngFormatter

from benchmarks.harness import Chart, Figure, Table
from benchmarks.report import number

# The background is clear, so every colour is a middle tone that shows on white and on black.
INK = "#757c85"
OURS = "#2f81f7"
STYLE = {
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "savefig.transparent": True,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "unknot",  # the same figures give the same file
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": INK,
    "ytick.color": INK,
}


def draw(table: Table, chart: Chart, path: Path) -> None:
    labels = [label for label in table.rows if not (chart.omit and label.endswith(chart.omit))]
    colours = [OURS if "unknot" in label or "ticketed" in label else INK for label in labels]
    with matplotlib.rc_context(STYLE):
        canvas = Canvas(figsize=(9, 0.9 + 0.26 * len(labels)), layout="constrained")
        canvas.suptitle(table.title, fontweight="bold", wrap=True)
        panels = canvas.subplots(1, len(chart.columns), sharey=True, squeeze=False)[0]
        for panel, column in zip(panels, chart.columns, strict=True):
            cells = [table.rows[label][table.columns.index(column)] for label in labels]
            medians = [cell.median if isinstance(cell, Figure) else cell for cell in cells]
            bars = panel.barh(labels, medians, color=colours, height=0.65)
            panel.bar_label(bars, list(map(_short, medians)), padding=3)
            panel.set(title=column, xticks=[], xmargin=0.3)
            panel.spines.bottom.set_visible(False)
            panel.tick_params(left=False)
        panels[0].invert_yaxis()
        canvas.savefig(path, metadata={"Date": None})


def _short(value: float) -> str:
    return EngFormatter(sep="")(float(f"{value:.3g}")) if value >= 5000 else number(value)
