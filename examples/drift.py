"""Compares the policies, and the hashing trick, on a stream of ids that come and go.

    python examples/drift.py [--steps N] [--picture FILE]

Each id has a hidden click rate for a model to learn. Popularity follows Zipf's law, and every id is
replaced by a new one after a while; a share of the traffic is ids that never return. Each batch is
scored before it is trained on.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jzch

CAPACITY, POPULATION, BATCH = 10_000, 200_000, 2048
LIFETIME = 600  # The number of steps after which a new id replaces an old one.
STRANGERS = 0.2
LEARNING_RATE = 0.7

POLICIES: dict[str, dict[str, Any]] = {
    "adaptive()": {"eviction": jzch.evict.adaptive()},
    "lru()": {"eviction": jzch.evict.lru()},
    "lfu()": {"eviction": jzch.evict.lfu()},
    "lfu(half_life=50)": {"eviction": jzch.evict.lfu(half_life=50)},
    "ttl(25)": {"eviction": jzch.evict.ttl(25)},
    "lru(), admit.after(2)": {
        "eviction": jzch.evict.lru(),
        "admission": jzch.admit.after(2, memory=4),
    },
    "no eviction": {"eviction": None},
}

Step = Callable[[np.ndarray, np.ndarray], tuple[float, float]]


def scramble(ids: np.ndarray, multiplier: int) -> np.ndarray:
    mixed = ids * np.uint64(multiplier)
    return (mixed ^ mixed >> 32) * np.uint64(multiplier) >> 32


def stream(steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    popularity = np.cumsum(np.arange(1.0, POPULATION + 1) ** -1.05)
    births = rng.integers(LIFETIME, size=POPULATION)
    for step in range(steps):
        ranks = np.searchsorted(popularity, rng.random(BATCH) * popularity[-1])
        ids = ranks + POPULATION * ((step + births[ranks]) // LIFETIME)
        ids = np.where(rng.random(BATCH) < STRANGERS, rng.integers(2**40, 2**63, BATCH), ids)
        ids = ids.astype(np.uint64)
        logits = 8 * (scramble(ids, 0x9E3779B97F4A7C15) / 2**32 - 0.5)
        yield ids, (rng.random(BATCH) < 1 / (1 + np.exp(-logits))).astype(np.float32)


def log_loss(logits: jax.Array, clicks: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()


def with_table(table: jzch.Table) -> Step:
    tx = jzch.optim.adagrad(LEARNING_RATE)
    opt_state = tx.init(table)

    def loss_fn(table: jzch.Table, ids: jzch.Ids, clicks: jax.Array) -> tuple[Any, Any]:
        hit_rate = jnp.mean(jzch.locate(table, ids) >= 0)
        return log_loss(jzch.lookup(table, ids)[:, 0], clicks), hit_rate

    @jax.jit(donate_argnums=(0, 1))
    def train(table: jzch.Table, opt_state: Any, ids: jzch.Ids, clicks: jax.Array) -> Any:
        scores, grad = jzch.value_and_grad(loss_fn, has_aux=True)(table, ids, clicks)
        updates, opt_state = tx.update(grad, opt_state, table)
        return optax.apply_updates(table, updates), opt_state, scores

    def step(ids: np.ndarray, clicks: np.ndarray) -> tuple[float, float]:
        nonlocal table, opt_state
        table, opt_state, scores = train(table, opt_state, jzch.ids(ids), clicks)
        return scores

    return step


def with_hashing(rows: int) -> Step:
    """Return the step of the hashing trick.

    It uses RMSProp, because Adagrad's sums would grow without end in rows that ids share.
    """
    weights, tx = jnp.zeros(rows), optax.rmsprop(0.06, decay=0.99)
    opt_state = tx.init(weights)

    @jax.jit
    def train(weights: jax.Array, opt_state: Any, buckets: jax.Array, clicks: jax.Array) -> Any:
        loss, grad = jax.value_and_grad(lambda w: log_loss(w[buckets], clicks))(weights)
        updates, opt_state = tx.update(grad, opt_state)
        return optax.apply_updates(weights, updates), opt_state, loss

    def step(ids: np.ndarray, clicks: np.ndarray) -> tuple[float, float]:
        nonlocal weights, opt_state
        buckets = (scramble(ids, 0xBF58476D1CE4E5B9) % rows).astype(np.int32)
        weights, opt_state, loss = train(weights, opt_state, buckets, clicks)
        return loss, np.nan  # There is no hit rate: every id has a row, though a shared one.

    return step


def compare(steps: int) -> dict[str, np.ndarray]:
    """Return the loss and the hit rate of each policy, and of the hashing trick, at each step."""
    zeros = jzch.init.zeros()
    tables = {name: jzch.Table.create(CAPACITY, 1, init=zeros, **p) for name, p in POLICIES.items()}
    contenders = {name: with_table(table) for name, table in tables.items()}
    contenders["hashing trick"] = with_hashing(tables["lru()"].rows)
    curves = {name: np.empty((steps, 2)) for name in contenders}
    for i, batch in enumerate(stream(steps)):
        for name, step in contenders.items():
            curves[name][i] = step(*batch)
    return curves


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for name, curve in curves.items():
        window = max(1, len(curve) // 60)
        means = curve[: len(curve) // window * window].reshape(-1, window, 2).mean(axis=1)
        style = {"color": "black", "linestyle": "--"} if name == "hashing trick" else {}
        for panel, values in zip(panels, means.T, strict=True):
            panel.plot(window * np.arange(1, len(means) + 1), values, label=name, **style)
    for panel, title in zip(panels, ("Log loss (lower is better)", "Hit rate"), strict=True):
        panel.set(title=title, xlabel="step")
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--picture", type=Path, default=Path("build/drift.png"))
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    print("The stream is synthetic. Some of these tables overflow on purpose, and will say so.")
    curves = compare(args.steps)
    plot(curves, args.picture)
    print(f"\n{'Over the second half':24}log loss  hit rate")
    for name, curve in curves.items():
        loss, hit_rate = curve[args.steps // 2 :].mean(axis=0)
        print(f"{name:24}{loss:8.4f}" + ("" if np.isnan(hit_rate) else f"{hit_rate:10.1%}"))
    print(f"The picture is {args.picture}")


if __name__ == "__main__":
    main()
