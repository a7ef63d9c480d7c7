"""Draws the README's chart. Usage: python benchmarks/chart.py RESULTS.json CHART.svg"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROWS = {
    "Whole training inputs": {
        "augment-32": "Crop, flip and\nnormalise, 32 px",
        "augment-256": "Crop, flip and\nnormalise, 256 px",
        "patches": "64-cubed patches\nof volumes",
        "cells": "Sparse rows,\nmade dense",
    },
    "Bare rows": {
        "table": "Table\n256 B",
        "thumbnail": "Thumbnails\n3 KB",
        "image": "Images\n147 KB",
        "volume": "Volumes\n8 MB",
    },
}
# Each bar is the best of the readers with this name, over their numbers of workers.
BARS = {
    "Loader": ("h5feed.Loader", "#0b5cad"),
    "DataLoader": ("h5feed + DataLoader", "#7db4e6"),
    "memmap": ("np.memmap", "#8a8a8a"),
    "h5py": ("h5py + DataLoader", "#cfcfcf"),
}


def draw(panel: Any, title: str, readers: dict[str, Any]) -> None:
    """A reader that was not measured on this job gets no bar."""
    ratios = dict.fromkeys(BARS, 0.0)
    for reader, each in readers.items():
        if (bar := re.sub(r", \d+ workers$", "", reader)) in BARS:
            ratios[bar] = max(ratios[bar], each["times_h5py"])
    labels, colours = zip(*BARS.values(), strict=True)
    texts = [f"{ratio:.{int(ratio < 10)}f}x" if ratio else "" for ratio in ratios.values()]
    panel.bar_label(panel.barh(labels, list(ratios.values()), color=colours), texts, padding=3)
    panel.set_title(title, fontsize=10)
    panel.set(xticks=[], xlim=(0, max(ratios.values()) * 1.3))
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "h5feed", "font.size": 10})
    figure = plt.figure(figsize=(9, 4.6), layout="constrained")
    for row, (heading, jobs) in zip(figure.subfigures(len(ROWS)), ROWS.items(), strict=True):
        row.suptitle(heading, x=0.01, ha="left", weight="bold")
        panels = row.subplots(1, len(jobs), sharey=True)
        for panel, (name, title) in zip(panels, jobs.items(), strict=True):
            draw(panel, title, results[name]["readers"])
        panels[0].invert_yaxis()
    cores = results["machine"]["cores"]
    caption = f"Shuffled samples per second against h5py, cached, on {cores} cores"
    figure.supxlabel(caption, fontsize=10)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
