"""Time jzch beside its peers, in turns and on the same ids, after checking that they agree."""

import argparse
import importlib
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness import results
from harness.cases import CASES
from harness.machine import machine
from harness.processes import BUILD, Worker
from harness.race import race
from harness.workloads import Tables

# Modules of studies/ with a `measure(small, turns)`, for what is not a race on one workload.
STUDIES = ("scaling", "conversion", "compilation", "accumulation")
NAMES = (*CASES, *STUDIES)


def measure(names: list[str], small: bool, turns: int) -> Iterator[tuple[str, results.Result]]:
    cases = {name: CASES[name].small() if small else CASES[name] for name in names if name in CASES}
    for tables in dict.fromkeys(case.tables for case in cases.values()):
        with ExitStack() as stack:
            workers: dict[str, Worker] = {}
            for name, case in cases.items():
                if case.tables == tables:
                    print(f"\n{name}: {tables}; {case.workload}", flush=True)
                    entered = [hire(c, tables, workers, stack) for c in (case.ours, *case.peers)]
                    result = race(case, entered, turns)
                    results.show(result)
                    yield name, result | {"work": f"{tables}; {case.workload}"}
    for name in names:
        if name in STUDIES:
            print(f"\n{name}: ", end="", flush=True)
            yield name, importlib.import_module(f"studies.{name}").measure(small, turns)


def hire(name: str, tables: Tables, workers: dict[str, Worker], stack: ExitStack) -> Worker:
    """Return the worker that has these tables, so that each contender fills them once."""
    if name not in workers:
        workers[name] = Worker(name, tables, stack)
    return workers[name]


def family(name: str) -> str:
    return name.partition("-")[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"Names: {' '.join(NAMES)}. The part before a hyphen stands for all that have it.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="what to measure (default: all)")
    add("--turns", type=int, default=11, help="turns for each contender (default: %(default)s)")
    add("--small", action="store_true", help="use tiny sizes, only to see that it all works")
    add("--output", type=Path, help="merge results into this (default: build/benchmark.json)")
    args = parser.parse_args(arguments)
    if args.turns < 1:
        parser.error(f"--turns must be at least 1, not {args.turns}")
    if unknown := set(args.names) - {*NAMES, *map(family, NAMES)}:
        parser.error(f"there is no {' or '.join(sorted(unknown))}. Choose from {' '.join(NAMES)}")
    names = [name for name in NAMES if not args.names or {name, family(name)} & set(args.names)]
    output = args.output or BUILD / ("benchmark-small.json" if args.small else "benchmark.json")

    hardware, start, targets = machine(), time.monotonic(), []
    print(hardware, flush=True)
    for name, result in measure(names, args.small, args.turns):
        results.save(output, name, result | {"machine": hardware, "small": args.small})
        speeds = result.get("speeds", {})
        if any(map(results.verdict, speeds.values())):
            ratios = (f"{s['ratio']:.2f}x {peer}{results.verdict(s)}" for peer, s in speeds.items())
            targets.append(f"{name:26}{'; '.join(ratios)}")
    print("", *targets, f"Wrote {output} in {time.monotonic() - start:.0f} s.", sep="\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
