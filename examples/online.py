"""Train on MovieLens in time order and publish, while a second process serves from a replica.

The first half of the ratings is history. The rest arrive in windows: the server scores each one,
and only then does the trainer learn from it and publish.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import common
import jax
import numpy as np
import optax
import pandas as pd
import ratings
from flax import nnx
from movielens import LEARNING_RATE, Recommender, train_step

import jzch

CAPACITY = 10_000  # The capacity of each table.
BATCH_SIZE = 50


def new_model() -> Recommender:
    return Recommender(CAPACITY, CAPACITY, rngs=nnx.Rngs(0))


@nnx.jit
def predict(model: Recommender, users: jzch.Ids, items: jzch.Ids) -> jax.Array:
    return model(users, items)[0]  # The same code runs on live tables and on frozen ones.


@functools.cache
def replicas(folder: str) -> tuple[jzch.serving.Replica, Recommender]:
    """Return the server's replica of the folder, and the first version of the model it loaded."""
    replica = jzch.serving.Replica(folder, like=nnx.eval_shape(new_model))
    replica.refresh()
    return replica, replica.params


def refresh(folder: str) -> int:
    """Load the newest version. A real server would do this on a thread, every few seconds."""
    return replicas(folder)[0].refresh()


def serve(folder: str, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the scores of the server's newest version, and those of its first, stale version."""
    replica, stale = replicas(folder)
    batch = jzch.ids(users), jzch.ids(items)
    return np.stack([predict(model, *batch) for model in (replica.params, stale)])


def train(model: Recommender, optimizer: nnx.Optimizer[Recommender], data: pd.DataFrame) -> None:
    users, items, liked = jzch.ids(data.user), jzch.ids(data.item), data.liked.to_numpy()
    for first in range(0, len(data), BATCH_SIZE):
        batch = slice(first, first + BATCH_SIZE)
        train_step(model, optimizer, users[batch], items[batch], liked[batch])


class Outcome(NamedTuple):
    published: list[jzch.serving.Published]
    lags: list[float]  # Seconds from the call of `publish` until the server has the version.
    auc: dict[str, float]


def follow(data: pd.DataFrame, dtype: str, window: int) -> Outcome:
    model, half = new_model(), len(data) // 2
    tx = jzch.optim.partition(tables=jzch.optim.adagrad(LEARNING_RATE), dense=optax.adam(1e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    train(model, optimizer, data.iloc[:half])

    published, lags, scores = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        jzch.serving.Publisher(folder, dtype) as publisher,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server,
    ):
        for first in range(half, len(data), window):
            start = time.perf_counter()
            published.append(publisher.publish(model))
            server.submit(refresh, folder).result()
            lags.append(time.perf_counter() - start)

            arrived = data.iloc[first : first + window]
            users, items = arrived.user.to_numpy(), arrived.item.to_numpy()
            served = server.submit(serve, folder, users, items).result()
            scores.append([predict(model, jzch.ids(users), jzch.ids(items)), *served])
            train(model, optimizer, arrived)

    liked, names = data.liked.to_numpy()[half:], ("trainer", "fresh replica", "stale replica")
    areas = [common.auc(each, liked) for each in np.concatenate(scores, axis=1)]
    return Outcome(published, lags, dict(zip(names, areas, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dtypes = "float32", "bfloat16", "float16", "int8", "int4"
    parser.add_argument("--dtype", choices=dtypes, default="int8", help="default: %(default)s")
    parser.add_argument(
        "--window", type=int, default=100, help="ratings between versions (default: %(default)s)"
    )
    args = parser.parse_args()
    if args.window < 1:
        parser.error(f"--window must be at least 1, not {args.window}")

    data = ratings.movielens(in_time_order=True)
    print(f"Training on {len(data):,} ratings, and serving them in {args.dtype}", flush=True)
    published, lags, auc = follow(data.assign(liked=data.rating >= 4), args.dtype, args.window)
    last = [each for each in published if each.whole][-1]
    print(f"{len(published)} versions. The last whole one has {last.changed:,} ids.")
    print(f"  size of that one    {last.nbytes:9,} bytes")
    print(f"  median size         {np.median([each.nbytes for each in published]):9,.0f} bytes")
    print(f"  median lag          {1000 * np.median(lags):9.1f} ms")
    print("AUC for rating >= 4, on the second half")
    for name, area in auc.items():
        print(f"  {name:19} {area:9.4f}")


if __name__ == "__main__":
    common.run(main, ratings.RatingsError, resumes=False)
