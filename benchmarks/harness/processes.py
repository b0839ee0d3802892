"""Starts each contender in a process, and if need be an environment, of its own."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness.workloads import Tables

BENCHMARKS = Path(__file__).resolve().parents[1]
BUILD = BENCHMARKS.parent / "build"

# The arguments of each `pip install`. TorchRec asks for FBGEMM's CUDA build, which would replace
# the CPU one, so its other requirements are listed by hand.
PEER_PACKAGES = (
    "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy",
    "tensordict torchmetrics==1.0.3 tqdm pyre-extensions",
    "--no-deps torchrec==1.8.0",
)


@dataclass(frozen=True)
class Setup:
    """How to start a contender. It is in `contenders/NAME.py`, unless `module` names another."""

    variables: dict[str, str]
    peer_environment: bool = False
    module: str | None = None
    one_core: bool = False


# jzch asks for huge pages, so its peers get them too: from PyTorch's allocator, or from glibc's.
JZCH = Setup({"JAX_PLATFORMS": "cpu", "JZCH_BACKEND": "native"})
JAX = Setup({"JAX_PLATFORMS": "cpu", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
TORCH = Setup({"THP_MEM_ALLOC_ENABLE": "1"}, peer_environment=True)
SETUPS = {
    "jzch": JZCH,
    "jzch_collection": JZCH,
    "jzch_jax": Setup(JAX.variables | {"JZCH_BACKEND": "jax"}, module="jzch"),
    "jzch_adagrad": Setup(JZCH.variables | {"BENCHMARK_RULE": "adagrad"}, module="jzch"),
    "jzch_per_row": Setup(JZCH.variables | {"BENCHMARK_RULE": "per_row"}, module="jzch"),
    "jzch_shared": Setup(JZCH.variables | {"BENCHMARK_RULE": "shared"}, module="jzch"),
    "jzch_frozen": JZCH,
    "fbgemm": TORCH,
    "fbgemm_int8": TORCH,
    "fbgemm_sharded": TORCH,
    "torchrec": TORCH,
    "jax_scatter": JAX,
    "optax_dense": JAX,
    "floor": Setup({}),
    "jzch_one_core": replace(JZCH, module="jzch", one_core=True),
    "fbgemm_one_core": replace(TORCH, module="fbgemm", one_core=True),
}


def peer_python() -> Path:
    """Return the peers' Python, after making its environment if that is missing or stale."""
    venv = BUILD / "peer-venv"
    python, stamp = venv / "bin" / "python", venv / "installed.txt"
    wanted = " ".join(PEER_PACKAGES)
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {wanted} in {venv}", flush=True)
        base = None if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
        try:
            subprocess.run([base or sys.executable, "-m", "venv", venv], check=True)
            for packages in PEER_PACKAGES:
                subprocess.run(
                    [python, "-m", "pip", "install", "-q", *packages.split()], check=True
                )
        except subprocess.CalledProcessError:
            sys.exit(f"error: could not install {wanted}. They are known to work on Python 3.11.")
        stamp.write_text(wanted)
    return python


def keep_to_one_core() -> None:
    """Libraries size their thread pools by the cores that they may use."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


class Worker:
    """A process that keeps one contender's tables alive between its turns. See worker.py."""

    def __init__(self, name: str, tables: Tables, stack: ExitStack) -> None:
        setup = SETUPS[name]
        if setup.one_core and not hasattr(os, "sched_setaffinity"):
            sys.exit(f"error: {name} must keep to one core, which only Linux can arrange.")
        python: list[Any] = [peer_python() if setup.peer_environment else sys.executable]
        variables = dict(os.environ) | setup.variables
        paths = [str(BENCHMARKS), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # Without -P, the jzch of the current folder would be imported in place of the right one.
        python += ["-P", "-m", "harness.worker"]
        self.name = name
        self._process = stack.enter_context(
            subprocess.Popen(
                [*python, setup.module or name, json.dumps(asdict(tables))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=variables,
                preexec_fn=keep_to_one_core if setup.one_core else None,
                start_new_session=True,  # Ctrl-C reaches this process alone, which ends the worker.
            )
        )
        stack.callback(self._process.kill)

    def ask(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()

    def send(self, *request: Any) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        except BrokenPipeError:
            sys.exit(self._ended())

    def receive(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        sys.exit(self._ended())

    def _ended(self) -> str:
        return f"error: the {self.name} worker ended with status {self._process.wait()}."


def ask_all(workers: list[Worker], *request: Any) -> list[Any]:
    """Let the workers answer at the same time. It is for work that is not timed."""
    for worker in workers:
        worker.send(*request)
    return [worker.receive() for worker in workers]
