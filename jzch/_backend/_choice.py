"""Which backend a program gets, by its platform and JZCH_BACKEND."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jzch import ffi
from jzch._backend.jax import Portable
from jzch._base import _checks
from jzch._base._contract import Backend
from jzch.ffi import _library, _probe
from jzch.ffi._kernels import Native

_forced = jax.make_user_context(default_value=None)
_warned: set[str] = set()


class Choice(NamedTuple):
    """A backend's name, and why it was chosen. After a fallback, `warning` has cause and remedy."""

    backend: str
    reason: str
    warning: str = ""


def use(setting: str) -> contextlib.AbstractContextManager[None]:
    """Overrides JZCH_BACKEND in a `with` block. Unlike that variable, it makes `jit` retrace."""
    return _forced(setting)


def choice_for(platform: str) -> Choice:
    setting = _forced.value or os.environ.get("JZCH_BACKEND") or "auto"
    if _checks.choice("JZCH_BACKEND", setting, ("auto", "native", "jax")) != "auto":
        return Choice(setting, f"JZCH_BACKEND is {setting}")
    if ffi.available(platform):
        if obstacle := _probe.obstacle(platform):
            return Choice("jax", "its kernels cannot run here", obstacle)
        return Choice("native", "its kernels are built")
    if platform not in _library.PLATFORMS:
        return Choice("jax", "jzch has no kernels for it")
    if _library.turned_off():
        return Choice("jax", "jzch was installed with JZCH_NATIVE=OFF")
    return Choice("jax", "its kernels are not built", _library.how_to_build(platform))


def choose(platforms: Sequence[str]) -> Backend:
    """Returns the backend for these platforms. Several are given only if none has kernels."""
    if all(choice_for(platform).backend == "native" for platform in platforms):
        native = Native(platforms)
        for platform in platforms:
            if obstacle := _probe.obstacle(platform):
                raise RuntimeError(f"JZCH_BACKEND is native, but {obstacle}")
        return native
    for platform in platforms:
        if (warning := choice_for(platform).warning) and platform not in _warned:
            _warned.add(platform)
            warnings.warn(
                f"jzch uses its JAX backend on {platform}, which is several times slower than its "
                "kernels. To keep this backend and not be warned, set JZCH_BACKEND=jax. "
                f"{warning}",
                RuntimeWarning,
                stacklevel=1,
            )
    return Portable(platforms)
