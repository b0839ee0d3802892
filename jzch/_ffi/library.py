"""Loads the kernel libraries and registers their handlers with XLA."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_TARGETS = ("jzch_lookup", "jzch_locate", "jzch_merge", "jzch_write", "jzch_zeros")


@functools.cache
def _libraries() -> dict[str, ctypes.CDLL]:
    """The library of each platform that has one, loaded on first use."""
    # The tests name another build here, such as one with sanitizers.
    path = os.environ.get("JZCH_CPU_LIBRARY") or _find("libjzch_cpu.so")
    if path is None:
        raise ImportError(
            "jzch's kernels are not built. Install the package with `pip install .` and run from "
            "outside the source folder, or use `pip install -e .`."
        )
    return {"cpu": _load(path, "cpu")}


def _find(name: str) -> str | None:
    # An editable install keeps the sources in one folder and the libraries in another.
    paths = (os.path.join(folder, name) for folder in sys.modules["jzch._ffi"].__path__)
    return next(filter(os.path.exists, paths), None)


def _load(path: str, platform: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.jzch_scratch_bytes.argtypes = [ctypes.c_int64] * 3
    library.jzch_scratch_bytes.restype = ctypes.c_int64
    for target in _TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform=platform)
    return library


def explain(fault: int) -> str:
    """What a fault code means, in the kernels' own words."""
    function = _libraries()["cpu"].jzch_explain
    function.restype = ctypes.c_char_p
    return function(ctypes.c_uint32(fault)).decode()


def scratch_bytes(ids: int, width: int, segments: int) -> int:
    """The working memory that a merge or a write wants from XLA, on the hungriest platform."""
    return max(each.jzch_scratch_bytes(ids, width, segments) for each in _libraries().values())


def call(
    target: str, results: Sequence[Any], *operands: Any, written: Sequence[int] = (), **attrs: Any
) -> list[jax.Array]:
    """Calls a kernel. The operands numbered in `written` change in place, as the first results."""
    _libraries()
    aliases = {operand: result for result, operand in enumerate(written)}
    kernel = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return list(_platform_check.bind(*kernel(*operands, **attrs)))


# The identity, on a platform with kernels. The platform is known only when a program is lowered,
# and XLA's own error would be a missing custom call.
_platform_check = Primitive("jzch_platform_check")
_platform_check.multiple_results = True
_platform_check.def_abstract_eval(lambda *values: values)
_platform_check.def_impl(lambda *values: values)


def _lower_platform_check(context: mlir.LoweringRuleContext, *values: Any) -> Sequence[Any]:
    for platform in context.platforms or context.module_context.platforms:
        if platform not in _libraries():
            raise NotImplementedError(
                f"jzch has no kernels for {platform}. Keep tables, and the steps that use them, "
                "on the CPU: set JAX_PLATFORMS=cpu, or use jax.default_device."
            )
    return values


mlir.register_lowering(_platform_check, _lower_platform_check)
