"""Calls outside jit are padded to a few lengths, so that they seldom compile."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import assert_same_bits, normal
from support.marks import slow_except

import jzch
from jzch._inputs import _padding


@pytest.fixture(autouse=True)
def no_shape_is_usual():
    _padding._calls_with.cache_clear()


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _seconds, **_details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


CALLS = {
    "insert": lambda table, ids, vectors: jzch.insert(table, ids, vectors),
    "insert-jax-arrays": lambda table, *given: jzch.insert(table, *jax.device_put(given)),
    "remove": lambda table, ids, _: jzch.remove(table, ids),
    "lookup": lambda table, ids, _: jzch.lookup(table, ids),
    "locate": lambda table, ids, _: jzch.locate(table, ids),
}


@pytest.mark.parametrize("name", slow_except(["insert", "lookup"], CALLS))
def test_two_hundred_lengths_compile_a_few_programs(rng, name):
    width = 5 + list(CALLS).index(name)  # So that no other test has compiled them.
    with jax.default_device(jax.devices("cpu")[0]):
        table = jzch.Table.create(10_007, width)
        with compilations() as seen:
            for length in rng.integers(1, 10_000, 200):
                CALLS[name](table, jzch.ids(np.arange(length)), normal(rng, length, width))
    assert 1 <= len(seen) <= 12


@pytest.mark.parametrize("shape", [(), (1,), (256,), (257,), (3, 5), (2, 3, 300)])
def test_padding_changes_no_result(rng, shape):
    keys = np.ma.masked_array(rng.integers(400, size=shape), rng.random(shape) < 0.1)
    ids, vectors = jzch.ids(keys), normal(rng, *shape, 2)
    some = jzch.ids(rng.integers(400, size=100))

    def use(table):
        table = jzch.remove(jzch.insert(table, ids, vectors, now=5), some)
        pooled = jzch.lookup(table, ids, combiner="mean") if shape else None
        return table, pooled, jzch.locate(table, ids), jzch.lookup(table, ids, dtype=jnp.bfloat16)

    table = jzch.Table.create(512, 2)
    assert_same_bits(use(table), jax.jit(use)(table))


@pytest.mark.parametrize("committed", ["table", "ids"])
def test_a_result_is_on_the_device_that_an_argument_is_committed_to(committed):
    device = jax.devices("cpu")[-1]
    given = {"table": jzch.Table.create(64, 2), "ids": jzch.ids([1, 2, 3])}
    given[committed] = jax.device_put(given[committed], device)
    edited = jzch.insert(**given, vectors=np.ones((3, 2)))
    for result in (jzch.lookup(**given), jzch.locate(**given), edited.weights):
        assert result.devices() == {device}


def test_a_read_makes_no_implicit_transfer():
    table, ids = jzch.Table.create(64, 2), jax.device_put(jzch.ids([1, 2, 3]))
    with jax.transfer_guard("disallow"):
        rows = jzch.locate(table, ids)
    assert rows.tolist() == [-1] * 3


def test_a_usual_shape_gets_a_program_of_its_own():
    table, ids = jzch.Table.create(10_009, 3), jzch.ids([1, 2, 3])
    first = jzch.lookup(table, ids)
    with compilations() as seen:
        results = [jzch.lookup(table, ids) for _ in range(50)]
    assert len(seen) == 1
    assert_same_bits(results, [first] * 50)


def test_a_traced_call_on_constants_is_not_padded():
    """Or a pipeline's carry would differ between an eager `init` and a jitted step."""
    table, ids = jzch.Table.create(64, 2), jzch.ids([1, 2, 3])
    program = jax.make_jaxpr(lambda: jzch.lookup(table, ids))()
    assert "shapes=((3,),)" in str(program)
