"""The primitive that stands for a kernel until a program is lowered, and its platform is known."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch._backend._choice import choose
from jzch._backend.jax import Portable
from jzch._backend.jax._blocks import pace_of
from jzch._backend.jax._hash import Wide
from jzch._backend.jax._updates import update_rows
from jzch._base import _mesh
from jzch._base._contract import Backend, Control, Held, Located, Merged, Picked, Pooled
from jzch._base._habits import standard_promotion
from jzch._base._rules import PerRow
from jzch.ffi._kernels import Native
from jzch.ffi._library import PLATFORMS, searches

_RESULTS: dict[str, Any] = {
    "lookup": Pooled,
    "lookup_frozen": Pooled,
    "locate": Located,
    "search": Picked,
    "merge": Merged,
}
_IN_PLACE = ("write", "update")


class _Kernel(NamedTuple):
    """A method of `Backend` or "update", the structure of its operands, and its keywords."""

    name: str
    operands: Any
    keywords: tuple[tuple[str, Any], ...]
    portable: bool

    @standard_promotion()
    def run(self, backend: Backend, *leaves: Any) -> list[jax.Array]:
        update = functools.partial(_update, backend)
        method = update if self.name == "update" else getattr(backend, self.name)
        result = method(*self.operands.unflatten(leaves), **dict(self.keywords))
        return jax.tree.leaves(_changed(result) if self.name in _IN_PLACE else result)


def _update(
    backend: Backend, held: Held, control: Control, ids: Merged, rows: jax.Array, *, rule: PerRow
) -> Held:
    """The user's rule runs in the JAX backend's loop, whichever backend moves its rows."""
    pace = pace_of(backend.platforms)
    if backend.mover and pace.on_cpu:  # It gives a larger block two threads.
        pace = pace._replace(ids=2 * pace.ids, numbers=2 * pace.numbers)
    hashes, sums = Wide(*ids.hashes.T), functools.partial(jax.lax.dynamic_slice_in_dim, ids.sums)
    return update_rows(held, rule, control, ids.segments, rows, hashes, sums, pace, backend.mover)


def dispatch(name: str, operands: tuple[Any, ...], portable: Any = False, **keywords: Any) -> Any:
    """Calls a method of whichever backend the program is compiled for, or the `portable` one."""
    leaves, tree = jax.tree.flatten(operands)
    kernel = _Kernel(name, tree, tuple(keywords.items()), portable)
    results = _kernel_p.bind(*leaves, kernel=kernel)
    if name == "zeros":
        return results[0]
    if name not in _IN_PLACE:
        return _RESULTS[name](*results)
    held, *_ = operands
    new = jax.tree.unflatten(jax.tree.structure(_changed(held)), results)
    return new._replace(arrays=new.arrays._replace(layout=held.arrays.layout))


def _changed(held: Any) -> Held:
    """What a write changes in place."""
    return held._replace(arrays=held.arrays._replace(layout=None))


def _abstract(*operands: Any, kernel: _Kernel) -> Sequence[Any]:
    old = []
    if kernel.name in _IN_PLACE:
        held, *_ = kernel.operands.unflatten(operands)
        old = jax.tree.leaves(_changed(held))
    if kernel.name == "update":
        return old

    def run(*leaves: Any) -> list[jax.Array]:
        return _mesh.vary(kernel.run(Native(()), *leaves), _mesh.varying(leaves))

    results = jax.make_jaxpr(run)(*operands).out_avals
    # What changes in place stays in its memory, and `jit` returns it there.
    kept = [
        new.update(memory_space=each.memory_space) for new, each in zip(results, old, strict=False)
    ]
    return kept or results


def _lower(context: mlir.LoweringRuleContext, *operands: Any, kernel: _Kernel) -> Any:
    platforms = context.platforms or context.module_context.platforms
    backend = Portable(platforms) if kernel.portable else choose(platforms)
    if (
        kernel.name == "search"
        and isinstance(backend, Native)
        and not all(map(searches, platforms))
    ):
        backend = Portable(platforms)
    run = functools.partial(kernel.run, backend)
    if kernel.name == "update" or not isinstance(backend, Native):
        context = context.replace(avals_in=[_plain(aval, backend) for aval in context.avals_in])
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _plain(aval: Any, backend: Backend) -> Any:
    plain = _mesh.unvarying(aval)
    # A kernel takes rows in either memory, and its results do not say which.
    return plain if backend.mover else plain.update(memory_space=aval.memory_space)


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
