"""`jax.export` of programs that read live and frozen tables."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import as_bags, assert_close, normal, padded
from support.marks import slow_except
from support.meshes import LAYOUTS
from support.served import KEYS, Net, filled, inputs

import jzch
from jzch.serving import freeze

pytestmark = pytest.mark.versions
READS = "jzch_lookup", "jzch_locate", "jzch_merge"
ALLOWED = list(map(export.DisabledSafetyCheck.custom_call, READS))
KINDS = {
    "live": lambda table: table,
    "jax": lambda table: table,
    "int8": freeze,
    "portable": lambda table: freeze(table, "int4", portable=True),
}


def shipped(function, *specs, **options):
    exported = export.export(jax.jit(function), disabled_checks=ALLOWED, **options)(*specs)
    return export.deserialize(exported.serialize())


def read(table, ids, bags):
    pooled = jzch.lookup(table, ids, "zeros", combiner="mean")
    jagged = jzch.lookup(table, bags, combiner="sqrtn")
    return jzch.lookup(table, ids), pooled, jagged, jzch.locate(table, ids)


def batch_of(rng, keys, count):
    bags = [keys[i : i + 2 * i] for i in range(count)]
    weights = [normal(rng, len(bag)) for bag in bags]
    return padded(keys[: 3 * count - 1], 3 * count).reshape(-1, 3), as_bags(bags, count**2, weights)


def any_size(ids, bags):
    batch, entries = export.symbolic_shape("batch, entries")
    sizes = {len(bags): batch, bags.values.size: entries}

    def spec(leaf):
        return jax.ShapeDtypeStruct((sizes[len(leaf)], *leaf.shape[1:]), leaf.dtype)

    return jax.tree.map(spec, (ids, bags))


@pytest.mark.parametrize("kind", slow_except(["live", "int8"], KINDS))
def test_one_program_serves_any_batch(rng, kind, monkeypatch):
    policies = {"eviction": jzch.evict.ttl(9), "admission": jzch.admit.with_probability(0.3)}
    table, keys, _ = filled(rng, **policies)
    table, keys = (
        KINDS[kind](table),
        [key for pair in zip(keys, KEYS, strict=False) for key in pair],
    )
    with monkeypatch.context() as patch:
        if kind == "jax":
            patch.setenv("JZCH_BACKEND", "jax")
        program = shipped(lambda *args: read(*args), table, *any_size(*batch_of(rng, keys, 2)))
    assert kind in ("live", "int8") or "custom_call @jzch" not in program.mlir_module()
    for count in 1, 30:
        batch = batch_of(rng, keys, count)
        jax.tree.map(assert_close, program.call(table, *batch), read(table, *batch))


def test_one_program_serves_frozen_tables_of_any_size(rng):
    small, large = (freeze(filled(rng, count)[0]) for count in (10, 300))
    shapes = small.replace(records="_, rows, _", index="_, buckets, _", layout="...")
    ids = jzch.ids(jzch.items(large)[0])
    program = shipped(jzch.lookup, export.symbolic_args_specs(small, shapes), ids)
    np.testing.assert_array_equal(program.call(large, ids), jzch.items(large)[1])
    with pytest.raises(ValueError, match="pytree structure"):
        program.call(freeze(large, "int4"), ids)


SERVER = """
import sys
sys.modules["jzch"] = None
import jax, numpy as np
program = jax.export.deserialize(open("program", "rb").read())
ids = np.load("ids.npy")
np.save("scores.npy", program.call(ids.astype(np.uint32), (ids >> 32).astype(np.uint32)))
"""


@jax.default_matmul_precision("highest")  # A GPU would round the dense layer to TF32, at times.
def test_a_portable_model_runs_in_a_process_without_jzch(tmp_path):
    def scores(model, low, high):
        ids = jzch.Ids.from_words(low, high)
        return model({"user": ids[:, 0], "wide": ids[:, 1], "item": ids})

    net, ids = Net().fill(), np.array(KEYS[10:52], np.uint64).reshape(-1, 3)
    frozen = freeze(net, portable=True)
    words = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), jnp.uint32)
    platforms = ["cpu", "cuda", "tpu"]
    exported = export.export(jax.jit(lambda *w: scores(frozen, *w)), platforms=platforms)(
        words, words
    )
    assert "custom_call @jzch" not in exported.mlir_module()
    (tmp_path / "program").write_bytes(exported.serialize())
    np.save(tmp_path / "ids.npy", ids)
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True, timeout=300)
    # Compiled too, since XLA may then skip the rounding of a bfloat16 lookup.
    expected = jax.jit(scores)(freeze(net), ids.astype(np.uint32), (ids >> 32).astype(np.uint32))
    assert_close(np.load(tmp_path / "scores.npy"), expected)


@pytest.mark.slow
def test_a_model_with_bags_exports_with_its_inputs_as_arguments():
    frozen, batch = freeze(Net().fill()), inputs()
    ids, bags = any_size(batch["user"], batch["item"])
    program = shipped(lambda batch: frozen(batch), {"user": ids, "wide": ids, "item": bags})
    assert_close(program.call(batch), frozen(batch))


@pytest.mark.parametrize("is_frozen", slow_except([True], [True, False]))
def test_on_a_mesh_the_batch_must_be_fixed(rng, is_frozen):
    sharding = NamedSharding(LAYOUTS["2-unsharded-table"].mesh, P("x"))
    table, keys, vectors = filled(rng, sharding=sharding)
    ids, table = jzch.ids(keys), freeze(table, "float32", sharding=sharding) if is_frozen else table
    np.testing.assert_array_equal(shipped(jzch.lookup, table, ids).call(table, ids), vectors)
    with pytest.raises(NotImplementedError, match="Use a fixed batch"):
        shipped(jzch.lookup, table, export.symbolic_args_specs(ids, "batch"))
