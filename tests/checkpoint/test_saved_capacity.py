"""Resuming a run whose tables have grown, from its first configuration."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from support.harness import assert_same_bits, held, padded
from support.marks import needs_devices
from support.runs import KEYS, TX, advance, create, nnx_run, split

import jzch
from jzch.checkpoint import restore, save

TABLES = {"user": jzch.TableConfig(1_000, 4), "item": jzch.TableConfig(10, 4)}


@nnx.jit
def step(model, optimizer, ids):
    def loss(model):
        return sum((each**2).sum() for each in model({"user": ids, "item": ids}).values())

    optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])


def resized_run(devices=1, tables=TABLES):
    """The items are over their capacity, so the stack is not as any configs would plan it."""
    run = nnx_run(tables, devices)
    for first in range(0, 400, 20):
        step(*run, padded(KEYS[first : first + 20], 32))
    jzch.prune(run[0], idle={"user": 1})
    jzch.resize(run[0], {"user": 20}, run[1])
    assert len(held(run[0].table("item"))) > 8 * 20  # Configs would give it 8 segments of 20 rows.
    step(*run, padded(KEYS[395:405], 32))
    return run


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resized_model_resumes_bit_for_bit(devices, abstract, tmp_path):
    run = resized_run(devices)
    save(tmp_path, nnx.state(run))
    fresh = nnx_run(TABLES, devices)
    like = jax.eval_shape(lambda: nnx.state(fresh)) if abstract else nnx.state(fresh)
    with jax.set_mesh(split(devices) and split(devices).mesh):
        state = restore(tmp_path, like, capacity="saved")
    assert fresh[0].table("user").capacity == 1_000
    nnx.update(fresh, state)
    assert (fresh[0].table("user").capacity, fresh[0].table("item").capacity) == (20, 10)
    for each in (run, fresh):
        step(*each, padded(KEYS[500:530], 32))
    assert_same_bits(nnx.state(fresh), nnx.state(run))


def test_a_module_may_be_like_and_its_tables_may_have_changed(tmp_path):
    model, _ = resized_run()
    save(tmp_path, nnx.state(model))
    tables = {"customer": TABLES["user"], "item": TABLES["item"], "new": jzch.TableConfig(30, 4)}
    like, _ = nnx_run(tables)
    like.set_table("new", jzch.insert(like.table("new"), jzch.ids([7]), np.ones((1, 4))))
    new = restore(tmp_path, like, "keep", {"user": "customer"}, capacity="saved")
    assert [new.table(name).capacity for name in tables] == [20, 10, 30]
    for name, old in [("customer", "user"), ("item", "item")]:
        assert_same_bits(jzch.items(new.table(name)), jzch.items(model.table(old)))
    assert held(new.table("new")) == {7}
    assert like.table("customer").capacity == 1_000


def grown(**options):
    run = advance(create(**options), range(2))
    return advance(jzch.grow(run, factor=4)[0], range(2, 4))


def test_a_restore_into_the_first_capacity_names_the_remedy(tmp_path):
    table = jzch.insert(jzch.Table.create(400, 2), jzch.ids(range(400)), np.ones((400, 2)))
    save(tmp_path, {"table": table})
    with pytest.raises(ValueError, match=r'at least 400\..* capacity="saved"'):
        restore(tmp_path, {"table": jzch.Table.create(10, 2)})


def test_a_manager_passes_it_on(tmp_path):
    run = grown()
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(4, args=jzch.checkpoint.SaveArgs(run))
        manager.wait_until_finished()
        args = jzch.checkpoint.RestoreArgs(jax.eval_shape(create), capacity="saved")
        assert_same_bits(manager.restore(4, args=args), run)
    with pytest.raises(ValueError, match="capacity must be one of 'like', 'saved'"):
        restore(tmp_path / "4", run, capacity=400)


def test_a_checkpoint_that_records_no_capacity_gives_what_its_rows_guarantee(tmp_path):
    run = grown()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
    assert_same_bits(restore(tmp_path / "run", create(capacity=400), capacity="saved"), run)
    resumed = restore(tmp_path / "run", create(), capacity="saved")
    assert 400 <= resumed["table"].capacity < 410
    assert_same_bits(*map(jax.tree.leaves, (resumed, run)))


@pytest.mark.slow
@needs_devices(3)
def test_the_mesh_the_memory_and_a_chosen_number_of_segments_still_come_from_like(tmp_path):
    run = grown(init=jzch.init.learned())
    save(tmp_path, run)
    like = create(3, segments=6, memory="host", init=jzch.init.learned())
    resumed = restore(tmp_path, like, capacity="saved")
    table = resumed["table"]
    assert (table.capacity, table.segments) == (400, 6)
    assert table.weights.sharding == like["table"].weights.sharding
    ids = jzch.ids(KEYS)
    assert_same_bits(jzch.lookup(table, ids), jzch.lookup(run["table"], ids))
    assert jzch.optim.count(advance(resumed, [4])["state"]) == 5


def test_a_tiered_table_has_the_capacity_of_like(tmp_path):
    run, tier = create(eviction=None), jzch.tiers.Tier(jzch.tiers.HostStore())
    table, state = tier.fetch(run["table"], run["state"], jzch.ids(KEYS[:48]))
    table = jzch.insert(table, jzch.ids(KEYS[:48]), np.ones((48, 4)))
    save(tmp_path, {"table": table, "state": state}, tier=tier)
    plain = restore(tmp_path, create(capacity=400, tx=TX), capacity="saved")["table"]
    assert (plain.capacity, held(plain)) == (400, set(KEYS[:48]))
