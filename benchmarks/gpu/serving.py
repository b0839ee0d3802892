"""jzch's case of freezing. It checks one call, and returns the function to time."""

import numpy as np

import jzch
from gpu.one_table import filled, lookup
from gpu.reference import sample
from gpu.steps import Call, check_held, ids_of
from gpu.workload import Workload, vectors


def freezing(work: Workload) -> Call:
    table, count = filled(work), work.model.tables[0].rows
    frozen, rows = jzch.serving.freeze(table, "int8"), sample(count)
    check_held(frozen, count)
    expected = vectors(work.initial_digits, rows)
    steps = np.abs(lookup(frozen, ids_of(rows)) - expected).max(1) * 255 / np.ptp(expected, axis=1)
    np.testing.assert_array_less(steps, 0.501, "the output")
    return lambda _: jzch.serving.freeze(table, "int8")
