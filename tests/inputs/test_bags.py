"""Bags agree with a plain Python loop, on the host and inside jit, with x64 off and on."""

import dataclasses
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jzch._inputs._bags import Bags, check_bags
from jzch._inputs._id_inputs import ids
from jzch._inputs._make_bags import bags

BIG = 2**53 + 1
ROWS = [[BIG, None, -1], [], [5], []]
NULL_ROWS = [[BIG, None, -1], None, [5], []]
ROW_WEIGHTS = [[0.5, None, 2.0], None, [3.0], []]


@pytest.fixture(autouse=True, params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


def assert_holds(result, rows, weights=None, size=None):
    """Compares every leaf with what `rows` and the flat `weights` should give."""
    assert check_bags(result, "test") is result
    flat = [value for row in rows for value in row]
    padding = (size or len(flat)) - len(flat)
    flat += [None] * padding
    assert len(result) == len(rows)
    assert result.values.to_numpy().tolist() == [(value or 0) % 2**64 for value in flat]
    assert result.values.present.tolist() == [value is not None for value in flat]
    assert result.lengths.tolist() == [len(row) for row in rows]
    bag_ids = [bag for bag, row in enumerate(rows) for _ in row]
    assert result._arrays.bag_ids.tolist() == bag_ids + [len(rows)] * padding
    assert result._arrays.counts.tolist() == [len(row) - row.count(None) for row in rows]
    if weights is None:
        assert result.weights is None
    else:
        expected = [0 if value is None else weights[i] for i, value in enumerate(flat)]
        assert result.weights.tolist() == expected


def cut(values, lengths):
    rows = []
    for length in lengths:
        rows.append(values[: max(length, 0)])
        values = values[max(length, 0) :]
    return rows


def arrow_series(rows):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows)))


NESTINGS = {
    "lists": list,
    "series": pd.Series,
    "series with NaN": lambda rows: pd.Series([np.nan if r is None else r for r in rows]),
    "object array": lambda rows: np.array(rows, object),
    "arrays": lambda rows: [row and np.array(row, object) for row in rows],
    "arrow": pa.array,
    "arrow slice": lambda rows: pa.array([rows[0], *rows, rows[0]])[1:-1],
    "arrow large": lambda rows: pa.array(rows, pa.large_list(pa.array(rows[0]).type)),
    "arrow view": lambda rows: pa.array(rows, pa.list_view(pa.array(rows[0]).type)),
    "arrow chunks": lambda rows: pa.chunked_array([rows[:2], rows[2:]]),
    "arrow series": arrow_series,
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_each_nested_form_gives_the_same_bags(nesting):
    nest = NESTINGS[nesting]
    assert_holds(bags(nest(NULL_ROWS)), ROWS)
    result = bags(nest(NULL_ROWS), weights=nest(ROW_WEIGHTS), pad_to=7)
    assert_holds(result, ROWS, [0.5, None, 2, 3], size=7)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("wrap", [list, ids, pa.array, lambda v: pd.Series(v, dtype="Int64")])
@pytest.mark.parametrize("wrap_lengths", [list, jnp.array, pa.array, pd.array, np.uint64])
def test_flat_values_are_split_by_their_lengths(wrap, wrap_lengths):
    assert_holds(bags(wrap([BIG, None, -1, 5]), wrap_lengths([3, 0, 1, 0])), ROWS)


def test_rows_of_different_types_are_not_rounded():
    rows = [np.array([-BIG]), np.array([2**63 + 1], np.uint64), np.array([2.0]), ids([BIG, None])]
    assert_holds(bags(rows), [[-BIG], [2**63 + 1], [2], [BIG, None]])
    assert_holds(bags([np.array([BIG]), np.array([]), np.array([1, 2])]), [[BIG], [], [1, 2]])


def test_text_in_bags_is_hashed_as_in_ids():
    a, b = ids(["a", "b"]).to_numpy().tolist()
    assert_holds(bags([["a", ""], ["b"]]), [[a, None], [b]])


def test_each_row_of_a_matrix_is_a_bag():
    rows, weights = [[BIG, None], [1, 2]], np.array([[1.0, 2], [3, 4]])
    assert_holds(bags(pd.DataFrame(rows, dtype=object), weights=weights), rows, [1, 2, 3, 4])
    assert_holds(bags(pa.array(rows, pa.list_(pa.int64(), 2))), rows)
    assert_holds(jax.jit(bags)(ids(rows), weights=weights), rows, [1, 2, 3, 4])


@pytest.mark.parametrize("rows", [[], [[], []], [[None], [None, None]]])
def test_empty_batches_and_bags(rows):
    flat, lengths = [v for row in rows for v in row], [len(row) for row in rows]
    assert_holds(bags(rows), rows)
    assert_holds(bags(pa.array(rows)), rows)
    assert_holds(bags(flat, lengths, [1] * len(flat), pad_to=4), rows, [], size=4)
    assert_holds(jax.jit(bags)(ids(flat), np.array(lengths, np.int32)), rows)


def test_surplus_values_are_padding_if_they_are_missing():
    assert_holds(bags([1, 2, None], [2], [1, 2, 3]), [[1, 2]], [1, 2], size=3)


def test_padded_batches_share_one_compilation():
    traces = []

    @jax.jit
    def step(batch):
        traces.append(len(batch))
        return batch

    for rows in ([[1], [2]], [[], [1, 2, 3]]):
        assert_holds(step(bags(rows, pad_to=4)), rows, size=4)
    assert traces == [2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], [3, -1]), ValueError, "Bag 1 has the negative length -1"),
        (([1, 2], [1, 2]), ValueError, "sum to 3, but there are only 2 values"),
        (([1, 2], [2**32 + 2]), ValueError, "sum to 4294967298"),
        (([1, 2], [2**62] * 4 + [2]), ValueError, "sum to 18446744073709551618"),
        (([1, 2], [1]), ValueError, "some ids are in no bag"),
        (([1, 2], [1.5, 0.5]), TypeError, "integer lengths"),
        (([1, 2], [True, True]), TypeError, "integer lengths"),
        (([1, 2], [2, None]), TypeError, "integer lengths"),
        (([1, 2], 2), ValueError, "one length for each bag"),
        (([1, 2], np.fromiter([(1, 1)], object)), ValueError, "one length for each bag"),
        (([1], [1], np.array(["0.5"], object)), TypeError, "one real number"),
        (([[1, 2]], [2]), ValueError, r"flat run of ids, but got shape \(1, 2\)"),
        (([1, 2],), TypeError, "one list for each row, but row 0 is 1"),
        ((["a|b"],), TypeError, "split any delimited text"),
        ((pa.array([1, 2]),), TypeError, "Arrow array of int64"),
        ((7,), TypeError, "it is 7"),
        (([1, 2], [2], [1.0]), ValueError, "one weight for each value"),
        (([1, 2], [2], ["1", "2"]), TypeError, "real number"),
        (([1, 2], [2], [1.0, None]), ValueError, "weight of value 1 is nan"),
        (([1, 2], [2], np.ma.array([1, 2], mask=[0, 1])), ValueError, "weight of value 1 is nan"),
        (([1, 2], [2], [1e300, 1]), ValueError, "weight of value 0 is inf"),
        (([[1], [2, 3]], None, [[1, 2], [3]]), ValueError, "Bag 0 has 1 values but 2 weights"),
        (([[1], [2]], None, [[1]]), ValueError, "2 lists of values but 1 lists of weights"),
        (([[1], [2]], None, [1, 2]), TypeError, "`weights` to hold one list for each row"),
        (([1, 2], [2], None, 1), ValueError, "2 values, more than pad_to=1"),
        (([1, 2], [2], None, 4.0), TypeError, "Python int"),
        (([1, 2], [2], None, 2**31), ValueError, "at most"),
    ],
)
def test_bad_arguments_are_refused_on_the_host(arguments, error, message):
    with pytest.raises(error, match=message):
        bags(*arguments)


def test_raw_integers_inside_jit_are_refused():
    with pytest.raises(TypeError, match=r"truncates.*narrow=True"):
        jax.jit(bags)(np.array([1, 2], np.int32), np.array([2]))


def test_concrete_lengths_are_checked_inside_jit_too():
    with pytest.raises(ValueError, match="sum to 3"):
        jax.jit(lambda values: bags(values, [3]))(ids([1, 2]))
    assert_holds(jax.jit(lambda values: bags(values, [1]))(ids([1, 2])), [[1]], size=2)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_traced_lengths_are_cut_to_the_values(dtype, x64):
    rng = random.Random(1)
    values = [rng.choice([None, rng.getrandbits(64)]) for _ in range(200)]
    weights = list(range(1, 201))
    limits = np.iinfo(dtype if x64 else dtype.replace("64", "32"))
    pool = [0, 1, 7, 60, limits.min, limits.max, limits.max // 2 + 1, max(limits.min, -1)]
    make = jax.jit(lambda lengths: bags(values, lengths, weights, pad_to=203))
    for lengths in [[limits.max] * 5] + [rng.choices(pool, k=5) for _ in range(40)]:
        assert_holds(make(np.array(lengths, dtype)), cut(values, lengths), weights, size=203)


def test_traced_lengths_whose_clamped_sum_passes_32_bits():
    size = 2**16
    result = jax.jit(bags)(ids(np.arange(size)), np.full(size + 2, size, np.int32))
    assert_holds(result, [list(range(size))] + [[]] * (size + 1))


@pytest.mark.parametrize("trace_lengths", [False, True])
def test_weights_are_differentiable(trace_lengths):
    def loss(weights, lengths):
        return jnp.sum(bags([1, None, 3, None], lengths, weights, pad_to=6).weights ** 2)

    gradient = jax.jit(jax.grad(loss), static_argnums=() if trace_lengths else 1)
    assert gradient(jnp.array([1.0, jnp.nan, 3, 4]), (1, 2)).tolist() == [2, 0, 6, 0]


def test_nested_weights_may_hold_tracers():
    def make(w):
        return bags([[1], [2, 3]], weights=[[w[0]], w[1:]])

    assert_holds(jax.jit(make)(jnp.array([4.0, 5, 6])), [[1], [2, 3]], [4, 5, 6])


def test_stacked_bags_are_scanned_and_mapped_but_not_used_whole():
    batches = [bags(rows, pad_to=4) for rows in ([[1, 2], [None]], [[], [3, 4, 5]])]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)

    def totals(batch):
        check_bags(batch, "test")
        return jax.ops.segment_sum(batch.values.low, batch._arrays.bag_ids, len(batch))

    assert jax.vmap(totals)(stacked).tolist() == [[3, 0], [0, 12]]
    assert jax.lax.map(totals, stacked).tolist() == [[3, 0], [0, 12]]
    with pytest.raises(TypeError, match="one batch of bags"):
        totals(stacked)


def test_bags_can_be_made_under_vmap():
    made = jax.vmap(lambda lengths: bags([1, 2, 3], lengths))(jnp.array([[1, 2], [2, 0]]))
    assert_holds(jax.tree.map(lambda leaf: leaf[1], made), [[1, 2], []], size=3)


def test_bags_can_be_made_from_arrays_split_over_an_explicit_mesh():
    devices = jax.devices()[:2]
    mesh = jax.make_mesh(
        (len(devices),), ("data",), (jax.sharding.AxisType.Explicit,), devices=devices
    )
    arguments = (ids([BIG, None, -1, 5]), np.array([3, 0, 1, 0]), np.arange(1.0, 5))
    arguments = jax.device_put(arguments, jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        for make in (bags, jax.jit(bags)):
            assert_holds(make(*arguments), ROWS, [1, 2, 3, 4])


def test_bags_are_read_only():
    batch = bags(ROWS)
    for name in ("values", "lengths", "weights", "_bag_ids", "_counts"):
        with pytest.raises(AttributeError, match=name):
            setattr(batch, name, None)
    with pytest.raises(TypeError, match="dataclass"):
        dataclasses.replace(batch, lengths=batch.lengths)
    with pytest.raises(TypeError, match=r"made by jzch\.bags"):
        Bags(batch.values, batch.lengths)


def test_bags_pickle_for_data_loader_processes():
    assert_holds(pickle.loads(pickle.dumps(bags(ROWS))), ROWS)


def test_other_values_and_cast_leaves_are_refused():
    with pytest.raises(TypeError, match=r"jzch\.lookup needs bags, but got list"):
        check_bags([[1]], "jzch.lookup")
    batch = bags([[1]], weights=[[1]])
    halved = jax.tree.map(lambda x: x.astype("float16") if x.dtype == "float32" else x, batch)
    with pytest.raises(TypeError, match="`weights` has dtype float16"):
        check_bags(halved, "test")


def test_repr_and_leaf_names_are_readable():
    batch = bags([[3], []], weights=[[0.5], []])
    assert repr(batch) == "Bags(values=Ids([3], shape=(1,)), lengths=[1, 0], weights=[0.5])"
    names = jax.tree_util.tree_map_with_path(lambda path, _: jax.tree_util.keystr(path), batch)
    assert (names.values.low, names.lengths) == (".values.low", ".lengths")
