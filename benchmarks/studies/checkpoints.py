"""What share of a save and a restore goes to checksums?

It times whole calls on a full table with row-wise Adagrad, and within them all the hashing.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import jax
import numpy as np
from harness.machine import machine

import jzch
from jzch.checkpoint import _checksums, _writing


def timed(call: Callable[[], Any], owner: Any, name: str) -> tuple[float, float]:
    """The seconds of a call, and the share of them that one function took."""
    inner, spent = getattr(owner, name), [0.0]

    def counted(*args: Any) -> Any:
        start = time.perf_counter()
        result = inner(*args)
        spent[0] += time.perf_counter() - start
        return result

    with mock.patch.object(owner, name, counted):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds = time.perf_counter() - start
    return seconds, spent[0] / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=2_000_000)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    vectors = np.random.default_rng(0).standard_normal((options.ids, 64), np.float32)
    table = jzch.Table.create(options.ids, 64)
    table = jzch.insert(table, jzch.ids(np.arange(options.ids)), vectors)
    run = table, jzch.optim.rowwise_adagrad(0.1).init(table)
    print(machine(), f"{sum(leaf.nbytes for leaf in jax.tree.leaves(run)) / 1e9:.2f} GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run"
        calls = {
            "save": (lambda: jzch.checkpoint.save(path, run, overwrite=True), _writing, "sums_of"),
            "restore": (lambda: jzch.checkpoint.restore(path, run), _checksums.Checksums, "agree"),
        }
        for name, call in calls.items():
            seconds, shares = zip(*(timed(*call) for _ in range(options.turns)), strict=True)
            print(
                f"{name}: {statistics.median(seconds):.2f} s, of which checksums "
                f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
            )


if __name__ == "__main__":
    main()
