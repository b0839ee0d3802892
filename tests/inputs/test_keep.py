"""Keeping the first or the last entries of each bag gives the bags of rows that Python sliced."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.sequences import joined

import jzch

NUMBERS = [[1, 2, 3, 4, 2**40], [], [6], [7, 8], [9, 10, 11], [12, 13, 14, 15]]
WITH_MISSING = [[1, None, 3, None, 5], [], [None], [7, 8], [None, None, 11], [12, 13, 14, None]]
TEXT = [[None if n is None else f"item {n}" for n in row] for row in WITH_MISSING]
WEIGHTS = [[i + j / 8 for j in range(len(row))] for i, row in enumerate(NUMBERS)]
LENGTHS = list(map(len, NUMBERS))
each_end = pytest.mark.parametrize(
    ("end", "span"), [("keep_first", slice(2)), ("keep_last", slice(-2, None))]
)


def flat(rows):
    return [item for row in rows for item in row]


def chunked(array):
    return pa.chunked_array([array[:2], array[2:2], array[2:]])


def lists_of(items):
    return pa.ListArray.from_arrays(np.cumsum([0, *LENGTHS]), items)


NESTED = {
    "lists": (WITH_MISSING, list),
    "a null row": (TEXT, lambda rows: [row or None for row in rows]),
    "deques": (TEXT, lambda rows: list(map(collections.deque, rows))),
    "arrays": (NUMBERS, lambda rows: [np.array(row, np.int64) for row in rows]),
    "Ids": (TEXT, lambda rows: list(map(jzch.ids, rows))),
    "series": (NUMBERS, lambda rows: [pd.Series(r, np.arange(len(r)) / 2, "Int64") for r in rows]),
    "arrow rows": (TEXT, lambda rows: [pa.array(row, pa.string()) for row in rows]),
    "pandas": (TEXT, pd.Series),
    "pandas on arrow": (
        NUMBERS,
        lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
    ),
    "polars": (WITH_MISSING, pl.Series),
    "polars text": (TEXT, pl.Series),
    "polars floats": (NUMBERS, lambda rows: pl.Series(rows).cast(pl.List(pl.Float64))),
    "arrow": (WITH_MISSING, lambda rows: pa.array([[99], *(row or None for row in rows)])[1:]),
    "arrow chunks": (TEXT, lambda rows: chunked(pa.array(rows))),
    "arrow views": (TEXT, lambda rows: pa.array(rows, pa.list_view(pa.string_view()))),
    "arrow dictionary": (TEXT, lambda rows: lists_of(pa.array(flat(rows)).dictionary_encode())),
    "arrow runs": (NUMBERS, lambda rows: lists_of(pa.compute.run_end_encode(pa.array(flat(rows))))),
}
FLAT = {
    "list": (TEXT, list),
    "tuple": (WITH_MISSING, tuple),
    "array": (NUMBERS, np.array),
    "masked": (WITH_MISSING, lambda items: np.ma.masked_equal([n or 0 for n in items], 0)),
    "Ids": (TEXT, jzch.ids),
    "Ids on a device": (TEXT, lambda items: jax.device_put(jzch.ids(items))),
    "pandas": (NUMBERS, lambda items: pd.Series(items, np.arange(len(items))[::-1])),
    "pandas with nulls": (WITH_MISSING, lambda items: pd.Series(items, dtype="Int64")),
    "polars": (WITH_MISSING, pl.Series),
    "polars text": (TEXT, pl.Series),
    "arrow chunks": (TEXT, lambda items: chunked(pa.array(items).dictionary_encode())),
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def sliced(rows, span, weights=None, pad_to=None):
    weights = weights and [row[span] for row in weights]
    return jzch.bags([row[span] for row in rows], None, weights, pad_to)


def batch_of(values, lengths=None, **by_name):
    by_name = {key: {"h": value} for key, value in by_name.items()}
    return jzch.batch({"h": values}, lengths and {"h": lengths}, **by_name)


@each_end
@pytest.mark.parametrize("form", NESTED)
def test_rows_in_any_form(form, end, span):
    rows, convert = NESTED[form]
    for weights in WEIGHTS, pa.array(WEIGHTS), pl.Series(WEIGHTS):
        found = jzch.bags(convert(rows), weights=weights, **{end: 2})
        assert_same(found, sliced(rows, span, WEIGHTS))
    assert_same(jzch.bags(convert(rows), **{end: 5}), jzch.bags(rows))
    expected = batch_of(sliced(rows, span), pad_to=12)
    assert_same(batch_of(convert(rows), pad_to=12, **{end: 2}), expected)


@each_end
@pytest.mark.parametrize("form", FLAT)
def test_flat_values_in_any_form(form, end, span):
    rows, convert = FLAT[form]
    found = jzch.bags(convert(flat(rows)), np.uint8(LENGTHS), flat(WEIGHTS), 10, **{end: 2})
    assert_same(found, sliced(rows, span, WEIGHTS, 10))
    assert_same(batch_of(convert(flat(rows)), LENGTHS, **{end: 2}), batch_of(sliced(rows, span)))


@each_end
@pytest.mark.parametrize("convert", [np.array, jzch.ids, pd.DataFrame])
def test_a_matrix(convert, end, span):
    rows, weights = [[1, 2, 3], [4, 5, 6]], [[0.5, 1, 2], [3, 4, 5]]
    found = jzch.bags(convert(rows), weights=np.array(weights), **{end: 2})
    assert_same(found, sliced(rows, span, weights))
    assert_same(batch_of(convert(rows), **{end: 2}), batch_of(sliced(rows, span)))


@each_end
def test_existing_bags_with_padding_between_them(end, span):
    parts = (jzch.bags(TEXT[i : i + 3], None, WEIGHTS[i : i + 3], 10) for i in (0, 3))
    bags, expected = joined(parts), sliced(TEXT, span, WEIGHTS, 12)
    assert_same(jzch.bags(bags, **{end: 2}), expected)
    assert_same(jax.jit(lambda bags: jzch.bags(bags, **{end: 2}))(bags), expected)
    assert_same(jzch.bags(bags, pad_to=9, **{end: 2}), sliced(TEXT, span, WEIGHTS))
    assert_same(batch_of(bags, **{end: 2}), batch_of(expected))


@each_end
def test_padded_values_and_traced_arguments(end, span):
    def make(values, lengths, weights):
        return jzch.bags(values, lengths, weights, **{end: 2})

    values, weights = jzch.ids([*flat(TEXT), None]), np.float32([*flat(WEIGHTS), 0])
    expected = sliced(TEXT, span, WEIGHTS, 12)
    assert_same(make(values, LENGTHS, weights), expected)
    assert_same(batch_of(values, LENGTHS, **{end: 2}), batch_of(sliced(TEXT, span, None, 12)))
    assert_same(jax.jit(make)(values, np.int32(LENGTHS), weights), expected)
    known = jax.jit(lambda values, weights: make(values, LENGTHS, weights))
    assert_same(known(values[:-1], weights[:-1]), sliced(TEXT, span, WEIGHTS))
    slopes = jax.grad(lambda w: make(jzch.ids(range(15)), LENGTHS, w).weights.sum())(jnp.ones(15))
    assert slopes.tolist() == [float(j in range(n)[span]) for n in LENGTHS for j in range(n)]


def test_kept_values_that_do_not_fit_raise_or_read_nan():
    for given in NUMBERS, jzch.bags(NUMBERS):
        with pytest.raises(ValueError, match="9 values, more than pad_to=8"):
            jzch.bags(given, pad_to=8, keep_last=2)
    look_up = jax.jit(
        lambda table, bags: jzch.lookup(table, jzch.bags(bags, pad_to=8, keep_last=2))
    )
    assert np.isnan(look_up(jzch.Table.create(10, 1), jzch.bags(NUMBERS))).all()


def test_only_the_named_columns_are_cut():
    batch = jzch.batch(pa.table({"a": NUMBERS, "b": NUMBERS}), keep_last={"a": 1})
    assert batch["a"].lengths.tolist() == [1, 0, 1, 1, 1, 1]
    assert batch["b"].lengths.tolist() == LENGTHS


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("only one of", lambda: jzch.bags([[1]], keep_first=1, keep_last=1)),
        ("keep_last must be from 1", lambda: jzch.bags([[1]], keep_last=-1)),
        ("keep_first must be a whole", lambda: jzch.bags([[1]], keep_first=True)),
        ("3 values but 2 weights", lambda: jzch.bags([[1, 2, 3]], None, [[1, 1]], keep_last=2)),
        ("one weight for each", lambda: jzch.bags([1, 2, 3], [3], [1, 1], keep_first=2)),
        ("only 3 values", lambda: jzch.bags([1, 2, 3], [9], keep_first=2)),
        ("in no bag", lambda: jzch.bags([1, 2, 3], [2], keep_first=2)),
        ("negative length", lambda: batch_of([1, 2, 3], [4, -1], keep_last=2)),
        ("flat run of ids", lambda: jzch.bags([[1, 2], [3, 4]], [2], keep_last=1)),
        ("must be a dict", lambda: jzch.batch({"h": [[1]]}, keep_last=2)),
        ("keep_first names 'g'", lambda: jzch.batch({"h": [[1]]}, keep_first={"g": 2})),
        ("'h'.*only one of", lambda: batch_of([[1]], keep_first=1, keep_last=1)),
        ("one list for each row", lambda: batch_of(np.arange(3), keep_last=1)),
    ],
)
def test_bad_input_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
