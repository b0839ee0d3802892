"""Adaptive eviction against exact fractions, and its place as the default."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from support.harness import UNIT_SGD, held, padded
from support.invariants import check_invariants
from support.oracle import adaptive_order

import jzch
from jzch import _backend
from jzch._base._format import HELD, LARGE_COUNT, ONE_TOUCH, TOUCH_MASK, UNKNOWN_COUNT, Slot

BATCH = 8
each_backend = pytest.mark.parametrize("backend", ["native", "jax"])


def small(**options):
    """One segment that fits in one window, so that the choice of victims is exact."""
    return jzch.Table.create(32, 2, segments=1, **options)


@jax.jit
def step(table, state, ids, now):
    grad = jzch.lookup_grad(table, ids, np.ones((BATCH, 2), np.float32))
    updates, state = UNIT_SGD.update(grad, state, table, now=now)
    return optax.apply_updates(table, updates), state


def in_row_order(table, history):
    """The window covers the whole segment, so it always starts at row 0."""
    rows = np.asarray(jzch.locate(table, padded(list(history), table.rows)))
    return {key: history[key] for _, key in sorted(zip(rows, history, strict=False))}


@pytest.mark.kernels
@pytest.mark.parametrize(("start", "pace"), [(1, 2), (1_700_000_000, 3600), (1, 2**32 // 150)])
def test_a_stream_loses_the_ids_that_the_oracle_names(rng, start, pace):
    table, history, now = small(eviction=jzch.evict.adaptive()), {}, start
    state = UNIT_SGD.init(table)
    for _ in range(150):
        keys, now = set((rng.zipf(1.1, BATCH) % 150).tolist()), now + int(rng.integers(pace))
        order = [k for k in adaptive_order(in_row_order(table, history), now) if k not in keys]
        for victim in order[: max(len(history.keys() | keys) - table.rows, 0)]:
            del history[victim]
        history |= {key: (now, history.get(key, (0, 0))[1] + 1) for key in keys}
        table, state = step(table, state, padded(list(keys), BATCH), np.uint32(now))
        assert held(table) == set(history)
    assert jzch.stats(table).evicted > 4 * table.rows
    assert max(count for _, count in history.values()) > 16
    check_invariants(table)


# The bits of a score, and the count that they stand for.
SCORES = [(n * ONE_TOUCH, n) for n in (*range(19), 2**22)]
SCORES += [(UNKNOWN_COUNT, 0), (UNKNOWN_COUNT + 3 * ONE_TOUCH, 3)]
SCORES += [(int(LARGE_COUNT), 2**23), (int(TOUCH_MASK), 2**31)]
NOW = 2**32 - 2


def aged(rng, quotient):
    """A full table whose rows' ages over their counts tie, or nearly, around `quotient`."""
    table = small()
    keys = np.arange(table.rows)
    table = jzch.insert(table, jzch.ids(keys), np.ones((len(keys), 2)), now=NOW)
    slots, history = np.array(table.slots), {}
    for slot in slots[0]:
        score, count = SCORES[rng.integers(len(SCORES))]
        age = min(quotient * min(max(count, 1), 16) + int(rng.integers(3)), NOW)
        slot[[Slot.STAMP, Slot.SCORE]] = NOW - age, score | int(HELD)
        history[int(slot[Slot.LOW])] = NOW - age, count
    return table.replace(slots=jax.numpy.asarray(slots)), history


@pytest.mark.kernels
@each_backend
def test_ties_and_extremes_of_age_and_count(rng, backend):
    insert, vectors = jax.jit(lambda *args: jzch.insert(*args, now=NOW)), np.ones((32, 2))
    for quotient in 0, 5, 2**24 + 1, 2**28 - 1, 2**32:
        table, history = aged(rng, quotient)
        for wanted in range(1, 33):
            with _backend.use(backend):
                after = insert(table, padded(range(100, 100 + wanted), 32), vectors)
            assert set(history) - held(after) == set(adaptive_order(history, NOW)[:wanted])


@pytest.mark.parametrize("quotient", [0, 2**28 - 1])
def test_a_table_that_shrinks_keeps_the_same_ids(rng, quotient):
    table, history = aged(rng, quotient)
    kept = held(jzch.resize(table, 10, evict=True)[0])
    favoured = dict(sorted(history.items(), key=lambda item: item[0] in kept))  # They win ties.
    assert kept == set(adaptive_order(favoured, NOW)[-10:])


def test_it_is_the_default():
    tables = [
        small(),
        jzch.TableConfig(32, 2),
        jzch.nnx.Embed(32, 2, rngs=nnx.Rngs(0)).table,
        jzch.nnx.EmbedBag(32, 2, rngs=nnx.Rngs(0)).table,
        jzch.linen.Embed(32, 2),
        jzch.linen.EmbedBag(32, 2),
    ]
    assert {table.eviction for table in tables} == {jzch.evict.adaptive()}


def trained_collection(of_a, steps):
    configs = {"a": jzch.TableConfig(32, 2, **of_a)}
    configs["b"] = jzch.TableConfig(32, 2, eviction=jzch.evict.lru())
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jzch.optim.adagrad(0.5), wrt=nnx.Param)
    for _ in range(steps):
        train(model, optimizer)
    return model, optimizer


@nnx.jit
def train(model, optimizer):
    batch = {"a": jzch.ids([1, 2]), "b": jzch.ids([2, 3])}
    loss = jzch.nnx.value_and_grad(lambda model: (sum(model(batch).values()) ** 2).sum())
    optimizer.update(model, loss(model)[1])


@pytest.mark.parametrize("stock", [False, True])
def test_a_checkpoint_of_one_lru_stack_opens_as_two_stacks(tmp_path, stock):
    old, new = trained_collection({"eviction": jzch.evict.lru()}, 2), trained_collection({}, 0)
    if stock:
        with ocp.StandardCheckpointer() as saver:
            saver.save(tmp_path / "saved", nnx.state(old))
    else:
        jzch.checkpoint.save(tmp_path / "saved", nnx.state(old))
    nnx.update(new, jzch.checkpoint.restore(tmp_path / "saved", nnx.state(new)))
    train(*old)
    train(*new)
    assert new[0].table("a").eviction == jzch.evict.adaptive()
    for name in "ab":
        np.testing.assert_equal(jzch.items(new[0].table(name)), jzch.items(old[0].table(name)))
