"""What the tests of sharding share: meshes, and one history of batches to train on each.

Compiling is most of the cost, so each mesh compiles one step and feeds it every kind of batch.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jzch
from support.harness import (
    OPTIMIZERS,
    apply,
    as_bags,
    normal,
    random_keys,
)
from support.invariants import segment_of
from support.marks import slow_except

CAPACITY, WIDTH = 4091, 4
SINGLES, BAGS, ENTRIES = 640, 64, 640  # Divisible by 8 devices, and not by 3.
TX = jzch.optim.skip_nonfinite(OPTIMIZERS["adagradw"])


class Layout(NamedTuple):
    """A mesh with axes x and y, and the axes that the table and the batch are split over."""

    shape: tuple[int, ...]
    table: object = "x"
    batch: object = "x"
    explicit: bool = False
    ambient: bool = False  # Whether `jax.set_mesh` is in force.

    @property
    def mesh(self):
        size, rank = math.prod(self.shape), len(self.shape)
        if jax.device_count() < size:
            pytest.skip(f"needs {size} devices")
        kind = AxisType.Explicit if self.explicit else AxisType.Auto
        devices = np.reshape(jax.devices()[:size], self.shape)
        return Mesh(devices, ("x", "y")[:rank], axis_types=(kind,) * rank)

    def context(self):
        return jax.set_mesh(self.mesh) if self.ambient else contextlib.nullcontext()

    def create(self, capacity=CAPACITY, **options):
        sharding = NamedSharding(self.mesh, P(self.table)) if self.table else None
        return jzch.Table.create(capacity, WIDTH, sharding=sharding, **options)

    def put(self, batch, *lead):
        if not self.shape:
            return batch
        return jax.device_put(batch, NamedSharding(self.mesh, P(*lead, self.batch)))


ONE = Layout((), None)
LAYOUTS = {
    "1": Layout((1,), explicit=True),
    "2-explicit-replicated-batch": Layout((2,), batch=None, explicit=True),
    "3-uneven-batch": Layout((3,), batch=None),
    "4-set-mesh": Layout((4,), ambient=True),
    "8-explicit-set-mesh": Layout((8,), explicit=True, ambient=True),
    "2x4-replicas": Layout((2, 4), "y", ("x", "y")),
    "2x4-explicit-both-axes": Layout((2, 4), ("y", "x"), "x", explicit=True),
    "2-unsharded-table": Layout((2,), None),
}


def each_layout(*names, quick=None):
    """If `quick` names some of the layouts, the others are slow."""
    names = names or LAYOUTS
    layouts = [LAYOUTS[name] for name in names]
    layouts = slow_except([LAYOUTS[name] for name in quick or names], layouts)
    return pytest.mark.parametrize("layout", layouts, ids=names)


class Example(NamedTuple):
    """One step's input, as Python lists, with the gradients of the two lookups' outputs."""

    singles: list
    bags: list
    weights: list
    cotangents: tuple
    parts: int = 1  # How many `Bags` are made and then concatenated.

    def batch(self):
        each = BAGS // self.parts
        parts = [
            as_bags(self.bags[i : i + each], ENTRIES // self.parts, self.weights[i : i + each])
            for i in range(0, BAGS, each)
        ]
        bags = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return jzch.ids(self.singles), bags, self.cotangents


def example(rng, keys, lengths, parts=1):
    def draw(n):
        return [keys[i] for i in rng.integers(len(keys), size=n)]

    weights = [normal(rng, n).tolist() for n in lengths]
    cotangents = normal(rng, SINGLES, WIDTH), normal(rng, BAGS, WIDTH)
    return Example(draw(SINGLES), [draw(n) for n in lengths], weights, cotangents, parts)


@functools.cache
def crowd():
    """Many more ids than a segment has rows, all of the first segment and so of one shard."""
    keys = np.array(random_keys(np.random.default_rng(1), 24_000), np.uint64)
    return keys[segment_of(ONE.create(), keys) == 0].tolist()


@functools.cache
def history():
    """The examples that fit in the table, and then those that make it evict and drop."""
    rng = np.random.default_rng(2)
    keys = [*random_keys(rng, 300), *[None] * 20]
    even, skewed = rng.integers(0, 11, BAGS), [600, *[0] * (BAGS - 3), 1, 2]
    roomy = [
        example(rng, keys, even),
        example(rng, keys, even, parts=8),
        example(rng, keys, skewed),  # Entries lie on later devices than their bag.
        example(rng, keys, [*[0] * (BAGS - 8), *[9] * 8]),  # Entries lie on earlier devices.
        example(rng, [None], even),
        example(rng, keys[:1], even),
        example(rng, crowd()[:400], even),
    ]
    full = [example(rng, random_keys(rng, 5000), even) for _ in range(7)]
    return roomy, [*full, *(example(rng, crowd()[:n], even) for n in (700, 3000, 900))]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(table, state, singles, bags, cotangents):
    def loss(params):
        table, weights = params
        weighted = jax.tree.map(lambda leaf: weights if leaf is bags.weights else leaf, bags)
        outputs = jzch.lookup(table, singles), jzch.lookup(table, weighted, combiner="mean")
        return sum(jnp.sum(a * b) for a, b in zip(outputs, cotangents, strict=True)), outputs

    (_, outputs), (grad, slopes) = jzch.value_and_grad(loss, has_aux=True)((table, bags.weights))
    return *apply(TX, table, state, grad), (*outputs, slopes, jzch.optim.global_norm(grad))


@functools.cache
def trained(layout):
    """The table, its state and each step's outputs, after the whole history."""
    outputs = []
    roomy, full = history()
    with layout.context():
        table = layout.create()
        state = TX.init(table)
        if layout.shape:  # Place both as a step returns them, so that it compiles once.
            table, state = jax.tree.map(functools.partial(on_mesh, layout), (table, state))
        for each in roomy + full:
            table, state, out = step(table, state, *layout.put(each.batch()))
            outputs.append(jax.device_get(out))
    return table, state, outputs


def on_mesh(layout, array):
    if isinstance(array.sharding, NamedSharding):
        return array
    return jax.device_put(array, NamedSharding(layout.mesh, P()))
