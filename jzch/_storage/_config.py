"""The user's settings for the tables and features of a collection."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jzch._base import _checks, _format
from jzch._base._format import Distribution, Policy
from jzch._inputs._batch import check_pooling
from jzch._storage._policies import Admission, Eviction, Init

DEFAULT_INIT = Init(Distribution.NORMAL, 0.0, 0.01)
DEFAULT_EVICTION = Eviction(Policy.ADAPTIVE)
DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16))
PLACEMENTS = ("row_wise", "table_row_wise", "table_wise")
MEMORIES = ("device", "host")


class FeatureShape(NamedTuple):
    """A feature's size in the whole batch of a step. Without pooling, each id counts as a bag."""

    table: str
    bags: int
    entries: int  # This includes padding.
    jagged: bool
    weighted: bool
    sequence: bool


class PlanRecord(NamedTuple):
    """The feature shapes that `jzch.plan` saw for a table, and whether it chose the placement."""

    features: tuple[tuple[str, FeatureShape], ...]
    chose_placement: bool


@dataclasses.dataclass(frozen=True)
class TableConfig:
    """One table of an `EmbedCollection`.

    Args:
        capacity, features, dtype, init, eviction, admission, segments, memory: As in
            `jzch.Table.create`.
        placement: Where the table lies on a mesh. "row_wise" splits its rows over all the devices,
            which always balances them. "table_row_wise" splits them over one host's devices, and
            "table_wise" keeps them on one device; both choose the host or device with the most
            room. A `range` splits the rows over those shards, or over only the first few if the
            table has too few segments. A table that is not sharded ignores this setting.
            `jzch.plan` chooses placements.
        stack: A label that keeps tables apart. Tables with the same width, dtype, policies, memory
            and label are stacked: they share arrays, kernel calls and an optimizer.
    """

    capacity: int
    features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = jnp.float32
    init: Init = DEFAULT_INIT
    eviction: Eviction | None = DEFAULT_EVICTION
    admission: Admission | None = None
    placement: str | range = "row_wise"
    stack: str = ""
    segments: int | None = None
    memory: str = "device"
    # This is not a field, so it is not compared or shown, and `dataclasses.replace` drops it.
    _record: ClassVar[PlanRecord | None] = None

    def __post_init__(self) -> None:
        limits = {"capacity": 2**44, "features": _format.MAX_FEATURES, "segments": 2**20}
        for name, limit in limits.items():
            if name != "segments" or self.segments is not None:
                object.__setattr__(self, name, _checks.integer(name, getattr(self, name), 1, limit))
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be float32 or bfloat16, but is {self.dtype}.")
        if not isinstance(self.init, Init):
            raise TypeError(
                f"init must come from jzch.init, as in jzch.init.normal(0.01), but is "
                f"{self.init!r}. The kernels compute initial vectors from the id, so they cannot "
                "call a function."
            )
        if self.eviction is not None and not isinstance(self.eviction, Eviction):
            raise TypeError(
                f"eviction must come from jzch.evict, as in jzch.evict.lru(), or be None, but is "
                f"{self.eviction!r}."
            )
        if self.admission is not None and not isinstance(self.admission, Admission):
            raise TypeError(
                f"admission must come from jzch.admit, as in jzch.admit.after(2), or be None, but "
                f"is {self.admission!r}."
            )
        _check_placement(self.placement)
        _checks.choice("memory", self.memory, MEMORIES)


def with_record(config: TableConfig, record: PlanRecord) -> TableConfig:
    copy = dataclasses.replace(config)
    object.__setattr__(copy, "_record", record)
    return copy


def _check_placement(placement: object) -> None:
    if isinstance(placement, range):
        if placement.step != 1 or not 0 <= placement.start < placement.stop:
            raise ValueError(
                "placement must be a range of one or more adjacent shards, counted from 0, as in "
                f"range(4, 8), but is {placement}."
            )
    elif not isinstance(placement, str) or placement not in PLACEMENTS:
        raise ValueError(
            f"placement must be one of {', '.join(map(repr, PLACEMENTS))}, or a range of shards "
            f"such as range(4, 8), but is {placement!r}."
        )


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of an `EmbedCollection`.

    Args:
        table: The name of its table. Several features may share one.
        combiner: As in `jzch.lookup`. With None, ids give a vector each and bags are summed.
        pooled: With False, bags give a vector for each entry, as in `jzch.lookup`.
        touch: With False, the feature's ids never count as used, as in `jzch.lookup`. A lookup that
            is given `touch=False` touches no feature.

    Examples:
        >>> features = {"history": jzch.Feature("item", pooled=False)}
        >>> embed = jzch.Collection({"item": jzch.TableConfig(100, 8)}, features)
        >>> embed.lookup(embed.init(), {"history": jzch.bags([[3, 4], [5]])})["history"].shape
        (3, 8)
    """

    table: str
    combiner: str | None = None
    _: dataclasses.KW_ONLY
    pooled: bool = True
    touch: bool = True

    def __post_init__(self) -> None:
        check_pooling(self.combiner, self.pooled)
        _checks.flag("touch", self.touch)
