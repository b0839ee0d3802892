"""A gradient carries the rows that its lookup read. They save a search, and change no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import (
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    assert_matches,
    assert_same_bits,
    held,
    normal,
    oracle_for,
    random_keys,
)
from support.invariants import check_invariants

import jzch
from jzch._ops._hints import are_current
from jzch._ops._sparse_grad import with_parts

pytestmark = pytest.mark.kernels

TX = OPTIMIZERS["adam"]
SIZE = 48
update = jax.jit(apply, static_argnums=0)


@jax.jit
def differentiated(table, ids, cotangent):
    return jzch.value_and_grad(lambda t: jnp.vdot(jzch.lookup(t, ids), cotangent))(table)[1]


two_stage = jax.jit(jzch.lookup_grad)


def hints_of(grad):
    return np.concatenate([np.ravel(part.hints) for part in grad._parts])


def with_hints(grad, change):
    parts = tuple(part._replace(hints=change(part.hints)) for part in grad._parts)
    return with_parts(grad, parts)


def checked_update(table, state, grad, tx=TX):
    """Updates with the gradient as it is, and without its hints. All but the index must agree."""
    results = [update(tx, table, state, each) for each in (grad, with_hints(grad, lambda _: None))]
    assert_same_bits(*((each.replace(index=None), state) for each, state in results))
    return results[0]


def draw(rng, keys):
    """Ids with repeats and missing entries."""
    return [None if i == len(keys) else keys[i] for i in rng.integers(len(keys) + 1, size=SIZE)]


@pytest.mark.parametrize("gradient", [differentiated, two_stage])
def test_the_hints_are_the_rows_that_were_read(rng, gradient):
    keys = random_keys(rng, 20)
    table = jzch.insert(jzch.Table.create(64, 4), jzch.ids(keys[:12]), normal(rng, 12, 4))
    ids = jzch.ids(draw(rng, keys))
    hints = hints_of(gradient(table, ids, normal(rng, SIZE, 4)))
    np.testing.assert_array_equal(np.maximum(hints, -1), jzch.locate(table, ids))
    assert 0 < (hints >= 0).sum() < SIZE


def test_each_lookup_of_a_loss_has_its_own_hints(rng):
    keys = random_keys(rng, 20)
    table = jzch.insert(jzch.Table.create(64, 4), jzch.ids(keys), normal(rng, 20, 4))
    bags = jzch.bags([keys[:3], [], keys[5:9]], pad_to=12)
    ids = jzch.ids(keys[8:]).reshape(3, 4)

    def loss(table):
        scanned = jax.lax.map(functools.partial(jzch.lookup, table), ids)
        mapped = jax.vmap(functools.partial(jzch.lookup, table), in_axes=1)(ids)
        return jzch.lookup(table, bags).sum() + scanned.sum() + mapped.sum()

    rows = np.asarray(jzch.locate(table, ids))
    expected = [rows.ravel(), rows.T.ravel(), jzch.locate(table, bags.values)]
    grad = jax.jit(jzch.value_and_grad(loss))(table)[1]
    np.testing.assert_array_equal(np.maximum(hints_of(grad), -1), np.concatenate(expected))


def test_a_right_hint_is_used(rng):
    """With the index wiped, nothing else can lead the update to the rows."""
    ids, vectors = jzch.ids(random_keys(rng, SIZE)), normal(rng, SIZE, 4)
    table = jzch.insert(jzch.Table.create(64, 4), ids, vectors)
    grad = two_stage(table, ids, np.ones((SIZE, 4), np.float32))
    blind = table.replace(index=jnp.zeros_like(table.index))
    after, _ = update(UNIT_SGD, blind, UNIT_SGD.init(table), grad)
    np.testing.assert_array_equal(jzch.lookup(after.replace(index=table.index), ids), vectors - 1)


@pytest.mark.parametrize("gradient", [differentiated, two_stage])
def test_late_gradients_reach_their_ids_while_rows_change_hands(rng, gradient):
    keys = random_keys(rng, 120)
    table = jzch.Table.create(SIZE, 4, segments=1, init=jzch.init.normal(1.0))
    state, oracle, queue, stale = TX.init(table), oracle_for(table, keys, "adam"), [], 0
    for step in range(12):
        batch, cotangent = draw(rng, keys), normal(rng, SIZE, 4)
        queue.append((batch, cotangent, gradient(table, jzch.ids(batch), cotangent)))
        if step < 2:
            continue
        batch, cotangent, grad = queue.pop(0)
        hints = hints_of(grad)
        stale += np.sum((hints >= 0) & (hints != jzch.locate(table, jzch.ids(batch))))
        before = held(table)
        table, state = checked_update(table, state, grad)
        oracle.remove(before - held(table))
        oracle.update([[key] for key in batch], cotangent)
        assert_matches(table, oracle, state)
    check_invariants(table)
    assert stale > SIZE


def test_a_removed_id_does_not_update_its_old_row(rng):
    """An empty slot reads as the id 0, so that id is among them."""
    keys = [0, *random_keys(rng, SIZE - 1)]
    ids = jzch.ids(keys)
    table = jzch.insert(jzch.Table.create(128, 4), ids, normal(rng, SIZE, 4))
    grad = two_stage(table, ids, np.ones((SIZE, 4), np.float32))
    table = jzch.remove(table, ids)
    expected = jzch.lookup(table, ids) - 1
    table, _ = checked_update(table, UNIT_SGD.init(table), grad, UNIT_SGD)
    np.testing.assert_array_equal(jzch.lookup(table, ids, "zeros"), expected)
    check_invariants(table)


GARBAGE = {
    "any-word": lambda rng, hints, rows: rng.integers(-(2**31), 2**31, hints.shape, np.int32),
    "any-row": lambda rng, hints, rows: rng.integers(rows, size=hints.shape, dtype=np.int32),
    "edges": lambda rng, hints, rows: np.resize(
        np.int32([-(2**31), -2, 0, rows - 1, rows, 2**31 - 1]), hints.shape
    ),
    "shuffled": lambda rng, hints, rows: rng.permutation(hints),
    "half-right": lambda rng, hints, rows: (
        hints + rng.integers(2, size=hints.shape, dtype=np.int32)
    ),
}


@pytest.mark.parametrize("garbage", GARBAGE.values(), ids=GARBAGE)
def test_garbage_changes_no_result(rng, garbage):
    keys = [0, *random_keys(rng, 40)]
    table = jzch.Table.create(64, 4, segments=3, init=jzch.init.normal(1.0))
    state, oracle = TX.init(table), oracle_for(table, keys, "adam")
    for _ in range(3):
        batch, cotangent = draw(rng, keys), normal(rng, SIZE, 4)
        grad = two_stage(table, jzch.ids(batch), cotangent)
        grad = with_hints(grad, functools.partial(garbage, rng, rows=table.rows))
        table, state = checked_update(table, state, grad)
        oracle.update([[key] for key in batch], cotangent)
    assert_matches(table, oracle, state)


def test_the_same_id_in_another_table_of_the_stack_is_not_its_row(rng):
    config = jzch.TableConfig(64, 4)
    tables = jzch.nnx.EmbedCollection({"a": config, "b": config}, rngs=nnx.Rngs(0))
    ids, vectors = jzch.ids(random_keys(rng, SIZE)), normal(rng, 2, SIZE, 4)
    for name, each in zip("ab", vectors, strict=True):
        tables.set_table(name, jzch.insert(tables.table(name), ids, each))
    table, others = tables.table("a"), jzch.locate(tables.table("b"), ids)
    grad = two_stage(table, ids, np.ones((SIZE, 4), np.float32))
    grad = with_hints(grad, lambda hints: others.reshape(hints.shape))
    tables.set_table("a", checked_update(table, UNIT_SGD.init(table), grad, UNIT_SGD)[0])
    found = tables({"a": ids, "b": ids})
    np.testing.assert_array_equal([found["a"], found["b"]], [vectors[0] - 1, vectors[1]])


def test_gradients_with_and_without_hints_add_up(rng):
    ids, vectors = jzch.ids(random_keys(rng, SIZE)), normal(rng, SIZE, 4)
    table = jzch.insert(jzch.Table.create(64, 4), ids, vectors)
    grad = two_stage(table, ids, np.ones((SIZE, 4), np.float32))
    total = jzch.accumulate([with_hints(grad, lambda _: None), grad])
    table, _ = update(UNIT_SGD, table, UNIT_SGD.init(table), total)
    np.testing.assert_array_equal(jzch.lookup(table, ids), vectors - 2)


def test_a_gradient_has_one_structure_however_it_was_made(rng):
    """So one made outside jit can be the first carry of a scan."""
    table, ids, cotangent = jzch.Table.create(64, 4), jzch.ids([1, 2]), normal(rng, 2, 4)
    made = [make(table, ids, cotangent) for make in (jzch.lookup_grad, two_stage, differentiated)]
    types = [jax.tree.map(lambda leaf: str(jax.typeof(leaf)), grad) for grad in made]
    assert len({str(jax.tree.flatten(each)) for each in types}) == 1


def filled_with(keys):
    """A table whose rows are in the order of the keys."""
    table = jzch.Table.create(SIZE, 4, segments=1, init=jzch.init.zeros())
    for key in keys:
        table = jzch.insert(table, jzch.ids([key]), np.full((1, 4), key))
    return table


@pytest.mark.parametrize("gradient", [differentiated.__wrapped__, jzch.lookup_grad])
@pytest.mark.parametrize("source", ["a fork", "before an edit"])
def test_within_one_jit_only_the_table_that_was_read_trusts_the_hints(gradient, source):
    """The forks have equal counts, and the same ids in other rows."""
    ids, ones = jzch.ids([1, 2, 3]), np.ones((3, 4), np.float32)

    @jax.jit
    def step(table, fork, state, ids):
        grad = gradient(fork if source == "a fork" else table, ids, ones)
        if source == "before an edit":
            table = jzch.insert(jzch.remove(table, ids[:1]), jzch.ids([9]), 9 * ones[:1])
        return update(UNIT_SGD, table, state, grad)[0], apply(UNIT_SGD, table, state, grad)[0]

    table = filled_with([1, 2, 3])
    for after in step(table, filled_with([3, 1, 2]), UNIT_SGD.init(table), ids):
        keys, vectors = jzch.items(after)
        expected = {1: 0, 2: 1, 3: 2} if source == "a fork" else {1: -1, 2: 1, 3: 2, 9: 9}
        assert dict(zip(keys.tolist(), vectors[:, 0].tolist(), strict=True)) == expected


@pytest.mark.parametrize("gradient", [differentiated.__wrapped__, jzch.lookup_grad])
def test_hints_are_current_until_the_ids_the_hints_or_the_table_change(gradient):
    @jax.jit
    def check(table, ids):
        grad = gradient(table, ids, np.ones((3, 4), np.float32))
        (part,) = (2 * grad)._parts
        assert are_current([part], table.slots)
        assert not are_current([part], jzch.remove(table, ids).slots)
        assert not are_current([part, part._replace(hints=part.hints + 1)], table.slots)
        others = part.batch._replace(low=part.batch.low + 1)
        assert not are_current([part._replace(batch=others)], table.slots)

    check.trace(filled_with([1]), jzch.ids([1, 2, 3]))
