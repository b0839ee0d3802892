"""How pickles_3.pickle and pickles_4.pickle were made. Never remake them.

JZCH_BACKEND=jax JAX_NUM_CPU_DEVICES=2 python tests/data/pickles_3.py PATH

Commit 54e8aa8, the last whose pickles name private classes, made the first. The commit that added
the second made that, in the format of jzch/_pickling.py. They have the groups of pickles_2.py, and
those of the classes that came after it.
"""

import dataclasses
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jzch

SECOND = runpy.run_path(str(Path(__file__).with_name("pickles_2.py")))


def build():
    batch = jzch.batch({"user": [7, None], "history": [[3, 4], [5]]}, pad_to={"history": 4})
    sharding = SECOND["two_devices"]()
    config = jzch.TableConfig(4, 2, eviction=SECOND["LRU"], segments=2, memory="host")
    features = {"user": "item", "history": jzch.Feature("item", "mean")}
    tables = {"item": dataclasses.replace(config, placement=range(1, 2), memory="device")}
    planned = jzch.plan(tables, features, batch, sharding)
    embed = jzch.nnx.EmbedCollection(planned, features, sharding=sharding, rngs=nnx.Rngs(0))
    grad = jzch.lookup_grad(embed.table("item"), batch["history"], np.ones((2, 2)))
    return SECOND["build"]() | {
        "batch": batch,
        "planned": {"host": config, **planned},
        "sharded": jax.device_get({"embed": embed, "grad": grad}),
    }


if __name__ == "__main__":
    SECOND["write"](Path(sys.argv[1]), build())
