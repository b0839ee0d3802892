"""`describe` and `export` on frozen files and on folders of versions."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import ROOT
from support.harness import apply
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
from jzch.serving import _entries, _lazy_file

STORED = ROOT / "tests/data/served_1"
DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")
FIRST = {0: [0, 255, 17], 7: [-255, 0, -34], 2**64 - 1: [1, 86, 256]}
SECOND = {7: [255, 51, 0], 2**64 - 1: FIRST[2**64 - 1], 2**40: [0, 0, 255]}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("jzch._ops._stream.BLOCK_BYTES", 200)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_stored_file_is_exported_in_each_dtype(out, dtype):
    path = STORED / "frozen.safetensors"
    assert exported(path, dtype, out) == FIRST
    assert_as_to_arrow(out, jzch.serving.load(path)[dtype])
    facts = {"name": dtype, "size": 3, "features": 3, "dtype": "float32", "storage": dtype}
    assert facts in described(path)["tables"]


def test_the_stored_versions_are_listed_and_exported(out):
    path = STORED / "versions"
    assert run("describe", path).splitlines() == [
        "Version 2 in a folder of versions, with 1 table",
        "name   size  features  dtype    storage",
        "table     3         3  float32  int8",
    ]
    about = described(path, "--version", 1)
    assert (about["kind"], about["version"], about["versions"]) == ("versions", 1, [1, 2])
    assert exported(path, "table", out) == SECOND
    assert exported(path, "table", out, "--version", 1) == FIRST
    assert exported(path / "version-000000000001.safetensors", "table", out) == FIRST


def test_describe_reads_no_rows(monkeypatch):
    read, amounts = _lazy_file.Extent.read, []
    monkeypatch.setattr(_lazy_file.LazyFile, "verified", None)
    monkeypatch.setattr(
        _lazy_file.Extent, "read", lambda self, f: amounts.append(self.nbytes) or read(self, f)
    )
    assert sizes(STORED / "frozen.safetensors") == dict.fromkeys(DTYPES, 3)
    assert sizes(STORED / "versions") == {"table": 3}
    assert {*amounts} == {0}


def test_every_version_is_its_snapshot_with_the_deltas_applied(tmp_path, out):
    rng, path = np.random.default_rng(0), tmp_path / "versions"
    tables = {name: jzch.TableConfig(400, 3) for name in "ab"}
    model = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    keys = rng.integers(2**64, size=300, dtype=np.uint64)
    held, history = {"a": {}, "b": {}}, []
    with jzch.serving.Publisher(path, whole_every=6) as publisher:
        for number in range(1, 10):
            for name, rows in held.items():
                # The few ids that change come, go and come back many times.
                new = keys if number == 1 else rng.choice(keys[:20], 8, replace=False)
                gone, vectors = rng.choice(keys[:20], 8), rng.normal(size=(len(new), 3))
                table = jzch.insert(model.table(name), jzch.ids(new), vectors.astype(np.float32))
                model.set_table(name, jzch.remove(table, jzch.ids(gone)))
                rows |= as_dict(new, vectors)
                held[name] = {key: row for key, row in rows.items() if key not in gone.tolist()}
            assert publisher.publish({"embed": model}).whole == (number in (1, 7))
            history.append({f"embed.{name}": {**rows} for name, rows in held.items()})
    for number, tables in enumerate(history, 1):
        assert sizes(path, "--version", number) == {n: len(rows) for n, rows in tables.items()}
        for name, rows in tables.items():
            assert exported(path, name, out, "--version", number) == rows
    replica = jzch.serving.Replica(path, {"embed": model})
    replica.refresh()
    assert_as_to_arrow(out, replica.params["embed"].table("b"))


def test_an_empty_table_and_a_quantized_bfloat16_one_among_other_leaves(tmp_path, out):
    empty = jzch.Table.create(100, 5, dtype=jnp.bfloat16)
    vectors = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)
    full = jzch.insert(empty, jzch.ids(np.arange(50)), vectors)
    dense = [np.ones(2, kind) for kind in (bool, "i1", "u2", "f8", "c8", jnp.bfloat16)]
    tree = {"empty": empty, "full": full, "rest": [*dense, np.int64(3), np.ones((0, 2))]}
    jzch.serving.save(path := tmp_path / "model", frozen := jzch.serving.freeze(tree, "int4"))
    for name in ("empty", "full"):
        assert exported(path, name, out) == as_dict(*jzch.items(frozen[name]))
        assert_as_to_arrow(out, frozen[name])


def test_a_learned_vector_is_no_row_of_the_file(tmp_path, out):
    table = jzch.Table.create(100, 3, init=jzch.init.learned())
    grad = jzch.lookup_grad(table, jzch.ids(np.arange(40)), np.ones((40, 3), np.float32))
    table, _ = apply(tx := jzch.optim.sgd(0.5), table, tx.init(table), grad)
    with jzch.serving.Publisher(tmp_path / "versions") as publisher:
        publisher.publish(table)
        publisher.publish(table := jzch.remove(table, jzch.ids([7])))
    assert exported(tmp_path / "versions", "table", out) == as_dict(*jzch.items(table))
    assert_as_to_arrow(out, jzch.serving.freeze(table, "float32"))


def test_a_change_to_any_tensor_is_refused_as_by_load(copy, tmp_path, out):
    path = copy / "frozen.safetensors"
    data = path.read_bytes()
    for position in range(8 + int.from_bytes(data[:8], "little"), len(data), 7):
        flip(path, position)
        assert "checksum is wrong" in refusal("export", path, "int8", out)
        flip(path, position)
    for length in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:length])
        assert f"{path} is damaged" in refusal("describe", path)
    assert [*tmp_path.iterdir()] == [copy]


def test_a_damaged_missing_or_foreign_snapshot_is_refused(copy, out):
    path, snapshot = copy / "versions", copy / "versions/version-000000000001.safetensors"
    flip(snapshot, -1)
    assert f"{snapshot} is damaged" in refusal("export", path, "table", out)
    shutil.copy(copy / "frozen.safetensors", snapshot)
    assert "not the file that was published" in refusal("describe", path)
    snapshot.unlink()
    assert snapshot.name in refusal("describe", path)
    assert not out.exists()


def test_a_version_whose_rows_do_not_give_its_digest_is_refused(out, monkeypatch):
    hashes_of = _entries.hashes_of
    monkeypatch.setattr(_entries, "hashes_of", lambda records: hashes_of(records) + 1)
    assert "digest is wrong" in refusal("export", STORED / "versions", "table", out)
    assert not out.exists()


def test_a_version_that_is_not_there_gets_one_line(tmp_path):
    path = STORED / "versions"
    assert "It has versions 1 to 2" in refusal("describe", path, "--version", 3)
    assert "It has versions 1 to 2" in refusal("describe", path, "--version", 0)
    assert "with --version 2" in refusal("describe", path / "version-000000000002.safetensors")
    assert "Leave out --step" in refusal("describe", path, "--step", 1)
    assert "Leave out --version" in refusal("describe", path / "latest.json", "--version", 1)
    with jzch.serving.Publisher(tmp_path):
        assert "No version has been published" in refusal("describe", tmp_path)
