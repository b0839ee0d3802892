"""Times jzch on a GPU, beside the memory floor, the targets, its JAX backend and two peers.

It exits with 1 if one of jzch's cases fails, and with 3 if only the profiler or a peer does.
A missed target is reported, and is not an error.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

from gpu.peers import PEER_CASES
from gpu.report import report
from gpu.workload import CASES

CONTENDERS = ("jzch", "profiler", "jax", "portable", "torch")


def measure(contender: str, small: bool, cases: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Runs a contender in a process of its own, and yields its results as they come."""
    script = Path(__file__).with_name("worker.py")
    command = [sys.executable, str(script), contender, "small" if small else "full", *cases]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"{contender}: {line.rstrip():.200}", flush=True)
            if line.startswith('["'):
                yield json.loads(line)
    if process.returncode != 0:
        yield "error", f"its process exited with status {process.returncode}"


def save(results: dict[str, Any], path: Path) -> None:
    """A kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, output = parser.add_argument, Path(__file__).parents[2] / "build" / "gpu-benchmark.json"
    installed = [name for name in CONTENDERS if name != "torch" or importlib.util.find_spec(name)]
    add("--small", action="store_true", help="a quick trial; also runs on the CPU")
    add("--cases", nargs="+", choices=CASES, default=[*CASES], help="by default, all")
    add("--beside", nargs="*", choices=CONTENDERS[1:], default=installed[1:], help="beside jzch")
    add("--output", type=Path, default=output, help="the JSON file for the results")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    results: dict[str, Any] = {"small": options.small, "times": {}, "errors": {}}
    save(results, options.output)
    cases = options.cases
    for contender in sorted({"jzch", *options.beside}, key=CONTENDERS.index):
        own = [case for case in cases if case in PEER_CASES or contender in ("jzch", "profiler")]
        for key, value in measure(contender, options.small, own) if own else ():
            if key == "error":
                results["errors"].setdefault(contender, []).append(value)
            else:
                results["times"].setdefault(contender, {})[key] = value
            save(results, options.output)
        cases = [case for case in cases if case in results["times"].get("jzch", {})]
    report(results)
    return 1 if "jzch" in results["errors"] else 3 if results["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
