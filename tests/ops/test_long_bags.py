"""A long bag is summed in chunks, and padding is no part of any bag."""

import numpy as np
import pytest
from flax import nnx
from support.harness import assert_close, normal

import jzch

pytestmark = pytest.mark.kernels

CHUNK = 256
IDS = 50


def filled(rng, table):
    vectors = normal(rng, IDS, table.features)
    return jzch.insert(table, jzch.ids(np.arange(IDS)), vectors), vectors


def chunked_sum(terms, present):
    """In float32: each chunk in order, and then the chunks, from the first present entry."""
    terms = np.where(present[:, None], terms, np.float32(0))[np.argmax([*present, True]) :]
    total = np.zeros(terms.shape[1], np.float32)
    for first in range(0, len(terms), CHUNK):
        total += np.cumsum(terms[first : first + CHUNK], axis=0, dtype=np.float32)[-1]
    return total


@pytest.mark.parametrize("features", [3, 16, 132])
def test_jagged_bags_are_summed_in_chunks_to_the_bit(rng, features):
    table, vectors = filled(rng, jzch.Table.create(64, features))
    lengths = np.array([255, 0, 256, 257, 1, 1500, 512, 513, 3, 700])
    keys, weights = rng.integers(IDS, size=lengths.sum()), normal(rng, lengths.sum())
    present = rng.random(len(keys)) > 0.1
    present[769:900] = present[1100:1700] = present[-700:] = False  # A start, a chunk, a bag.
    bags = jzch.bags(np.ma.masked_array(keys, ~present), lengths, weights, pad_to=4500)
    cuts = np.cumsum(lengths)[:-1]
    terms = np.split(weights[:, None] * vectors[keys], cuts)
    expected = list(map(chunked_sum, terms, np.split(present, cuts)))
    np.testing.assert_array_equal(jzch.lookup(table, bags), expected)


@pytest.mark.parametrize("length", [256, 257, 900])
def test_equal_bags_are_too(rng, length):
    table, vectors = filled(rng, jzch.Table.create(64, 8))
    keys = rng.integers(IDS, size=(4, length))
    present = np.arange(length) >= np.array([[0], [1], [length - 100], [length]])
    sums = jzch.lookup(table, jzch.ids(np.ma.masked_array(keys, ~present)), combiner="sum")
    np.testing.assert_array_equal(sums, list(map(chunked_sum, vectors[keys], present)))


def test_a_chunk_of_unseen_ids_adds_nothing(rng):
    table, vectors = filled(rng, jzch.Table.create(64, 8))
    keys = np.concatenate([np.full(300, IDS), rng.integers(IDS, size=300), np.full(300, IDS)])
    terms = np.vstack([vectors, np.zeros((1, 8), np.float32)])[keys]
    sums = jzch.lookup(table, jzch.bags([keys, keys[:300]]), "zeros")
    np.testing.assert_array_equal(sums, [chunked_sum(terms, keys >= 0), np.zeros(8)])


def test_the_padding_of_one_feature_moves_no_bit_of_the_next(rng):
    features = dict.fromkeys("ab", "item")
    tables = jzch.nnx.EmbedCollection({"item": jzch.TableConfig(64, 8)}, features, rngs=nnx.Rngs(0))
    table, vectors = filled(rng, tables.table("item"))
    tables.set_table("item", table)
    keys = {name: [rng.integers(IDS, size=n) for n in (600, 0, 40)] for name in features}
    for pad_to in (640, 741, 20_640):
        found = tables({name: jzch.bags(bags, pad_to=pad_to) for name, bags in keys.items()})
        for name, bags in keys.items():
            expected = [chunked_sum(vectors[bag], bag >= 0) for bag in bags]
            np.testing.assert_array_equal(found[name], expected)


def test_the_mean_of_a_very_long_bag_keeps_its_precision():
    """Summed in one run, it would be off by a part in a thousand."""
    table = jzch.insert(jzch.Table.create(8, 1), jzch.ids([7]), [[0.1]])
    mean = jzch.lookup(table, jzch.bags(np.full(2**17, 7), [2**17]), combiner="mean")
    assert_close(mean, [[0.1]], 1e-5)
