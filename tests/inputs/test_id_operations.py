"""Ids compare, select, join and pad as Python's lists of ints and None say they should."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.harness import listed
from support.meshes import each_layout

import jzch

# Each pair agrees in one word, or reads like a missing id.
POOL = [None, 0, 1, 2**32, 2**32 + 1, 2**31, 2**63, 2**63 + 1, 2**64 - 1, 2**32 - 1]

anywhere = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["host", "jit"])


def draw(rng, n):
    return [POOL[i] for i in rng.integers(len(POOL), size=n)]


@anywhere
def test_ids_are_equal_in_both_words_and_a_missing_one_to_nothing(run):
    equal, unequal = run(lambda x: (x[:, None] == x[None], x[:, None] != x))(jzch.ids(POOL))
    expected = [[a == b and a is not None for b in POOL] for a in POOL]
    assert (equal.tolist(), (~unequal).tolist()) == (expected, expected)


def test_single_ids_are_found_in_sets_and_lists():
    ids = jzch.ids([5, 5 + 2**32, 5])
    assert (len(set(ids)), list(ids).count(jzch.ids(5)), jzch.ids(6) in ids) == (2, 2, False)


@anywhere
@pytest.mark.parametrize("size", [0, 1, 2, 3, 8, 9])
def test_isin(run, size, rng):
    for _ in range(20):
        others = draw(rng, size)
        found = run(jzch.isin)(jzch.ids(POOL).reshape(2, 5), jzch.ids(others))
        assert found.ravel().tolist() == [key is not None and key in others for key in POOL]


@each_layout("4-set-mesh", "8-explicit-set-mesh", "2x4-explicit-both-axes")
@pytest.mark.slow
def test_the_operations_take_split_ids(layout, rng):
    a, b = draw(rng, 16), draw(rng, 4) * 4

    @jax.jit
    def every(a, b):
        return jzch.isin(a, b), jzch.where(a == b, None, a), jzch.concatenate([a, b])

    with layout.context():
        found, chosen, joined = jax.device_get(every(*layout.put((jzch.ids(a), jzch.ids(b)))))
    assert found.tolist() == [key is not None and key in b for key in a]
    assert listed(chosen) == [None if x == y else x for x, y in zip(a, b, strict=True)]
    assert listed(joined) == a + b


@anywhere
def test_where_and_concatenate_broadcast_and_keep_what_is_missing(run):
    ids = jzch.ids([[1, None], [2**63, 4]])
    assert listed(run(jzch.where)(np.array([False, True]), ids, jzch.ids(-1))) == [
        [2**64 - 1, None],
        [2**64 - 1, 4],
    ]
    joined = run(lambda x: jzch.concatenate([x, x[:, :1]], axis=-1))(ids)
    assert listed(joined) == [[1, None, 1], [2**63, 4, 2**63]]


def test_the_operations_refuse_what_may_have_been_truncated():
    ids = jzch.ids([1, 2])
    for call in (jzch.isin, lambda *both: jzch.where(True, *both), lambda *b: jzch.concatenate(b)):
        with pytest.raises(TypeError, match="lost their upper bits"):
            call(ids, jnp.array([1, 2]))


@anywhere
def test_from_words(run):
    low, high = np.array([1, 2**32 - 1, 7], np.uint32), np.array([2, -1, 7], np.int32)
    made = run(jzch.Ids.from_words)(low, high, np.array([True, True, False]))
    assert listed(made) == [2**33 + 1, 2**64 - 1, None]
    assert made.to_numpy(np.int64).tolist() == [2**33 + 1, -1, 0]
    assert listed(run(lambda low: jzch.Ids.from_words(low, 0))(low)) == low.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([2**32], [0]), "may not fit"),
        (([1.0], [0]), "needs `low` as uint32"),
        (([1, 2], [0, 0, 0]), "one shape"),
        (([1], [0], [1]), "as bools"),
    ],
)
def test_from_words_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jzch.Ids.from_words(*arguments)


def test_only_64_bit_types_hold_ids():
    with pytest.raises(TypeError, match="not int32"):
        jzch.ids([1]).to_numpy(np.int32)


HISTORIES = [[1, 2**63 + 1, None, 4], [], None, [5], [6, 7]]
COLUMNS = {
    "lists": lambda rows: rows,
    "pandas": pd.Series,
    "arrow": lambda rows: pa.array(rows, pa.list_(pa.uint64())),
    "sliced arrow": lambda rows: pa.array([[9, 9], *rows], pa.large_list(pa.uint64()))[1:],
    "chunked arrow": lambda rows: pa.chunked_array([rows[:2], rows[2:]], pa.list_(pa.uint64())),
    "polars": lambda rows: pl.Series(rows, dtype=pl.List(pl.UInt64)),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_sequences_are_padded_and_cut_at_one_side(column):
    for length, side in itertools.product([0, 1, 3, 6], ["left", "right"]):
        pad, rows = [None] * length, [row or [] for row in HISTORIES]
        right = [(row + pad)[:length] for row in rows]
        left = [(pad + row)[len(row) :] for row in rows]
        made = jzch.ids(column(HISTORIES), pad_to=length, side=side)
        assert listed(made) == (left if side == "left" else right)


def test_sequences_refuse():
    with pytest.raises(TypeError, match="one list for each row"):
        jzch.ids([1, 2], pad_to=3)
    with pytest.raises(TypeError, match="would count as entries"):
        jzch.ids(jzch.ids([[1, None]]), pad_to=1, side="left")
    with pytest.raises(ValueError, match="side"):
        jzch.ids([[1]], pad_to=3, side="start")
    with pytest.raises(ValueError, match="more than"):
        jzch.ids([[1]] * 3, pad_to=2**30)
