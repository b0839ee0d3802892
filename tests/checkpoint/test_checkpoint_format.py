"""Checkpoints and stores written in format 1 open, with all that the oracle of their day had."""

import json
import shutil

import jax
import numpy as np
import pytest
from data import tiered_1
from data.format_1 import HERE, RULES, create, step
from flax import nnx
from support.harness import HYPER, assert_close, assert_same_bits, by_id, padded, state_of
from support.tiering import IDS, start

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


@pytest.mark.parametrize(("capacity", "source"), [(24, "like"), (100, "like"), (2, "saved")])
def test_a_checkpoint_of_format_1_opens_and_trains_on(capacity, source):
    record = json.loads((HERE / "format_1.json").read_text())
    assert record["hyper"] == {rule: HYPER[rule] for rule in RULES.values()}
    run = create(seed=0, capacity=capacity)
    nnx.update(run, jzch.checkpoint.restore(HERE / "format_1", nnx.state(run), capacity=source))
    check(*run, record["saved"], 3)
    cast = jax.tree.map(lambda a: a.astype(np.float32).astype(a.dtype), run[0].table("plain"))
    with pytest.raises(ValueError, match="ruins its ids"):
        jzch.items(cast)
    step(*run, jzch.ids(record["step"]["ids"]), np.float32(record["step"]["cotangent"]))
    check(*run, record["after"], 4)


def arrays_in(name):
    with np.load(tiered_1.HERE / name) as file:
        return [file[f"arr_{i}"] for i in range(len(file))]


@pytest.mark.parametrize("source", ["checkpoint", "store"])
def test_tiered_records_of_format_1_open_whole(source, tmp_path):
    like = start(tiered_1.TX)
    shutil.copytree(tiered_1.HERE / "store", tmp_path / "store")
    folder = tmp_path / ("store" if source == "store" else "new")
    with jzch.tiers.Tier(jzch.tiers.DiskStore(folder)) as tier:
        if source == "store":
            run = jax.tree.unflatten(jax.tree.structure(like), arrays_in("cache.npz"))
        else:
            run = jzch.checkpoint.restore(tiered_1.HERE / "run", like, tier=tier)
        jzch.checkpoint.save(tmp_path / "again", run, tier=tier)
    plain = jzch.checkpoint.restore(tmp_path / "again", start(tiered_1.TX, IDS))
    assert_same_bits(jax.tree.leaves(by_id(*plain)), arrays_in("plain.npz"))
