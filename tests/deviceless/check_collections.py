"""What a step on each of the benchmark's collections launches on an H100. Nothing here runs."""

import collections
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deviceless.programs import compile_step, devices
from deviceless.recording import Call, record
from support.harness import OPTIMIZERS, apply

import jzch
from jzch.ffi import _library

pytestmark = pytest.mark.compiles

TX = OPTIMIZERS["rowwise_adagrad"]
MOST_LAUNCHES, MOST_ON_A_MESH = 24, 40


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


def launches_in_the_calls(model):
    """With equal stacks that have the model's rows and ids, which decide the passes of the sort."""
    stacks = len({each.width for each in model.tables})
    length = -(-sum(each.length for each in model.tables) // stacks)
    shape = {
        "stacks": stacks,
        "capacity": sum(each.rows for each in model.tables) // stacks,
        "ids": length * model.examples,
        "length": length,
        "jagged": model.jagged,
    }
    return launches_in(Call("lookup", **shape), Call("write", **shape))


def launches_in(*calls):
    events = record(Path(_library.find("cuda")).parent, *calls)
    return sum(event.kind != "load" for call in events for event in call)


@pytest.mark.parametrize("side_by_side", [True, False], ids=["concatenate", "dict"])
@pytest.mark.parametrize("name", ["mixed_jagged", "mlperf", "mlperf_bf16"])
def test_a_step_is_two_calls_and_few_launches_and_copies_no_vector(name, side_by_side):
    model = from_benchmarks("gpu/models.py")["CASES"][name]
    program = compiled_step(model, side_by_side)
    assert program.in_place, program.in_place
    assert [target for target, _ in program.calls] == ["jzch_lookup", "jzch_update"]
    others = [each for each in program.thunks if each.kind not in ("kCommandBuffer", "kCustomCall")]
    assert len(others) + launches_in_the_calls(model) <= MOST_LAUNCHES, others
    assert 0 < max(each.elements for each in others) < 100, others


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planned_step_on_eight_devices_is_few_launches_and_no_loop(dtype):
    study = from_benchmarks("studies/traffic.py")
    model, mesh = study["Model"](dtype=dtype, planned=True), jax.sharding.Mesh(devices(), "x")
    function, arguments = study["step_on"](mesh, model)
    program = compile_step(function, arguments)
    assert program.in_place, program.in_place
    assert [target for target, _ in program.calls] == ["jzch_lookup", "jzch_update"]
    kinds = collections.Counter(thunk.kind for thunk in program.thunks)
    assert (kinds["kAllToAll"], kinds["kWhile"], kinds["kConditional"]) == (3, 0, 0)
    for wrapper in ("kCommandBuffer", "kCustomCall", "kAsyncStart", "kAsyncDone"):
        del kinds[wrapper]
    # No shard gets more than all the ids.
    (stack,), length = arguments[0]["params"].values(), sum(n for _, n in model.tables)
    shape = {"capacity": stack.rows // 8, "ids": 8 * model.examples * length, "length": length}
    inside = launches_in(Call("lookup", **shape), Call("write", **shape))
    print(kinds, inside)
    assert kinds.total() + inside <= MOST_ON_A_MESH, kinds
