"""`jzch.Collection` by itself, and the Flax modules that hold one."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from support.harness import assert_same_bits
from support.meshes import Layout

import jzch

TABLES = {"user": jzch.TableConfig(100, 2), "item": jzch.TableConfig(100, 3)}
FEATURES = {"user": "user", "seen": jzch.Feature("item", "sum")}
EMBED = jzch.Collection(TABLES, FEATURES)
BATCH = jzch.batch({"user": [1, 2], "seen": [[7, 8], []]})


def filled(embed):
    params = embed.init(3)
    for name, ids, vectors in [
        ("user", [1, 2], [[1, 2], [3, 4]]),
        ("item", [7, 8], [[1, 0, 1], [0, 5, 1]]),
    ]:
        table = jzch.insert(embed.table(params, name), jzch.ids(ids), vectors)
        params = embed.with_table(params, name, table)
    return params


@pytest.mark.parametrize("backend", ["native", "jax"], indirect=True)
def test_it_is_an_argument_of_jit(backend):
    lookup = jax.jit(lambda embed, *args: embed.lookup(*args, dtype=jnp.bfloat16, concatenate=True))
    found = lookup(EMBED, filled(EMBED), BATCH)
    assert found.dtype == jnp.bfloat16
    assert found.tolist() == [[1, 2, 1, 5, 2], [3, 4, 0, 0, 0]]


def test_the_flax_modules_have_its_parameters():
    module = jzch.nnx.EmbedCollection(TABLES, FEATURES, rngs=nnx.Rngs(0))
    assert_same_bits(module(BATCH), EMBED.lookup(EMBED.init(nnx.Rngs(0).params()), BATCH))
    params = filled(EMBED)
    linen = jzch.linen.EmbedCollection(TABLES, FEATURES)
    assert_same_bits(linen.apply({"params": params}, BATCH), EMBED.lookup(params, BATCH))


def test_a_seed_fixes_the_initial_vectors():
    first, same, other = (EMBED.lookup(EMBED.init(seed), BATCH)["user"] for seed in (1, 1, 2))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_copies_are_equal_and_keep_their_mesh():
    assert pickle.loads(pickle.dumps(EMBED)) == EMBED != jzch.Collection(TABLES)
    sharding = NamedSharding(Layout((2,)).mesh, jax.P("x"))
    embed = copy.copy(jzch.Collection(TABLES, FEATURES, sharding=sharding))
    params = filled(embed)
    assert all(stack.weights.sharding.mesh == sharding.mesh for stack in params.values())
    assert embed.lookup(params, BATCH)["seen"].tolist() == [[1, 5, 2], [0, 0, 0]]


def test_the_summary_follows_resized_parameters():
    params, _ = jzch.resize(EMBED.init(), {"user": 54_321})
    assert "54,321" in EMBED.summary(BATCH, params=params)
    assert "54,321" not in EMBED.summary(BATCH)


def test_other_parameters_are_refused():
    params = EMBED.init()
    for wrong in ({"embed": params}, jzch.Table.create(10, 2), None):
        with pytest.raises(ValueError, match="the dict that this collection's init gave"):
            EMBED.lookup(wrong, BATCH)
        with pytest.raises(ValueError, match=r"has the tables \['user'\]"):
            EMBED.table(wrong, "user")
    with pytest.raises(KeyError, match="no table 'shop'"):
        EMBED.table(params, "shop")
