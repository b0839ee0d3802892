"""A collection whose features cross a mesh in every way, and batches for it as plain arrays."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jzch
from support.harness import OPTIMIZERS, apply, normal

EXAMPLES, KEYS = 48, 4000
TX = OPTIMIZERS["adagrad"]
TABLES = {
    "item": jzch.TableConfig(600, 8),
    "query": jzch.TableConfig(600, 8),
    "shop": jzch.TableConfig(60, 8, placement="table_wise"),
    "tag": jzch.TableConfig(100, 8, placement="table_wise", segments=2),
    "city": jzch.TableConfig(60, 4, placement="table_wise", admission=jzch.admit.after(2)),
    "word": jzch.TableConfig(300, 4, admission=jzch.admit.after(2)),
}


class Column(NamedTuple):
    """One feature. `length` is a bag's length, or for jagged bags the mean, including padding."""

    table: str
    combiner: str | None
    length: int
    jagged: bool = False
    weighted: bool = False


COLUMNS = {
    "history": Column("item", "mean", 10, jagged=True, weighted=True),
    "terms": Column("query", "sqrtn", 9),
    "shop": Column("shop", None, 1),
    "tags": Column("tag", "sum", 3, jagged=True),
    "city": Column("city", "sum", 2),
    "words": Column("word", "mean", 12),
    # These two get a vector for each id, from tables that also pool.
    "target": Column("item", "sum", 1),
    "title": Column("word", None, 6),
}
POOLED = ("history", "terms", "shop", "tags", "city", "words")


class Entries(NamedTuple):
    """The flat entries of one feature in a batch. A masked key is a missing id."""

    keys: np.ma.MaskedArray
    lengths: np.ndarray
    weights: np.ndarray | None


def collection(layout, names=COLUMNS, tables=TABLES, **options):
    features = {name: jzch.Feature(*COLUMNS[name][:2]) for name in names}
    used = {name: tables[name] for name in {each.table for each in features.values()}}
    sharding = NamedSharding(layout.mesh, P(layout.table)) if layout.shape else None
    return jzch.linen.EmbedCollection(used, features, sharding=sharding, **options)


def draw(rng, keys, bags="even", missing=0.1):
    """Draws a batch from `keys`, which is one array for all the tables or a dict by table."""
    batch = {}
    for name, column in COLUMNS.items():
        lengths = np.full(EXAMPLES, column.length)
        if column.jagged:
            room = EXAMPLES * column.length
            first = np.eye(EXAMPLES, dtype=int)[0]
            lengths = {
                "even": rng.multinomial(room - 7, rng.dirichlet(np.ones(EXAMPLES))),
                "first": room * first,  # The first bag's entries lie on every device.
                "last": 5 * first[::-1],  # The last bag's entries lie on the first device.
                "empty": 0 * first,
            }[bags]
        size, own = lengths.sum(), keys[column.table] if isinstance(keys, dict) else keys
        chosen = np.ma.masked_array(rng.choice(own, size), rng.random(size) < missing)
        batch[name] = Entries(chosen, lengths, normal(rng, size) if column.weighted else None)
    return batch


def features_of(batch, names=COLUMNS):
    def feature(column, entries):
        if column.jagged:
            room = EXAMPLES * column.length
            return jzch.bags(*entries[:2], weights=entries.weights, pad_to=room)
        is_single = column.combiner is None and column.length == 1
        return jzch.ids(entries.keys if is_single else entries.keys.reshape(EXAMPLES, -1))

    return {name: feature(COLUMNS[name], batch[name]) for name in names}


def loss_of(vectors):
    """Every element has a gradient of its own, and no two features have the same."""
    terms = (
        jnp.sin(each.astype(jnp.float32) + i + np.arange(each.size).reshape(each.shape)).sum()
        for i, (_, each) in enumerate(sorted(vectors.items()))
    )
    return sum(terms)


def train(embed, params, state, features):
    def loss(params):
        vectors = embed.apply(params, features)
        return loss_of(vectors), vectors

    (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    return *apply(TX, params, state, grads), vectors


def stepper(embed):
    return jax.jit(functools.partial(train, embed), donate_argnums=(0, 1))


def start(embed):
    params = embed.init(jax.random.key(0), {})
    params = jax.tree.map(lambda x: getattr(x, "value", x), params, is_leaf=_is_box)
    return params, TX.init(params)


def _is_box(node):
    return hasattr(node, "unbox")


def dense_vectors(matrices, batch, names=COLUMNS):
    """What a lookup gives from dense tables, whose row i is the vector of id i."""
    vectors = {}
    for name in names:
        column, (keys, lengths, weights) = COLUMNS[name], batch[name]
        present, bags = ~np.ma.getmaskarray(keys), np.repeat(np.arange(EXAMPLES), lengths)
        rows = matrices[column.table][keys.filled(0)] * present[:, None]
        if column.combiner is None:
            shape = (EXAMPLES,) if column.length == 1 else (EXAMPLES, column.length)
            vectors[name] = rows.reshape(*shape, -1)
            continue
        counts = np.bincount(bags, present, EXAMPLES).clip(1)[:, None]
        sums = jax.ops.segment_sum(
            rows if weights is None else rows * weights[:, None], bags, EXAMPLES
        )
        vectors[name] = sums / {"sum": 1, "mean": counts, "sqrtn": counts**0.5}[column.combiner]
    return vectors


def tables_of(embed, params):
    return {name: embed.table(params["params"], name) for name in embed.tables}


def assert_same_tables(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, table in expected.items():
        (keys, vectors), (wanted_keys, wanted) = jzch.items(actual[name]), jzch.items(table)
        np.testing.assert_array_equal(keys, wanted_keys, name)
        np.testing.assert_allclose(vectors, wanted, 0, tolerance, equal_nan=False, err_msg=name)
        assert jzch.stats(actual[name]) == jzch.stats(table), name
