"""`jzch.batch` on the host: it holds what `jzch.ids` and `jzch.bags` make of each column."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.harness import assert_same_bits, listed

import jzch
from jzch.ffi import _id_arrays

pytestmark = pytest.mark.host_index


def lists_of(bags):
    """Each bag's ids and weights."""
    bags = jzch.bags(bags)
    weights = [None] * bags.values.size if bags.weights is None else bags.weights.tolist()
    entries = iter(zip(listed(bags.values), weights, strict=True))
    return [[next(entries) for _ in range(length)] for length in bags.lengths]


def assert_holds(batch, features):
    assert list(batch) == sorted(features)
    for name, expected in features.items():
        if isinstance(expected, jzch.Bags):
            assert lists_of(batch[name]) == lists_of(expected), name
        else:
            assert_same_bits(batch[name], expected)


def random_column(rng, examples):
    """The arguments of `jzch.batch` for one column, and its feature."""
    dtype = rng.choice(["i8", "i8", "u8", "i4", "u4", "i2", "u1", ">i8"])
    lengths = rng.integers(rng.choice([1, 2, 9, 40]), size=examples)
    shapes = [(examples,)] * 5 + [(examples, rng.integers(35)), (examples, 2, 3)]
    jagged = rng.random() < 0.3
    shape = (lengths.sum(),) if jagged else shapes[rng.integers(len(shapes))]
    values = rng.integers(2**64, size=(*shape, 2), dtype=np.uint64).astype(dtype)[..., 0]
    values = [values, values[::-1], values.copy()][rng.integers(3)]
    if rng.random() < 0.3:
        values = np.ma.masked_array(values, rng.random(shape) < 0.3)
    if not jagged:
        return (values, None, None), jzch.ids(values)
    pad_to = values.size + rng.choice([0, 1, 3 * examples])
    if rng.random() < 0.3:
        bags = jzch.bags(values, lengths, rng.normal(size=shape), pad_to)
        return (bags, None, None), bags
    return (values, lengths, pad_to), jzch.bags(values, lengths, pad_to=pad_to)


def random_batch(rng, examples, count):
    made = {f"c{n}": random_column(rng, examples) for n in range(count)}
    arguments = [{name: given[i] for name, (given, _) in made.items()} for i in range(3)]
    return jzch.batch(*arguments), {name: feature for name, (_, feature) in made.items()}


def test_a_batch_holds_each_column_in_one_array(rng, host_library):
    for examples, count in [(0, 6), (1, 6), (2, 1), (3, 40), (16, 9), (171, 12), (700, 5)] * 2:
        batch, features = random_batch(rng, examples, count)
        assert (len(batch), len(jax.tree.leaves(batch))) == (examples, 1)
        assert_holds(batch, features)


def test_the_library_and_numpy_write_the_same_rows(monkeypatch):
    native = random_batch(np.random.default_rng(0), 300, 30)[0]
    monkeypatch.setattr(_id_arrays, "_library", lambda: None)
    plain = random_batch(np.random.default_rng(0), 300, 30)[0]
    assert (native._words != plain._words).any(axis=0).sum() <= 1  # The checksum.


@pytest.mark.parametrize("dtype", ["u8", "i4", "u4"])
def test_many_integer_columns_keep_their_ids(rng, dtype):
    matrix = rng.integers(2**64, size=(500, 26), dtype=np.uint64).astype(dtype)
    for columns in matrix.T, matrix.T.copy():
        batch = jzch.batch({f"{n:02}": column for n, column in enumerate(columns)})
        found = [batch[name].to_numpy() for name in batch]
        np.testing.assert_array_equal(found, columns.astype(np.uint64))


@pytest.mark.parametrize("dtype", ["i8", "i4"])
def test_any_number_of_slots_keeps_its_words(rng, dtype):
    for slots in [*range(1, 20), 31, 32, 33, 63, 64, 65]:
        values = rng.integers(-(2**63), 2**63, size=(70, slots)).astype(dtype)
        flat = values.ravel()[: 40 * slots + slots // 2]
        lengths = rng.multinomial(flat.size, np.ones(70) / 70)
        bags = jzch.bags(flat, lengths, rng.normal(size=flat.size), values.size)
        batch = jzch.batch({"a": values, "b": flat, "c": bags}, {"b": lengths}, {"b": values.size})
        assert_holds(batch, {"a": jzch.ids(values), "b": jzch.bags(flat, lengths), "c": bags})


HOLDERS = {
    "array": lambda array: array,
    "chunks": lambda array: pa.chunked_array([array[:1], array[1:1], array[1:]]),
    "pandas": lambda array: pd.Series(pd.arrays.ArrowExtensionArray(array)),
    "polars": pl.Series,
    "polars chunks": lambda array: pl.concat(map(pl.Series, (array[:1], array[1:])), rechunk=False),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_slice_of_a_list_column_gives_its_own_rows(hold):
    items = {pa.int32(): [-1, 2, 3], pa.uint64(): [2**63 + 1, 2, 3], pa.string(): ["a", "", "c"]}
    for kind, (a, b, c) in items.items():
        for last in [c, a], [None, a], None:
            rows = [[c, c], [a, b], [b, c], last]
            fixed = hold(pa.array([*rows, [a, a]], pa.list_(kind, 2))[1:-1])
            expected = jzch.ids([row or [None, None] for row in rows[1:]])
            assert_holds(jzch.batch({"a": fixed}), {"a": expected})
            assert_holds(jzch.batch({"a": fixed}, pad_to={"a": 9}), {"a": jzch.bags(rows[1:])})
            rows = [[c], [a, b, c], [], last]
            for lists in pa.list_(kind), pa.large_list(kind):
                column = hold(pa.array([*rows, [a]], lists)[1:-1])
                assert_holds(jzch.batch({"a": column}), {"a": jzch.bags(rows[1:])})
                assert len(jzch.batch({"a": column[:0]})) == 0


def test_lengths_may_be_any_column_of_integers(host_library):
    lengths, expected = np.array([1, 0, 2]), {"a": jzch.bags([["x"], [], [None, "y"]])}
    for column in [
        *(np.repeat(lengths, 2)[::2], lengths.astype("u1"), lengths.tolist(), pa.array(lengths)),
        *(pd.Series(lengths), pd.Series(lengths, dtype="Int64"), pl.Series(lengths)),
    ]:
        assert_holds(jzch.batch({"a": pa.array(["x", None, "y"])}, {"a": column}), expected)


def test_a_data_frame_needs_no_private_method(monkeypatch):
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]})
    monkeypatch.setattr(pd.DataFrame, "_iter_column_arrays", None)
    assert_holds(jzch.batch(frame), {"a": jzch.ids([1, 2]), "b": jzch.ids(["x", None])})


FLAT = {"number": [2**53 + 1, -3, 0], "null": [2**53 + 1, None, 0], "text": ["a", None, ""]}
NESTED = {"list": [[1, 2], [3, 4], [5, 6]], "gaps": [None, [], [2**60, None]]}
NESTED["words"] = [["a", "b"], None, [""]]
ARROW = pa.table(FLAT | NESTED)


class Stream:
    """Another library's table."""

    def __arrow_c_stream__(self, requested_schema=None):
        return ARROW.__arrow_c_stream__(requested_schema)


TABLES = {
    "lists": FLAT | NESTED,
    "arrow": ARROW,
    "arrow chunks": pa.concat_tables([ARROW[:1], ARROW[1:]]),
    "arrow batch": ARROW.to_batches()[0],
    "arrow stream": Stream(),
    "polars": pl.DataFrame(FLAT | NESTED),
    "pandas objects": pd.DataFrame(FLAT | NESTED, dtype=object),
    "pandas arrow": ARROW.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas nullable": pd.DataFrame(FLAT | NESTED, dtype=object).astype(
        {"number": "Int64", "null": "Int64", "text": "category"}
    ),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_any_table_gives_the_ids_of_its_plain_values(table):
    features = {name: jzch.ids(values) for name, values in FLAT.items()}
    features |= {name: jzch.bags(rows) for name, rows in NESTED.items()}
    assert_holds(jzch.batch(table), features)


def test_the_type_of_a_column_decides_whether_it_is_jagged():
    rows = [[1, 2], [3, 4]]
    fixed = [np.array(rows), jzch.ids(rows), jax.device_put(jzch.ids(rows))]
    fixed += [pa.array(rows, pa.list_(pa.int8(), 2)), pl.Series(rows, dtype=pl.Array(pl.Int8, 2))]
    for column in fixed:
        assert_holds(jzch.batch({"a": column}), {"a": jzch.ids(rows)})
        assert_holds(jzch.batch({"a": column}, pad_to={"a": 8}), {"a": jzch.bags(rows)})
    for column in [
        *(rows, list(np.array(rows)), pd.Series(list(np.array(rows))), list(jzch.ids(rows))),
        *(pa.array(rows, pa.large_list_view(pa.int8())), jax.device_put(jzch.bags(rows))),
        pa.DictionaryArray.from_arrays([0, 1], rows),
        jax.tree.map(np.append, jzch.bags(rows[:1], pad_to=3), jzch.bags(rows[1:], pad_to=3)),
    ]:
        assert_holds(jzch.batch({"a": column}), {"a": jzch.bags(rows)})


def test_the_structure_follows_neither_the_values_nor_the_order_of_the_columns():
    first = jzch.batch({"a": [1, 2], "b": [[1], [2]]}, pad_to={"b": 5})
    second = jzch.batch({"b": [None, None], "a": [None, "x"]}, pad_to={"b": 5})
    assert jax.tree.map(np.shape, first)._words == jax.tree.map(np.shape, second)._words
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first["b"].values.size == 6


@pytest.mark.parametrize(
    ("values", "lengths", "pad_to"),
    [
        ([1.5, 2], None, None),
        (np.array([True, False]), None, None),
        ([2**64, 1], None, None),
        (np.broadcast_to(1, 2**31), None, None),
        (np.arange(3), np.array([2, 2]), None),
        (np.arange(3), np.array([1, 1]), None),
        (np.arange(3), np.array([4, -1]), None),
        (np.arange(3), np.array([2**63 + 1, 2**63 + 2], np.uint64), None),
        (np.arange(3), np.array([2**63 - 1, 2**63 - 1, 5]), None),
        (pa.array(["a", "b", "c"]), [1, 1], None),
        (np.arange(3), [1.0, 2.0], None),
        (np.arange(3), np.array([[1, 2]]), None),
        (np.arange(3), [1, 2], 2),
        (np.arange(3), [1, 2], 4.0),
        (np.arange(3), [1, 2], 2**31),
        (jzch.bags([[1], [2]]), [1, 1], None),
    ],
)
def test_an_error_is_that_of_ids_or_bags_with_the_name_of_the_column(values, lengths, pad_to):
    with pytest.raises((TypeError, ValueError)) as expected:
        _ = jzch.ids(values) if lengths is None else jzch.bags(values, lengths, pad_to=pad_to)
    with pytest.raises(expected.type) as found:
        jzch.batch({"a": [1, 2], "b": values}, {"b": lengths}, {"b": pad_to})
    assert str(found.value) == f"In the column 'b': {expected.value}"


SMALL = jzch.batch({"a": [1, 2], "b": [[1, 2, 3], []]})
MISUSES = {
    "at least one column": lambda: jzch.batch({}),
    "dict from name to column": lambda: jzch.batch([1, 2]),
    "str as each column's name": lambda: jzch.batch(pd.DataFrame([[1, 2]])),
    "two columns named 'a'": lambda: jzch.batch(pd.DataFrame([[1, 2]], columns=["a", "a"])),
    "'b' has 1 examples, but 'a' has 2": lambda: jzch.batch({"a": [1, 2], "b": [[1, 2]]}),
    "'a'.* a single id": lambda: jzch.batch({"a": "text"}),
    "pad_to must be a dict": lambda: jzch.batch({"a": [[1]]}, pad_to=4),
    "lengths names 'b'": lambda: jzch.batch({"a": [1]}, {"b": [1]}),
    "'a'.* one list for each row": lambda: jzch.batch({"a": [1]}, pad_to={"a": 4}),
    "'a'.* is traced": lambda: jax.jit(lambda ids: jzch.batch({"a": ids}))(jzch.ids([1])),
    "made by jzch.batch": jzch.FeatureBatch,
    "no feature 'c'": lambda: SMALL["c"],
    "takes a feature's name": lambda: SMALL[:1],
    "not an array": lambda: np.asarray(SMALL),
    "3 equal runs": lambda: SMALL.split(3),
    "jagged features are": lambda: SMALL.split(2, {"a": 2}),
    "'b'.* more than pad_to=2": lambda: SMALL.split(2, {"b": 2}),
    "takes one batch": lambda: SMALL.split(2)["b"],
    "has dtype int32": lambda: jax.tree.map(lambda leaf: leaf.astype(np.int32), SMALL)["a"],
    "has shape": lambda: jax.tree.map(lambda leaf: leaf[:, 2:], SMALL)["a"],
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_refused(message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        MISUSES[message]()


def test_a_batch_is_a_read_only_copy_that_can_be_pickled():
    values, lengths = np.arange(4), np.array([1, 3])
    batch = jzch.batch({"a": lengths, "b": values}, {"b": lengths})
    values[:], lengths[:] = 0, 0
    for each in batch, pickle.loads(pickle.dumps(batch)):
        assert_holds(each, {"a": jzch.ids([1, 3]), "b": jzch.bags([[0], [1, 2, 3]])})
        assert not jax.tree.leaves(each)[0].flags.writeable


def test_a_split_gives_runs_of_the_examples_which_join_again(rng):
    for count in (1, 2, 12):
        batch, features = random_batch(rng, 12, count)
        runs = batch.split(3)
        for i in range(3):
            assert_holds(runs[i], {name: f[4 * i : 4 * i + 4] for name, f in features.items()})
        joined = jax.tree.map(np.concatenate, runs)
        assert_holds(joined, features)
        assert_holds(joined.split(2)[1], {name: f[6:] for name, f in features.items()})


def test_rows_of_zeros_are_examples_with_no_ids():
    padded = jax.tree.map(lambda leaf: np.pad(leaf, ((1, 1), (0, 0))), SMALL)
    bags = jzch.bags([[], [1, 2, 3], [], []])
    assert_holds(padded, {"a": jzch.ids([None, 1, 2, None]), "b": bags})


def test_any_choice_of_rows_is_right_or_refused(rng, host_library):
    rows = [[1], [2, 3, 4], [], [5, 6], [2], [1, 3, 4], [], [5, 6]]
    parts = [jzch.batch({"a": rows[i : i + 4]}) for i in (0, 4)]
    both = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    choices = [np.arange(a, b) for a in range(8) for b in range(a, 9)]
    choices += [np.arange(4) + 4 * rng.integers(2, size=4) for _ in range(30)]
    choices += [rng.permutation(8) for _ in range(30)] + [np.roll(np.arange(8), 4)]
    for chosen in choices:
        cut = jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], both)
        runs = [chosen[i : i + 4].tolist() for i in range(0, len(chosen), 4)]
        if all(run in ([0, 1, 2, 3], [4, 5, 6, 7]) for run in runs):
            assert_holds(cut, {"a": jzch.bags([rows[i] for i in chosen])})
        else:
            with pytest.raises(ValueError, match="lost their ids"):
                cut["a"]


def test_the_bags_of_a_batch_cannot_be_cut_either():
    bags = jzch.batch({"a": [[1, 2], [3, 4]]})["a"]
    with pytest.raises(ValueError, match="not those of their bags"):
        jzch.bags(jax.tree.map(lambda leaf: leaf[::-1] if len(leaf) == 2 else leaf, bags))
