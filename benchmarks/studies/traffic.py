"""Prints the bytes that a device exchanges and holds in a step of MLPerf's DLRM-DCNv2.

The figures are read from programs that are compiled for CPU devices and never run, so the tables
take no memory. The step is a lookup, sum pooling and row-wise Adagrad, with no dense layers.
"""

import argparse
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

from gpu.models import MLPERF

import jzch
import jzch.linen
from jzch._in_place import _hlo

COLLECTIVE = re.compile(r"(all-(to-all|gather|reduce)|collective-permute)(-done)?")
TX = jzch.optim.rowwise_adagrad(0.05)


class Model(NamedTuple):
    """`tables` has each table's capacity and ids per bag. `examples` is the number per device."""

    tables: Sequence[tuple[int, int]] = MLPERF
    width: int = 128
    examples: int = 6912
    dtype: str = "float32"  # The output's dtype.
    planned: bool = False


class Cost(NamedTuple):
    """Bytes for one device. `exchanged` adds up the results of all the collectives, once each."""

    exchanged: int
    arguments: int
    temporaries: int


def step(embed: Any, params: Any, state: Any, batch: Any, cotangent: jax.Array) -> Any:
    def loss(params: Any) -> Any:
        vectors = embed.apply(params, batch, concatenate=True)
        return jnp.sum(vectors * cotangent), vectors

    (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, vectors


def step_on(mesh: Mesh, model: Model) -> tuple[Any, tuple[Any, ...]]:
    """The step, and its abstract arguments."""
    split, replicated = NamedSharding(mesh, P(mesh.axis_names)), NamedSharding(mesh, P())

    def abstract(tree: Any, examples: tuple[int, ...] = ()) -> Any:
        def leaf(array: Any) -> jax.ShapeDtypeStruct:
            shape = examples + array.shape[len(examples) :]
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=split if shape else replicated)

        return jax.tree.map(leaf, tree)

    named = {f"table{i:03}": table for i, table in enumerate(model.tables)}
    tables = {name: jzch.TableConfig(rows, model.width) for name, (rows, _) in named.items()}
    features = {name: jzch.Feature(name, "sum") for name in named}
    example = jzch.batch({name: np.zeros((1, n), int) for name, (_, n) in named.items()})
    cotangent = jnp.zeros((1, len(named) * model.width), model.dtype)
    batch, cotangent = abstract((example, cotangent), (model.examples * mesh.size,))
    options: Any = {"sharding": split, "dtype": model.dtype, "devices_per_host": min(mesh.size, 8)}
    if model.planned:
        tables = jzch.plan(tables, features, batch, **options)
    embed = jzch.linen.EmbedCollection(tables, features, **options)
    boxed = jax.eval_shape(embed.init, jax.random.key(0), {})["params"]
    params = abstract({"params": {name: box.value for name, box in boxed.items()}})
    state = abstract(jax.eval_shape(TX.init, params))
    return functools.partial(step, embed), (params, state, batch, cotangent)


def cost_of(compiled: Any) -> Cost:
    exchanged = sum(
        shape.nbytes
        for computation in _hlo.parse(compiled.as_text()).computations.values()
        for instruction in computation.instructions.values()
        if COLLECTIVE.fullmatch(instruction.opcode)
        for shape in instruction.shapes
    )
    memory = compiled.memory_analysis()
    return Cost(exchanged, memory.argument_size_in_bytes, memory.temp_size_in_bytes)


def measure(mesh: Mesh, model: Model) -> Cost:
    function, arguments = step_on(mesh, model)
    return cost_of(jax.jit(function, donate_argnums=(0, 1)).lower(*arguments).compile())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--examples", type=int, default=6912, help="on each device")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(args.devices))

    print("| Devices | Output | Placement | Exchanged | Arguments | Temporaries |")
    print("|---|---|---|---|---|---|")
    for count, dtype in ((count, dtype) for count in args.devices for dtype in args.dtypes):
        mesh = Mesh(np.array(jax.devices("cpu")[:count]), ("x",))
        for planned, placement in ((False, "Default"), (True, "Planned")):
            cost = measure(mesh, Model(examples=args.examples, dtype=dtype, planned=planned))
            sizes = " | ".join(f"{size / 1e6:,.0f} MB" for size in cost)
            print(f"| {count} | {dtype} | {placement} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
