"""Draws the chart in docs/benchmarks.md from that page's tables.

python scripts/chart.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {"gpu float16": "Forward, on an H200", "training float16": "Forward and backward, on an H200"}
COLOURS = {"numbadcn": "#0b6fb8", "torch.compile": "#e8a33d", "plain cuDNN": "#c4c9cf"}


def speeds(section: str) -> tuple[list[str], dict[str, np.ndarray]]:
    """A table's layers, and its contestants' speeds against torchvision."""
    text = (DOCS / "benchmarks.md").read_text("utf-8").split(f"<!-- {section} -->\n")[1].split("\n| **Mean")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines())
    times = dict(zip(header[1:], np.array([row[1:] for row in rows], float).T, strict=True))
    layers = [row[0].split()[0] for row in rows]
    return layers, {name: times["torchvision"] / times[name] for name in COLOURS if name in times}


def main() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axes, (section, title) in zip(panels, PANELS.items(), strict=True):
        layers, found = speeds(section)
        height = 0.8 / max(len(found), 2)
        for number, (name, values) in enumerate(found.items()):
            places = np.arange(len(layers)) + (number - (len(found) - 1) / 2) * height
            label = f"{name}, with no offsets" if name.startswith("plain") else name
            bars = axes.barh(places, values, height, color=COLOURS[name], label=label)
            axes.bar_label(bars, fmt="%.1fx" if name == "numbadcn" else lambda _: "", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="Speed against torchvision (float16)", ylim=(len(layers) - 0.5, -0.5))
        axes.set_yticks(range(len(layers)), layers)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
