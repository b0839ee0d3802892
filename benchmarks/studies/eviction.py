"""How good are the eviction policies in a table that is too small?

    python benchmarks/studies/eviction.py [RATINGS]

It gives each policy's hit rate beside Belady's optimum, on MovieLens and on synthetic streams, and
the AUC of a recommender that is trained in time order. RATINGS adds a file of users, items, ratings
and times, such as the `ratings.dat` of MovieTweetings.
"""

import argparse
import heapq
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

import common
import jax
import numpy as np
import optax
import pandas as pd
import ratings

import jzch

POLICIES = {
    "lru()": jzch.evict.lru(),
    "lfu()": jzch.evict.lfu(),
    "adaptive()": jzch.evict.adaptive(),
}
BATCH, FACTORS, SEEDS = 64, 8, 3
TX = jzch.optim.adagrad(0.2)


def zipf(size: int, life: int = 0, ids: int = 10_000) -> np.ndarray:
    """With a `life`, each id is replaced by a new one after that many entries."""
    rng, mass = np.random.default_rng(0), np.arange(1.0, ids + 1) ** -1.05
    ranks = rng.choice(ids, size, p=mass / mass.sum())
    if not life:
        return ranks
    return ranks + ids * ((np.arange(size) + rng.integers(0, life, ids)[ranks]) // life)


def in_batches(column: Any) -> np.ndarray:
    return np.asarray(column)[: len(column) // BATCH * BATCH].reshape(-1, BATCH)


def numbered(column: Any) -> np.ndarray:
    return in_batches(pd.factorize(column)[0])


def capacity_for(rows: int) -> int:
    """Returns the largest capacity whose table has no more than `rows` rows."""
    fits, too_large = 1, rows + 1
    while too_large - fits > 1:
        middle = (fits + too_large) // 2
        own = jax.eval_shape(lambda capacity=middle: jzch.Table.create(capacity, 1)).rows
        fits, too_large = (middle, too_large) if own <= rows else (fits, middle)
    return fits


@jax.jit
def hit_rate(table: jzch.Table, batches: jzch.Ids) -> jax.Array:
    def step(carry: Any, ids: jzch.Ids) -> Any:
        table, state = carry
        grad = jzch.lookup_grad(table, ids, np.ones((BATCH, 1), np.float32))
        updates, state = TX.update(grad, state, table)
        return (optax.apply_updates(table, updates), state), jzch.locate(table, ids) >= 0

    return jax.lax.scan(step, (table, TX.init(table)), batches)[1].mean()


def optimal_hit_rate(batches: np.ndarray, rows: int) -> float:
    """Evicts the ids that are needed last. Like the policies, it holds every id of a batch."""
    upcoming: dict[int, list[int]] = {key: [len(batches)] for key in batches.ravel().tolist()}
    for step in reversed(range(len(batches))):
        for key in set(batches[step].tolist()):
            upcoming[key].append(step)
    held: set[int] = set()
    latest_first: list[tuple[int, int]] = []  # Entries whose step has come stay at the bottom.
    hits = 0
    for batch in batches.tolist():
        hits += sum(key in held for key in batch)
        held.update(batch)
        while len(held) > rows:
            held.remove(heapq.heappop(latest_first)[1])
        for key in set(batch):
            upcoming[key].pop()
            heapq.heappush(latest_first, (-upcoming[key][-1], key))
    return hits / batches.size


def hit_rates(trace: Any, rows: int) -> dict[str, float]:
    batches, capacity = numbered(trace), capacity_for(rows)
    tables = {name: jzch.Table.create(capacity, 1, eviction=p) for name, p in POLICIES.items()}
    rates = {
        name: 100 * float(hit_rate(table, jzch.ids(batches))) for name, table in tables.items()
    }
    rows = tables["lru()"].rows
    best = 100 * optimal_hit_rate(batches, rows)
    closed = 100 * (rates["adaptive()"] - rates["lru()"]) / (best - rates["lru()"])
    return {"rows": rows, **rates, "Belady": best, "% of the gap": closed}


@jax.jit
def predictions(tables: list[jzch.Table], batches: Any) -> jax.Array:
    """Scores each batch by matrix factorization with biases, and then trains on it."""

    def loss_fn(tables: list[jzch.Table], users: jzch.Ids, items: jzch.Ids, liked: Any) -> Any:
        u, v = jzch.lookup(tables[0], users), jzch.lookup(tables[1], items)
        logits = u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(axis=1)
        return optax.sigmoid_binary_cross_entropy(logits, liked).mean(), logits

    def step(carry: Any, batch: Any) -> Any:
        tables, state = carry
        (_, logits), grads = jzch.value_and_grad(loss_fn, has_aux=True)(tables, *batch)
        updates, state = TX.update(grads, state, tables)
        return (optax.apply_updates(tables, updates), state), logits

    return jax.lax.scan(step, (tables, TX.init(tables)), batches)[1]


def aucs(data: pd.DataFrame, share: float) -> dict[str, float]:
    """Returns the mean AUC over the seeds, with capacities of this share of the ids."""
    liked = in_batches(data.rating >= data.rating.max() * 4 / 5)
    batches = jzch.ids(numbered(data.user)), jzch.ids(numbered(data.item)), np.float32(liked)
    capacities = [round(share * data[name].nunique()) for name in ("user", "item")]

    def auc(policy: jzch.evict.Eviction, seed: int) -> float:
        tables = [
            jzch.Table.create(capacity, 1 + FACTORS, seed=2 * seed + i, eviction=policy)
            for i, capacity in enumerate(capacities)
        ]
        return common.auc(np.ravel(predictions(tables, batches)), liked.ravel())

    return {name: sum(auc(p, s) for s in range(SEEDS)) / SEEDS for name, p in POLICIES.items()}


def real_ratings(path: Path | None) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "MovieLens", ratings.movielens(in_time_order=True)
    if path:
        data = ratings.read(path).assign(time=ratings.read(path, value="time").time)
        yield path.name, data.sort_values("time", kind="stable")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, nargs="?", metavar="RATINGS")
    real = dict(real_ratings(parser.parse_args().ratings))
    films = real["MovieLens"].item
    traces = {"MovieLens, items": (films, 1000), "MovieLens, items, fewer rows": (films, 300)}
    for name in real.keys() - {"MovieLens"}:
        traces[f"{name}, items"] = real[name].item, 500
        traces[f"{name}, users"] = real[name].user, 2000
    traces["Zipf"] = zipf(100_000), 1000
    traces["slow drift"] = zipf(200_000, life=50_000), 1000
    traces["fast drift"] = zipf(100_000, life=10_000), 1000
    rates = {name: hit_rates(*trace) for name, trace in traces.items()}
    print("Hit rates, in percent", pd.DataFrame(rates).T.round(1).to_string(), sep="\n")
    scores = {(name, s): aucs(data, s) for name, data in real.items() for s in (0.03, 0.1, 0.3, 1)}
    print("\nAUC, by capacity over ids", pd.DataFrame(scores).T.round(4).to_string(), sep="\n")


if __name__ == "__main__":
    common.run(main, ratings.RatingsError, resumes=False)
