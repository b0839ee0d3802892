"""Short histories of tables that reach every corner of the kernels, to compare backends on.

Run as a script, this file saves the results of the named scenarios to the path that it is given.
"""

import functools
import itertools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzch
from jzch import _backend
from jzch._base._contract import Batch, Control, Part, Policies, TableAndState, TableArrays, Write
from jzch._base._format import Operation, Phase, Policy
from support.harness import (
    OPTIMIZERS,
    apply,
    assert_close,
    assert_same_bits,
    normal,
    state_of,
)
from support.invariants import HEAD, check_invariants, hash_of

TILE = 256
LAYOUTS = [[3, 0, 3, 3, 1], [2, 3, 2, 2, 1]]  # Segments, first, run, stride, seed.
F32, BF16 = jnp.float32, jnp.bfloat16
RULES = OPTIMIZERS | {
    "per_row": jzch.optim.per_row(optax.scale_by_rss(0.1)),
    "capped": jzch.optim.rowwise_adagrad(0.1, 1e-3, weight_decay=0.1, decay="l2", max_norm=0.5),
}


class Results:
    """What must be `exact` on every backend, and what must be `close`, with its tolerance."""

    def __init__(self):
        self.exact, self.close = {}, {}

    def add_table(self, when, table):
        check_invariants(table)
        heads, free = np.asarray(table.heads), np.asarray(table.free)
        stacked = np.arange(free.shape[1]) < heads[:, HEAD["vacant"], None]
        self.exact[f"{when}: heads"] = heads
        self.exact[f"{when}: slots"] = np.asarray(table.slots)
        self.exact[f"{when}: sketch"] = np.asarray(table.sketch)
        self.exact[f"{when}: free stacks"] = free[stacked]
        self.add_close(f"{when}: weights", table.weights, table.dtype)

    def add_close(self, name, values, dtype=F32):
        self.close[name] = np.asarray(values, np.float64), 2e-5 if dtype == F32 else 2**-7


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(rule, combiner, table, state, batch, cotangent):
    pooled = jzch.lookup(table, batch, dtype=F32, combiner=combiner)
    grad = jzch.lookup_grad(table, batch, cotangent, combiner)
    return pooled, jzch.optim.global_norm(grad), *apply(RULES[rule], table, state, grad)


def train(results, rng, rule, table, batches, combiner=None):
    """`batches` are pairs of ids and their number of bags. Returns the table's statistics."""
    state = jax.jit(RULES[rule].init)(table)
    for i, (batch, count) in enumerate(batches):
        cotangent = normal(rng, count, table.features)
        pooled, norm, table, state = step(rule, combiner, table, state, batch, cotangent)
        results.add_close(f"step {i}: pooled", pooled, table.dtype)
        results.add_close(f"step {i}: norm", norm)
        results.add_table(f"step {i}", table)
    if rule != "sgd":
        columns = state_of(rule, state, slice(None))
        parts = np.split(columns, [1, 2] if rule == "adagradw" else [table.features], axis=1)
        for i, part in enumerate(parts):
            results.add_close(f"state {i}", part, table.dtype)
    return jzch.stats(table)


def spread(keys):
    """Spreads small keys over both 32-bit words of an id."""
    return np.asarray(keys, np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def jagged(results, rng, rule, features, dtype):
    """Weighted bags, from empty to longer than a warp, with missing ids, until the table evicts."""

    def batch():
        lengths = rng.permutation([0, 0, 0, 1, 1, 2, 3, 4, 5, 8, 31, 32, 33])
        keys = spread(rng.integers(160, size=lengths.sum())).tolist()
        keys = [None if rng.random() < 0.1 else key for key in keys]
        return jzch.bags(keys, lengths, weights=normal(rng, len(keys)), pad_to=128), len(lengths)

    table = jzch.Table.create(48, features, dtype, jzch.init.normal(0.1), segments=2)
    assert train(results, rng, rule, table, [batch() for _ in range(3)], "mean").evicted > 0


def hot(results, rng, features):
    """Runs of equal ids that start and end just before, on and after the edges of tiles."""
    table = jzch.Table.create(128, features, segments=1)
    lengths = []
    for offset, length in itertools.product(
        [0, 1, TILE - 1], [63, 64, 65, 128, 255, 256, 257, 513]
    ):
        lengths += [(offset - sum(lengths)) % TILE, length]
    lengths += [5 * TILE + 3, 300, 257, 257]
    keys = spread(range(len(lengths)))
    # Runs are in order of row, and the first step gives out rows in order of hash.
    entries = np.repeat(keys[np.argsort(hash_of(table, keys))], lengths)
    with_missing = rng.permutation(entries).tolist()
    with_missing[::50] = [None] * len(with_missing[::50])
    batches = [
        rng.permutation(entries),
        rng.permutation(entries),
        with_missing,
        np.full_like(entries, 7),
    ]
    train(results, rng, "sgd", table, [(jzch.ids(each), len(entries)) for each in batches])


def long_bags(results, rng, features, dtype):
    """Bags that start and end around the edges of tiles, between padding, and equal long ones.

    Their sums are made in one order, so they must be the same to the bit.
    """
    table = jzch.Table.create(64, features, dtype, jzch.init.normal(0.1), segments=2)
    table = jzch.insert(table, jzch.ids(spread(range(40))), normal(rng, 40, features))

    def keys(*shape):
        return np.ma.masked_array(spread(rng.integers(44, size=shape)), rng.random(shape) < 0.1)

    lengths = []
    for offset, length in itertools.product([0, 1, TILE - 1], [256, 257, 513]):
        lengths += [(offset - sum(lengths)) % TILE, length]
    size = sum(lengths)
    halves = [jzch.bags(keys(size), lengths, normal(rng, size), size + n) for n in (0, 700, 700)]
    batches = {
        "jagged": halves[0],
        "padded": jax.tree.map(lambda *each: np.concatenate(each), *halves[1:]),
        "equal": jzch.ids(keys(3, 2 * TILE + 9)),
    }
    for (name, batch), unseen in itertools.product(batches.items(), ["init", "zeros"]):
        sums = jzch.lookup(table, batch, unseen, F32, combiner="sum")
        # Adding 0 turns -0.0 into 0.0.
        results.exact[f"{name} {unseen}"] = np.asarray(sums) + np.float32(0)


def crowded(results, rng, segments, eviction):
    """Windows of several tiles, in which most rows tie, and steps with more ids than rows."""
    table = jzch.Table.create(1100, 2, eviction=eviction, segments=segments)
    batches = [
        (jzch.ids(spread(first + rng.integers(count, size=(1000, 2)))), 1000)
        for first, count in [(0, 900), (500, 900), (0, 300), (1300, 400), (0, 10**6), (0, 200)]
    ]
    stats = train(results, rng, "rowwise_adagrad", table, batches, "sum")
    assert stats.dropped > 0
    assert (stats.evicted > 0) == (eviction is not None)


def selective(results, rng, eviction, admission):
    """Ids of uneven popularity, so that counts differ, the sketch decays and few rows are idle."""
    table = jzch.Table.create(600, 2, eviction=eviction, admission=admission, segments=2)
    keys = (spread(rng.integers(1, 40, 600) * rng.integers(1, 200, 600)) for _ in range(12))
    stats = train(results, rng, "sgd", table, [(jzch.ids(each), 600) for each in keys])
    assert min(stats.evicted, stats.waiting) > 0


def mixed_clocks(results, rng, eviction):
    """Ticks and a caller's times in turn, with more ids than rows."""
    table = jzch.Table.create(300, 2, eviction=eviction, segments=2)
    insert = jax.jit(jzch.insert)
    for i, now in enumerate([None, None, 5000, None, 4000, None, None, 9000]):
        ids = jzch.ids(spread(rng.integers(900, size=200)))
        table = insert(table, ids, normal(rng, 200, 2), now=now)
        results.add_table(f"edit {i}", table)
    assert jzch.stats(table).dropped > 0


def many_segments(results, rng):
    """More segments than a block has threads, most of them empty."""
    table = jzch.Table.create(600, 4, segments=300)
    batches = [(jzch.ids(spread(rng.integers(200, size=150))), 150) for _ in range(2)]
    train(results, rng, "adam", table, batches)


def empty(results, rng):
    table = jzch.Table.create(64, 4)
    nothing = np.zeros(0, np.uint64)
    batches = [
        (jzch.bags(nothing, [], pad_to=0), 0),
        (jzch.bags(nothing, [0, 0, 0], pad_to=0), 3),
        (jzch.bags([None, None], [2, 0, 0]), 3),
    ]
    assert train(results, rng, "adagrad", table, batches).size == 0


@jax.jit
def edit(table, added, vectors, removed):
    table = jzch.remove(jzch.insert(table, added, vectors), removed)
    return table, jzch.locate(table, added), jzch.lookup(table, added, unseen="zeros")


def edits(results, rng, features, dtype):
    """Insertions with duplicates, and removals. Neither involves arithmetic."""
    table = jzch.Table.create(300, features, dtype, segments=3)
    for i in range(4):
        added, removed = (jzch.ids(spread(rng.integers(900, size=n))) for n in (400, 150))
        table, rows, vectors = edit(table, added, normal(rng, 400, features), removed)
        results.add_table(f"edit {i}", table)
        results.exact |= {f"edit {i}: rows": rows, f"edit {i}: vectors": vectors}
    assert min(jzch.stats(table).evicted, jzch.stats(table).removed) > 0


def initial(results, rng, features, dtype):
    ids = jzch.ids(rng.integers(2**64, size=100, dtype=np.uint64))
    for init in (jzch.init.normal(0.3), jzch.init.uniform(-1.0, 2.0), jzch.init.zeros()):
        table = jzch.Table.create(8, features, dtype, init, seed=2**40 + 3)
        results.exact[repr(init)] = jzch.lookup(table, ids)


@jax.jit
def assign(arrays, phases, batch, vectors):
    write = Write(
        TableAndState(arrays), Part(vectors, batch), Control(phases), Policies(Policy.LRU)
    )
    ((arrays, _),) = _backend.write(Operation.ASSIGN, [write])
    found = _backend.lookup(arrays, batch, len(vectors), False)
    return arrays, _backend.locate(arrays, batch).rows, found.sums


def stacked_in_rounds(results, rng):
    """Two tables in one set of arrays, and writes whose phases are separate calls."""
    table = jzch.Table.create(100, 4, segments=5)
    layout = np.repeat(np.asarray(table.layout), 2, axis=1)
    layout[:, :, :5] = LAYOUTS
    arrays = TableArrays._make(jax.tree.leaves(table))._replace(layout=layout)
    for i in range(3):
        low = rng.integers(400, size=(2, 120), dtype=np.uint32)
        rounds = [Batch(low[m], low[m], np.full(120, m, np.int32)) for m in range(2)]
        for phase, batch in itertools.product(Phase, rounds):
            arrays, *read = assign(arrays, int(phase), batch, normal(rng, 120, 4))
            weights, slots, _, _, heads, *_ = arrays
            results.exact[f"{i}: {phase.name} {batch.table_ids[0]}"] = [
                weights,
                slots,
                heads,
                *read,
            ]
    assert jzch.stats(table.replace(heads=heads)).evicted > 0


def collection(results, rng, rule, dtype):
    """One call for stacks of many widths, which evict and make ids wait, with one very hot id."""
    widths = {"a": 8, "b": 8, "c": 24, "d": 128, "e": 132}
    tables = {
        name: jzch.TableConfig(
            40,
            width,
            dtype=BF16 if name == "c" else F32,
            eviction=jzch.evict.lfu(),
            admission=jzch.admit.with_probability(0.9) if name == "d" else jzch.admit.after(2),
        )
        for name, width in widths.items()
    }
    combiners = {"a": "sum", "b": "mean", "c": "sqrtn", "d": "sum", "e": None}
    features = {name: jzch.Feature(name, combiner) for name, combiner in combiners.items()}
    embed = jzch.linen.EmbedCollection(tables, features, dtype=dtype)

    def draw(*shape):
        keys = np.where(rng.random(shape) < 0.6, 7, rng.integers(400, size=shape))
        return np.ma.masked_array(spread(keys), rng.random(shape) < 0.1)

    @jax.jit
    def step(params, state, batch, cotangent):
        def loss(params):
            vectors = embed.apply(params, batch, concatenate=True)
            return jnp.sum(vectors.astype(F32) * cotangent), vectors

        (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        return vectors, *apply(RULES[rule], params, state, grads)

    params = embed.init(jax.random.key(0), {})
    state, lengths = RULES[rule].init(params), [0, 1, 2300, 0, 40, *rng.integers(9, size=95)]
    for i in range(4):
        size = sum(lengths)
        columns = {"b": jzch.ids(draw(100, 5)), "d": jzch.ids(draw(100, 3)), "e": draw(100)}
        columns["a"] = jzch.bags(draw(size), rng.permutation(lengths), pad_to=4000)
        weights = rng.integers(3, size=size)
        columns["c"] = jzch.bags(draw(size), rng.permutation(lengths), weights, pad_to=3000)
        cotangent = np.float32(rng.integers(-2, 3, (100, sum(widths.values())))) / 64
        vectors, params, state = step(params, state, jzch.batch(columns), cotangent)
        results.add_close(f"step {i}: vectors", vectors, BF16)
        for name, stack in params["params"].items():
            results.add_close(f"step {i}: {name}", stack.weights, stack.dtype)
            results.exact[f"step {i}: {name}"] = [stack.slots, stack.heads, stack.sketch]
    stats = jzch.stats(embed.table(params["params"], "d"))
    assert min(stats.evicted, stats.waiting) > 0


def merged(results, rng):
    """Two stacked tables with ids in common, and entries of no table."""
    layouts = np.zeros((2, 12), np.uint32)
    layouts[:, :5] = LAYOUTS
    low, high = np.minimum(rng.zipf(1.5, (2, 3000)), 40).astype(np.uint32)
    batch = Batch(low, high // 2, rng.integers(-1, 3, 3000, np.int32))
    found = jax.jit(_backend.merge, static_argnums=1)(
        layouts, 5, batch, normal(rng, 1000, 5)
    )._asdict()
    results.add_close("sums", found.pop("sums"))
    results.exact |= found


# The widths are small, odd, vectorised, and wider than a warp with and without vector loads.
SHAPES = {
    "sgd": [(1, F32), (264, BF16)],
    "adagrad": [(16, F32), (35, BF16)],
    "rowwise_adagrad": [(128, F32), (3, BF16)],
    "per_row": [(20, F32), (7, BF16)],
    "capped": [(132, F32), (37, BF16)],
    "adagradw": [(7, F32), (24, BF16)],
    "adam": [(260, F32), (8, BF16)],
    "rowwise_adam": [(67, F32), (272, BF16)],
    "ftrl": [(12, F32), (40, BF16)],
}
SCENARIOS = {
    **{
        f"{rule}-{features}-{dtype.__name__}": (jagged, rule, features, dtype)
        for rule, shapes in SHAPES.items()
        for features, dtype in shapes
    },
    "hot-4": (hot, 4),
    "hot-33": (hot, 33),
    "long-bags-8": (long_bags, 8, F32),
    "long-bags-3": (long_bags, 3, BF16),
    "evicting": (crowded, 1, jzch.evict.lru()),
    "evicting-in-5-segments": (crowded, 5, jzch.evict.lru()),
    "evicting-adaptively": (selective, jzch.evict.adaptive(), jzch.admit.with_probability(0.9)),
    "dropping": (crowded, 2, None),
    "decaying-counts": (selective, jzch.evict.lfu(3), jzch.admit.after(2, memory=2)),
    "idle-rows": (selective, jzch.evict.ttl(4), jzch.admit.with_probability(0.6)),
    "mixed-clocks": (mixed_clocks, None),
    "mixed-clocks-and-ttl": (mixed_clocks, jzch.evict.ttl(100)),
    "many-segments": (many_segments,),
    "empty": (empty,),
    "edits-5-float32": (edits, 5, F32),
    "edits-16-bfloat16": (edits, 16, BF16),
    "initial-132-float32": (initial, 132, F32),
    "initial-9-bfloat16": (initial, 9, BF16),
    "stacked-in-rounds": (stacked_in_rounds,),
    "collection": (collection, "rowwise_adagrad", F32),
    "collection-bfloat16": (collection, "sgd", BF16),
    "merged": (merged,),
}


def run(name):
    results, (scenario, *options) = Results(), SCENARIOS[name]
    scenario(results, np.random.default_rng(0), *options)
    return jax.tree.map(np.asarray, results.exact), results.close


def assert_agree(results, expected, same_floats=True):
    """Asserts that two backends' results of `run` agree."""
    (exact, close), (expected_exact, expected_close) = results, expected
    assert jax.tree.structure(exact) == jax.tree.structure(expected_exact)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(exact), jax.tree.leaves(expected_exact), strict=True
    ):
        if same_floats or not jnp.issubdtype(a.dtype, jnp.floating):
            assert_same_bits({str(path): a}, {str(path): b})
        else:
            assert_close(a, b, 2**-7)
    assert close.keys() == expected_close.keys()
    for key, (values, tolerance) in close.items():
        try:
            assert_close(values, expected_close[key][0], tolerance)
        except AssertionError as error:
            error.add_note(key)
            raise


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: run(name) for name in sys.argv[2:]}))
