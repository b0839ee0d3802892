"""Loads the kernel libraries and registers their handlers with XLA."""

import ctypes
import functools
import os
import re
import sys
import warnings
from pathlib import Path

import jax
import jaxlib

from jzch._base._format import Operation

_TARGETS = ["jzch_lookup", "jzch_locate", "jzch_merge", "jzch_move", "jzch_zeros"]
_TARGETS += [f"jzch_{operation.name.lower()}" for operation in Operation]
_TARGETS += ["jzch_hold"]  # See `_calls.call_in_place`.
_SEARCH = "jzch_search"  # Only the CPU's library has it. A GPU uses XLA's matrix product.

# JAX's name for each platform with kernels, and XLA's.
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}

_NOT_BUILT = (
    "jzch's kernels are not built. Install the package with `pip install .` and run from outside "
    "the source folder, or use `pip install -e .`."
)
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir"
_SOURCE = "<the clone's folder, or git+URL>"
REINSTALL_WITH_CUDA = f"{_REINSTALL} -C cmake.define.JZCH_CUDA=ON {_SOURCE}"
# The advice for each reason that cmake/native.cmake writes to unbuilt.txt when it builds nothing.
_UNBUILT = {
    "no compiler": (
        "jzch's kernels are not built, since no C++ compiler was found when it was installed. "
        "Install one (g++, or on macOS `xcode-select --install`), and then reinstall jzch"
    ),
    "turned off": (
        "jzch's kernels are not built, since it was installed with JZCH_NATIVE=OFF. Reinstall it "
        "without that"
    ),
}


def available(platform: str) -> bool:
    """Whether this installation has native kernels for a platform. It needs no such device.

    `python -m jzch check` tells whether this machine can run them.

    Args:
        platform: "cpu", "cuda", or "gpu", which means "cuda". Any other platform gives False.
    """
    if not isinstance(platform, str):
        raise TypeError(f"platform must be a name, such as 'cpu' or 'cuda', but is {platform!r}.")
    name = "cuda" if platform.lower() == "gpu" else platform.lower()
    return name in PLATFORMS and find(name) is not None


def register() -> None:
    """Registers all the native kernels that were built. Calling it again does nothing.

    Call it before loading a program that another process exported or compiled. It starts no JAX
    backend.

    Raises:
        ImportError: If no library was built, or none loads. If only some load, it warns instead.
    """
    if not (platforms := [*filter(available, PLATFORMS)]):
        raise ImportError(how_to_build("cpu"))
    errors = []
    for platform in platforms:
        try:
            load(platform)
        except ImportError as error:
            errors.append(error)
    if len(errors) == len(platforms):
        raise errors[0]
    for each in errors:
        warnings.warn(str(each), RuntimeWarning, stacklevel=2)


def how_to_build(platform: str) -> str:
    if advice := _UNBUILT.get(_why_unbuilt()):
        return f"{advice}: {_REINSTALL} {_SOURCE}"
    if platform != "cuda":
        return _NOT_BUILT
    return (
        "This jzch was built without CUDA kernels. With nvcc on PATH, reinstall it from its "
        f"source: {REINSTALL_WITH_CUDA}"
    )


def turned_off() -> bool:
    """Whether the installation asked for no kernels."""
    return _why_unbuilt() == "turned off"


def _why_unbuilt() -> str:
    path = _installed("unbuilt.txt")
    return Path(path).read_text() if path else ""


def is_target(name: str) -> bool:
    """Whether a custom call of this name is one of the kernels."""
    return name in _TARGETS or name == _SEARCH


@functools.cache
def load(platform: str) -> ctypes.CDLL:
    """Loads and registers a platform's kernels, when a program is first lowered for it."""
    if platform not in PLATFORMS:
        raise NotImplementedError(
            f"jzch has no kernels for {platform}, only for the CPU and CUDA. Unset JZCH_BACKEND, "
            "and it uses its JAX backend there."
        )
    if (path := find(platform)) is None:
        raise (NotImplementedError if platform == "cuda" else ImportError)(how_to_build(platform))
    library = _open(path)
    _check_version((library.jzch_ffi_major(), library.jzch_ffi_minor()))
    for target in [*_TARGETS, _SEARCH] if hasattr(library, _SEARCH) else _TARGETS:
        stages = {"execute": jax.ffi.pycapsule(library[target])}
        if target != "jzch_hold":  # It launches nothing.
            stages["initialize"] = jax.ffi.pycapsule(library.jzch_initialize)
        jax.ffi.register_ffi_target(target, stages, platform=PLATFORMS[platform])
    return library


def _check_version(built: tuple[int, int]) -> None:
    """Refuses a library that was built for a newer version of XLA's FFI than jaxlib has.

    XLA would refuse it too, but with no advice, and perhaps only when a backend starts.
    """
    running = _ffi_version()
    if running is not None and built > running:
        raise ImportError(
            "jzch's kernels were built against a newer jaxlib than the one in use: they have "
            f"version {built[0]}.{built[1]} of XLA's FFI, and jaxlib {jaxlib.__version__} accepts "
            f"up to {running[0]}.{running[1]}. Upgrade jax, or rebuild them "
            "against this jaxlib: pip install scikit-build-core cmake ninja && "
            f"{_REINSTALL} --no-build-isolation {_SOURCE}"
        )


def _ffi_version() -> tuple[int, int] | None:
    """Returns the installed jaxlib's FFI version, or None if it has no headers."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    except OSError:
        return None
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return (int(found["MAJOR"]), int(found["MINOR"])) if len(found) == 2 else None


def searches(platform: str) -> bool:
    return hasattr(load(platform), _SEARCH)


def load_host() -> ctypes.CDLL:
    """The library that Python calls directly, not through XLA."""
    if (path := find("host")) is None:
        advice = how_to_build("cpu")
        raise ImportError(f"Tiers need a library for the host, on any backend. {advice}")
    return _open(path)


def _open(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"jzch's library {path} cannot be loaded ({error}). It may have been built for another "
            f"system. Build it again on this one: {_REINSTALL} {_SOURCE}"
        ) from error


def scratch_bytes(platform: str, function: str, *sizes: int) -> int:
    """The working memory that a platform's kernel needs."""
    measure = load(platform)[function]
    measure.restype = ctypes.c_int64
    return measure(*map(ctypes.c_int64, sizes))


def find(kind: str) -> str | None:
    """The path of the library for "cpu", "cuda" or "host", if it was built."""
    # The tests name other builds here, such as one with sanitizers.
    if path := os.environ.get(f"JZCH_{kind.upper()}_LIBRARY"):
        return path
    return _installed(f"libjzch_{kind}.so")  # The suffix is .so on macOS too.


def _installed(name: str) -> str | None:
    # An editable install keeps the sources in one folder and the libraries in another.
    paths = (os.path.join(folder, name) for folder in sys.modules["jzch.ffi"].__path__)
    return next(filter(os.path.exists, paths), None)
