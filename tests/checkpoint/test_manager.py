"""`SaveArgs` and `RestoreArgs` under a stock CheckpointManager."""

import os

import orbax.checkpoint as ocp
import pytest
from flax import nnx
from support import changing
from support.harness import OPTIMIZERS, assert_same_bits, by_id
from support.tiering import IDS, assert_same_items, plain_run, start, train

from jzch.checkpoint import RestoreArgs, SaveArgs, describe, restore
from jzch.tiers import HostStore, Tier

ADAM = OPTIMIZERS["adam"]


@pytest.mark.parametrize("in_background", [True, False])
def test_a_tiered_run_goes_on_while_it_is_saved_and_resumes(tmp_path, in_background):
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=in_background)
    with Tier(HostStore()) as tier, ocp.CheckpointManager(tmp_path, options=options) as manager:
        run = start(ADAM)
        for step in (5, 10, 15):
            run = train(ADAM, *run, range(step - 5, step), tier)
            items = {"run": SaveArgs(run, tier), "data": ocp.args.JsonSave({"next": step})}
            manager.save(step, args=ocp.args.Composite(**items))
        train(ADAM, *run, range(15, 20), tier)
        manager.wait_until_finished()
        assert sorted(os.listdir(tmp_path)) == ["10", "15"]
        items = {"run": RestoreArgs(start(ADAM), tier), "data": ocp.args.JsonRestore()}
        found = manager.restore(10, args=ocp.args.Composite(**items))
        table, _ = train(ADAM, *found.run, range(found.data["next"], 20), tier)
        assert_same_items(tier, table, plain_run("adam", 20)[0])
    plain = restore(tmp_path / "15", start(ADAM, IDS))
    assert_same_bits(by_id(*plain), by_id(*plain_run("adam", 15)[:2]))
    assert list(describe(tmp_path / "15")) == ["run.0"]


def test_it_follows_a_changed_model_and_stock_orbax_opens_it(tmp_path):
    tables = {"a": changing.config(), "b": changing.config()}
    run = changing.train(changing.start(tables), tables, range(2))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(2, args=SaveArgs(nnx.state(run)))
    new = changing.start({"c": tables["a"], "d": tables["a"]})
    with ocp.CheckpointManager(tmp_path) as manager:
        args = RestoreArgs(nnx.state(new), missing="keep", rename={"b": "c"})
        nnx.update(new, manager.restore(2, args=args))
    assert_same_bits(changing.known(new, "c"), changing.known(run, "b"))
    with ocp.CheckpointManager(tmp_path) as manager:
        like = nnx.state(changing.start(tables))
        assert_same_bits(manager.restore(2, args=ocp.args.StandardRestore(like)), nnx.state(run))
    assert "jzch" not in (tmp_path / "2/_CHECKPOINT_METADATA").read_text()


def test_what_is_refused_or_damaged_is_an_error_there_too(tmp_path):
    run = start(ADAM)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(a=SaveArgs(run), b=SaveArgs({"w": 1})))
        manager.wait_until_finished()
        with pytest.raises(TypeError, match="is str"):
            manager.save(2, args=ocp.args.Composite(a=SaveArgs({"w": "one"})))
    (tmp_path / "1/b/_METADATA").unlink()
    with pytest.raises(ValueError, match="Cannot read _METADATA"):
        restore(tmp_path / "1", {"a": run, "b": {"w": 0}}, "keep")
