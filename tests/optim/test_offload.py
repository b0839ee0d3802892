"""Optimizer state in host memory: it stays there, and changes no number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from support.harness import (
    HYPER,
    OFFLOADED,
    OPTIMIZERS,
    apply,
    assert_same_bits,
    by_id,
    through_orbax,
)
from support.marks import slow_except

import jzch
import jzch.checkpoint
import jzch.nnx
from jzch import _backend
from jzch.ffi import _calls

HOST = "pinned_host"
ADAM = OFFLOADED["adam"]
CAPACITY, FEATURES = 64, 4
KEYS = np.random.default_rng(0).integers(0, 400, (4, 64))  # Enough to evict.


def loss(table, ids):
    """Its gradient is the vectors themselves, however XLA fuses or splits it."""
    return jnp.sum(jzch.lookup(table, ids) ** 2) / 2


def update(tx, table, state, ids):
    return apply(tx, table, state, jzch.value_and_grad(loss)(table, ids)[1])


step = jax.jit(update, static_argnums=0, donate_argnums=(1, 2))


def start(tx, capacity=CAPACITY, sharding=None):
    table = jzch.Table.create(capacity, FEATURES, sharding=sharding)
    # Committed, as after an offloaded step, so that the first step is not compiled apart.
    table = jax.device_put(table, sharding or jax.devices()[0])
    state = tx.init(table)
    return table, state if sharding else state._replace(count=committed(state.count))


def committed(tree):
    return jax.device_put(tree, jax.devices()[0])


def train(tx, table, state, step=step):
    for keys in KEYS:
        table, state = step(tx, table, state, jzch.ids(keys))
    return table, state


@functools.cache
def trained(tx):
    return train(tx, *start(tx))


def assert_offloaded(tree):
    """The optimizer's rows are in host memory, and nothing else is."""
    leaves = jax.tree.leaves_with_path(tree)
    names = [jax.tree_util.keystr(p) for p, leaf in leaves if leaf.sharding.memory_kind == HOST]
    assert len(names) == 1, names
    assert "rows" in names[0]


def on_mesh(kind):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    return NamedSharding(mesh, jax.P("model"))


@pytest.mark.parametrize("rule", slow_except(["sgd", "adagradw", "adam"], HYPER))
def test_offloading_changes_no_bit(rule):
    table, state = trained(OFFLOADED[rule])
    assert jzch.stats(table).evicted > 0
    assert_same_bits((table, state), trained(OPTIMIZERS[rule]))
    if rule == "sgd":
        assert state.tables.rows is None
    else:
        assert_offloaded((table, state))


def test_a_step_writes_the_host_buffer_in_place():
    table, state = start(ADAM)
    address, ids = state.tables.rows.unsafe_buffer_pointer(), jzch.ids(KEYS[0])
    _, state = step(ADAM, table, state, ids)
    assert state.tables.rows.unsafe_buffer_pointer() == address
    arguments = (*start(ADAM, 4096), ids)
    assert jzch.check_in_place(step, ADAM, *arguments)
    kept = jax.jit(functools.partial(update, ADAM), donate_argnums=0)
    (copy,) = jzch.check_in_place(kept, *arguments).copies
    assert (copy.path, copy.cause) == ("state.tables.rows", "not donated")


def test_state_made_and_scanned_inside_jit_comes_out_in_host_memory():
    @jax.jit
    def run(table, batches):
        def body(carry, ids):
            return update(ADAM, *carry, ids), None

        return jax.lax.scan(body, (table, ADAM.init(table)), batches)[0]

    result = run(start(ADAM)[0], jzch.ids(KEYS))
    assert_offloaded(result)
    assert_same_bits(result, trained(OPTIMIZERS["adam"]))


def test_an_eager_update_leaves_the_old_state_as_it_was():
    table, state = start(ADAM)
    ids = jzch.ids(KEYS[0])
    result = apply(ADAM, table, state, jzch.lookup_grad(table, ids, jzch.lookup(table, ids)))
    assert_offloaded(result)
    assert not np.asarray(state.tables.rows).any()
    assert_same_bits(result[1], step(ADAM, table, state, ids)[1])


def test_a_step_leaves_state_in_the_memory_where_it_finds_it():
    result = train(OPTIMIZERS["adam"], *start(ADAM))
    assert_offloaded(result)
    assert_same_bits(result, trained(ADAM))


def test_an_unaliased_buffer_changes_nothing(monkeypatch):
    """This is how a GPU gets it before jax 0.12.1."""
    monkeypatch.setattr(_calls, "_CANNOT_ALIAS", {"cpu", "cuda"})

    @functools.partial(jax.jit, donate_argnums=0)
    def fork(start, first, second):
        return update(ADAM, *start, first), update(ADAM, *start, second)

    batches = [jzch.ids(keys) for keys in KEYS[:2]]
    assert "jzch_hold" in fork.lower(start(ADAM), *batches).as_text()
    forks = fork(start(ADAM), *batches)
    unaliased = jax.jit(lambda *args: update(*args), static_argnums=0, donate_argnums=(1, 2))
    assert jzch.check_in_place(unaliased, ADAM, *start(ADAM, 4096), batches[0])
    result = train(ADAM, *start(ADAM), unaliased)
    assert_offloaded(result)
    plain = OPTIMIZERS["adam"]
    assert_same_bits(result, trained(plain))
    assert_same_bits(forks, tuple(step(plain, *start(plain), ids) for ids in batches))


def test_it_composes_with_wrappers_train_state_and_semi_sync():
    tables = optax.inject_hyperparams(jzch.optim.adagrad)(**HYPER["adagrad"], offload=True)
    tx = jzch.optim.skip_nonfinite(jzch.optim.partition(tables, dense=optax.sgd(0.1)))
    pipeline = jzch.pipeline.semi_sync(
        lambda params, ids: jzch.lookup(params["table"], ids),
        lambda params, vectors, _: jnp.sum(vectors**2) / 2 + params["bias"],
        tx,
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, first, second):
        grads = jzch.value_and_grad(lambda params: loss(params["table"], first))(state.params)[1]
        state = state.apply_gradients(grads=grads)
        return pipeline.flush(state.params, state.opt_state, pipeline.init(state.params, second))

    params = {"table": start(ADAM)[0], "bias": jnp.zeros(())}
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    params, opt_state, _ = run(state, *map(jzch.ids, KEYS[:2]))
    assert_offloaded((params, opt_state))
    plain = OPTIMIZERS["adagrad"]
    expected = start(plain)
    for keys in KEYS[:2]:
        expected = step(plain, *expected, jzch.ids(keys))
    assert_same_bits(params["table"], expected[0])


def test_it_stays_in_host_memory_under_nnx():
    def run(tx):
        model = jzch.nnx.Embed(CAPACITY, FEATURES, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def train_step(model, optimizer, ids):
            optimizer.update(model, jzch.nnx.value_and_grad(lambda m: m(ids).sum())(model)[1])

        train_step(model, optimizer, jzch.ids(KEYS[0]))
        return nnx.state((model, optimizer))

    result = run(ADAM)
    assert_offloaded(result)
    assert_same_bits(result, run(OPTIMIZERS["adam"]))


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
def test_on_a_mesh_each_device_offloads_its_own_shard(kind):
    sharding = on_mesh(kind)
    table, state = start(ADAM, sharding=sharding)
    state = state._replace(count=jax.device_put(state.count, NamedSharding(sharding.mesh, jax.P())))
    table, state = train(ADAM, table, state)
    assert_offloaded((table, state))
    assert state.tables.rows.sharding.is_equivalent_to(sharding.with_memory_kind(HOST), 4)
    assert_same_bits(by_id(table, state), by_id(*trained(OPTIMIZERS["adam"])))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("offloaded") / "checkpoint"
    jzch.checkpoint.save(path, trained(ADAM))
    return path


@pytest.mark.parametrize("abstract", [False, True])
def test_restored_state_is_equal_and_still_in_host_memory(saved, abstract):
    like = jax.eval_shape(lambda: start(ADAM)) if abstract else start(ADAM)
    restored = jzch.checkpoint.restore(saved, like)
    assert_offloaded(restored)
    assert_same_bits(restored, trained(ADAM))


@pytest.mark.parametrize("capacity", [CAPACITY, 4 * CAPACITY])
def test_restored_state_enters_a_newly_compiled_program_as_host_memory(saved, capacity):
    table = jzch.Table.create(capacity, FEATURES)
    restored = jzch.checkpoint.restore(saved, (table, ADAM.init(table)))
    passed_on = jax.jit(lambda run: run, donate_argnums=0)(restored)
    assert_offloaded(passed_on)
    assert_same_bits(by_id(*passed_on), by_id(*trained(ADAM)))


@pytest.mark.slow
def test_it_restores_with_another_capacity_onto_a_mesh(saved):
    table = jzch.Table.create(4 * CAPACITY, FEATURES, sharding=on_mesh(AxisType.Auto))
    restored = jzch.checkpoint.restore(saved, (table, jax.eval_shape(ADAM.init, table)))
    assert_offloaded(restored)
    assert_same_bits(by_id(*restored), by_id(*trained(ADAM)))


def test_like_decides_whether_restored_state_is_offloaded(saved, tmp_path):
    plain = jzch.checkpoint.restore(saved, start(OPTIMIZERS["adam"]))
    assert plain[1].tables.rows.sharding.memory_kind == "device"
    jzch.checkpoint.save(tmp_path / "plain", plain)
    restored = jzch.checkpoint.restore(tmp_path / "plain", start(ADAM))
    assert_offloaded(restored)
    assert_same_bits(restored, trained(ADAM))


def test_stock_orbax_keeps_it_in_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("jzch._storage._offload._ONE_MEMORY", set())  # As on a GPU.
    restored = through_orbax(tmp_path / "checkpoint", trained(ADAM), start(ADAM))
    assert_offloaded(restored)
    assert_same_bits(restored, trained(ADAM))
    assert_offloaded(step(ADAM, *restored, jzch.ids(KEYS[0])))


def test_resize_keeps_it_in_host_memory():
    table, state = trained(ADAM)
    resized = jzch.resize(table, 4 * CAPACITY, state)
    assert_offloaded(resized)
    assert_same_bits(by_id(*resized), by_id(table, state))


@pytest.mark.parametrize("tx", [ADAM, OPTIMIZERS["adam"]])
def test_rows_are_read_into_device_memory(tx, rng):
    rows = trained(tx)[1].tables.rows
    flat = np.asarray(rows).reshape(-1, rows.shape[-1])
    places = rng.integers(0, len(flat), 50, np.int32)
    taken = jax.jit(_backend.take_rows)(rows, places)
    assert taken.sharding.memory_kind == "device"
    assert_same_bits(taken, flat[places])


def test_offload_must_be_a_bool():
    with pytest.raises(TypeError, match="offload must be True or False, but is 'host'"):
        jzch.optim.adam(0.1, offload="host")
