"""jzch's cases in the GPU benchmark. Each checks one call, and returns the function to time.

That function takes the number of the call, from 0, and does not wait for the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jzch
import jzch.linen
from gpu.reference import check_lookup, check_update, sample
from gpu.workload import Rows, Workload

Call = Callable[[int], Any]
CAPTURED = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
UNCAPTURED = {"xla_gpu_enable_command_buffer": ""}

insert = jax.jit(jzch.insert, donate_argnums=0)
lookup = jax.jit(jzch.lookup)


class Trainer:
    """Takes `step(params, state, batch, cotangent)` over the batches in turn, and in place."""

    def __init__(
        self, step: Any, tx: Any, params: Any, batches: Sequence[Any], cotangent: Any, **jit: Any
    ) -> None:
        self.step = jax.jit(partial(step, tx), donate_argnums=(0, 1), **jit)
        self.params, self.state = params, tx.init(params)
        self.batches, self.cotangent = jax.device_put((batches, cotangent))

    def __call__(self, number: int) -> Any:
        return self.train(self.batches[number % len(self.batches)], self.cotangent)

    def train(self, batch: Any, cotangent: Any) -> Any:
        self.params, self.state, vectors = self.step(self.params, self.state, batch, cotangent)
        return vectors, self.params


def ids_of(rows: Rows) -> jzch.Ids:
    # An odd factor spreads the rows over the 64-bit ids, and keeps them distinct.
    return jzch.ids(rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95))


def filled(work: Workload, count: int) -> jzch.Table:
    """A table into which the first `count` ids were inserted, with their initial vectors."""
    table, cotangent = jzch.Table.create(work.rows, work.features), jax.device_put(work.cotangent)
    initial = jax.jit(work.initial)
    for rows in np.arange(count, dtype=np.int32).reshape(-1, work.ids):
        table = insert(table, ids_of(rows), initial(rows, cotangent))
    if (held := jzch.stats(table).size) != min(count, table.rows):
        raise AssertionError(f"A table of {table.rows} rows holds {held} of {count} ids.")
    return table


def table_step(tx: Any, table: jzch.Table, state: Any, ids: jzch.Ids, cotangent: Any) -> Any:
    vectors = jzch.lookup(table, ids)
    updates, state = tx.update(jzch.lookup_grad(table, ids, cotangent), state, table)
    return optax.apply_updates(table, updates), state, vectors


def locating(work: Workload) -> Call:
    table, locate = filled(work, work.rows), jax.jit(jzch.locate)
    batches = jax.device_put([*map(ids_of, work.uniform)])
    found, some = np.asarray(locate(table, batches[0])), sample(work.ids)
    np.testing.assert_array_less(-1, found, "locate missed an id")
    vectors = table.weights[np.divmod(found[some], table.weights.shape[1])]
    check_lookup(work, work.uniform[0][some], vectors)
    return lambda number: locate(table, batches[number % len(batches)])


def looking_up(work: Workload) -> Call:
    table, batches = filled(work, work.rows), jax.device_put([*map(ids_of, work.skewed)])
    check_lookup(work, work.skewed[0], lookup(table, batches[0]))
    return lambda number: lookup(table, batches[number % len(batches)])


def training(work: Workload, rule: str, size: int, **jit: Any) -> Call:
    rows, cotangent = work.skewed[:, :: work.ids // size], work.cotangent[:size]
    tx, table = getattr(jzch.optim, rule)(work.learning_rate), filled(work, work.rows)
    trainer = Trainer(table_step, tx, table, [*map(ids_of, rows)], cotangent, **jit)
    before, table = trainer(0)
    check_lookup(work, rows[0], before)
    check_update(work, rule, rows[0], cotangent, before, lookup(table, trainer.batches[0]))
    return trainer


def turnover(work: Workload) -> Call:
    """Every row is held, and every tenth entry of every call is an id that was never seen."""
    new, seen = np.arange(work.ids) % 10 == 0, work.rows * 5 // 4

    def batch(number: int) -> Rows:
        rows = work.skewed[number % work.batch_count].copy()
        rows[new] = seen + number * new.sum() + np.arange(new.sum())
        return rows

    calls = (1 + work.rounds) * work.batch_count
    rows, old = batch(calls), work.skewed[0][~new]
    table = insert(filled(work, seen), ids_of(old), work.initial(old).astype(np.float32))
    tx, start = jzch.optim.sgd(work.learning_rate), jzch.stats(table)
    trainer = Trainer(
        table_step, tx, table, [ids_of(batch(n)) for n in range(calls)], work.cotangent
    )
    before, table = trainer.train(jax.device_put(ids_of(rows)), trainer.cotangent)
    check_lookup(work, old, np.asarray(before)[~new])
    check_update(work, "sgd", rows, work.cotangent, before, lookup(table, ids_of(rows)))
    np.testing.assert_equal(jzch.stats(table, since=start).evicted, new.sum(), "ids evicted")
    return trainer


def collection(work: Workload, rows: Rows, lengths: Any, width: int, capacity: int) -> Call:
    """SGD through `jzch.value_and_grad`, on a table for each feature.

    `rows` is [batch, feature, entry]. `lengths` is [batch, feature, bag], or None for no pooling.
    """
    names = [f"feature{i}" for i in range(rows.shape[1])]
    config = jzch.TableConfig(capacity, width, init=jzch.init.zeros())
    model = jzch.linen.EmbedCollection(dict.fromkeys(names, config))
    size = 1 << (rows.shape[2] - 1).bit_length()

    def embed(params: Any, inputs: Sequence[Any]) -> list[jax.Array]:
        found = model.apply(params, dict(zip(names, inputs, strict=True)))
        return [found[name] for name in names]

    def step(tx: Any, params: Any, state: Any, inputs: Any, cotangents: Any) -> Any:
        def loss(params: Any) -> Any:
            vectors = embed(params, inputs)
            return sum(map(jnp.sum, map(jnp.multiply, vectors, cotangents))), vectors

        (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, vectors

    def feature(b: int, f: int) -> Any:
        ids = ids_of(rows[b, f])
        return ids if lengths is None else jzch.bags(ids, lengths[b, f], pad_to=size)

    batches = [[feature(b, f) for f in range(len(names))] for b in range(len(rows))]
    count = len(batches[0][0])
    cotangents = [work.cotangent[f * count :][:count, :width] for f in range(len(names))]
    params, tx = model.init(jax.random.key(0), {}), jzch.optim.sgd(work.learning_rate)
    trainer = Trainer(step, tx, params, batches, cotangents)

    # One step from zero gives an id its initial vector, in all the tables at once.
    source = jax.device_put(work.cotangent[:, :width])
    toward_initial = jax.jit(lambda rows, source: work.initial(rows, source) / -work.learning_rate)
    for block in np.arange(capacity, dtype=np.int32).reshape(-1, size):
        ids, cotangent = jax.device_put(ids_of(block)), toward_initial(block, source)
        trainer.train([ids] * len(names), [cotangent] * len(names))

    pooled, params = trainer(0)
    after = jax.jit(embed)(params, [*map(ids_of, rows[0])])
    for f, own in enumerate(rows[0]):
        bags, before = None if lengths is None else lengths[0, f], work.initial(own)[:, :width]
        check_lookup(work, own, pooled[f], bags)
        check_update(work, "sgd", own, cotangents[f], before, after[f], bags)
    return trainer


def padded(work: Workload) -> Call:
    """Two features of jagged bags, 30 ids long on average. A sixteenth of each is padding."""
    rng, size, capacity = np.random.default_rng(3), work.ids // 2, work.rows // 2
    shape, entries = (work.batch_count, 2), size * 15 // 16
    lengths = rng.multinomial(entries, rng.dirichlet(np.ones(size // 32), shape))
    rows = work.ranks(rng, capacity, (*shape, entries))
    return collection(work, rows, lengths, work.features, capacity)


def many_features(work: Workload) -> Call:
    """26 features of width 16 with one id each, as in Criteo's logs."""
    capacity, shape = work.rows // 32, (work.batch_count, 26, work.ids // 32)
    rows = work.ranks(np.random.default_rng(4), capacity, shape)
    return collection(work, rows, None, 16, capacity)


PREPARE: dict[str, Callable[[Workload], Call]] = {
    "sgd": lambda work: training(work, "sgd", work.ids),
    "adam": lambda work: training(work, "adam", work.ids),
    "locate": locating,
    "lookup": looking_up,
    "padded": padded,
    "features": many_features,
    "turnover": turnover,
    "captured": lambda work: training(work, "sgd", work.few_ids, compiler_options=CAPTURED),
    "uncaptured": lambda work: training(work, "sgd", work.few_ids, compiler_options=UNCAPTURED),
}


def check_no_fault(call: Call) -> None:
    """After a fault a CUDA kernel skips its updates, which would make them look fast."""
    params = call.params if isinstance(call, Trainer) else ()
    for table in jax.tree.leaves(params, lambda node: isinstance(node, jzch.Table)):
        np.testing.assert_equal(jzch.stats(table).dropped, 0, "ids dropped")
