"""The memory that a search takes on an H100. Nothing here runs."""

import jax
import numpy as np
import pytest
from deviceless.programs import abstract_arguments, compile_step, devices
from support.harness import OPTIMIZERS

import jzch

pytestmark = pytest.mark.compiles

WIDTH = 128
BLOCK_SCORES, BLOCK_VECTORS = 2**19 * 256, 2**19 * WIDTH


def search(table, state, queries):
    return table, state, jzch.top_k(table, queries, 100)


def temporary_bytes(queries):
    asked = np.zeros((queries, WIDTH), np.float32)
    program = compile_step(search, abstract_arguments(OPTIMIZERS["sgd"], asked, features=WIDTH))
    return program.compiled.memory_analysis().temp_size_in_bytes


def test_many_queries_hold_the_vectors_and_scores_of_one_block():
    assert temporary_bytes(256) < 1.1 * 4 * (BLOCK_VECTORS + BLOCK_SCORES)


def test_one_query_copies_no_vectors():
    assert temporary_bytes(1) < 2**26


@pytest.mark.parametrize(("dtype", "width"), [("int8", WIDTH), ("int4", WIDTH - 1)])
def test_nor_does_one_query_of_a_frozen_table(dtype, width):
    def abstract(name, rows):
        shape = (1, rows, getattr(frozen, name).shape[2])
        return jax.ShapeDtypeStruct(shape, np.uint32, sharding=device)

    device = jax.sharding.make_single_device_sharding(devices()[0])
    frozen = jzch.serving.freeze(jzch.Table.create(8, width), dtype)
    sizes = {"records": 2**22, "index": 2**20, "layout": 1}
    frozen = frozen.replace(**{name: abstract(name, rows) for name, rows in sizes.items()})
    query = jax.ShapeDtypeStruct((1, width), np.float32, sharding=device)
    compiled = jax.jit(lambda *args: jzch.top_k(*args, 100)).lower(frozen, query).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26
