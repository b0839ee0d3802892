"""A model whose collection gains, loses and renames tables, and whose tables train apart."""

import jax
import numpy as np
import optax
from flax import nnx

import jzch
from support.harness import OPTIMIZERS
from support.tiering import sharding_on

ADAM, WIDTH = OPTIMIZERS["adam"], 3


def config(capacity=200, features=WIDTH, **options):
    return jzch.TableConfig(capacity, features, **options)


class Model(nnx.Module):
    def __init__(self, tables, devices=1, seed=0):
        self.embed = jzch.nnx.EmbedCollection(
            tables, sharding=sharding_on(devices), rngs=nnx.Rngs(seed)
        )
        self.bias = nnx.Param(jax.numpy.zeros(()))


def start(tables, devices=1, tx=ADAM, seed=0):
    """Returns a new model and its optimizer."""
    model = Model(tables, devices, seed)
    return model, nnx.Optimizer(model, jzch.optim.partition(tx, optax.sgd(0.1)), wrt=nnx.Param)


def ids_for(stream, number, among):
    """Draws ids with no duplicates, so that every mesh gives the same bits."""
    rng = np.random.default_rng([number, *stream.encode()])
    return jzch.ids(rng.choice(among, 24, replace=False) << 33)


@nnx.jit(donate_argnums=(0, 1))
def _step(model, optimizer, inputs):
    def loss(model):
        squares = sum(((each - 1) ** 2).sum() for each in model.embed(inputs).values())
        return squares + (model.bias[...] - 1) ** 2

    optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])


def train(run, tables, numbers, tier=None, among=150, **was):
    """Trains each of the `tables` on ids seeded by its name, or by its old name in `was`."""
    for number in numbers:
        inputs = {name: ids_for(was.get(name, name), number, among) for name in tables}
        if tier:
            tier.fetch(*run, inputs)
        _step(*run, inputs)
    return run


def known(run, name):
    """Returns all that a table and its optimizer hold, sorted by id."""
    model, optimizer = run
    table = model.embed.table(name)
    keys, vectors = jzch.items(table)
    rows = np.asarray(jzch.locate(jax.device_get(table), jzch.ids(keys)))
    stack = model.embed._plan._stack_of(name)
    leaves = jax.tree.leaves_with_path(nnx.state(optimizer))
    (state,) = [a for keys, a in leaves if stack in str(keys) and "rows" in str(keys)]
    stats = jzch.stats(table)
    return {
        "items": (keys, vectors),
        "words": [np.asarray(a).reshape(table.rows, -1)[rows] for a in (table.slots, state)],
        "counts": [stats[key] for key in ("hits", "misses", "admitted", "evicted", "waiting")],
    }


def resume(path, run, *args, **options):
    nnx.update(run, jzch.checkpoint.restore(path, nnx.state(run), *args, **options))
    return run
