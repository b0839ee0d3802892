"""Train a DLRM-style click model, with its 26 tables sharded over all devices.

  python examples/clicks.py                    # drifting synthetic clicks
  python examples/clicks.py --data train.txt   # a file in Criteo's format
  JAX_NUM_CPU_DEVICES=4 python examples/clicks.py --placement table_wise
  python examples/clicks.py --semi-sync        # looks the next batch up during this one's step

For several processes, start each with its own index. They must share the checkpoint folder.

  python examples/clicks.py --coordinator 127.0.0.1:7000 --processes 2 --process 0 &
  python examples/clicks.py --coordinator 127.0.0.1:7000 --processes 2 --process 1

A run resumes from its last checkpoint, even if the devices, processes, placement or capacity have
changed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import common
import criteo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
from criteo import Batch
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jzch

WIDTH = 16
HIDDEN = 64

Clicks = criteo.Recorded | criteo.Synthetic


class ClickModel(nnx.Module):
    """Embeds each id and the counts, and feeds the vectors and their dot products to an MLP."""

    def __init__(self, table: jzch.TableConfig, sharding: NamedSharding, *, rngs: nnx.Rngs) -> None:
        tables = dict.fromkeys(criteo.FEATURES, table)
        self.tables = jzch.nnx.EmbedCollection(tables, sharding=sharding, rngs=rngs)
        vectors = 1 + len(tables)
        self.bottom = mlp(len(criteo.COUNTS), WIDTH, rngs)
        self.top = mlp(vectors * WIDTH + vectors * (vectors - 1) // 2, 1, rngs)

    def __call__(self, embedded: jax.Array, counts: jax.Array) -> jax.Array:
        """Return the logits of a click."""
        dense = self.bottom(jnp.arcsinh(jnp.nan_to_num(counts)) / 4)  # A log that allows negatives.
        joined = jnp.hstack([dense, embedded])
        vectors = joined.reshape(len(joined), -1, WIDTH)
        i, j = np.triu_indices(vectors.shape[1], 1)
        pairs = (vectors @ vectors.mT)[:, i, j]
        return self.top(jnp.hstack([joined, pairs]))[:, 0]


def mlp(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Linear(inputs, HIDDEN, rngs=rngs), nnx.relu, nnx.Linear(HIDDEN, outputs, rngs=rngs)
    )


class Inputs(NamedTuple):
    """A batch for one step. It has only three arrays, since each takes the host time to send."""

    clicked: jax.Array
    counts: jax.Array
    ids: jzch.FeatureBatch


def embed(model: ClickModel, batch: Inputs) -> jax.Array:
    embedded: jax.Array = model.tables(batch.ids, concatenate=True)
    return embedded


def loss(model: ClickModel, embedded: jax.Array, batch: Inputs) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(model(embedded, batch.counts), batch.clicked).mean()


def plain_step(model: ClickModel, optimizer: nnx.Optimizer[ClickModel], batch: Inputs) -> jax.Array:
    value: jax.Array
    value, grads = jzch.nnx.value_and_grad(lambda m: loss(m, embed(m, batch), batch))(model)
    optimizer.update(model, grads)
    return value


def pipeline(model: ClickModel, optimizer: nnx.Optimizer[ClickModel]) -> tuple[Any, Any]:
    """Return the semi-synchronous pipeline, and the model's arrays in the form that it takes."""
    graph, params = nnx.split(model)
    pipe = jzch.pipeline.semi_sync(
        lambda params, batch: embed(nnx.merge(graph, params), batch),
        lambda params, embedded, batch: loss(nnx.merge(graph, params), embedded, batch),
        optimizer.tx,
    )
    return pipe, nnx.as_pure(params)


@nnx.jit
def look_ahead(model: ClickModel, optimizer: nnx.Optimizer[ClickModel], batch: Inputs) -> Any:
    pipe, params = pipeline(model, optimizer)
    return pipe.init(params, batch)


def semi_sync_step(
    model: ClickModel, optimizer: nnx.Optimizer[ClickModel], carry: Any, next_batch: Inputs
) -> tuple[Any, jax.Array]:
    pipe, params = pipeline(model, optimizer)
    state = nnx.as_pure(optimizer.opt_state)
    params, state, carry, value = pipe.step(params, state, carry, next_batch)
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(state))
    return carry, value


def compile_step(graph: Any) -> Callable[..., Any]:
    """Return a step over the split state. `nnx.jit` would split the model again in every call."""

    def step(state: Any, carry: Any, batch: Inputs) -> tuple[Any, Any, jax.Array]:
        model, optimizer = nnx.merge(graph, state)
        if carry is None:
            value = plain_step(model, optimizer, batch)
        else:
            carry, value = semi_sync_step(model, optimizer, carry, batch)
        return nnx.state((model, optimizer)), carry, value

    return jax.jit(step, donate_argnums=(0, 1))  # Donation lets the tables change in place.


@nnx.jit(out_shardings=P())  # Every process gets all the logits.
def predict(model: ClickModel, batch: Inputs) -> jax.Array:
    return model(embed(model, batch), batch.counts)


def send(batch: Batch, rows: NamedSharding) -> Inputs:
    """Pack the ids, and give each of this process's devices its rows of the batch."""

    def shard(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, rows, array.__getitem__)

    return Inputs(*jax.tree.map(shard, (batch.clicked, batch.counts, jzch.batch(batch.columns()))))


def made_ahead(make: Callable[[int], Inputs], indices: range) -> Iterator[Inputs]:
    """Yield `make(index)` for each index. A thread makes the next batch while one is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(make, indices.start)
        for index in indices:
            current, coming = coming, thread.submit(make, index + 1)
            yield current.result()


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def train(
    model: ClickModel, clicks: Clicks, steps: int, rows: NamedSharding, args: argparse.Namespace
) -> int:
    """Train from the last checkpoint, if there is one, and return the step that was reached."""
    tx = jzch.optim.partition(tables=jzch.optim.rowwise_adagrad(0.03), dense=optax.adam(3e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    name = f"clicks-{clicks.name}-batch-{args.batch_size}" + "-semi-sync" * args.semi_sync
    folder = args.checkpoints.resolve() / name
    say(f"Checkpoints: {folder} (delete it to start again)")

    def batch(index: int) -> Inputs:
        return send(clicks.batch(index, args.batch_size), rows)

    def saved() -> tuple[Any, Any]:
        """Return what a checkpoint holds: the state, and the next batch's embeddings in the carry.

        The batch itself is left out, because it can be made again from the step number.
        """
        return state, carry and carry._replace(batch=None)

    carry = look_ahead(model, optimizer, batch(0)) if args.semi_sync else None
    graph, state = nnx.split((model, optimizer))
    train_step = compile_step(graph)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder, options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:  # Unlike the manager's restore, jzch's can change the devices and the placement.
            state, carry = jzch.checkpoint.restore(folder / str(done), saved())
            carry = carry and carry._replace(batch=batch(done))
            say(f"  restored step {done}/{steps}")
        losses = []
        batches = made_ahead(batch, range(done + args.semi_sync, steps + args.semi_sync))
        for step, inputs in enumerate(batches, done + 1):
            state, carry, value = train_step(state, carry, inputs)
            losses.append(value)  # Reading the loss here would make the host wait for the step.
            if step % args.save_every == 0 or step == steps:  # Orbax saves in the background.
                checkpoints.save(step, args=ocp.args.StandardSave(saved()))
            if step % 20 == 0 or step == steps:
                say(f"  step {step}/{steps}  loss {np.mean(jax.device_get(losses)):.4f}")
                losses.clear()
    nnx.update((model, optimizer), state)
    return max(done, steps)


def evaluate(
    model: ClickModel, clicks: Batch, size: int, rows: NamedSharding
) -> tuple[float, float]:
    """Return the AUC and the log loss."""
    clicked = clicks.clicked == 1
    order = np.arange(-(-len(clicked) // size) * size) % len(clicked)  # Fills up the last batch.
    batches = (send(clicks.take(chosen), rows) for chosen in order.reshape(-1, size))
    parts = [np.asarray(predict(model, batch)) for batch in batches]
    logits = np.concatenate(parts)[: len(clicked)]
    log_loss = np.logaddexp(0, np.where(clicked, -logits, logits)).mean()
    return common.auc(logits, clicked), float(log_loss)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help=f"{criteo.FORMAT} It may be gzipped.")
    add("--lines", type=positive, help="read only this many lines; each takes 300 bytes of memory")
    add("--steps", type=positive, help="the step to stop at (default: one pass over the data)")
    add("--batch-size", type=positive, default=192, help="over all devices (default: %(default)s)")
    add("--capacity", type=positive, default=5000, help="ids in a table (default: %(default)s)")
    add(
        "--placement",
        choices=["row_wise", "table_row_wise", "table_wise"],
        default="row_wise",
        help="a table lies on all devices (the default), on one process's, or on one device",
    )
    add(
        "--checkpoints",
        type=Path,
        default=Path("build/checkpoints"),
        metavar="FOLDER",
        help="where each run keeps a folder of checkpoints (default: %(default)s)",
    )
    add("--semi-sync", action="store_true", help="train on embeddings that are one update old")
    add("--save-every", type=positive, default=100, metavar="STEPS", help="(default: %(default)s)")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens for the others")
    add("--processes", type=positive, help="how many there are")
    add("--process", type=int, metavar="INDEX", help="which one this is, from 0")
    args = parser.parse_args(argv)
    if [args.coordinator, args.processes, args.process].count(None) not in (0, 3):
        parser.error("give all of --coordinator, --processes and --process, or none")
    if args.processes and not 0 <= args.process < args.processes:
        parser.error(f"--process must be from 0 to {args.processes - 1}, not {args.process}")
    if args.lines and not args.data:
        parser.error("--lines needs --data FILE")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    clicks = criteo.Recorded(args.data, args.lines) if args.data else criteo.Synthetic()
    if args.coordinator:
        print(f"Process {args.process} is waiting for the others at {args.coordinator}", flush=True)
        jax.config.update("jax_enable_compilation_cache", False)  # See docs/sharding.md, Limits.
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    if args.batch_size % (devices := jax.device_count()):
        sys.exit(
            f"error: --batch-size is {args.batch_size}; make it a multiple of {devices} devices."
        )
    if args.data:
        say(f"Training on the first {clicks.size:,} clicks of {args.data}; the rest are held out.")
    else:
        say("No --data FILE was given, so these are synthetic clicks, whose ids drift over time.")
    say(f"Tables are {args.placement} on {devices} device(s) of {jax.process_count()} process(es).")

    mesh = Mesh(np.array(jax.devices()), ("devices",))
    with jax.set_mesh(mesh):
        table = jzch.TableConfig(args.capacity, WIDTH, placement=args.placement)
        rows = NamedSharding(mesh, P("devices"))
        model = ClickModel(table, rows, rngs=nnx.Rngs(0))
        step = train(model, clicks, args.steps or -(-clicks.size // args.batch_size), rows, args)
        auc, log_loss = evaluate(model, clicks.held_out(step), args.batch_size, rows)
        stats = [jzch.stats(model.tables.table(name)) for name in criteo.FEATURES]
    columns = ["size", "hits", "misses", "admitted", "evicted", "dropped"]
    say(f"\n{pd.DataFrame(stats, criteo.FEATURES, columns).to_string()}")
    say(f"\nHeld out, after step {step}: AUC {auc:.4f}, log loss {log_loss:.4f}")


if __name__ == "__main__":
    common.run(main, criteo.DataError)
