"""Turns ids and bags into the kernels' batches.

A batch may have leading dimensions, as `vmap` and `scan` give it. Without `owners` its last axis is
one bag; with them, the last axis has the entries of all the bags.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _checks
from jzch._bags import Bags, check_bags
from jzch._ffi import Batch
from jzch._ids import Ids, check_ids

COMBINERS = ("sum", "mean", "sqrtn")


class Part(NamedTuple):
    """A batch with one float32 vector for each bag."""

    values: jax.Array
    batch: Batch


class Request(NamedTuple):
    """What to sum, and what to multiply each sum by."""

    batch: Batch
    shape: tuple[int, ...]  # Of the bags.
    factors: jax.Array | None


def check_request(ids: object, combiner: str | None, caller: str) -> Ids | Bags:
    if combiner is not None:
        _checks.choice("combiner", combiner, COMBINERS)
    if isinstance(ids, Bags):
        return check_bags(ids, caller)
    checked = check_ids(ids, caller)
    if combiner is not None and checked.ndim == 0:
        raise ValueError(f"{caller} pools the last axis of the ids, but a single id has none.")
    return checked


def refuse_bags(ids: object) -> None:
    if isinstance(ids, Bags):
        raise TypeError("Embed gives a vector for each id. Pool bags with EmbedBag.")


def request(ids: Ids | Bags, combiner: str | None) -> Request:
    """Bags are always pooled, by their sum unless a combiner is given."""
    shape: tuple[int, ...]
    if isinstance(ids, Bags):
        owners, scales = jax.tree.map(jnp.asarray, (ids._owners, ids.weights))
        batch = entries(ids.values)._replace(owners=owners, scales=scales)
        shape, counts = (len(ids),), ids._counts
    else:
        batch = entries(ids[..., None] if combiner is None else ids)
        shape, counts = batch.low.shape[:-1], jnp.sum(batch.members >= 0, axis=-1)
    if combiner in (None, "sum"):
        return Request(batch, shape, None)
    sizes = jnp.maximum(counts, 1).astype(jnp.float32)[..., None]
    return Request(batch, shape, 1 / (sizes if combiner == "mean" else jnp.sqrt(sizes)))


def entries(ids: Ids) -> Batch:
    members = jnp.asarray(ids.present).astype(jnp.int32) - 1
    return Batch(jnp.asarray(ids.low), jnp.asarray(ids.high), members)


def flatten(batch: Batch, bags: int) -> Batch:
    """Drops the leading dimensions. `bags` counts the bags under all of them."""
    if batch.owners is not None and batch.owners.ndim > 1:
        lead = batch.owners.shape[:-1]
        firsts = np.arange(math.prod(lead), dtype=np.int32) * (bags // max(math.prod(lead), 1))
        batch = batch._replace(owners=batch.owners + firsts.reshape(*lead, 1))
    return jax.tree.map(jnp.ravel, batch)


def join(parts: Sequence[Part], width: int) -> Part:
    """Makes one flat part of any number, in order."""
    flat = []
    for values, batch in parts:
        bags = math.prod(values.shape[:-1])
        if bags and batch.low.size:
            flat.append(Part(values.reshape(bags, width), flatten(batch, bags)))
    if not flat:
        words = jnp.zeros(0, jnp.uint32)
        return Part(jnp.zeros((0, width), jnp.float32), Batch(words, words, words.view(jnp.int32)))

    lengths = {batch.low.size // len(values) for values, batch in flat}
    regular = len(lengths) == 1 and all(batch.owners is None for _, batch in flat)
    weighted = any(batch.scales is not None for _, batch in flat)
    first = 0
    for i, (values, batch) in enumerate(flat):
        if not regular:
            batch = batch._replace(owners=owners_of(batch, len(values)) + first)
        if weighted and batch.scales is None:
            batch = batch._replace(scales=jnp.ones_like(batch.low, jnp.float32))
        flat[i] = Part(values, batch)
        first += len(values)
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *flat)


def owners_of(batch: Batch, bags: int) -> jax.Array:
    """The bag of each entry of a flat batch."""
    if batch.owners is not None:
        return batch.owners
    return jnp.arange(batch.low.size, dtype=jnp.int32) // max(batch.low.size // max(bags, 1), 1)
