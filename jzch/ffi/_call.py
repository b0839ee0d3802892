"""The primitive that calls a kernel, on whichever platform a program is lowered for."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch.ffi import _library

# The platforms where XLA cannot alias a host buffer with one of a call's several results.
_MUST_LEND = {"cuda"} if jax.__version_info__ < (0, 12, 1) else set()


# The function of a library that gives a kernel's working memory in bytes, and its arguments.
Scratch = tuple[str, *tuple[int, ...]]


class _Call(NamedTuple):
    target: str
    results: tuple[jax.ShapeDtypeStruct, ...]
    written: tuple[int, ...]
    scratch: Scratch | None
    attributes: tuple[tuple[str, Any], ...]


def call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    written: Sequence[int] = (),
    scratch: Scratch | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    """Calls a kernel on whichever platform the program is compiled for.

    Args:
        written: The operands that change in place. They are the first results.
        scratch: How a platform sizes its working memory.
    """
    kernel = _Call(target, tuple(results), tuple(written), scratch, tuple(attributes.items()))
    return _kernel_p.bind(*operands, kernel=kernel)


def _ffi_call(kernel: _Call, scratch_bytes: int, *operands: jax.Array) -> list[jax.Array]:
    scratch = [jax.ShapeDtypeStruct((scratch_bytes,), "uint8")] if kernel.scratch else []
    aliases = {operand: result for result, operand in enumerate(kernel.written)}
    run = jax.ffi.ffi_call(kernel.target, [*kernel.results, *scratch], input_output_aliases=aliases)
    return list(run(*operands, **dict(kernel.attributes)))[: len(kernel.results)]


def _lending_call(kernel: _Call, scratch_bytes: int, *operands: jax.Array, lent: int) -> list[Any]:
    """As `_ffi_call`, but XLA sees the kernel only read operand `lent`, which is in host memory.

    A call on each side tells XLA of the write. The first has the kernel's operands, so that no
    other write shares its buffer; the second has its results, so that readers come after it.
    """

    def hold(array: jax.Array, *after: jax.Array) -> Any:
        result = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return jax.ffi.ffi_call("jzch_hold", result, input_output_aliases={0: 0})(array, *after)

    at = kernel.written.index(lent)
    rest = kernel._replace(
        target=f"{kernel.target}_lent",
        results=kernel.results[:at] + kernel.results[at + 1 :],
        written=kernel.written[:at] + kernel.written[at + 1 :],
    )
    before, behind = operands[:lent], operands[lent + 1 :]
    array = hold(operands[lent], *before, *behind)
    results = _ffi_call(rest, scratch_bytes, *before, array, *behind)
    # Should XLA copy the array for the second call, it must not do so before the kernel has run.
    array, last = jax.lax.optimization_barrier((array, results[-1]))
    return [*results[:at], hold(array, last), *results[at:]]


def _abstract(*operands: Any, kernel: _Call) -> Sequence[Any]:
    results = jax.make_jaxpr(functools.partial(_ffi_call, kernel, 0))(*operands).out_avals
    # What changes in place stays in its memory, and `jit` returns it there.
    for result, operand in enumerate(kernel.written):
        results[result] = results[result].update(memory_space=operands[operand].memory_space)
    return results


def _lower(context: mlir.LoweringRuleContext, *operands: Any, kernel: _Call) -> Any:
    platforms = context.platforms or context.module_context.platforms
    for name in platforms:
        _library.load(name)
    size = (
        max(_library.scratch_bytes(name, *kernel.scratch) for name in platforms)
        if kernel.scratch
        else 0
    )
    run = functools.partial(_ffi_call, kernel, size)
    types: Sequence[Any] = context.avals_in
    on_host = [i for i in kernel.written if types[i].memory_space == jax.memory.Space.Host]
    if len(on_host) == 1 and _MUST_LEND.intersection(platforms):
        run = functools.partial(_lending_call, kernel, size, lent=on_host[0])
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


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
