"""Whole steps, compiled for one H100 and for four. Nothing here runs."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from deviceless.programs import abstract_arguments, compile_step, devices
from deviceless.steps import BATCHES, IDS, MESHES, UNALIASED, shard_bytes, step, steps
from support.harness import OFFLOADED, OPTIMIZERS

import jzch
from jzch._backend import use

pytestmark = pytest.mark.compiles

SHORT_RUNS = {"xla_gpu_graph_min_graph_size": 1}
COLLECTIVES = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,COLLECTIVES"}
OFFLOADED_WRITE = ["jzch_hold", "jzch_update", "jzch_hold"] if UNALIASED else ["jzch_update"]


@functools.cache
def program_of(mesh, kind, tx, scan, **options):
    combiner, batch = BATCHES[kind]
    if scan:
        batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), batch)
    arguments = abstract_arguments(tx, batch, shape=MESHES[mesh], axis=int(scan))
    function = functools.partial(steps if scan else step, tx, combiner)
    program = compile_step(function, arguments, options)
    assert program.in_place, program.in_place
    assert (
        program.compiled.memory_analysis().temp_size_in_bytes
        < shard_bytes(arguments[0].weights) / 20
    )
    return program


def test_the_devices_are_described_h100s():
    assert [device.device_kind for device in devices()] == ["NVIDIA H100 80GB HBM3"] * 8


@pytest.mark.parametrize(
    ("mesh", "kind", "rule", "scan"),
    [
        ("1", "unpooled", "sgd", False),
        ("1", "pooled", "rowwise_adagrad", False),
        ("1", "jagged", "adam", True),
        ("4", "unpooled", "sgd", False),
        ("4", "pooled", "adam", False),
        ("4", "pooled", "sgd", True),
        ("4", "jagged", "rowwise_adagrad", False),
        ("2x2", "pooled", "adam", False),
    ],
)
def test_a_step_is_in_place_and_has_one_write(mesh, kind, rule, scan):
    calls = program_of(mesh, kind, OPTIMIZERS[rule], scan).calls
    # A write of pooled bags follows an all-to-all, in too short a run to be captured.
    captured = mesh == "1" or kind == "unpooled"
    assert [each for each in calls if each[0] == "jzch_update"] == [("jzch_update", captured)]
    assert mesh != "1" or calls[:-1] == [("jzch_lookup", True)]


@pytest.mark.parametrize(
    ("mesh", "scan"), [("mesh of 1", False), ("mesh of 1", True), ("4", False)]
)
def test_offloaded_state_stays_on_the_host(mesh, scan):
    tx = OFFLOADED["adam"]
    program = program_of(mesh, "pooled", tx, scan)
    rows = abstract_arguments(tx, shape=MESHES[mesh])[1].tables.rows
    memory = program.compiled.memory_analysis()
    assert memory.host_argument_size_in_bytes == shard_bytes(rows)
    assert memory.host_alias_size_in_bytes == memory.host_output_size_in_bytes == shard_bytes(rows)
    assert memory.host_temp_size_in_bytes == 0
    assert [target for target, _ in program.calls[-len(OFFLOADED_WRITE) :]] == OFFLOADED_WRITE


def test_an_option_captures_an_offloaded_write():
    program = program_of("mesh of 1", "pooled", OFFLOADED["adam"], False, **SHORT_RUNS)
    assert program.calls[1:] == [(target, target != "jzch_hold") for target in OFFLOADED_WRITE]


def test_a_sharded_step_has_two_loops_no_conditional_and_few_collectives():
    program = program_of("4", "unpooled", OPTIMIZERS["sgd"], False)
    kinds = collections.Counter(thunk.kind for thunk in program.thunks)
    assert (kinds["kWhile"], kinds["kConditional"]) == (2, 0)
    # The all-reduce is the loss's.
    assert (kinds["kAllToAll"], kinds["kAllGather"], kinds["kAllReduce"]) == (4, 1, 1)


@pytest.mark.parametrize("options", [SHORT_RUNS, COLLECTIVES], ids=["short runs", "collectives"])
def test_an_option_captures_every_call_of_a_sharded_step(options):
    pooled = program_of("4", "pooled", OPTIMIZERS["adam"], False, **options).calls
    assert pooled == [("jzch_lookup", True), ("jzch_update", True)]
    calls = program_of("4", "unpooled", OPTIMIZERS["sgd"], False, **options).calls
    assert set(calls) == {("jzch_lookup", True), ("jzch_merge", True), ("jzch_update", True)}


@pytest.mark.parametrize(
    ("backend", "mesh", "kind", "tx"),
    [
        ("jax", "1", "unpooled", OPTIMIZERS["sgd"]),
        ("jax", "4", "jagged", OPTIMIZERS["adagradw"]),
        ("native", "1", "pooled", jzch.optim.per_row(optax.lion(0.1))),
        ("native", "mesh of 1", "pooled", jzch.optim.per_row(optax.lion(0.1), offload=True)),
    ],
    ids=["jax", "jax on 4", "per_row", "per_row offloaded"],
)
def test_steps_of_plain_operations_are_in_place_too(backend, mesh, kind, tx):
    with use(backend):
        program = program_of.__wrapped__(mesh, kind, tx, False)
    kernels = [target for target, _ in program.calls if target.startswith("jzch_")]
    assert bool(kernels) == (backend == "native")
    assert program.compiled.memory_analysis().host_temp_size_in_bytes < 2**26


def test_the_jax_backend_writes_bfloat16_in_place():
    tx = OPTIMIZERS["sgd"]
    table, *rest = abstract_arguments(tx, IDS)
    table = table.replace(weights=table.weights.update(dtype=jnp.bfloat16))
    with use("jax"):
        program = compile_step(functools.partial(step, tx, "sum"), [table, *rest])
    assert program.in_place, program.in_place
    assert program.compiled.memory_analysis().temp_size_in_bytes < shard_bytes(table.weights) / 10
