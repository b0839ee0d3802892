"""Turns ids and bags into the kernels' batches.

A batch may have leading dimensions, which come from `vmap` and `scan`. Without `bag_ids` its last
axis is one bag; with them, the last axis has the entries of all the bags.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _checks, _format, _stacking
from jzch._base._contract import Batch, Part, bag_ids_of
from jzch._base._symbols import at_least_one, is_symbolic
from jzch._inputs._bags import Bags, check_bags
from jzch._inputs._ids import Array, Ids, check_ids

COMBINERS = ("sum", "mean", "sqrtn")


class Unpooled(NamedTuple):
    """The entries of bags that are not pooled. If the bags are not `intact`, they all read NaN."""

    values: Ids
    weights: Array | None
    intact: Any


# The ids of one feature of a lookup.
Input: TypeAlias = Ids | Bags | Unpooled


class Request(NamedTuple):
    """The entries of a lookup, and the factor by which to multiply each bag's sum."""

    batch: Batch
    shape: tuple[int, ...]  # The shape of the result, without the vectors' axis.
    factors: jax.Array | None


def check_pooling(combiner: object, pooled: object) -> None:
    if combiner is not None:
        _checks.choice("combiner", combiner, COMBINERS)
    if not _checks.flag("pooled", pooled) and combiner is not None:
        raise ValueError(
            f"combiner={combiner!r} pools each bag, but pooled=False asks for a vector for each "
            "entry. Leave one of them out."
        )


def check_request(
    ids: object, combiner: str | None, caller: str, pooled: bool = True
) -> Ids | Bags:
    check_pooling(combiner, pooled)
    if isinstance(ids, Bags):
        return check_bags(ids, caller)
    checked = check_ids(ids, caller)
    if combiner is not None and checked.ndim == 0:
        raise ValueError(f"{caller} pools the last axis of the ids, but a single id has none.")
    return checked


def refuse_bags(ids: object, pooled: bool = True) -> None:
    if _checks.flag("pooled", pooled) and isinstance(ids, Bags):
        raise TypeError(
            "Embed gives a vector for each id. Pool bags with EmbedBag, or pass pooled=False for a "
            "vector for each of their entries."
        )


def request(
    ids: Input, combiner: str | None, table_index: Any, xp: Any = jnp, intact: Any = None
) -> Request:
    """Makes the request for one lookup. `Bags` are always pooled, by their sum by default.

    With NumPy as `xp`, it takes ids on the host and compiles nothing. A caller that already knows
    whether the bags are intact passes `intact`, so that they are not checked again.
    """
    table_ids = _table_ids(xp.asarray(entries(ids).present), table_index)
    return _request(ids, combiner, table_ids, intact, xp)


def requests(
    inputs: Sequence[Input],
    combiners: Sequence[str | None],
    table_indices: Sequence[int],
    intact: Sequence[Any],
) -> list[Request]:
    """Makes a `request` for each input, outside a mesh.

    Adjacent inputs of the same size get their table ids from one shared operation.
    """
    masks = [jnp.asarray(entries(ids).present) for ids in inputs]
    marked = []
    for _, run in itertools.groupby(
        zip(masks, table_indices, strict=True), lambda pair: pair[0].size
    ):
        own, numbers = zip(*run, strict=True)
        rows = _table_ids(_stacking.as_rows(own), np.array(numbers, np.int32)[:, None])
        marked += _stacking.from_rows(rows, own)
    return list(map(_request, inputs, combiners, marked, intact))


def _request(
    ids: Input, combiner: str | None, table_ids: jax.Array, intact: Any, xp: Any = jnp
) -> Request:
    if isinstance(ids, Unpooled):  # Damaged bags read NaN, and train no id.
        intact = xp.asarray(ids.intact)[..., None]
        own = _request(ids.values, None, xp.where(intact, table_ids, -1), None, xp)
        return own._replace(factors=coefficients(ids, xp)[..., None])
    batch = Batch(xp.asarray(entries(ids).low), xp.asarray(entries(ids).high), table_ids)
    if isinstance(ids, Bags):
        scales: Any = ids.weights if xp is np else jax.tree.map(jnp.asarray, ids.weights)
        batch = batch._replace(bag_ids=xp.asarray(ids._arrays.bag_ids), scales=scales)
    elif combiner is None:
        batch = jax.tree.map(lambda array: xp.expand_dims(array, -1), batch)
    shape = result_shape(ids, combiner)
    one: Any = None
    if isinstance(ids, Bags):  # A traced program cannot raise, so damaged bags give NaN.
        intact = ids._arrays.intact if intact is None else intact
        one = xp.where(intact, np.float32(1), np.float32(np.nan))
    if combiner in (None, "sum"):
        return Request(batch, shape, one)
    counts = ids._arrays.counts if isinstance(ids, Bags) else xp.sum(table_ids >= 0, axis=-1)
    sizes = xp.maximum(counts, 1).astype(np.float32)[..., None]
    sizes = sizes if combiner == "mean" else xp.sqrt(sizes)
    return Request(batch, shape, (1 if one is None else one) / sizes)


def coefficients(ids: Unpooled, xp: Any = jnp) -> Any:
    """Returns the factors of the entries' vectors, which broadcast to the entries' shape."""
    weights = np.float32(1) if ids.weights is None else ids.weights
    xp = jnp if isinstance(weights, jax.core.Tracer) else xp
    return weights * xp.where(xp.asarray(ids.intact)[..., None], np.float32(1), np.float32(np.nan))


def result_shape(ids: Input, combiner: str | None) -> tuple[int, ...]:
    """Returns the shape of a lookup's result, without its last axis."""
    if isinstance(ids, Bags):
        return tuple(ids.lengths.shape)
    return entries(ids).shape if combiner is None else entries(ids).shape[:-1]


def entries(ids: Input) -> Ids:
    return ids if isinstance(ids, Ids) else ids.values


def _table_ids(present: jax.Array, table_index: Any) -> jax.Array:
    return present.astype(jnp.int32) * (table_index + 1) - 1


def flatten(batch: Batch, bags: int) -> Batch:
    """Flattens a batch's leading dimensions. `bags` is the total number of bags across them."""
    if batch.bag_ids is not None and batch.bag_ids.ndim > 1:
        lead = batch.bag_ids.shape[:-1]
        count = math.prod(lead)
        xp: Any = jnp if is_symbolic(count, bags) else np
        firsts = xp.arange(count, dtype=np.int32) * (bags // at_least_one(count))
        batch = batch._replace(bag_ids=batch.bag_ids + firsts.reshape(*lead, 1))
    return jax.tree.map(lambda array: array.ravel(), batch)


def occupied(parts: Sequence[Part]) -> list[Part]:
    """Returns the parts that have entries, with their values reshaped to [bags, width]."""
    counts = [math.prod(part.values.shape[:-1]) for part in parts]
    return [
        part._replace(values=part.values.reshape(bags, part.values.shape[-1]))
        for part, bags in zip(parts, counts, strict=True)
        if bags and part.batch.low.size
    ]


def join(parts: Sequence[Part], width: int) -> Part:
    """Concatenates any number of parts, in order, into one flat part."""
    parts = occupied(parts)
    if not parts:
        words = jnp.zeros(0, jnp.uint32)
        return Part(jnp.zeros((0, width), jnp.float32), Batch(words, words, words.view(jnp.int32)))
    values, batches, hints = zip(*parts, strict=True)
    joined = Part(
        jnp.concatenate(values), join_batches(batches, [each.shape[0] for each in values])
    )
    if all(each is None for each in hints):
        return joined
    known = (no_hints(part.batch) if part.hints is None else part.hints for part in parts)
    return joined._replace(hints=jnp.concatenate([each.ravel() for each in known]))


def no_hints(batch: Batch) -> jax.Array:
    """Returns a hint of -1 for each entry, which means that its row is unknown."""
    return jnp.full_like(batch.table_ids, -1)


def join_batches(batches: Sequence[Batch], counts: Sequence[int] | None = None) -> Batch:
    """Concatenates batches into one flat batch.

    `counts` has the number of bags in each batch. By default each entry is its own bag.
    """
    counts = counts or [batch.low.size for batch in batches]
    lengths = {batch.low.size // bags for batch, bags in zip(batches, counts, strict=True)}
    regular = len(lengths) == 1 and all(batch.bag_ids is None for batch in batches)
    weighted = any(batch.scales is not None for batch in batches)
    flat, first = [], 0
    for batch, bags in zip(batches, counts, strict=True):
        if not regular:
            batch = flatten(batch, bags)
            batch = batch._replace(bag_ids=bag_ids_of(batch, bags) + first)
        if weighted and batch.scales is None:
            batch = batch._replace(scales=jnp.ones_like(batch.low, jnp.float32))
        flat.append(batch)
        first += bags
    return jax.tree.map(lambda *arrays: _stacking.join(arrays), *flat)


def take(array: jax.Array, places: jax.Array, fill: Any) -> jax.Array:
    """`array[places]`, with `fill` for places that are negative or past the end."""
    return array.at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def total(part: Part, table_count: int, measure: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Adds up the vectors of equal ids in a flat part, and sums `measure` over their elements.

    `measure` must map 0 to 0, because the merged array is padded with zeros.
    """
    segments = -(-64 // table_count)
    layout = _format.plain_layout(table_count, segments)
    return jnp.sum(
        measure(_backend.merge(layout, table_count * segments, part.batch, part.values).sums)
    )


def bare(batch: Batch) -> Batch:
    """Returns the batch with only its ids and table ids."""
    return Batch(batch.low, batch.high, batch.table_ids)


def without_values(batch: Batch) -> Part:
    """Makes a part with vectors of width 0, in which each entry of a flat batch is a bag."""
    return Part(jnp.zeros((batch.low.size, 0), jnp.float32), batch)
