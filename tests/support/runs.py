"""Small training runs on any number of devices, for the tests of checkpoints."""

import jax
import numpy as np
import optax
from flax import nnx

import jzch
from support.harness import OPTIMIZERS, normal, random_keys, train

TX = OPTIMIZERS["adagradw"]
MODEL_TX = jzch.optim.partition(TX, optax.adam(0.1))
KEYS = random_keys(np.random.default_rng(0), 600)


def split(devices):
    if devices == 1:
        return None
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "x"), jax.P("x"))


def create(devices=1, capacity=100, tx=TX, features=4, **options):
    table = jzch.Table.create(capacity, features, sharding=split(devices), **options)
    return {"table": table, "state": tx.init(table)}


def batches(steps, keys=KEYS):
    """No id repeats in a batch, so that no sum depends on the mesh."""
    for step in steps:
        rng = np.random.default_rng(step)
        yield [keys[i] for i in rng.permutation(len(keys))[:48]], normal(rng, 48, 4)


def advance(run, steps, keys=KEYS, tx=TX):
    table, state = run["table"], run["state"]
    for ids, cotangent in batches(steps, keys):
        table, state = train(tx, table, state, jzch.ids(ids), cotangent)
    return {"table": table, "state": state}


def nnx_run(tables, devices=1):
    model = jzch.nnx.EmbedCollection(tables, sharding=split(devices), rngs=nnx.Rngs(devices))
    return model, nnx.Optimizer(model, MODEL_TX, wrt=nnx.Param)
