"""Times jzch on a GPU, beside the memory floor, the targets, plain JAX and PyTorch.

A missed target is reported, and is not an error. A contender that fails is one.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from gpu_workload import FULL, SMALL, Workload

CASES = {"lookup": "lookup", "sgd": "lookup + SGD", "adam": "lookup + Adam", "locate": "locate"}
# Seconds on an H100. That of locate is 5 billion ids a second.
TARGETS = {"sgd": 0.95e-3, "adam": 1.35e-3, "locate": FULL.ids / 5e9}


def measure(contender: str, small: bool) -> dict[str, Any]:
    """Runs a contender, and prints its results as they come so that a later failure keeps them."""
    script = Path(__file__).with_name("gpu_contenders.py")
    command = [sys.executable, str(script), contender, *(["--small"] if small else [])]
    results: dict[str, Any] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"{contender}: {line}", end="", flush=True)
            if line.startswith('["'):
                results.update([json.loads(line)])
    return results | {"failed": process.returncode != 0}


def cell(results: dict[str, Any], case: str) -> str:
    if case in results:
        return f"{results[case] * 1e3:.3f}"
    return "failed" if results.get("failed") and case != "locate" else "-"


def report(work: Workload, results: dict[str, dict[str, Any]]) -> None:
    ours = results["jzch"]
    print("\n" + "; ".join(each["device"] for each in results.values() if "device" in each))
    if work is SMALL:
        where = "GPU" if ours["on_gpu"] else "CPU"
        print(f"SMALL RUN on the {where}: it shows that the benchmark works, and nothing of speed.")
    print(
        f"{work.rows:,} rows, all held, width {work.features}, float32; {work.ids:,} ids a step, "
        f"unpooled;\nZipf {work.zipf} as for {work.tables} tables, {work.distinct:,} distinct "
        f"(locate: uniform). Copy bandwidth {ours['bandwidth'] / 1e9:,.0f} GB/s.\n"
    )
    row = "{:<14}{:>9}{:>9}{:>9}{:>15}{:>11}{:>14}".format
    print(row("ms a call", "jzch", "floor", "x floor", "H100 target", "plain JAX", "EmbeddingBag"))
    for case, size in work.least_bytes().items():
        floor, target = size / ours["bandwidth"], "-"
        if work is FULL and case in TARGETS:
            target = (
                f"{TARGETS[case] * 1e3:.2f} {'met' if ours[case] <= TARGETS[case] else 'MISSED'}"
            )
        figures = cell(ours, case), f"{floor * 1e3:.3f}", f"{ours[case] / floor:.1f}"
        peers = (cell(results.get(name, {}), case) for name in ("jax", "torch"))
        print(row(CASES[case], *figures, target, *peers))
    print(f"\nlocate: {work.ids / ours['locate'] / 1e9:.2f} billion ids a second.")
    print("Plain JAX and EmbeddingBag are given row numbers, and hash nothing.")
    if "torch" not in results:
        print("torch is not installed.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick trial; also runs on the CPU")
    small = parser.parse_args().small
    results = {"jzch": measure("jzch", small)}
    if results["jzch"]["failed"]:
        return 1
    for name in filter(importlib.util.find_spec, ("jax", "torch")):
        results[name] = measure(name, small)
    report(SMALL if small else FULL, results)
    return int(any(each["failed"] for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
