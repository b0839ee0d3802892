"""A checkpoint written in format 1 opens, and trains on as the oracle of its day did."""

import json

import jax
import numpy as np
import pytest
from data.format_1 import HERE, RULES, create, step
from flax import nnx
from harness import HYPER, assert_close, padded, state_of

import jzch


def check(model, optimizer, expected, count):
    for name, rule in RULES.items():
        ids, vectors = jzch.items(model.table(name))
        assert ids.tolist() == expected[name]["ids"]
        assert_close(vectors, expected[name]["vectors"])
        state = nnx.as_pure(optimizer.opt_state).tables["plain" if name == "plain" else "both"]
        [own] = state.tables.values()
        rows = np.asarray(jzch.locate(model.table(name), padded(ids.tolist(), 16)))[: len(ids)]
        actual = state_of(rule, state._replace(tables=own), rows)
        np.testing.assert_allclose(actual, expected[name]["state"], rtol=1e-4, atol=1e-6)
        assert jax.device_get(state.count) == count


@pytest.mark.parametrize("capacity", [24, 100])
def test_a_checkpoint_of_format_1_opens_and_trains_on(capacity):
    record = json.loads((HERE / "format_1.json").read_text())
    assert record["hyper"] == {rule: HYPER[rule] for rule in RULES.values()}
    run = create(seed=0, capacity=capacity)
    nnx.update(run, jzch.checkpoint.restore(HERE / "format_1", nnx.state(run)))
    check(*run, record["saved"], 3)
    step(*run, jzch.ids(record["step"]["ids"]), np.float32(record["step"]["cotangent"]))
    check(*run, record["after"], 4)
