"""Compares `jzch.top_k` with FAISS's exact search on the same cores, and times `jzch.sample`.

pip install faiss-cpu && python benchmarks/studies/retrieval.py
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import faiss
import jax
import numpy as np
from harness.machine import machine
from harness.workloads import ids_of

import jzch
from jzch import _backend

WIDTH, K, DRAWS = 64, 100, 4096


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.3)  # The other library's threads spin for a while after their work.
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], turns: int) -> None:
    own, other = np.array([[seconds(ours), seconds(theirs)] for _ in range(turns + 1)])[1:].T
    low, middle, high = np.percentile(other / own, [0, 50, 100])
    print(
        f"{name}: {1000 * np.median(own):.2f} ms against {1000 * np.median(other):.2f} ms, "
        f"{middle:.2f}x ({low:.2f} to {high:.2f})"
    )


def on_jax_backend(call: Callable[[], Any]) -> Any:
    with _backend.use("jax"):
        return call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=11)
    options = parser.parse_args()
    print(f"{machine()}; FAISS {faiss.__version__} on {faiss.omp_get_max_threads()} threads")
    rng, ids = np.random.default_rng(0), jzch.ids(ids_of(np.arange(options.ids)))
    vectors, queries = (rng.standard_normal((n, WIDTH), np.float32) for n in (options.ids, 256))
    table, index = (
        jzch.insert(jzch.Table.create(options.ids, WIDTH), ids, vectors),
        faiss.IndexFlatIP(WIDTH),
    )
    index.add(vectors)

    (scores, best), (their_scores, rows) = jzch.top_k(table, queries, K), index.search(queries, K)
    if not np.allclose(scores, their_scores, 1e-5) or (best == ids[rows]).mean() < 0.999:
        sys.exit("error: FAISS finds other ids.")
    frozen, seen = jzch.serving.freeze(table, "int8"), best[:, ::2]
    for name, searched, count, exclude in [
        ("256 queries", table, 256, None),
        ("The same, less 50 ids each", table, 256, seen),
        ("The same, frozen to int8", frozen, 256, None),
        ("One query", table, 1, None),
    ]:
        ours = functools.partial(jzch.top_k, searched, queries[:count], K, exclude)
        race(name, ours, functools.partial(index.search, queries[:count], K), options.turns)
    ours = functools.partial(on_jax_backend, functools.partial(jzch.top_k, table, queries, K))
    race("256 queries on the JAX backend", ours, functools.partial(index.search, queries, K), 3)

    print(f"{DRAWS:,} draws, against those from a table of a hundredth the size:")
    few = ids[: options.ids // 100]
    small = jzch.insert(jzch.Table.create(few.size, WIDTH), few, vectors[: few.size])
    thinned = [
        jzch.remove(each, own[own.size // 10 :]) for each, own in [(table, ids), (small, few)]
    ]
    for name, pair in [("Full", (table, small)), ("A tenth full, after removals", thinned)]:
        calls = (functools.partial(jzch.sample, each, jax.random.key(0), DRAWS) for each in pair)
        race(name, *calls, options.turns)


if __name__ == "__main__":
    main()
