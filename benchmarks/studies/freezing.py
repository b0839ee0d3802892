"""Times `freeze`, and a whole `publish`, of a full float32 table."""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import jax
import numpy as np
from harness.machine import machine
from harness.workloads import ids_of

import jzch


def report(name: str, call: Callable[[], Any], turns: int) -> None:
    times = []
    for _ in range(1 + turns):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(1000 * (time.perf_counter() - start))
    print(f"{name}: {statistics.median(times[1:]):.1f} ms; the first call {times[0]:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, nargs="+", default=[1000, 2**20])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    for count in options.ids:
        vectors = np.random.default_rng(0).random((count, options.width), np.float32)
        table = jzch.Table.create(count, options.width)
        table = jax.block_until_ready(
            jzch.insert(table, jzch.ids(ids_of(np.arange(count))), vectors)
        )
        for dtype in "int8", "float32":
            freeze = functools.partial(jzch.serving.freeze, table, dtype)
            report(f"{count:,} ids, freeze to {dtype}", freeze, options.turns)
        with tempfile.TemporaryDirectory() as path, jzch.serving.Publisher(path, "int8") as sender:
            publish = functools.partial(sender.publish, table, whole=True)
            report(f"{count:,} ids, publish in int8", publish, options.turns)


if __name__ == "__main__":
    main()
