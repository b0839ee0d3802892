"""`python -m jzch check` reports what is installed, and checks that it computes correctly."""

import importlib.metadata
import platform as machine
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jzch import _backend, _self_test, ffi
from jzch.ffi import _probe

_PACKAGES = ("jzch", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def check() -> None:
    print(f"Python {machine.python_version()} on {machine.system()} {machine.machine()}")
    print(", ".join(map(_version, _PACKAGES)))
    print(_nnx())
    try:
        passed = _backends_agree()
    except (RuntimeError, ValueError) as error:  # JAX cannot start, or JZCH_BACKEND is wrong.
        sys.exit(f"error: {error}")
    print("PASSED" if passed else "FAILED")
    sys.exit(not passed)


def _version(package: str) -> str:
    found = next(iter(importlib.metadata.distributions(name=package)), None)
    return f"{package} {found.version if found else 'not installed'}"


def _nnx() -> str:
    """Says whether NNX can be imported. jzch works without NNX, so the check passes either way."""
    try:
        importlib.import_module("jzch.nnx")
    except ImportError as error:
        return f"NNX: {error}"
    return "NNX: can be imported"


def _backends_agree() -> bool:
    runs: list[tuple[str, str, Any]] = []
    for platform, devices in _platforms():
        backend, reason, warning = _backend.choice_for(platform)
        kinds = ", ".join(sorted({device.device_kind for device in devices}))
        print(f"{platform}: {len(devices)} x {kinds}; the {backend} backend, as {reason}")
        built = ffi.available(platform)
        obstacle = _probe.obstacle(platform) if built else ""
        if warning or obstacle:
            print(warning or obstacle)
        native = (built and not obstacle) or backend == "native"
        runs += [(platform, each, devices[0]) for each in ("native", "jax")[not native :]]

    passed = True
    reference: dict[str, _self_test.Values] = {}  # The results of the first run that did not raise.
    for platform, backend, device in runs:
        name = f"{backend} on {platform}"
        try:
            with _backend.use(backend), jax.default_device(device):
                result = _self_test.run()
        except Exception as error:  # Report any error, and continue with the next backend.
            print(f"{name}: {type(error).__name__}: {error}")
            passed = False
            continue
        others = {"NumPy": result.expected, **reference}
        faults = [
            f"{fault} differ from those of {other}"
            for other, values in others.items()
            for fault in _self_test.differences(result.values, values)
        ]
        print(f"{name}: {'; '.join(faults) or 'agrees with ' + ' and with '.join(others)}")
        passed, reference = passed and not faults, reference or {name: result.values}
    return passed


def _platforms() -> Iterator[tuple[str, list[Any]]]:
    """Yields each available platform with its devices, the CPU first.

    JAX calls both CUDA and ROCm "gpu", so this asks for each of them by name.
    """
    default = jax.default_backend()
    for platform in dict.fromkeys(["cpu", "cuda", "rocm", *[default] * (default != "gpu")]):
        try:
            devices = jax.local_devices(backend=platform)
        except RuntimeError:
            continue
        yield platform, devices
