"""Every input form gives the ids that plain Python integers predict, with x64 off and on."""

import dataclasses
import datetime
import enum
import io
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

from jzch._inputs._id_inputs import ids
from jzch._inputs._ids import Ids, check_ids

SIGNED = [0, -1, 5, 5 + 2**32, 2**53 + 1, 2**63 - 1, -(2**63)]
UNSIGNED = [0, 5, 2**53 + 1, 2**63, 2**64 - 1]
GAPS = [2**53 + 1, None, -7, 2**63 - 1, None, -7]
TEXT = ["12", "", "žluťoučký 🐎", None, "12"]
GRID = [[2**53 + 1, -1], [None, None], [3, None]]


@pytest.fixture(autouse=True, params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


def reference(value):
    if isinstance(value, list):
        return [reference(item) for item in value]
    if isinstance(value, str):
        value = value.encode("utf-8")
    if isinstance(value, bytes):
        return xxhash.xxh3_64(value, seed=0).intdigest() if value else None
    return None if value is None else value % 2**64


def read(result):
    """The ids as nested lists of Python ints and None, from the leaves alone."""
    low, high, present = map(np.asarray, (result.low, result.high, result.present))
    assert (low.dtype, high.dtype, present.dtype) == (np.uint32, np.uint32, np.bool_)
    assert low.shape == high.shape == present.shape
    assert not low[~present].any()
    assert not high[~present].any()
    return np.where(present, high.astype(object) * 2**32 + low.astype(object), None).tolist()


class Colour(enum.IntEnum):
    RED = 3


FORMS = {
    "int": (2**64 - 1, -1),
    "none": (None, None),
    "str": ("abc", "abc"),
    "numpy scalar": (np.int8(-3), -3),
    "zero-dimensional": (np.array(2**40), 2**40),
    "signed list": (SIGNED, SIGNED),
    "both signs": (SIGNED + UNSIGNED, SIGNED + UNSIGNED),
    "big ints with gaps": ([*GAPS, 2**64 - 1], [*GAPS, 2**64 - 1]),
    "every missing": ([None, np.nan, pd.NA, "", b"", np.float32("nan")], [None] * 6),
    "mixed types": (
        [12, "12", 12.0, np.uint64(2**63 + 1), np.int8(-1), Colour.RED, bytearray(b"a")],
        [12, "12", 12, 2**63 + 1, -1, 3, b"a"],
    ),
    "big int beside a float": ([2**53 + 1, 2.0], [2**53 + 1, 2]),
    "nested": ([GRID, tuple(GRID)], [GRID, GRID]),
    "range": (range(-2, 2), [-2, -1, 0, 1]),
    "list of arrays": (
        [np.array([-1]), np.array([2**63 + 1], np.uint64), np.ma.array([1], mask=True), ["a"]],
        [[-1], [2**63 + 1], [None], ["a"]],
    ),
    "list of like arrays": ([[np.array(SIGNED)] * 2], [[SIGNED] * 2]),
    "text": (TEXT, TEXT),
    "bytes": ([b"\xff\x00", b"\x00", b""], [b"\xff\x00", b"\x00", None]),
    "big-endian": (np.array(SIGNED, ">i8"), SIGNED),
    "strided": (np.array([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
    "object": (np.array(GRID, object), GRID),
    "unicode": (np.array([["é", ""], ["abc", "a"]]), [["é", None], ["abc", "a"]]),
    "fixed bytes": (np.array([b"a", b"", b"abc"]), ["a", None, "abc"]),
    "StringDType": (np.array(TEXT, np.dtypes.StringDType(na_object=None)), TEXT),
    "masked": (np.ma.array([[1.5, 2.0]], mask=[[True, False]]), [[None, 2]]),
    "masked constant": ([np.ma.masked, 2**60], [None, 2**60]),
    "series": (pd.Series(SIGNED, index=range(7, 0, -1)), SIGNED),
    "index": (pd.Index(UNSIGNED, dtype="uint64"), UNSIGNED),
    "multi-index": (pd.MultiIndex.from_tuples([(2**60 + 1, "a")]), [[2**60 + 1, "a"]]),
    "nullable": (pd.Series(GAPS, dtype="Int64"), GAPS),
    "nullable unsigned": (pd.array([2**64 - 1, None], dtype="UInt64"), [-1, None]),
    "nullable float": (pd.Series([1, None], dtype="Float32"), [1, None]),
    "object series": (pd.Series(GAPS, dtype=object), GAPS),
    "text series": (pd.Series(TEXT), TEXT),
    "python strings": (pd.Series(TEXT, dtype="string[python]"), TEXT),
    "categorical": (pd.Series(GAPS, dtype="Int64").astype("category"), GAPS),
    "categorical text": (pd.Categorical(TEXT), TEXT),
    "unused category": (pd.Categorical([2.0, None], categories=[0.5, 2.0]), [2, None]),
    "no category used": (pd.Categorical([None], categories=["a"]), [None]),
    "arrow series": (pd.Series(GAPS, dtype="int64[pyarrow]"), GAPS),
    "frame": (
        pd.DataFrame(
            {
                "a": [-1, 2**53 + 1],
                "b": np.array([2**63 + 1, 0], np.uint64),
                "c": [np.nan, 4.0],
                "d": ["x", None],
            }
        ),
        [[-1, 2**63 + 1, None, "x"], [2**53 + 1, 0, 4, None]],
    ),
    "arrow": (pa.array(GAPS), GAPS),
    "arrow slice": (pa.array(GAPS)[1:4], GAPS[1:4]),
    "arrow unsigned": (pa.array([*UNSIGNED, None], pa.uint64()), [*UNSIGNED, None]),
    "arrow float": (pa.array([1.0, None, np.nan]), [1, None, None]),
    "arrow nulls": (pa.nulls(2), [None, None]),
    "arrow text": (pa.array(TEXT, pa.large_string()), TEXT),
    "arrow text view": (pa.array(TEXT, pa.string_view()), TEXT),
    "arrow fixed bytes": (pa.array([b"a\x00", None], pa.binary(2)), [b"a\x00", None]),
    "arrow scalar": (pa.scalar(2**60 + 1), 2**60 + 1),
    "arrow table": (
        pa.table({"a": [2**60 + 1, None], "b": ["x", ""]}),
        [[2**60 + 1, "x"], GRID[1]],
    ),
    "chunked": (pa.chunked_array([GAPS, [], SIGNED], pa.int64()), GAPS + SIGNED),
    "dictionary": (pa.array(GAPS).dictionary_encode(), GAPS),
    "null in dictionary": (pa.array(GAPS).dictionary_encode(null_encoding="encode"), GAPS),
    "chunked dictionaries": (
        pa.chunked_array([pa.array(t).dictionary_encode() for t in (TEXT, ["b", "12"])]),
        [*TEXT, "b", "12"],
    ),
    "fixed-size lists": (
        pa.array([[9, 9], GRID[0], None, GRID[2]], pa.list_(pa.int64(), 2))[1:],
        GRID,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_input_form_gives_exact_ids_that_survive_jit(form):
    values, expected = FORMS[form]
    result = ids(values)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(result))
    assert read(result) == reference(expected)
    assert read(jax.jit(lambda x: x)(result)) == reference(expected)


def test_random_mixtures_match_the_reference():
    rng = random.Random(0)
    for _ in range(50):
        pool = [None, rng.randrange(-(2**63), 0), rng.getrandbits(64), str(rng.random()), b"b"]
        values = rng.choices(rng.sample(pool, rng.randint(1, 5)), k=rng.randrange(20))
        assert read(ids(values)) == reference(values)


def test_text_hashes_to_the_xxh3_value():
    assert read(ids(["abc", b"abc"])) == [0x78AF5F94892F3950] * 2


@pytest.mark.parametrize(
    ("values", "shape"),
    [
        ([], (0,)),
        ([[], []], (2, 0)),
        (np.zeros((0, 3)), (0, 3)),
        (pd.Series([], dtype="category"), (0,)),
        (pd.DataFrame(index=[1, 2]), (2, 0)),
        (pa.chunked_array([], pa.list_(pa.int64(), 2)), (0, 2)),
    ],
)
def test_empty_inputs_keep_their_shape(values, shape):
    assert check_ids(ids(values), "test").shape == shape


def test_ids_do_not_change_when_the_source_is_reused():
    source = np.array([1, 2], np.uint64)
    result = ids(source)
    source[:] = 9
    assert read(result) == [1, 2]


def test_a_column_read_as_floats_gives_the_integers_or_an_error_with_a_fix_that_works():
    def column(value, **options):
        return pd.read_csv(io.StringIO(f"item,x\n{value},0\n,0\n"), **options)["item"]

    assert column(5 + 2**32).dtype == np.float64
    assert read(ids(column(5 + 2**32))) == [5 + 2**32, None]
    with pytest.raises(ValueError, match=r"2\*\*53.*empty cells.*Int64"):
        ids(column(2**60 + 1))
    assert read(ids(column(2**60 + 1, dtype="Int64"))) == [2**60 + 1, None]


@pytest.mark.parametrize("wrap", [np.asarray, list, lambda row: [row]])
@pytest.mark.parametrize(
    ("dtype", "digits"), [(np.float64, 53), (np.float32, 24), (np.float16, 11), (jnp.bfloat16, 8)]
)
def test_floats_are_accepted_only_where_they_are_exact(dtype, digits, wrap):
    integers = [2**digits - 1, 1 - 2**digits, 0]
    assert read(ids(wrap(np.array(integers, dtype))).reshape(-1)) == reference(integers)
    for sign in (1, -1):
        with pytest.raises(ValueError, match=rf"below 2\*\*{digits}"):
            ids(wrap(np.array([1, sign * 2**digits], dtype)))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (2**64, ValueError, "18446744073709551616 does not fit"),
        ([None, 1, -(2**63) - 1], ValueError, "-9223372036854775809 does not fit"),
        ([1, 2.5], ValueError, "2.5 is not a whole number"),
        (np.array([np.inf]), ValueError, "inf is not a whole number"),
        (pa.array([2.0**24, None], pa.float32()), ValueError, r"2\*\*24"),
        (pd.Series([2.0**24, None], dtype="Float32"), ValueError, r"2\*\*24"),
        ("\ud800", ValueError, "UTF-8"),
        ([1, True], TypeError, "bool True"),
        (np.array([False]), TypeError, "bool False"),
        (pd.Series([True, None], dtype="boolean"), TypeError, "bool"),
        (pa.array([True, None]), TypeError, "bool"),
        ([[1, 2], [3]], ValueError, "jzch.bags"),
        ([np.arange(2), np.arange(3)], ValueError, "jzch.bags"),
        ([[1, 2], 3], ValueError, "jzch.bags"),
        (pd.Series([[1], [2, 3]]), TypeError, "jzch.bags"),
        (pa.array([[1], [2, 3]]), TypeError, "jzch.bags"),
        ({1, 2}, TypeError, "type set"),
        ([1j], TypeError, "type complex"),
        ([datetime.date(2020, 1, 1)], TypeError, "type date"),
        ([np.array([1], "datetime64[ns]")], TypeError, "datetime64"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), TypeError, "datetime64"),
    ],
)
def test_values_that_are_not_ids_are_refused(values, error, message):
    with pytest.raises(error, match=message):
        ids(values)


@pytest.mark.parametrize("call", [ids, jax.jit(ids), lambda x: ids([x, x]), lambda x: ids(list(x))])
def test_narrow_jax_integers_are_refused(call):
    with pytest.raises(TypeError, match=r"int32.*truncates.*on the host.*narrow=True"):
        call(jnp.array([1, 2], jnp.int32))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_narrow_integers_that_opt_in_equal_the_host_ids(dtype):
    values = [int(np.iinfo(dtype).min), 0, 1, int(np.iinfo(dtype).max)]
    array = np.array(values, dtype)
    assert read(ids(array)) == reference(values)
    assert read(ids(jnp.asarray(array), narrow=True)) == reference(values)
    assert read(jax.jit(lambda x: ids([x], narrow=True))(array)) == [reference(values)]


@pytest.mark.parametrize(("values", "dtype"), [(SIGNED, np.int64), (UNSIGNED, np.uint64)])
def test_wide_integers_entering_jit_are_exact_or_refused(values, dtype, x64):
    if x64:
        assert read(jax.jit(ids)(np.array(values, dtype))) == reference(values)
    else:
        with pytest.raises(TypeError, match="truncates"):
            jax.jit(ids)(np.array(values, dtype))


def test_jax_floats_are_checked_when_concrete_and_refused_when_traced():
    assert read(ids(jnp.array([3.0, jnp.nan]))) == [3, None]
    with pytest.raises(TypeError, match="traced float32"):
        jax.jit(lambda x: ids(x, narrow=True))(jnp.ones(2, jnp.float32))


@pytest.mark.parametrize("raw", [np.arange(3), [1, 2], 7])
def test_raw_integers_in_place_of_ids_get_the_cause_and_the_fix(raw):
    def lookup(value):
        return check_ids(value, "jzch.lookup")

    for call in (lookup, jax.jit(lookup)):
        with pytest.raises(TypeError, match=r"jzch.lookup needs.*x64 off.*truncates.*jzch.ids\("):
            call(raw)


def test_ids_with_cast_or_mismatched_leaves_are_refused():
    good = ids([1, 2])
    assert check_ids(good, "test") is good
    with pytest.raises(TypeError, match="`low` has dtype float32"):
        check_ids(jax.tree.map(lambda x: x.astype(np.float32), good), "test")
    with pytest.raises(TypeError, match=r"`high` has shape \(1,\)"):
        check_ids(dataclasses.replace(good, high=good.high[:1]), "test")


def test_ids_are_indexed_reshaped_and_iterated_like_an_array():
    grid, expected = ids(GRID), np.array(reference(GRID), object)
    assert (grid.shape, grid.ndim, grid.size, len(grid)) == ((3, 2), 2, 6, 3)
    for index in (1, np.s_[::-1, 0], np.s_[..., None], [2, 0], grid.present, jnp.array([0, 0])):
        assert read(grid[index]) == expected[index].tolist()
    assert read(grid[0, 1]) == 2**64 - 1
    assert (
        read(grid.reshape(2, 3)) == read(grid.reshape((2, -1))) == expected.reshape(2, 3).tolist()
    )
    assert [read(row) for row in jax.device_put(grid)] == expected.tolist()
    assert read(jax.jit(lambda i: grid[i])(2)) == [3, None]
    assert grid.to_numpy().dtype == np.uint64
    assert grid.to_numpy().tolist() == [[2**53 + 1, 2**64 - 1], [0, 0], [3, 0]]
    with pytest.raises(TypeError, match="single id"):
        len(grid[0, 0])


def test_ids_are_stacked_scanned_and_mapped():
    rows = [ids(row) for row in GRID]
    assert ids(rows[0]) is rows[0]
    assert read(ids(rows)) == reference(GRID)
    assert read(jax.jit(lambda last: ids([*rows[:2], last]))(rows[2])) == reference(GRID)
    flipped = reference([row[::-1] for row in GRID])
    assert read(jax.lax.scan(lambda _, row: (None, row[::-1]), None, ids(rows))[1]) == flipped
    assert read(jax.vmap(lambda row: row[::-1])(ids(rows))) == flipped


@pytest.mark.parametrize("function", [np.asarray, np.stack, jnp.asarray, jnp.array, jnp.stack])
def test_array_functions_refuse_ids(function):
    for value in (ids([1, 2]), [ids([1, 2])] * 2, jax.device_put(ids([1, 2]))):
        with pytest.raises(TypeError, match="Ids"):
            function(value)


def test_leaves_are_named_and_may_be_anything_in_a_tree_map():
    names = jax.tree_util.tree_map_with_path(lambda path, _: path[0].name, ids([1]))
    assert isinstance(names, Ids)
    assert repr(names) == "Ids(low='low', high='high', present='present')"


def test_repr_shows_whole_ids_and_stays_short():
    assert repr(ids([2**40, None])) == "Ids([1099511627776, None], shape=(2,))"
    assert repr(ids(range(1000))) == "Ids([0, 1, 2, ..., 997, 998, 999], shape=(1000,))"
    assert repr(jax.eval_shape(lambda: ids([1, 2]))) == "Ids(shape=(2,))"


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False], indirect=True)
def test_pandas_and_arrow_are_not_needed():
    script = (
        "import sys; sys.modules['pandas'] = sys.modules['pyarrow'] = None; import numpy as np;"
        "from jzch import bags; print(bags([[1, None], None, np.array([2])]).values)"
    )
    root = Path(sys.modules["jzch"].__file__).parents[1]
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=False
    )
    assert result.stdout.strip() == "Ids([1, None, 2], shape=(3,))", result.stderr
