"""Turns measurements into Markdown tables and a chart."""


def markdown(rows):
    rows = list(rows)
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ms(value):
    return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def mib(value):
    return "" if value is None else f"{value:.0f}"


def case(row):
    masked = ", 85% masked" if row.get("masked") else ""
    shape = "x".join(map(str, row["shape"]))
    return {"Backend": row["backend"], "Shape": shape, "Input": row["input"] + masked}


def update(row):
    times = row["ms"]
    peers = {name: t for name, t in times.items() if not name.startswith("ours")}
    eager = min((name for name in peers if "compiled" not in name), key=peers.get)
    compiled = min((name for name in peers if "compiled" in name), key=peers.get)
    best = min(peers.values())
    plain = [t for name, t in times.items() if name.endswith("no Numba")]
    return case(row) | {
        "One read": ms(row["read"]),
        "Ours, eager / compiled": f"{ms(times['ours'])} / {ms(times['ours compiled'])}",
        **({"Without Numba": " / ".join(map(ms, plain))} if plain else {}),
        "Best eager peer": f"{ms(peers[eager])} {eager}",
        "Best compiled peer": f"{ms(peers[compiled])} {compiled.removesuffix(' compiled')}",
        "Over the best peer": f"{best / times['ours']:.1f}x / {best / times['ours compiled']:.1f}x",
    }


def contestants(rows):
    for row in rows:
        for name, time in row["ms"].items():
            yield case(row) | {
                "Contestant": name,
                "ms": ms(time),
                "Reads": f"{time / row['read']:.1f}",
                "Extra MiB": mib(row["mib"][name]),
                "Error": f"{row['error'][name]:.0e}",
            }


def against_keras_hub(times):
    theirs = times.get("KerasHub")
    ratio = f"{theirs / times['ours']:.1f}x" if theirs else ""
    return {"Ours": ms(times["ours"]), "KerasHub": ms(theirs), "Ratio": ratio}


def small(row):
    return case(row) | against_keras_hub(row["ms"])


def steps(row):
    alone, added = row["ms"].get("Keras's loss"), row["ms"].get("Keras's loss, our metric")
    return {
        "Backend": row["backend"],
        "Step": row["step"] + ("" if row["bias"] else ", no bias"),
        "`jit_compile`": row["jit_compile"],
        **against_keras_hub(row["ms"]),
        "With one read as the loss": ms(row["ms"].get("one read")),
        "Keras's loss alone": ms(alone),
        "Our metric adds": f"{added / alone - 1:+.0%}" if alone else "",
    }


def stream(row):
    growth = " / ".join(map(mib, row.get("growth", {}).values()))
    return {
        "Backend": row["backend"],
        "Work": row["work"],
        **against_keras_hub(row["ms"]),
        "MiB gained in the second half": growth,
    }


def corpus(row):
    ours, loop = row["ms"]["ours"], row["ms"].get("loop")
    return {
        "Backend": row["backend"],
        "Work": row["work"],
        "Ours, s": ms(ours / 1000),
        "Plain loop, s": ms(loop and loop / 1000),
        "Ratio": f"{loop / ours:.2f}x" if loop else "",
        "Extra MiB": mib(row.get("mib")),
    }


def fused(row):
    times = row["ms"]
    peer = next((name for name in times if name not in ("fused", "plain", "product")), None)
    return {
        "Backend": row["backend"],
        "Work": row["work"],
        "Fused": ms(times["fused"]),
        "Our loss on logits": ms(times.get("plain")),
        "One product": ms(times.get("product")),
        "Peer": f"{ms(times[peer])} {peer}" if peer else "",
        "Ratio": f"{times[peer] / times['fused']:.2f}x" if peer else "",
        "Extra MiB": mib(row.get("mib")),
    }


TABLES = {table.__name__: table for table in (update, small, steps, fused, stream, corpus)}


def chart(rows, path):
    from matplotlib.figure import Figure

    rows = [r for r in rows if r["shape"][-1] == 50_257 and r["input"] == "float32 logits"]
    figure = Figure(figsize=(7, 6), layout="constrained")
    heights = [len(row["ms"]) for row in rows]
    panels = figure.subplots(len(rows), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, row in zip(panels, rows, strict=True):
        times = dict(sorted(row["ms"].items(), key=lambda item: -item[1]))
        colors = ["#1f6feb" if name.startswith("ours") else "#afb8c1" for name in times]
        panel.bar_label(panel.barh(list(times), times.values(), color=colors), fmt=" %.0f")
        panel.set_title(row["backend"], loc="left", fontweight="bold", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    shape = "x".join(map(str, rows[0]["shape"]))
    panels[-1].set_xlabel(f"Milliseconds for one update, {shape} float32 logits")
    figure.savefig(path)
