"""Time jzch beside its peers, in turns and on the same ids, after checking that they agree."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from machine import machine
from workloads import WORKLOADS, Workload

HERE = Path(__file__).resolve().parent
TOLERANCE = 1e-4  # On pooled outputs of about 0.1 to 1, which contenders sum in different orders.


@dataclass(frozen=True)
class Setup:
    """How to start `contender_NAME.py`. With requirements, it has an environment of its own."""

    venv: str = ""
    requirements: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


FBGEMM = Setup(
    venv="peer-venv",
    requirements=("torch==2.13.0", "fbgemm-gpu-cpu==1.8.0", "numpy"),
    variables={"THP_MEM_ALLOC_ENABLE": "1"},  # Huge pages, which jzch asks for too.
)
CONTENDERS = {
    "jzch": Setup(variables={"JAX_PLATFORMS": "cpu"}),
    "fbgemm": FBGEMM,
    "fbgemm_sharded": FBGEMM,
}


def interpreter(setup: Setup) -> Path:
    """Return the contender's Python, after making its environment if that is missing or stale."""
    if not setup.requirements:
        return Path(sys.executable)
    venv = HERE.parent / "build" / setup.venv
    python, stamp = venv / "bin" / "python", venv / "installed.txt"
    wanted = " ".join(setup.requirements)
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {wanted} in {venv}", flush=True)
        base = None if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
        try:
            subprocess.run([base or sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *setup.requirements], check=True)
        except subprocess.CalledProcessError:
            sys.exit(f"error: could not install {wanted}. They are known to work on Python 3.11.")
        stamp.write_text(wanted)
    return python


class Worker:
    """A process that keeps one contender's table alive between its turns."""

    def __init__(self, name: str, workload: Workload, stack: ExitStack) -> None:
        setup = CONTENDERS[name]
        self.name = name
        self._process = stack.enter_context(
            subprocess.Popen(
                [interpreter(setup), HERE / "worker.py", name, json.dumps(asdict(workload))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=setup.variables | dict(os.environ),
                start_new_session=True,  # Ctrl-C reaches this process alone, which ends the worker.
            )
        )
        stack.callback(self._process.kill)
        self.versions: str = self._reply()

    def run(self, batches: list[int], save: str | None = None) -> Any:
        """Take a step on each batch, and save the outputs if a file is named.

        Returns the "seconds" of each step, and how many "cores" were busy on average.
        """
        print(json.dumps({"batches": batches, "save": save}), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        sys.exit(f"error: the {self.name} worker ended with status {self._process.wait()}.")


def verify(workers: list[Worker]) -> None:
    """Stop unless all give the same outputs. Batch 0 comes again, to show what was learned."""
    outputs = []
    with tempfile.TemporaryDirectory() as folder:
        for worker in workers:
            worker.run([0, 1, 0, 2, 0], save=f"{folder}/{worker.name}.npy")
            outputs.append(np.load(f"{folder}/{worker.name}.npy"))
    learned = np.abs(outputs[0][-1] - outputs[0][0]).mean()
    if not learned > 100 * TOLERANCE:
        sys.exit(f"error: training moved the outputs by only {learned:.1e}, too little to compare.")
    for worker, output in zip(workers[1:], outputs[1:], strict=True):
        pair, difference = f"{workers[0].name} and {worker.name}", np.abs(output - outputs[0]).max()
        if not difference <= TOLERANCE:
            sys.exit(f"error: the outputs of {pair} differ by {difference:.1e}. Nothing was timed.")
        print(f"  {pair} agree to {difference:.1e}; training moved the outputs by {learned:.1e}")


def measure(name: str, workload: Workload, turns: int) -> None:
    print(f"\n{name} (exponent {workload.zipf:g}): {workload}", flush=True)
    batches = list(range(workload.batch_count))
    with ExitStack() as stack:
        workers = [Worker(contender, workload, stack) for contender in CONTENDERS]
        verify(workers)
        for worker in workers:
            worker.run(batches)  # Warm up.
        replies: dict[Worker, list[Any]] = {worker: [] for worker in workers}
        for turn in range(turns):
            for worker in workers[:: -1 if turn % 2 else 1]:
                time.sleep(0.25)  # The last worker's threads spin for a while before they sleep.
                replies[worker].append(worker.run(batches))
    report(replies)


def report(replies: dict[Worker, list[Any]]) -> None:
    seconds = {w.name: [turn["seconds"] for turn in turns] for w, turns in replies.items()}
    print(f"  {'':15}{'median ms':>10}{'10% to 90%':>18}{'busy cores':>12}")
    for worker, turns in replies.items():
        low, median, high = np.percentile(seconds[worker.name], [10, 50, 90]) * 1e3
        spread, cores = f"{low:.2f} to {high:.2f}", np.median([turn["cores"] for turn in turns])
        print(f"  {worker.name:15}{median:10.2f}{spread:>18}{cores:12.1f}   {worker.versions}")
    ours, *peers = seconds
    for peer in peers:
        ratios = np.median(seconds[peer], axis=1) / np.median(seconds[ours], axis=1)
        print(
            f"  {ours} runs at {np.median(ratios):.2f}x the speed of {peer} "
            f"(median of {len(ratios)} turns, from {ratios.min():.2f}x to {ratios.max():.2f}x)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--turns", type=int, default=11, help="turns for each contender (default: %(default)s)")
    add("--small", action="store_true", help="use tiny sizes, only to see that it all works")
    args = parser.parse_args()
    if args.turns < 1:
        parser.error(f"--turns must be at least 1, not {args.turns}")

    print(machine(), flush=True)
    for name in args.workloads:
        measure(name, WORKLOADS[name].small() if args.small else WORKLOADS[name], args.turns)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
