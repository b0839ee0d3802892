"""Features that are pooled at their tables' shards give what one device, and a dense twin, give."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support import clicks
from support.clicks import COLUMNS, KEYS, POOLED, TABLES, assert_same_tables, tables_of
from support.harness import HYPER, assert_close
from support.invariants import segment_of
from support.marks import slow_except
from support.meshes import ONE, Layout

import jzch

pytestmark = pytest.mark.usefixtures("uncached")

LAYOUTS = {
    "2": Layout((2,)),
    "3": Layout((3,)),
    "8-explicit": Layout((8,), explicit=True, ambient=True),
    "5-replicated-batch": Layout((5,), batch=None),
    "2x4-replicas": Layout((2, 4), "y", ("x", "y")),
    "2x2-replicas-inside": Layout((2, 2), "x", "x", explicit=True),
    "2x2-both-axes": Layout((2, 2), ("x", "y"), ("x", "y")),
    "2-unsharded-tables": Layout((2,), None),
}
WAYS = {"pooled": POOLED, "both": tuple(COLUMNS)}


def cases(*quick):
    every = [(layout, way) for layout in LAYOUTS for way in WAYS]
    return pytest.mark.parametrize("case", slow_except(quick, every), ids="-".join)


@functools.cache
def history():
    """Batches that fit the tables, and then those that make them evict and drop."""
    rng, few = np.random.default_rng(3), np.arange(50)
    roomy = [clicks.draw(rng, few, bags) for bags in ("even", "first", "last", "empty")]
    roomy += [clicks.draw(rng, few, missing=1), clicks.draw(rng, few[:1]), clicks.draw(rng, few)]
    embed, every = clicks.collection(ONE), np.arange(KEYS, dtype=np.uint64)
    # All of these are in a table's first segment, and so take the other way several rounds.
    crowded = {}
    for name, table in tables_of(embed, clicks.start(embed)[0]).items():
        segments = segment_of(table, every)
        crowded[name] = every[segments == segments.min()]
    full = [clicks.draw(rng, keys) for keys in [every[:900]] * 4 + [crowded] * 3 + [every]]
    return roomy, full


@functools.cache
def trained(layout, names):
    embed, outputs = clicks.collection(layout, names), []
    with layout.context():
        (params, state), step = clicks.start(embed), clicks.stepper(embed)
        for batch in (each for own in history() for each in own):
            features = layout.put(clicks.features_of(batch, names))
            params, state, vectors = step(params, state, features)
            outputs.append(jax.device_get(vectors))
    return tables_of(embed, params), outputs


@cases(("2", "both"), ("3", "pooled"), ("2x2-replicas-inside", "pooled"))
def test_training_matches_one_device_under_eviction_and_admission(case):
    layout, names = LAYOUTS[case[0]], WAYS[case[1]]
    (tables, outputs), (expected, wanted) = trained(layout, names), trained(ONE, names)
    assert all(jzch.stats(expected[name]).evicted for name in ("item", "query", "tag", "word"))
    assert jzch.stats(expected["item"]).dropped
    assert jzch.stats(expected["word"]).waiting
    jax.tree.map(assert_close, outputs, wanted)
    assert_same_tables(tables, expected)
    for array in jax.tree.leaves(tables):
        copies = {(str(s.index), np.asarray(s.data).tobytes()) for s in array.addressable_shards}
        assert len(copies) == len(dict(copies))


@pytest.mark.parametrize(
    "layout",
    [
        "3",
        pytest.param("2", marks=pytest.mark.slow),
        pytest.param("8-explicit", marks=pytest.mark.slow),
        pytest.param("2x2-replicas-inside", marks=[pytest.mark.slow, pytest.mark.kernels]),
    ],
)
def test_training_matches_a_dense_twin(layout):
    layout, roomy = LAYOUTS[layout], history()[0]
    configs = {name: dataclasses.replace(each, admission=None) for name, each in TABLES.items()}
    embed, ids = clicks.collection(layout, tables=configs), jzch.ids(np.arange(50))
    with layout.context():
        (params, state), step = clicks.start(embed), clicks.stepper(embed)
        dense = {n: np.asarray(jzch.lookup(t, ids)) for n, t in tables_of(embed, params).items()}
    rate, eps = HYPER["adagrad"].values()
    squares = jax.tree.map(np.zeros_like, dense)
    for batch in roomy:
        with layout.context():
            params, state, vectors = step(params, state, layout.put(clicks.features_of(batch)))
        wanted, back = jax.vjp(functools.partial(clicks.dense_vectors, batch=batch), dense)
        jax.tree.map(functools.partial(assert_close, tolerance=1e-4), vectors, wanted)
        (grads,) = back(jax.grad(clicks.loss_of)(wanted))
        squares = jax.tree.map(lambda total, g: total + g**2, squares, grads)
        dense = jax.tree.map(lambda w, g, s: w - rate * g / (s**0.5 + eps), dense, grads, squares)
    for name, table in tables_of(embed, params).items():
        keys, vectors = jzch.items(table)
        assert len(keys) > 40
        assert_close(vectors, np.asarray(dense[name])[keys], 1e-4)
