"""Does `init.learned()` predict better for unseen and rare ids than the default does?

The recommender of examples/movielens.py makes one pass over the earliest 80% of the ratings, in
time order. It is then scored, with no more training, on the rest. A rating's group follows from the
fewer of its user's and its item's training ratings. Each figure is the mean AUC of three seeds.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))  # To run as a script.

import common
import movielens
import numpy as np
import optax
import pandas as pd
import ratings
from flax import nnx

import jzch

BATCH, SEEDS = 64, 3
GROUPS = {"unseen": (0, 0), "rare": (1, 4), "all": (0, np.inf)}
INITS = {"normal()": jzch.init.normal(), "learned()": jzch.init.learned()}
ADMISSIONS = {"none": None, "after(3)": jzch.admit.after(3)}
TX = jzch.optim.partition(
    tables=jzch.optim.adagrad(movielens.LEARNING_RATE), dense=optax.adam(1e-3)
)


def logits(train: pd.DataFrame, test: pd.DataFrame, seed: int, **options: object) -> np.ndarray:
    model = movielens.Recommender(1, 1, rngs=(rngs := nnx.Rngs(seed)))
    model.users, model.items = (
        jzch.nnx.Embed(20_000, 1 + movielens.FACTORS, rngs=rngs, **options) for _ in range(2)
    )
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    users, items, liked = jzch.ids(train.user), jzch.ids(train.item), train.liked.to_numpy()
    for first in range(0, len(train) - BATCH + 1, BATCH):
        batch = slice(first, first + BATCH)
        movielens.train_step(model, optimizer, users[batch], items[batch], liked[batch])
    return np.asarray(model(jzch.ids(test.user), jzch.ids(test.item))[0])


def compare(data: pd.DataFrame) -> pd.DataFrame:
    data = data.assign(liked=data.rating >= data.rating.max() * 4 / 5)
    train, test = data.iloc[: len(data) * 4 // 5], data.iloc[len(data) * 4 // 5 :]
    seen = np.minimum(*(test[c].map(train[c].value_counts()).fillna(0) for c in ("user", "item")))
    groups = {name: seen.between(*counts).to_numpy() for name, counts in GROUPS.items()}
    print({name: int(group.sum()) for name, group in groups.items()})
    results = {}
    for admission, policy in ADMISSIONS.items():
        for name, init in INITS.items():
            options = {"embedding_init": init, "admission": policy}
            runs = [logits(train, test, seed, **options) for seed in range(SEEDS)]
            results[admission, name] = {
                group: np.mean([common.auc(run[own], test.liked.to_numpy()[own]) for run in runs])
                for group, own in groups.items()
            }
    return pd.DataFrame(results).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="ratings with times (default: MovieLens)")
    if (path := parser.parse_args().data) is None:
        data = ratings.movielens(in_time_order=True)
    else:
        data = ratings.read(path).assign(time=ratings.read(path, value="time").time)
        data = data.sort_values("time", kind="stable")
    print(compare(data).round(4).to_string())


if __name__ == "__main__":
    main()
