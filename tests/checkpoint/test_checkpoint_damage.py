"""A damaged checkpoint, or a tree that would make one, gives an error and never a partial table."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from support.harness import OPTIMIZERS, assert_refused, assert_same_bits, train
from support.invariants import HEAD
from support.runs import advance, create, nnx_run

import jzch
from jzch.checkpoint import restore, save


@pytest.fixture(scope="module")
def run():
    return advance(create(), range(3))


def stock_save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def edited(run, name, index, value):
    array = np.array(getattr(run["table"], name))
    array[index] = value
    return {**run, "table": run["table"].replace(**{name: array})}


def with_state(run, **fields):
    return {**run, "state": run["state"]._replace(**fields)}


FAULTS = {
    "count reset": (
        lambda run: with_state(run, count=jnp.int32(0)),
        "written at step 3, but its `count` is 0",
    ),
    "count lost": (lambda run: with_state(run, count=None), "count"),
    "table rolled back": (
        lambda run: {**run, "table": advance(create(), range(2))["table"]},
        "does not belong to the table 'table', as it is of update 3 and the table of update 2",
    ),
    "state of another run": (
        lambda run: {**run, "state": advance(create(seed=1), range(3))["state"]},
        "another table or run",
    ),
    "rows of a shard": (
        lambda run: with_state(
            run, tables=run["state"].tables._replace(rows=run["state"].tables.rows[:4])
        ),
        "does not belong.*`rows`",
    ),
    "recorded fault": (
        lambda run: edited(run, "heads", (2, HEAD["fault"]), 6),
        "'table' has a fault.*learning",
    ),
    "later format": (lambda run: edited(run, "heads", (..., 0), 2), "format 2.*Upgrade"),
    "zeroed head": (lambda run: edited(run, "heads", 5, 0), "segment 5 is missing"),
    "repeated shard": (
        lambda run: edited(run, "heads", slice(4, 8), run["table"].heads[:4]),
        "segments 4, 5, 6, 7 are missing or out of place",
    ),
    "cast": (
        lambda run: {**run, "table": run["table"].replace(free=run["table"].free * 1.0)},
        "damaged.*`free`",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_save_and_restore_both_name_what_is_wrong(run, tmp_path, fault):
    damage, text = FAULTS[fault]
    with pytest.raises(ValueError, match=text):
        save(tmp_path / "ours", damage(run))
    assert not list(tmp_path.iterdir())
    stock_save(tmp_path / "stock", damage(run))
    with pytest.raises(ValueError, match=text):
        restore(tmp_path / "stock", create())


def test_a_reset_count_is_found_in_nnx_state(tmp_path):
    model, optimizer = nnx_run({"user": jzch.TableConfig(100, 4)})
    [state] = optimizer.opt_state.tables.tables.values()
    state.links[...] = state.links[...].at[:, 3].set(9)
    with pytest.raises(ValueError, match="step 9, but its `count` is 0"):
        save(tmp_path, nnx.state((model, optimizer)))


@pytest.mark.parametrize("capacity", [100, 400])
def test_segments_must_hold_their_ids_and_all_be_there(run, tmp_path, capacity):
    stock_save(tmp_path / "zeroed", edited(run, "slots", 7, 0))
    with pytest.raises(ValueError, match=r"segment 7 has 0 of its \d+ ids"):
        restore(tmp_path / "zeroed", create(capacity=capacity))
    stock_save(tmp_path / "half", jax.tree.map(lambda array: array[:4], run["table"]))
    with pytest.raises(ValueError, match="does not describe its 4 segments"):
        restore(tmp_path / "half", create(capacity=capacity)["table"])


def test_a_missing_chunk_does_not_read_as_zeros(run, tmp_path):
    save(tmp_path, run)
    store = ts.KvStore.open({"driver": "ocdbt", "base": tmp_path.as_uri()}).result()
    del store["table.weights/0.0.0"]
    with pytest.raises(ValueError, match=r"Cannot read the array 'table\.weights'"):
        restore(tmp_path, create())


def test_any_missing_or_truncated_file_gives_an_error_or_the_exact_table(run, tmp_path):
    save(tmp_path / "run", run)
    like, refused = create(), set()
    for file in [file for file in (tmp_path / "run").rglob("*") if file.is_file()]:
        data = file.read_bytes()
        for size in (None, 0, len(data) // 2, len(data) - 1):
            file.unlink() if size is None else file.write_bytes(data[:size])
            try:
                restored = restore(tmp_path / "run", like)
            except ValueError as error:
                assert "checkpoint" in str(error)  # noqa: PT017
                refused.add(file)
            else:
                assert_same_bits(restored, run)
            file.write_bytes(data)
    assert {"_METADATA", "manifest.ocdbt"} < {file.name for file in refused}
    assert any(file.parts[-3:-1] == ("ocdbt.process_0", "d") for file in refused)
    assert_same_bits(like, create())


@pytest.mark.parametrize("rule", ["sgd", "adam", "rowwise_adam", "ftrl"])
def test_another_optimizer_s_state_is_refused(run, tmp_path, rule):
    save(tmp_path, run)
    with pytest.raises(ValueError, match="saved by adagradw, but `like` has another"):
        restore(tmp_path, create(tx=OPTIMIZERS[rule]))


def test_a_tree_that_does_not_fit_is_refused(run, tmp_path):
    save(tmp_path, {**run, "frozen": create()["table"], "w": np.ones(3, np.float32)})
    with pytest.raises(ValueError, match=r"several parts.*'frozen', 'table'"):
        restore(tmp_path, run["table"])
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        restore(tmp_path, {"w": jnp.ones(3), "b": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"'w' was saved as float32\[3\].*float32\[4\]"):
        restore(tmp_path, {"w": jnp.ones(4)})
    with pytest.raises(ValueError, match="does not fit the table"):
        restore(tmp_path, {**run, "table": create(capacity=400)["table"]})
    with pytest.raises(ValueError, match="restored together"):
        restore(tmp_path, {"state": create(capacity=400)["state"]})
    with pytest.raises(TypeError, match="is str"):
        restore(tmp_path, {"w": "float32"})
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(tmp_path / "other", run)
    assert_same_bits(restore(tmp_path, {"state": create()["state"]}), {"state": run["state"]})


def test_save_refuses_what_it_cannot_store(run, tmp_path):
    with pytest.raises(TypeError, match=r"tree\['name'\] is str"):
        save(tmp_path, {"name": "run"})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda run: save(tmp_path, run))(run)
    with pytest.raises(ValueError, match="one name"):
        save(tmp_path, {"a.b": 1, "a": {"b": 2}})
    donated = jnp.ones(3)
    donated.delete()
    with pytest.raises(ValueError, match="donated"):
        save(tmp_path, {"w": donated})


def test_it_overwrites_only_a_checkpoint_and_only_when_asked(tmp_path):
    save(tmp_path / "run", {"step": 1})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tmp_path / "run", {"step": 2})
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        save(tmp_path, {"step": 2}, overwrite=True)
    assert restore(tmp_path / "run", {"step": 0}) == {"step": 1}
    save(tmp_path / "run", {"step": 3}, overwrite=True)
    assert restore(tmp_path / "run", {"step": 0}) == {"step": 3}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("renamed", ["run", ".run.jzch-new"])
def test_an_interrupted_overwrite_leaves_the_old_checkpoint(tmp_path, monkeypatch, renamed):
    save(tmp_path / "run", {"step": 1})
    rename = pathlib.Path.rename

    def failing(path, target):
        if path.name.startswith(renamed) and "orbax" not in path.name:
            raise OSError("The disk went away.")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", failing)
        with pytest.raises(OSError, match="went away"):
            save(tmp_path / "run", {"step": 2}, overwrite=True)
    assert restore(tmp_path / "run", {"step": 0}) == {"step": 1}
    save(tmp_path / "run", {"step": 3}, overwrite=True)
    assert restore(tmp_path / "run", {"step": 0}) == {"step": 3}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_unfinished_orbax_save_is_refused(tmp_path):
    save(tmp_path / "run", {"step": 1})
    shutil.move(tmp_path / "run", tmp_path / "7.orbax-checkpoint-tmp")
    with pytest.raises(ValueError, match="never finished"):
        restore(tmp_path / "7.orbax-checkpoint-tmp", {"step": 0})


@pytest.mark.parametrize("way", ["restore", "resize"])
def test_a_table_that_was_rehashed_alone_refuses_the_state_of_another_rehash(way, tmp_path):
    tx, ids, ones = jzch.optim.adagrad(0.5), jzch.ids([7, 8]), np.ones((2, 2), np.float32)
    table, larger = jzch.Table.create(100, 2), jzch.Table.create(1_000, 2)
    table, state = train(tx, table, tx.init(table), ids, ones)
    if way == "restore":
        save(tmp_path, {"table": table, "state": state})
        alone = restore(tmp_path, {"table": larger})["table"]
        state = restore(tmp_path, {"table": larger, "state": tx.init(larger)})["state"]
    else:
        alone, state = jzch.resize(table, 1_000)[0], jzch.resize(table, 1_000, state)[1]
    assert_refused("does not belong to this table", tx, alone, state, ids, ones)
