"""A step on a mesh copies and gathers no table, and its traffic follows the batch."""

import functools
import runpy
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import ROOT
from support.meshes import (
    Layout,
    each_layout,
    history,
    step,
    trained,
)

import jzch


@each_layout("3-uneven-batch", "8-explicit-set-mesh", "2x4-replicas")
def test_the_step_is_in_place_and_gathers_no_table(layout):
    table, state, _ = trained(layout)
    with layout.context():
        args = (table, state, *layout.put(history()[0][0].batch()))
        report = jzch.check_in_place(step, *args)
        text = step.lower(*args).compile().as_text()
    assert report, report
    segments, rows, _ = table.weights.shape
    assert f"[{table.weights.addressable_data(0).shape[0]},{rows}," in text
    assert f"[{segments},{rows}," not in text


@pytest.mark.parametrize("cause", ["not donated", "resharded", "select", "old table kept"])
def test_copies_of_a_sharded_table_are_found(cause):
    layout = Layout((4,))
    table = layout.create(50_000)
    everywhere = NamedSharding(layout.mesh, P())

    def remove(table, ids):
        new = jzch.remove(table, ids)
        if cause == "resharded":
            return jax.lax.with_sharding_constraint(new, everywhere)
        if cause == "select":
            return jax.tree.map(functools.partial(jnp.where, ids.present.all()), new, table)
        return (new, table) if cause == "old table kept" else new

    jitted = jax.jit(remove, donate_argnums=() if cause == "not donated" else 0)
    report = jzch.check_in_place(jitted, table, jzch.ids(range(8)))
    copies = [copy for copy in report.copies if copy.path == "table.weights"]
    assert {copy.cause for copy in copies} == {cause}
    assert max(copy.nbytes for copy in copies) == table.weights.nbytes // (
        1 if cause == "resharded" else 4
    )


@pytest.fixture(scope="module")
def study():
    return types.SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/studies/traffic.py"))


@pytest.mark.slow
def test_the_traffic_of_single_ids_follows_the_batch_of_a_device_and_not_the_mesh(study):
    ids, width = 2**15, 16
    models = {n: study.Model([(2**20 * n, 1)], width, ids) for n in (2, 8)}
    two, eight = (study.measure(Layout((n,)).mesh, model) for n, model in models.items())
    least = 2 * ids * (12 + 4 * width)  # An id and a vector, for the lookup and for the update.
    assert least < two.exchanged < eight.exchanged < 1.25 * least
    assert eight.temporaries < 1.25 * two.temporaries
    assert eight.arguments < 1.05 * two.arguments


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize(
    ("planned", "dtype", "most"),
    [(False, "float32", 950e6), (True, "float32", 450e6), (True, "bfloat16", 270e6)],
)
def test_the_traffic_of_mlperf_s_model_on_eight_devices(study, planned, dtype, most):
    model = study.Model(dtype=dtype, planned=planned)
    least = 2 * len(model.tables) * model.examples * model.width * jnp.dtype(dtype).itemsize
    assert least < study.measure(Layout((8,)).mesh, model).exchanged <= most
