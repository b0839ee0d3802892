"""What the behaviour tests share: data, one training step, and comparisons with the oracle."""

import functools
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jzch
from jzch._base._format import Head, Layout
from support.invariants import HEAD, index_entries
from support.oracle import DictTable

# One setting for each rule. Tests share these objects so that they share compiled steps.
HYPER = {
    "sgd": {"learning_rate": 0.1},
    "adagrad": {"learning_rate": 0.1, "eps": 1e-3},
    "rowwise_adagrad": {"learning_rate": 0.1, "eps": 1e-3},
    "adagradw": {"learning_rate": 0.1, "weight_decay": 0.3, "eps": 1e-3},
    "adam": {"learning_rate": 0.05, "eps": 1e-3, "weight_decay": 0.1},
    "rowwise_adam": {"learning_rate": 0.05, "eps": 1e-3, "weight_decay": 0.1},
    "ftrl": {"learning_rate": 0.3, "l1": 0.2, "l2": 0.1, "beta": 0.5},
}
OPTIMIZERS = {rule: getattr(jzch.optim, rule)(**hyper) for rule, hyper in HYPER.items()}
OFFLOADED = {rule: getattr(jzch.optim, rule)(**HYPER[rule], offload=True) for rule in HYPER}
UNIT_SGD = jzch.optim.sgd(1.0)
KERNEL_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def on_gpu():
    """Whether JAX runs on a GPU. This starts JAX's backend, so it must not run at import."""
    return jax.default_backend() == "gpu"


def scratch_bytes():
    """Scratch bytes allowed at any table size, for the JAX backend's eviction or CUB's sort."""
    return 2**18 if os.environ.get("JZCH_BACKEND") == "jax" else 2**20 * on_gpu()


def random_keys(rng, n):
    """Distinct ids from the whole 64-bit range, as Python ints."""
    keys = rng.integers(0, 2**64, n, dtype=np.uint64).tolist()
    assert len(set(keys)) == n
    return keys


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def padded(keys, n):
    """Ids of a fixed length, so that batches of many sizes share a compiled step."""
    return jzch.ids(list(keys) + [None] * (n - len(keys)))


def random_bags(rng, keys, count, longest):
    """Lists of ids with repeats, missing entries, an empty bag and a bag of only missing ids."""
    choices = [*keys, None]
    lengths = rng.integers(1, longest + 1, count - 2)
    bags = [[choices[i] for i in rng.integers(len(choices), size=n)] for n in lengths]
    return [bags[0], [], [None], *bags[1:]]


def as_bags(bags, pad_to, weights=None):
    values = [key for bag in bags for key in bag]
    if weights is not None:
        weights = np.array([weight for bag in weights for weight in bag], np.float32)
    return jzch.bags(values, [len(bag) for bag in bags], weights=weights, pad_to=pad_to)


def apply(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnames=("tx", "combiner"))
def train(tx, table, state, batch, cotangent, combiner=None):
    """One update, for a given gradient of the lookup's output."""
    return apply(tx, table, state, jzch.lookup_grad(table, batch, cotangent, combiner=combiner))


def diverged(table, keys, vectors):
    """Returns the table with these vectors, which may be NaN or infinite as after divergence.

    `insert` refuses such vectors.
    """
    ids = jzch.ids(keys)
    table = jzch.insert(table, ids, np.zeros((len(keys), table.features)))
    rows = np.divmod(np.asarray(jzch.locate(table, ids)), table.weights.shape[1])
    return table.replace(weights=table.weights.at[rows].set(vectors))


def listed(ids):
    return np.where(ids.present, ids.to_numpy().astype(object), None).tolist()


def held(table):
    return set(jzch.items(table)[0].tolist())


def oracle_for(table, keys, rule="sgd", **hyper):
    """Returns an oracle for an empty table. It takes only the initial vectors from the table."""
    initial = np.asarray(jzch.lookup(table, jzch.ids(keys)), np.float64)
    return DictTable(dict(zip(keys, initial, strict=True)), rule, **(hyper or HYPER[rule]))


def state_of(rule, state, rows):
    """The optimizer state in these rows as float64 columns, in the oracle's order."""
    words = np.asarray(state.tables.rows)
    words = words.reshape(-1, words.shape[-1])[rows]
    numbers = words.view(np.float32).astype(np.float64)
    if rule == "adagradw":
        numbers[:, 1:] = words[:, 1:]
    return numbers


def assert_close(actual, expected, tolerance=2e-5):
    """Compares to a fraction of the largest expected magnitude, as sums cancel elementwise."""
    expected = np.asarray(expected, np.float64)
    bound = tolerance * np.max(np.abs(expected), initial=0)
    np.testing.assert_allclose(
        np.asarray(actual, np.float64), expected, rtol=0, atol=bound, equal_nan=False, strict=True
    )


def assert_matches(table, oracle, state=None):
    """The table holds exactly the oracle's ids and vectors, and its optimizer state if given."""
    keys, vectors = jzch.items(table)
    assert keys.tolist() == sorted(oracle.vectors)
    expected = [oracle.vectors[key] for key in keys.tolist()]
    assert_close(vectors, np.reshape(expected, (len(keys), table.features)))
    if state is None:
        return
    assert jzch.optim.count(state) == oracle.count
    if oracle.rule != "sgd" and oracle.states:
        rows = np.asarray(jzch.locate(table, padded(oracle.states, table.rows)))
        actual = state_of(oracle.rule, state, rows[: len(oracle.states)])
        states = oracle.states.values()
        if oracle.rule == "ftrl":  # The kernels keep z only where the weight is zero.
            states = [(n, np.where(w == 0, z, 0)) for n, z, w in states]
        expected = [np.hstack(parts) for parts in states]
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), jax.tree_util.keystr(path)
        if on_gpu() and "index" in jax.tree_util.keystr(path) and a.shape[2:] == (16,):
            a, b = index_entries(a), index_entries(b)
        assert a.tobytes() == b.tobytes(), jax.tree_util.keystr(path)


def assert_refused(text, tx, table, state, batch, cotangent):
    """The update raises; or, as on CUDA, it changes nothing but the fault that `stats` raises."""
    skipped = []

    def update():
        skipped.extend(jax.block_until_ready(train(tx, table, state, batch, cotangent)))
        jzch.stats(skipped[0])

    with pytest.raises(KERNEL_ERRORS, match=text):
        update()
    if skipped:
        after, new_state = skipped
        assert_same_bits(after.replace(heads=after.heads.at[:, HEAD["fault"]].set(0)), table)
        assert_same_bits(new_state.tables, state.tables)


def snapshot(table, state=None):
    """Returns the complete result of a run: ids, vectors, rows, counters and optimizer state.

    The index is left out, since a backend is free to arrange it.
    """
    keys, vectors = jzch.items(table)
    stats = jzch.stats(table)
    names = ("size", "inserted", "evicted", "dropped", "removed", "hits", "misses")
    return {
        "ids": keys,
        "vectors": vectors,
        "rows": jzch.locate(table, padded(keys.tolist(), table.rows)),
        "stats": {name: getattr(stats, name) for name in names},
        "state": state,
    }


def by_id(table, state):
    """Returns all that a plain table and its state hold, sorted by id."""
    keys, vectors = jzch.items(table)
    rows = np.asarray(jzch.locate(table, padded(keys.tolist(), table.rows)))[: len(keys)]
    arrays = [table.slots, *jax.tree.leaves(state.tables.rows)]
    stats = jzch.stats(table)
    return {
        "items": (keys, vectors),
        "words": [np.asarray(array).reshape(table.rows, -1)[rows] for array in arrays],
        "count": jzch.optim.count(state),
        "stats": [stats[name] for name in ("size", "hits", "misses", "inserted", "removed")],
    }


def on_the_stock_cpu(script, folder, *arguments):
    """Runs a script on the installed CPU kernels. It pickles its result to its first argument."""
    path = folder / "results.pickle"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    for name in ("JZCH_CPU_LIBRARY", "JZCH_HOST_LIBRARY", "LD_PRELOAD"):
        environment.pop(name, None)
    subprocess.run([sys.executable, script, path, *arguments], env=environment, check=True)
    return pickle.loads(path.read_bytes())


def through_orbax(path, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


def without_magic(tree):
    """Zeroes the header words that the first tables of format 1 lack, such as the magic number."""
    reserved = np.array([Layout.MAGIC, Layout.SINCE])

    def clear_magic(node):
        if not isinstance(node, jzch.Table):
            return node
        return node.replace(
            layout=jax.numpy.asarray(node.layout).at[..., reserved].set(0),
            heads=jax.numpy.asarray(node.heads).at[:, Head.TICKS_FROM].set(0),
        )

    return jax.tree.map(clear_magic, tree, is_leaf=lambda node: isinstance(node, jzch.Table))
