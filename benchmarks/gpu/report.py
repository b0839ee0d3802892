"""Prints the GPU benchmark's results."""

from collections.abc import Sequence
from typing import Any

from gpu.models import CASES
from gpu.profiler import total

# Milliseconds of wall time on an H100.
TARGETS = {
    "dlrm": 1.2,
    "one_hot_16": 0.26,
    "one_hot_128": 0.27,
    "pooled_128": 1.32,
    "mixed_jagged": 0.90,
    "mlperf": 0.68,
    "mlperf_bf16": 0.63,
    "sgd": 0.82,
    "host": 10.0,
    "adagrad": 0.87,
    "adagrad_bf16": 0.65,
    "adam": 1.10,
    "locate": 0.21,  # 5 billion ids a second.
    "turnover": 1.00,
    "top_k": 21.0,
    "top_k_one": 3.0,
    "freeze": 1000,
    "captured": 0.085,
}
OTHERS = {"portable": "JAX backend", "jax": "plain JAX", "torch": "EmbeddingBag"}


def report(results: dict[str, Any], cases: Sequence[str], shown_kernels: int) -> None:
    timed = [case for case in CASES if case in cases and case in results["times"].get("jzch", {})]
    for case in timed if shown_kernels else ():
        for contender, profiles in results["kernels"].items():
            if case in profiles:
                print_kernels(f"{case}, {contender}", profiles[case], shown_kernels)
    if timed:
        print_times(results, timed)
    for contender, errors in results["errors"].items():
        for error in errors:
            print(f"{contender} FAILED: {error}")


def print_kernels(title: str, kernels: dict[str, Any], shown: int) -> None:
    seconds, launches = total(kernels, "seconds"), total(kernels, "launches")
    print(f"\n{title}: {seconds * 1e6:,.0f} us in {launches:g} launches")
    for name, each in [*kernels.items()][:shown]:
        print(f"{each['seconds'] * 1e6:>10,.1f} us{each['launches']:>5g} x {name}")


def print_times(results: dict[str, Any], cases: Sequence[str]) -> None:
    about = results["about"]
    names = [each[key] for each in about.values() for key in ("device", "version") if key in each]
    print("\n" + "; ".join(dict.fromkeys(names)))
    if results["small"]:
        print("SMALL RUN: it shows that the benchmark works, and nothing of speed.")
    print(f"A copy moves {about['jzch']['bandwidth'] / 1e9:,.0f} GB/s.\n")
    row = "{:<13}{:>8}{:>9}{:>9}{:>14}{:>8}{:>8}{:>8}{:>13}{:>11}{:>14}".format
    heads = "jzch", "kernels", "launches", "H100 target", "FBGEMM", "speed", "floor"
    print(row("ms a call", *heads, *OTHERS.values()))
    for case in cases:
        print(row(case, *cells(results, case)))
    print("\njzch's first figure is wall time, and FBGEMM's is the sum of its kernels' times.")
    print("Speed is FBGEMM's figure over jzch's. The peers get row numbers, and hash nothing.")


def cells(results: dict[str, Any], case: str) -> list[str]:
    def figure(section: str, contender: str) -> Any:
        return results[section].get(contender, {}).get(case)

    ours, theirs = figure("times", "jzch"), figure("times", "fbgemm")
    kernels, moved, target = figure("kernels", "jzch"), figure("bytes", "jzch"), "-"
    if not results["small"] and case in TARGETS:
        target = f"{TARGETS[case]:.3f} {'met' if ours * 1e3 <= TARGETS[case] else 'MISSED'}"
    return [
        milliseconds(ours),
        milliseconds(kernels and total(kernels, "seconds")),
        f"{total(kernels, 'launches'):g}" if kernels else "-",
        target,
        milliseconds(theirs),
        f"{theirs / ours:.2f}x" if theirs else "-",
        milliseconds(moved and moved / results["about"]["jzch"]["bandwidth"]),
        *(milliseconds(figure("times", name)) for name in OTHERS),
    ]


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.3f}"
