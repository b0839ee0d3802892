"""How much memory does `python -m jzch export` need, for a small table and for a large one?

It saves a table in each format, and exports each in a new process. Only Linux tells the peak.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import jax
import numpy as np
from harness import resident
from harness.machine import machine

import jzch
import jzch.__main__

FEATURES, BATCH = 64, 2**16
FORMATS = ("checkpoint", "tiered", "frozen", "versions", "stock")


def save(folder: Path, count: int) -> None:
    """Saves `count` ids in each format. The last version has 4 deltas, of 2% of the ids each."""
    import orbax.checkpoint as ocp

    rng, insert = np.random.default_rng(0), jax.jit(jzch.insert, donate_argnums=0)

    def written(table: jzch.Table, keys: Any) -> jzch.Table:
        for part in np.split(keys, range(BATCH, len(keys), BATCH)):
            table = insert(table, jzch.ids(part), rng.standard_normal((len(part), FEATURES), "f4"))
        return table

    keys = rng.integers(2**64, size=count, dtype=np.uint64)
    table = written(jzch.Table.create(count, FEATURES, eviction=None), keys)
    jzch.checkpoint.save(folder / "checkpoint", {"items": table})
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        like = {"items": jzch.Table.create(count // 10, FEATURES, eviction=None)}
        cache = jzch.checkpoint.restore(folder / "checkpoint", like, tier=tier)
        jzch.checkpoint.save(folder / "tiered", cache, tier=tier)
    with ocp.StandardCheckpointer() as stock:
        stock.save(folder / "stock", {"items": table})
    jzch.serving.save(folder / "frozen", jzch.serving.freeze({"items": table}))
    with jzch.serving.Publisher(folder / "versions") as publisher:
        publisher.publish({"items": table})
        for _ in range(4):
            table = written(table, rng.choice(keys, count // 50, replace=False))
            publisher.publish({"items": table})


def export(path: Path) -> tuple[int, float]:
    """Returns the process's peak of memory in bytes, and the processor time of the command."""
    start = time.process_time()
    with contextlib.redirect_stdout(None):
        jzch.__main__.main(["export", str(path), "items", f"{path.parent}/out", "--overwrite"])
    return resident.peak(), time.process_time() - start


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, nargs="+", default=[4_000, 400_000, 4_000_000])
    counts = parser.parse_args().ids
    print(machine())
    for count in counts:
        print(f"{count:,} ids of width {FEATURES}, {count * FEATURES * 4 / 1e6:,.0f} MB of vectors")
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(save, Path(folder), count)
            for name in FORMATS:
                peak, seconds = in_new_process(export, Path(folder) / name)
                print(
                    f"  {name:10} {peak / 1e6:6,.0f} MB at the peak, {seconds:5.1f} s", flush=True
                )


if __name__ == "__main__":
    main()
