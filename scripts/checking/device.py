"""Asks JAX for its default device, in another process so that this one holds no GPU memory."""

import json
import subprocess
import sys
from typing import NamedTuple

from checking.summary import StageError, Status

ADVICE = f"check nvidia-smi, and that {sys.executable} has jax[cuda12] or jax[cuda13]"
PROBE = """
import json, jax
device = jax.devices()[0]
architecture = getattr(device, "compute_capability", "9.0").replace(".", "")
facts = [device.platform, device.device_kind, architecture, jax.device_count(), jax.__version__]
print(json.dumps(facts))
"""


class Device(NamedTuple):
    platform: str
    kind: str
    architecture: str
    count: int
    jax: str

    @property
    def rehearsal(self) -> bool:
        return self.platform == "cpu"

    def __str__(self) -> str:
        name = "REHEARSAL on the CPU" if self.rehearsal else f"{self.count} x {self.kind}"
        return f"{name}; jax {self.jax}"


def find_device(environment: dict[str, str], rehearsal: bool, seconds: float) -> Device:
    command = [sys.executable, "-c", PROBE]
    try:
        output = subprocess.check_output(command, env=environment, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise StageError(Status.NOT_RUN, f"JAX did not start in {seconds:.0f} s") from None
    except subprocess.CalledProcessError:
        raise StageError(Status.NOT_RUN, f"JAX cannot start; {ADVICE}") from None
    device = Device(*json.loads(output.splitlines()[-1]))
    if device.platform != "gpu" and not rehearsal:
        raise StageError(Status.NOT_RUN, f"JAX finds no GPU; {ADVICE}")
    return device
