"""Draw jzch's speed against its peers, from the results of run.py."""

import argparse
from pathlib import Path
from typing import Any

from harness import results
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

ROOT = Path(__file__).resolve().parents[1]
LABELS = {
    "step-zipf": "Width 64, Zipf",
    "step-uniform": "Width 64, uniform",
    "width16-zipf": "Width 16, Zipf",
    "width16-uniform": "Width 16, uniform",
    "width128-zipf": "Width 128, Zipf",
    "width128-uniform": "Width 128, uniform",
    "unpooled-zipf": "Unpooled, Zipf",
    "unpooled-uniform": "Unpooled, uniform",
    "features": "26 features",
    "full": "Full table, 10% new ids",
}
PEERS = {
    "fbgemm_sharded": ("against FBGEMM on equal cores", "#2a6fb0"),
    "fbgemm": ("against FBGEMM on its one core", "#a6c8e6"),
    "torchrec": ("against TorchRec's managed collisions", "#e69f4a"),
}
BAR = 0.38  # Its height, where a workload has 1.
TARGET: dict[str, Any] = {"marker": "v", "color": "#c02020", "markersize": 7, "linestyle": ""}


def draw(found: dict[str, results.Result]) -> Figure:
    figure = Figure(figsize=(8, 1.7 + 0.48 * len(found)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(found.values()):
        speeds = {peer: result["speeds"][peer] for peer in PEERS if peer in result["speeds"]}
        for place, (peer, speed) in enumerate(speeds.items()):
            y, ratio = row + (place - (len(speeds) - 1) / 2) * BAR, speed["ratio"]
            axes.barh(y, ratio, BAR * 0.92, color=PEERS[peer][1])
            axes.plot([speed["low"], speed["high"]], [y, y], "-|", color="black", lw=0.9, ms=4)
            text = f"{ratio:.1f}\N{MULTIPLICATION SIGN}"
            axes.annotate(
                text, (speed["high"], y), (5, -1), textcoords="offset points", va="center"
            )
            if speed["target"] is not None:
                axes.plot(speed["target"], y - BAR * 0.62, **TARGET)

    axes.axvline(1, color="0.25", linewidth=0.9, linestyle="--")
    axes.set_yticks(range(len(found)), [LABELS[name] for name in found], fontsize=11)
    axes.set_ylim(len(found) - 0.5, -0.7)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.06)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}\N{MULTIPLICATION SIGN}"))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    machines = {result["machine"].partition(", load")[0] for result in found.values()}
    axes.set_xlabel(f"The peer's time over jzch's, on {' and '.join(sorted(machines))}")
    small = any(result["small"] for result in found.values())
    title = "Speed of a training step" + (" (tiny sizes: not a measurement)" if small else "")
    axes.set_title(title, loc="left", fontweight="bold")

    shown = {peer for result in found.values() for peer in result["speeds"]}
    keys = [
        Patch(color=color, label=label) for peer, (label, color) in PEERS.items() if peer in shown
    ]
    marks = [
        Line2D([], [], color="black", linewidth=0.9, label="range of the turns"),
        Line2D([], [], label="target", **TARGET),
        Line2D([], [], color="0.25", linewidth=0.9, linestyle="--", label="as fast as the peer"),
    ]
    figure.legend(handles=[*keys, *marks], loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmark.json")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "performance.png")
    args = parser.parse_args()
    saved = results.load(args.results)
    if not (found := {name: saved[name] for name in LABELS if name in saved}):
        parser.error(f"{args.results} has none of {' '.join(LABELS)}. Run `make benchmark` first")
    draw(found).savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
