"""Builds jzch against this Python's jax, and tests and times it on the GPU: `make gpu-check`.

It needs no network and installs nothing. It goes on after a stage that fails, and exits with 1 if
any stage failed or if there is no GPU. See docs/gpu-check.md.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("build", "backends", "benchmark", "hardware", "memcheck", "racecheck", "kernels")
# It prints the GPU's architecture, such as 90, and raises if JAX has no GPU.
FIND_GPU = "import jax; print(jax.devices('cuda')[0].compute_capability.replace('.', ''))"
# It asks the driver for the size of the allocation that holds a small array, and fails on a pool.
CHECK_UNPOOLED = """
import ctypes, jax, numpy
array, size = jax.device_put(numpy.ones(256, numpy.float32)), ctypes.c_size_t()
RANGE_SIZE, address = 12, ctypes.c_uint64(array.unsafe_buffer_pointer())
error = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(ctypes.byref(size), RANGE_SIZE, address)
assert error == 0 and size.value < 2**20, "This allocator is a pool, which hides overruns."
"""


class Stage:
    """One stage of the check. Each name in STAGES is a method, which returns whether it passed."""

    def __init__(self, log: Path, libraries: Path, site: Path, architecture: str | None) -> None:
        self.log, self.libraries, self.site, self.architecture = log, libraries, site, architecture
        self.rehearsal = architecture is None
        self.kinds = ["cpu", "host"] if self.rehearsal else ["cpu", "host", "cuda"]
        paths = [site, ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
        tools = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{tools}",
            "PYTHONPATH": ":".join(str(path) for path in paths if path),
            "PYTHONSAFEPATH": "1",  # Or Python would import the checkout, which has no libraries.
            "PYTHONUNBUFFERED": "1",
            "JZCH_BACKEND": "native",  # Kernels that cannot run must fail, and not be replaced.
            "JAX_PLATFORMS": "cpu" if self.rehearsal else "cuda,cpu",
            "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # The tests' dense layers must not use TF32.
            "JAX_COMPILATION_CACHE_DIR": str(ROOT / "build/programs"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        if self.rehearsal:
            self.environment |= {"JZCH_REHEARSE_ON_CPU": "1", "JAX_NUM_CPU_DEVICES": "1"}

    def build(self) -> bool:
        # It starts afresh, since files' times are unreliable in a tree copied from another machine.
        shutil.rmtree(self.libraries, ignore_errors=True)
        flags = [f"-DPython_EXECUTABLE={sys.executable}", f"-DJZCH_CUDA={not self.rehearsal}"]
        if not self.rehearsal:  # With -lineinfo, compute-sanitizer names the lines of the source.
            flags += [f"-DCMAKE_CUDA_ARCHITECTURES={self.architecture}-real"]
            flags += ["-DCMAKE_CUDA_FLAGS=-lineinfo"]
        configured = self.run("cmake", "-S", ROOT, "-B", self.libraries, *flags)
        return configured and self.run("cmake", "--build", self.libraries, "-j", os.cpu_count())

    def backends(self) -> bool:
        twin = "tests/backend/test_jax_backend.py::test_each_scenario_matches_the_native_kernels"
        return self.pytest("tests/backend/test_backends.py", twin)

    def benchmark(self) -> bool:
        command = [sys.executable, "benchmarks/gpu/run.py", *(["--small"] * self.rehearsal)]
        output = self.log.with_suffix(".json")
        return self.run(*command, "--output", output, XLA_PYTHON_CLIENT_PREALLOCATE="true")

    def hardware(self) -> bool:
        # One test takes 20 GB, and some read the dumps that a cached program does not leave.
        self.environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        return self.pytest("tests/backend/test_gpu.py", processes=4)

    def memcheck(self) -> bool:
        # In a pool, an access past the end of one array lands unnoticed in the next.
        for allocator in ("platform", "cuda_async"):
            self.environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = allocator
            if self.rehearsal or self.run(sys.executable, "-c", CHECK_UNPOOLED):
                # CUB works in scratch that jzch sizes. XLA makes CUDA calls that are meant to fail.
                flags = ("--kernel-name=kns=cub", "--padding=256", "--report-api-errors=no")
                return self.sanitize("--tool=memcheck", *flags)
        return False

    def racecheck(self) -> bool:
        return self.sanitize("--tool=racecheck")

    def kernels(self) -> bool:
        # These folders need packages or data that may be missing, and test no CUDA kernel.
        ignored = [f"--ignore=tests/{name}" for name in ("examples", "inputs", "tooling")]
        return self.pytest("-m", "kernels", *ignored, "--ignore=tests/backend/test_backends.py")

    def pytest(self, *selection: str, processes: int = 10) -> bool:
        """Compiling takes most of the time, so several processes share the GPU."""
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-n", "auto"]
        flags = [f"--maxprocesses={processes}", "--continue-on-collection-errors"]
        return self.run(*command, *flags, *selection, XLA_FLAGS=self.xla_flags())

    def sanitize(self, *flags: str) -> bool:
        """Gives each case a process of its own, since compute-sanitizer can crash in a long one."""
        script = [sys.executable, str(ROOT / "tests/support/every_kernel.py")]
        tool = ["compute-sanitizer", *flags, "--kernel-name=kns=jzch", "--error-exitcode=1"]
        tool += ["--launch-timeout=120", "--print-limit=20"]
        command = script if self.rehearsal else [*tool, *script]
        self.environment["XLA_FLAGS"] = f"{self.xla_flags()} --xla_gpu_enable_command_buffer="
        cases = subprocess.check_output([*script, "--list"], env=self.environment, text=True)
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            passed = list(pool.map(lambda case: self.run(*command, case), cases.split()))
        return bool(passed) and all(passed)

    def xla_flags(self) -> str:
        """Returns the user's flags, and one that makes compiling quicker."""
        level = "xla_backend_optimization_level" if self.rehearsal else "xla_gpu_autotune_level"
        return f"{os.environ.get('XLA_FLAGS', '')} --{level}=0".strip()

    def install(self) -> None:
        """Copies the package and the libraries to the folder from which the stage imports jzch."""
        ignored = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / "jzch", self.site / "jzch", ignore=ignored)
        for kind in self.kinds:
            library = shutil.copy(self.libraries / f"libjzch_{kind}.so", self.site / "jzch/ffi")
            # An editable install comes before PYTHONPATH, and would load its own libraries.
            self.environment[f"JZCH_{kind.upper()}_LIBRARY"] = str(library)

    def run(self, *words: object, **variables: str) -> bool:
        """Runs a command with its output in the log, and returns whether it succeeded."""
        command, env = [*map(str, words)], self.environment | variables
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            if status := subprocess.call(command, cwd=ROOT, env=env, stdout=log, stderr=log):
                print(f"Exit status {status} from", *command, file=log)
        return status == 0


def run_stage(name: str, output: Path, libraries: Path, architecture: str | None) -> bool:
    """Runs a stage, prints its result, and returns whether it passed."""
    log, start = output / f"{name}.log", time.monotonic()
    log.write_text("")
    print(f"== {name} is writing {log}", flush=True)
    with tempfile.TemporaryDirectory() as site:
        stage = Stage(log, libraries, Path(site), architecture)
        try:
            if name != "build":
                stage.install()
            passed = getattr(stage, name)()
        except (OSError, subprocess.CalledProcessError) as error:  # Such as a missing tool.
            log.write_bytes(log.read_bytes() + f"{error}\n".encode())
            passed = False
    lines = log.read_text(errors="replace").splitlines()
    print(*lines[-1 if passed and name != "benchmark" else -25 :], sep="\n")
    result = "passed" if passed else "FAILED"
    print(f"== {name} {result} after {time.monotonic() - start:.0f} s", flush=True)
    return passed


def find_architecture() -> str:
    """Asks JAX in another process, so that this one holds none of the GPU's memory."""
    environment = os.environ | {"JAX_PLATFORMS": "cuda,cpu"}
    try:
        output = subprocess.check_output([sys.executable, "-c", FIND_GPU], env=environment)
    except subprocess.CalledProcessError:
        sys.exit(f"error: JAX finds no GPU. Check nvidia-smi, and the jax of {sys.executable}.")
    return output.split()[-1].decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="by default, all of them")
    add("--libraries", type=Path, help="a folder of libjzch_*.so to use in place of a build")
    add("--logs", type=Path, default=ROOT / "build/gpu-check", help="the folder for the results")
    add("--rehearse-on-cpu", action="store_true", help="tries the stages where there is no GPU")
    options = parser.parse_args()

    architecture = None if options.rehearse_on_cpu else find_architecture()
    built = ROOT / "build" / ("gpu-rehearsal" if options.rehearse_on_cpu else "gpu")
    libraries, logs = (options.libraries or built).resolve(), options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    chosen = [name for name in STAGES if name in options.stages]
    if options.libraries and "build" in chosen:
        chosen.remove("build")
    if not chosen:
        parser.error("--libraries takes the place of the build, so choose another stage")
    where = "in a rehearsal on the CPU" if options.rehearse_on_cpu else f"on sm_{architecture}"
    if failed := [name for name in chosen if not run_stage(name, logs, libraries, architecture)]:
        sys.exit(f"FAILED {where}: {', '.join(failed)}.")
    print(f"Passed {where}: {', '.join(chosen)}.")


if __name__ == "__main__":
    main()
