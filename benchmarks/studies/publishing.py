"""What do `publish` and `refresh` cost, beside the release's copy of every row by `jzch.items`?

Each turn changes 1% of a table's ids: either their vectors, or the ids themselves.
"""

import argparse
import contextlib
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
from harness.processes import Worker
from harness.workloads import Tables, ids_of

import jzch

WIDTH = 32
insert = jax.jit(jzch.insert, donate_argnums=0)
remove = jax.jit(jzch.remove, donate_argnums=0)


def assigned(table: jzch.Table, numbers: Any, rng: np.random.Generator) -> jzch.Table:
    vectors = rng.standard_normal((len(numbers), WIDTH), np.float32)
    return jax.block_until_ready(insert(table, jzch.ids(ids_of(numbers)), vectors))


@functools.cache
def filled(count: int) -> jzch.Table:
    return assigned(jzch.Table.create(count, WIDTH), np.arange(count), np.random.default_rng(0))


def seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def items_seconds(count: int) -> float:
    """The release's worker calls this."""
    return seconds(functools.partial(jzch.items, filled(count)))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=3_000_000)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    print(machine())
    rng, numbers, table = np.random.default_rng(1), np.arange(options.ids), filled(options.ids)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        release = Worker("release", Tables().small(), stack)
        copy = functools.partial(release.ask, "call", "studies.publishing", "items_seconds")
        copy(options.ids)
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
                table, items = assigned(table, numbers[chosen], rng), copy(options.ids)
                publish, sent = seconds(functools.partial(publisher.publish, table))
                size = sent.nbytes / (len(chosen) * (8 + 4 * WIDTH))
                turns.append((publish, seconds(replica.refresh)[0], items, size))
            *own, items, sizes = np.array(turns).T
            print(f"New {kind}: items {statistics.median(items):.2f} s; file {sizes.max():.3f}x")
            for name, times in zip(("publish", "refresh"), own, strict=True):
                low, middle, high = np.percentile(times / items, [0, 50, 100])
                print(
                    f"  {name} {1000 * statistics.median(times):.0f} ms, {middle:.3f} of items "
                    f"({low:.3f} to {high:.3f})"
                )
    if not all(map(np.array_equal, jzch.items(replica.params), jzch.items(table))):
        sys.exit("error: the replica differs from the table.")


if __name__ == "__main__":
    main()
