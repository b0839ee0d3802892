"""What each stage runs, and in what environment."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from checking.build import build
from checking.commands import Shell
from checking.device import Device
from checking.sanitizer import run_cases, sanitize
from checking.summary import StageError, Status
from checking.testing import run_tests

ROOT = Path(__file__).resolve().parents[2]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Compiling takes most of the tests' time, and a core each. But processes take turns on the GPU, and
# each has a context in its memory.
PROCESSES = min(max(CORES - 1, 1), 10)
# These would choose other libraries, other tests, or an allocator that keeps no statistics.
NOT_INHERITED = ("JZCH_", "PYTEST_", "JAX_PLATFORM", "XLA_PYTHON_CLIENT_ALLOCATOR")


def build_folder(rehearsal: bool) -> Path:
    return ROOT / "build" / ("gpu-rehearsal" if rehearsal else "gpu")


def environment(rehearsal: bool) -> dict[str, str]:
    folder, inherited = build_folder(rehearsal), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [folder / "site", ROOT / "tests", ROOT / "benchmarks", *filter(None, inherited)]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)},
        # A rehearsal, like one GPU, has one device.
        **({"JZCH_REHEARSE_ON_CPU": "1", "JAX_NUM_CPU_DEVICES": "1"} if rehearsal else {}),
        "JAX_PLATFORMS": "cpu" if rehearsal else "cuda,cpu",  # No falling back to the CPU.
        "JZCH_BACKEND": "native",  # Nor to the JAX backend.
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # The tests' dense layers must not use TF32.
        "JAX_COMPILATION_CACHE_DIR": str(folder / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


@dataclass(frozen=True)
class Stages:
    """Each stage is a method, which returns a note if it passed and raises StageError if not."""

    shell: Shell
    device: Device

    def build(self) -> str:
        note = build(self.shell, self.device, build_folder(self.device.rehearsal), CORES)
        self.shell.log.unlink()  # It has nothing to tell.
        return note

    def quick(self) -> str:
        # Those tests skip on the CPU unless a library is named.
        library = build_folder(True) / "site/jzch/ffi/libjzch_cpu.so"
        variables = {"JZCH_CPU_LIBRARY": str(library)} if self.device.rehearsal else {}
        return self._test(PROCESSES, "tests/backend/test_backends.py", **variables)

    def benchmark(self) -> str:
        output = self.shell.log.with_suffix(".json")
        output.unlink(missing_ok=True)
        command = [sys.executable, "benchmarks/gpu/run.py", "--output", output]
        command += ["--small"] if self.device.rehearsal else []
        try:
            status = self.shell.run(*command, XLA_PYTHON_CLIENT_PREALLOCATE="true")
        finally:  # A wrong result is a failure even if the time then ran out.
            errors = json.loads(output.read_text())["errors"] if output.exists() else {}
            if "jzch" in errors:
                raise StageError(Status.FAILED, errors["jzch"][0])
        if errors:
            notes = "; ".join(f"{name}, {each[0]}" for name, each in errors.items())
            raise StageError(Status.UNFINISHED, f"jzch was timed, but not all beside it: {notes}")
        if status != 0:
            raise StageError(Status.FAILED, f"it exited with status {status}")
        return "its table says which targets were met"

    def hardware(self) -> str:
        # Few processes, since one test takes 20 GB. No cache, since some read what compiling dumps.
        variables = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        return self._test(min(PROCESSES, 4), "tests/backend/test_gpu.py", **variables)

    def memcheck(self) -> str:
        return self._sanitize("memcheck")

    def racecheck(self) -> str:
        return self._sanitize("racecheck")

    def kernels(self) -> str:
        # Only files with a mark are imported, since others need packages that may be missing. The
        # examples need data too, and the quick stage has test_backends.py.
        files = [
            path.relative_to(ROOT)
            for path in sorted(ROOT.glob("tests/*/test_*.py"))
            if re.search(r"mark\.(kernels|portable)", path.read_text())
            and not path.name.startswith(("test_example_", "test_backends."))
        ]
        return self._test(PROCESSES, "-m", "kernels or portable", *files)

    def _test(self, processes: int, *selection: object, **variables: str) -> str:
        flags = self._flags()
        return run_tests(self.shell, self.device, processes, selection, **flags, **variables)

    def _sanitize(self, tool: str) -> str:
        script = "tests/support/every_kernel.py"
        flags = self._flags("--xla_gpu_enable_command_buffer=")
        if self.device.rehearsal:
            run_cases(self.shell, [], script, **flags)
            raise StageError(Status.NOT_RUN, "its cases work, but compute-sanitizer needs a GPU")
        return sanitize(self.shell, tool, script, **flags)

    def _flags(self, *more: str) -> dict[str, str]:
        """XLA's, for quick compiling."""
        cpu, gpu = "--xla_backend_optimization_level=0", "--xla_gpu_autotune_level=0"
        flags = [*os.environ.get("XLA_FLAGS", "").split(), cpu if self.device.rehearsal else gpu]
        return {"XLA_FLAGS": " ".join([*flags, *more])}
