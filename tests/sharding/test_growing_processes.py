"""Several processes grow a collection together, and resume it from its first configuration."""

import jax
import pytest
from flax import nnx
from support import children
from support.runs import KEYS, nnx_run

import jzch

TABLES = {"user": jzch.TableConfig(1_000, 4), "item": jzch.TableConfig(10, 4)}


@nnx.jit
def step(model, optimizer, ids):
    def loss(model):
        return sum(map(jax.numpy.sum, model({"user": ids, "item": ids}).values()))

    optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])


def grow_and_resume(pipe, address, processes, index, path):
    children.join(address, processes, index)
    run = nnx_run(TABLES, 4)
    for first in (0, 32):
        jzch.grow(*run, room=64, factor=8, budget=10**6)
        step(*run, jzch.ids(KEYS[first : first + 32]))
    jzch.checkpoint.save(path, nnx.state(run))
    fresh = nnx_run(TABLES, 4)
    nnx.update(fresh, jzch.checkpoint.restore(path, nnx.state(fresh), capacity="saved"))
    step(*fresh, jzch.ids(KEYS[64:96]))
    return fresh[0].table("item").capacity, jzch.items(fresh[0].table("item"))[0].tolist()


@pytest.mark.heavy
def test_two_processes_grow_and_resume_together(tmp_path):
    results = children.together(grow_and_resume, tmp_path / "run", processes=2, devices=2)
    assert results == [(640, sorted(KEYS[:96]))] * 2
