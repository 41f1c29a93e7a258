#!/usr/bin/env python3
"""report.py RESULT.json CHART.svg: from a run of compare.py, the tables of docs/performance.md and its chart."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

Row = dict[str, Any]

# Each column shows the fastest of these.
COLUMNS = {
    "PyTorch": ["torch"],
    "torch.compile": ["compile", "tuned", "nhwc", "nhwc-tuned"],
    "cuDNN": ["cudnn"],
    "Liger": ["liger"],
    "QuACK": ["quack"],
    "FlashInfer": ["flashinfer"],
}


def copies(row: Row, name: str = "mvn") -> float:
    return float(row["between_us"][name] / row["between_copy_us"])


def best_peer(row: Row) -> float:
    return min(copies(row, name) for name in row["between_us"] if name != "mvn")


def lead(row: Row) -> float:
    return best_peer(row) / copies(row)


def microseconds(time: float) -> str:
    return f"{time:.2f}" if time < 9.995 else f"{time:.1f}"


def print_table(heading: list[str], lines: Iterable[list[str]]) -> None:
    print(f"| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def group_line(group: str, rows: list[Row]) -> list[str]:
    over_eager = (copies(row, "torch") / copies(row) for row in rows)
    means = [geometric_mean(map(copies, rows)), geometric_mean(map(lead, rows))]
    return [group, str(len(rows)), *(f"{mean:.2f}" for mean in means), f"{geometric_mean(over_eager):.1f}"]


def case_line(row: Row, case: Row) -> list[str]:
    times = row["between_us"]

    def cell(names: list[str]) -> str:
        time = min((times[name] for name in names if name in times), default=None)
        if time is None:
            return "fails" if row["failed"].keys() & names else ""
        return f"**{microseconds(time)}**" if time == min(times.values()) else microseconds(time)

    x = case["dtype"] + " " + "\N{MULTIPLICATION SIGN}".join(map(str, case["shape"]))
    own = [microseconds(row["between_copy_us"]), cell(["mvn"])]
    return [row["case"], x, *own, *map(cell, COLUMNS.values()), f"{lead(row):.2f}"]


def draw(groups: dict[str, list[Row]], path: str) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mvn"})
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for offset, label, colour, time in [(-0.2, "mvn", "#2a7ab0", copies), (0.2, "fastest peer", "#a8a8a8", best_peer)]:
        means = [geometric_mean(map(time, rows)) for rows in groups.values()]
        bars = axes.bar([place + offset for place in range(len(groups))], means, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_ylabel("time, in copies (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(result: str, chart: str) -> None:
    rows = json.loads(Path(result).read_text())["rows"]
    cases = {case["name"]: case for case in json.loads(Path(__file__).with_name("suite.json").read_text())}
    groups = {row["group"]: [other for other in rows if other["group"] == row["group"]] for row in rows}
    heading = ["Group", "Cases", "mvn, in copies", "Lead", "Over eager PyTorch"]
    print_table(heading, (group_line(group, members) for group, members in groups.items()))
    lines = (case_line(row, cases[row["case"]]) for members in groups.values() for row in members)
    print_table(["Case", "x", "Copy", "mvn", *COLUMNS, "Lead"], lines)
    draw(groups, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
