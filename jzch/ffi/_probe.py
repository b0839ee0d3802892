"""Whether the kernels that were built can run on this machine, and what to do if not."""

import ctypes
import functools
from typing import Any

import jax

from jzch.ffi import _library


@functools.cache
def obstacle(platform: str) -> str:
    """Returns why the platform's kernels cannot run here and how to fix that, or "" if they can."""
    try:
        library = _library.load(platform)
    except ImportError as error:
        return str(error)
    if platform == "cuda":
        library.jzch_probe.restype = ctypes.c_char_p
        for card in _cards():
            if failure := library.jzch_probe(card.local_hardware_id):
                return _explained(library, card, failure.decode())
    return ""


def _cards() -> list[Any]:
    """Returns one local GPU of each architecture. JAX already has a CUDA context on these."""
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError:  # The program is lowered for another machine.
        return []
    return list({card.compute_capability: card for card in reversed(cards)}.values())


def _explained(library: ctypes.CDLL, card: Any, failure: str) -> str:
    architecture = card.compute_capability.replace(".", "")
    runtime, driver = map(_release, (library.jzch_runtime_version(), library.jzch_driver_version()))
    rebuild = f"CUDAARCHS={architecture} {_library.REINSTALL_WITH_CUDA}"
    if failure in ("cudaErrorInsufficientDriver", "cudaErrorCallRequiresNewerDriver"):
        cause = f"they were built with CUDA {runtime}, but the driver supports only CUDA {driver}"
        remedy = f"Upgrade the driver, or rebuild them with an nvcc no newer than {driver}"
    elif failure == "cudaErrorUnsupportedPtxVersion":
        cause = (
            f"they have no machine code for it, and a driver for CUDA {driver} cannot compile "
            f"their PTX, which is from CUDA {runtime}"
        )
        remedy = "Upgrade the driver, or rebuild them for this card"
    elif failure in ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction"):
        cause = "they were not built for its architecture"
        remedy = f"Rebuild them with an nvcc that supports sm_{architecture}"
    else:
        cause = f"CUDA {runtime} did not load them, with a driver for CUDA {driver}"
        remedy = "If nvidia-smi shows the card working and not full, rebuild them for it"
    return (
        f"jzch's CUDA kernels cannot run on the {card.device_kind} (sm_{architecture}): {cause} "
        f"({failure}). {remedy}: {rebuild}"
    )


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
