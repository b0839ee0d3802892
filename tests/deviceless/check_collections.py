"""Steps on the benchmark's collections, compiled for H100s, are in place. Nothing here runs."""

import collections
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deviceless.programs import compile_step, devices
from support.harness import OPTIMIZERS, apply

import jzch

pytestmark = pytest.mark.compiles

TX = OPTIMIZERS["rowwise_adagrad"]


def from_benchmarks(path):
    return runpy.run_path(Path(__file__).parents[2] / "benchmarks" / path)


def step(embed, side_by_side, params, state, batch, cotangent):
    def loss(params):
        if side_by_side:
            vectors = embed.apply(params, batch, concatenate=True)
        else:
            found = embed.apply(params, batch)
            vectors = jnp.concatenate([found[name] for name in embed.tables], axis=1)
        return jnp.sum(vectors * cotangent), vectors

    (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    return *apply(TX, params, state, grads), vectors


def compiled_step(model, side_by_side):
    tables = {f"f{n}": each for n, each in enumerate(model.tables)}
    embed = jzch.linen.EmbedCollection(
        {name: jzch.TableConfig(each.rows, each.width) for name, each in tables.items()},
        {name: jzch.Feature(name, "sum") for name in tables},
        dtype=model.output_dtype,
    )
    columns = {name: np.zeros((model.examples, t.length), np.int64) for name, t in tables.items()}
    if model.jagged:
        lengths = {name: np.full(model.examples, each.length) for name, each in tables.items()}
        batch = jzch.batch({name: ids.ravel() for name, ids in columns.items()}, lengths)
    else:
        batch = jzch.batch(columns)
    params = jax.eval_shape(embed.init, jax.random.key(0), {})
    width = sum(each.width for each in model.tables)
    cotangent = jax.ShapeDtypeStruct((model.examples, width), model.output_dtype)
    device = jax.sharding.make_single_device_sharding(devices()[0])
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device),
        (params, jax.eval_shape(TX.init, params), batch, cotangent),
    )
    return compile_step(functools.partial(step, embed, side_by_side), arguments)


@pytest.mark.parametrize("side_by_side", [True, False], ids=["concatenate", "dict"])
@pytest.mark.parametrize("name", ["mixed_jagged", "mlperf", "mlperf_bf16"])
def test_a_step_is_two_calls_in_place(name, side_by_side):
    model = from_benchmarks("gpu/models.py")["CASES"][name]
    program = compiled_step(model, side_by_side)
    assert program.in_place, program.in_place
    assert [target for target, _ in program.calls] == ["jzch_lookup", "jzch_update"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planned_step_on_eight_devices_is_in_place_and_has_no_loop(dtype):
    study = from_benchmarks("studies/traffic.py")
    model, mesh = study["Model"](dtype=dtype, planned=True), jax.sharding.Mesh(devices(), "x")
    function, arguments = study["step_on"](mesh, model)
    program = compile_step(function, arguments)
    assert program.in_place, program.in_place
    assert [target for target, _ in program.calls] == ["jzch_lookup", "jzch_update"]
    kinds = collections.Counter(thunk.kind for thunk in program.thunks)
    assert (kinds["kAllToAll"], kinds["kWhile"], kinds["kConditional"]) == (3, 0, 0)
