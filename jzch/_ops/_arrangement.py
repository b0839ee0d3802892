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
from jzch._inputs._batch import Input, Unpooled
from jzch._inputs._feature_batch import FeatureBatch, features_of
from jzch._ops._queries import Query

# Plain slices cost no copy if the caller concatenates them, but on the CPU each slice that XLA
# keeps takes time to compile. Past this many features, the compile time matters more than the copy.
_MANY = 32


class Given(NamedTuple):
    """The ids of a lookup. The kernel reads a feature from `packed` unless `arrays` has it."""

    packed: FeatureBatch | None
    arrays: Mapping[str, Input]

    @classmethod
    def of(cls, queries: Mapping[str, Query], packed: FeatureBatch | None) -> "Given":
        """`packed` holds the queries' ids, if given. The kernel would pool all the bags in it."""
        arrays = {
            name: query.ids
            for name, query in queries.items()
            if packed is None or isinstance(query.ids, Unpooled)
        }
        return cls(packed if len(arrays) < len(queries) else None, arrays)

    def queries(self, columns: Sequence["Column"]) -> dict[str, Query]:
        features: Any = {}
        intact = None
        if self.packed is not None:
            pooled = {each.name for each in columns if each.combiner}
            features, intact = features_of(self.packed, pooled, "A lookup")
        features = {**features, **self.arrays}
        return {
            c.name: Query(features[c.name], c.combiner, c.descriptor.table_index, intact)
            for c in columns
        }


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
    given: Given,
    concatenated: bool,
) -> Arrangement:
    """Lays out each stack's queries in the order of `names`."""
    sources = ({} if given.packed is None else _in_rows(given.packed)) | _in_arrays(given.arrays)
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


def kernel_inputs(given: Given) -> Inputs:
    """Returns the arrays that the descriptors point into. A `FeatureBatch` is not copied."""
    arrays = collections.defaultdict(list)
    for name in sorted(given.arrays):
        for field, leaf in _leaves(given.arrays[name]).items():
            arrays[field].append(leaf)
    inputs = Inputs(**{field: _stacking.join(leaves) for field, leaves in arrays.items()})
    if given.packed is None:
        return inputs
    words = given.packed._words
    return inputs._replace(words=jnp.reshape(words, (-1, words.shape[-1])))


def _matrices(shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for i, shape in enumerate(shapes):
        groups[shape[:-1]].append(i)
    return list(groups.values())


def _size(ids: Input) -> int:
    return _batch.entries(ids).size


def _leaves(ids: Input) -> dict[str, Any]:
    """Returns a feature's arrays, keyed by the field names of `Inputs`."""
    values = _batch.entries(ids)
    leaves = {"low": values.low, "high": values.high, "present": values.present}
    if isinstance(ids, Bags):
        leaves |= {"bag_ids": ids._arrays.relative_bag_ids, "tallies": ids._arrays.tallies}
        leaves |= {} if ids.weights is None else {"weights": ids.weights}
    elif isinstance(ids, Unpooled):  # If they are damaged, even the padding has a weight of NaN.
        leaves["present"] = values.present | ~jnp.asarray(ids.intact)[..., None]
        leaves["weights"] = jnp.broadcast_to(_batch.coefficients(ids), values.shape)
    return leaves


def _in_arrays(arrays: Mapping[str, Input]) -> dict[str, Descriptor]:
    """Describes where `kernel_inputs` puts each feature of a dict."""
    taken, sources = collections.Counter[str](), {}
    for name in sorted(arrays):
        ids = arrays[name]
        leaves = jax.eval_shape(_leaves, ids) if isinstance(ids, Unpooled) else _leaves(ids)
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
