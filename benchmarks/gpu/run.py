"""Times jzch on a GPU, beside its targets, the memory floor, FBGEMM and other peers.

It exits with 1 if one of jzch's cases fails, and with 3 if only the profiler or a peer does.
A missed target is reported, and is not an error.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

from gpu.models import CASES
from gpu.report import report

NOT_IN_FBGEMM = ("dlrm", "host", "locate", "turnover", "top_k", "top_k_one", "freeze", "refresh")
# The cases that each contender can run.
CONTENDERS = {
    "jzch": [*CASES],
    "fbgemm": [case for case in CASES if case not in NOT_IN_FBGEMM],
    **{name: ["sgd", "adam", "lookup"] for name in ("jax", "portable", "torch")},
}
BESIDE = ("profiler", *[*CONTENDERS][1:])
PACKAGES = {"fbgemm": "fbgemm_gpu", "torch": "torch"}  # The packages that may be missing.


def measure(contender: str, *arguments: str) -> Iterator[Sequence[Any]]:
    """Runs a contender in a process of its own, and yields its results as they come."""
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), contender, *arguments]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if not line.startswith(('["kernels"', '["bytes"')):
                print(f"{time.monotonic() - start:5.1f} s {line.rstrip():.240}", flush=True)
            if line.startswith('["'):
                yield json.loads(line)
    if process.returncode != 0:
        yield "errors", contender, "its process", f"exited with status {process.returncode}"


def save(results: dict[str, Any], path: Path) -> None:
    """Writes the results atomically, so that a kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(path)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, output = parser.add_argument, Path(__file__).parents[2] / "build" / "gpu-benchmark.json"
    missing = [name for name, package in PACKAGES.items() if not importlib.util.find_spec(package)]
    installed = [name for name in BESIDE if name not in missing]
    add("--small", action="store_true", help="a quick trial; also runs on the CPU")
    add("--cases", nargs="+", choices=CASES, default=[*CASES], help="by default, all")
    add("--beside", nargs="*", choices=BESIDE, default=installed, help="beside jzch")
    add("--output", type=Path, default=output, help="the JSON file for the results")
    add("--kernels", type=int, default=6, metavar="N", help="print each case's N longest kernels")
    add("--show", type=Path, metavar="FILE", help="print saved results, and time nothing")
    return parser.parse_args(arguments)


def collect(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    results: dict[str, Any] = {"small": options.small}
    results |= {section: {} for section in ("about", "times", "bytes", "kernels", "errors")}
    save(results, options.output)
    cases = options.cases
    for contender in filter({"jzch", *options.beside}.__contains__, CONTENDERS):
        own = [case for case in CONTENDERS[contender] if case in cases]
        flags = ["--small"] if options.small else []
        flags += ["--profile"] if contender == "jzch" and "profiler" in options.beside else []
        for section, name, key, value in measure(contender, folder, *own, *flags) if own else ():
            if section == "errors":
                results["errors"].setdefault(name, []).append(f"{key}: {value}")
            else:
                results[section].setdefault(name, {})[key] = value
            save(results, options.output)
        cases = results["times"].get("jzch", {})  # The others run only what jzch did.
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    if options.show:
        results = json.loads(options.show.read_text())
    else:
        with tempfile.TemporaryDirectory() as folder:
            results = collect(options, folder)
    report(results, options.cases, options.kernels)
    return 1 if "jzch" in results["errors"] else 3 if results["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
