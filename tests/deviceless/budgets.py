"""Writes budgets.json in a CUDA build's folder, and fails if a figure passes its budget."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from deviceless.recording import Call, record

from jzch._base._rules import RULES

# A multiprocessor fits five blocks at 48 registers a thread, and four at 64.
BUDGETS = {
    "lookup_registers": 48,
    "update_registers_sgd": 64,
    "update_registers_rowwise_adagrad": 64,
    "longest_walk": 512,
}


def registers(build: Path, cuobjdump: Path) -> dict[str, int]:
    """What ptxas gave a thread of each kernel in the library, for sm_90."""
    flags = ("--dump-resource-usage", "-arch", "sm_90")
    usage = subprocess.check_output([cuobjdump, *flags, build / "libjzch_cuda.so"], text=True)
    return {name: int(count) for name, count in re.findall(r"Function (\S+):\s+REG:(\d+)", usage)}


def measure(build: Path, cuobjdump: Path) -> dict[str, int]:
    used = registers(build, cuobjdump)

    def most(kernels: str, *calls: Call) -> int:
        events = (event for call in record(build, *calls) for event in call)
        launched = [event.kernel for event in events if event.kind == "launch"]
        return max((used[each] for each in launched if re.search(kernels, each)), default=0)

    lookups = Call("lookup"), Call("lookup", jagged=True)
    figures = {"lookup_registers": most("(Lookup|Spans|Pool)Kernel", *lookups)}
    for number, rule in sorted(RULES.items()):
        figures[f"update_registers_{rule.name}"] = most("TilesKernel", Call("write", rule=number))
    figures["longest_walk"] = int(subprocess.check_output([build / "tests/emulation/longest_walk"]))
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
