"""Makes the frozen form of a model."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jzch import _trees
from jzch._base import _checks
from jzch._base._checks import is_key
from jzch._base._contract import TableAndState
from jzch._storage import _placement
from jzch._storage._frozen import FrozenTable
from jzch._storage._table import arrays_of
from jzch.serving import _model, _ordered
from jzch.serving._source import FreezeSource, storage_named
from jzch.serving._stack import FrozenShards
from jzch.tiers._snapshot import Snapshot, snapshot_of

_CALLER = "jzch.serving.freeze"


def freeze(
    tree: Any,
    dtype: DTypeLike = "int8",
    portable: bool = False,
    *,
    tier: Any = None,
    sharding: NamedSharding | None = None,
) -> Any:
    """Returns a copy of a model in which each table is a `FrozenTable`: small, and read-only.

    The same model code runs on it. Call it outside `jit`, and in every process that holds part
    of the model.

    Args:
        tree: A table, a pytree with tables, or an NNX model.
        dtype: How vectors are stored: "float32", "bfloat16", "float16", "int8" or "int4". Lookups
            still return the original table's dtype.
        portable: Whether lookups use plain JAX operations alone, so that an exported program needs
            no jzch. The native kernels are faster.
        tier: The `Tier` of tiered tables, whose store has the rest of their ids.
        sharding: Splits each table's rows, as in `jzch.Table.create`. Other arrays are replicated,
            unless they are on that mesh already. By default everything is unsharded, on the
            default device.

    Raises:
        ValueError: A table or a dense parameter has a NaN or an infinity.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> frozen = jzch.serving.freeze(table, "int8")
        >>> frozen.storage
        'int8'
        >>> np.asarray(jzch.lookup(frozen, jzch.ids([8]))).round(2)
        array([[3., 4.]], dtype=float32)
    """
    storage, snapshot = storage_named(dtype), snapshot_of(tier)
    _checks.flag("portable", portable)
    _placement.devices_of(sharding)
    model, leaves = _model.Model(tree, _CALLER).check_concrete(_CALLER), []
    copies = [_on_host(leaf) for leaf in model.leaves]
    model.check_finite(copies)
    for name, leaf, copy in zip(model.names, model.leaves, copies, strict=True):
        if _trees.is_table(leaf):
            leaves.append(
                _frozen(FreezeSource(name, leaf, storage), leaf, portable, snapshot, sharding)
            )
        else:
            leaves.append(_placed(leaf, copy, sharding))
    return model.joined(leaves)


def _frozen(
    source: FreezeSource,
    table: Any,
    portable: bool,
    tier: Snapshot | None,
    sharding: NamedSharding | None,
) -> FrozenTable:
    stack = source.stack._replace(portable=portable)
    if isinstance(table, FrozenTable):
        return FrozenShards.make(stack, *source.frozen_blocks(), sharding).table()
    if not source.is_cache and _ordered.can_freeze(
        stored := TableAndState(arrays_of(table)), sharding
    ):
        return _ordered.frozen(source, stack, stored, sharding)
    return FrozenShards.make(stack, *source.blocks(tier), sharding).table()


def _on_host(leaf: Any) -> Any:
    """Copies an array to the host, since the trainer may later donate the original."""
    if isinstance(leaf, jax.Array):
        return _model.host_copy(leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _placed(leaf: Any, copy: Any, sharding: NamedSharding | None) -> Any:
    if not isinstance(leaf, jax.Array):
        return copy
    if sharding is not None:
        if isinstance(leaf.sharding, NamedSharding) and leaf.sharding.mesh == sharding.mesh:
            sharding = leaf.sharding
        else:
            sharding = NamedSharding(sharding.mesh, P())
    key = jax.random.key_impl(leaf) if is_key(leaf) else None
    return _model.on_devices(copy, key, sharding)
