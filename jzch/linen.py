"""Flax Linen modules that hold a table. Differentiate them with `jzch.value_and_grad`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from jax.typing import DTypeLike

from jzch import _pickling
from jzch._base import _checks
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops import _lookup
from jzch._ops._collection import Collection
from jzch._storage import _config, _placement
from jzch._storage._config import Feature, TableConfig
from jzch._storage._frozen import FrozenTable
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._table import Table

__all__ = ["Embed", "EmbedBag", "EmbedCollection"]


class Embed(nn.Module):
    """Maps ids to vectors, like `nn.Embed` with 2**64 rows. Its parameter "table" is a `Table`.

    An id that has not been trained reads its initial vector, so nothing is mutable and there is no
    train or eval mode. Differentiate with `jzch.value_and_grad`.

    Args:
        capacity: How many distinct ids it holds before it evicts or drops any.
        features: The width of a vector.
        dtype: The dtype of the output. The default is `param_dtype`.
        param_dtype: The dtype of the table: float32 or bfloat16.
        embedding_init: The initial vectors, as for `init` in `jzch.Table.create`.
        eviction, admission, sharding, segments, memory: As in `jzch.Table.create`.

    Examples:
        >>> embed, ids = jzch.linen.Embed(100, 2), jzch.ids([7, 8])
        >>> params = embed.init(jax.random.key(0), ids)["params"]
        >>> params["table"] = jzch.insert(params["table"], ids, [[1, 2], [3, 4]])
        >>> print(embed.apply({"params": params}, jzch.ids([8, None])))
        [[3. 4.]
         [0. 0.]]
    """

    capacity: int
    features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Init = _config.DEFAULT_INIT
    eviction: Eviction | None = _config.DEFAULT_EVICTION
    admission: Admission | None = None
    sharding: jax.sharding.NamedSharding | None = None
    segments: int | None = None
    memory: str = "device"

    def setup(self) -> None:
        self.table = _param(self, "table", self._create, self.features, self.sharding)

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
            admission=self.admission,
            memory=self.memory,
        )

    def __call__(
        self, ids: Ids | Bags, *, unseen: str = "init", pooled: bool = True, touch: bool = True
    ) -> jax.Array:
        """Returns a vector for each id, `[*ids.shape, features]`.

        Args:
            ids: The result of `jzch.ids`, of any shape, or of `jzch.bags`.
            pooled: Bags need False, and give `[entries, features]`. `EmbedBag` pools them.
            unseen, touch: As in `jzch.lookup`.
        """
        _batch.refuse_bags(ids, pooled)
        return _lookup.lookup(self.table, ids, unseen, self.dtype, pooled=pooled, touch=touch)


class EmbedBag(Embed):
    """An `Embed` that maps each bag of ids to one pooled vector.

    Args:
        capacity, features, dtype, param_dtype, embedding_init: As in `jzch.linen.Embed`.
        combiner: "sum", "mean" or "sqrtn".
        eviction, admission, sharding, segments, memory: As in `jzch.Table.create`.

    Examples:
        >>> embed, bags = jzch.linen.EmbedBag(100, 2, "mean"), jzch.bags([[7, 8], []])
        >>> params = embed.init(jax.random.key(0), bags)["params"]
        >>> params["table"] = jzch.insert(params["table"], jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(embed.apply({"params": params}, bags))
        [[2. 3.]
         [0. 0.]]
    """

    combiner: str = "sum"

    def __call__(
        self, ids: Ids | Bags, *, unseen: str = "init", pooled: bool = True, touch: bool = True
    ) -> jax.Array:
        """Returns a pooled vector for each bag, `[bags, features]`.

        Args:
            ids: The result of `jzch.bags`, or `Ids` of shape [..., length], which are pooled over
                their last axis to give [..., features].
            pooled: With False, the combiner is not applied, and each entry gets its own vector.
            unseen, touch: As in `jzch.lookup`.
        """
        combiner = _checks.choice("combiner", self.combiner, _batch.COMBINERS) if pooled else None
        return _lookup.lookup(
            self.table, ids, unseen, self.dtype, combiner=combiner, pooled=pooled, touch=touch
        )


class _Declared(collections.UserDict[str, Any]):
    """A mapping that keeps its order under Linen's transforms, which sort ordinary dicts."""

    def __init__(self, items: Mapping[str, Any], is_field: bool = False) -> None:
        super().__init__(items)
        # Whether the dict was a field of another module, where a transform may have sorted it.
        self.is_field = is_field

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Declared):
            return [*self.items()] == [*other.items()]
        return self.data == other

    def __hash__(self) -> int:
        return hash(tuple(self.items()))


class EmbedCollection(nn.Module):
    """Named tables that map a dict of features to a dict of vectors.

    Its parameters are those of a `jzch.Collection`.

    Args:
        tables, features, sharding, devices_per_host: As in `jzch.Collection`.
        dtype: The dtype of the outputs. By default each output has the dtype of its table.

    Examples:
        >>> tables = {"item": jzch.TableConfig(100, 2)}
        >>> features = {"target": "item", "history": jzch.Feature("item", "mean")}
        >>> embed = jzch.linen.EmbedCollection(tables, features)
        >>> inputs = {"target": jzch.ids([8]), "history": jzch.bags([[7, 8]])}
        >>> params = embed.init(jax.random.key(0), inputs)["params"]
        >>> table = jzch.insert(embed.table(params, "item"), jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> vectors = embed.apply({"params": embed.with_table(params, "item", table)}, inputs)
        >>> print(vectors["target"], vectors["history"])
        [[3. 4.]] [[2. 3.]]
    """

    tables: Mapping[str, TableConfig]
    features: Mapping[str, Feature | str] | None = None
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    sharding: jax.sharding.NamedSharding | None = None
    devices_per_host: int | None = None

    def __post_init__(self) -> None:
        for field in ("tables", "features"):
            given = getattr(self, field)
            if isinstance(given, Mapping) and not isinstance(given, _Declared):
                object.__setattr__(self, field, _Declared(given, isinstance(given, FrozenDict)))
        super().__post_init__()

    @nn.nowrap
    def _collection(self) -> Collection:
        return Collection(
            self.tables,
            self.features,
            sharding=self.sharding,
            devices_per_host=self.devices_per_host,
        )

    def setup(self) -> None:
        collection = self._collection()
        widths = {k: self.tables[spec.names[0]].features for k, spec in collection._specs.items()}
        self.stacks = {
            key: _param(self, key, functools.partial(collection._create, key), width, self.sharding)
            for key, width in widths.items()
        }

    def __call__(
        self,
        inputs: FeatureBatch | Mapping[str, Ids | Bags],
        *,
        unseen: str = "init",
        touch: bool = True,
        concatenate: bool = False,
    ) -> Any:
        """Returns a dict with each given feature's vectors, shaped as by `jzch.lookup`.

        Args:
            inputs: A `jzch.batch`, or a dict of `Ids` or `Bags`, with any of the features.
            unseen, touch: As in `jzch.lookup`.
            concatenate: Return one array, [examples, sum of widths], with the given features in the
                order in which they were declared.
        """
        options: dict[str, Any] = {"unseen": unseen, "touch": touch, "concatenate": concatenate}
        found = self._collection().lookup(self.stacks, inputs, dtype=self.dtype, **options)
        if concatenate and len(inputs.keys()) > 1:
            self._check_order()
        return found

    @nn.nowrap
    def _check_order(self) -> None:
        """Raises if a Linen transform may have reordered the features.

        The layers after a concatenation must see the same order with and without the transform.
        """
        declared: Any = self.tables if self.features is None else self.features
        is_transformed = self.scope is not None and self.scope.debug_path != self.scope.path
        if is_transformed and declared.is_field and [*declared] == sorted(declared):
            raise ValueError(
                "concatenate=True follows the order in which the features were declared. But they "
                "come from a dict that is a module's field, and a Linen transform around that "
                "module sorts such a dict. Make the field a tuple of pairs and pass dict(pairs), "
                "or make the EmbedCollection itself the field."
            )

    @nn.nowrap
    def table(self, params: Mapping[str, Any], name: str) -> Table:
        """Returns the table `name` from this module's `params`, for `jzch.stats` and the like."""
        return self._collection().table(params, name)

    @nn.nowrap
    def with_table(self, params: Mapping[str, Any], name: str, table: Table) -> dict[str, Any]:
        """Returns `params` with the table called `name` replaced by `table`.

        See `jzch.Collection.with_table`.
        """
        return self._collection().with_table(params, name, table)

    @nn.nowrap
    def summary(self, batch: FeatureBatch | Mapping[str, Ids | Bags] | None = None) -> str:
        """Returns text with each table's shards, and each device's bytes, ids and traffic.

        The capacities are those of `tables`, even if the parameters have been resized since.

        Args:
            batch: As in `jzch.Collection.summary`.
        """
        return self._collection().summary(batch, dtype=self.dtype)


def _param(
    module: nn.Module, name: str, create: Callable[..., Table], features: int, sharding: Any
) -> Any:
    """Declares a table as a parameter of `module`.

    A sharded table is annotated with its axes. Otherwise `nn.get_sharding` would replicate it.
    """
    given: Any = module.get_variable("params", name)
    table = getattr(given, "value", given)
    if isinstance(table, FrozenTable) or (isinstance(table, Table) and table._spec.read_only):
        # This table's arrays are smaller than those of `create`, so `module.param` would refuse it.
        return given
    if isinstance(table, Table) and table.features == features:
        # The table may have been resized, and `module.param` compares its shapes with `create`'s.
        create = lambda _: table  # noqa: E731
    axes = _placement.devices_of(sharding).axes
    if not axes:
        return module.param(name, create)
    return module.param(name, nn.with_partitioning(create, (axes,)), unbox=False)  # type: ignore[arg-type]


_pickling.register("linen.ordered_dict", _Declared, lambda value: (value.data, value.is_field))
_pickling.publish(__name__)
