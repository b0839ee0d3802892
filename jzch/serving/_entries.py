"""Stores each leaf of a model in a served file, as an entry of the header and some tensors."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jzch import _trees
from jzch._base import _checks, _format
from jzch._base._buffers import address_of
from jzch._base._checks import is_key
from jzch._base._contract import Coding
from jzch._base._format import Distribution
from jzch._ops._stream import BLOCK_BYTES
from jzch._storage import _records
from jzch._storage._heads import Words
from jzch._storage._policies import Init
from jzch._storage._records import Columns, Keys
from jzch.ffi._id_arrays import TextLayout, hash_texts
from jzch.serving import _model, _settings, _tensors
from jzch.serving._model import Model, Route
from jzch.serving._plan import Bound
from jzch.serving._settings import Settings
from jzch.serving._source import storage_named
from jzch.serving._stack import Stack, TableSettings

# Arrays of any other dtype are stored as their bytes.
_PLAIN = {"bool", "bfloat16", "float16", "float32", "float64"}
_PLAIN |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def hashes_of(records: Words) -> Keys:
    """The XXH3-64 of each record. A table's digest is the sum of the hashes of all its records."""
    records = np.ascontiguousarray(records)
    if hashed := hash_texts(_AsArrow(records), TextLayout.FIXED_WIDTH):
        return hashed[0]
    rows = records.view(f"V{4 * records.shape[1]}")[:, 0].tolist()  # The host library is not built.
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))


class _AsArrow:
    """Presents contiguous records to `hash_texts` as an Arrow array of fixed-width bytes."""

    offset = 0

    def __init__(self, records: Words) -> None:
        self._records, self.type = records, SimpleNamespace(byte_width=4 * records.shape[1])

    def __len__(self) -> int:
        return len(self._records)

    def buffers(self) -> list[Any]:
        address, size = address_of(self._records), self._records.nbytes
        return [None, SimpleNamespace(address=address, size=size, is_cpu=True)]


class Digest(NamedTuple):
    """The number of one table's records, and the sum of their hashes modulo 2**64."""

    size: int = 0
    total: int = 0

    def plus(self, hashes: Keys, sign: int = 1) -> "Digest":
        return Digest(
            self.size + sign * len(hashes), (self.total + sign * int(hashes.sum())) % 2**64
        )


def wrong_digest(path: Any, name: str) -> ValueError:
    return ValueError(
        f"With {path}, the table {name!r} would differ from the trainer's: its digest is wrong."
    )


class TableDelta(NamedTuple):
    """The records and the removed ids that a file has for one table.

    In a published version, `digest` is that of the complete table after these changes.
    """

    columns: Columns
    removed: Keys = np.zeros(0, np.uint64)
    digest: Digest | None = None

    def records(self, coding: Coding) -> Iterator[Words]:
        """Yields the records in blocks. There is at least one block, which may be empty."""
        step = max(1, BLOCK_BYTES // (4 * coding.words))
        for first in range(0, max(len(self.columns["ids"]), 1), step):
            block = {name: column[first : first + step] for name, column in self.columns.items()}
            yield _records.from_columns(coding, block)


class TableEntry(NamedTuple):
    """A file's entry for a stack: its settings, and a delta for each of its tables."""

    stack: Stack
    deltas: Sequence[TableDelta]


class Dense(NamedTuple):
    """A file's entry for an array. For a random key, `array` is its bits and `key` its kind."""

    array: np.ndarray[Any, Any]
    key: str | None
    on_host: bool


class Code(NamedTuple):
    """A file's entry for a leaf that it only describes, such as a function. `like` supplies it."""

    description: Any


def columns_in(coding: Coding, blocks: Sequence[Words]) -> Columns:
    parts = [_records.columns_of(coding, each) for each in (_none(coding), *blocks)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def entries_of(model: Model, table_entry: Callable[[str, Any], Any]) -> list[Any]:
    """Returns the entry for each leaf, and raises if a dense one has diverged."""
    entries = []
    for i, (name, leaf) in enumerate(zip(model.names, model.leaves, strict=True)):
        if i in model.code:
            entries.append(Code(_settings.description_of(leaf)))
        else:
            entries.append((table_entry if _trees.is_table(leaf) else _entry_of)(name, leaf))
    model.check_finite([entry.array if isinstance(entry, Dense) else None for entry in entries])
    return entries


def _entry_of(name: str, leaf: Any) -> Any:
    key = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name!r} would lose its mask in a file. Keep its data and mask apart.")
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        if key or jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool:
            array = _model.host_copy(leaf)
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            return Dense(array, key, not isinstance(leaf, jax.Array))
    elif type(leaf) in (bool, int, float, str):
        return leaf
    raise TypeError(
        f"{name!r} is a {getattr(leaf, 'dtype', type(leaf).__name__)}, but a file holds only "
        "tables, arrays of numbers, random keys, numbers and strings. Leave it out of the tree."
    )


def modules_of(tree: Any) -> dict[str, Any]:
    """Returns the header's field for the settings of a tree's NNX modules, if it has any."""
    settings = _settings.described(_model.modules_in(tree)) | dict.fromkeys(_model.states_in(tree))
    return {"modules": settings} if settings else {}


def write(path: Any, routes: Sequence[Route], entries: Sequence[Any], **more: Any) -> str:
    """Writes the entries to a file, with `more` added to its header, and returns its checksum."""
    try:
        _model.check_routes(routes)
    except ValueError as error:
        raise ValueError(f"This tree cannot be kept in a file: {error}.") from None
    leaves: list[dict[str, Any]] = []
    tensors: dict[str, Any] = {}
    for i, (route, entry) in enumerate(zip(routes, entries, strict=True)):
        if isinstance(entry, TableEntry):
            leaves.append({"path": route, "table": _described(entry)})
            for table_index, (columns, removed, _) in enumerate(entry.deltas):
                own = {**columns, **({"removed": removed} if len(removed) else {})}
                if learned := entry.stack.tables[table_index].learned:
                    own["learned"] = np.frombuffer(learned, np.float32)
                tensors |= {f"{i}.{table_index}.{name}": column for name, column in own.items()}
        elif isinstance(entry, Dense):
            array, dtype = entry.array, entry.array.dtype.name
            fields = {"dtype": dtype, "key": entry.key, "host": entry.on_host}
            leaves.append({"path": route, "array": fields})
            tensors[str(i)] = array if dtype in _PLAIN else array[..., None].view(np.uint8)
        elif isinstance(entry, Code):
            leaves.append({"path": route, "code": entry.description})
        elif isinstance(entry, float) and not math.isfinite(entry):
            leaves.append({"path": route, "float": str(entry)})
        else:
            leaves.append({"path": route, "value": entry})
    return _tensors.write(path, {**more, "leaves": leaves}, tensors)


def parsed(file: _tensors.VerifiedFile) -> tuple[list[Route], list[Any], Settings]:
    """The route and the entry of each leaf, and the settings of the modules."""
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, tensor in file.tensors.items():
        group, _, column = name.rpartition(".")
        groups[group][column] = tensor
    routes, entries = [], []
    with _tensors.parsing(file.path):
        for i, leaf in enumerate(file.header["leaves"]):
            routes.append(leaf["path"])
            if "table" in leaf:
                entries.append(_table_entry(leaf["table"], groups, i))
            elif "array" in leaf:
                entries.append(_dense(leaf["array"], file.tensors[str(i)]))
            elif "code" in leaf:
                entries.append(Code(_settings.parsed_value(leaf["code"])))
            else:
                entries.append(float(leaf["float"]) if "float" in leaf else leaf["value"])
        _model.check_routes(routes)
        return routes, entries, _settings.parsed(file.header.get("modules", {}))


def _none(coding: Coding) -> Words:
    return np.zeros((0, coding.words), np.uint32)


def _described(entry: TableEntry) -> dict[str, Any]:
    coding = entry.stack.coding
    tables: list[dict[str, Any]] = []
    for table, delta in zip(entry.stack.tables, entry.deltas, strict=True):
        name, seed, init, bound, inputs, _ = table
        start = [init._kind.name.lower(), init._offset, init._scale]
        tables.append({"name": name, "seed": f"{seed:016x}", "init": start})
        if bound is not None:
            tables[-1]["bound"] = bound._asdict()
        if inputs:
            tables[-1]["inputs"] = inputs
        if delta.digest is not None:
            tables[-1] |= {"size": delta.digest.size, "digest": f"{delta.digest.total:016x}"}
    return {
        "dtype": coding.storage.name.lower(),
        "features": coding.features,
        "source": "bfloat16" if coding.is_bfloat16 else "float32",
        "portable": entry.stack.portable,
        "members": tables,
    }


def _table_entry(fields: Mapping[str, Any], groups: Mapping[str, dict[str, Any]], i: int) -> Any:
    features = _checks.integer("features", fields["features"], 1, _format.MAX_FEATURES)
    source = _checks.choice("source", fields["source"], ("float32", "bfloat16"))
    coding = Coding(storage_named(fields["dtype"]), features, source == "bfloat16")
    tables, deltas = [], []
    for n, table in enumerate(fields["members"]):
        kind, *spread = table["init"]
        init = Init(Distribution[kind.upper()], *map(_float32, spread))
        seed, bound = int(table["seed"], 16) % 2**64, _bound(table.get("bound"))
        inputs = tuple(map(str, table.get("inputs", ())))
        digest = Digest(table["size"], int(table["digest"], 16)) if "digest" in table else None
        columns, likes = groups[f"{i}.{n}"], _records.columns_of(coding, _none(coding))
        removed = columns.pop("removed", np.zeros(0, np.uint64))
        learned = b""
        if init._is_learned:
            _check_column("learned", vector := columns.pop("learned"), np.float32, (features,))
            learned = np.asarray(vector).tobytes()
        tables.append(TableSettings(str(table["name"]), seed, init, bound, inputs, learned))
        if columns.keys() != likes.keys():
            raise ValueError(f"a table has the tensors {sorted(columns)}, not {sorted(likes)}")
        for name, like in likes.items():
            _check_column(name, columns[name], like.dtype, (len(columns["ids"]), *like.shape[1:]))
        if "scale" in columns and not np.isfinite(_records.largest_of(coding, columns)).all():
            raise ValueError("`scale` is too large")
        _check_column("removed", removed, np.uint64, (removed.size,))
        deltas.append(TableDelta(columns, removed, digest))
    if not tables or len({table.name for table in tables}) < len(tables):
        raise ValueError("a stack has no table, or two of one name")
    return TableEntry(Stack(coding, tuple(tables), bool(fields["portable"])), deltas)


def _bound(fields: Mapping[str, Any] | None) -> Bound | None:
    if fields is None:
        return None
    return Bound._make(_checks.integer(name, fields[name], 1, 2**31) for name in Bound._fields)


def _float32(value: Any) -> float:
    return _checks.real("init", value, -(2.0**128), 2.0**128)


def _check_column(name: str, column: Any, dtype: Any, shape: tuple[int, ...]) -> None:
    if fault := _checks.leaf_fault(name, column, dtype, shape):
        raise ValueError(fault)
    if column.dtype.kind != "u" and not np.isfinite(column).all():
        raise ValueError(f"`{name}` has a NaN or an infinity")


def _dense(fields: Mapping[str, Any], tensor: np.ndarray[Any, Any]) -> Any:
    if fields["dtype"] not in _PLAIN:
        tensor = tensor.view(jnp.dtype(str(fields["dtype"]))).squeeze(-1)
    if fields["key"] is not None:
        jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=fields["key"]), tensor)
    return Dense(tensor, fields["key"], fields["host"])
