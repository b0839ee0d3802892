"""`from_arrow` and `insert` take other libraries' tables and columns, and name a bad row."""

import datetime
import decimal
import re
import uuid

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import jzch
from jzch._ops import _stream
from jzch.interop import from_arrow, to_arrow

IDS = [30, -1, 2**40, 7, 0]
WORDS = ["cat", "12", "naïve", "None", "nan"]
VECTORS = np.arange(15, dtype=np.float32).reshape(5, 3) / 4 - 1
LISTS = VECTORS.tolist()
FIXED = pa.array(LISTS, pa.list_(pa.float32(), 3))
TABLE = pa.table({"id": IDS, "vector": FIXED})


def imported(data, **options):
    return from_arrow(data, 8, **options)


def assert_holds(table, ids=IDS):
    expected = dict(zip(jzch.ids(ids).to_numpy().tolist(), LISTS, strict=True))
    assert dict(zip(*(each.tolist() for each in jzch.items(table)), strict=True)) == expected


def objects(rows):
    return pd.Series(np.fromiter(rows, object, len(rows)))


@pytest.fixture
def blocks_of_two(monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 2 * _stream.row_bytes(3, 0))


COLUMNS = {
    "list": lambda: pa.array(LISTS),
    "large list": lambda: pa.array(LISTS, pa.large_list(pa.float32())),
    "list view": lambda: pa.array(LISTS[::-1], pa.list_view(pa.float32())).take([4, 3, 2, 1, 0]),
    "float16": lambda: pa.FixedSizeListArray.from_arrays(VECTORS.astype(np.float16).ravel(), 3),
    "decimals": lambda: pa.array([[decimal.Decimal(x) for x in row] for row in LISTS]),
    "tensor": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
    "sliced list": lambda: pa.array([[9.0], None, *LISTS, [9.0]])[2:-1],
    "sliced fixed": lambda: pa.array([None, *LISTS, LISTS[0]], FIXED.type)[1:-1],
    "chunks": lambda: pa.chunked_array([FIXED[:2], FIXED[:0], FIXED[2:]]),
    "dictionary": lambda: pa.DictionaryArray.from_arrays([4, 3, 2, 1, 0], pa.array(LISTS[::-1])),
    "pandas lists": lambda: objects(LISTS),
    "pandas arrays": lambda: objects(VECTORS.astype(np.float16)).set_axis([9, 8, 7, 6, 5]),
    "pandas arrow": lambda: pd.Series(FIXED, dtype=pd.ArrowDtype(FIXED.type)),
    "polars list": lambda: pl.Series(LISTS),
    "polars array": lambda: pl.Series(VECTORS),
    "polars objects": lambda: pl.Series(LISTS, dtype=pl.Object),
    "pandas of JAX arrays": lambda: objects(list(map(jnp.asarray, VECTORS))),
    "matrix": lambda: np.asfortranarray(VECTORS, np.float64),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_columns_of_vectors(name):
    assert_holds(imported({"id": IDS, "vector": COLUMNS[name]()}))
    assert_holds(jzch.insert(jzch.Table.create(8, 3), jzch.ids(IDS), COLUMNS[name]()))


class OnlyAStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.__arrow_c_stream__(requested_schema)


SOURCES = {
    "batch": lambda: TABLE.to_batches()[0],
    "reader": lambda: TABLE.to_reader(max_chunksize=3),
    "reader of single rows": lambda: pa.RecordBatchReader.from_batches(
        TABLE.schema, [TABLE.to_batches()[0][:0], *TABLE.to_batches(1)]
    ),
    "stream": OnlyAStream,
    "dataset": lambda: ds.dataset(TABLE),
    "pandas": TABLE.to_pandas,
    "pandas index": lambda: TABLE.to_pandas().set_index("id"),
    "pandas unnamed index": lambda: pd.DataFrame({"e": LISTS}, index=IDS),
    "pandas after a sort": lambda: pd.DataFrame({"k": IDS, "e": LISTS}).sort_values("k"),
    "arrow after a sort": lambda: pa.table(pd.DataFrame({"k": IDS, "e": LISTS}).sort_values("k")),
    "pandas with odd columns": lambda: TABLE.to_pandas().assign(
        sparse=pd.arrays.SparseArray([0.0] * 5), mixed=pd.Categorical([1, "a", 1, 1, 1])
    ),
    "polars": lambda: pl.from_arrow(TABLE),
    "polars lazy": lambda: pl.from_arrow(TABLE).lazy(),
    "polars 128 bits": lambda: pl.from_arrow(TABLE).cast({"id": pl.Int128}),
    "other order and case": lambda: {"VECTOR ": LISTS, "other": WORDS, "Id": IDS, "b": LISTS},
    "other names": lambda: {"past": [[1]] * 5, "e": LISTS, "score": [0.5] * 5, "item": IDS},
    "floats as ids": lambda: {"id": np.float64(IDS), "vector": LISTS},
}


@pytest.mark.parametrize("name", SOURCES)
def test_sources(name, blocks_of_two):
    assert_holds(imported(SOURCES[name]()))


def test_the_default_capacity_is_the_number_of_rows():
    table = from_arrow(TABLE.to_reader(max_chunksize=2))
    assert_holds(table)
    assert table.capacity == 5


UUIDS = [uuid.UUID(int=n) for n in range(5)]
MIXED = ["a", 2**64 - 1, b"b", -5, UUIDS[0]]


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (pa.array(WORDS), WORDS),
        (pa.array(WORDS).dictionary_encode(), WORDS),
        (pl.Series(WORDS), WORDS),
        (pl.Series(WORDS, dtype=pl.Categorical), WORDS),
        (pd.Series(WORDS), WORDS),
        (pd.Series(WORDS, dtype="category"), WORDS),
        (pd.Series(IDS, dtype="Int64"), IDS),
        (np.array(WORDS), WORDS),
        (objects(UUIDS), UUIDS),
        (objects(MIXED), MIXED),
    ],
)
def test_ids_are_those_of_jzch_ids(column, ids):
    assert_holds(imported({"embedding": LISTS, "key": column}), ids)


def test_columns_can_be_named():
    data = {"id": WORDS, "Item": IDS, "vector": VECTORS + 1, "E": VECTORS, "n": range(5)}
    data |= {"count": WORDS, "seen": [datetime.date(1970, 1, 2)] * 5}
    table = imported(
        data, id_column="item", vector_column="e", count_column="N", last_used_column="seen"
    )
    assert_holds(table)
    rows = to_arrow(table, id_dtype="int64").read_all().to_pylist()
    assert {row["id"]: (row["count"], row["last_used"]) for row in rows} == {
        key: (n, 86_400) for n, key in enumerate(IDS)
    }
    assert_holds(imported(data, vector_column="E", count_column=False), WORDS)


def test_a_column_for_each_element():
    frame = pd.DataFrame(VECTORS, index=WORDS)
    assert_holds(imported(frame, vector_column=frame.columns), WORDS)
    with pytest.raises(ValueError, match="a list of names if each element has a column"):
        imported(frame)
    frame.iloc[3, 1] = None
    with pytest.raises(ValueError, match="column '1': the vector in row 3 is null"):
        imported(frame, vector_column=range(3))


@pytest.mark.parametrize(
    ("data", "options", "text"),
    [
        ({"user": IDS, "item": WORDS, "e": LISTS}, {}, "which of ['user', 'item'] is the id"),
        ({"id": IDS, "ID": IDS, "e": LISTS}, {}, "which of ['id', 'ID'] is the id"),
        ({"id": IDS, "a": LISTS, "b": LISTS}, {}, "which of ['a', 'b'] is the vector"),
        (TABLE.append_column("vector", FIXED), {}, "which of ['vector', 'vector']"),
        ({"id": IDS, "rating": [0.5] * 5}, {}, "no column of vectors among ['id', 'rating']"),
        (pd.DataFrame({"e": LISTS}), {}, "no column of ids among ['e']"),
        ({}, {}, "no column of vectors among []"),
        (TABLE, {"id_column": "key"}, "id_column is 'key', but the columns are ['id', 'vector']"),
        (TABLE, {"id_column": "id", "count_column": "id"}, "'id' is named twice"),
        ({"id": IDS, "vector": list(map(str, LISTS))}, {}, "must have a flat list of numbers"),
        ({"id": IDS, "vector": np.ones((5, 2, 2))}, {}, "must have a flat list of numbers"),
        (
            {"id": IDS, "vector": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((5, 2, 2)))},
            {},
            "must have a flat list of numbers",
        ),
        ({"id": [[1]] * 5, "vector": LISTS}, {}, "column 'id' has lists"),
        ({"id": IDS[:4], "vector": LISTS}, {}, "columns of one length"),
        (pa.table({"id": IDS, "vector": LISTS})[:0], {}, "cannot tell the vectors' width"),
        (
            pa.table(pd.DataFrame({"title": WORDS, "e": LISTS}).rename_axis("item")),
            {},
            "index 'item' of this data as a range",
        ),
        (pl.Series(IDS), {}, "but got Series"),
        (VECTORS, {}, "but got ndarray"),
        ("s3://bucket/table.parquet", {}, "needs a local or mounted path"),
    ],
)
def test_unclear_input_is_refused(data, options, text):
    with pytest.raises((TypeError, ValueError), match=re.escape(text)):
        imported(data, **options)


def with_row_3(values, value):
    return [*values[:3], value, *values[4:]]


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    ("name", "values", "text"),
    [
        ("id", with_row_3(IDS, None), "id in row 3 is null"),
        ("id", with_row_3(WORDS, ""), "id in row 3 is null, NaN or empty"),
        ("id", with_row_3([1.0, 2.0, 3.0, 4.0, 5.0], 0.5), "id in row 3 is not valid"),
        ("id", with_row_3(IDS, -1), "id -1 is in row 1 and again in row 3"),
        ("id", with_row_3(WORDS, "cat"), "id 'cat' is in row 0 and again in row 3"),
        ("vector", with_row_3(LISTS, None), "vector in row 3 is null"),
        ("vector", [None, *LISTS[1:]], "vector in row 0 is null"),
        ("vector", with_row_3(LISTS, [1.0, None, 1.0]), "vector in row 3 is null"),
        ("vector", with_row_3(LISTS, [1.0, np.nan, 1.0]), "row 3 is null, or has a NaN"),
        ("vector", with_row_3(LISTS, [1.0, -1e39, 1.0]), "row 3 .* too large for float32"),
        ("vector", with_row_3(LISTS, [1.0, 2.0]), "row 3 has a length of 2, but .* width is 3"),
        ("vector", [*LISTS[:2], [1.0] * 4, [1.0] * 2, LISTS[4]], "row 2 has a length of 4"),
        ("vector", [*LISTS[:4], []], "row 4 has a length of 0"),
        ("count", with_row_3([1] * 5, -2), "count in row 3 is -2.*count_column=False"),
        ("count", WORDS, "count in row 0 is 'cat', which is not a number"),
        ("last_used", with_row_3([1] * 5, 1_700_000_000_000), "row 3 is 1700000000000, but a time"),
        ("last_used", with_row_3([1.0] * 5, 1.5), "row 3 is 1.5, but a time"),
    ],
)
def test_a_bad_row_is_named(kind, name, values, text, blocks_of_two):
    with pytest.raises(ValueError, match=text):
        imported(kind({"id": IDS, "vector": LISTS, name: values}))


def test_a_repeat_in_a_stream_is_named(blocks_of_two):
    data = pa.table({"id": with_row_3(WORDS, "naïve"), "vector": LISTS})
    with pytest.raises(ValueError, match="'naïve' is in row 2 and again in row 3"):
        imported(data.to_reader(max_chunksize=1))


@pytest.mark.parametrize("kind", [pa.array, objects, pl.Series, list])
def test_insert_names_a_bad_row_and_skips_a_missing_ids_null(kind):
    table, ids = jzch.Table.create(8, 3), jzch.ids(IDS)
    with pytest.raises(ValueError, match="row 3 has a length of 2, but the table's width is 3"):
        jzch.insert(table, ids, kind(with_row_3(LISTS, [1.0, 2.0])))
    with pytest.raises(ValueError, match=r"id 7 is null.* index 3"):
        jzch.insert(table, ids, kind(with_row_3(LISTS, None)))
    assert_holds(jzch.insert(table, jzch.ids([None, *IDS]), kind([None, *LISTS])))


def test_a_folder_of_parquet_files(tmp_path, blocks_of_two):
    (tmp_path / "day=2").mkdir()
    pq.write_table(TABLE[:0], tmp_path / "a.parquet")
    pq.write_table(TABLE[:3], tmp_path / "b.parquet")
    second = tmp_path / "day=2" / "part-0"
    pl.DataFrame({"vector": LISTS[3:], "id": IDS[3:]}).write_parquet(second)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".b.parquet.crc").write_text("crc")
    assert_holds(imported(tmp_path))

    for data, text in [
        (
            {"id": [5, 30], "vector": LISTS[3:]},
            r"row 0 of .*b\.parquet' and again in row 1 of .*-0",
        ),
        ({"id": [5, 6], "vector": [LISTS[0], None]}, "row 1 of .*part-0' is null"),
        ({"id": [5, 6], "e": LISTS[3:]}, r"part-0' lacks the other files' \['vector'\]"),
    ]:
        pq.write_table(pa.table(data), second)
        with pytest.raises(ValueError, match=text):
            imported(tmp_path)
    second.write_bytes(second.read_bytes()[:-9])
    with pytest.raises(ValueError, match="part-0' cannot be read as Parquet"):
        imported(str(tmp_path))
    second.unlink()
    with pytest.raises(ValueError, match="has no Parquet files"):
        imported(second.parent)
    with pytest.raises(FileNotFoundError, match="part-0"):
        imported(second)


def test_a_null_in_a_parquet_column_of_fixed_lists_is_named(tmp_path):
    frame = pl.DataFrame({"id": IDS, "vector": with_row_3(LISTS, None)})
    frame.cast({"vector": pl.Array(pl.Float32, 3)}).write_parquet(tmp_path / "table.parquet")
    with pytest.raises(ValueError, match=r"vector in row 3 of .* is null"):
        imported(tmp_path / "table.parquet")
