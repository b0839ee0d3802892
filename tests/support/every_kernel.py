"""Small cases that together launch every kernel. `make gpu-check` runs them under a sanitizer.

Usage: every_kernel.py [--list | CASE...], and by default all the cases.

Most cases run without jit. Under jit, XLA packs all temporaries into one allocation, where an
overrun goes unnoticed. Without jit, every operand, result and scratch buffer has its own.
"""

import argparse
import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jzch
import jzch.linen
from support.harness import OPTIMIZERS, apply, assert_close, normal
from support.invariants import check_invariants

IDS, BAGS = 1200, 75
# Rows move 16 bytes at a time at the first width, and a column at a time at the second. At both
# widths, a warp needs more than one pass over a row.
WIDTHS = (264, 33)
SMALL = 3
# These bag lengths lie on both sides of 256 entries, above which a bag is summed in chunks.
JAGGED, EQUAL = [0, 257, 3, 256, 0, 600, 1, 83], (4, 300, 600)


def draw(rng):
    """Draws ids: half are one id, summed in chunks; the rest overfill the table or are missing."""
    keys = rng.integers(1, 2**63, IDS)
    keys[rng.random(IDS) < 0.5] = 7
    return np.ma.masked_array(keys, rng.random(IDS) < 0.05)


def exercise(rng, features, dtype, optimizers):
    empty = jzch.Table.create(512, features, dtype=dtype, segments=2)
    ids = jzch.ids(draw(rng))
    full = jzch.insert(empty, ids, normal(rng, IDS, features))
    assert np.asarray(jzch.locate(full, ids)).max() >= 0
    jzch.lookup(full, ids).block_until_ready()
    assert jzch.stats(jzch.remove(full, ids)).size == 0

    for tx in optimizers:
        lengths = rng.multinomial(IDS, np.full(BAGS, 1 / BAGS))
        bags = jzch.bags(draw(rng), lengths, weights=normal(rng, IDS))
        pooled = jzch.lookup(full, bags, dtype=jnp.float32)
        grad = jzch.lookup_grad(full, bags, pooled)
        table, _ = apply(tx, full, tx.init(full), grad)
        assert jzch.stats(table).evicted > 0
        check_invariants(table)
    assert jzch.optim.global_norm(grad) > 0  # This merges equal ids.


def sums(vectors, lengths):
    return [part.sum(0) for part in np.split(np.asarray(vectors), np.cumsum(lengths)[:-1])]


def exercise_long_bags(rng, features, dtype):
    tx, keys = OPTIMIZERS["sgd"], draw(rng)
    ids, table = jzch.ids(keys), jzch.Table.create(512, features, dtype=dtype, segments=2)
    table = jzch.insert(table, ids, normal(rng, IDS, features))
    vectors = jzch.lookup(table, ids, dtype=jnp.float32)
    batches = [(jzch.bags(keys, JAGGED), JAGGED)]
    batches += [(ids.reshape(-1, length), [length] * (IDS // length)) for length in EQUAL]
    for batch, lengths in batches:
        pooled = jzch.lookup(table, batch, dtype=jnp.float32, combiner="sum")
        assert_close(pooled, sums(vectors, lengths), 1e-4)
        grad = jzch.lookup_grad(table, batch, pooled, "sum")
        check_invariants(apply(tx, table, tx.init(table), grad)[0])


def exercise_frozen(rng, features):
    keys = draw(rng)
    ids, table = jzch.ids(keys), jzch.Table.create(512, features, segments=2)
    table = jzch.insert(table, ids, normal(rng, IDS, features))
    for dtype in "float32", "bfloat16", "float16", "int8", "int4":
        frozen = jzch.serving.freeze(table, dtype)
        held, rounded = jzch.items(frozen)
        np.testing.assert_array_equal(jzch.lookup(frozen, jzch.ids(held)), rounded)
        pooled = jzch.lookup(frozen, jzch.bags(keys, JAGGED))
        assert_close(pooled, sums(jzch.lookup(frozen, ids), JAGGED), 1e-4)


def exercise_padded_collection(rng, features):
    """Each feature's padding is longer than a chunk, and the first's lies between their bags."""
    tx, keys = OPTIMIZERS["adagrad"], {name: draw(rng) for name in ("first", "second")}
    model = jzch.linen.EmbedCollection(dict.fromkeys(keys, jzch.TableConfig(1024, features)))
    inputs = {name: jzch.bags(each, JAGGED, pad_to=IDS + 700) for name, each in keys.items()}
    params = model.init(jax.random.key(0), {})

    def loss(params):
        pooled = model.apply(params, inputs)
        return pooled["first"].sum() + pooled["second"].sum(), pooled

    for _ in range(2):  # The ids are new, and then held.
        (_, pooled), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        for name, vectors in model.apply(params, {n: jzch.ids(keys[n]) for n in keys}).items():
            assert_close(pooled[name], sums(vectors, JAGGED), 1e-4)
        params, _ = apply(tx, params, tx.init(params), grads)
    for name, each in keys.items():
        assert jzch.stats(model.table(params["params"], name)).size == len(set(each.compressed()))


def exercise_host_memory(rng):
    """A lookup copies its distinct rows to the device, and `resize` moves blocks of rows."""
    tx, ids = OPTIMIZERS["sgd"], jzch.ids(draw(rng))
    for features, dtype in itertools.product(WIDTHS, ("float32", "bfloat16")):
        table = jzch.Table.create(512, features, dtype=dtype, segments=2, memory="host")
        table = jzch.insert(table, ids, normal(rng, IDS, features))
        grad = jzch.lookup_grad(table, ids, jzch.lookup(table, ids))
        table, _ = apply(tx, table, tx.init(table), grad)
    check_invariants(jzch.resize(table, 1024)[0])


def exercise_hints(rng, features):
    """Passes a lookup's rows to the update as hints: first none, then correct, then stale ones."""
    tx = OPTIMIZERS["adam"]
    gradient = jzch.value_and_grad(lambda table, ids: jzch.lookup(table, ids).sum())

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table, state, ids):
        return apply(tx, table, state, gradient(table, ids)[1])

    table, ids = jzch.Table.create(1024, features, segments=2), jzch.ids(draw(rng))
    state = tx.init(table)
    for _ in range(2):
        table, state = step(table, state, ids)
    assert jzch.stats(table).hits == jzch.stats(table).misses > 0
    _, late = jax.jit(gradient)(table, ids)
    for _ in range(2):
        table, state = step(table, state, jzch.ids(draw(rng)))
    before = jzch.stats(table)
    table, _ = jax.jit(functools.partial(apply, tx))(table, state, late)
    assert min(jzch.stats(table, since=before)[name] for name in ("hits", "evicted")) > 0
    check_invariants(table)


def exercise_dropping(rng):
    tx, table = OPTIMIZERS["sgd"], jzch.Table.create(64, SMALL, eviction=None, segments=2)
    state = tx.init(table)
    for _ in range(2):  # The table fills, and then has no row for any new id.
        grad = jzch.lookup_grad(table, jzch.ids(draw(rng)), normal(rng, IDS, SMALL))
        table, state = apply(tx, table, state, grad)
    stats = jzch.stats(table)
    assert (stats.size, stats.evicted, stats.dropped) == (table.rows, 0, stats.misses - table.rows)
    check_invariants(table)


def exercise_policies(rng):
    tx = OPTIMIZERS["adagradw"]
    policies = {"eviction": jzch.evict.ttl(2), "admission": jzch.admit.after(2)}
    table = jzch.Table.create(512, SMALL, segments=2, **policies)
    state = tx.init(table)
    for ids in [jzch.ids(draw(rng))] * 2 + [jzch.ids(draw(rng))] * 3:
        grad = jzch.lookup_grad(table, ids, normal(rng, IDS, SMALL))
        grad += jzch.lookup_grad(table, jzch.ids(draw(rng)), normal(rng, IDS, SMALL), touch=False)
        table, state = apply(tx, table, state, grad)
    assert min(jzch.stats(table).waiting, jzch.stats(table).evicted) > 0
    check_invariants(jzch.resize(table, 1024, state)[0])


def exercise_empty_batch():
    tx, table = OPTIMIZERS["sgd"], jzch.Table.create(512, SMALL, segments=2)
    ids = jzch.ids(np.zeros(0, np.int64))
    jzch.locate(table, ids).block_until_ready()
    grad = jzch.lookup_grad(table, ids, jzch.lookup(table, ids))
    assert jzch.stats(apply(tx, table, tx.init(table), grad)[0]).size == 0


def exercise_jitted(rng):
    exercise_hints(rng, 16)
    exercise_empty_batch()


def cases():
    """Returns each case's function and its arguments after the random generator, by name."""
    found = {}
    for features, dtype in itertools.product(WIDTHS, ("float32", "bfloat16")):
        found[f"updates_{features}_{dtype}"] = exercise, features, dtype, OPTIMIZERS.values()
        found[f"long_bags_{features}_{dtype}"] = exercise_long_bags, features, dtype
    found |= {f"frozen_{features}": (exercise_frozen, features) for features in WIDTHS}
    return found | {
        f"updates_{SMALL}_float32": (exercise, SMALL, "float32", [OPTIMIZERS["rowwise_adam"]]),
        f"long_bags_{SMALL}_float32": (exercise_long_bags, SMALL, "float32"),
        "policies": (exercise_policies,),
        "dropping": (exercise_dropping,),
        "collection": (exercise_padded_collection, 16),
        "host_memory": (exercise_host_memory,),
        "jitted": (exercise_jitted,),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="names the cases, and runs none")
    parser.add_argument("names", nargs="*", metavar="CASE")
    options, known = parser.parse_args(), cases()
    warnings.simplefilter("ignore", jzch.TableFullWarning)
    for name in options.names or known:
        if options.list:
            print(name)
            continue
        function, *arguments = known[name]
        with jax.disable_jit(function is not exercise_jitted):
            function(np.random.default_rng(0), *arguments)
        print(f"finished {name} on {jax.default_backend()}", flush=True)


if __name__ == "__main__":
    main()
