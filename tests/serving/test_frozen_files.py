"""`save` and `load`: the documented layout, and damage."""

import collections
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support.harness import assert_same_bits
from support.served import DTYPES, assert_same_table, documented_checksum, filled, opened, rewrite

import jzch
from jzch.serving import freeze, load, save


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_table_comes_back_and_stock_safetensors_reads_it_as_documented(rng, dtype, tmp_path):
    frozen, path = freeze(filled(rng)[0], dtype), tmp_path / "new" / "table [1].safetensors"
    save(str(path), frozen)
    assert_same_bits(load(path), frozen)
    metadata, tensors = opened(path)
    assert metadata["checksum"] == documented_checksum(metadata["jzch"], tensors)
    rows, order = tensors["0.0.rows"], np.argsort(tensors["0.0.ids"])
    if dtype == "int4":
        rows = np.stack([rows % 16, rows // 16], -1).reshape(300, 6)[:, :5]
    if dtype in ("int8", "int4"):
        rows = rows * tensors["0.0.scale"][:, None] + tensors["0.0.bias"][:, None]
    ids, vectors = jzch.items(frozen)
    np.testing.assert_array_equal(tensors["0.0.ids"][order], ids)
    np.testing.assert_array_equal(rows[order].astype(np.float32), vectors)


def test_any_leaf_and_any_name_comes_back_without_like(rng, tmp_path):
    tree = {
        "a/b.c": freeze(filled(rng, dtype=jnp.bfloat16)[0], portable=True),
        "../ü\n": {3: freeze(jzch.Table.create(8, 2)), 10: [jnp.ones((0, 2)), None, jnp.int8(-1)]},
        "odd": [jnp.ones(3, jnp.float8_e4m3fn), jnp.int4(3), jnp.array([1j]), jnp.array(True)],
        "host": [np.array([2**40]), np.arange(6.0).reshape(2, 3).T, 2**70, 0.1, "text", False],
        "value": {"value": jnp.ones(2, jnp.bfloat16)},
    }
    save(tmp_path / "file", tree | {"key": jax.random.key(3, impl="rbg")})
    found = load(tmp_path / "file")
    assert found.pop("key") == jax.random.key(3, impl="rbg")
    assert found["host"].pop(2) == tree["host"].pop(2)
    assert_same_bits(found, tree)


def test_no_flipped_bit_or_cut_goes_unnoticed(rng, tmp_path):
    frozen, path = {"t": freeze(filled(rng, 6, 3)[0]), "w": jnp.ones(2)}, tmp_path / "file"
    save(path, frozen)
    data = path.read_bytes()
    for i in range(len(data)):
        flipped = data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :]
        for damaged in flipped, data[:i], data + bytes(1 + i):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="file is damaged"):
                load(path)


CHANGES = {
    "upgrade jzch": lambda header, _: header.update(format=2),
    "`rows` has shape": lambda _, tensors: tensors.update({"0.0.rows": tensors["0.0.rows"][:1]}),
    "`ids` has dtype": lambda _, tensors: tensors.update({"0.0.ids": np.arange(300)}),
    "an id twice": lambda _, tensors: tensors["0.0.ids"].fill(1),
    "NaN or an infinity": lambda _, tensors: tensors["0.0.rows"].fill(np.inf),
    "features must be": lambda header, _: header["leaves"][0]["table"].update(features=2**40),
    "at most 100 keys": lambda header, _: header["leaves"][0].update(path=["a"] * 3000),
    "a leaf's path": lambda header, _: header["leaves"][0].update(path=[[-3]]),
    "not a list": lambda header, _: header["leaves"][0].update(path=[{}]),
    "two leaves have the path": lambda h, _: h["leaves"].append({"path": ["a"], "value": 1}),
    "has the tensors": lambda _, tensors: tensors.update({"0.0.more": np.ones(())}),
    "init must be": lambda h, _: h["leaves"][0]["table"]["members"][0].update(
        init=["normal", 0, 1e300]
    ),
    "did not write it": lambda header, _: header["leaves"][0].update(table=[]),
}


@pytest.mark.parametrize("text", CHANGES)
def test_a_file_that_breaks_the_layout_is_refused(rng, text, tmp_path):
    save(tmp_path / "file", freeze(filled(rng)[0], "float16"))
    rewrite(tmp_path / "file", CHANGES[text])
    with pytest.raises(ValueError, match=text):
        load(tmp_path / "file")


def test_a_far_index_makes_no_long_list(tmp_path):
    save(tmp_path / "file", [1])
    rewrite(tmp_path / "file", lambda header, _: header["leaves"][0].update(path=[[10**12]]))
    assert load(tmp_path / "file") == {10**12: 1}


def test_the_header_is_strict_json(tmp_path):
    save(tmp_path / "file", floats := [np.inf, -np.inf])
    json.loads(opened(tmp_path / "file")[0]["jzch"], parse_constant=pytest.fail)
    np.testing.assert_array_equal(load(tmp_path / "file"), floats)
    with pytest.raises(ValueError, match="two leaves have the path '1'"):
        save(tmp_path / "file", collections.OrderedDict({1: 1, "1": 2}))


def test_rows_may_be_in_any_order(rng, tmp_path):
    save(tmp_path / "file", frozen := freeze(filled(rng)[0]))
    rewrite(tmp_path / "file", lambda _, t: t.update({k: v[::-1].copy() for k, v in t.items()}))
    assert_same_table(load(tmp_path / "file"), frozen)


def test_misuse_is_named_and_leaves_the_old_file(tmp_path):
    table, path = jzch.Table.create(8, 2), tmp_path / "file"
    save(path, {"t": freeze(table), "w": jnp.ones(2)})
    for tree, text in [
        ({"t": table}, "'t' is live"),
        ({"seen": {1, 2}}, "'seen' is a set"),
        ({"m": np.ma.array([1], mask=[1])}, "'m' would lose its mask"),
        ({"names": np.array(["jazz"], object)}, "'names' is a object"),
        ({"days": np.zeros(1, "M8[D]")}, "'days' is a datetime64"),
    ]:
        with pytest.raises(TypeError, match=text):
            save(path, tree)
    for like, text in [
        ({"t": table, "v": jnp.ones(2)}, r"only it has \['v'\], and only the file has \['w'\]"),
        ({"t": table, "w": jnp.ones(3)}, r"'w' was saved as shape \(2,\)"),
        ({"t": jzch.Table.create(8, 3), "w": jnp.ones(2)}, "'t' was saved as a table of width 2"),
    ]:
        with pytest.raises(ValueError, match=text):
            load(path, like)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "none")
    with pytest.raises(IsADirectoryError):
        load(tmp_path)
    for url in ("gs://bucket/file", Path("gs://bucket/file")):
        with pytest.raises(ValueError, match="local or mounted"):
            save(url, freeze(table))
    safetensors.numpy.save_file({"w": np.ones(2)}, other := tmp_path / "other")
    with pytest.raises(ValueError, match="did not write it"):
        load(other)
    assert sorted(os.listdir(tmp_path)) == ["file", "other"]


def test_a_server_under_another_user_can_read_it(tmp_path):
    (tmp_path / "usual").touch()
    save(tmp_path / "file", jnp.ones(1))
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "usual").stat().st_mode
