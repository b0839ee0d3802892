"""Shows that the emulation can fail: faulty kernels and mutated sources must each be caught.

`make emulate` gives it two configured build folders, ASan's and TSan's, and the settings that load
ASan into Python.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TEST = "tests/backend/test_backends.py::test_results_match_the_cpu_and_repeat"

# The kernels of misuse.cu, and what must be said of each.
MISUSES = {
    "divergent-barriers": "divergent barriers",
    "skipped-barrier": "ended without the barrier",
    "absent-lane": "do not all arrive",
    "omitted-caller": "omits the calling lane",
    "foreign-source": "is outside mask",
    "mixed-operations": "different operations",
    "misaligned-load": "misaligned address",
    "misaligned-store": "misaligned address",
    "red-zone": "use-after-poison",
    "unset-shared": "out of bounds",
    "empty-grid": "invalid launch",
}
SYMPTOMS = ("CUDA emulation (seed", "ERROR: AddressSanitizer", "runtime error:", "AssertionError")
RACE = "SUMMARY: ThreadSanitizer: data race"
INCLUDED_BY = {"evict.cuh": "admit.cu"}


class Mutation(NamedTuple):
    name: str
    source: str
    old: str
    new: str
    scenario: str = ""


MUTATIONS = [
    Mutation(
        "a removed barrier",
        "evict.cuh",
        "counts[threadIdx.x] = 0;\n    __syncthreads();",
        "counts[threadIdx.x] = 0;",
        "evicting",
    ),
    Mutation(
        "an off-by-one",
        "evict.cuh",
        "equal_before < cut.ties",
        "equal_before + 1 < cut.ties",
        "evicting",
    ),
]

# While blocks run one at a time, these change no result.
RACES = [
    Mutation(
        "an atomic made plain",
        "runs.cu",
        "atomicAdd(&plan.totals->runs, 1U)",
        "plan.totals->runs++",
    ),
    Mutation(
        "a volatile load made plain", "plan.cu", "AtomicWords::Load(&cells[cell])", "cells[cell]"
    ),
]


def run(*command, **settings):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout + done.stderr


def require(holds, problem, output=""):
    if not holds:
        sys.exit(f"{output}\n{problem}")


def cmake(*arguments):
    status, output = run("cmake", *arguments)
    require(status == 0, "The build failed.", output)


def check_misuses(build):
    cmake("--build", build, "--target", "misuse", "jzch_emulation")
    for name, message in MISUSES.items():
        status, output = run(build / "tests/emulation/misuse", name)
        require(status != 0 and message in output, f"Not caught: {name}.", output)
    print(f"Caught {len(MISUSES)} misuses of CUDA.")


def run_scenario(build, library, scenario, settings):
    path = build / f"tests/emulation/lib{library}.so"
    command = [sys.executable, "-m", "pytest", "-q", "--capture=no", f"{TEST}[{scenario}]"]
    return run(*command, **settings, JZCH_CPU_LIBRARY=str(path))


def build_mutant(build, mutation, target):
    text = (ROOT / "csrc/cuda" / mutation.source).read_text()
    require(text.count(mutation.old) == 1, f"{mutation.source} must have {mutation.old!r} once.")
    # A header is found first beside the copy of the source that includes it.
    copy = build / "mutant" / INCLUDED_BY.get(mutation.source, mutation.source)
    changed = copy.parent / "cuda" / mutation.source if mutation.source in INCLUDED_BY else copy
    changed.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text((ROOT / "csrc/cuda" / copy.name).read_text())
    changed.write_text(text.replace(mutation.old, mutation.new))
    cmake(build, f"-DJZCH_MUTANT={copy}")
    cmake("--build", build, "--target", target)


def check_mutation(build, mutation, settings):
    build_mutant(build, mutation, "jzch_mutant")
    status, output = run_scenario(build, "jzch_mutant", mutation.scenario, settings)
    symptom = next((line for line in output.splitlines() if any(s in line for s in SYMPTOMS)), None)
    require(status != 0 and symptom, f"Not caught: {mutation.name}.", output)
    print(f"Caught {mutation.name} in {mutation.source}: {symptom}")


def check_race(name, *command):
    status, output = run("setarch", "-R", *command, TSAN_OPTIONS="halt_on_error=1")
    summary = next((line for line in output.splitlines() if RACE in line), None)
    require(status != 0 and summary, f"Not caught: {name}.", output)
    print(f"Caught {name}: {summary}")


def check_races(build):
    programs = build / "tests/emulation"
    cmake("--build", build, "--target", "misuse")
    check_race("a message between blocks", programs / "misuse", "unfenced-message")
    for mutation in RACES:
        build_mutant(build, mutation, "races_mutant")
        check_race(f"{mutation.name} in {mutation.source}", programs / "races_mutant")


def main():
    build, tsan_build = (Path(folder).resolve() for folder in sys.argv[1:3])
    settings = dict(setting.split("=", 1) for setting in sys.argv[3:])
    check_misuses(build)
    for scenario in sorted({mutation.scenario for mutation in MUTATIONS}):
        status, output = run_scenario(build, "jzch_emulation", scenario, settings)
        require(status == 0 and "1 passed" in output, f"{scenario} fails unmutated.", output)
    for mutation in MUTATIONS:
        check_mutation(build, mutation, settings)
    check_races(tsan_build)


if __name__ == "__main__":
    main()
