"""The time of an update can travel with its gradient."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from support.harness import apply, assert_same_bits
from support.meshes import each_layout

import jzch
from jzch._base._format import HELD, Slot
from jzch.optim import with_time

SGD = jzch.optim.sgd(0.5)
TX = jzch.optim.skip_nonfinite(
    optax.chain(
        jzch.optim.clip_by_global_norm(1.0),
        jzch.optim.partition(jzch.optim.adagrad(0.1), optax.adam(0.1)),
    )
)
EVENTS = [(1_700_000_000, [1, 2]), (2**31 + 60, [2, 3]), (2**31 + 30, [3, 4])]
STAMPS = {1: 1_700_000_000, 2: 2**31 + 60, 3: 2**31 + 60, 4: 2**31 + 30}


def stamps(table):
    slots = np.asarray(table.slots).reshape(-1, len(Slot))
    return dict(slots[slots[:, Slot.SCORE] >= HELD][:, [Slot.LOW, Slot.STAMP]].tolist())


def table():
    return jzch.Table.create(100, 2)


def grad_of(key):
    return jzch.lookup_grad(table(), jzch.ids([key]), [[3, -4]])


def applied(grad):
    return apply(SGD, table(), SGD.init(table()), grad)[0]


class Model(linen.Module):
    sharding: object = None

    @linen.compact
    def __call__(self, ids):
        vectors = jzch.linen.Embed(100, 2, sharding=self.sharding, name="user")(ids)
        return linen.Dense(1)(vectors).sum()


@pytest.mark.parametrize("on_mesh", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_train_state_trains_as_an_update_with_now_does(on_mesh):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    model = Model(jax.NamedSharding(mesh, jax.P("x")) if on_mesh else None)

    def grads_of(params, ids):
        return jzch.value_and_grad(lambda p: model.apply({"params": p}, ids))(params)[1]

    @jax.jit
    def step(state, ids, now):
        return state.apply_gradients(grads=with_time(grads_of(state.params, ids), now))

    @jax.jit
    def twin_step(params, opt_state, ids, now):
        updates, opt_state = TX.update(grads_of(params, ids), opt_state, params, now=now)
        return optax.apply_updates(params, updates), opt_state

    params = model.init(jax.random.key(0), jzch.ids([0, 0]))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=TX)
    twin = params, state.opt_state
    for now, keys in EVENTS:
        state = step(state, jzch.ids(keys), np.uint32(now))
        twin = twin_step(*twin, jzch.ids(keys), np.uint32(now))
    assert stamps(linen.meta.unbox(state.params)["user"]["table"]) == STAMPS
    assert_same_bits((state.params, state.opt_state), twin)


@pytest.mark.native
def test_a_timed_step_is_in_place():
    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids, now):
        grad = jzch.value_and_grad(lambda table: jzch.lookup(table, ids).sum())(table)[1]
        return apply(SGD, table, state, with_time(grad, now))

    assert jzch.check_in_place(step, table(), SGD.init(table()), jzch.ids([1, 2]), 5)


def test_nnx_takes_the_time_in_a_train_state_and_in_an_optimizer():
    configs = dict.fromkeys("ab", jzch.TableConfig(100, 2))
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    tx = jzch.optim.partition({"a": jzch.optim.per_row(optax.sgd(1)), "b": jzch.optim.frozen()})
    graph, params = nnx.split(nnx.clone(model))
    state = nnx.TrainState.create(graph, params=params, tx=tx)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def loss(model, ids):
        return sum(each.sum() for each in model({"a": ids, "b": ids}).values())

    @jax.jit
    def state_step(state, ids, now):
        grads = jzch.value_and_grad(lambda p: loss(nnx.merge(graph, p), ids))(state.params)[1]
        return state.apply_gradients(with_time(grads, now))

    @nnx.jit
    def step(model, optimizer, ids, now):
        optimizer.update(model, with_time(jzch.nnx.value_and_grad(loss)(model, ids)[1], now))

    for now, keys in EVENTS:
        state = state_step(state, jzch.ids(keys), np.uint32(now))
        step(model, optimizer, jzch.ids(keys), np.uint32(now))
    assert stamps(model.table("a")) == stamps(nnx.merge(graph, state.params).table("a")) == STAMPS


def test_a_sum_has_the_latest_time():
    late, early = with_time(grad_of(1), 900), with_time(grad_of(2), 500)
    for total in jzch.accumulate([early, late], mean=True), -late + early / 2:
        assert stamps(applied(total)) == {1: 900, 2: 900}
    assert stamps(applied(grad_of(1) + early)) == {1: 500, 2: 500}
    assert stamps(applied(jax.tree.map(jnp.zeros_like, late) + early)) == {2: 500}


@jax.jit
def scanned(table, ids, times):
    def microbatch(_, each):
        return None, with_time(jzch.lookup_grad(table, each[0], jnp.ones((1, 2))), each[1])

    grad = jzch.accumulate(jax.lax.scan(microbatch, None, (ids, times))[1])
    return apply(SGD, table, SGD.init(table), grad)[0]


def test_microbatches_of_a_scan_have_the_latest_time_and_a_bad_one_is_refused():
    ids = jzch.ids([[1], [2], [3]])
    assert stamps(scanned(table(), ids, np.int32([5, 9, 7]))) == {1: 9, 2: 9, 3: 9}
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="is negative"):
        jzch.stats(scanned(table(), ids, np.int32([5, -9, 7])))


@each_layout("2x4-explicit-both-axes", "4-set-mesh", quick=["4-set-mesh"])
def test_a_table_on_a_mesh_takes_the_time(layout):
    @jax.jit
    def step(table, state, ids, now):
        grad = jzch.value_and_grad(lambda table: jzch.lookup(table, ids).sum())(table)[1]
        return apply(SGD, table, state, with_time(grad, now))

    with layout.context():
        sharded = layout.create(100)
        sharded, _ = step(sharded, SGD.init(sharded), jzch.ids([1, 2]), 77)
    assert stamps(sharded) == {1: 77, 2: 77}


def test_replicas_in_a_shard_map_take_the_latest_of_their_times():
    def step(table, state, ids, times):
        grad = jzch.value_and_grad(lambda table: jzch.lookup(table, ids).sum())(table)[1]
        return apply(SGD, table, state, with_time(grad, times[0]))[0]

    specs = jax.P(), jax.P(), jax.P("x"), jax.P("x")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P()))
    assert stamps(mapped(table(), SGD.init(table()), jzch.ids([1, 2]), np.int32([5, 9]))) == {
        1: 9,
        2: 9,
    }


def test_a_pipeline_takes_the_time_as_now():
    pipe = jzch.pipeline.semi_sync(jzch.lookup, lambda _, vectors, ids: vectors.sum(), SGD)
    carry = pipe.init(table(), jzch.ids([1]))
    *trained, carry, _ = jax.jit(pipe.step)(table(), SGD.init(table()), carry, jzch.ids([2]), now=5)
    assert stamps(jax.jit(pipe.flush)(*trained, carry, now=9)[0]) == {1: 5, 2: 9}


def test_the_time_is_pickled_copied_and_saved_with_its_gradient(tmp_path):
    grad = with_time(grad_of(1), 2**32 - 2)
    jzch.checkpoint.save(tmp_path / "saved", {"grad": grad})
    restored = jzch.checkpoint.restore(tmp_path / "saved", {"grad": with_time(grad_of(2), 0)})
    pickled = pickle.dumps(grad)
    assert b"TimedGrad" not in pickled
    for each in pickle.loads(pickled), copy.deepcopy(grad), restored["grad"]:
        assert isinstance(each, jzch.SparseGrad)
        assert jzch.items(each)[1].tolist() == [[3, -4]]
        assert stamps(applied(each)) == {1: 2**32 - 2}


def test_misuse_is_refused():
    grad = with_time(grad_of(1), 5)
    for tx in SGD, TX, jzch.optim.frozen():
        with pytest.raises(ValueError, match="given twice"):
            tx.update({"t": grad}, tx.init({"t": table()}), {"t": table()}, now=5)
    with pytest.raises(ValueError, match="already has a time"):
        with_time(grad, 5)
    with pytest.raises(TypeError, match="no table's gradient"):
        with_time({"t": table(), "w": jnp.ones(2)}, 5)
    with pytest.raises(ValueError, match="now must be from 0"):
        with_time(grad_of(1), 1_700_000_000_000)
    with pytest.raises(TypeError, match="now must be a whole number"):
        with_time(grad_of(1), None)
    with pytest.raises(TypeError, match="now must be an integer scalar"):
        jax.jit(with_time)(grad_of(1), 5.0)
    with pytest.raises(ValueError, match="stacked by scan"):
        with_time(jax.tree.map(lambda leaf: leaf[None], grad_of(1)), 5)
    with pytest.raises(TypeError, match=r"jzch\.optim\.partition"):
        optax.scale(2.0).update(grad, None)
