"""How pickles_1.pickle was made. Never remake it: later versions must load it.

With commit c4bdb4f installed: python tests/data/pickles_1.py

It has one of each thing that a user may have pickled, with NumPy arrays. `build` also runs on the
current version, to give what the file must equal.
"""

import dataclasses
import operator
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jzch

TX = jzch.optim.skip_nonfinite(jzch.optim.partition(jzch.optim.adagrad(0.5)))
PIPELINE = jzch.pipeline.semi_sync(jzch.lookup, lambda _, vectors, __: vectors.sum(), TX)
IDS = [3, None, 2**63 + 5]
LRU = jzch.evict.lru()  # The default when the file was made.
FUNCTIONS = (
    "accumulate bags check_in_place ids insert items locate lookup lookup_grad prune remove resize "
    "stats value_and_grad optim.adagrad optim.adagradw optim.adam optim.count optim.partition "
    "optim.rowwise_adagrad optim.rowwise_adam optim.sgd optim.global_norm evict.lru admit.after"
)


def step(table, state, grad):
    grad = dataclasses.replace(grad, _token=jax.random.key(0))
    updates, state = TX.update(grad, state, table)
    return optax.apply_updates(table, updates), state


def build():
    ids, bags = jzch.ids(IDS), jzch.bags([[3, 4], [], [3]], weights=[[1, 2], [], [3]], pad_to=4)
    options = {"init": jzch.init.uniform(0.5), "admission": jzch.admit.with_probability(1.0)}
    table = jzch.Table.create(10, 2, seed=7, eviction=jzch.evict.lfu(9), **options)
    grad = jzch.lookup_grad(table, bags, np.ones((3, 2)))
    table, state = step(table, TX.init(table), grad)
    configs = {"user": jzch.TableConfig(10, 2, eviction=LRU, admission=jzch.admit.after(2))}
    features = {"viewer": jzch.Feature("user", "mean")}
    collection = jzch.nnx.EmbedCollection(configs, features, rngs=nnx.Rngs(0))
    trees = {"ids": ids, "bags": bags, "table": table, "state": state}
    trees |= {"carry": PIPELINE.init(table, ids), "stack": collection.table("user")}
    return {
        "trees": jax.device_get(trees),
        "grad": jax.device_get(dataclasses.replace(grad, _token=None)),  # JAX's own may move.
        "values": [configs, features, jzch.stats(table), collection._plan, jzch.TableFullWarning],
        "report": jzch.check_in_place(jax.jit(jzch.remove), table, ids),
        "functions": [operator.attrgetter(name)(jzch) for name in FUNCTIONS.split()],
    }


if __name__ == "__main__":
    Path(__file__).with_suffix(".pickle").write_bytes(pickle.dumps(build()))
