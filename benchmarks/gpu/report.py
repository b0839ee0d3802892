"""Prints the GPU benchmark's results."""

from typing import Any

from gpu.workload import CASES, FULL, SMALL

# Seconds on an H100. That of locate is 5 billion ids a second.
TARGETS = {"sgd": 0.95e-3, "adam": 1.35e-3, "locate": FULL.ids / 5e9}
SHOWN_KERNELS = 6


def report(results: dict[str, Any]) -> None:
    if "bytes" in results["times"].get("jzch", {}):
        print_kernels(results["times"].get("profiler", {}))
        print_times(results)
    for contender, errors in results["errors"].items():
        for error in errors:
            print(f"{contender} FAILED: {error}")


def print_kernels(cases: dict[str, Any]) -> None:
    for case, kernels in cases.items():
        launches, total = (
            sum(each[key] for each in kernels.values()) for key in ("launches", "seconds")
        )
        print(f"\n{CASES[case]}: {total * 1e6:,.0f} us in {launches:g} launches. The longest:")
        for name, each in [*kernels.items()][:SHOWN_KERNELS]:
            print(f"{each['seconds'] * 1e6:>10,.1f} us{each['launches']:>5g} x {name}")


def print_times(results: dict[str, Any]) -> None:
    work, times = SMALL if results["small"] else FULL, results["times"]
    ours = times["jzch"]
    print(
        "\n"
        + "; ".join(dict.fromkeys(each["device"] for each in times.values() if "device" in each))
    )
    if work is SMALL:
        print("SMALL RUN: it shows that the benchmark works, and nothing of speed.")
    print(
        f"{work.rows:,} rows, width {work.features}, float32; {work.ids:,} ids a step "
        f"(few: {work.few_ids:,});\nZipf {work.zipf} as for {work.tables} tables, "
        f"{ours['distinct']:,} distinct. Copy bandwidth {ours['bandwidth'] / 1e9:,.0f} GB/s.\n"
    )
    row = "{:<20}{:>9}{:>9}{:>9}{:>15}{:>13}{:>11}{:>14}".format
    others = {"portable": "JAX backend", "jax": "plain JAX", "torch": "EmbeddingBag"}
    print(row("ms a call", "jzch", "floor", "x floor", "H100 target", *others.values()))
    for case in filter(ours.__contains__, CASES):
        floor, target = ("-", "-"), "-"
        if case in ours["bytes"]:
            least = ours["bytes"][case] / ours["bandwidth"]
            floor = milliseconds(least), f"{ours[case] / least:.1f}"
        if work is FULL and case in TARGETS:
            met = ours[case] <= TARGETS[case]
            target = f"{TARGETS[case] * 1e3:.2f} {'met' if met else 'MISSED'}"
        peers = (milliseconds(times.get(name, {}).get(case)) for name in others)
        print(row(CASES[case], milliseconds(ours[case]), *floor, target, *peers))
    if "locate" in ours:
        print(f"\nlocate: {work.ids / ours['locate'] / 1e9:.2f} billion ids a second.")
    print("Plain JAX and EmbeddingBag are given row numbers, and hash nothing.")


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.3f}"
