"""Text in any column has the hash that the xxhash package gives it."""

import collections
import struct

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash
from support.harness import assert_same_bits

import jzch
from jzch._inputs import _arrow

pytestmark = [pytest.mark.host_index, pytest.mark.usefixtures("host_library")]

TEXTS = ["a", None, "", "é", "twelve bytes", "thirteen byte", None, "a", "🙂" * 70] * 5


def assert_hashes(made, items):
    raw = [item.encode() if isinstance(item, str) else item for item in items]
    assert made.present.tolist() == list(map(bool, raw))
    assert made.to_numpy().tolist() == [xxhash.xxh3_64_intdigest(r) if r else 0 for r in raw]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()], ids=str)
def test_every_length_through_three_blocks(rng, kind):
    sizes = [*range(3 * 1024 + 130), 2**20, 2**20 + 1]
    items = [*map(rng.bytes, sizes), *(byte * n for byte in (b"\0", b"\xff") for n in range(300))]
    assert_hashes(jzch.ids(pa.array(items, kind)), items)


@pytest.mark.parametrize("width", [0, 1, 16, 241])
def test_bytes_of_one_width(rng, width):
    items = [rng.bytes(width), rng.bytes(width), None, bytes(width)]
    assert_hashes(jzch.ids(pa.array(items, pa.binary(width))[1:]), items[1:])


COLUMNS = {
    "string": pa.array,
    "large string": lambda texts: pa.array(texts, pa.large_string()),
    "view": lambda texts: pa.array(texts, pa.string_view()),
    "views of two buffers": lambda texts: pa.concat_arrays(
        [pa.array(part, pa.string_view()) for part in (texts[:20], texts[20:])]
    ),
    "dictionary": lambda texts: pa.array(texts).dictionary_encode(),
    "dictionary with a null": lambda texts: pa.array(texts).dictionary_encode("encode"),
    "chunks": lambda texts: pa.chunked_array([texts[:11], [], texts[11:]], pa.string()),
    "pandas": lambda texts: pd.Series(texts, dtype="string[pyarrow]"),
    "pandas index": lambda texts: pd.Index(texts, dtype="string[pyarrow]"),
    "pandas objects": lambda texts: pd.Series(texts, dtype=object),
    "pandas categories": lambda texts: pd.Series(texts, dtype="category"),
    "polars": pl.Series,
    "polars bytes": lambda texts: pl.Series(texts).cast(pl.Binary),
    "polars categories": lambda texts: pl.Series(texts, dtype=pl.Categorical),
    "polars enum": lambda texts: pl.Series(texts, dtype=pl.Enum(sorted({"b", *texts} - {None}))),
    "list": list,
}


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_a_slice_of_any_column_in_ids_bags_and_batches(make):
    column = make(TEXTS)
    for part in [slice(None), slice(3, 6), slice(9, 9), slice(9, -1), slice(42, None)]:
        values, texts = column[part], TEXTS[part]
        lengths = np.array([0, len(texts)])
        assert_hashes(jzch.ids(values), texts)
        assert_hashes(jzch.bags(values, lengths).values, texts)
        assert_hashes(jzch.batch({"a": values})["a"], texts)
        assert_hashes(jzch.batch({"a": values}, {"a": lengths})["a"].values[: len(texts)], texts)


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_polars_gives_the_same_with_and_without_pyarrow(monkeypatch, kind):
    rows = [TEXTS[:3], [], TEXTS[3:]]
    flat, lists = pl.Series(TEXTS, dtype=kind), pl.Series(rows, dtype=pl.List(kind))
    pairs = pl.Series([TEXTS[:2], None], dtype=pl.Array(kind, 2))
    expected = jzch.ids(TEXTS), jzch.bags(rows), jzch.ids([TEXTS[:2], [None, None]])
    assert_same_bits((jzch.ids(flat), jzch.bags(lists), jzch.ids(pairs)), expected)
    monkeypatch.setattr(_arrow, "library", lambda: None)
    assert_same_bits((jzch.ids(flat), jzch.bags(lists), jzch.ids(pairs)), expected)


@pytest.mark.parametrize("odd", ["", "é🙂", "\0", "a\0b", "x" * 2_000])
def test_many_python_strings(odd):
    texts = [str(n) * (n % 9) for n in range(2_500)]
    for items in [odd, *texts], [*texts, odd], [*texts, odd, *texts], [odd] * 70:
        assert_hashes(jzch.ids(items), items)
    assert_hashes(jzch.ids(collections.deque(texts)), texts)


def test_one_string_among_many_that_is_not_unicode_is_named():
    with pytest.raises(ValueError, match=r"'b\\ud800' cannot be encoded"):
        jzch.ids(["a"] * 70 + ["b\ud800"])


def overwrite(array, buffer, at, code, value):
    """Damages an array in place, since pyarrow would refuse to make such a one."""
    memory = [each and bytearray(each) for each in array.buffers()]
    result = pa.Array.from_buffers(array.type, len(array), [m and pa.py_buffer(m) for m in memory])
    struct.pack_into(code, memory[buffer], at, value)
    return result


@pytest.mark.parametrize(("kind", "code"), [(pa.string(), "i"), (pa.large_string(), "q")])
def test_damaged_offsets_are_refused(kind, code):
    width = struct.calcsize(code)
    for item, offset in [(0, -1), (1, -1), (1, 5), (2, 2 ** (8 * width - 1) - 1), (3, 7)]:
        with pytest.raises(ValueError, match="is damaged"):
            jzch.ids(overwrite(pa.array(["ab", "cd", "ef"], kind), 1, item * width, code, offset))


@pytest.mark.parametrize(
    ("at", "value"), [(0, -1), (0, 2**31 - 1), (8, 1), (8, -1), (12, -1), (12, 2**31 - 1)]
)
def test_damaged_views_are_refused(at, value):
    with pytest.raises(ValueError, match="is damaged"):
        jzch.ids(overwrite(pa.array(["x" * 20], pa.string_view()), 1, at, "i", value))


def test_a_damaged_dictionary_is_refused():
    offsets = overwrite(pa.array(["ab", "cd", "ef"]), 1, 8, "i", 2**30)
    views = overwrite(pa.array(["x" * 20] * 2, pa.string_view()), 1, 28, "i", 2**30)
    for dictionary in offsets, views:
        with pytest.raises(ValueError, match="is damaged"):
            jzch.ids(pa.DictionaryArray.from_arrays([1], dictionary, safe=False))


def test_the_view_of_a_null_is_not_read():
    array = overwrite(pa.array([None, "a"], pa.string_view()), 1, 0, "i", 2**31 - 1)
    assert_hashes(jzch.ids(array), [None, "a"])


@pytest.mark.parametrize("code", [-2, 2])
def test_a_code_outside_its_dictionary_is_refused(code):
    with pytest.raises(ValueError, match="is damaged"):
        jzch.ids(pa.DictionaryArray.from_arrays([0, code], ["a", "b"], safe=False))
