"""jzch's cases of freezing and publishing. Each checks one call, and returns the one to time."""

import tempfile
from typing import Any

import jax
import numpy as np

import jzch
from gpu.one_table import filled, lookup
from gpu.reference import sample
from gpu.steps import Call, check_held, ids_of
from gpu.workload import Rows, Workload, vectors

ONE_IN = 100  # One row in this many gets a new vector in each version.


def _check_int8(work: Workload, frozen: Any, rows: Rows, numbers: Rows) -> None:
    """Checks that `rows` hold the vectors of `numbers`, to within half a quantization step."""
    check_held(frozen, work.model.tables[0].rows)
    expected = vectors(work.initial_digits, numbers)
    steps = np.abs(lookup(frozen, ids_of(rows)) - expected).max(1) * 255 / np.ptp(expected, axis=1)
    np.testing.assert_array_less(steps, 0.501, "the output")


def freezing(work: Workload) -> Call:
    table, rows = filled(work), sample(work.model.tables[0].rows)
    _check_int8(work, jzch.serving.freeze(table, "int8"), rows, rows)
    return lambda _: jzch.serving.freeze(table, "int8")


@jax.jit(donate_argnums=0)
def _overwrite(table: jzch.Table, ids: jzch.Ids, digits: Any, numbers: Any) -> jzch.Table:
    return jzch.insert(table, ids, vectors(digits, numbers))


def refreshing(work: Workload) -> Call:
    """A call writes 1% of the vectors, publishes them in int8, and refreshes a replica."""
    table, count = filled(work), work.model.tables[0].rows
    changed = np.arange(0, count, ONE_IN, dtype=np.int32)
    ids, digits = jax.device_put((ids_of(changed), work.initial_digits))
    folder = tempfile.mkdtemp(dir=work.folder)
    publisher = jzch.serving.Publisher(folder, "int8", whole_every=1000)
    replica = jzch.serving.Replica(folder)
    publisher.publish(table)
    replica.refresh()

    def call(number: int) -> Any:
        nonlocal table
        table = _overwrite(table, ids, digits, changed + (number + 2))
        publisher.publish(table)
        replica.refresh()
        return replica.params

    rows = np.union1d(sample(count), changed[sample(len(changed))])
    _check_int8(work, call(-1), rows, rows + (rows % ONE_IN == 0))
    return call
