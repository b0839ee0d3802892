"""What the tests of tiers share: a stream of batches, and a plain table that is trained on it."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jzch
from jzch._base._hosts import to_host
from jzch._storage import _cache_mark
from support.harness import OPTIMIZERS, apply, assert_same_bits, normal
from support.invariants import HELD

IDS, CACHE, WIDTH, BATCH, STEPS = 2_000, 100, 5, 96, 160
KEYS = np.random.default_rng(0).integers(0, 2**64, IDS, dtype=np.uint64)
KEYS[:4] = 0, 2**64 - 1, 2**63, 2**32


@functools.cache
def batch(number):
    """Ids and a gradient. No id comes more than twice, so that any mesh gives the same sums."""
    rng = np.random.default_rng(number)
    odds = 1 / (np.arange(IDS) + 200)
    keys = rng.choice(KEYS, BATCH - 16, replace=False, p=odds / odds.sum()).tolist()
    entries = [*keys, *keys[:12], *[None] * 4]
    return jzch.ids([entries[i] for i in rng.permutation(BATCH)]), normal(rng, BATCH, WIDTH)


def sharding_on(devices):
    return None if devices == 1 else NamedSharding(Mesh(jax.devices()[:devices], "x"), P("x"))


def start(tx, capacity=CACHE, devices=1, **options):
    options.setdefault("sharding", sharding_on(devices))
    table = jzch.Table.create(capacity, WIDTH, eviction=None, seed=3, **options)
    return table, tx.init(table)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step(tx, table, state, ids, cotangent):
    vectors = jzch.lookup(table, ids)
    return *apply(tx, table, state, jzch.lookup_grad(table, ids, cotangent)), vectors


def train(tx, table, state, numbers, tier=None, outputs=None):
    for number in numbers:
        if tier is not None:
            table, state = tier.fetch(table, state, batch(number)[0])
        table, state, vectors = step(tx, table, state, *batch(number))
        if outputs is not None:
            outputs.append(np.asarray(vectors))
    return table, state


@functools.cache
def plain_run(rule, steps=STEPS):
    """A table with room for all, its state, and what each step read. Do not donate them."""
    tx, outputs = OPTIMIZERS[rule], []
    return *train(tx, *start(tx, IDS), range(steps), outputs=outputs), outputs


def assert_same_items(tier, table, plain):
    assert_same_bits(tier.items(table), jzch.items(plain))


def cached_ids(table):
    """Returns the ids that have a vector in the cache, sorted."""
    slots = to_host(table.slots)
    return np.sort(slots[slots[..., 3] >= HELD][:, :2].copy().view(np.uint64).ravel())


def store_of(kind, folder):
    return jzch.tiers.HostStore() if kind == "host" else jzch.tiers.DiskStore(folder / "store")


def without_mark(tree):
    """Returns the tree as if rebuilt from its arrays, so that only `heads` shows the tier."""
    return _cache_mark.unmarked(tree)
