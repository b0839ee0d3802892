"""Makes XLA custom calls, including those of kernels that write to host memory."""

from collections.abc import Sequence
from typing import Any

import jax

from jzch._base._moves import in_host_memory

# The platforms where XLA cannot alias a host buffer with one of a call's several results.
_CANNOT_ALIAS = {"cuda"} if jax.__version_info__ < (0, 12, 1) else set()

Types = Sequence[Any]  # Each is a jax.ShapeDtypeStruct.


def call(
    target: str,
    results: Types,
    operands: Sequence[Any],
    written: Sequence[int] = (),
    **attributes: Any,
) -> list[jax.Array]:
    """Calls a target. The operands indexed by `written` change in place, as the first results."""
    aliases = {operand: result for result, operand in enumerate(written)}
    run = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return list(run(*operands, **attributes))


def cannot_alias(array: jax.Array | None, platforms: Sequence[str]) -> bool:
    """Whether an array that a kernel writes cannot be among its results."""
    return in_host_memory(array) and bool(_CANNOT_ALIAS.intersection(platforms))


def call_in_place(
    target: str,
    results: Types,
    operands: Sequence[Any],
    written: Sequence[int],
    platforms: Sequence[str],
    **attributes: Any,
) -> list[jax.Array]:
    """Like `call`, but the written operands may be in host memory.

    If such an operand cannot be aliased, XLA thinks that the kernel only reads it. So two
    `jzch_hold` calls, which do nothing but alias it, tell XLA of the write. The one before the
    kernel also takes the kernel's other operands, so that no other write shares its buffer. The one
    after the kernel depends on a result of the kernel, so that later readers wait for the write.
    """
    if not (unaliased := [i for i in written if cannot_alias(operands[i], platforms)]):
        return call(target, results, operands, written, **attributes)

    types = dict(zip(written, results, strict=False))
    kept = [i for i in written if i not in unaliased]

    def hold(i: int, array: jax.Array, *after: jax.Array) -> jax.Array:
        return call("jzch_hold", [types[i]], [array, *after], [0])[0]

    operands = list(operands)
    for i in unaliased:
        operands[i] = hold(i, operands[i], *operands[:i], *operands[i + 1 :])
    *changed, scratch = call(
        target,
        [*(types[i] for i in kept), *results[len(written) :]],
        operands,
        kept,
        **attributes,
    )
    new = dict(zip(kept, changed, strict=True))
    for i in unaliased:
        # Should XLA copy the array for the second call, it must do so after the kernel has run.
        new[i] = hold(i, *jax.lax.optimization_barrier((operands[i], changed[-1])))
    return [*(new[i] for i in written), scratch]
