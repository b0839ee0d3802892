"""Loads the kernel libraries and registers their handlers with XLA."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_TARGETS = ("jzch_lookup", "jzch_locate", "jzch_merge", "jzch_write", "jzch_zeros")


# JAX's name for each platform with kernels, and XLA's.
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


@functools.cache
def _library(platform: str) -> ctypes.CDLL:
    """Loads and registers a platform's kernels, when a program is first lowered for it."""
    if platform not in _PLATFORMS:
        raise NotImplementedError(
            f"jzch has no kernels for {platform}, only for the CPU and CUDA. Keep tables, and the "
            "steps that use them, on one of those: set JAX_PLATFORMS, or use jax.default_device."
        )
    # The tests name other builds here, such as one with sanitizers.
    path = os.environ.get(f"JZCH_{platform.upper()}_LIBRARY") or _find(f"libjzch_{platform}.so")
    if path is None and platform == "cuda":
        raise NotImplementedError(
            "This jzch was built without CUDA kernels. With nvcc on PATH, reinstall it from its "
            "source: pip install --force-reinstall --no-deps --no-cache-dir "
            "-C cmake.define.JZCH_CUDA=ON <the clone's folder, or git+URL>"
        )
    if path is None:
        raise ImportError(
            "jzch's kernels are not built. Install the package with `pip install .` and run from "
            "outside the source folder, or use `pip install -e .`."
        )
    library = ctypes.CDLL(path)
    library.jzch_explain.restype = ctypes.c_char_p
    library.jzch_scratch_bytes.argtypes = [ctypes.c_int64] * 3
    library.jzch_scratch_bytes.restype = ctypes.c_int64
    for target in _TARGETS:
        handler = jax.ffi.pycapsule(library[target])
        jax.ffi.register_ffi_target(target, handler, platform=_PLATFORMS[platform])
    return library


def _find(name: str) -> str | None:
    # An editable install keeps the sources in one folder and the libraries in another.
    paths = (os.path.join(folder, name) for folder in sys.modules["jzch._ffi"].__path__)
    return next(filter(os.path.exists, paths), None)


def explain(fault: int) -> str:
    """What a fault code means, in the kernels' own words."""
    return _library("cpu").jzch_explain(ctypes.c_uint32(fault)).decode()


class _Call(NamedTuple):
    target: str
    results: tuple[jax.ShapeDtypeStruct, ...]
    written: tuple[int, ...]
    scratch: tuple[int, int, int] | None
    attributes: tuple[tuple[str, Any], ...]


def call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    written: Sequence[int] = (),
    scratch: tuple[int, int, int] | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    """Calls a kernel on whichever platform the program is compiled for.

    Args:
        written: The operands that change in place. They are the first results.
        scratch: The ids, width and segments from which a platform sizes its working memory.
    """
    kernel = _Call(target, tuple(results), tuple(written), scratch, tuple(attributes.items()))
    return _kernel_p.bind(*operands, kernel=kernel)


def _ffi_call(kernel: _Call, scratch_bytes: int, *operands: jax.Array) -> list[jax.Array]:
    scratch = [jax.ShapeDtypeStruct((scratch_bytes,), "uint8")] if kernel.scratch else []
    aliases = {operand: result for result, operand in enumerate(kernel.written)}
    run = jax.ffi.ffi_call(kernel.target, [*kernel.results, *scratch], input_output_aliases=aliases)
    return list(run(*operands, **dict(kernel.attributes)))[: len(kernel.results)]


def _abstract(*operands: Any, kernel: _Call) -> Sequence[Any]:
    return jax.make_jaxpr(functools.partial(_ffi_call, kernel, 0))(*operands).out_avals


def _lower(context: mlir.LoweringRuleContext, *operands: Any, kernel: _Call) -> Any:
    libraries = [_library(name) for name in context.platforms or context.module_context.platforms]
    size = max(each.jzch_scratch_bytes(*kernel.scratch or (0, 0, 0)) for each in libraries)
    lower = mlir.lower_fun(functools.partial(_ffi_call, kernel, size), multiple_results=True)
    return lower(context, *operands)


@functools.partial(jax.jit, static_argnames="kernel")
def _compiled(*operands: Any, kernel: _Call) -> list[jax.Array]:
    return _kernel_p.bind(*operands, kernel=kernel)


def _eagerly(*operands: Any, kernel: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, kernel=kernel)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A change to a table cannot be vmapped or differentiated. Use a loop or scan.")


# The platform is known only when a program is lowered, so that is when its library is chosen.
_kernel_p = Primitive("jzch_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_eagerly)
_kernel_p.def_abstract_eval(_abstract)
mlir.register_lowering(_kernel_p, _lower)
ad.primitive_jvps[_kernel_p] = batching.primitive_batchers[_kernel_p] = _refuse
