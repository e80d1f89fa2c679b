"""Draws the chart of docs/performance.md from the rows of the section `update`, for `run.py`."""

from typing import Any

from records import UpdateRow, format_shape

CHARTED_VOCAB_SIZE = 50_257
CHARTED_INPUT = "float32 logits"
OUR_COLOR = "#1f6feb"
PEER_COLOR = "#afb8c1"


def draw_chart(update_rows: list[UpdateRow], path: str) -> None:
    """Save a figure with a panel for each backend, and in it a bar for each contestant."""
    # Import here, so that the tables can be printed without Matplotlib.
    from matplotlib.figure import Figure

    rows = [row for row in update_rows if is_charted(row)]
    bar_counts = [len(row["ms"]) for row in rows]
    figure = Figure(figsize=(7, 6), layout="constrained")
    grid = figure.subplots(nrows=len(rows), sharex=True, squeeze=False, height_ratios=bar_counts)
    panels = grid.flatten()
    for panel, row in zip(panels, rows, strict=True):
        draw_panel(panel, row)

    shape = format_shape(rows[0]["shape"])
    panels[-1].set_xlabel(f"Milliseconds for one update, {shape} {CHARTED_INPUT}")
    figure.savefig(path)


def is_charted(row: UpdateRow) -> bool:
    vocab_size = row["shape"][-1]
    return vocab_size == CHARTED_VOCAB_SIZE and row["input"] == CHARTED_INPUT


def draw_panel(panel: Any, row: UpdateRow) -> None:
    # Bars are drawn from the bottom up, so this order puts the fastest on top.
    names = sorted(row["ms"], key=row["ms"].get, reverse=True)
    times = [row["ms"][name] for name in names]
    colors = [OUR_COLOR if name.startswith("ours") else PEER_COLOR for name in names]
    bars = panel.barh(names, times, color=colors)
    panel.bar_label(bars, fmt=" %.0f")
    panel.set_title(row["backend"], loc="left", fontweight="bold", fontsize=10)
    panel.spines[["top", "right"]].set_visible(False)
