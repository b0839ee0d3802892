"""A stack with many features gives each its own answer, in a program that stays small."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import UNIT_SGD, apply, assert_close, normal

import jzch

NAMES = [f"f{n:02}" for n in range(40)]
KEYS, WIDTH = 20, 4
EMBED = jzch.linen.EmbedCollection({name: jzch.TableConfig(32, WIDTH) for name in NAMES})


def start():
    params = EMBED.init(jax.random.key(0), {NAMES[0]: jzch.ids([0])})["params"]
    return params, UNIT_SGD.init(params)


@jax.jit
def step(params, state, inputs, cotangents):
    def loss(params):
        named = inputs if isinstance(inputs, dict) else dict(zip(NAMES, inputs, strict=True))
        found = EMBED.apply({"params": params}, named)
        return sum(jnp.vdot(found[name], each) for name, each in cotangents.items()), found

    (_, found), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    return *apply(UNIT_SGD, params, state, grads), found


@pytest.mark.kernels
def test_features_of_mixed_sizes_train_as_dense_tables_do(rng):
    """Runs of one size, also of different shapes, between bags. The last feature is not used."""
    params, state = start()
    every = dict.fromkeys(NAMES, jzch.ids(np.arange(KEYS)))
    dense = jax.tree.map(np.array, EMBED.apply({"params": params}, every))
    shapes = [(6,)] * 9 + [(2, 3), "bags", "bags", (5,), (0,), (1,)] + [(6,)] * 25
    for _ in range(2):
        inputs, picks = {}, {}
        for name, shape in zip(NAMES, shapes, strict=True):
            size = (6,) if shape == "bags" else shape
            keys = np.ma.masked_array(rng.integers(KEYS, size=size), rng.random(size) < 0.2)
            inputs[name] = jzch.bags(keys, [4, 0, 2]) if shape == "bags" else jzch.ids(keys)
            picks[name] = np.eye(KEYS)[keys.data] * ~keys.mask[..., None]
            if shape == "bags":
                picks[name] = np.repeat(np.eye(3), [4, 0, 2], axis=1) @ picks[name]
        cotangents = {name: normal(rng, *picks[name].shape[:-1], WIDTH) for name in NAMES[:-1]}
        params, state, found = step(params, state, inputs, cotangents)
        for name in NAMES:
            assert_close(found[name], picks[name] @ dense[name])
        for name, each in cotangents.items():
            dense[name] -= picks[name].reshape(-1, KEYS).T @ each.reshape(-1, WIDTH)
    for name, vectors in EMBED.apply({"params": params}, every).items():
        assert_close(vectors, dense[name])
    assert jzch.stats(EMBED.table(params, NAMES[-1])).size == 0


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads a program for the CPU")
@pytest.mark.native
def test_no_feature_leaves_a_slice_of_its_own_to_compile():
    ids = jzch.ids(np.zeros((len(NAMES), 64), np.int64))
    cotangents = dict.fromkeys(NAMES, np.zeros((64, WIDTH), np.float32))
    text = step.lower(*start(), ids, cotangents).compile().as_text()
    assert "jzch_lookup" in text
    assert len(re.findall(r" slice\(", text)) < len(NAMES) / 2
