"""Prints the bytes that a device exchanges and holds in one sharded training step.

The figures are read from programs that are compiled for CPU devices and never run, so the tables
take no memory. Each device has the same batch and, but for the last line, the same capacity.
"""

import argparse
import functools
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jzch
from jzch._in_place import _hlo

COLLECTIVE = re.compile(r"(all-(to-all|gather|reduce)|collective-permute|reduce-scatter)(-done)?")
TX = jzch.optim.rowwise_adagrad(0.05)


class Cost(NamedTuple):
    """Bytes for one device. `exchanged` adds up the results of all the collectives, once each."""

    exchanged: int
    arguments: int
    temporaries: int


def step(table: jzch.Table, state: Any, ids: jzch.Ids) -> tuple[jzch.Table, Any]:
    def loss(table: jzch.Table) -> jax.Array:
        return (jzch.lookup(table, ids, combiner="sum") ** 2).mean()

    updates, state = TX.update(jzch.value_and_grad(loss)(table)[1], state, table)
    return optax.apply_updates(table, updates), state


def measure(mesh: Mesh, capacity: int, features: int, bags: int, length: int) -> Cost:
    """For a table of this capacity in all, and `bags` bags of `length` ids on each device."""
    split, whole = NamedSharding(mesh, P(mesh.axis_names)), NamedSharding(mesh, P())

    def abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=split if shape else whole)

    table = jax.eval_shape(functools.partial(jzch.Table.create, capacity, features, sharding=split))
    table = jax.tree.map(lambda x: abstract(x.shape, x.dtype), table)
    state = jax.tree.map(lambda x: abstract(x.shape, x.dtype), jax.eval_shape(TX.init, table))
    ids = jax.tree.map(lambda x: abstract((bags * mesh.size, length), x.dtype), jzch.ids([0]))
    compiled: Any = jax.jit(step, donate_argnums=(0, 1)).lower(table, state, ids).compile()
    exchanged = sum(
        shape.nbytes
        for computation in _hlo.parse(compiled.as_text()).computations.values()
        for instruction in computation.instructions.values()
        if COLLECTIVE.fullmatch(instruction.opcode)
        for shape in instruction.shapes
    )
    memory = compiled.memory_analysis()
    return Cost(exchanged, memory.argument_size_in_bytes, memory.temp_size_in_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 8, 64])
    parser.add_argument("--capacity", type=int, default=2**24, help="on each device")
    parser.add_argument("--largest", type=int, default=10**10, help="the last line's capacity")
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--bags", type=int, default=8192, help="on each device")
    parser.add_argument("--length", type=int, default=16, help="ids in a bag")
    args = parser.parse_args()
    most = max(args.devices)
    jax.config.update("jax_num_cpu_devices", most)

    print("| Devices | Capacity | Exchanged | Arguments | Temporaries |\n|---|---|---|---|---|")
    for count, capacity in [*((n, n * args.capacity) for n in args.devices), (most, args.largest)]:
        mesh = Mesh(np.array(jax.devices("cpu")[:count]), ("x",))
        cost = measure(mesh, capacity, args.features, args.bags, args.length)
        sizes = " | ".join(f"{size / 1e6:,.1f} MB" for size in cost)
        print(f"| {count} | {capacity:,} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
