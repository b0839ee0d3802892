"""The one way in which a table changes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch import _batch, _ffi, _mesh, _sharded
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
    width = table.features if action != Action.REMOVE else 0
    if action == Action.PUT:
        width = parts[0].values.shape[-1]
    policy = 0 if table.eviction is None or action == Action.PUT else table.eviction._policy
    after = jnp.zeros(2, jnp.uint32) if after is None else after
    common = ({**(settings or {}), "policy": policy}, after, live)

    def write_shard(held: Any, part: Part, phases: Any, common: Any) -> Any:
        settings, after, live = common
        control = _ffi.control({**settings, "phases": jnp.where(live, phases, 0)})
        return _ffi.write(held[0], held[1], action, control, part.batch, part.values, after)

    held = (list(arrays_of(table)), list(state))
    if shards := _mesh.shards_of(table._spec.axes, table.weights, parts):
        held = _sharded.write(shards, held, action, parts, width, write_shard, common)
    else:
        held = write_shard(held, _batch.join(parts, width), int(Phase.ALL), common)
    return with_arrays(table._spec, held[0]), held[1]
