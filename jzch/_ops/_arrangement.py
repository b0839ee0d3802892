"""Where a fused lookup puts each feature's vectors, and how it describes their ids to the kernel.

The features whose bags have the same shape lie side by side in a matrix, [bags, sum of widths]. The
output is those matrices one after another, in the form of `Part.values`. The output's cotangent has
the same form, so the update reads it without rearranging it.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _stacking
from jzch._base._contract import Descriptor, Inputs
from jzch._base._format import Combiner, Form
from jzch._inputs import _batch, _row_layout
from jzch._inputs._bag_arrays import slope
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops._queries import Query

# Plain slices cost no copy if the caller concatenates them, but on the CPU each slice that XLA
# keeps takes time to compile. Past this many features, the compile time matters more than the copy.
_MANY = 32


class Column(NamedTuple):
    """A feature of the lookup. `shape` is the shape of its bags."""

    name: str
    combiner: str | None
    shape: tuple[int, ...]
    width: int
    descriptor: Descriptor


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The features in the caller's order, and the shape of the output.

    Attributes:
        concatenated: Whether the caller gets a single matrix, instead of an array for each feature.
    """

    columns: tuple[Column, ...]
    places: int
    unit: int
    concatenated: bool

    def shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of the arrays that the caller gets."""
        if self.concatenated:
            return [(*self.columns[0].shape, sum(each.width for each in self.columns))]
        return [(*each.shape, each.width) for each in self.columns]

    def of_stack(self, stack: int) -> list[Column]:
        """Returns one stack's features, in the order of their entries."""
        own = (each for each in self.columns if each.descriptor.stack == stack)
        return sorted(own, key=lambda each: each.descriptor.first_entry)

    def split(self, vectors: jax.Array, on_cpu: bool) -> list[jax.Array]:
        """Splits the kernel's output into the arrays that the caller gets."""
        shapes = self.shapes()
        outputs: dict[int, jax.Array] = {}
        split = _stacking.split_alike if on_cpu and len(shapes) > _MANY else _stacking.split
        groups = _matrices(shapes)
        sizes = [sum(math.prod(shapes[i]) for i in group) // self.unit for group in groups]
        for group, places in zip(groups, _stacking.split(vectors, sizes), strict=True):
            matrix = places.reshape(*shapes[group[0]][:-1], -1)
            parts = split(matrix, [shapes[i][-1] for i in group], matrix.ndim - 1)
            outputs.update(zip(group, parts, strict=True))
        return [outputs[i] for i in range(len(shapes))]

    def join(self, outputs: Sequence[jax.Array], lead: tuple[int, ...]) -> jax.Array:
        """Undoes `split`, for arrays that a `scan` may have given leading dimensions."""
        matrices = ([outputs[i] for i in group] for group in _matrices(self.shapes()))
        flat = [jnp.concatenate(each, -1).reshape(*lead, -1, self.unit) for each in matrices]
        return jnp.concatenate(flat, -2)

    def extract(self, stack: int, vectors: jax.Array, bag_ids: Any) -> tuple[jax.Array, jax.Array]:
        """Takes one stack's vectors from the result of `join`, and renumbers `bag_ids` to match."""
        lead, pieces, moved, taken = vectors.shape[:-2], [], jnp.zeros_like(bag_ids), 0
        for group in _matrices([(*each.shape, each.width) for each in self.columns]):
            columns = [self.columns[i] for i in group]
            first, step, bags = (
                getattr(columns[0].descriptor, n) for n in ("place", "step", "bags")
            )
            own = [each for each in columns if each.descriptor.stack == stack]
            if not own:
                continue
            starts, width = [each.descriptor.place - first for each in own], own[0].width
            matrix = vectors[..., first : first + bags * step, :].reshape(*lead, bags, step, -1)
            kept = np.add.outer(starts, np.arange(width // self.unit)).ravel().astype(np.int32)
            pieces.append(jnp.take(matrix, kept, -2, mode="clip").reshape(*lead, -1, width))
            bag, start = jnp.divmod(bag_ids - first, step)
            nth = jnp.take(np.searchsorted(starts, np.arange(step)).astype(np.int32), start)
            moved = jnp.where(bag_ids >= first, taken + bag * len(own) + nth, moved)
            taken += bags * len(own)
        return jnp.concatenate(pieces, -2), moved


def arrange(
    stacks: Sequence[Mapping[str, Query]],
    widths: Sequence[int],
    names: Sequence[str],
    packed: FeatureBatch | None,
    concatenated: bool,
) -> Arrangement:
    """Lays out each stack's queries in the order of `names`. `packed` holds their ids, if given."""
    queries = {name: query for own in stacks for name, query in own.items()}
    sources = _in_rows(packed) if packed is not None else _in_arrays(queries)
    columns = {}
    for stack, own in enumerate(stacks):
        first = 0
        for name, query in own.items():
            shape, size = _batch.result_shape(query.ids, query.combiner), _size(query.ids)
            descriptor = sources[name]._replace(
                stack=stack,
                table_index=query.table_index,
                combiner=Combiner[(query.combiner or "sum").upper()],
                size=size,
                bags=math.prod(shape),
                first_entry=first,
            )
            columns[name] = Column(name, query.combiner, shape, widths[stack], descriptor)
            first += size

    ordered, unit, places = [columns[name] for name in names], math.gcd(*widths), 0
    for group in _matrices([(*each.shape, each.width) for each in ordered]):
        step = sum(ordered[i].width for i in group) // unit
        place, places = places, places + step * ordered[group[0]].descriptor.bags
        for i in group:
            descriptor = ordered[i].descriptor._replace(place=place, step=step)
            ordered[i] = ordered[i]._replace(descriptor=descriptor)
            place += ordered[i].width // unit
    return Arrangement(tuple(ordered), places, unit, concatenated)


def kernel_inputs(given: FeatureBatch | Mapping[str, Ids | Bags]) -> Inputs:
    """Returns the arrays that the descriptors point into. A `FeatureBatch` is not copied."""
    if isinstance(given, FeatureBatch):
        return Inputs(words=jnp.reshape(given._words, (-1, given._words.shape[-1])))
    arrays = collections.defaultdict(list)
    for name in sorted(given):
        for field, leaf in _leaves(given[name]).items():
            arrays[field].append(leaf)
    return Inputs(**{field: _stacking.join(leaves) for field, leaves in arrays.items()})


def _matrices(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for i, shape in enumerate(shapes):
        groups[shape[:-1]].append(i)
    return list(groups.values())


def _size(ids: Ids | Bags) -> int:
    return _batch.entries(ids).size


def _leaves(ids: Ids | Bags) -> dict[str, Any]:
    """Returns a feature's arrays, keyed by the field names of `Inputs`."""
    values = _batch.entries(ids)
    leaves = {"low": values.low, "high": values.high, "present": values.present}
    if isinstance(ids, Bags):
        leaves |= {"bag_ids": ids._arrays.relative_bag_ids, "tallies": ids._arrays.tallies}
        leaves |= {} if ids.weights is None else {"weights": ids.weights}
    return leaves


def _in_arrays(queries: Mapping[str, Query]) -> dict[str, Descriptor]:
    """Describes where `kernel_inputs` puts each feature of a dict."""
    taken, sources = collections.Counter[str](), {}
    for name in sorted(queries):
        ids = queries[name].ids
        leaves = _leaves(ids)
        starts: dict[str, Any] = {
            k: taken[k] for k in ("bag_ids", "weights", "tallies") if k in leaves
        }
        if isinstance(ids, Bags):
            starts["slots"], starts["rise"] = slope(_size(ids), len(ids))
        sources[name] = Descriptor(Form.ARRAYS, ids=taken["low"])._replace(**starts)
        taken.update({key: leaf.size for key, leaf in leaves.items()})
    return sources


def _in_rows(packed: FeatureBatch) -> dict[str, Descriptor]:
    layout, sources = _row_layout.layout_of(packed._fields), {}
    for field, at in zip(packed._fields, layout.offsets, strict=True):
        source = Descriptor(Form.ROWS, ids=at.ids, presence=layout.row.presence, slots=at.slots)
        if field.jagged:
            source = source._replace(bag_ids=at.bag_ids, tallies=at.bag + 2, links=layout.row.links)
        sources[field.name] = source._replace(weights=at.weights) if field.weighted else source
    return sources
