"""Programs on a table in host memory, compiled for H100s, keep its rows off the card."""

import functools

import jax
import numpy as np
import optax
import pytest
from deviceless.programs import abstract_arguments, compile_step
from deviceless.steps import BATCHES, MESHES, UNALIASED, shard_bytes, step, steps
from support.harness import OPTIMIZERS

import jzch
from jzch._backend import use
from jzch._base._contract import TableAndState
from jzch._ops import _restack, _rows, _stream
from jzch._storage import _create
from jzch._storage._table import arrays_of
from jzch.checkpoint import _devices
from jzch.serving import _row_hashes

pytestmark = pytest.mark.compiles

ADAM, SGD = OPTIMIZERS["adam"], OPTIMIZERS["sgd"]
WIDTH, BLOCK = 256, 4096


def arguments_on(mesh, tx, *batch, **options):
    return abstract_arguments(
        tx, *batch, features=WIDTH, shape=MESHES[mesh], memory="host", **options
    )


def assert_off_the_card(compiled, table, share=20, computes_on_host=False):
    assert ("HostExecute" in compiled.as_text()) == computes_on_host
    memory = compiled.memory_analysis()
    on_card = memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert on_card < shard_bytes(table.weights) / 8  # The ids and the index.
    assert memory.temp_size_in_bytes < shard_bytes(table.weights) / share
    assert memory.host_temp_size_in_bytes < shard_bytes(table.weights) / share
    return memory


@pytest.mark.parametrize(
    ("mesh", "kind", "tx", "scan"),
    [
        ("mesh of 1", "unpooled", SGD, False),
        ("mesh of 1", "jagged", ADAM, True),
        ("4", "unpooled", ADAM, False),
        ("4", "pooled", SGD, False),
    ],
)
def test_a_step_copies_no_row_but_in_its_kernels(mesh, kind, tx, scan):
    combiner, batch = BATCHES[kind]
    if scan:
        batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), batch)
    table, state, batch = arguments_on(mesh, tx, batch, axis=int(scan))
    function = functools.partial(steps if scan else step, tx, combiner)
    program = compile_step(function, (table, state, batch))
    assert program.in_place, program.in_place
    memory = assert_off_the_card(program.compiled, table)
    rows = jax.tree.leaves((table.weights, state.tables.rows))
    assert memory.host_argument_size_in_bytes == sum(map(shard_bytes, rows))
    assert memory.host_alias_size_in_bytes == memory.host_output_size_in_bytes
    assert memory.host_alias_size_in_bytes == memory.host_argument_size_in_bytes
    assert memory.host_temp_size_in_bytes == 0
    targets = [target for target, _ in program.calls]
    assert targets.count("jzch_hold") == 2 * len(rows) * UNALIASED
    assert targets.count("jzch_update") == 1


def test_nor_does_a_step_with_a_users_rule():
    tx = jzch.optim.per_row(optax.lion(0.1))
    arguments = arguments_on("mesh of 1", tx, BATCHES["pooled"][1])
    program = compile_step(functools.partial(step, tx, "sum"), arguments)
    assert_off_the_card(program.compiled, arguments[0])


def test_the_jax_backend_reads_it_and_refuses_to_write():
    table, state, ids = arguments_on("mesh of 1", SGD, BATCHES["pooled"][1])
    with use("jax"):
        compiled = jax.jit(jzch.lookup).lower(table, ids).compile()
        assert_off_the_card(compiled, table, computes_on_host=True)
        with pytest.raises(NotImplementedError, match="CUDA kernels can write a table with memory"):
            compile_step(functools.partial(step, SGD, "sum"), (table, state, ids))


def test_creating_it_and_its_state():
    table, *_ = arguments_on("4", ADAM)
    build = _create._builder(
        table._spec, WIDTH, table.dtype, table.slots.sharding.mesh.abstract_mesh
    )

    def create(heads):
        made = table.replace(**build(np.zeros(2, np.uint32))._asdict())
        return made, ADAM.init(made), heads

    memory = assert_off_the_card(
        jax.jit(create).lower(table.heads).compile(), table, computes_on_host=True
    )
    assert memory.host_output_size_in_bytes == 3 * shard_bytes(table.weights)


def test_search_reads_a_block_at_a_time_with_a_kernel():
    def search(table, state, queries):
        return table, state, jzch.top_k(table, queries, 100)

    arguments = arguments_on("mesh of 1", SGD, np.zeros((256, WIDTH), np.float32))
    program = compile_step(search, arguments)
    assert_off_the_card(program.compiled, arguments[0], share=3)
    assert [target for target, _ in program.calls].count("jzch_move") == 1


def copy_a_block(table, state):
    """What `resize`, `items`, `freeze` and a restore into another capacity are made of."""
    stored, places = TableAndState(arrays_of(table), state.tables), np.arange(BLOCK, dtype=np.int32)
    rows = _stream._take_on_shards(table._spec.axes, True, stored, places)
    return _rows.put(table, state.tables.rows, rows)


def paste_a_segment(table, state):
    block = jax.numpy.ones((1, *table.weights.shape[1:]))
    return table.replace(weights=_devices._paste(table.weights, block, 3)), state


def hash_the_rows(table, state):
    keys = np.ones((2, WIDTH + 2), np.uint32)
    return table, state, _row_hashes._hash(table._spec.axes, table.slots, table.weights, keys)


def prune(table, state):
    return jzch.prune(table, idle=5), state


@pytest.mark.parametrize("function", [copy_a_block, paste_a_segment, hash_the_rows, prune])
def test_the_walks_over_a_table_take_it_a_block_at_a_time(function):
    arguments = arguments_on("mesh of 1", ADAM)
    assert_off_the_card(compile_step(function, arguments).compiled, arguments[0], share=10)


def test_setting_a_table_of_a_stack_copies_it_within_host_memory():
    table, _ = arguments_on("mesh of 1", SGD)
    arrays = arrays_of(table)
    merge = jax.jit(lambda *both: _restack._merge(table._spec, *both, np.int32(0)))
    memory = merge.lower(arrays, arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < shard_bytes(table.weights) / 10
    assert memory.host_output_size_in_bytes == shard_bytes(table.weights)
