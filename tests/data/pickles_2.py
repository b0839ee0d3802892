"""How pickles_2.pickle was made. Never remake it: later versions must load it.

With commit afd0881 installed: JZCH_BACKEND=jax JAX_NUM_CPU_DEVICES=2 python tests/data/pickles_2.py

It has one of each thing that a user may have pickled, with NumPy arrays. Each group is a pickle of
its own, since some name classes inside JAX or Flax, which may move. `build` also runs on the
current version, to give what the file must equal.
"""

import pickle
import tempfile
import types
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jzch

TX = jzch.optim.skip_nonfinite(jzch.optim.partition(jzch.optim.adagrad(0.5)))
PIPELINE = jzch.pipeline.semi_sync(jzch.lookup, lambda _, vectors, __: vectors.sum(), TX)
LRU = jzch.evict.lru()  # The default when the file was made.
IDS = [3, None, 2**63 + 5]


def public(module=jzch):
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def two_devices():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))


def step(table, state, grad):
    updates, state = TX.update(grad, state, table)
    return optax.apply_updates(table, updates), state


def build():
    ids, bags = jzch.ids(IDS), jzch.bags([[3, 4], [], [3]], weights=[[1, 2], [], [3]], pad_to=4)
    options = {"init": jzch.init.uniform(0.5), "admission": jzch.admit.with_probability(1.0)}
    table = jzch.Table.create(10, 2, seed=7, eviction=jzch.evict.lfu(9), segments=2, **options)
    grad = jzch.lookup_grad(table, bags, np.ones((3, 2)))
    table, state = step(table, TX.init(table), grad)
    untouched = jzch.lookup_grad(table, ids, np.ones((3, 2)), touch=False)
    configs = {
        "user": jzch.TableConfig(4, 2, eviction=LRU, admission=jzch.admit.after(2), segments=2),
        "item": jzch.TableConfig(6, 2, eviction=LRU, admission=jzch.admit.after(2), segments=2),
    }
    features = {"viewer": jzch.Feature("user", "mean"), "target": "item"}
    collection = jzch.nnx.EmbedCollection(configs, features, rngs=nnx.Rngs(0))
    embed = jzch.nnx.EmbedBag(4, 2, "mean", eviction=LRU, segments=1, rngs=nnx.Rngs(0))
    embed.table = table
    frozen = jzch.serving.freeze(embed, "int8")
    sharded = jzch.linen.Embed(4, 2, eviction=LRU, sharding=two_devices(), segments=2)
    with tempfile.TemporaryDirectory() as folder:
        jzch.checkpoint.save(Path(folder, "run"), {"table": table, "state": state})
        described = jzch.checkpoint.describe(Path(folder, "run"))
    trees = {
        "trees": {
            "ids": ids,
            "bags": bags,
            "table": table,
            "state": state,
            "per_row": jzch.optim.per_row(optax.sgd(0.1, 0.9)).init(table),
            "carry": PIPELINE.init(table, ids),
            "stack": collection.table("item"),
            "frozen": frozen.table,
        },
        "gradients": [grad, untouched],
        "modules": {"embed": embed, "frozen": frozen, "collection": collection},
        "variables": {
            "live": nnx.state(embed),
            "frozen": nnx.state(frozen),
            "optimizer": nnx.state(nnx.Optimizer(embed, TX, wrt=nnx.Param)),
            "linen": sharded.init(jax.random.key(0), ids),
        },
    }
    values = [configs, features, jzch.stats(table), described]
    return jax.device_get(trees) | {
        "graph": nnx.graphdef(collection),
        "linen": jzch.linen.EmbedCollection(configs, features),
        "values": [*values, jzch.serving.Published(1, 2, 3, 4, True)],
        "report": jzch.check_in_place(jax.jit(lambda table: table), table),
        "public": dict(public()),
    }


def write(path, groups):
    path.write_bytes(pickle.dumps({name: pickle.dumps(group) for name, group in groups.items()}))


if __name__ == "__main__":
    write(Path(__file__).with_suffix(".pickle"), build())
