"""Past each limit in the manual comes a refusal, before anything large is allocated or compiled."""

import resource
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import children
from support.harness import apply

import jzch
from jzch import _backend
from jzch._base import _memory

MOST_IDS = 2**31 - 2
MEMORY = psutil.virtual_memory().total
SGD = jzch.optim.sgd(0.1)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")


def sharding(*axes):
    return NamedSharding(Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("x", "y")), P(axes))


def planned(*args, **options):
    return jax.eval_shape(lambda: jzch.Table.create(*args, **options))


def abstract_ids(*shape):
    return jzch.Ids(*(jax.ShapeDtypeStruct(shape, kind) for kind in ("uint32", "uint32", "bool")))


@pytest.mark.parametrize(
    ("name", "limit"), [("features", 65_536), ("capacity", 2**44), ("segments", 2**20)]
)
def test_a_size_is_refused_just_past_its_limit(name, limit):
    sizes = {"capacity": 64, "features": 8}
    assert getattr(jzch.TableConfig(**{**sizes, name: limit}), name) == limit
    with pytest.raises(
        ValueError, match=f"{name} must be from 1 to {limit:,}, but is {limit + 1:,}"
    ):
        planned(**{**sizes, name: limit + 1})


def test_too_many_rows_for_one_device_fit_on_several():
    assert planned(2**31 - 2, 1, segments=1).rows == 2**31 - 2
    for options in ({}, {"segments": 1}, {"segments": 1, "sharding": sharding("x")}):
        with pytest.raises(ValueError, match=r"at most 2,147,483,646.*more devices.*segments"):
            planned(2**31 - 1, 1, **options)
    table = planned(2**32, 1, sharding=sharding("x"))
    assert table.rows > 2**32
    with pytest.raises(ValueError, match="int32 rows"):
        jzch.locate(table, jzch.ids([1]))


def test_stacked_tables_share_the_limit_on_rows():
    tables = {name: jzch.TableConfig(2**30, 1) for name in "ab"}
    with pytest.raises(ValueError, match="capacity of 2,147,483,648"):
        nnx.eval_shape(lambda: jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0)))


def update(table, ids):
    grad = jzch.lookup_grad(table, ids, jnp.ones((*ids.shape, table.features)))
    return jax.tree.leaves(SGD.update(grad, SGD.init(table), table)[1])


CALLS = {
    "lookup": jzch.lookup,
    "pooled": lambda table, ids: jzch.lookup(table, ids, combiner="mean"),
    "vmap": jax.vmap(jzch.lookup, (None, 0)),
    "locate": jzch.locate,
    "insert": lambda table, ids: jzch.insert(table, ids, jnp.ones((*ids.shape, table.features))),
    "remove": jzch.remove,
    "update": update,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_batch_is_refused_past_its_limit_whatever_the_width(call):
    table = planned(64, 65_536)
    jax.eval_shape(call, table, abstract_ids(2, MOST_IDS // 2))
    for shape in [(1, MOST_IDS + 1), (2**16, 2**16)]:
        with pytest.raises(ValueError, match=f"at most {MOST_IDS:,} ids"):
            jax.eval_shape(call, table, abstract_ids(*shape))


@pytest.mark.parametrize("name", ["pooled", "locate", "remove", "update"])
def test_the_limit_on_a_batch_is_for_the_whole_mesh(name):
    with jax.set_mesh(sharding().mesh):
        table = planned(64, 1, sharding=sharding("x"))
        with pytest.raises(ValueError, match=f"at most {MOST_IDS:,} ids, but got {2**31:,}"):
            jax.jit(CALLS[name]).lower(table, abstract_ids(2**16, 2**15))
        jax.jit(CALLS[name]).lower(table, abstract_ids(2**16, 2**15 - 1))


def test_accumulated_gradients_count_as_one_batch():
    def step(table, ids):
        grad = jzch.lookup_grad(table, ids, jnp.ones((len(ids), 1)))
        return SGD.update(jzch.accumulate([grad, grad]), SGD.init(table), table)[1]

    with pytest.raises(ValueError, match=f"at most {MOST_IDS:,} ids, but got {2**31:,}"):
        jax.eval_shape(step, planned(64, 1), abstract_ids(2**30))


def test_the_update_after_the_last_is_refused():
    table = jzch.Table.create(64, 8)
    grad = jzch.lookup_grad(table, jzch.ids([1]), np.ones((1, 8)))
    step = jax.jit(lambda state: apply(SGD, table, state, grad))
    state = SGD.init(table)
    _, last = step(state._replace(count=jnp.int32(2**31 - 2)))
    assert jzch.optim.count(last) == 2**31 - 1
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"count.*overflowed"):
        jzch.stats(step(state._replace(count=last.count))[0])


def refusals_of_tables_beyond_memory(_):
    # Should a refusal be missing, an allocation fails here and the machine is spared.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    capacity = 2 * MEMORY // 4096
    attempts = [
        lambda: jzch.Table.create(capacity, 1024),
        lambda: jzch.Table.create(2**20, 65_536, segments=2**20),
        lambda: jzch.nnx.EmbedCollection({"a": jzch.TableConfig(capacity, 1024)}, rngs=nnx.Rngs(0)),
        lambda: jzch.resize(jzch.Table.create(64, 1024), capacity),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises(MemoryError) as refusal:
            attempt()
        messages.append(str(refusal.value))
    return messages


@linux_only
@pytest.mark.heavy
def test_a_table_beyond_the_machine_s_memory_is_refused():
    with children.start(refusals_of_tables_beyond_memory, devices=1) as (_, pipe):
        messages = children.receive(pipe)
    assert all("GB are free" in message and "DiskStore" in message for message in messages)
    assert f"capacity {2 * MEMORY // 4096:,} and width 1,024" in messages[0]
    assert "1,048,576 segments" in messages[1]


def accepted_past_the_limit(_):
    # Should a refusal be missing, an allocation fails here and the machine is spared.
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
    huge, half = (np.broadcast_to(np.int32(1), n) for n in (MOST_IDS + 1, 2**30))
    runs = pa.RunEndEncodedArray.from_arrays([2**32], [1])
    views = pa.ListViewArray.from_arrays([0] * 2**16, [2**16] * 2**16, np.arange(2**16))
    lists = pa.RunEndEncodedArray.from_arrays([2**16], pa.array([np.arange(2**16)]))
    column = jzch.ids(np.ones((2**16, 1), int))
    flat = [range(2**40), range(2**70), huge, np.ma.array(huge), pd.RangeIndex(2**40), runs]
    rows = [[range(2**33)], [range(2**70)], [range(2**16)] * 2**16, [half] * 2, huge[None]]
    calls = [
        *((jzch.ids, each) for each in (*flat, *rows, pa.table([runs], ["id"]), [column] * 2**16)),
        *((jzch.bags, each) for each in (*flat, *rows, views, lists, np.empty((2**40, 0)))),
        *((jzch.bags, [1], each) for each in flat),
        *((jzch.bags, [1], [1], each) for each in flat),
        *((jzch.bags, [[1]], None, each) for each in rows),
        (lambda: jzch.ids([range(2**33)], pad_to=2),),
        (jzch.bags([[1]]).__getitem__, huge),
        (jzch.Ids.from_words, huge, 0),
        (jzch.isin, [1], range(2**40)),
        (jzch.where, True, column, column[:, 0]),
        (jzch.concatenate, [column] * 2**15),
    ]
    accepted = []
    for index, (function, *arguments) in enumerate(calls):
        try:
            outcome = type(function(*arguments)).__name__
        except (MemoryError, ValueError) as error:
            outcome = repr(error)
        if "at most 2**31 - 2 values" not in outcome:
            accepted.append((index, outcome))
    return accepted


@linux_only
@pytest.mark.heavy
def test_input_past_the_limit_is_refused_by_its_length():
    with children.start(accepted_past_the_limit, devices=1) as (_, pipe):
        assert children.receive(pipe) == []


def calls_beyond_memory(_):
    table, ids = jzch.Table.create(1, 65_536), jzch.ids(np.arange(10**6))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
    for large in (ids, ids[: 2**13], jzch.bags(ids[:, None])):
        with pytest.raises((MemoryError, jax.errors.JaxRuntimeError), match="memory"):
            np.asarray(jzch.lookup(table, large))

    # Its own result is small, and it fails only after the call that takes it has begun.
    @jax.jit
    def fails(x):
        return jnp.sort(jnp.broadcast_to(x, (2**14, 65_536)) * jnp.arange(2**14)[:, None], 0)[:1]

    for call in (jzch.insert, jzch.lookup_grad):
        with pytest.raises(jax.errors.JaxRuntimeError, match="memory"):
            call(table, ids[:1], fails(jnp.ones(65_536)))

    table = jzch.Table.create(2**17, 1024)  # It fits once, and an eager edit copies it.
    with pytest.raises(jax.errors.JaxRuntimeError, match="memory"):
        jzch.remove(table, ids[:1])


@linux_only
@pytest.mark.heavy
def test_an_eager_call_that_does_not_fit_raises():
    with children.start(calls_beyond_memory, devices=1) as (_, pipe):
        children.receive(pipe)


def test_a_lookup_beyond_the_free_memory_is_refused(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        table = jzch.Table.create(8, 1024)
        monkeypatch.setattr(_memory, "_free_memory", lambda: 2**26)
        with pytest.raises(MemoryError, match=r"131,072 vectors of width 1,024.*smaller batches"):
            jzch.lookup(table, jzch.ids(np.arange(2**17)))


@linux_only
@pytest.mark.heavy
def test_compiled_programs_stay_within_the_limit_on_mappings(tmp_path):
    with children.start(mappings_of_many_programs, tmp_path / "limit", devices=1) as (_, pipe):
        limit, counts = children.receive(pipe)
    assert max(counts) < limit < counts[0] + (counts[1] - counts[0]) * len(counts)


def mappings_of_many_programs(_, path):
    def count_after_a_write(length):
        jax.jit(jzch.remove)(table, jzch.ids(np.arange(length)))
        return _memory._count_mappings()

    table = jzch.Table.create(64, 2)
    with _backend.use("jax"):
        counts = [count_after_a_write(length) for length in (10, 11)]
        limit = counts[1] + 5 * (counts[1] - counts[0])
        path.write_text(f"{limit}\n")
        _memory._MAPPING_LIMIT = path
        return limit, counts + [count_after_a_write(length) for length in range(12, 19)]


def test_a_table_beyond_memory_can_still_be_planned():
    assert planned(2**30, 65_536).weights.size > 2**46


def test_replicas_count_towards_memory_and_shards_do_not(monkeypatch):
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(planned(2**14, 1024)))
    monkeypatch.setattr(_memory, "_free_memory", lambda: size)
    assert jzch.Table.create(2**14, 1024, sharding=sharding("x", "y")).capacity == 2**14
    with pytest.raises(MemoryError, match=f"needs {2 * size / 1e9:.2f} GB"):
        jzch.Table.create(2**14, 1024, sharding=sharding("x"))


@linux_only
def test_a_container_s_limit_bounds_the_free_memory(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(_memory, "_CONTAINER_LIMITS", [limit])
    limit.write_text("max\n")
    assert 0 < _memory._free_memory() < MEMORY
    limit.write_text(f"{2**26}\n")
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(MemoryError, match="are free"):
        jzch.Table.create(2**14, 1024)


def test_on_macos_the_bound_is_the_memory_that_this_process_does_not_hold(monkeypatch):
    machine = SimpleNamespace(total=MEMORY, available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(_memory, "sys", SimpleNamespace(platform="darwin"))
    assert 0 < _memory._free_memory() < MEMORY


def test_state_and_restored_tables_beyond_memory_are_refused(monkeypatch, tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        table, adam = jzch.Table.create(2**13, 1024), jzch.optim.adam(0.1)
        jzch.checkpoint.save(tmp_path / "run", {"table": jzch.Table.create(8, 1024)})
        monkeypatch.setattr(_memory, "_free_memory", lambda: 2**26)
        with pytest.raises(MemoryError, match=r"state of adam.*row-wise"):
            adam.init(table)
        assert jax.eval_shape(lambda: adam.init(table)).tables.rows.size > 2**24
        with pytest.raises(MemoryError, match="restored array"):
            jzch.checkpoint.restore(tmp_path / "run", {"table": planned(2**14, 1024)})
