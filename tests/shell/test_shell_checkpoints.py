"""`describe` and `export` on checkpoints, and on the folders of a CheckpointManager."""

import functools
import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import polars as pl
import pytest
from flax import nnx
from support import ROOT, tiering
from support.harness import OPTIMIZERS
from support.shell import (
    as_dict,
    assert_as_to_arrow,
    described,
    exported,
    flip,
    refusal,
    run,
    sizes,
)

import jzch
from jzch.checkpoint import _stored
from jzch.tiers import HostStore, Tier

DATA = ROOT / "tests/data"
TX = OPTIMIZERS["sgd"]


def holding(keys, **options):
    table = jzch.Table.create(100, 2, **options)
    return jzch.insert(table, jzch.ids(keys), np.array([[k % 7, 1] for k in keys], np.float32))


@functools.cache
def trained(**options):
    table = jzch.Table.create(1_000, tiering.WIDTH, **options)
    return tiering.train(TX, table, TX.init(table), range(6))


def test_the_stored_checkpoint_is_listed_and_exported(tmp_path):
    saved, path = json.loads((DATA / "format_1.json").read_text())["saved"], DATA / "format_1"
    names = {"0.both.item": "item", "0.both.user": "user", "0.plain.table": "plain"}
    guesses = ["--name", "item", "--name", "user"]
    assert sizes(path, *guesses) == {name: len(saved[own]["ids"]) for name, own in names.items()}
    for name, own in names.items():
        rows = exported(path, name, tmp_path / "out.parquet")
        assert sorted(rows) == saved[own]["ids"]
        np.testing.assert_allclose([rows[k] for k in sorted(rows)], saved[own]["vectors"], 1e-4)


def test_the_stored_tiered_checkpoint_gives_the_ids_of_its_store_too(tmp_path):
    (table,) = described(DATA / "tiered_1/run")["tables"]
    rows = exported(DATA / "tiered_1/run", table["name"], tmp_path / "out.parquet")
    plain = np.load(DATA / "tiered_1/plain.npz")
    assert rows == as_dict(plain["arr_1"], plain["arr_2"])
    assert (table["size"], table["tiered"], table["optimizer"]) == (len(rows), True, "adagradw")


def test_the_text_is_aligned_and_the_json_has_the_same_facts(tmp_path):
    table, state = trained()
    jzch.checkpoint.save(tmp_path / "run", {"a": (table, state), "商品": holding([1, 2])})
    size = len(jzch.items(table)[0])
    assert run("describe", tmp_path / "run").splitlines() == [
        "A checkpoint, with 2 tables",
        "name  size  capacity  features  dtype    optimizer  tiered",
        f"a.0    {size}     1,000         5  float32  sgd        no",
        "商品     2       100         2  float32  -          no",
    ]
    facts = {"dtype": "float32", "tiered": False}
    assert described(tmp_path / "run") == {
        "kind": "checkpoint",
        "tables": [
            facts
            | {"name": "a.0", "size": size, "capacity": 1_000, "features": 5, "optimizer": "sgd"},
            facts | {"name": "商品", "size": 2, "capacity": 100, "features": 2, "optimizer": None},
        ],
    }


def test_describe_reads_no_rows(tmp_path, monkeypatch):
    jzch.checkpoint.save(tmp_path / "run", {"t": holding([1, 2])})
    read, seen = _stored.Stored.read, set()
    monkeypatch.setattr(_stored.Stored, "read", lambda s, *a: seen.add(s.label()) or read(s, *a))
    assert sizes(tmp_path / "run") == {"t": 2}
    assert seen == {"t.heads", "t.layout"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eviction": jzch.evict.lfu(half_life=3)},
        {"init": jzch.init.learned()},
        pytest.param({"admission": jzch.admit.after(2)}, marks=pytest.mark.slow),
        pytest.param({"dtype": jax.numpy.bfloat16}, marks=pytest.mark.slow),
        pytest.param({"sharding": tiering.sharding_on(2)}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_a_trained_table_is_exported_as_to_arrow_gives_it(tmp_path, monkeypatch, options):
    table, state = trained(**options)
    monkeypatch.setattr(_stored, "BLOCK_BYTES", 1_000)  # A chunk for each segment.
    jzch.checkpoint.save(tmp_path / "run", {"t": table, "state": state})
    monkeypatch.setattr("jzch._ops._stream.BLOCK_BYTES", 3_000)  # Blocks end within segments.
    out = tmp_path / "out.parquet"
    assert exported(tmp_path / "run", "t", out) == as_dict(*jzch.items(table))
    assert_as_to_arrow(out, table)


def test_counts_and_last_uses_are_those_of_the_batches(tmp_path):
    jzch.checkpoint.save(tmp_path / "run", {"t": trained()[0]})
    expected = {}
    for step in range(6):
        ids = tiering.batch(step)[0]
        keys = np.asarray(ids.high, np.uint64) << 32 | np.asarray(ids.low, np.uint64)
        for key in {*keys[np.asarray(ids.present)].view(np.int64).tolist()}:
            expected[key] = expected.get(key, (0, 0))[0] + 1, step + 1
    run("export", tmp_path / "run", "t", tmp_path / "out.parquet", "--id-dtype", "int64")
    rows = pl.read_parquet(tmp_path / "out.parquet").iter_rows()
    assert {key: (count, last) for key, _, count, last in rows} == expected


def test_a_tiered_table_has_every_id_once_and_a_damaged_record_is_refused(tmp_path):
    out, path = tmp_path / "out.parquet", tmp_path / "run"
    with Tier(HostStore()) as tier:
        table, state = tiering.train(TX, *tiering.start(TX), range(6), tier)
        jzch.checkpoint.save(path, {"t": table, "state": state}, tier=tier)
        assert exported(path, "t", out) == as_dict(*tier.items(table))
        assert_as_to_arrow(out, table, tier=tier)
    flip(path / "jzch_tiers/0-0.records", -40)
    assert "checksum is wrong" in refusal("export", path, "t", tmp_path / "new.parquet")
    shutil.rmtree(path / "jzch_tiers")
    assert "only the cache" in refusal("export", path, "t", tmp_path / "new.parquet")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out.parquet", "run"]


@pytest.mark.slow
def test_each_table_of_a_tiered_stack_has_only_its_own_ids(tmp_path):
    tables = {name: jzch.TableConfig(16, 2, eviction=None) for name in "ab"}
    model = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        loss = jzch.nnx.value_and_grad(lambda m: sum(v.sum() for v in m(batch).values()))
        optimizer.update(model, loss(model)[1])

    with Tier(HostStore()) as tier:
        for first in range(0, 400, 8):
            batch = {"a": jzch.ids(first + np.arange(8)), "b": jzch.ids(first + np.arange(8) // 2)}
            tier.fetch(model, optimizer, batch)
            step(model, optimizer, batch)
        jzch.checkpoint.save(tmp_path / "run", nnx.state((model, optimizer)), tier=tier)
        assert sizes(tmp_path / "run") == {"0.a": 400, "0.b": 200}
        for name in "ab":
            rows = exported(tmp_path / "run", f"0.{name}", tmp_path / "out.parquet")
            assert rows == as_dict(*tier.items(model.table(name)))


def test_a_flipped_bit_in_a_vector_is_refused(tmp_path):
    vectors = np.random.default_rng(0).integers(2**30, size=(100, 64), dtype=np.uint32)
    table = jzch.Table.create(100, 64)
    table = jzch.insert(table, jzch.ids(np.arange(100)), vectors.view(np.float32))
    jzch.checkpoint.save(tmp_path / "run", {"t": table})
    largest = max((tmp_path / "run").rglob("d/*"), key=lambda file: file.stat().st_size)
    flip(largest, largest.stat().st_size // 2)
    assert "'t.weights'" in refusal("export", tmp_path / "run", "t", tmp_path / "out.parquet")
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_stock_orbax_tables_are_found_by_name_or_by_a_number_that_stays(tmp_path, capsys):
    widths, out = {"a": 2, "b": 2, "c": 3, "d": 3}, tmp_path / "out.parquet"
    tables = {name: jzch.TableConfig(100, width) for name, width in widths.items()}
    model = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    for key, (name, width) in enumerate(widths.items()):
        model.set_table(name, jzch.insert(model.table(name), jzch.ids([key]), np.ones((1, width))))
    with ocp.StandardCheckpointer() as stock:
        stock.save(path := tmp_path / "run", nnx.state(model))
    assert [*sizes(path)] == ["?0", "?1", "?2", "?3"]
    assert "--name" in capsys.readouterr().err
    numbered = {name: exported(path, name, out) for name in sizes(path)}
    for key, (name, width) in enumerate(widths.items()):
        assert exported(path, name, out) == {key: [1] * width}
        (found,) = numbered.keys() - sizes(path, "--name", name)
        assert [*numbered[found]] == [key]
    assert "--name" in refusal("export", path, "e", out)


@pytest.mark.parametrize("naming", [{}, {"step_prefix": "run_1", "step_format_fixed_length": 4}])
def test_a_manager_gives_its_latest_finished_step_or_the_one_asked_for(tmp_path, naming):
    path, out = tmp_path / "steps", tmp_path / "out.parquet"
    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(**naming)) as manager:
        for step in (0, 9, 10):
            items = {"model": jzch.checkpoint.SaveArgs({"t": holding([step, 99])})}
            manager.save(step, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({})))
    shutil.copytree(max(path.iterdir()), path / "11.orbax-checkpoint-tmp-0")
    about = described(path)
    assert (about["kind"], about["step"], about["steps"]) == ("manager", 10, [0, 9, 10])
    assert exported(path, "model.t", out) == {10: [3, 1], 99: [1, 1]}
    assert exported(path, "model.t", out, "--step", 0) == {0: [0, 1], 99: [1, 1]}
    assert "no step 11. Its steps are [0, 9, 10]" in refusal("describe", path, "--step", 11)
    assert "Leave out --version" in refusal("describe", path, "--version", 1)


def test_a_wrong_path_gets_one_line(tmp_path):
    assert "nothing does not exist" in refusal("describe", tmp_path / "nothing")
    assert "home directory" in refusal("describe", "~no-such-user/run")
    assert "has no checkpoint, finished step or" in refusal("describe", tmp_path)
    assert "Leave out --step" in refusal("describe", DATA / "format_1", "--step", 1)
    for name in ("a_1", "b_1"):
        shutil.copytree(DATA / "format_1", tmp_path / name)
    assert "are both step 1" in refusal("describe", tmp_path)
    (tmp_path / "a_1/_METADATA").write_text("{")
    assert "Cannot read _METADATA" in refusal("describe", tmp_path / "a_1")
