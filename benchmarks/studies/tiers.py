"""Time tiered tables: a HostStore beside a plain table, and a DiskStore with 20 million ids.

A step is a lookup, sum pooling of bags of 16 and row-wise Adagrad, at width 32. A batch's ids are
distinct, so that a hit is never a mere repeat. Linux only, as it reads its memory from /proc.
"""

import argparse
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import resident
from harness.machine import machine
from numpy.typing import NDArray

import jzch
from jzch.tiers import DiskStore, HostStore, Tier

WIDTH, BAG = 32, 16
SAMPLED = 1000  # One id in so many is also trained in a plain table, as a check.
TX = jzch.optim.rowwise_adagrad(0.05)
Ranks = NDArray[np.int64]


@partial(jax.jit, donate_argnums=(0, 1))
def step(table: jzch.Table, state: Any, ids: jzch.Ids, cotangent: jax.Array) -> Any:
    def loss(table: jzch.Table) -> jax.Array:
        return jnp.vdot(jzch.lookup(table, ids, combiner="sum"), cotangent)

    value, grads = jzch.value_and_grad(loss)(table)
    updates, state = TX.update(grads, state, table)
    return optax.apply_updates(table, updates), state, value


def ids_of(ranks: Ranks, only: Any = True) -> jzch.Ids:
    keys = ranks.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return jzch.ids(np.ma.masked_array(keys, ~np.broadcast_to(only, keys.shape))).reshape(-1, BAG)


def first_pass(count: int, batch: int) -> Iterator[Ranks]:
    return (np.arange(first, first + batch) % count for first in range(0, count, batch))


def mixed(count: int, batch: int, hits: float, rng: np.random.Generator) -> Iterator[Ranks]:
    """Ids of a hot set, which stays in the cache, and ids from all the rest."""
    hot, cold = 2 * batch, round(batch * (1 - hits))
    while True:
        near = rng.choice(hot, batch - cold, replace=False)
        yield rng.permutation(np.r_[near, hot + rng.choice(count - hot, cold, replace=False)])


class Trainer:
    def __init__(self, capacity: int, batch: int, tier: Tier | None = None) -> None:
        self.table = jzch.Table.create(capacity, WIDTH, eviction=None)
        self.state, self.tier = TX.init(self.table), tier
        self._cotangent = jax.random.normal(jax.random.key(0), (batch // BAG, WIDTH))

    def train(self, batches: Iterable[jzch.Ids], ahead: bool = False) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        for ids in self.tier.read_ahead(batches) if self.tier and ahead else batches:
            if self.tier:
                self.table, self.state = self.tier.fetch(self.table, self.state, ids)
            self.table, self.state, _ = step(self.table, self.state, ids, self._cotangent)
        jax.block_until_ready(self.table)
        return time.perf_counter() - start

    def check(self, plain: "Trainer", ids: jzch.Ids) -> None:
        assert self.tier is not None
        ours = jzch.lookup(self.tier.read(self.table, ids), ids, "zeros")
        if not (ours.any() and np.array_equal(ours, jzch.lookup(plain.table, ids))):
            sys.exit("error: the tiered table and the plain one differ.")


def hit_rate(tier: Tier, before: jzch.Stats) -> float:
    hits, misses = (tier.stats()[name] - before[name] for name in ("hits", "misses"))
    return hits / (hits + misses)


def host(count: int, batch: int, turns: int) -> None:
    rng, tier = np.random.default_rng(0), Tier(HostStore())
    plain, tiered = Trainer(count, batch), Trainer(max(count // 20, 4 * batch), batch, tier)
    stream = mixed(count, batch, 0.95, rng)
    for ids in map(ids_of, itertools.chain(first_pass(count, batch), itertools.islice(stream, 64))):
        plain.train([ids])
        tiered.train([ids])
    before, seconds = tier.stats(), []
    for _ in range(turns):
        batches = [ids_of(next(stream)) for _ in range(16)]
        seconds.append([each.train(batches) / len(batches) for each in (plain, tiered)])
    rate, ratios = hit_rate(tier, before), [ours / theirs for theirs, ours in seconds]
    tiered.check(plain, ids_of(rng.integers(count, size=batch)))
    plain_ms, tiered_ms = 1e3 * np.median(seconds, axis=0)
    print(
        f"  batch {batch:,}, cache {tiered.table.capacity:,}, {rate:.1%} hits: plain "
        f"{plain_ms:.2f} ms, tiered {tiered_ms:.2f} ms, {np.median(ratios):.2f}x the time "
        f"({min(ratios):.2f}x to {max(ratios):.2f}x)",
        flush=True,
    )


class PeakMemory(threading.Thread):
    """The process's anonymous and shared memory, sampled every 20 ms. Page cache is neither."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0
        self.start()

    def run(self) -> None:
        while True:
            self.bytes = max(self.bytes, resident.anonymous() + resident.shared())
            time.sleep(0.02)


def disk(count: int, batch: int, folder: Path) -> None:
    rng, memory, tier = np.random.default_rng(0), PeakMemory(), Tier(DiskStore(folder / "store"))
    tiered, sample = (
        Trainer(max(count // 20, 4 * batch), batch, tier),
        Trainer(count // SAMPLED + 1, batch),
    )

    def train(stream: Iterator[Ranks], ahead: bool = True) -> float:
        """Returns ids trained per second. Making the batches, and the check, are not timed."""
        seconds, trained = 0.0, 0
        while ranks := list(itertools.islice(stream, 24)):
            seconds += tiered.train([*map(ids_of, ranks)], ahead)
            sample.train(ids_of(each, each % SAMPLED == 0) for each in ranks)
            trained += batch * len(ranks)
        return trained / seconds

    with tier:
        print(f"  batch {batch:,}, cache {tiered.table.capacity:,}")
        print(
            f"  first pass, all ids new: {train(first_pass(count, batch)):,.0f} ids/s", flush=True
        )
        for hits in (0.0, 0.5, 0.8, 0.95, 0.99):
            stream = mixed(count, batch, hits, rng)
            train(itertools.islice(stream, 12))
            before = tier.stats()
            speeds = [
                [train(itertools.islice(stream, 12), a) for a in (False, True)] for _ in range(3)
            ]
            direct, ahead = np.median(speeds, axis=0)
            rate = hit_rate(tier, before)
            print(
                f"  {rate:6.1%} hits: {direct:12,.0f} ids/s, {ahead:12,.0f} reading ahead",
                flush=True,
            )
        run, start = (tiered.table, tiered.state), time.perf_counter()
        jzch.checkpoint.save(folder / "checkpoint", run, tier=tier)
        saved = time.perf_counter()
        tiered.table, tiered.state = jzch.checkpoint.restore(folder / "checkpoint", run, tier=tier)
        print(f"  save {saved - start:.0f} s, restore {time.perf_counter() - saved:.0f} s")
        tiered.check(sample, ids_of(SAMPLED * np.arange(count // SAMPLED // BAG * BAG)))
        size = sum(file.stat().st_size for file in (folder / "store").rglob("*"))
    print(
        f"  {jzch.stats(tiered.table).inserted:,} ids in {size / 1e9:.2f} GB of files; anonymous "
        f"memory peaked at {memory.bytes / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["host", "disk"])
    parser.add_argument("--folder", type=Path, help="on the disk to use; it needs 10 GB free")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it all works")
    args = parser.parse_args()
    scale = 128 if args.small else 1
    print(machine(), flush=True)
    if args.store == "host":
        print(f"HostStore with {2**22 // scale:,} ids, in turns with a table that holds them all")
        for batch in (2**17, 2**15, 2**13):
            host(2**22 // scale, batch // scale, turns=11)
        return
    print(f"DiskStore with {20_000_000 // scale:,} ids")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        disk(20_000_000 // scale, 2**16 // scale, Path(folder))


if __name__ == "__main__":
    main()
