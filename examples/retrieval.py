"""Predict each user's next item from their history, and retrieve it straight from the table.

The histories of a batch lie end to end, so a short one is not padded to the length of a long one.
The same model is also trained on a dense embedding with a vocabulary, for comparison.
"""

import argparse
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import ratings
from flax import nnx
from histories import Histories, K, metrics, most_popular

import jzch

FEATURES = 64
HISTORY = 20  # How many of a user's latest items the model reads.
BATCH_SIZE = 256
SAMPLED = 256  # Negatives drawn for each batch, beside the batch's own items.
ITEM_RATE, ENCODER_RATE = 0.05, 1e-3
STDDEV = 0.01
DROPOUT = 0.3

Features = dict[str, jzch.Ids | jzch.Bags]


class TableItems(nnx.Module):
    """Item vectors in a jzch table, which discovers the items and their frequencies in training."""

    def __init__(self, capacity: int, *, rngs: nnx.Rngs) -> None:
        table = jzch.TableConfig(capacity, FEATURES, init=jzch.init.normal(STDDEV))
        # Only the targets touch the table, so `frequency` is an id's chance of being a target.
        features = {
            "history": jzch.Feature("item", pooled=False, touch=False),
            "targets": jzch.Feature("item"),
            "drawn": jzch.Feature("item", touch=False),
        }
        self.embed = jzch.nnx.EmbedCollection({"item": table}, features, rngs=rngs)

    def __call__(self, features: Features) -> dict[str, jax.Array]:
        vectors: dict[str, jax.Array] = self.embed(features)
        return vectors

    def sample(self, key: jax.Array, n: int) -> tuple[jzch.Ids, jax.Array]:
        return jzch.sample(self.embed.table("item"), key, n)

    def frequency(self, ids: jzch.Ids) -> jax.Array:
        return jzch.frequency(self.embed.table("item"), ids)

    def top_k(self, queries: jax.Array, exclude: jzch.Bags) -> jzch.Ids:
        return jzch.top_k(self.embed.table("item"), queries, K, exclude)[1]

    def optimizer(self) -> optax.GradientTransformation:
        return jzch.optim.partition(jzch.optim.adagrad(ITEM_RATE), dense=optax.adam(ENCODER_RATE))


class DenseItems(nnx.Module):
    """Item vectors in a dense embedding. Its ids index a vocabulary that was built beforehand."""

    def __init__(self, data: Histories, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.normal(STDDEV)
        self.embed = nnx.Embed(len(data.vocabulary), FEATURES, embedding_init=init, rngs=rngs)
        self.known = data.known
        in_batch = 1 - (1 - data.counts / len(data.train)) ** BATCH_SIZE
        self.in_batch = nnx.Variable(jnp.asarray(in_batch, jnp.float32))

    def __call__(self, features: Features) -> dict[str, jax.Array]:
        ids = {name: f.values if isinstance(f, jzch.Bags) else f for name, f in features.items()}
        return {name: self.embed(each.low) * each.present[:, None] for name, each in ids.items()}

    def sample(self, key: jax.Array, n: int) -> tuple[jzch.Ids, jax.Array]:
        numbers = jax.random.randint(key, (n,), 0, self.known, jnp.uint32)
        return jzch.Ids.from_words(numbers, 0), jnp.full(n, -np.log(self.known), jnp.float32)

    def frequency(self, ids: jzch.Ids) -> jax.Array:
        return self.in_batch[...][ids.low]

    def top_k(self, queries: jax.Array, exclude: jzch.Bags) -> jzch.Ids:
        scores = self.embed.attend(queries)[:, : self.known]
        items = exclude.values
        seen = exclude.segment_ids, jnp.where(items.present, items.low, self.known)
        scores, best = jax.lax.top_k(scores.at[seen].set(-jnp.inf, mode="drop"), K)
        return jzch.Ids.from_words(best.astype(jnp.uint32), 0, scores > -jnp.inf)

    def optimizer(self) -> optax.GradientTransformation:
        rules = {
            "items": optax.adagrad(ITEM_RATE, initial_accumulator_value=0, eps=1e-16),
            "encoder": optax.adam(ENCODER_RATE),
        }
        return optax.multi_transform(rules, nnx.State({name: name for name in rules}))


class Encoder(nnx.Module):
    """Attention from the latest item over the history, and then a residual layer."""

    def __init__(self, history: int = HISTORY, *, rngs: nnx.Rngs) -> None:
        self.recency = nnx.Param(-jnp.log1p(jnp.arange(history, dtype=jnp.float32)))
        self.query = nnx.Linear(FEATURES, FEATURES, rngs=rngs)
        self.hidden = nnx.Linear(FEATURES, 2 * FEATURES, rngs=rngs)
        self.output = nnx.Linear(2 * FEATURES, FEATURES, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, vectors: jax.Array, history: jzch.Bags) -> jax.Array:
        pooled = self.dropout(self.attend(vectors, history))
        return pooled + self.output(nnx.gelu(self.hidden(pooled)))

    def attend(self, vectors: jax.Array, history: jzch.Bags) -> jax.Array:
        """Return [users, FEATURES], given a vector for each entry of their histories."""
        user, users, last = history.segment_ids, len(history), jnp.asarray(history.lengths) - 1
        queries = self.query(vectors[history.offsets[:-1] + last])
        logits = jnp.einsum("ef,ef->e", vectors, queries[user]) / FEATURES**0.5
        logits += self.recency[...][last[user] - history.positions]
        # A softmax within each history. Padding has the segment -1, and gets no weight.
        highest = jax.ops.segment_max(jax.lax.stop_gradient(logits), user, users)
        weights = jnp.exp(jnp.where(user >= 0, logits - highest[user], -jnp.inf))
        weights /= jnp.maximum(jax.ops.segment_sum(weights, user, users), 0.5)[user]
        return jax.ops.segment_sum(weights[:, None] * vectors, user, users, mode="clip")


class Retriever(nnx.Module):
    """Encodes a history as a query. The same item vectors embed the history and are searched."""

    def __init__(self, items: TableItems | DenseItems, *, rngs: nnx.Rngs) -> None:
        self.items, self.encoder = items, Encoder(rngs=rngs)

    def __call__(self, history: jzch.Bags) -> jax.Array:
        return self.encoder(self.items({"history": history})["history"], history)


def competing(candidates: jzch.Ids, batch_size: int) -> jax.Array:
    """Return a [batch, candidates] mask of the candidates in each example's softmax.

    The batch's targets are the first candidates. Each distinct id takes part once. So a second copy
    of an example's target, an accidental hit, is not used as a negative, and the logQ correction
    needs only the chance that an id appears at all.
    """
    same = candidates[:, None] == candidates[None, :]
    first = candidates.present & ~jnp.tril(same, -1).any(axis=1)
    return (first & ~same[:batch_size]) | jnp.eye(batch_size, len(candidates), dtype=bool)


def loss_fn(model: Retriever, batch: jzch.FeatureBatch, key: jax.Array) -> jax.Array:
    """Return a softmax loss over the batch's targets and sampled items, not over every item."""
    drawn, log_q = model.items.sample(key, SAMPLED)
    history, targets = batch["history"], batch["targets"]
    candidates = jzch.concatenate([targets, drawn])
    vectors = model.items({"history": history, "targets": targets, "drawn": drawn})
    as_target = model.items.frequency(candidates)
    # Sampling is uniform, so the chance of being drawn is the same for every id, and is never 0.
    as_drawn = -jnp.expm1(SAMPLED * jnp.log1p(-jnp.exp(log_q[0])))
    chance = as_target + as_drawn - as_target * as_drawn

    queries = model.encoder(vectors["history"], history)
    logits = queries @ jnp.concatenate([vectors["targets"], vectors["drawn"]]).T - jnp.log(chance)
    logits = jnp.where(competing(candidates, len(targets)), logits, -jnp.inf)
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - jnp.diagonal(logits))


@nnx.jit(donate_argnames=("model", "optimizer"))  # Donation lets the table change in place.
def train_step(
    model: Retriever,
    optimizer: nnx.Optimizer[Retriever],
    batch: jzch.FeatureBatch,
    key: jax.Array,
) -> jax.Array:
    dense = isinstance(model.items, DenseItems)
    value_and_grad = nnx.value_and_grad if dense else jzch.nnx.value_and_grad
    loss: jax.Array
    key = jax.random.fold_in(key, optimizer.step[...])
    loss, grads = value_and_grad(loss_fn)(model, batch, key)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def recommend(model: Retriever, history: jzch.Bags, seen: jzch.Bags) -> jzch.Ids:
    """Return each user's best K items among those that they have not seen."""
    return model.items.top_k(model(history), exclude=seen)


def train(model: Retriever, data: Histories, ids: np.ndarray, epochs: int, seed: int) -> None:
    """Train on the events before the cut. `ids` has the id of each event's item."""
    optimizer = nnx.Optimizer(model, model.items.optimizer(), wrt=nnx.Param)
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    steps = max(len(data.train) // BATCH_SIZE, 1)
    orders = [
        rng.permutation(data.train)[: steps * BATCH_SIZE].reshape(steps, -1) for _ in range(epochs)
    ]
    # Every batch gets room for the entries of the largest, so that the step compiles once.
    room = max(np.minimum(data.lengths[order], HISTORY).sum(axis=1).max() for order in orders)
    model.train()
    for epoch, order in enumerate(orders, 1):
        losses = []
        for events in order:
            columns = {
                "history": [ids[each] for each in data.before(events)],
                "targets": ids[events],
            }
            batch = jzch.batch(columns, pad_to={"history": room}, keep_last={"history": HISTORY})
            losses.append(train_step(model, optimizer, batch, key))
        print(f"  epoch {epoch}/{epochs}  loss {np.mean(losses):.4f}", flush=True)


def evaluate(model: Retriever, data: Histories, ids: np.ndarray) -> np.ndarray:
    """Return [held-out events, K]: whether each recommended item is the one that came next."""
    model.eval()
    batches = np.split(data.held_out, range(BATCH_SIZE, len(data.held_out), BATCH_SIZE))
    room, hits = max(1, *(data.lengths[events].sum() for events in batches)), []
    for events in batches:
        rows = [ids[each] for each in data.before(events)]
        history = jzch.bags(rows, pad_to=BATCH_SIZE * HISTORY, keep_last=HISTORY)
        best = recommend(model, history, jzch.bags(rows, pad_to=room))
        hits.append(best == jzch.ids(ids[events, None]))
    return np.concatenate(hits)


def compare(data: Histories, epochs: int, seed: int) -> dict[str, np.ndarray]:
    """Return the hits of the baseline, of the model on a table, and of the dense model."""
    hits = {"most popular": most_popular(data)}
    for name, items, vocabulary in [
        ("jzch table", TableItems(data.known, rngs=nnx.Rngs(seed)), data.vocabulary),
        ("dense twin", DenseItems(data, rngs=nnx.Rngs(seed)), range(len(data.vocabulary))),
    ]:
        print(f"Training the {name}", flush=True)
        ids = jzch.ids(vocabulary).to_numpy()[data.items]
        model = Retriever(items, rngs=nnx.Rngs(seed + 1))
        train(model, data, ids, epochs, seed)
        hits[name] = evaluate(model, data, ids)
    return hits


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="your own events (default: MovieLens)")
    add(
        "--columns",
        nargs=3,
        metavar=("USER", "ITEM", "TIME"),
        help="their headings in FILE, or positions from 1 (default: by heading, else 1 2 4, or "
        "1 2 3 in a file of three columns)",
    )
    add("--epochs", type=int, default=6, help="passes over the data (default: %(default)s)")
    add("--seed", type=int, default=0, help="of weights, batches and negatives (default: 0)")
    add("--validate", action="store_true", help="score the tenth before the last, to tune on")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    if not 0 <= args.seed < 2**30:
        parser.error(f"--seed must be at least 0 and below 2**30, not {args.seed}")
    if args.columns and not args.data:
        parser.error("--columns needs --data FILE")
    return args


def main() -> None:
    args = parse_args()
    if args.data:
        log = ratings.read(args.data, args.columns, value="time")
    else:
        log = ratings.movielens(value="time")
    data = Histories(log, args.validate)
    print(
        f"{len(log):,} events by {log.user.nunique():,} users of {log.item.nunique():,} items. "
        f"Training on the {len(data.train):,} before {data.cut:%Y-%m-%d %H:%M:%S} UTC."
    )
    if data.repeats:
        print(f"Left out {data.repeats:,} events in which a user repeats an item.")
    hits = compare(data, args.epochs, args.seed)
    new = np.mean(data.items[data.held_out] >= data.known)
    print(f"\nThe next {len(data.held_out):,} events. {new:.0%} are of new items, which all miss.")
    print(f"{'':14}  recall@{K}  NDCG@{K}")
    for name, each in hits.items():
        recall, ndcg = metrics(each)
        print(f"  {name:12}  {recall:9.4f}  {ndcg:7.4f}")


if __name__ == "__main__":
    common.run(main, ratings.RatingsError, resumes=False)
