"""Damage to a checkpoint is an error, and a folder that has lost files is no empty one."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from support.harness import OPTIMIZERS, assert_same_bits, normal, train
from support.meshes import LAYOUTS

import jzch
from jzch.checkpoint import _stored, restore, save

TX = OPTIMIZERS["adagrad"]


@pytest.fixture(scope="module")
def run():
    rng, table = np.random.default_rng(0), jzch.Table.create(500, 4)
    batch = jzch.ids(rng.integers(0, 2**63, 400)), normal(rng, 400, 4)
    table, state = train(TX, table, TX.init(table), *batch)
    split = jax.NamedSharding(LAYOUTS["2x4-replicas"].mesh, jax.P("x", "y"))
    dense = {"split": jax.device_put(normal(rng, 4, 8), split), "half": jnp.ones(3, jnp.bfloat16)}
    return {"table": table, "state": state, "host": normal(rng, 9, 2).T, "step": 7, **dense}


@pytest.mark.parametrize("block", [64, _stored.BLOCK_BYTES])
def test_any_changed_number_is_an_error_that_names_its_array(run, tmp_path, monkeypatch, block):
    monkeypatch.setattr(_stored, "BLOCK_BYTES", block)
    save(tmp_path, run)
    arrays = _stored.Opened({(): tmp_path}).arrays
    assert len(arrays) == len(jax.tree.leaves(run))
    for path, array in arrays.items():
        last = ts.open(array._spec, context=array._context).result()[
            (tuple(n - 1 for n in array.shape))
        ]
        good = np.asarray(last.read().result())
        last.write((good.reshape(1).view(np.uint8) ^ 1).view(good.dtype)[0]).result()
        with pytest.raises(ValueError, match=f"'{'.'.join(path)}'.*checksum is wrong"):
            restore(tmp_path, run)
        last.write(good).result()
    assert_same_bits(restore(tmp_path, run), run)


@pytest.mark.slow
def test_a_flipped_bit_or_a_zeroed_page_in_any_file_is_an_error_or_harmless(run, tmp_path, rng):
    save(tmp_path, run)
    refused = 0
    for file in sorted(file for file in tmp_path.rglob("*") if file.is_file()):
        data = file.read_bytes()
        for n, at in enumerate(rng.integers(max(len(data), 1), size=min(len(data), 4))):
            bad = np.frombuffer(data, np.uint8).copy()
            bad[at] ^= 1 << n
            bad[at : at + 4096 * (n == 0)] = 0
            file.write_bytes(bad.tobytes())
            try:
                assert_same_bits(restore(tmp_path, run, "keep"), run)
            except ValueError:
                refused += 1
        file.write_bytes(data)
    assert refused > 10


def test_an_array_cannot_go_missing_by_a_changed_name(run, tmp_path):
    save(tmp_path, run)
    file = tmp_path / "_METADATA"
    file.write_text(file.read_text().replace('"key": "step"', '"key": "stdp"'))
    with pytest.raises(ValueError, match="does not list the arrays"):
        restore(tmp_path, run, "keep")


def test_a_slice_across_saved_shards_is_checked_and_cut(run, tmp_path):
    save(tmp_path, run)
    thirds = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    like = {"split": jax.ShapeDtypeStruct((4, 8), np.float32, sharding=thirds)}
    assert_same_bits(restore(tmp_path, like), {"split": run["split"]})


def test_replicas_that_have_drifted_apart_save_the_first(tmp_path):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
    copies = [jax.device_put(np.full(64, n, np.float32), d) for n, d in enumerate(jax.devices())]
    save(tmp_path, {"w": jax.make_array_from_single_device_arrays((64,), everywhere, copies)})
    assert restore(tmp_path, {"w": np.ones(64, np.float32)})["w"].tolist() == [0] * 64


def test_random_keys_and_odd_host_arrays_have_the_checksums_of_what_is_read(tmp_path):
    tree = {
        "key": jax.random.key(3),
        "big": np.arange(3, dtype=">i4"),
        "yes": True,
        "x": np.int8(2),
    }
    save(tmp_path, tree)
    found = restore(tmp_path, tree | {"big": np.zeros(3, np.int32)})
    assert found.pop("big").tolist() == tree.pop("big").tolist()
    assert found == tree


def test_stock_orbax_restores_a_saved_random_key_with_its_type(tmp_path):
    save(tmp_path, tree := {"key": jax.random.key(3, impl="rbg")})
    with ocp.StandardCheckpointer() as checkpointer:
        found = checkpointer.restore(tmp_path, tree)
    assert found["key"].dtype == tree["key"].dtype
    assert found == tree


def test_only_a_place_where_nothing_was_saved_is_not_found(tmp_path):
    tree = {"step": 1}
    (tmp_path / "logs").mkdir()
    for nothing in (tmp_path / "absent", tmp_path / "logs", tmp_path):
        with pytest.raises(FileNotFoundError):
            restore(nothing, tree)
    save(good := tmp_path / "good", tree)
    for n, lost in enumerate(["_METADATA", "*METADATA", "[_c]*"]):
        folder = shutil.copytree(good, tmp_path / str(n))
        for file in folder.glob(lost):
            file.unlink()
        with pytest.raises(ValueError, match="Cannot read _METADATA"):
            restore(folder, tree)


def test_a_folder_that_was_never_committed_is_refused_under_any_name(tmp_path):
    save(tmp_path, {"step": 1})
    (tmp_path / "commit_success.txt").unlink(missing_ok=True)
    file = tmp_path / "_CHECKPOINT_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"commit_timestamp_nsecs": None}))
    with pytest.raises(ValueError, match="never finished"):
        restore(tmp_path, {"step": 0})
