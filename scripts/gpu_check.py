"""Builds jzch against the installed jax and checks it on the GPU: `make gpu-check`.

It needs no network and installs nothing. It needs jzch's dependencies, those of its tests, CMake,
nvcc and compute-sanitizer. Time limits end it within 8 minutes.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable
CORES = len(os.sched_getaffinity(0))

# The stages of a phase run side by side, and must end by this many seconds from the start, so time
# that one phase leaves goes to the next. The benchmark has the GPU to itself.
PHASES = [
    (("build",), 200),
    (("kernels", "hardware", "memcheck", "racecheck"), 360),
    (("benchmark",), 470),
]
STAGES = [name for names, _ in PHASES for name in names]
PROBE_SECONDS = 30
PROBE = """
import json, jax
device = jax.devices()[0]
capability = getattr(device, "compute_capability", "")
print(json.dumps([device.platform, device.device_kind, capability, jax.__version__]))
"""
# An editable install of jzch would take precedence over PYTHONPATH.
CHECK_IMPORT = """
import pathlib, sys, jzch
if not pathlib.Path(jzch.__file__).is_relative_to(sys.argv[1]):
    sys.exit(f"Python imports {jzch.__file__}, not this build. Uninstall that copy of jzch.")
print(jzch.Table.create(8, 1))
"""
RUNNING: set[int] = set()  # The process groups that the stages have started.


class StageError(Exception):
    """Why a stage failed."""


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    note: str


class Stage:
    """One run of a stage. Each name in STAGES is a method that returns a note or raises."""

    def __init__(self, name: str, limit: float, options: argparse.Namespace) -> None:
        self.name, self.limit, self.options = name, limit, options
        self.log = options.logs / f"{name}.log"
        self.folder = ROOT / "build" / ("gpu-rehearsal" if options.rehearse_on_cpu else "gpu")
        self.site = self.folder / "site"
        self.start = time.monotonic()

    def outcome(self) -> Outcome:
        self.log.write_text("")
        try:
            if self.name != "build" and not (self.site / "built").exists():
                raise StageError("not run: it needs a build stage that passed")
            passed, note = True, getattr(self, self.name)()
        except (StageError, OSError) as error:
            passed, note = False, str(error)
        return Outcome(self.name, passed, time.monotonic() - self.start, note)

    def build(self) -> str:
        shutil.rmtree(self.site, ignore_errors=True)
        unwanted = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / "jzch", self.site / "jzch", ignore=unwanted)
        tree, architecture = self.folder / "cmake", self.options.architecture
        generator = ["-GNinja"] if shutil.which("ninja") else []
        settings = [
            "-DJZCH_CUDA=ON",
            f"-DPython_EXECUTABLE={PYTHON}",
            f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real",
            "-DCMAKE_CUDA_FLAGS=-lineinfo",  # So that the sanitizer names source lines.
        ]
        self.run("cmake", "-S", ROOT, "-B", tree, *generator, *settings)
        libraries = ("jzch_cpu", "jzch_cuda", "jzch_host")
        self.run("cmake", "--build", tree, "-j", CORES, "--target", *libraries)
        self.run("cmake", "--install", tree, "--prefix", self.site)
        self.run(PYTHON, "-c", CHECK_IMPORT, self.site)
        (self.site / "built").touch()
        return f"for sm_{architecture}"

    def kernels(self) -> str:
        examples = ["--ignore-glob=*test_example_*", "--ignore=tests/test_ratings_file.py"]
        return self.pytest(min(CORES - 5, 11), "-m", "kernels", *examples)  # They need extras.

    def hardware(self) -> str:
        return self.pytest(min(CORES // 5, 3), "tests/test_gpu.py")

    def memcheck(self) -> str:
        # CUB works in scratch that jzch sizes, so its kernels are checked too. XLA makes CUDA calls
        # that it expects to fail, and jzch checks its own.
        return self.sanitize("--kernel-name=kns=cub", "--padding=256", "--report-api-errors=no")

    def racecheck(self) -> str:
        return self.sanitize()

    def benchmark(self) -> str:
        small = ["--small"] if self.options.rehearse_on_cpu else []
        self.run(PYTHON, "benchmarks/gpu.py", *small, XLA_PYTHON_CLIENT_PREALLOCATE="true")
        return "its table says which targets were met"

    def pytest(self, workers: int, *selection: str) -> str:
        report = self.folder / f"{self.name}.xml"
        report.unlink(missing_ok=True)
        flags = ["-v", "--tb=short", "--durations=10", f"--junitxml={report}", "-p", "xdist"]
        flags += ["-p", "no:cacheprovider", f"--numprocesses={workers if workers > 1 else 0}"]
        self.run(
            *(PYTHON, "-m", "pytest", *flags, *selection),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            JAX_DEFAULT_MATMUL_PRECISION="highest",  # The tests' dense layers must not use TF32.
            XLA_FLAGS="--xla_gpu_autotune_level=0",
        )
        cases = list(ElementTree.parse(report).iter("testcase"))
        skipped = [case for case in cases if case.find("skipped") is not None]
        for case in skipped:
            module, name = case.attrib["classname"], case.attrib["name"]
            needed = "test_gpu" in module + name or "test_backends" in module + name
            if needed and not self.options.rehearse_on_cpu:
                raise StageError(f"{module} {name} skipped, but must run on a GPU")
        return f"{len(cases) - len(skipped)} passed, {len(skipped)} skipped"

    def sanitize(self, *flags: str) -> str:
        if self.options.rehearse_on_cpu:
            self.run(PYTHON, "tests/every_kernel.py")
            return "ran its case, without compute-sanitizer"
        tool = ["compute-sanitizer", f"--tool={self.name}", "--error-exitcode=1"]
        tool += ["--kernel-name=kns=jzch", "--launch-timeout=120", "--print-limit=20", *flags]
        case = ["--own-allocations"] if self.name == "memcheck" else []
        self.run(
            *(*tool, PYTHON, "tests/every_kernel.py", *case),
            # In XLA's default pool, an access past one array lands unnoticed in the next.
            XLA_PYTHON_CLIENT_ALLOCATOR="platform",
            XLA_FLAGS="--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0",
        )
        return "no errors"

    def run(self, *words: object, **variables: str) -> None:
        """Runs a command into the log, and ends it with its children when the time is up."""
        command = [str(word) for word in words]
        rehearsal = self.options.rehearse_on_cpu
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("JZCH_")},
            "PYTHONPATH": os.pathsep.join(map(str, self.import_path())),
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",
            "JAX_PLATFORMS": "cpu" if rehearsal else "cuda,cpu",
            "JZCH_REHEARSE_ON_CPU": "1" if rehearsal else "",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # Some tests read what compiling dumps.
            **variables,
        }
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        RUNNING.add(process.pid)
        try:
            status = process.wait(self.start + self.limit - time.monotonic())
        except subprocess.TimeoutExpired:
            raise StageError("ran out of time; --patience gives it longer") from None
        finally:
            end_group(process.pid)
            process.wait()
        if status != 0:
            raise StageError(f"{Path(command[0]).name} exited with status {status}")

    def import_path(self) -> list[object]:
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return [self.site, ROOT / "tests", ROOT / "benchmarks", *inherited]


def end_group(group: int) -> None:
    RUNNING.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def interrupt(number: int, _frame: object) -> None:
    for group in list(RUNNING):
        end_group(group)
    os._exit(128 + number)


def find_device(rehearsal: bool) -> tuple[str, str]:
    """Returns a description of JAX's default device, and the architecture to build for."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if rehearsal:
        environment["JAX_PLATFORMS"] = "cpu"
    try:
        output = subprocess.check_output(
            [PYTHON, "-c", PROBE], env=environment, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        sys.exit(f"gpu-check FAILED: JAX did not start in {PROBE_SECONDS} s.")
    except subprocess.CalledProcessError:
        sys.exit(f"gpu-check FAILED: {PYTHON} cannot start JAX. Name another with PYTHON=.")
    platform, kind, capability, version = json.loads(output.splitlines()[-1])
    if rehearsal:
        return f"REHEARSAL on the CPU, which shows nothing about a GPU; jax {version}", "90"
    if platform != "gpu":
        sys.exit(
            f"gpu-check FAILED: JAX's default device is {platform}, not a GPU. Check nvidia-smi "
            "and JAX_PLATFORMS, and that jax[cuda12] or jax[cuda13] is installed."
        )
    return f"{kind}; jax {version}", capability.replace(".", "")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="without build, uses the last")
    add("--logs", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for logs")
    add("--patience", type=float, default=1, help="multiplies the time limits, for fewer cores")
    add("--rehearse-on-cpu", action="store_true", help="tries this script where there is no GPU")
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    os.environ["PATH"] = os.pathsep.join(
        [str(Path(PYTHON).parent), os.environ["PATH"], str(toolkit)]
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    device, options.architecture = find_device(options.rehearse_on_cpu)
    options.logs.mkdir(parents=True, exist_ok=True)

    outcomes: list[Outcome] = []
    for names, deadline in PHASES:
        limit = start + deadline * options.patience - time.monotonic()
        stages = [Stage(name, limit, options) for name in names if name in options.stages]
        for stage in stages:
            print(f"== {stage.name}: writing {stage.log}", flush=True)
        with ThreadPoolExecutor(len(names)) as pool:
            for stage, outcome in zip(stages, pool.map(Stage.outcome, stages), strict=True):
                outcomes.append(outcome)
                if not outcome.passed or stage.name == "benchmark":
                    tail = stage.log.read_text(errors="replace").splitlines()[-25:]
                    print(f"-- the end of {stage.log.name}", *tail, sep="\n", flush=True)

    lines = [f"gpu-check: {device}"]
    for each in outcomes:
        verdict = "passed" if each.passed else "FAILED"
        lines.append(f"  {each.name:<10} {verdict} {each.seconds:4.0f} s  {each.note}")
    lines += [f"  {name:<10} not chosen" for name in STAGES if name not in options.stages]
    summary = "\n".join(lines) + "\n"
    (options.logs / "summary.txt").write_text(summary)
    print(f"\n{summary}", end="")
    return 0 if all(each.passed for each in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
