"""Bags are sliced, split and joined as lists of lists are, and a cut of their leaves shows."""

import jax
import numpy as np
import pytest
from support.harness import as_bags, assert_close, random_bags, random_keys
from support.meshes import each_layout

import jzch

anywhere = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["host", "jit"])


@pytest.fixture(scope="module")
def table():
    return jzch.Table.create(16, 3)


@pytest.fixture
def lists(rng):
    """Eight bags, and their weights."""
    rows = random_bags(rng, random_keys(rng, 6), 8, 4)
    return rows, [rng.uniform(1, 2, len(row)).tolist() for row in rows]


def means(table, rows, weights):
    def mean(row, scales):
        vectors = np.asarray(jzch.lookup(table, jzch.ids(row)))
        return np.array(scales) @ vectors / max(len(row) - row.count(None), 1)

    return np.reshape(list(map(mean, rows, weights)), (-1, table.features))


def pooled(table, bags):
    return jzch.lookup(table, bags, combiner="mean")


def with_inner_padding(rows, weights):
    halves = [as_bags(rows[i : i + 4], 16, weights[i : i + 4]) for i in (0, 4)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *halves)


@anywhere
@pytest.mark.parametrize(
    "index", [np.s_[3:6], np.s_[::-3], np.s_[5:5], np.array([7, 7, 7, 0, -4]), np.arange(8) % 3 > 0]
)
@pytest.mark.slow
def test_indexing(table, lists, run, index):
    taken = run(lambda bags: bags[index])(with_inner_padding(*lists))
    assert_close(pooled(table, taken), means(table, *lists)[index])


@anywhere
@pytest.mark.parametrize("n", [1, 2, 8])
def test_split(table, lists, run, n):
    stacked = run(lambda bags: bags.split(n))(with_inner_padding(*lists))
    each = jax.vmap(lambda bags: pooled(table, bags))(stacked)
    assert_close(each, means(table, *lists).reshape(n, -1, 3))
    assert_close(pooled(table, stacked[-1]), each[-1])


@each_layout("4-set-mesh", "8-explicit-set-mesh")
@pytest.mark.slow
def test_bags_that_are_split_over_a_mesh(layout, lists):
    with layout.context():
        table = jzch.Table.create(16, 3)
        second = jax.jit(lambda table, bags: pooled(table, bags.split(2)[1]))
        found = second(table, layout.put(with_inner_padding(*lists)))
    assert_close(found, means(jax.device_get(table), *lists)[4:])


@anywhere
def test_concatenate_joins_any_sizes_and_weighs_unweighted_bags_by_one(table, lists, run):
    rows, weights = lists
    weights[:3] = [[1.0] * len(row) for row in rows[:3]]
    joined = run(jzch.concatenate)([as_bags(rows[:3], 7), as_bags(rows[3:], 23, weights[3:])])
    assert_close(pooled(table, joined), means(table, rows, weights))
    again = jax.jit(jzch.bags)(joined.values, joined.lengths, joined.weights)
    assert_close(pooled(table, again), means(table, rows, weights))


def test_bags_are_padded_anew(table, lists):
    again = jzch.bags(with_inner_padding(*lists)[2:], pad_to=50)
    assert again.values.size == 50
    assert_close(pooled(table, again), means(table, *lists)[2:])


def test_a_run_that_does_not_fit_is_an_error_or_nan(table):
    bags = jzch.bags([[1], [2], [3, 4], [5]])
    with pytest.raises(ValueError, match="more than pad_to=2"):
        bags.split(2, pad_to=2)
    with pytest.raises(ValueError, match="4 bags cannot be split into 3"):
        bags.split(3)
    stacked = jax.jit(lambda bags: bags.split(2, pad_to=2))(bags)
    assert_close(pooled(table, stacked[0]), pooled(table, bags)[:2])
    assert np.isnan(pooled(table, stacked[1])).all()


@pytest.mark.parametrize("combiner", ["sum", "mean"])
@pytest.mark.slow
def test_a_cut_of_each_leaf_is_an_error_or_nan_or_right(table, combiner, rng):
    def halves(bags):
        return jax.tree.map(lambda leaf: leaf.reshape(2, -1), bags)

    def look(bags):
        return jzch.lookup(table, bags, combiner=combiner)

    in_turn, outcomes = jax.jit(lambda bags: jax.lax.map(look, halves(bags))), set()
    for _ in range(200):
        lengths = rng.multinomial(rng.integers(6, 9), [0.25] * 4)
        bags = jzch.bags(np.arange(lengths.sum()), lengths, pad_to=8)
        for n, half in enumerate(np.asarray(in_turn(bags))):
            outcomes.add(broken := bool(np.isnan(half).all()))
            if broken:
                with pytest.raises(ValueError, match=r"bags\.split\(n\)"):
                    look(halves(bags)[n])
            else:
                assert_close(half, look(bags)[2 * n : 2 * n + 2])
    assert outcomes == {False, True}


@pytest.mark.parametrize("cut", [lambda a: a[::2], lambda a: np.roll(a, 1), lambda a: a.repeat(2)])
def test_a_cut_of_bags_of_one_length_shows_too(table, cut):
    bags = jax.tree.map(cut, jzch.bags([[1, 2], [3, 4], [5, 6], [7, 0]]))
    with pytest.raises(ValueError, match=r"bags\.split\(n\)"):
        pooled(table, bags)
    assert np.isnan(jax.jit(pooled)(table, bags)).all()


def test_a_bag_too_long_for_a_checksum_keeps_its_count():
    bags = jzch.bags(np.arange(2**16 + 3), [2**15 - 1, 2**15, 4])
    table = jzch.Table.create(8, 1, init=jzch.init.uniform(1.0, 1.0))
    assert pooled(table, bags).tolist() == pooled(table, bags[::-1]).tolist() == [[1]] * 3
