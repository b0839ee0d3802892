"""What a case of the GPU benchmark must agree with before it is timed: NumPy, on a sample."""

from functools import partial
from typing import Any

import numpy as np

from gpu.workload import Rows, Vectors, Workload

assert_close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4, equal_nan=False)


def sample(size: int) -> Rows:
    """Up to 32 positions, the first and the last among them."""
    return np.unique(np.linspace(0, size - 1, 32, dtype=int))


def check_lookup(work: Workload, rows: Rows, vectors: Any, lengths: Rows | None = None) -> None:
    """`vectors` are the initial ones of `rows`, or their sums over bags of these lengths."""
    lengths = np.ones(len(rows), int) if lengths is None else lengths
    vectors, ends = np.asarray(vectors), np.cumsum(lengths)
    for bag in (*sample(len(lengths)), lengths.argmax()):
        expected = work.initial(rows[ends[bag] - lengths[bag] : ends[bag]]).sum(0)
        assert_close(vectors[bag], expected[: vectors.shape[1]], err_msg=f"lookup, bag {bag}")


def check_update(
    work: Workload,
    rule: str,
    rows: Rows,
    cotangent: Vectors,
    before: Any,
    after: Any,
    lengths: Rows | None = None,
) -> None:
    """The vectors of `rows` went from `before` to `after` in the first step of "sgd" or "adam"."""
    before, after = np.asarray(before), np.asarray(after)
    bags = np.arange(len(rows)) if lengths is None else np.repeat(np.arange(len(lengths)), lengths)
    for entry in (*sample(len(rows)), np.argmax(rows == np.bincount(rows).argmax())):
        step = cotangent[bags[rows == rows[entry]]].sum(0, dtype=np.float64)
        # Adam's first step is the gradient's sign, which rounding may turn near zero.
        step, sure = (np.sign(step), abs(step) > 0.01) if rule == "adam" else (step, slice(None))
        expected = before[entry] - work.learning_rate * step
        assert_close(after[entry][sure], expected[sure], err_msg=f"{rule}, entry {entry}")
