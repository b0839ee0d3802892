"""What do `publish` and `refresh` cost?

Each version changes the same number of ids, whatever the table's size: either only their vectors,
or a tenth of them are new ids. The two calls are timed apart. The largest table needs about 10 GB.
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

TABLES = ["3000000x32", "3000000x8", "30000000x8"]
BLOCK = 1_000_000
insert = jax.jit(jzch.insert, donate_argnums=0)


def assigned(table: jzch.Table, numbers: Any, rng: np.random.Generator) -> jzch.Table:
    vectors = rng.random((len(numbers), table.features), np.float32)
    return jax.block_until_ready(insert(table, jzch.ids(ids_of(numbers)), vectors))


def seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def study(count: int, width: int, changes: int, turns: int, folder: str) -> None:
    rng, table = np.random.default_rng(1), jzch.Table.create(count + turns * changes // 10, width)
    for first in range(0, count, BLOCK):
        table = assigned(table, np.arange(first, min(first + BLOCK, count)), rng)
    publisher = jzch.serving.Publisher(folder, whole_every=10_000)
    replica = jzch.serving.Replica(folder)

    def version(new: int) -> tuple[float, float, float]:
        nonlocal table, count
        chosen = np.append(rng.choice(count, changes - new, replace=False), count + np.arange(new))
        table, count = assigned(table, chosen, rng), count + new
        publish, sent = seconds(functools.partial(publisher.publish, table))
        refresh = seconds(replica.refresh)[0]
        ids = jzch.ids(ids_of(np.append(chosen, rng.choice(count, changes))))
        if not np.array_equal(jzch.lookup(replica.params, ids), jzch.lookup(table, ids)):
            sys.exit("error: the replica differs from the table.")
        return 1000 * publish, 1000 * refresh, sent.nbytes / (changes * (8 + 4 * width))

    print(f"{count:,} float32 rows of width {width}, of which {changes:,} change")
    print("  A full snapshot: publish {:.0f} ms, refresh {:.0f} ms".format(*version(0)))
    # This version is the first in the replica's second buffer, so it copies every row.
    print("  The first delta: publish {:.0f} ms, refresh {:.0f} ms".format(*version(0)))
    for kind, new in ("Only vectors", 0), ("A tenth are new ids", changes // 10):
        publish, refresh, size = np.median([version(new) for _ in range(turns)], axis=0)
        times = f"publish {publish:.0f} ms, refresh {refresh:.1f} ms"
        print(f"  {kind}: {times}; file {size:.2f}x the changed ids and rows")
    publisher.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=TABLES, metavar="ROWSxWIDTH")
    parser.add_argument("--changes", type=int, default=30_000)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    print(machine())
    for shape in options.tables:
        count, width = map(int, shape.split("x"))
        with tempfile.TemporaryDirectory() as folder:
            study(count, width, options.changes, options.turns, folder)


if __name__ == "__main__":
    main()
