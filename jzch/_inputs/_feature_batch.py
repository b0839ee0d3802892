"""All the features of a training step, in one array."""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Never

import jax
import numpy as np

from jzch._base import _checks, _mesh
from jzch._base._array_compat import AdviceMeta, not_an_array, standard_promotion
from jzch._base._format import MAX_BATCH
from jzch._base._symbols import is_symbolic
from jzch._inputs import _columns, _padding, _row_layout
from jzch._inputs._bags import Bags, padding_to
from jzch._inputs._ids import Array, Ids, read_only
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count
from jzch._inputs._row_layout import Field, Fields, layout_of
from jzch.ffi import _id_arrays


@not_an_array
class FeatureBatch(metaclass=AdviceMeta):
    """The ids and bags of some examples, by name, in one array. Make one with `jzch.batch`.

    It is a read-only pytree. As with a data frame, `batch[name]` gives a feature's `Ids` or `Bags`,
    `len` gives the number of examples, and iteration gives the names. `dict(batch)` is the dict of
    features that it stands for.

    Its one leaf has a row for each example. It can be sharded by rows, and batches of equal sizes
    (see `pad_to`) can be concatenated or stacked with `jax.tree.map`. To divide a batch, call
    `split`. Do not slice or shuffle the leaf, because a bag's ids may be stored in other examples'
    rows. After that, a lookup of jagged features raises an error, or on a device gives NaN.
    """

    __slots__ = ("_fields", "_words")
    _fields: Fields
    _words: Array

    _ADVICE: ClassVar[str] = (
        "Give it to an EmbedCollection, or use batch[name] for a feature and batch.split(n) for "
        "runs of its examples"
    )

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise TypeError("A FeatureBatch is made by jzch.batch(columns).")

    def keys(self) -> list[str]:
        """Returns the features' names, sorted."""
        return [field.name for field in self._fields]

    def __iter__(self) -> Iterator[str]:
        _check_single("Iteration", self._words)
        return iter(self.keys())

    def __len__(self) -> int:
        _check_single("len", self._words)
        return len(self._words)

    def __getitem__(self, key: str | int) -> Any:
        """Returns a feature's `Ids` or `Bags` by name, or one of the stacked batches by index."""
        if isinstance(key, int | np.integer) and self._words.ndim > 2:
            if not -len(self._words) <= key < len(self._words):
                raise IndexError(f"There is no run {key} among {len(self._words)}.")
            return _assemble(self._fields, [self._words[key]])
        if not isinstance(key, str):
            raise TypeError(
                f"A batch takes a feature's name, but got {key!r}. Cut the columns before "
                "jzch.batch, or call batch.split(n)."
            )
        if key not in self.keys():
            raise KeyError(f"There is no feature {key!r}. The features are {self.keys()}.")
        return _unpacked(self, (key,), "Indexing", standalone=True)[0][key]

    def split(self, n: int, pad_to: Mapping[str, int] | None = None) -> "FeatureBatch":
        """Splits the examples into n equal runs, and stacks them, as microbatches or for `vmap`.

        It also works inside `jit`.

        Args:
            n: The number of runs. It must divide the number of examples.
            pad_to: A dict from the name of a jagged feature to its number of entries in each run.
                The default is that of the whole batch, which is enough for any run. A run that does
                not fit raises an error, or inside `jit` its lookups give NaN.

        Returns:
            A `FeatureBatch` with a leading axis of n. Index it with a number for one of the runs.
        """
        words = _checked(self, "FeatureBatch.split")
        _check_single("FeatureBatch.split", words)
        examples = words.shape[0]
        if examples % (n := _checks.integer("n", n, 1, MAX_BATCH)) != 0:
            raise ValueError(f"{examples} examples cannot be split into {n} equal runs.")
        jagged = [field.name for field in self._fields if field.jagged]
        pad_to = _by_name("pad_to", pad_to, jagged, "jagged features")

        def resized(field: Field) -> Field:
            if (size := pad_to.get(field.name)) is None:
                return field._replace(shape=(n * field.shape[0],)) if field.jagged else field
            if is_symbolic(examples):
                raise TypeError("A symbolic number of examples is split with no pad_to.")
            return field._replace(shape=(_slots(padding_to(0, size), examples // n),))

        fields = tuple(map(resized, self._fields))
        if isinstance(words, np.ndarray):
            return _assemble(fields, [_runs(self._fields, fields, n, words)])
        return _assemble(fields, [_traced_runs(self._fields, fields, n, words)])

    def __getstate__(self) -> tuple[Fields, Array]:
        return self._fields, self._words

    def __setstate__(self, state: tuple[Fields, Array]) -> None:
        self._fields, self._words = state[0], read_only(state[1])

    def __repr__(self) -> str:
        shape = getattr(self._words, "shape", None)
        size = f"words={self._words!r}" if shape is None else f"shape={shape[:-1]}"
        return f"FeatureBatch({self.keys()}, {size})"


def _assemble(fields: Fields, leaves: Iterable[Any]) -> FeatureBatch:
    result = object.__new__(FeatureBatch)
    result._fields, (result._words,) = fields, map(read_only, leaves)
    return result


def _with_key(value: FeatureBatch) -> tuple[Any, Fields]:
    """Flattens a batch under a key that has a digest of its fields.

    A checkpoint therefore cannot be restored into a batch with other features.
    """
    key = jax.tree_util.GetAttrKey(f"words_{layout_of(value._fields).digest}")
    return [(key, value._words)], value._fields


jax.tree_util.register_pytree_with_keys(
    FeatureBatch, _with_key, _assemble, lambda value: ((value._words,), value._fields)
)


def batch(
    columns: Any,
    lengths: Mapping[str, Any] | None = None,
    pad_to: Mapping[str, int] | None = None,
    *,
    keep_first: Mapping[str, int] | None = None,
    keep_last: Mapping[str, int] | None = None,
) -> FeatureBatch:
    """Packs all the features of a step into one array, for an `EmbedCollection`.

    Call it on the host. Each array that is passed to `jit` adds overhead, and a dict of features
    has three or more arrays for each feature. Lookups give the same results as for that dict.

    A column is *jagged*, and is read as by `jzch.bags`, if it is `Bags`, if its rows are lists, or
    if another argument names it. Any other column is read as by `jzch.ids`. So give sequences
    of one length as a 2-D array, a fixed-size list column or `Ids`, and weights as `Bags`.

    Args:
        columns: A dict from name to column, or a pandas, Polars or Arrow table. All the columns
            have the same number of examples. They are copied.
        lengths: A dict from the name of a column of flat values to the length of each bag.
        pad_to: A dict from the name of a jagged feature to the number of entries that it is padded
            to, so that `jit` compiles once. With or without `pad_to`, the number of entries is
            rounded up to a multiple of the number of examples.
        keep_first, keep_last: A dict from the name of a jagged feature to how many of each bag's
            first, or last, entries are kept. By default a bag keeps them all.

    Returns:
        A `FeatureBatch`.

    Raises:
        TypeError, ValueError: As `jzch.ids` and `jzch.bags` do, with the column's name.

    Examples:
        >>> batch = jzch.batch({"user": [7, None], "history": [[3, 4], [5]]}, pad_to={"history": 4})
        >>> batch["user"]
        Ids([7, None], shape=(2,))
        >>> batch["history"]
        Bags(values=Ids([3, 4, 5, None], shape=(4,)), lengths=[2, 1])
    """
    columns = _columns.named_columns(columns)
    names = sorted(columns)
    lengths = _by_name("lengths", lengths, names, "columns")
    pad_to = _by_name("pad_to", pad_to, names, "columns")
    keep_first = _by_name("keep_first", keep_first, names, "columns")
    keep_last = _by_name("keep_last", keep_last, names, "columns")
    read, described, examples = [], [], None
    for name in names:
        try:
            keep = Keep.of(keep_first.get(name), keep_last.get(name))
            column = _columns.read_column(columns[name], lengths.get(name), pad_to.get(name), keep)
        except (TypeError, ValueError) as error:
            raise _in_column(name, error) from error
        if column.lengths is None:
            count, shape = len(column.values), column.values.shape[1:]
        else:
            count, shape = len(column.lengths), (_slots(column.pad_to, len(column.lengths)),)
        if examples is not None and count != examples:
            raise ValueError(
                f"The column {name!r} has {count} examples, but {names[0]!r} has {examples}. Give "
                "each column one item for each example, and flat values their `lengths`."
            )
        examples = count
        read.append(column)
        described.append((name, shape, column.lengths is not None, column.weights is not None))
    fields = _fields_of(tuple(described))
    layout = layout_of(fields)
    words: Any = _id_arrays.pack_batch(read, layout.offsets, count, layout.row)
    if words is None:
        sizes = (count * at.slots for at in layout.offsets)
        features = dict(zip(names, map(_columns.as_feature, read, sizes), strict=True))
        words = _row_layout.pack(fields, features, (count,), True)
    return _assemble(fields, [words])


def is_stacked(node: object) -> bool:
    """Whether this is a stack of `Bags` or of batches, such as their `split` gives."""
    if isinstance(node, FeatureBatch):
        return node._words.ndim > 2
    return isinstance(node, Bags) and node.lengths.ndim > 1


def features_of(
    value: FeatureBatch, pooled: Container[str], caller: str
) -> tuple[dict[str, Ids | Bags], Any]:
    """Returns a batch's features, and whether its bags are intact, so a lookup need not check.

    A `pooled` feature with one id for each example gets a last axis of length 1, so that pooling
    does not sum across examples.
    """
    features, intact = _unpacked(value, tuple(value.keys()), caller, standalone=False)
    for field in value._fields:
        if field.name in pooled and not field.shape:
            features[field.name] = features[field.name][..., None]
    return features, intact


@functools.lru_cache(maxsize=256)
def _fields_of(described: tuple[Any, ...]) -> Fields:
    """Returns the same object for equal fields, so that `jit` can compare them by identity."""
    return tuple(Field(*each) for each in described)


def _slots(entries: int, examples: int) -> int:
    slots = max(-(-entries // max(examples, 1)), 1)
    check_count(slots * examples)
    return slots


def _by_name(argument: str, given: Any, names: Sequence[str], what: str) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{argument} must be a dict by the name of a feature, but is {type(given).__name__}."
        )
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{argument} names {unknown[0]!r}, but the {what} are {list(names)}.")
    return given


def _in_column(name: str, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"In the column {name!r}: {error}")


def _check_single(caller: str, words: Array) -> None:
    if words.ndim != 2:
        raise TypeError(
            f"{caller} takes one batch, but got examples of shape {words.shape[:-1]}. Use jax.vmap "
            "or jax.lax.scan over batch.split(n), where n may be len(batch), or take one of its "
            "runs by number. In a shard_map, the device's own is batch[0]."
        )


def _checked(value: FeatureBatch, caller: str) -> Array:
    words, layout = value._words, layout_of(value._fields)
    shape = (*getattr(words, "shape", ())[:-1], layout.row.width)
    if fault := _checks.leaf_fault("words", words, np.uint32, shape):
        raise TypeError(
            f"{caller} got a damaged batch: {fault}. Make it with jzch.batch, and keep it out of "
            "any jax.tree.map that casts it or cuts its last axis."
        )
    if layout.jagged:
        _check_single(caller, words)
    on_host = isinstance(words, np.ndarray)
    if layout.jagged and on_host and not _row_layout.is_intact(value._fields, words):
        raise ValueError(
            f"{caller} got a batch whose bags have lost their ids, as after a jax.tree.map that "
            "slices, reshapes or shuffles its leaf. Cut the columns before jzch.batch, or call "
            "batch.split(n)."
        )
    return words


def _unpacked(value: FeatureBatch, names: tuple[str, ...], caller: str, standalone: bool) -> Any:
    def unpack(words: Array) -> Any:
        function = _unpack if isinstance(words, np.ndarray) else _traced_unpack
        return function(value._fields, names, standalone, words)

    words = _checked(value, caller)
    return unpack(words) if isinstance(words, np.ndarray) else _padding.elementwise(unpack, words)


def _unpack(fields: Fields, names: tuple[str, ...], standalone: bool, words: Array) -> Any:
    intact = _row_layout.is_intact(fields, words) if layout_of(fields).jagged else None
    return _row_layout.unpack(fields, words, names, intact, standalone), intact


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
@standard_promotion()
def _traced_unpack(fields: Fields, names: tuple[str, ...], standalone: bool, words: Any) -> Any:
    return _unpack(fields, names, standalone, words)


def _runs(old: Fields, new: Fields, n: int, words: Array) -> Array:
    lead = (n, words.shape[0] // n)
    if not layout_of(old).jagged:
        return words.reshape(*lead, words.shape[1])
    features, intact = _unpack(old, tuple(field.name for field in old), False, words)
    for field in new:
        if field.jagged:
            size = lead[1] * field.shape[0]
            try:
                features[field.name] = runs = features[field.name].split(n, size)
            except ValueError as error:
                raise _in_column(field.name, error) from error
            intact = intact & (runs.lengths.sum(-1) <= size)
    return _row_layout.pack(new, features, lead, intact)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
@standard_promotion()
def _traced_runs(old: Fields, new: Fields, n: int, words: Any) -> Any:
    return _mesh.with_auto_axes(functools.partial(_runs, old, new, n), None, words)
