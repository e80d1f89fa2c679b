"""Turns the measured rows into Markdown tables, for `run.py`.

Each section has a function here that takes one row and returns its cells, by column heading.
"""

from collections.abc import Callable, Iterable
from typing import Any

from records import BatchRow, StepRow, UpdateRow, WorkRow, format_shape

type Cells = dict[str, str]

MS_PER_SECOND = 1000
# Three significant digits would write a time from this value on with an exponent.
FIRST_FOUR_DIGIT_TIME = 1000


def markdown(table: list[Cells]) -> str:
    """Write a table whose headings are those of its first row."""
    headings = list(table[0])
    lines = [markdown_line(headings), markdown_line(["---"] * len(headings))]
    for cells in table:
        lines.append(markdown_line(cells[heading] for heading in headings))
    return "\n".join(lines)


def markdown_line(texts: Iterable[str]) -> str:
    return "| " + " | ".join(texts) + " |"


def format_time(time: float | None) -> str:
    if time is None:
        return ""
    if time < FIRST_FOUR_DIGIT_TIME:
        return f"{time:.3g}"
    return f"{time:.0f}"


def format_mib(mib: float | None) -> str:
    if mib is None:
        return ""
    return f"{mib:.0f}"


def batch_cells(row: BatchRow) -> Cells:
    """Return the cells that say which batch a row is about."""
    description = row["input"]
    if row.get("masked"):
        description += ", 85% masked"
    return {"Backend": row["backend"], "Shape": format_shape(row["shape"]), "Input": description}


def keras_hub_cells(times: dict[str, float]) -> Cells:
    """Return the cells that compare our time with KerasHub's, if that was measured."""
    ours = times["ours"]
    theirs = times.get("KerasHub")
    ratio = ""
    if theirs:
        ratio = f"{theirs / ours:.1f}x"
    return {"Ours": format_time(ours), "KerasHub": format_time(theirs), "Ratio": ratio}


def update_cells(row: UpdateRow) -> Cells:
    times = row["ms"]
    ours_eager = times["ours"]
    ours_compiled = times["ours compiled"]

    peers = [name for name in times if not name.startswith("ours")]
    eager_peers = [name for name in peers if "compiled" not in name]
    compiled_peers = [name for name in peers if "compiled" in name]
    best_eager = min(eager_peers, key=times.get)
    best_compiled = min(compiled_peers, key=times.get)
    best_compiled_library = best_compiled.removesuffix(" compiled")
    best_time = min(times[best_eager], times[best_compiled])

    cells = batch_cells(row)
    cells["One read"] = format_time(row["read"])
    cells["Ours, eager"] = format_time(ours_eager)
    cells["Ours, compiled"] = format_time(ours_compiled)
    cells["Without Numba, eager"] = format_time(times.get("ours, no Numba"))
    cells["Without Numba, compiled"] = format_time(times.get("ours compiled, no Numba"))
    cells["Best eager peer"] = f"{format_time(times[best_eager])} {best_eager}"
    cells["Best compiled peer"] = f"{format_time(times[best_compiled])} {best_compiled_library}"
    eager_speedup = best_time / ours_eager
    compiled_speedup = best_time / ours_compiled
    cells["Over the best peer, eager"] = f"{eager_speedup:.1f}x"
    cells["Over the best peer, compiled"] = f"{compiled_speedup:.1f}x"
    return cells


def small_cells(row: BatchRow) -> Cells:
    return batch_cells(row) | keras_hub_cells(row["ms"])


def steps_cells(row: StepRow) -> Cells:
    times = row["ms"]
    step = row["step"]
    if not row["bias"]:
        step += ", no bias"

    loss_alone = times.get("Keras's loss")
    overhead = ""
    if loss_alone:
        with_our_metric = times["Keras's loss, our metric"]
        overhead = f"{with_our_metric / loss_alone - 1:+.0%}"

    return {
        "Backend": row["backend"],
        "Step": step,
        "`jit_compile`": str(row["jit_compile"]),
        **keras_hub_cells(times),
        "With one read as the loss": format_time(times.get("one read")),
        "Keras's loss alone": format_time(loss_alone),
        "Our metric adds": overhead,
    }


def fused_cells(row: WorkRow) -> Cells:
    times = row["ms"]
    peers = [name for name in times if name not in ("fused", "plain", "product")]
    peer_cell = ""
    ratio = ""
    if peers:
        (peer,) = peers
        peer_cell = f"{format_time(times[peer])} {peer}"
        ratio = f"{times[peer] / times['fused']:.2f}x"

    return {
        "Backend": row["backend"],
        "Work": row["work"],
        "Fused": format_time(times["fused"]),
        "Our loss on logits": format_time(times.get("plain")),
        "One product": format_time(times.get("product")),
        "Peer": peer_cell,
        "Ratio": ratio,
        "Extra MiB": format_mib(row.get("mib")),
    }


def stream_cells(row: WorkRow) -> Cells:
    growth = row.get("growth", {})
    return {
        "Backend": row["backend"],
        "Work": row["work"],
        **keras_hub_cells(row["ms"]),
        "MiB gained in the second half, ours": format_mib(growth.get("ours")),
        "MiB gained in the second half, KerasHub": format_mib(growth.get("KerasHub")),
    }


def corpus_cells(row: WorkRow) -> Cells:
    ours = row["ms"]["ours"]
    loop = row["ms"].get("loop")
    loop_cell = ""
    ratio = ""
    if loop:
        loop_cell = format_time(loop / MS_PER_SECOND)
        ratio = f"{loop / ours:.2f}x"

    return {
        "Backend": row["backend"],
        "Work": row["work"],
        "Ours, s": format_time(ours / MS_PER_SECOND),
        "Plain loop, s": loop_cell,
        "Ratio": ratio,
        "Extra MiB": format_mib(row.get("mib")),
    }


CELLS_BY_SECTION: dict[str, Callable[[Any], Cells]] = {
    "update": update_cells,
    "small": small_cells,
    "steps": steps_cells,
    "fused": fused_cells,
    "stream": stream_cells,
    "corpus": corpus_cells,
}


def section_table(section: str, rows: list[Any]) -> str:
    """Write the table of one section, from that section's rows."""
    cells_of = CELLS_BY_SECTION[section]
    return markdown([cells_of(row) for row in rows])


def contestant_table(rows: list[UpdateRow]) -> str:
    """Write the section `update` in full, with a line for each contestant of each row."""
    table = []
    for row in rows:
        for name, time in row["ms"].items():
            cells = batch_cells(row)
            cells["Contestant"] = name
            cells["ms"] = format_time(time)
            cells["Reads"] = f"{time / row['read']:.1f}"
            cells["Extra MiB"] = format_mib(row["mib"][name])
            cells["Error"] = f"{row['error'][name]:.0e}"
            table.append(cells)
    return markdown(table)
