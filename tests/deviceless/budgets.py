"""Writes budgets.json in a CUDA build's folder, and fails if a figure passes its budget."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from deviceless.recording import Call, record

from jzch._base._rules import RULES

BUDGETS = {"write_nodes": 28, "sort_passes": 4, "update_registers_sgd": 64, "longest_walk": 512}
# Each launch of one of these is a pass of CUB's radix sort over all the keys.
SORT_PASS = re.compile("DeviceRadixSort(Onesweep|Downsweep)Kernel")


def registers(build: Path, cuobjdump: Path) -> dict[str, int]:
    """What ptxas gave a thread of each kernel in the library, for sm_90."""
    flags = ("--dump-resource-usage", "-arch", "sm_90")
    usage = subprocess.check_output([cuobjdump, *flags, build / "libjzch_cuda.so"], text=True)
    return {name: int(count) for name, count in re.findall(r"Function (\S+):\s+REG:(\d+)", usage)}


def measure(build: Path, cuobjdump: Path) -> dict[str, int]:
    lookup, write = record(build, Call("lookup"), Call("write"))
    figures = {
        "lookup_nodes": sum(event.kind != "load" for event in lookup),
        "write_nodes": sum(event.kind != "load" for event in write),
        "sort_passes": sum(e.kind == "launch" and bool(SORT_PASS.search(e.kernel)) for e in write),
        "longest_walk": int(subprocess.check_output([build / "tests/emulation/longest_walk"])),
    }
    used = registers(build, cuobjdump)
    for number, rule in sorted(RULES.items()):
        (events,) = record(build, Call("write", action=number))
        kernels = [e.kernel for e in events if e.kind == "launch" and "UpdateKernel" in e.kernel]
        counts = [used[kernel] for kernel in kernels if kernel in used]
        figures[f"update_registers_{rule.name}"] = max(counts, default=0)
    return figures


def faults(figures: dict[str, int]) -> list[str]:
    """No figure can be zero, so one that is was not found."""
    unread = [key for key in BUDGETS | figures if figures.get(key, 0) <= 0]
    over = [key for key, budget in BUDGETS.items() if figures.get(key, 0) > budget]
    return [
        *(f"{key} could not be read." for key in unread),
        *(f"{key} is {figures[key]}, over its budget of {BUDGETS[key]}." for key in over),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build for sm_90, among any others")
    parser.add_argument("cuobjdump", type=Path)
    options = parser.parse_args()
    report = options.build / "budgets.json"
    report.unlink(missing_ok=True)
    figures = measure(options.build, options.cuobjdump)
    report.write_text(json.dumps(figures, indent=2) + "\n")
    print(report.read_text(), end="")
    sys.exit("\n".join(faults(figures)) or None)


if __name__ == "__main__":
    main()
