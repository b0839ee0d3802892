"""What the tests of serving share: small tables and models, and comparisons by id."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
import xxhash
from flax import linen as nn
from flax import nnx

import jzch
from jzch.serving import Replica, _stack
from jzch.serving._model import host_copy
from support.harness import normal, padded, random_keys

DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")
TABLES = {
    "user": jzch.TableConfig(200, 4),
    "item": jzch.TableConfig(300, 4, init=jzch.init.uniform(-1, 2)),
    "unused": jzch.TableConfig(50, 4),
    "wide": jzch.TableConfig(100, 7, dtype=jnp.bfloat16),
}
FEATURES = {"user": "user", "wide": "wide", "item": jzch.Feature("item", "sum")}
KEYS = random_keys(np.random.default_rng(5), 64)


def filled(rng, count=300, features=5, capacity=None, **options):
    """A table, its ids, and their vectors as it holds them."""
    keys = random_keys(rng, count)
    table = jzch.Table.create(capacity or count, features, **options)
    vectors = normal(rng, count, features)
    return jzch.insert(table, jzch.ids(keys), vectors), keys, vectors.astype(table.dtype)


def contents(table):
    ids, vectors = jzch.items(table)
    return {key: vector.tobytes() for key, vector in zip(ids.tolist(), vectors, strict=True)}


def assert_same_table(actual, expected, probes=KEYS):
    """Asserts equal ids and vector bits, both listed and looked up, and for unseen ids too."""
    assert contents(actual) == contents(expected)
    keys = [*jzch.items(expected)[0].tolist(), *probes]
    ids = padded(keys, -(-len(keys) // 1024) * 1024)
    np.testing.assert_array_equal(
        np.asarray(jzch.lookup(actual, ids)), np.asarray(jzch.lookup(expected, ids)), strict=True
    )


def on_accelerator(answer=True):
    """Decides whether replicas build their next version on the devices, or on the host."""
    return mock.patch.object(_stack, "_is_accelerator", return_value=answer)


class Twins:
    """Two replicas, which build versions on the devices and on the host, and must agree."""

    def __init__(self, folder, like=None, **options):
        self._on_device, self._on_host = (Replica(folder, like, **options) for _ in range(2))

    version = property(lambda self: self._on_device.version)
    params = property(lambda self: self._on_device.params)

    def refresh(self, version=None):
        with on_accelerator():
            number = self._on_device.refresh(version)
        with on_accelerator(False):
            assert self._on_host.refresh(version) == number
        if number:
            leaves = map(jax.tree.leaves, (self.params, self._on_host.params))
            for ours, theirs in zip(*leaves, strict=True):
                if isinstance(theirs, jax.Array):
                    assert (ours.sharding, ours.committed) == (theirs.sharding, theirs.committed)
                np.testing.assert_array_equal(host_copy(ours), host_copy(theirs), strict=True)
        return number


def inputs():
    """Returns a batch in which half of the ids are held."""
    bags = jzch.bags([KEYS[i : i + i % 4] for i in range(24, 40)], pad_to=32)
    return {"user": jzch.ids(KEYS[24:40]), "item": bags, "wide": jzch.ids(KEYS[24:40])}


def _trained(table, seed):
    vectors = normal(np.random.default_rng(seed), 32, table.features)
    return jzch.insert(table, jzch.ids(KEYS[:32]), vectors)


class Net(nnx.Module):
    def __init__(self, seed=0, sharding=None):
        rngs = nnx.Rngs(seed)
        self.embed = jzch.nnx.Embed(100, 3, sharding=sharding, rngs=rngs)
        self.tied = self.embed
        self.bag = jzch.nnx.EmbedBag(100, 2, "mean", sharding=sharding, rngs=rngs)
        self.many = jzch.nnx.EmbedCollection(TABLES, FEATURES, sharding=sharding, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(23, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])

    def __call__(self, batch):
        own = self.embed(batch["user"]), self.tied(batch["wide"]), self.bag(batch["item"])
        return self.layers[0](jnp.concatenate([*own, *jax.tree.leaves(self.many(batch))], -1))

    def fill(self):
        self.embed.table, self.bag.table = (
            _trained(self.embed.table, 0),
            _trained(self.bag.table, 1),
        )
        for seed, name in enumerate(["user", "item", "wide"]):
            self.many.set_table(name, _trained(self.many.table(name), seed))
        return self


class LinenNet(nn.Module):
    sharding: object = None

    @nn.compact
    def __call__(self, batch):
        own = jzch.linen.Embed(100, 3, sharding=self.sharding, name="embed")(batch["user"])
        many = jzch.linen.EmbedCollection(TABLES, sharding=self.sharding, name="many")(batch)
        return nn.Dense(2)(jnp.concatenate([own, *jax.tree.leaves(many)], -1))


def linen_variables(net):
    variables = net.init(jax.random.key(0), inputs())
    params, many = variables["params"], jzch.linen.EmbedCollection(TABLES, sharding=net.sharding)
    for seed, name in enumerate(["user", "item", "wide"]):
        table = _trained(many.table(params["many"], name), seed)
        params["many"] = many.with_table(params["many"], name, table)
    return variables


def assign(table, keys, vectors):
    rows = np.zeros((256, table.features), np.float32)
    rows[: len(keys)] = vectors
    return jzch.insert(table, padded(keys, 256), rows)


def version(folder, number):
    return folder / f"version-{number:012d}.safetensors"


def opened(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata(), safetensors.numpy.load_file(path)


def documented_checksum(text, tensors):
    lines = (
        f"\n{name} {a.dtype.name} {list(a.shape)}\n".encode() + a.tobytes()
        for name, a in sorted(tensors.items())
    )
    return xxhash.xxh3_128_hexdigest(text.encode() + b"".join(lines))


def rewrite(path, change):
    """Changes a served file and writes the correct checksum, as another program might."""
    metadata, tensors = opened(path)
    change(header := json.loads(metadata["jzch"]), tensors)
    text = json.dumps(header)
    metadata = {"jzch": text, "checksum": documented_checksum(text, tensors)}
    safetensors.numpy.save_file(tensors, path, metadata)
