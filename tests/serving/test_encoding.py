"""The records that devices encode have the bits of NumPy's, by every route that a table takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.frozen_reference import awkward, reference
from support.harness import random_keys
from support.marks import slow_except
from support.meshes import LAYOUTS, ONE
from support.served import DTYPES, filled

import jzch
from jzch._base._contract import Coding
from jzch._ops import _stream
from jzch.serving import _encoder, _encoding, freeze
from jzch.serving._source import storage_named

PLACES = "host", "device", "committed", "2x4-explicit-both-axes", "2x4-replicas", "1"


def assert_encodes(dtype, vectors):
    ids = np.arange(len(vectors), dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)
    coding = Coding(storage_named(dtype), vectors.shape[1], vectors.dtype != np.float32)
    records = _encoder.records_of(coding, ids[:, None].view(np.uint32), vectors)
    expected, fits = reference(dtype, ids, vectors)
    np.testing.assert_array_equal(records[fits], expected[fits])
    finite = np.isfinite(vectors[~fits].astype(np.float32)).all(1)
    faults = np.where(finite, _encoding.TOO_LARGE, _encoding.NOT_FINITE)
    np.testing.assert_array_equal(records[~fits, _encoding.FAULT_WORD], faults)
    assert (records[fits, _encoding.FAULT_WORD] < _encoding.TOO_LARGE).all()


@pytest.mark.kernels
@pytest.mark.parametrize("features", slow_except([7], [1, 2, 7, 64]))
@pytest.mark.parametrize("source", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_vectors_get_the_bits_of_numpy(rng, dtype, source, features):
    with np.errstate(all="ignore"):
        assert_encodes(dtype, awkward(rng, 2000, features).astype(jnp.dtype(source)))


@pytest.mark.parametrize("error", [-4, 4])
def test_the_codes_do_not_need_an_exact_division(rng, error):
    """A GPU's quotient may be off in its last bits."""

    class Dividend:
        def __init__(self, value):
            self.value = value

        def __truediv__(self, other):
            return self.value / other * np.float32(1 + error * 2.0**-23)

        def __sub__(self, other):
            return self.value - other

    scale = rng.uniform(1, 2, 50_000).astype(np.float32)
    halves = (rng.integers(511, size=len(scale)) / 2 * scale).astype(np.float32)
    values = (halves.view(np.int32) + rng.integers(-2, 3, len(scale)) * (halves > 0)).astype("i4")
    values = values.view(np.float32)
    codes = jax.jit(lambda a, b: _encoding._nearest_quotient(Dividend(a), b, 255))(values, scale)
    np.testing.assert_array_equal(codes, np.rint(values / scale))


@pytest.fixture(params=slow_except(PLACES[:4], PLACES))
def place(request, monkeypatch):
    """What makes a table that is read in this way, in several blocks."""
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda _: request.param == "host")
    layout = LAYOUTS.get(request.param, ONE)

    def table_of(keys, vectors):
        table = layout.create(2 * len(keys), dtype=vectors.dtype)
        full = jax.tree.map(np.array, jzch.insert(table, jzch.ids(keys), np.zeros(vectors.shape)))
        ids = full.slots[..., :2].copy().view(np.uint64)[..., 0]
        held = np.isin(ids, keys)
        full.weights[~held] = np.nan  # A free row's is never looked at.
        full.weights[held] = vectors[np.searchsorted(keys, ids[held])]
        if request.param in ("host", "device"):
            return jax.device_put(full)
        return jax.device_put(full, jax.tree.map(lambda array: array.sharding, table))

    return table_of


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "source"), [("int8", "float32"), ("float32", "bfloat16")])
def test_every_route_gives_the_same_table(rng, place, tmp_path, dtype, source):
    keys = np.unique(np.array(random_keys(rng, 700), np.uint64))
    keys = keys[keys > 0]
    with np.errstate(all="ignore"):
        vectors = awkward(rng, 60, 4).astype(jnp.dtype(source))
    vectors = vectors[reference(dtype, np.zeros(len(vectors), np.uint64), vectors)[1]]
    vectors = rng.permutation(vectors)[: len(keys)]
    table = place(keys, vectors)
    with jax.transfer_guard_device_to_host("disallow"):
        frozen = freeze(table, dtype)
    assert not any(array.committed for array in jax.tree.leaves(frozen))
    rows = np.asarray(jzch.locate(frozen, jzch.ids(keys)))
    assert sorted(rows) == [*range(frozen.records.shape[1])]
    expected, _ = reference(dtype, keys, vectors)
    np.testing.assert_array_equal(np.asarray(frozen.records)[0, rows], expected)
    with jzch.serving.Publisher(tmp_path, dtype) as publisher:
        publisher.publish(table)
    (file,) = tmp_path.glob("version-*")
    jax.tree.map(np.testing.assert_array_equal, jzch.serving.load(file), frozen)


@pytest.mark.kernels
@pytest.mark.parametrize(("value", "text"), [(np.nan, "a NaN"), (3e38, "numbers too large")])
def test_every_route_names_the_id_that_it_cannot_store(place, tmp_path, value, text):
    keys, vectors = np.arange(1, 701, dtype=np.uint64), np.ones((700, 4), np.float32)
    vectors[41, 1:3] = value, -value
    table = place(keys, vectors)
    with jzch.serving.Publisher(tmp_path, "int8") as publisher:
        for call in freeze, publisher.publish:
            with pytest.raises(ValueError, match=rf"has {text}.* of id 42\."):
                call(table)


def test_an_empty_table_on_a_device(monkeypatch):
    table = jzch.Table.create(100, 4)
    expected = freeze(table)
    monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda _: False)
    jax.tree.map(np.testing.assert_array_equal, freeze(table), expected)


def test_tables_of_other_sizes_need_no_new_program(rng):
    tables = [filled(rng, count)[0] for count in (10, 300, 700)]
    freeze(tables[0])
    programs = _encoder._encode._cache_size()
    for table in tables:
        freeze(table)
    assert _encoder._encode._cache_size() == programs


def test_ids_out_of_their_segments_are_refused(rng):
    table, *_ = filled(rng, segments=4)
    with pytest.raises(ValueError, match="damaged"):
        freeze(table.replace(slots=table.slots[::-1]))
