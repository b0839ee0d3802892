"""Pads batches to a few lengths, since outside `jit` each new length compiles a program.

Padding or slicing with JAX would also compile a program for each length, so NumPy does both. The
padding is not visible in any result, including the shapes of a gradient.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._buffers import next_power_of_two
from jzch._base._checks import is_concrete
from jzch._base._contract import Batch, Part
from jzch._base._memory import on_host
from jzch._inputs import _batch
from jzch._inputs._bag_arrays import EMPTY_TALLY, BagArrays, ramp
from jzch._inputs._bags import Bags, assemble
from jzch._inputs._batch import Input, Unpooled
from jzch._inputs._ids import Ids

_SHORTEST = 256
# Calls with more ids, or more elements in their vectors, than these limits are not padded, because
# running them costs more than compiling them.
_LONGEST, _LARGEST = 1 << 20, 1 << 26
# Padding takes time too, so a shape that more than this many recent calls had is not padded, and
# gets its own program.
_USUAL = 32
_recent: collections.deque[int] = collections.deque(maxlen=8 * _USUAL)
_runs_eagerly = jax.make_user_context(default_value=False)


def round_up(count: int, least: int = _SHORTEST) -> int:
    """Returns the length to pad `count` to: a power of two, or `least` if that is larger."""
    return max(least, next_power_of_two(count))


def padded(array: Any, length: int, fill: int = 0) -> Any:
    """Pads a NumPy array or a traced array to `length` along its first axis."""
    if isinstance(array, jax.core.Tracer):
        widths = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=fill)
    out = np.full((length, *array.shape[1:]), fill, array.dtype)
    out[: len(array)] = array
    return out


class Padding(NamedTuple):
    """Flattens the leading dimensions `shape` of a call's arrays, and pads them to `length`."""

    shape: tuple[int, ...]
    length: int

    def add(self, tree: Any) -> Any:
        """Pads each array with zeros. In `Ids`, zeros are missing ids."""
        return jax.tree.map(lambda array: placed_like(array, self._pad(on_host(array))), tree)

    def cut(self, result: jax.Array) -> jax.Array:
        if self.shape == (self.length,):
            return result
        rows = on_host(result)[: math.prod(self.shape)].reshape(self.shape + result.shape[1:])
        # The rows are copied, because a view would keep the padding's memory alive.
        return placed_like(result, rows.copy()) if is_concrete(rows) else rows

    def _pad(self, array: Any) -> Any:
        flat = array.reshape(math.prod(self.shape), *array.shape[len(self.shape) :])
        return padded(flat, self.length)


def padding_for(ids: Ids, *others: Any) -> Padding | None:
    """Returns the padding for a call that has a row for each id.

    Returns None if the call cannot be padded, or if its shape is frequent (see `is_usual`).
    """
    if not can_pad([ids], others) or is_usual([ids]):
        return None
    return Padding(ids.shape, round_up(ids.size))


def padded_request(ids: Input, combiner: str | None) -> tuple[Input, Padding]:
    """The ids of a lookup with missing ids and empty bags added, and the padding of its result."""
    shape, host = _batch.result_shape(ids, combiner), on_host(ids)
    if combiner is None or not isinstance(ids, Ids):
        padding = Padding(shape, round_up(math.prod(shape)))
    else:
        each = round_up(ids.shape[-1], 1)
        padding = Padding(shape, round_up(math.prod(shape), max(_SHORTEST // each, 1)))
        widths = [(0, 0)] * len(shape) + [(0, each - ids.shape[-1])]
        host = jax.tree.map(lambda array: np.pad(array, widths), host)
    if isinstance(host, Bags):
        return placed_like(ids, _padded_bags(host._arrays, padding.length)), padding
    if isinstance(host, Unpooled):
        values, weights = padding.add((host.values, host.weights))
        return placed_like(ids, Unpooled(values, weights, host.intact)), padding
    return placed_like(ids, padding.add(host)), padding


def padded_batch(batch: Batch, shape: tuple[int, ...]) -> tuple[Batch, Padding, Padding]:
    """Flattens and pads a batch whose bags have this `shape`.

    Returns the new batch, the padding of its bags and the padding of its entries.
    """
    bags = Padding(shape, round_up(math.prod(shape)))
    entries = Padding(batch.low.shape, round_up(batch.low.size))
    flat = _joined_batches([on_host(batch._replace(scales=None))], [math.prod(shape)])
    return placed_like(batch, flat)._replace(scales=entries.add(batch.scales)), bags, entries


def padded_parts(parts: Sequence[Part], table: Any) -> Sequence[Part]:
    """Outside `jit`, joins a gradient's adjacent parts of the same type into one padded part."""
    batches, numbers = [part.batch for part in parts], sum(part.values.size for part in parts)
    if not can_pad(batches, parts, table, numbers=numbers):
        return parts
    return [_joined(list(run)) for _, run in itertools.groupby(parts, type)]


def elementwise(function: Callable[[Any], Any], array: Any) -> Any:
    """Applies `function` to `array`. A small eager call runs in NumPy, which compiles nothing."""
    if _is_eager(array) and array.size <= _LONGEST:
        return placed_like(array, function(on_host(array)))
    return function(array)


def can_pad(requests: Sequence[Input | Batch], *others: Any, numbers: int = 0) -> bool:
    """Whether a call is small, eager and outside any mesh. Its vectors have `numbers` elements."""
    is_eager = _is_small(requests) and _is_eager(others) and _is_off_mesh(requests)
    return is_eager and numbers <= _LARGEST


def is_usual(requests: Sequence[Input]) -> bool:
    """Records a call's shapes, and returns whether many of the recent calls had the same ones."""
    _recent.append(shapes := hash(tuple(leaf.shape for leaf in jax.tree.leaves(requests))))
    return _recent.count(shapes) > _USUAL


def tracing_to_run(params: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context for tracing a function whose jaxpr will be evaluated straight away.

    The context records whether that evaluation will be eager, one operation at a time.
    """
    return _runs_eagerly(_is_eager(params))


def is_for_numpy(ids: Input) -> bool:
    """Whether NumPy should do the work on these ids, so that it compiles nothing."""
    return _is_small([ids]) and _is_off_mesh(ids)


def is_known_before_run(requests: Sequence[Input], table: jax.Array) -> bool:
    """Whether this is an eager `tracing_to_run` trace, and NumPy can prepare these ids for it."""
    return bool(_runs_eagerly.value) and _is_small(requests) and _is_off_mesh(requests, table)


def is_compiled() -> bool:
    """Whether this trace is to be compiled as one program."""
    return is_tracing() and not _runs_eagerly.value


def is_tracing() -> bool:
    return not is_concrete(_traced_inside_jit())


@jax.jit
def _traced_inside_jit() -> bool:
    return True


def _is_eager(operands: Any) -> bool:
    return is_concrete(operands) and not is_tracing() and _is_off_mesh(operands)


def _is_off_mesh(*trees: Any) -> bool:
    """Whether no mesh is set, and no array is on one.

    On a mesh, padding would move ids between devices, and so change the order of sums.
    """
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return all(mesh.empty for mesh in meshes)


def _is_small(requests: Sequence[Input | Batch]) -> bool:
    """Whether the requests have at most `_LONGEST` entries in all, and are concrete.

    The weights of bags, which are the only float leaves, may be traced.
    """
    words = [leaf for leaf in jax.tree.leaves(requests) if leaf.dtype != np.float32]
    sizes = (
        (each if isinstance(each, Batch) else _batch.entries(each)).low.size for each in requests
    )
    return is_concrete(words) and sum(sizes) <= _LONGEST


def _padded_bags(arrays: BagArrays, bags: int) -> Bags:
    size = round_up(arrays.values.size)
    values, weights = jax.tree.map(lambda a: padded(a, size), (arrays.values, arrays.weights))
    relative_bag_ids = padded(arrays.bag_ids, size, bags) - ramp(np, size, bags)
    tallies = padded(arrays.tallies, bags, EMPTY_TALLY)
    return assemble(
        None, (values, padded(arrays.lengths, bags), weights, relative_bag_ids, tallies)
    )


def _joined(parts: Sequence[Part]) -> Part:
    """Concatenates parts as `_batch.join` does, but on the host, and pads the result."""
    values, batches, hints = zip(*on_host(parts), strict=True)
    rows = [each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in values]
    counts = list(map(len, rows))
    joined = type(parts[0])(
        padded(np.concatenate(rows), round_up(sum(counts))),
        _joined_batches(batches, counts),
        _joined_entries(batches, hints, -1),
    )
    return placed_like(parts, joined)


def _joined_batches(batches: Sequence[Batch], counts: Sequence[int]) -> Batch:
    """Concatenates and pads batches on the host. `counts` has the number of bags in each."""
    low, high, table_ids, bag_ids, scales = zip(*map(_batch.flatten, batches, counts), strict=True)
    sizes, firsts = [len(each) for each in low], itertools.accumulate(counts, initial=0)
    if sizes != list(counts) or any(own is not None for own in bag_ids):
        bag_ids = tuple(
            first + (np.arange(n, dtype=np.int32) // (n // max(k, 1) or 1) if own is None else own)
            for own, n, k, first in zip(bag_ids, sizes, counts, firsts, strict=False)
        )
    join = functools.partial(_joined_entries, batches)
    past_the_bags = round_up(sum(counts))
    return Batch(
        join(low, 0),
        join(high, 0),
        join(table_ids, -1),
        join(bag_ids, past_the_bags),
        join(scales, 1),
    )


def _joined_entries(batches: Sequence[Batch], arrays: Sequence[Any], fill: int) -> Any:
    """Concatenates and pads `arrays`, which has one array or None for each batch.

    A None stands for an array of `fill`. If all are None, the result is None.
    """
    if (known := next((array for array in arrays if array is not None), None)) is None:
        return None
    pairs = zip(arrays, batches, strict=True)
    flat = [np.full(b.low.size, fill, known.dtype) if a is None else a.ravel() for a, b in pairs]
    return padded(np.concatenate(flat), round_up(sum(map(len, flat))), fill)


def placed_like(old: Any, new: Any) -> Any:
    """Puts the arrays of `new` on a device if any of `old` is on one, committed as that is."""
    arrays = [a for a in jax.tree.leaves(old) if isinstance(a, jax.Array) and is_concrete(a)]
    if not arrays:
        return new
    return jax.device_put(new, next((array.sharding for array in arrays if array.committed), None))
