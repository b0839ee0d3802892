"""Cuts a request into pieces of fixed shapes. NumPy does the work, so nothing is compiled."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jzch._base._checks import is_concrete
from jzch._base._memory import on_host
from jzch._inputs import _feature_batch
from jzch._inputs._bags import Bags, check_bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids, check_ids
from jzch._inputs._make_bags import bags
from jzch._inputs._padding import padded

Rows = npt.NDArray[np.intp]
Entries = int | Mapping[str, int]

_CALLER = "A bucketed function"


class Request:
    """A pytree of ids, bags, batches and arrays, each with the examples on its first axis.

    A piece of a given size has that many examples, and `entries` times as many entries in each
    jagged feature. So the size alone decides all the shapes of a piece.

    Attributes:
        structure: The pytree's structure, with each `Ids`, `Bags` and batch as one leaf.
        examples: The number of examples.
    """

    def __init__(self, tree: Any, entries: Entries) -> None:
        if not is_concrete(tree):
            raise TypeError(
                f"{_CALLER} pads real arrays on the host, so call it outside jit, with real data."
            )
        found, self.structure = jax.tree.flatten_with_path(tree, is_leaf=_is_feature)
        self._entries, self._jagged = entries, list[_Jagged]()
        self._counts: dict[int, str] = {}  # Each number of examples, and the first leaf with it.
        self._columns = [self._column(path, leaf) for path, leaf in found]
        if len(self._counts) != 1:
            counts = " and ".join(f"{name} has {count}" for count, name in self._counts.items())
            raise ValueError(
                "The ids, bags and arrays of a request must have the same number of examples on "
                f"their first axis, but {counts or 'this request has no such axis'}. Repeat what "
                "all the examples share, or pass it as a scalar or in `params`."
            )
        (self.examples,) = self._counts

    def pieces(self, sizes: Sequence[int]) -> Iterator[tuple[Rows, int]]:
        """Yields each piece's examples, and the smallest size that holds them.

        An empty request has one piece, with no examples.
        """
        start = 0
        while True:
            rows = np.arange(start, min(start + sizes[-1], self.examples))
            rows = self.fitting(rows, sizes[-1])
            if not len(rows) and self.examples:
                raise self._too_long(start, sizes[-1])
            yield rows, next(size for size in sizes if len(self.fitting(rows, size)) == len(rows))
            if (start := start + len(rows)) == self.examples:
                return

    def fitting(self, rows: Rows, size: int) -> Rows:
        """Returns as many of the first `rows` as a piece of this size holds."""
        rows = rows[:size]
        for feature in self._jagged:
            rows = rows[feature.lengths[rows].cumsum() <= size * feature.entries]
        return rows

    def piece(self, rows: Rows, size: int, spare: int = 0) -> Any:
        """Returns these examples, padded with missing ids, empty bags and zeros.

        `spare` is added to each jagged feature's number of entries for an example.
        """

        def part(column: Any) -> Any:
            if isinstance(column, _Jagged):
                return column.piece(rows, size, size * (column.entries + spare))
            if isinstance(column, dict):
                parts = {name: part(each) for name, each in column.items()}
                room = {k: v.values.size for k, v in parts.items() if isinstance(v, Bags)}
                return _feature_batch.batch(parts, pad_to=room)
            return jax.tree.map(lambda a: padded(a[rows], size) if np.ndim(a) else a, column)

        return jax.tree.unflatten(self.structure, map(part, self._columns))

    def _column(self, path: tuple[Any, ...], leaf: Any) -> Any:
        """Checks a leaf and brings it to the host. A batch with jagged features becomes a dict."""
        if isinstance(leaf, Ids):
            leaf = check_ids(on_host(leaf), _CALLER)
            if not leaf.shape:
                return leaf
        elif isinstance(leaf, Bags):
            leaf = check_bags(on_host(leaf), _CALLER)
        elif isinstance(leaf, FeatureBatch):
            leaf = on_host(leaf)
        elif np.ndim(leaf) == 0:
            return leaf
        else:
            leaf = np.asarray(on_host(leaf))
        if len(leaf) not in self._counts:
            self._counts[len(leaf)] = _name(path)
        if isinstance(leaf, Bags):
            self._jagged.append(_Jagged(path, leaf, self._entries))
            return self._jagged[-1]
        if is_jagged(leaf):
            features, _ = _feature_batch.features_of(leaf, (), _CALLER)
            key = jax.tree_util.DictKey
            return {name: self._column((*path, key(name)), v) for name, v in features.items()}
        return leaf

    def _too_long(self, row: int, size: int) -> ValueError:
        feature = next(each for each in self._jagged if each.lengths[row] > size * each.entries)
        length = int(feature.lengths[row])
        return ValueError(
            f"Example {row} has a bag of {length:,} entries in {_name(feature.path)}, but the "
            f"largest size holds {size * feature.entries:,}, and one bag cannot go in pieces. "
            f"Shorten the bag, or give `bucketed` at least entries={-(-length // size)}."
        )


class _Jagged:
    """Bags on the host, from which some are taken at a cost that follows only their number."""

    def __init__(self, path: tuple[Any, ...], value: Bags, entries: Entries) -> None:
        if isinstance(entries, Mapping):
            if (name := jax.tree_util.keystr(path[-1:], simple=True)) not in entries:
                raise ValueError(
                    f"`entries` has {list(entries)}, but not {name!r} for the bags in "
                    f"{_name(path)}. Name every jagged feature, or give one number for all of them."
                )
            entries = entries[name]
        self.path, self.entries, self.lengths = path, entries, np.asarray(value.lengths)
        self._arrays = value.values, value.weights
        # Padding may come before a bag's entries, so they are located from the bag's end.
        self._ends = np.searchsorted(value._arrays.bag_ids, np.arange(len(value)), "right")

    def piece(self, rows: Rows, size: int, room: int) -> Bags:
        lengths = self.lengths[rows]
        sources = np.repeat(self._ends[rows] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        values, weights = jax.tree.map(lambda array: array[sources], self._arrays)
        return bags(values, padded(lengths, size), weights, pad_to=room)


def is_jagged(node: Any) -> bool:
    """Whether this is `Bags`, or a batch that has some."""
    is_batch = isinstance(node, FeatureBatch)
    return isinstance(node, Bags) or (is_batch and any(field.jagged for field in node._fields))


def _is_feature(node: Any) -> bool:
    return isinstance(node, Ids | Bags | FeatureBatch)


def _name(path: tuple[Any, ...]) -> str:
    return f"batch{jax.tree_util.keystr(path)}"
