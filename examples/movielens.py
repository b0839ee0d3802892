"""Train a recommender on exact ids, and compare it with the hashing trick in as many rows."""

import argparse
import hashlib
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import ratings
from flax import nnx

import jzch

FACTORS = 16
BATCH_SIZE = 512
LEARNING_RATE = 0.05
PENALTY = 0.025


class Recommender(nnx.Module):
    """Matrix factorization. A vector holds the bias of a user or an item, then its factors."""

    def __init__(self, users: int, items: int, *, rngs: nnx.Rngs) -> None:
        self.users = jzch.nnx.Embed(users, 1 + FACTORS, rngs=rngs)
        self.items = jzch.nnx.Embed(items, 1 + FACTORS, rngs=rngs)
        self.bias = nnx.Param(jnp.zeros(()))

    def __call__(self, users: jzch.Ids, items: jzch.Ids) -> tuple[jax.Array, jax.Array]:
        """Return the logits of "the user likes the item", and the vectors' squared length."""
        u, v = self.users(users), self.items(items)
        logits = self.bias[...] + u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(axis=1)
        return logits, (u**2 + v**2).sum(axis=1)


def loss_fn(model: Recommender, users: jzch.Ids, items: jzch.Ids, liked: jax.Array) -> jax.Array:
    logits, size = model(users, items)
    return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, liked) + PENALTY * size)


@nnx.jit(donate_argnames=("model", "optimizer"))  # Donation lets the tables change in place.
def train_step(
    model: Recommender,
    optimizer: nnx.Optimizer[Recommender],
    users: jzch.Ids,
    items: jzch.Ids,
    liked: jax.Array,
) -> jax.Array:
    loss: jax.Array
    loss, grads = jzch.nnx.value_and_grad(loss_fn)(model, users, items, liked)
    optimizer.update(model, grads)
    return loss


def train(model: Recommender, data: pd.DataFrame, epochs: int, folder: Path) -> None:
    """Train the model, resuming from the last checkpoint in the folder if there is one."""
    tx = jzch.optim.partition(tables=jzch.optim.adagrad(LEARNING_RATE), dense=optax.adam(1e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    users, items, liked = jzch.ids(data.user), jzch.ids(data.item), data.liked.to_numpy()
    steps = max(len(data) // BATCH_SIZE, 1)

    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder, options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            like = ocp.args.StandardRestore(nnx.state((model, optimizer)))
            nnx.update((model, optimizer), checkpoints.restore(done, args=like))
            print(f"  restored epoch {done}/{epochs}", flush=True)
        for epoch in range(done + 1, epochs + 1):
            # The order depends on the epoch alone, so a resumed run sees the same batches.
            order = np.random.default_rng(epoch).permutation(len(data))
            losses = [
                train_step(model, optimizer, users[batch], items[batch], liked[batch])
                for batch in order[: steps * BATCH_SIZE].reshape(steps, -1)
            ]
            checkpoints.save(epoch, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
            print(f"  epoch {epoch}/{epochs}  loss {np.mean(losses):.4f}", flush=True)


def compare(data: pd.DataFrame, epochs: int, folder: Path) -> dict[str, float]:
    """Train both models on nine tenths of the data, and return their AUC on the rest."""
    data = data.sample(frac=1, random_state=0)
    split = len(data) * 9 // 10
    if data.liked.iloc[:split].nunique() < 2 or data.liked.iloc[split:].nunique() < 2:
        raise ratings.RatingsError(
            "The training ratings and the held-out tenth each need some that count as liked and "
            "some that do not. Use more ratings, or another --liked."
        )

    # The hashing trick folds the ids into the rows that the exact model allocates.
    exact = Recommender(data.user.nunique(), data.item.nunique(), rngs=nnx.Rngs(0))
    user_rows, item_rows = exact.users.table.rows, exact.items.table.rows
    hashed = Recommender(user_rows, item_rows, rngs=nnx.Rngs(0))
    folded = data.assign(
        user=pd.util.hash_array(data.user.to_numpy()) % user_rows,
        item=pd.util.hash_array(data.item.to_numpy()) % item_rows,
    )

    results = {}
    for name, model, frame in [("exact", exact, data), ("hashed", hashed, folded)]:
        print(f"Training with {name} ids, in {user_rows:,} + {item_rows:,} rows", flush=True)
        train(model, frame.iloc[:split], epochs, folder / name)
        held_out = frame.iloc[split:]
        logits, _ = model(jzch.ids(held_out.user), jzch.ids(held_out.item))
        results[name] = common.auc(np.asarray(logits), held_out.liked.to_numpy())
    return results


def run_name(data: pd.DataFrame, epochs: int) -> str:
    """Name a run after its data, settings and code, so that it never resumes another one."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    digest.update(pd.util.hash_pandas_object(data).to_numpy().tobytes())
    return f"{digest.hexdigest()[:12]}-{epochs}-epochs"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="your own ratings (default: MovieLens)")
    add(
        "--columns",
        nargs=3,
        metavar=("USER", "ITEM", "RATING"),
        help="their headings in FILE, or positions from 1 (default: by heading, else 1 2 3)",
    )
    add("--liked", type=float, help="lowest rating that counts as liked (default: 80%% of the top)")
    add("--epochs", type=int, default=8, help="passes over the data (default: %(default)s)")
    add(
        "--checkpoints",
        type=Path,
        default=Path("build/checkpoints"),
        metavar="FOLDER",
        help="where each run keeps a folder of checkpoints (default: %(default)s)",
    )
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    if args.columns and not args.data:
        parser.error("--columns needs --data FILE")
    return args


def main() -> None:
    args = parse_args()
    data = ratings.read(args.data, args.columns) if args.data else ratings.movielens()
    threshold = data.rating.max() * 4 / 5 if args.liked is None else args.liked
    data["liked"] = data.rating >= threshold
    print(
        f"{len(data):,} ratings from {data.rating.min():g} to {data.rating.max():g}, by "
        f"{data.user.nunique():,} users of {data.item.nunique():,} items. "
        f"{data.liked.mean():.0%} are liked (rating >= {threshold:g})."
    )
    folder = args.checkpoints.resolve() / run_name(data, args.epochs)
    print(f"Checkpoints: {folder} (delete it to start again)", flush=True)

    results = compare(data, args.epochs, folder)
    print(f"\nHeld-out AUC for rating >= {threshold:g}")
    print(f"  exact ids      {results['exact']:.4f}")
    print(f"  hashing trick  {results['hashed']:.4f}")


if __name__ == "__main__":
    common.run(main, ratings.RatingsError)
