"""What do `publish` and `refresh` cost?

Each turn changes 1% of a table's ids: either their vectors, or the ids themselves.
"""

import argparse
import functools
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

WIDTH = 32
insert = jax.jit(jzch.insert, donate_argnums=0)
remove = jax.jit(jzch.remove, donate_argnums=0)


def assigned(table: jzch.Table, numbers: Any, rng: np.random.Generator) -> jzch.Table:
    vectors = rng.standard_normal((len(numbers), WIDTH), np.float32)
    return jax.block_until_ready(insert(table, jzch.ids(ids_of(numbers)), vectors))


def filled(count: int) -> jzch.Table:
    return assigned(jzch.Table.create(count, WIDTH), np.arange(count), np.random.default_rng(0))


def seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=3_000_000)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    print(machine())
    rng, numbers, table = np.random.default_rng(1), np.arange(options.ids), filled(options.ids)
    with tempfile.TemporaryDirectory() as folder:
        publisher, replica = jzch.serving.Publisher(folder), jzch.serving.Replica(folder)
        first = seconds(functools.partial(publisher.publish, table))[0], seconds(replica.refresh)[0]
        print("A whole version: publish {:.2f} s, refresh {:.2f} s".format(*first))
        for kind in "vectors", "ids":
            turns = []
            for _ in range(options.turns):
                chosen = rng.choice(options.ids, options.ids // 100, replace=False)
                if kind == "ids":
                    table = remove(table, jzch.ids(ids_of(numbers[chosen])))
                    numbers[chosen] += options.ids
                table = assigned(table, numbers[chosen], rng)
                publish, sent = seconds(functools.partial(publisher.publish, table))
                size = sent.nbytes / (len(chosen) * (8 + 4 * WIDTH))
                turns.append((publish, seconds(replica.refresh)[0], size))
            publish, refresh, size = np.median(turns, axis=0)
            times = f"publish {1000 * publish:.0f} ms, refresh {1000 * refresh:.0f} ms"
            print(f"New {kind}: {times}; file {size:.2f}x the changed ids and rows")
    if not all(map(np.array_equal, jzch.items(replica.params), jzch.items(table))):
        sys.exit("error: the replica differs from the table.")


if __name__ == "__main__":
    main()
