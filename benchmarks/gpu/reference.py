"""What a case of the GPU benchmark must agree with before it is timed: NumPy, on a sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu.workload import LEARNING_RATE, Batch, Rows, Workload, vectors


def sample(size: int, count: int = 32) -> Rows:
    """Evenly spaced positions, the first and the last among them."""
    return np.linspace(0, size - 1, count, dtype=np.int32)


def check_step(
    work: Workload,
    batch: Batch,
    step: Callable[[Rows], Any],
    read: Callable[[Rows], Any],
    examples: Rows | None = None,
) -> None:
    """Takes the first step on filled tables, and checks its output and its update.

    Args:
        work: The case.
        batch: What the step looks up.
        step: Takes the step, and returns the output of the examples that it is given.
        read: Given rows [tables, n], returns their present vectors, [n, sum of widths].
        examples: Those whose output is checked. By default a sample, with the longest bag.
    """
    if examples is None:
        examples = np.append(sample(work.model.examples), batch.lengths.max(0).argmax())
    rows = np.array([[*own[sample(len(own), 8)], np.bincount(own).argmax()] for own in batch.rows])
    before = np.array(read(rows), np.float32)
    _check_output(work, batch, examples, np.asarray(step(examples), np.float32))
    if work.model.rule:
        _check_update(work, batch, rows, before, np.asarray(read(rows), np.float32))


def _check_output(work: Workload, batch: Batch, examples: Rows, output: Any) -> None:
    for table, columns in enumerate(work.columns):
        ends, digits = np.cumsum(batch.lengths[table]), work.initial_digits[:, columns]
        starts = ends - batch.lengths[table]
        bags = (batch.rows[table][starts[example] : ends[example]] for example in examples)
        expected = [vectors(digits, bag).sum(0) for bag in bags]
        _assert_close(work, output[:, columns], expected, f"the output of table {table}")


def _check_update(work: Workload, batch: Batch, rows: Rows, before: Any, after: Any) -> None:
    for table, columns in enumerate(work.columns):
        examples = np.repeat(np.arange(work.model.examples), batch.lengths[table])
        digits, own = work.cotangent_digits[:, columns], batch.rows[table]
        gradient = np.array([vectors(digits, examples[own == row]).sum(0) for row in rows[table]])
        expected = before[:, columns] - first_update(work.model.rule, gradient)
        _assert_close(work, after[:, columns], expected, f"the update of table {table}")


def first_update(rule: str | None, gradient: Any) -> Any:
    """What a new optimizer subtracts from rows with these gradients."""
    if rule == "adam":
        gradient = np.sign(gradient)
    elif rule == "rowwise_adagrad":
        gradient = gradient / (np.sqrt(np.mean(gradient**2, -1, keepdims=True)) + 1e-8)
    return LEARNING_RATE * gradient


def _assert_close(work: Workload, actual: Any, expected: Any, what: str) -> None:
    # Stochastic rounding to bfloat16 may be off by a whole unit in the last place.
    rtol = 1e-3 if work.model.output_dtype == "float32" else 2**-7
    np.testing.assert_allclose(actual, expected, rtol, 1e-4, equal_nan=False, err_msg=what)
