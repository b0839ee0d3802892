"""XLA's custom calls, also of a kernel that writes to host memory."""

from collections.abc import Sequence
from typing import Any

import jax

# The platforms where XLA cannot alias a host buffer with one of a call's several results.
_MUST_LEND = {"cuda"} if jax.__version_info__ < (0, 12, 1) else set()

Types = Sequence[Any]  # Each is a jax.ShapeDtypeStruct.


def call(
    target: str,
    results: Types,
    operands: Sequence[Any],
    written: Sequence[int] = (),
    **attributes: Any,
) -> list[jax.Array]:
    """The operands that are `written` change in place, and are the first results."""
    aliases = {operand: result for result, operand in enumerate(written)}
    run = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return list(run(*operands, **attributes))


def must_lend(array: jax.Array | None, platforms: Sequence[str]) -> bool:
    """Whether an array that a kernel writes cannot be among its results."""
    on_host = array is not None and jax.typeof(array).memory_space == jax.memory.Space.Host
    return on_host and bool(_MUST_LEND.intersection(platforms))


def call_in_place(
    target: str,
    results: Types,
    operands: Sequence[Any],
    written: Sequence[int],
    platforms: Sequence[str],
    **attributes: Any,
) -> list[jax.Array]:
    """As `call`, where one written operand may be in host memory.

    Where it must be lent, XLA sees the kernel only read it, and a call on each side tells XLA of
    the write. The first has the kernel's operands, so that no other write shares its buffer; the
    second has a result, so that readers come after it.
    """
    if not (on_host := [i for i in written if must_lend(operands[i], platforms)]):
        return call(target, results, operands, written, **attributes)

    (lent,) = on_host
    at = written.index(lent)

    def hold(array: jax.Array, *after: jax.Array) -> jax.Array:
        return call("jzch_hold", [results[at]], [array, *after], [0])[0]

    before, behind = operands[:lent], operands[lent + 1 :]
    array = hold(operands[lent], *before, *behind)
    *others, scratch = call(
        target,
        [*results[:at], *results[at + 1 :]],
        [*before, array, *behind],
        [i for i in written if i != lent],
        **attributes,
    )
    # Should XLA copy the array for the second call, it must not do so before the kernel has run.
    array, last = jax.lax.optimization_barrier((array, others[-1]))
    return [*others[:at], hold(array, last), *others[at:], scratch]
