"""Draw jzch's speed against its peers, from the results of run.py."""

import argparse
from pathlib import Path

from harness import results
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
BARS = {
    ("jax-zipf", "optax_dense"): "A dense table with optax, as nnx.Embed",
    ("full", "torchrec"): "TorchRec's managed collisions, evicting",
    ("jax-zipf", "jax_scatter"): "Hand-written JAX, given row numbers",
    ("step-zipf", "fbgemm_sharded"): "FBGEMM, one table of width 64",
    ("collection-mlperf", "fbgemm_sharded"): "FBGEMM, MLPerf's 26 tables",
    ("features", "fbgemm_sharded"): "FBGEMM, 26 tables of width 16",
}
TIMES = "\N{MULTIPLICATION SIGN}"


def draw(saved: dict[str, results.Result]) -> Figure:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log"})
    speeds = [saved[case]["speeds"][peer] for case, peer in BARS]
    for y, speed in enumerate(speeds):
        ratio = speed["ratio"]
        axes.barh(y, ratio - 1, 0.62, left=1, color="#2a6fb0" if ratio >= 1 else "#c47a1a")
        axes.plot([speed["low"], speed["high"]], [y, y], "-|", color="black", lw=0.9, ms=4)
        end = (max(speed["high"], 1), y)
        axes.annotate(f"{ratio:.1f}{TIMES}", end, (5, -1), textcoords="offset points", va="center")

    axes.axvline(1, color="0.25", linewidth=0.9)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.minorticks_off()
    lowest = min(0.5, *(speed["low"] for speed in speeds))
    axes.set_xlim(0.9 * lowest, 1.7 * max(speed["high"] for speed in speeds))
    axes.set_yticks(range(len(BARS)), BARS.values())
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    machines = {saved[case]["machine"].partition(", load")[0] for case, _ in BARS}
    axes.set_xlabel(f"On {' and '.join(sorted(machines))}; Zipf ids. Lines span the turns.")
    small = any(saved[case]["small"] for case, _ in BARS)
    title = "jzch's speed in a training step, against:"
    figure.suptitle(
        title + " (tiny sizes: not a measurement)" * small, x=0.01, ha="left", weight="bold"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmark.json")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "performance.png")
    args = parser.parse_args()
    saved = results.load(args.results)
    if absent := sorted({case for case, _ in BARS} - set(saved)):
        parser.error(f"{args.results} lacks {' '.join(absent)}. Run `make benchmark` first")
    draw(saved).savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
