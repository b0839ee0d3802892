"""Compares DiskStore (RocksDB) with the same work done on LMDB, and with HostStore. Linux only.

    pip install lmdb && python benchmarks/studies/stores.py

Each store has a process of its own, and they take turns. A step gets a batch of random ids and
writes another; a tenth of each are not among the ids that the store was filled with. Files are
synced after each turn, as the system does by itself every half minute, and that is timed apart.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import numpy as np
from harness import resident

from jzch.tiers._disk_store import DiskStore
from jzch.tiers._host_store import HostStore
from jzch.tiers._store import Change, Keys

SIZE = 140
FILL = 65_000


class Lmdb:
    """Sorted batches through the binding's bulk calls, unsynced, with no space in the key."""

    def __init__(self, path):
        import lmdb

        self.env = lmdb.open(str(path), 1 << 40, sync=False, readahead=False, meminit=False)

    def _get(self, space, keys, size):
        order = np.argsort(keys.ids)
        names = keys.ids[order].astype(">u8").view("V8").tolist()
        with self.env.begin() as transaction:
            pairs = transaction.cursor().getmulti(names)
        pairs = b"".join(itertools.chain.from_iterable(pairs))
        pairs = np.frombuffer(pairs, [("id", ">u8"), ("record", np.uint8, size)])
        hits = order[np.searchsorted(keys.ids[order], pairs["id"])]
        found, records = np.zeros(len(order), bool), np.zeros((len(order), size), np.uint8)
        found[hits], records[hits] = True, pairs["record"]
        return found, records

    def _write(self, changes, notes):
        ((_, keys, records, _),) = changes
        order = np.argsort(keys.ids)
        names = keys.ids[order].astype(">u8").view("V8").tolist()
        values = records[order].view(f"V{SIZE}").ravel().tolist()
        with self.env.begin(write=True) as transaction:
            transaction.cursor().putmulti(zip(names, values, strict=True))


STORES = {"DiskStore": DiskStore, "LMDB": Lmdb, "HostStore": lambda path: HostStore()}


def bytes_written():
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("write_bytes"))


def keys_of(numbers):
    return Keys(numbers.astype(np.uint64) * 0x9E3779B97F4A7C15, np.zeros(len(numbers), np.uint32))


class Worker:
    def __init__(self, name, path):
        self.base, self.peak = resident.anonymous(), 0
        self.path, self.store = path, STORES[name](path)
        self.rng = np.random.default_rng(0)

    def write(self, numbers):
        records = np.frombuffer(self.rng.bytes(len(numbers) * SIZE), np.uint8).reshape(-1, SIZE)
        change = Change(0, keys_of(numbers), records, keys_of(numbers[:0]))
        start = time.perf_counter()
        self.store._write([change], {})
        self.peak = max(self.peak, resident.anonymous() - self.base)
        return time.perf_counter() - start

    def files(self):
        return [file for file in self.path.rglob("*") if file.is_file()]

    def turn(self, ids, batch, steps):
        """Seconds of gets, writes, syncing and CPU, and bytes written. No steps: fills it."""
        cpu, written, gets, writes = time.process_time(), bytes_written(), 0.0, 0.0
        for first in range(0, 0 if steps else ids, FILL):
            writes += self.write(np.arange(first, min(first + FILL, ids)))
        for _ in range(steps):
            numbers = self.rng.choice(ids * 10 // 9, batch, replace=False)
            keys, start = keys_of(numbers), time.perf_counter()
            found, _ = self.store._get(0, keys, SIZE)
            gets += time.perf_counter() - start
            assert found[numbers < ids].all()
            writes += self.write(self.rng.choice(ids * 10 // 9, batch, replace=False))
        # A turn lasts until its background work is done.
        while True:
            before = time.process_time()
            time.sleep(0.2)
            if time.process_time() - before < 0.005:
                break
        cpu, start = time.process_time() - cpu, time.perf_counter()
        for file in self.files():
            with file.open("rb") as opened:
                os.fsync(opened)
        sync = time.perf_counter() - start
        return np.array([gets, writes, sync, cpu, bytes_written() - written])

    def sizes(self):
        return sum(file.stat().st_blocks * 512 for file in self.files()) / 1e6, self.peak / 1e6


def start(name, path):
    global worker
    worker = Worker(name, path)


def call(method, *args):
    return getattr(worker, method)(*args)


def report(label, values):
    ratio = f"{values[1] / values[0]:.2f}" if values[0] else "-"
    print(f"| {label} | " + " | ".join(f"{value:,.2f}" for value in values) + f" | {ratio} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ids", type=int, default=4_000_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[6_500, 65_000])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--ids-a-turn", type=int, default=390_000)
    parser.add_argument("--folder", help="on the disk to measure; the temporary one by default")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        pools = [ProcessPoolExecutor(1, context, start, (n, Path(folder, n))) for n in STORES]

        def each(*arguments):
            return np.array([pool.submit(call, *arguments).result() for pool in pools]).T

        print(f"| {args.ids:,} ids | {' | '.join(STORES)} | LMDB / DiskStore |\n{'| --- ' * 5}|")
        report("fill, s", each("turn", args.ids, 0, 0)[1])
        for batch in args.batches:
            steps = max(args.ids_a_turn // batch, 1)
            turns = [each("turn", args.ids, batch, steps) for _ in range(args.turns)]
            gets, writes, sync, cpu, written = np.mean(turns, 0) / steps
            report(f"get {batch:,}, ms", gets * 1e3)
            report(f"write {batch:,}, ms", writes * 1e3)
            report(f"step of {batch:,}, ms", (gets + writes) * 1e3)
            report(f"step of {batch:,}, ms with syncing", (gets + writes + sync) * 1e3)
            report(f"step of {batch:,}, CPU ms with background work", cpu * 1e3)
            report(f"step of {batch:,}, MB written", written / 1e6)
        size, memory = each("sizes")
        report("on disk, MB", size)
        report("peak anonymous memory, MB", memory)
        for pool in pools:
            pool.shutdown()


if __name__ == "__main__":
    main()
