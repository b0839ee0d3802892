"""Train on ratings in time order, in tables that start tiny and grow as new ids arrive."""

import argparse
import hashlib
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import ratings
from flax import nnx

import jzch

FACTORS = 16
BATCH_SIZE = 128
PENALTY = 0.025
TX = jzch.optim.partition(tables=jzch.optim.adagrad(0.05), dense=optax.adam(1e-3))


class Recommender(nnx.Module):
    """Matrix factorization. A vector holds the bias of a user or an item, then its factors."""

    def __init__(self, capacity: int, *, rngs: nnx.Rngs) -> None:
        config = jzch.TableConfig(capacity, 1 + FACTORS)
        self.embed = jzch.nnx.EmbedCollection({"user": config, "item": config}, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(()))


def loss_fn(model: Recommender, batch: jzch.FeatureBatch, liked: jax.Array) -> jax.Array:
    vectors = model.embed(batch)
    u, v = vectors["user"], vectors["item"]
    logits = model.bias[...] + u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(axis=1)
    size = (u**2 + v**2).sum(axis=1)
    return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, liked) + PENALTY * size)


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(
    model: Recommender,
    optimizer: nnx.Optimizer[Recommender],
    batch: jzch.FeatureBatch,
    liked: jax.Array,
) -> None:
    optimizer.update(model, jzch.nnx.value_and_grad(loss_fn)(model, batch, liked)[1])


def capacities(model: Recommender) -> str:
    return ", ".join(f"{model.embed.table(name).capacity:,} {name}s" for name in ("user", "item"))


def train(data: pd.DataFrame, capacity: int, path: Path, save_every: int) -> Recommender:
    """Make one pass over the ratings, resuming from the checkpoint at `path` if there is one."""
    model = Recommender(capacity, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    try:
        # The saved tables have outgrown this model, so they bring their own capacities.
        state = jzch.checkpoint.restore(path, nnx.state((model, optimizer)), capacity="saved")
        nnx.update((model, optimizer), state)
        print(f"Resumed at step {int(optimizer.step[...])}: {capacities(model)}", flush=True)
    except FileNotFoundError:
        print(f"Starting with room for {capacities(model)}", flush=True)

    steps = -(-len(data) // BATCH_SIZE)
    for step in range(int(optimizer.step[...]), steps):
        before = capacities(model)
        # A batch has at most BATCH_SIZE new ids, so with that much room none is ever evicted.
        jzch.grow(model, optimizer, room=BATCH_SIZE)
        if capacities(model) != before:
            print(f"  step {step}: grew to {capacities(model)}", flush=True)
        rows = data.iloc[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        train_step(model, optimizer, jzch.batch(rows[["user", "item"]]), rows.liked.to_numpy())
        if (step + 1) % save_every == 0 or step + 1 == steps:
            jzch.checkpoint.save(path, nnx.state((model, optimizer)), overwrite=True)
            print(f"  step {step + 1}/{steps}: saved", flush=True)
    return model


def in_time_order(path: Path | None) -> pd.DataFrame:
    """Return MovieLens, or the ratings in a file, with a column that says which were liked."""
    if path is None:
        data = ratings.movielens(in_time_order=True)
    else:
        data, times = ratings.read(path), ratings.read(path, value="time")
        if not data[["user", "item"]].equals(times[["user", "item"]]):
            raise ratings.RatingsError(f"{path}: each line needs both a rating and a time.")
        data = data.iloc[np.argsort(times.time, kind="stable")]
    return data.assign(liked=data.rating >= data.rating.max() * 4 / 5)


def run_name(data: pd.DataFrame, capacity: int) -> str:
    """Name a run after its data, settings and code, so that it never resumes another one."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    digest.update(pd.util.hash_pandas_object(data).to_numpy().tobytes())
    return f"{digest.hexdigest()[:12]}-from-{capacity}"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="your own ratings: user, item, rating and time (default: MovieLens)",
    )
    add("--capacity", type=int, default=16, help="each table's at first (default: %(default)s)")
    add("--save-every", type=int, default=100, metavar="STEPS", help="(default: %(default)s)")
    add(
        "--checkpoints",
        type=Path,
        default=Path("build/checkpoints"),
        metavar="FOLDER",
        help="where each run keeps its checkpoint (default: %(default)s)",
    )
    args = parser.parse_args()
    if min(args.capacity, args.save_every) < 1:
        parser.error("--capacity and --save-every must be at least 1")
    return args


def main() -> None:
    args = parse_args()
    data = in_time_order(args.data)
    path = args.checkpoints.resolve() / run_name(data, args.capacity)
    print(f"{len(data):,} ratings. Checkpoint: {path} (delete it to start again)", flush=True)
    model = train(data, args.capacity, path, args.save_every)
    for name in ("user", "item"):
        stats = jzch.stats(model.embed.table(name))
        print(
            f"Holds {stats.size:,} of {data[name].nunique():,} {name}s in a capacity of "
            f"{stats.capacity:,}; {stats.evicted + stats.dropped:,} lost"
        )


if __name__ == "__main__":
    common.run(main, ratings.RatingsError)
