"""How format_1/ and format_1.json were made. Never remake them: later versions must open these.

    JAX_NUM_CPU_DEVICES=3 PYTHONPATH=tests python tests/data/format_1.py

A model trains on three devices, so that its tables have padding, and is saved. The JSON comes from
the dict oracle, which is given the initial vectors and never sees a trained table or a file.
"""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from support.harness import HYPER, OPTIMIZERS, oracle_for, random_keys

import jzch

HERE = Path(__file__).parent
RULES = {"user": "adagradw", "item": "adagradw", "plain": "adam"}


class Model(nnx.Module):
    def __init__(self, seed, capacity=24, placement="row_wise", sharding=None):
        rngs = nnx.Rngs(seed)
        tables = {
            "user": jzch.TableConfig(capacity, 2, init=jzch.init.normal(0.5)),
            "item": jzch.TableConfig(capacity, 2, placement=placement),
        }
        self.both = jzch.nnx.EmbedCollection(tables, sharding=sharding, rngs=rngs)
        self.plain = jzch.nnx.Embed(capacity, 2, sharding=sharding, rngs=rngs)

    def table(self, name):
        return self.plain.table if name == "plain" else self.both.table(name)


def create(*args, **kwargs):
    model = Model(*args, **kwargs)
    tx = jzch.optim.partition({"both": OPTIMIZERS["adagradw"], "plain": OPTIMIZERS["adam"]})
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, ids, cotangent):
    def loss(model):
        vectors = [*model.both({"user": ids, "item": ids}).values(), model.plain(ids)]
        return sum((each * cotangent).sum() for each in vectors)

    optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])


def contents(oracle):
    keys = sorted(oracle.vectors)
    return {
        "ids": keys,
        "vectors": [oracle.vectors[key].tolist() for key in keys],
        "state": [np.hstack(oracle.states[key]).tolist() for key in keys],
    }


def main():
    rng = np.random.default_rng(1)
    keys = [0, 2**64 - 1, *random_keys(rng, 12)]
    batches = [keys[:8], keys[4:12], keys[2:10], [*keys[:2], *keys[8:]]]
    cotangents = rng.integers(-8, 9, (4, 8, 2)).astype(np.float32) / 4
    mesh = jax.sharding.Mesh(jax.devices()[:3], "x")
    model, optimizer = create(7, 24, "table_wise", jax.NamedSharding(mesh, jax.P("x")))
    oracles = {name: oracle_for(model.table(name), keys, rule) for name, rule in RULES.items()}

    def update(i):
        for oracle in oracles.values():
            oracle.update([[key] for key in batches[i]], cotangents[i])

    for i in range(3):
        step(model, optimizer, jzch.ids(batches[i]), cotangents[i])
        update(i)
    model.plain.table = jzch.remove(model.plain.table, jzch.ids(keys[:1]))
    oracles["plain"].remove(keys[:1])
    jzch.checkpoint.save(HERE / "format_1", nnx.state((model, optimizer)))

    record = {"hyper": {rule: HYPER[rule] for rule in RULES.values()}}
    record["saved"] = {name: contents(oracle) for name, oracle in oracles.items()}
    record["step"] = {"ids": batches[3], "cotangent": cotangents[3].tolist()}
    update(3)
    record["after"] = {name: contents(oracle) for name, oracle in oracles.items()}
    (HERE / "format_1.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
