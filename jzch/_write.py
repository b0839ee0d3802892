"""The one way in which a table changes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch import _batch, _ffi
from jzch._batch import Part
from jzch._format import Action, Phase
from jzch._table import Table, arrays_of, with_arrays


@functools.partial(jax.jit, static_argnames="action", inline=True)
def write(
    table: Table,
    action: Action,
    parts: Sequence[Part],
    state: Sequence[Any] = (),
    settings: Mapping[str, Any] | None = None,
    after: jax.Array | None = None,
    live: jax.Array | bool = True,
) -> tuple[Table, list[Any]]:
    """Applies an action to each distinct id of `parts`, and returns the table and the state.

    Args:
        state: An optimizer's rows and links.
        settings: Of the optimizer's rule; see `_format.CONTROL_WORDS` and `CONTROL_FLOATS`.
        after: The token of the reads that must come first.
        live: False changes nothing. A `where` over the result would copy the table.
    """
    values, batch = _batch.join(parts, 0 if action == Action.REMOVE else table.features)
    policy = 0 if table.eviction is None else table.eviction._policy
    phases = jnp.where(live, int(Phase.ALL), 0)
    control = _ffi.control({**(settings or {}), "policy": policy, "phases": phases})
    after = jnp.zeros(2, jnp.uint32) if after is None else after
    arrays, state = _ffi.write(arrays_of(table), state, action, control, batch, values, after)
    return with_arrays(table._spec, arrays), state
