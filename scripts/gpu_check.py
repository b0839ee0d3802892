"""Builds jzch against the installed jax and checks it on the GPU: `make gpu-check`.

It needs no network and installs nothing. It exits with 0 if every stage passed, with 1 if one
failed, and otherwise with 3. See docs/gpu-check.md.
"""

import argparse
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checking.build import NATIVE, fingerprint
from checking.commands import RUNNING, Shell, end_group
from checking.device import Device, find_device
from checking.stages import ROOT, Stages, build_folder, environment
from checking.summary import History, Outcome, StageError, Status, Summary

# In order of value, with the seconds that each stage may take from its own start. The stages of a
# phase run side by side, so the benchmark has the GPU to itself.
PHASES = [
    {"build": 400},
    {"quick": 240},
    {"benchmark": 400},
    {"hardware": 480, "memcheck": 480, "racecheck": 480},
    {"kernels": 540},
]
LIMITS = {name: seconds for phase in PHASES for name, seconds in phase.items()}
PROBE_SECONDS = 120
CHECKED = (*NATIVE, "jzch", "tests", "benchmarks", "scripts", "pyproject.toml")


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.deadline = options, time.monotonic() + options.within
        self.chosen = [name for name in LIMITS if name in ("build", *options.stages)]
        self.summary = Summary(options.logs / "summary.txt", LIMITS, self.chosen)
        self.environment = environment(options.rehearse_on_cpu)

    def run(self) -> None:
        options, summary = self.options, self.summary
        seconds = min(PROBE_SECONDS * options.patience, options.within)
        try:
            device = find_device(self.environment, options.rehearse_on_cpu, seconds)
        except StageError as error:
            summary.record(["build"], Outcome(error.status, str(error)))
            return
        summary.device, summary.rehearsal = str(device), device.rehearsal
        path = build_folder(device.rehearsal) / "passed.json"
        history = History(path, fingerprint(ROOT, CHECKED, device))
        earlier = history.passed.keys() - {"build"} if options.resume else set()
        for name in earlier:
            outcome = history.passed[name]
            summary.record([name], outcome._replace(note=f"{outcome.note} (an earlier run)"))

        for phase in PHASES:
            names = [name for name in phase if name in self.chosen and name not in earlier]
            with ThreadPoolExecutor(len(phase)) as pool:
                list(pool.map(lambda name: self.run_stage(name, device, history), names))
            if summary.outcomes["build"].status != Status.PASSED:
                return
            if time.monotonic() >= self.deadline:
                return

    def run_stage(self, name: str, device: Device, history: History) -> None:
        def record(outcome: Outcome) -> None:
            history.record(name, outcome)
            self.summary.record([name], outcome)

        log, start = self.options.logs / f"{name}.log", time.monotonic()
        log.write_text("")
        record(Outcome(Status.UNFINISHED, f"{log.name} has its results so far"))
        print(f"== {name}: writing {log}\n", end="", flush=True)
        deadline = min(start + LIMITS[name] * self.options.patience, self.deadline)
        stages = Stages(Shell(ROOT, self.environment, log, deadline), device)
        try:
            status, note = Status.PASSED, getattr(stages, name)()
        except StageError as error:
            status, note = error.status, str(error)
        except Exception as error:  # The other stages may still work.
            traceback.print_exc()
            status, note = Status.UNFINISHED, f"gpu-check itself raised {error!r}"
        record(Outcome(status, note, time.monotonic() - start))
        shown = log.exists() and (status != Status.PASSED or name == "benchmark")
        tail = log.read_text(errors="replace").splitlines()[-25:] if shown else []
        print(
            "\n".join([*(line[:200] for line in tail), f"== {name} {status}: {note}"]), flush=True
        )


def interrupt(number: int, _frame: object) -> None:
    for group in list(RUNNING):
        end_group(group)
    os._exit(128 + number)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=LIMITS, default=[*LIMITS], help="it builds if it has to")
    add("--resume", action="store_true", help="keeps the stages that these sources have passed")
    add("--within", type=float, default=math.inf, help="the seconds after which it stops")
    add("--patience", type=float, default=1, help="multiplies each stage's time limit")
    add("--logs", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for results")
    add("--rehearse-on-cpu", action="store_true", help="tries this script where there is no GPU")
    options = parser.parse_args(arguments)
    options.logs = options.logs.resolve()
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    check = Check(parse_options(arguments))
    check.run()
    print(f"\n{check.summary.text()}", end="")
    return check.summary.verdict()[0]


if __name__ == "__main__":
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = [Path(sys.executable).parent, os.environ["PATH"], toolkit]
    os.environ["PATH"] = os.pathsep.join(map(str, folders))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    sys.exit(main())
