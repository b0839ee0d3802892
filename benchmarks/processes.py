"""Starts each contender in a process, and if need be an environment, of its own."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from workloads import Tables

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"

# The arguments of each `pip install`. TorchRec asks for FBGEMM's CUDA build, which would replace
# the CPU one, so its other requirements are listed by hand.
PEER_PACKAGES = (
    "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy",
    "tensordict torchmetrics==1.0.3 tqdm pyre-extensions",
    "--no-deps torchrec==1.8.0",
)


@dataclass(frozen=True)
class Setup:
    """How to start `contender_NAME.py`."""

    variables: dict[str, str]
    peer_environment: bool = False


# jzch asks for huge pages, so its peers get them too: from PyTorch's allocator, or from glibc's.
JZCH = Setup({"JAX_PLATFORMS": "cpu"})
JAX = Setup({"JAX_PLATFORMS": "cpu", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
TORCH = Setup({"THP_MEM_ALLOC_ENABLE": "1"}, peer_environment=True)
SETUPS = {
    "jzch": JZCH,
    "jzch_collection": JZCH,
    "fbgemm": TORCH,
    "fbgemm_sharded": TORCH,
    "torchrec": TORCH,
    "jax_scatter": JAX,
    "optax_dense": JAX,
    "floor": Setup({}),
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


class Worker:
    """A process that keeps one contender's tables alive between its turns. See worker.py."""

    def __init__(self, name: str, tables: Tables, stack: ExitStack) -> None:
        setup = SETUPS[name]
        python = peer_python() if setup.peer_environment else sys.executable
        self.name = name
        self._process = stack.enter_context(
            subprocess.Popen(
                [python, HERE / "worker.py", name, json.dumps(astuple(tables))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=dict(os.environ) | setup.variables,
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
