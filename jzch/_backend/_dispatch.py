"""The primitive that stands for a kernel until lowering, when the platform is known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch._backend._choice import choose
from jzch._backend.jax import Portable
from jzch._backend.jax._blocks import block_sizes_for
from jzch._backend.jax._hash import U64
from jzch._backend.jax._updates import update_rows
from jzch._base import _contract, _mesh, _moves
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Backend, Control, Merged, Pooled, TableAndState
from jzch._base._rules import PerRow
from jzch.ffi._kernels import Native
from jzch.ffi._library import PLATFORMS, searches

_Type = jax.ShapeDtypeStruct


def _pooled(batch: _contract.Batch, bags: int, width: int, dtype: Any = np.float32) -> Pooled:
    return Pooled._make((_Type((bags, width), dtype), *_contract.located_types(batch)))


# Each function gives a kernel's result types from its arguments. A kernel that is not listed here
# changes tables in place, and returns them.
_RESULTS: dict[str, Callable[..., Any]] = {
    "zeros": lambda shape, dtype: _Type(shape, dtype),
    "lookup": lambda arrays, batch, bags, **_: _pooled(batch, bags, arrays.features),
    "lookup_frozen": lambda _, batch, bags, coding, **__: _pooled(batch, bags, coding.features),
    "lookup_side_by_side": lambda arrays, batch, coding, spans, bags, dtype, **_: _pooled(
        batch, bags * len(spans), (coding or arrays).features, dtype
    ),
    "locate": lambda _, batch, **__: _contract.located_types(batch),
    "search": lambda _, queries, *__, k, **___: _contract.picked_types(queries.shape[0], k),
    "merge": lambda _, batch, *__, width, sums, **___: _contract.merged_types(
        batch.low.size, width, sums
    ),
    "take_rows": lambda array, segment, _: _Type((segment.size, array.shape[-1]), array.dtype),
    "put_rows": lambda array, *_: array,
}


class _Kernel(NamedTuple):
    """A call of a kernel. `name` is a method of `Backend` or a key of `_ON_ANY_BACKEND`.

    `operands` is the tree structure of the call's operands.
    """

    name: str
    operands: Any
    keywords: tuple[tuple[str, Any], ...]
    portable: bool

    @standard_promotion()
    def run(self, backend: Backend, *leaves: Any) -> list[jax.Array]:
        shared = _ON_ANY_BACKEND.get(self.name)
        method = functools.partial(shared, backend) if shared else getattr(backend, self.name)
        result = method(*self.operands.unflatten(leaves), **dict(self.keywords))
        if self.name not in _RESULTS:
            result = [stored.without_layout() for stored in result]
        return jax.tree.leaves(result)

    def results(self, leaves: Sequence[Any]) -> Any:
        """Returns a tree of the results' types, or of the operands that the results replace."""
        if self.name not in _RESULTS:
            return [stored.without_layout() for stored in self.written(leaves)]
        return _RESULTS[self.name](*self.operands.unflatten(leaves), **dict(self.keywords))

    def written(self, leaves: Sequence[Any]) -> list[TableAndState]:
        first, *_ = self.operands.unflatten(leaves)
        return [write.stored for write in first] if self.name == "write" else [first]


def _apply_rule(
    backend: Backend,
    stored: TableAndState,
    control: Control,
    ids: Merged,
    rows: jax.Array,
    *,
    rule: PerRow,
) -> list[TableAndState]:
    """Runs a user's rule in the JAX backend's loop. `backend` only gathers and scatters rows."""
    sizes = block_sizes_for(backend.platforms)
    if backend.mover and sizes.on_cpu:  # The native mover gives a larger block two threads.
        sizes = sizes._replace(ids=2 * sizes.ids, numbers=2 * sizes.numbers)
    hashes, sums = U64(*ids.hashes.T), functools.partial(jax.lax.dynamic_slice_in_dim, ids.sums)
    return [
        update_rows(stored, rule, control, ids.segments, rows, hashes, sums, sizes, backend.mover)
    ]


_ON_ANY_BACKEND: dict[str, Callable[..., Any]] = {
    "apply_rule": _apply_rule,
    "take_rows": lambda backend, *operands: (backend.mover or _moves).take(*operands),
    "put_rows": lambda backend, *operands: (backend.mover or _moves).put(*operands),
}


def dispatch(name: str, operands: tuple[Any, ...], portable: Any = False, **keywords: Any) -> Any:
    """Calls a kernel of the backend that is chosen at lowering, or of the JAX one if `portable`."""
    leaves, tree = jax.tree.flatten(operands)
    kernel = _Kernel(name, tree, tuple(keywords.items()), portable)
    structure: Any = jax.tree.structure(kernel.results(leaves))
    results = structure.unflatten(_kernel_p.bind(*leaves, kernel=kernel))
    if name in _RESULTS:
        return results
    return list(map(TableAndState.with_layout_of, results, kernel.written(leaves)))


def _abstract(*operands: Any, kernel: _Kernel) -> Sequence[Any]:
    old = jax.tree.leaves(kernel.results(operands))
    if kernel.name == "apply_rule":
        return old
    new = _mesh.result_types(old, *operands)
    if kernel.name in _RESULTS and kernel.name != "put_rows":
        return new
    # An array that changes in place keeps its memory space, so that `jit` returns it there.
    return [own.update(memory_space=each.memory_space) for own, each in zip(new, old, strict=True)]


def _platforms(context: mlir.LoweringRuleContext) -> Sequence[str]:
    return context.platforms or context.module_context.platforms


def native_for(context: mlir.LoweringRuleContext) -> Native | None:
    """The native kernels, if the program that is being lowered is to use them."""
    backend = choose(_platforms(context))
    return backend if isinstance(backend, Native) else None


def register_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule` for each platform, so each of a program's platforms gets its own backend."""
    for platform in (None, *PLATFORMS):
        mlir.register_lowering(primitive, rule, platform)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, kernel: _Kernel) -> Any:
    platforms = _platforms(context)
    backend = Portable(platforms) if kernel.portable else choose(platforms)
    if (
        kernel.name == "search"
        and isinstance(backend, Native)
        and not all(map(searches, platforms))
    ):
        backend = Portable(platforms, backend.mover)
    run = functools.partial(kernel.run, backend)
    if kernel.name == "apply_rule" or not isinstance(backend, Native):
        context = context.replace(avals_in=[_plain(aval, backend) for aval in context.avals_in])
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _plain(aval: Any, backend: Backend) -> Any:
    plain = _mesh.unvarying(aval)
    # A native kernel takes rows in host or device memory, but its results' types say device.
    return plain.update(memory_space=jax.memory.Space.Device) if backend.mover else plain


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
register_lowering(_kernel_p, _lower)
ad.primitive_jvps[_kernel_p] = batching.primitive_batchers[_kernel_p] = _refuse
