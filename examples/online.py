"""Train on MovieLens in time order and publish, while a second process serves from a replica.

The first half of the ratings is history. The rest arrive in windows: the server scores each one
with a version that has not seen it, and the trainer learns from it and publishes. All the while,
several threads send the server requests of varied sizes. At the end it rolls back by one version.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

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
CLIENTS = 4  # The number of threads that send requests.
PAUSE = 0.01  # The mean number of seconds between a client's requests.
LARGEST_REQUEST = 1_000

Request = tuple[jzch.Ids, jzch.Ids]


def new_model() -> Recommender:
    return Recommender(CAPACITY, CAPACITY, rngs=nnx.Rngs(0))


def request_for(data: pd.DataFrame) -> Request:
    return jzch.ids(data.user), jzch.ids(data.item)


def logits(model: Recommender, request: Request) -> jax.Array:
    return model(*request)[0]  # The same code runs on live tables and on frozen ones.


predict = jzch.serving.bucketed(logits, sizes=(8, 64, 512))


class Server:
    """A replica of the folder, and the threads that send it requests until `stop`."""

    def __init__(self, folder: str) -> None:
        self.users, self.items = request_for(ratings.movielens(in_time_order=True))
        example = self.users[:8], self.items[:8]
        self.replica = jzch.serving.Replica(
            folder,
            like=nnx.eval_shape(new_model),
            reserve=True,  # The shapes stay the same as the tables fill.
            warm=lambda params: predict.warm(params, example),
        )
        self.replica.refresh()
        self.stale = self.replica.params

        self.compilations, self.refreshing, self.stopped = 0, False, False
        jax.monitoring.register_event_duration_secs_listener(self.count_compilation)
        self.latencies: dict[str, list[float]] = {"during a refresh": [], "between refreshes": []}
        self.threads = ThreadPool(CLIENTS)
        self.clients = self.threads.map_async(self.send_requests, range(CLIENTS))

    def count_compilation(self, event: str, duration_secs: float, **_: object) -> None:
        self.compilations += event.endswith("backend_compile_duration")

    def send_requests(self, seed: int) -> None:
        """Ask for the scores of runs of real ratings. Most runs are short, and a few are long."""
        rng = np.random.default_rng(seed)
        while not self.stopped:
            first, size = rng.integers(len(self.users)), int(LARGEST_REQUEST ** rng.random())
            request = self.users[first : first + size], self.items[first : first + size]
            when = "during a refresh" if self.refreshing else "between refreshes"
            start = time.perf_counter()
            predict(self.replica.params, request)  # Each request reads `params` once.
            self.latencies[when].append(time.perf_counter() - start)
            time.sleep(rng.exponential(PAUSE))

    def score(self, version: int, request: Request) -> tuple[float, np.ndarray, np.ndarray]:
        """Go to a version. Return the time of arrival, its scores, and the first version's scores.

        A real server would call `refresh()` every few seconds, and name a version only to go back.
        """
        self.refreshing = True
        self.replica.refresh(version=version)
        self.refreshing = False
        return time.time(), predict(self.replica.params, request), predict(self.stale, request)

    def stop(self) -> tuple[dict[str, list[float]], int]:
        self.stopped = True
        self.clients.get()
        self.threads.close()
        return self.latencies, self.compilations


server_of = functools.cache(Server)


def call_server(folder: str, method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of the server, in its own process. The first call starts the server."""
    return method(server_of(folder), *args)


def train(model: Recommender, optimizer: nnx.Optimizer[Recommender], data: pd.DataFrame) -> None:
    users, items, liked = jzch.ids(data.user), jzch.ids(data.item), data.liked.to_numpy()
    for first in range(0, len(data), BATCH_SIZE):
        batch = slice(first, first + BATCH_SIZE)
        train_step(model, optimizer, users[batch], items[batch], liked[batch])


class Outcome(NamedTuple):
    published: list[jzch.serving.Published]
    lags: list[float]  # Seconds from the call of `publish` until the server has the version.
    auc: dict[str, float]
    latencies: dict[str, list[float]]
    compilations: int
    rollback_error: float  # The largest change in a version's scores after going back to it.


def follow(data: pd.DataFrame, dtype: str, window: int) -> Outcome:
    model, half = new_model(), len(data) // 2
    tx = jzch.optim.partition(tables=jzch.optim.adagrad(LEARNING_RATE), dense=optax.adam(1e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    train(model, optimizer, data.iloc[:half])

    windows = [data.iloc[first : first + window] for first in range(half, len(data), window)]
    published, lags, scores = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        jzch.serving.Publisher(folder, dtype, keep=2) as publisher,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        ask = functools.partial(process.submit, call_server, folder)
        for arrived in windows:
            request, start = request_for(arrived), time.time()
            published.append(publisher.publish(model))
            answer = ask(Server.score, published[-1].version, request)
            own = predict(model, request)
            train(model, optimizer, arrived)
            served_at, fresh, stale = answer.result()
            lags.append(served_at - start)
            scores.append([own, fresh, stale])

        # With two full snapshots kept, the version before the latest is always in the folder.
        back = max(len(windows) - 2, 0)
        answer = ask(Server.score, published[back].version, request_for(windows[back]))
        rollback_error = np.abs(answer.result()[1] - scores[back][1]).max()
        latencies, compilations = ask(Server.stop).result()

    liked, names = data.liked.to_numpy()[half:], ("trainer", "fresh replica", "stale replica")
    areas = [common.auc(each, liked) for each in np.concatenate(scores, axis=1)]
    auc = dict(zip(names, areas, strict=True))
    return Outcome(published, lags, auc, latencies, compilations, rollback_error)


def report(outcome: Outcome) -> None:
    published = outcome.published
    last = [each for each in published if each.whole][-1]
    print(f"{len(published)} versions. The last full snapshot has {last.changed:,} ids.")
    print(f"  size of that one    {last.nbytes:9,} bytes")
    print(f"  median size         {np.median([each.nbytes for each in published]):9,.0f} bytes")
    print(f"  median lag          {1000 * np.median(outcome.lags):9.1f} ms")
    print("AUC for rating >= 4, on the second half")
    for name, area in outcome.auc.items():
        print(f"  {name:19} {area:9.4f}")
    print(f"Requests of 1 to {LARGEST_REQUEST:,} ratings, from {CLIENTS} threads")
    for when, seconds in outcome.latencies.items():
        median, tail = 1000 * np.percentile(seconds or [np.nan], [50, 99])
        print(f"  {when:19} {len(seconds):9,}  median {median:.2f} ms, p99 {tail:.2f} ms")
    print(f"  compilations        {outcome.compilations:9,} after warm-up")
    print("Scores after a rollback, against those that the version first gave")
    print(f"  largest difference  {outcome.rollback_error:9g}")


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
    report(follow(data.assign(liked=data.rating >= 4), args.dtype, args.window))


if __name__ == "__main__":
    common.run(main, ratings.RatingsError, resumes=False)
