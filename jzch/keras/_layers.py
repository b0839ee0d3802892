"""The Keras layers, which are thin holders of a table or of a `jzch.Collection`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import keras
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jzch._base import _checks
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._ops._collection import Collection
from jzch._ops._lookup import lookup
from jzch._storage import _config
from jzch._storage._config import Feature, TableConfig
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._table import Table
from jzch.keras import _configs, _ids
from jzch.keras._holder import TableLayer


@keras.saving.register_keras_serializable("jzch")
class Embed(TableLayer):
    """Maps ids to vectors, like `keras.layers.Embedding` with 2**64 rows.

    Train it in a `jzch.keras.Model`. Any other model can only predict with it, or train other
    layers while its `trainable` is False.

    Args:
        capacity: How many distinct ids it holds before it evicts or drops any.
        features: The width of a vector.
        param_dtype: The dtype of the table: float32 or bfloat16. The default is the variable dtype
            of the layer's policy. The output has the policy's compute dtype.
        embedding_init: The initial vectors, as for `init` in `jzch.Table.create`.
        eviction, admission, segments, memory: As in `jzch.Table.create`.
        sharding: As in `jzch.Table.create`. By default the rows are split over all the devices of
            the current `keras.distribution`. A saved model does not record it.
        seed: An int that fixes the initial vectors and the hash. By default it is random, and
            `keras.utils.set_random_seed` fixes it.
        mask_missing: Whether to give the next layers a mask that is False at missing ids, as
            `mask_zero` does in `keras.layers.Embedding`.
        **kwargs: The arguments of any Keras layer, such as `name`, `dtype` and `trainable`.

    Examples:
        >>> embed = jzch.keras.Embed(100, 2)
        >>> embed.table = jzch.insert(embed.table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(embed(jzch.keras.ids([8, None])))
        [[3. 4.]
         [0. 0.]]
    """

    def __init__(
        self,
        capacity: int,
        features: int,
        *,
        param_dtype: DTypeLike | None = None,
        embedding_init: Init = _config.DEFAULT_INIT,
        eviction: Eviction | None = _config.DEFAULT_EVICTION,
        admission: Admission | None = None,
        sharding: NamedSharding | None = None,
        segments: int | None = None,
        memory: str = "device",
        seed: int | None = None,
        mask_missing: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, _checks.flag("mask_missing", mask_missing), **kwargs)
        dtype = self.variable_dtype if param_dtype is None else param_dtype
        options: dict[str, Any] = {
            "dtype": dtype,
            "init": embedding_init,
            "eviction": eviction,
            "admission": admission,
            "segments": segments,
            "memory": memory,
        }
        self._config = TableConfig(capacity, features, **options)
        options["sharding"] = self._sharding_or_default(sharding)
        self._hold(lambda seed: {"": Table.create(capacity, features, seed=seed, **options)})

    @property
    def table(self) -> Table:
        """The table, for `jzch.stats`, `jzch.items` and the like. Assign to store a copy of one.

        Keras donates its arrays to every step, so take it again after the model has run.
        """
        return self._params()

    @table.setter
    def table(self, table: Table) -> None:
        self._held.put(self._held.checked(table))

    def call(
        self, inputs: Any, *, unseen: str = "init", pooled: bool = True, touch: bool = True
    ) -> jax.Array:
        """Returns a vector for each id, `[batch, ..., features]`.

        Args:
            inputs: The result of `jzch.keras.ids`, `[batch, ..., 2]`, or `Ids` or `Bags`.
            pooled: `Bags` need False, and give `[entries, features]`. `EmbedBag` pools them.
            unseen, touch: As in `jzch.lookup`.
        """
        _batch.refuse_bags(inputs, pooled)
        ids = _ids.request(inputs, f"The layer {self.name!r}")
        return lookup(self._params(), ids, unseen, self.compute_dtype, pooled=pooled, touch=touch)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return _ids.mask_of(inputs) if self.mask_missing else None

    def get_config(self) -> dict[str, Any]:
        table = _configs.of_table(_configs.current(self._config, self._held.stacks[""], ""))
        own = {"table": table, "seed": self.seed, "mask_missing": self.mask_missing}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        table = _configs.to_table(config.pop("table"))
        for name in ("capacity", "features", "eviction", "admission", "segments", "memory"):
            config[name] = getattr(table, name)
        return super().from_config(
            config | {"param_dtype": table.dtype, "embedding_init": table.init}
        )


@keras.saving.register_keras_serializable("jzch")
class EmbedBag(Embed):
    """An `Embed` that maps each bag of ids to one pooled vector. Missing ids are left out.

    Args:
        capacity, features: As in `jzch.keras.Embed`.
        combiner: "sum", "mean" or "sqrtn".
        **options: The other arguments of `jzch.keras.Embed`, apart from `mask_missing`.

    Examples:
        >>> embed = jzch.keras.EmbedBag(100, 2, "mean")
        >>> embed.table = jzch.insert(embed.table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(embed(jzch.keras.ids([[7, 8], [8]], pad_to=3)))
        [[2. 3.]
         [3. 4.]]
    """

    def __init__(self, capacity: int, features: int, combiner: str = "sum", **options: Any) -> None:
        _checks.choice("combiner", combiner, _batch.COMBINERS)
        if options.get("mask_missing"):
            raise ValueError("EmbedBag has no mask_missing, since it leaves missing ids out.")
        super().__init__(capacity, features, **options)
        self.combiner = combiner

    def call(
        self,
        inputs: Any,
        lengths: Any = None,
        weights: Any = None,
        *,
        unseen: str = "init",
        pooled: bool = True,
        touch: bool = True,
    ) -> jax.Array:
        """Returns a pooled vector for each bag, `[batch, ..., features]`.

        Args:
            inputs: The result of `jzch.keras.ids`, `[batch, ..., length, 2]`. With `lengths` it is
                `[entries, 2]`, the ids of all the bags in order. It may also be `Ids` or `Bags`.
            lengths: Integers `[batch]`, how many of the entries each bag takes.
            weights: A number for each id, `[batch, length]` or `[entries]`.
            pooled: With False, the combiner is not applied, and each entry gets its own vector.
            unseen, touch: As in `jzch.lookup`.
        """
        caller = f"The layer {self.name!r}"
        ids = _ids.request(inputs, caller, lengths, weights)
        combiner = self.combiner if pooled else None
        _check_pooling(ids, combiner, caller)
        options: dict[str, Any] = {"combiner": combiner, "pooled": pooled, "touch": touch}
        return lookup(self._params(), ids, unseen, self.compute_dtype, **options)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"combiner": self.combiner}


@keras.saving.register_keras_serializable("jzch")
class EmbedCollection(TableLayer):
    """Named tables that map a dict of features to a dict of vectors.

    It holds a `jzch.Collection` and its parameters, so it is faster than a layer for each table.

    Args:
        tables, features, devices_per_host: As in `jzch.Collection`.
        sharding, seed, **kwargs: As in `jzch.keras.Embed`.
        mask_missing: As in `jzch.keras.Embed`, for the features that have a vector for each id.

    Examples:
        >>> tables = {"item": jzch.TableConfig(100, 2)}
        >>> features = {"target": "item", "history": jzch.Feature("item", "mean")}
        >>> embed = jzch.keras.EmbedCollection(tables, features)
        >>> table = jzch.insert(embed.table("item"), jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> embed.set_table("item", table)
        >>> vectors = embed({"target": jzch.keras.ids([8]), "history": jzch.keras.ids([[7, 8]])})
        >>> print(vectors["target"], vectors["history"])
        [[3. 4.]] [[2. 3.]]
    """

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, Feature | str] | None = None,
        *,
        sharding: NamedSharding | None = None,
        devices_per_host: int | None = None,
        seed: int | None = None,
        mask_missing: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, _checks.flag("mask_missing", mask_missing), **kwargs)
        sharding = self._sharding_or_default(sharding)
        self._collection = Collection(
            tables, features, sharding=sharding, devices_per_host=devices_per_host
        )
        self._hold(self._collection.init)

    def call(
        self,
        inputs: Any,
        lengths: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | None = None,
        *,
        unseen: str = "init",
        touch: bool = True,
        concatenate: bool = False,
    ) -> Any:
        """Returns a dict with each given feature's vectors, shaped as by `jzch.lookup`.

        Args:
            inputs: A dict with any of the features, each as for `jzch.keras.EmbedBag.call`.
            lengths, weights: Dicts by feature, each as for `jzch.keras.EmbedBag.call`.
            unseen, touch: As in `jzch.lookup`.
            concatenate: Return one array, [batch, sum of widths], with the given features in the
                order in which they were declared.
        """
        lengths, weights = lengths or {}, weights or {}
        given = inputs if isinstance(inputs, Mapping) else {}
        if unknown := sorted({*lengths, *weights} - {*given}):
            raise ValueError(f"There are lengths or weights for {unknown}, but no ids.")
        requests = {
            name: _ids.request(ids, f"The feature {name!r}", lengths.get(name), weights.get(name))
            for name, ids in given.items()
        }
        for name in requests.keys() & self._collection._features.keys():
            feature, ids = self._collection._features[name], requests[name]
            _check_pooling(ids, feature.combiner, f"The feature {name!r}")
            if self._is_masked(name) and (
                concatenate or (isinstance(ids, Bags) and feature.pooled)
            ):
                raise ValueError(
                    f"mask_missing needs a vector for each id of {name!r}. Give a bag's feature a "
                    "combiner, and in place of concatenate=True use keras.layers.Concatenate."
                )
        options: dict[str, Any] = {"unseen": unseen, "touch": touch, "concatenate": concatenate}
        params, batch = self._params(), requests or inputs
        return self._collection.lookup(params, batch, dtype=self.compute_dtype, **options)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        if not self.mask_missing:
            return None
        return {k: _ids.mask_of(ids) if self._is_masked(k) else None for k, ids in inputs.items()}

    def _is_masked(self, feature: str) -> bool:
        return self.mask_missing and self._collection._features[feature].combiner is None

    def table(self, name: str) -> Table:
        """Returns the table `name`, as `jzch.keras.Embed.table` does."""
        return self._collection.table(self._params(), name)

    def set_table(self, name: str, table: Table) -> None:
        """Replaces the table called `name` with `table`, as `jzch.Collection.with_table` does.

        `table` must derive from `self.table(name)`, through `jzch.insert` or a similar function.
        """
        params = self._collection.with_table(self._params(), name, table)
        self._held.put(self._held.checked(params))

    def get_config(self) -> dict[str, Any]:
        collection, stacks = self._collection, self._held.stacks
        tables = [
            [
                name,
                _configs.of_table(_configs.current(own, stacks[collection._stack_of(name)], name)),
            ]
            for name, own in collection._configs.items()
        ]
        features = [[name, dataclasses.asdict(own)] for name, own in collection._features.items()]
        own = {"seed": self.seed, "mask_missing": self.mask_missing}
        return super().get_config() | own | {"tables": tables, "features": features}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        tables = {name: _configs.to_table(fields) for name, fields in config["tables"]}
        features = {name: Feature(**fields) for name, fields in config["features"]}
        return super().from_config(config | {"tables": tables, "features": features})


def _check_pooling(ids: Any, combiner: str | None, caller: str) -> None:
    """Refuses ids with only a batch axis, which the combiner would pool."""
    if combiner and not isinstance(ids, Bags) and ids.ndim < 2:
        raise ValueError(
            f"{caller} pools bags, so it needs ids as [batch, length, 2], but got [batch, 2]. Make "
            "them with jzch.keras.ids(rows, pad_to=n), or pass `lengths` too."
        )
