"""Draws docs/speed.svg from the table in docs/performance.md, so that the two cannot differ."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.suites import PEERS
from benchmarks.workloads import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"graphkiln": "#d9541e", "onnxruntime": "#5b6b7c", "openvino": "#a9b4bf"}


def milliseconds(page, workload):
    row = re.search(rf"^\| {workload}, error .*?\| ([\d.]+) ms \|(.*?)\|", page, re.M)
    return {"graphkiln": float(row[1])} | {peer: float(re.search(rf"{peer} ([\d.]+)", row[2])[1]) for peer in PEERS}


def main():
    page = (DOCS / "performance.md").read_text()
    times = [milliseconds(page, workload) for workload in WORKLOADS]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "graphkiln", "font.family": "sans-serif", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    for place, (engine, colour) in enumerate(COLOURS.items()):
        shares = [each[engine] / min(each[peer] for peer in PEERS) for each in times]
        bars = axes.barh(
            [row + 0.28 * (place - 1) for row in range(len(times))], shares, 0.26, color=colour, label=engine
        )
        axes.bar_label(bars, [f"{each[engine]:.3g} ms" for each in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(times)), list(map(str, WORKLOADS)))
    axes.set_xlabel("time, as a share of the faster peer's; shorter is better")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


main()
