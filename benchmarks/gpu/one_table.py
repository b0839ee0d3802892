"""jzch's cases on one table. Each checks one call, and returns the function to time."""

from typing import Any

import jax
import numpy as np
import optax

import jzch
from gpu.reference import check_step, sample
from gpu.steps import Call, Trainer, check_held, ids_of
from gpu.workload import BATCHES, BLOCK, PROFILED_CALLS, Batch, Rows, Workload, vectors

CAPTURED = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
UNCAPTURED = {"xla_gpu_enable_command_buffer": ""}

lookup = jax.jit(jzch.lookup)


@jax.jit(donate_argnums=0)
def _insert(table: jzch.Table, ids: jzch.Ids, digits: Any, rows: Any) -> jzch.Table:
    return jzch.insert(table, ids, vectors(digits, rows))


def insert(work: Workload, table: jzch.Table, rows: Rows) -> jzch.Table:
    """Gives these rows their initial vectors."""
    return _insert(table, ids_of(rows), work.initial_digits, rows)


def filled(work: Workload, count: int | None = None) -> jzch.Table:
    """A table into which the first `count` ids were inserted; by default, its capacity."""
    (spec,) = work.model.tables
    table, count = (
        jzch.Table.create(spec.rows, spec.width, work.model.table_dtype, memory=work.model.memory),
        count or spec.rows,
    )
    for rows in np.arange(count, dtype=np.int32).reshape(-1, min(BLOCK, spec.rows // 4)):
        table = insert(work, table, rows)
    check_held(table, min(count, table.rows))
    return table


def step(tx: Any, table: jzch.Table, state: Any, ids: jzch.Ids, cotangent: Any) -> Any:
    output = jzch.lookup(table, ids)
    updates, state = tx.update(jzch.lookup_grad(table, ids, cotangent), state, table)
    return optax.apply_updates(table, updates), state, output


def _ids(work: Workload) -> list[jzch.Ids]:
    return jax.device_put([ids_of(batch.rows[0]) for batch in work.batches])


def _read_only(work: Workload, function: Any, vectors_of: Any) -> Call:
    table, batches = filled(work), _ids(work)
    check_step(
        work,
        work.batches[0],
        lambda examples: vectors_of(table, function(table, batches[0])[examples]),
        lambda rows: lookup(table, ids_of(rows[0])),
    )
    return lambda number: function(table, batches[number % BATCHES])


def looking_up(work: Workload) -> Call:
    return _read_only(work, lookup, lambda _, output: output)


def locating(work: Workload) -> Call:
    def stored(table: jzch.Table, found: Any) -> Any:
        return table.weights[np.divmod(np.asarray(found), table.weights.shape[1])]

    return _read_only(work, jax.jit(jzch.locate), stored)


def _check(
    work: Workload, trainer: Trainer, number: int, batch: Batch, examples: Rows | None = None
) -> None:
    def read(rows: Rows) -> Any:
        return lookup(trainer.params, ids_of(rows[0]))

    check_step(work, batch, lambda examples: trainer(number)[examples], read, examples)


def training(work: Workload, **jit: Any) -> Call:
    trainer = Trainer(work, step, filled(work), _ids(work), **jit)
    _check(work, trainer, 0, work.batches[0])
    return trainer


def turnover(work: Workload) -> Call:
    """Every row is held, and every tenth entry of every call is an id that was never seen."""
    new, seen = np.arange(work.model.examples) % 10 == 0, work.model.tables[0].rows * 5 // 4
    count, last = new.sum(), work.timed_calls + PROFILED_CALLS  # The last batch is for the check.

    def rows_of(number: int) -> Rows:
        rows = work.batches[number % BATCHES].rows[0].copy()
        rows[::10] = seen + number * count + np.arange(count)
        return rows

    rows, old = rows_of(last), np.flatnonzero(~new)
    table = insert(work, filled(work, seen), rows[old])  # The filling evicted some of them.
    start = jzch.stats(table)
    trainer = Trainer(work, step, table, [ids_of(rows_of(n)) for n in range(last + 1)])
    _check(work, trainer, last, work.batches[0]._replace(rows=[rows]), old[sample(len(old))])
    np.testing.assert_equal(jzch.stats(trainer.params, since=start).evicted, count, "ids evicted")
    return trainer
