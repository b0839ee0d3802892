"""Whatever its encoding, an Arrow column gives the ids, weights and lengths of its plain values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.harness import assert_same_bits

import jzch

NUMBERS = [2**60 + 1, 2**60 + 1, None, None, -3, 0]
TEXTS = ["a", "a", None, "", "longer than a view holds inline", "é"]
BYTES = [None if text is None else text.encode() + b"\0" for text in TEXTS]


def repeated(array):
    """Every item but the first two is a run of one, and the slice starts inside a run."""
    ends = pa.array(np.arange(len(array)) + 3, pa.int16())
    return pa.RunEndEncodedArray.from_arrays(ends, array).slice(2)


def dictionary(array):
    twice = pa.concat_arrays([array, array])
    return pa.DictionaryArray.from_arrays(pa.array(np.arange(len(array)) + len(array), "u8"), twice)


def extension(array):
    return pa.ExtensionArray.from_storage(pa.opaque(array.type, "id", "shop"), array)


ENCODINGS = {
    "plain": lambda array: array,
    "run ends": repeated,
    "dictionary": dictionary,
    "extension": extension,
    "extension of a dictionary": lambda array: extension(dictionary(array)),
    "dictionary of an extension": lambda array: dictionary(extension(array)),
    "run ends of a dictionary": lambda array: repeated(dictionary(array)),
}
HOLDERS = [
    lambda array: array,
    lambda array: pa.chunked_array([array[:1], array[1:1], array[1:]]),
    lambda array: pd.Series(pd.arrays.ArrowExtensionArray(array)),
]
COLUMNS = [
    (NUMBERS, pa.int64()),
    (TEXTS, pa.string()),
    (TEXTS, pa.string_view()),
    (BYTES, pa.binary_view()),
    ([None] * 6, pa.null()),
]
encodings = pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)


def nested(items):
    """Four kinds of list column, with the rows that `rows_of` gives."""
    null = pa.array([False, True, False, False])
    yield pa.ListArray.from_arrays([0, 2, 2, 2, 6], items, mask=null)
    yield pa.LargeListArray.from_arrays([0, 2, 2, 2, 6], items, mask=null)
    yield pa.ListViewArray.from_arrays([0, 1, 5, 2], [2, 3, 0, 4], items, mask=null)
    yield pa.LargeListViewArray.from_arrays([0, 1, 5, 2], [2, 3, 0, 4], items, mask=null)


def rows_of(plain):
    return [plain[:2], None, [], plain[2:]]


@encodings
def test_ids(encode):
    for plain, kind in COLUMNS:
        column = encode(pa.array(plain, kind))
        for hold in HOLDERS:
            assert_same_bits(jzch.ids(hold(column)), jzch.ids(plain))
        assert_same_bits(jzch.ids(pa.table({"id": column}))[:, 0], jzch.ids(plain))
        assert jzch.ids(pa.chunked_array([], column.type)).shape == (0,)


@encodings
def test_lists_of_encoded_items_and_encoded_lists(encode):
    for plain, kind in COLUMNS:
        items, expected = pa.array(plain, kind), jzch.bags(rows_of(plain))
        for column in [*nested(encode(items)), *map(encode, nested(items))]:
            for hold in HOLDERS:
                assert_same_bits(jzch.bags(hold(column)), expected)


@encodings
def test_lists_of_one_size(encode):
    def pairs(items):
        return pa.FixedSizeListArray.from_arrays(items, 2, mask=pa.array([False, True, False]))

    for plain, kind in COLUMNS:
        items = pa.array(plain, kind)
        for column in (pairs(encode(items)), encode(pairs(items))):
            assert_same_bits(jzch.ids(column[1:]), jzch.ids([[None, None], plain[4:]]))
            assert_same_bits(jzch.bags(column), jzch.bags([plain[:2], [], plain[4:]]))


@encodings
def test_weights_and_lengths(encode):
    weights, rows = [1.0, 1.0, None, None, 0.5, 2.0], rows_of(NUMBERS)
    expected, encoded = jzch.bags(rows, weights=rows_of(weights)), encode(pa.array(weights))
    for hold in HOLDERS:
        lengths = hold(encode(pa.array([2, 0, 0, 4])))
        assert_same_bits(jzch.bags(NUMBERS, lengths, hold(encoded)), expected)
        assert_same_bits(jzch.bags(rows, weights=hold(next(nested(encoded)))), expected)


@encodings
def test_scalars(encode):
    assert_same_bits(jzch.ids(list(encode(pa.array(NUMBERS)))), jzch.ids(NUMBERS))


def test_a_null_index_and_an_unused_value_of_a_dictionary():
    column = pa.DictionaryArray.from_arrays([1, None], [0.5, 7.0])
    assert_same_bits(jzch.ids(column), jzch.ids([7, None]))
    lists = pa.DictionaryArray.from_arrays([1, None, 1], pa.array([[1], [2, 3]]))
    assert_same_bits(jzch.bags(lists), jzch.bags([[2, 3], [], [2, 3]]))


def test_a_union_of_numbers_and_text():
    kinds, places = pa.array([0, 1, 0], pa.int8()), pa.array([0, 0, 2], pa.int32())
    column = pa.UnionArray.from_dense(kinds, places, [pa.array(NUMBERS), pa.array(TEXTS)])
    assert_same_bits(jzch.ids(column), jzch.ids([2**60 + 1, "a", None]))


def test_extension_types_in_polars():
    def typed(values):
        column = pl.Series(values)
        return column.ext.to(pl.Extension("shop.id", column.dtype))

    assert_same_bits(jzch.ids(typed(NUMBERS)), jzch.ids(NUMBERS))
    assert_same_bits(jzch.bags(typed(rows_of(NUMBERS))), jzch.bags(rows_of(NUMBERS)))
    assert_same_bits(jzch.bags(typed(NUMBERS).implode()), jzch.bags([NUMBERS]))
    assert_same_bits(jzch.bags([7], typed([1]), typed([0.5])), jzch.bags([7], [1], [0.5]))
