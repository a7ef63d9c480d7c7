"""Draws the README's chart. Usage: python benchmarks/chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

WORKLOADS = {
    "table": "Table\n256 B rows",
    "thumbnail": "Thumbnails\n3 KB rows",
    "image": "Images\n147 KB rows",
    "volume": "Volumes\n8 MB rows",
}
# Each bar is the best of the readers with this name.
BARS = {
    "Loader": ("h5feed.Loader", "#0b5cad"),
    "DataLoader": ("h5feed + DataLoader", "#7db4e6"),
    "memmap": ("np.memmap", "#8a8a8a"),
    "h5py": ("h5py + DataLoader", "#cfcfcf"),
}


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "h5feed", "font.size": 10})
    figure, panels = plt.subplots(
        1, len(WORKLOADS), figsize=(9, 2.3), sharey=True, layout="constrained"
    )
    labels, colours = zip(*BARS.values(), strict=True)
    for panel, (name, title) in zip(panels, WORKLOADS.items(), strict=True):
        readers = results[name]["readers"].items()
        ratios = [
            max(each["times_h5py"] for reader, each in readers if reader.split(",")[0] == bar)
            for bar in BARS
        ]
        texts = [f"{ratio:.{int(ratio < 10)}f}x" for ratio in ratios]
        panel.bar_label(panel.barh(labels, ratios, color=colours), texts, padding=3)
        panel.set(title=title, xticks=[], xlim=(0, max(ratios) * 1.3))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    machine = results["machine"]
    caption = f"Shuffled samples per second against h5py, cached, on {machine['cores']} cores"
    figure.supxlabel(caption, fontsize=10)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
