"""The training steps that are compiled for H100s, with their batches and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
from support.harness import apply

import jzch

IDS = jzch.ids(np.arange(8192).reshape(1024, 8))
# Each kind of step: its combiner, and its batch.
BATCHES = {
    "unpooled": (None, IDS),
    "pooled": ("mean", IDS),
    "jagged": ("sum", jzch.bags(np.arange(7168), np.full(1024, 7), pad_to=8192)),
}
MESHES = {"1": (), "mesh of 1": (1,), "4": (4,), "2x2": (2, 2)}
UNALIASED = jax.__version_info__ < (0, 12, 1)


def step(tx, combiner, table, state, batch):
    def loss(table):
        return jnp.sin(jzch.lookup(table, batch, combiner=combiner)).sum()

    value, grad = jzch.value_and_grad(loss)(table)
    return apply(tx, table, state, grad), value


def steps(tx, combiner, table, state, batches):
    return jax.lax.scan(lambda held, each: step(tx, combiner, *held, each), (table, state), batches)


def shard_bytes(array):
    return array.dtype.itemsize * np.prod(array.sharding.shard_shape(array.shape))
