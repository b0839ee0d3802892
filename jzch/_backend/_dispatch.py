"""The primitive that stands for a kernel until a program is lowered, and its platform is known."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch._backend._choice import choose
from jzch._base._contract import Backend, Held, Located, Merged, Pooled
from jzch.ffi._kernels import Native
from jzch.ffi._library import PLATFORMS

_RESULTS: dict[str, Any] = {"lookup": Pooled, "locate": Located, "merge": Merged}


class _Kernel(NamedTuple):
    """A method of `Backend`, the structure of its operands, and its keywords."""

    name: str
    operands: Any
    keywords: tuple[tuple[str, Any], ...]

    def run(self, backend: Backend, *leaves: Any) -> list[jax.Array]:
        method = getattr(backend, self.name)
        result = method(*self.operands.unflatten(leaves), **dict(self.keywords))
        return jax.tree.leaves(_changed(result) if self.name == "write" else result)


def dispatch(name: str, operands: tuple[Any, ...], **keywords: Any) -> Any:
    """Calls a method of whichever backend the program is compiled for."""
    leaves, tree = jax.tree.flatten(operands)
    results = _kernel_p.bind(*leaves, kernel=_Kernel(name, tree, tuple(keywords.items())))
    if name in ("zeros", "take", "put"):
        return results[0]
    if name != "write":
        return _RESULTS[name](*results)
    held, *_ = operands
    new = jax.tree.unflatten(jax.tree.structure(_changed(held)), results)
    return new._replace(arrays=new.arrays._replace(layout=held.arrays.layout))


def _changed(held: Any) -> Held:
    """What a write changes in place."""
    return held._replace(arrays=held.arrays._replace(layout=None))


def _abstract(*operands: Any, kernel: _Kernel) -> Sequence[Any]:
    results = jax.make_jaxpr(functools.partial(kernel.run, Native(())))(*operands).out_avals
    if kernel.name not in ("write", "put"):
        return results
    # What changes in place stays in its memory, and `jit` returns it there.
    first, *_ = kernel.operands.unflatten(operands)
    changed = jax.tree.leaves(_changed(first)) if kernel.name == "write" else [first]
    pairs = zip(results, changed, strict=True)
    return [new.update(memory_space=old.memory_space) for new, old in pairs]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, kernel: _Kernel) -> Any:
    backend = choose(context.platforms or context.module_context.platforms)
    run = functools.partial(kernel.run, backend)
    if not isinstance(backend, Native):
        # In a caller's `shard_map`, types say which axes a value varies over, and a loop's must
        # not change. That has been checked by now.
        context = context.replace(avals_in=[*map(_plain, context.avals_in)])
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _plain(aval: Any) -> Any:
    shape, dtype, weak = aval.shape, aval.dtype, aval.weak_type
    return jax.core.ShapedArray(
        shape, dtype, weak, sharding=aval.sharding, memory_space=aval.memory_space
    )


@functools.partial(jax.jit, static_argnames="kernel")
def _compiled(*operands: Any, kernel: _Kernel) -> list[jax.Array]:
    return _kernel_p.bind(*operands, kernel=kernel)


def _eagerly(*operands: Any, kernel: _Kernel) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, kernel=kernel)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("A change to a table cannot be vmapped or differentiated. Use a loop or scan.")


_kernel_p = Primitive("jzch_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_eagerly)
_kernel_p.def_abstract_eval(_abstract)
for _platform in (None, *PLATFORMS):  # In a program for several, each has a backend of its own.
    mlir.register_lowering(_kernel_p, _lower, _platform)
ad.primitive_jvps[_kernel_p] = batching.primitive_batchers[_kernel_p] = _refuse
