"""Flax Linen modules that hold a table. Differentiate them with `jzch.value_and_grad`."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from jzch import _batch, _checks, _lookup, _table
from jzch._bags import Bags
from jzch._ids import Ids
from jzch._table import Table
from jzch.evict import Eviction
from jzch.init import Init

__all__ = ["Embed", "EmbedBag"]


class Embed(nn.Module):
    """Maps ids to vectors, like `nn.Embed` with 2**64 rows. Its parameter "table" is a `Table`.

    An id that has not been trained reads its initial vector, so nothing is mutable and there is no
    train or eval mode.

    Attributes:
        capacity: How many distinct ids it holds before it evicts or drops any.
        features: The width of a vector.
        dtype: Of the output; by default `param_dtype`.
        param_dtype: Of the table: float32 or bfloat16.
        embedding_init: The `init` of `jzch.Table.create`.
        eviction, sharding, segments: As in `jzch.Table.create`.
    """

    capacity: int
    features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Init = _table.DEFAULT_INIT
    eviction: Eviction | None = _table.DEFAULT_EVICTION
    sharding: jax.sharding.NamedSharding | None = None
    segments: int | None = None

    def setup(self) -> None:
        self.table = self.param("table", self._create)

    @nn.nowrap
    def _create(self, key: jax.Array) -> Table:
        return Table.create(
            self.capacity,
            self.features,
            self.param_dtype,
            self.embedding_init,
            key,
            self.eviction,
            self.sharding,
            self.segments,
        )

    def __call__(self, ids: Ids, *, unseen: str = "init") -> jax.Array:
        """Returns [*ids.shape, features]. `unseen` is as in `jzch.lookup`."""
        _batch.refuse_bags(ids)
        return _lookup.lookup(self.table, ids, unseen, self.dtype)


class EmbedBag(Embed):
    """Maps each bag of ids to one pooled vector.

    Attributes:
        combiner: "sum", "mean" or "sqrtn". The others are as in `Embed`.
    """

    combiner: str = "sum"

    def __call__(self, ids: Ids | Bags, *, unseen: str = "init") -> jax.Array:
        """Returns [bags, features]. Ids are pooled over their last axis."""
        combiner = _checks.choice("combiner", self.combiner, _batch.COMBINERS)
        return _lookup.lookup(self.table, ids, unseen, self.dtype, combiner=combiner)
