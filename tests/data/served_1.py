"""How served_1/ was made. Never remake it: later versions must open these files.

    PYTHONPATH=tests python tests/data/served_1.py

Each vector is on the grid of every dtype, so what the files must give is known without them.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jzch

FOLDER = Path(__file__).with_suffix("")
DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")
FIRST = {0: [0, 255, 17], 7: [-255, 0, -34], 2**64 - 1: [1, 86, 256]}
SECOND = {7: [255, 51, 0], 2**64 - 1: FIRST[2**64 - 1], 2**40: [0, 0, 255]}


def table_of(rows):
    table = jzch.Table.create(8, 3, init=jzch.init.uniform(-1, 2), seed=5)
    return jzch.insert(table, jzch.ids([*rows]), np.array([*rows.values()], np.float32))


if __name__ == "__main__":
    frozen = {dtype: jzch.serving.freeze(table_of(FIRST), dtype) for dtype in DTYPES}
    jzch.serving.save(FOLDER / "frozen.safetensors", frozen | {"more": [jnp.arange(2), "text"]})
    with jzch.serving.Publisher(FOLDER / "versions", "int8") as publisher:
        for number, rows in enumerate([FIRST, SECOND], 1):
            publisher.publish({"table": table_of(rows), "number": jnp.int32(number)})
    (FOLDER / "versions/publisher.lock").unlink(missing_ok=True)
