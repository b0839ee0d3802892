"""`init` gives the state as a step returns it, so the step is traced and compiled once."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.harness import OPTIMIZERS, apply
from support.marks import slow_except
from support.meshes import LAYOUTS, ONE, WIDTH, each_layout

import jzch
from jzch import optim

MESH = LAYOUTS["2x4-replicas"]
SPARSE = OPTIMIZERS | {
    "frozen": optim.frozen(),
    "per_row": optim.per_row(optax.noisy_sgd(0.1, key=0)),
    "offloaded": optim.adam(0.1, offload=True),
    "guarded": optim.skip_nonfinite(optax.chain(optim.clip_by_global_norm(1.0), optim.sgd(0.1))),
}
INJECTED = optax.inject_hyperparams(lambda rate: optim.adagrad(rate))(0.1)
GUARDED = optim.skip_nonfinite(optim.partition({"table": INJECTED}, optax.adam(0.1)))


@pytest.fixture
def assert_once(caplog):
    """Runs a function three times on its own results, and counts its traces and compilations."""

    def check(function, carried, *batch):
        traces = []

        @jax.jit(donate_argnums=0)
        def counted_step(carried, *batch):
            traces.append(1)
            return function(*carried, *batch)

        with jax.log_compiles():
            for _ in range(3):
                carried = counted_step(carried, *batch)
        assert len(traces) == 1
        assert caplog.text.count("Finished XLA compilation of jit(counted_step)") == 1

    return check


def loss(params, ids):
    return (jzch.lookup(params["table"], ids) * params.get("w", 1)).sum()


def step_of(tx):
    return lambda params, state, ids: apply(
        tx, params, state, jzch.value_and_grad(loss)(params, ids)[1]
    )


def replicated(layout, tree):
    return jax.device_put(tree, jax.NamedSharding(layout.mesh, jax.P()))


def params_on(layout):
    return {"table": layout.create(64), "w": replicated(layout, jnp.ones(WIDTH))}


def ids_on(layout):
    return layout.put(jzch.ids(range(8)))


@pytest.mark.parametrize("name", slow_except(["sgd"], SPARSE))
def test_each_optimizer(name, assert_once):
    tx, params = SPARSE[name], {"table": MESH.create(64)}
    assert_once(step_of(tx), (params, tx.init(params)), ids_on(MESH))


@each_layout("1", "2x4-replicas", "4-set-mesh", "2x4-explicit-both-axes", quick=["2x4-replicas"])
def test_a_guarded_partition_on_each_kind_of_mesh(layout, assert_once):
    with layout.context():
        params = params_on(layout)
        assert_once(step_of(GUARDED), (params, GUARDED.init(params)), ids_on(layout))


@pytest.mark.parametrize("offload", [False, True])
def test_a_table_that_is_committed_to_one_device(offload, assert_once):
    tx = optim.adagrad(0.1, offload=offload)
    params = jax.device_put({"table": ONE.create(64)}, jax.devices()[-1])
    assert_once(step_of(tx), (params, tx.init(params)), ids_on(ONE))


@pytest.mark.slow
def test_a_state_that_was_made_under_jit(assert_once):
    params = params_on(MESH)
    assert_once(step_of(GUARDED), (params, jax.jit(GUARDED.init)(params)), ids_on(MESH))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "placed"),
    [("2x4-replicas", True), ("4-set-mesh", False), ("8-explicit-set-mesh", False)],
)
def test_a_pipeline(name, placed, assert_once):
    layout = LAYOUTS[name]
    pipe = jzch.pipeline.semi_sync(
        lambda params, batch: [jzch.lookup(params["table"], each) for each in batch],
        lambda params, vectors, _: sum((each * params["w"]).sum() for each in vectors),
        GUARDED,
    )
    batch = jzch.ids(range(8)), jzch.bags([[i, i + 1] for i in range(8)])
    with layout.context():
        params, batch = params_on(layout), layout.put(batch) if placed else batch
        carried = params, GUARDED.init(params), pipe.init(params, batch)
        assert_once(lambda *args: pipe.step(*args)[:3], carried, batch)


@pytest.mark.slow
def test_a_train_state_whose_own_step_is_on_the_mesh(assert_once):
    def step(state, ids):
        return (state.apply_gradients(grads=jzch.value_and_grad(loss)(state.params, ids)[1]),)

    state = TrainState.create(apply_fn=None, params=params_on(MESH), tx=GUARDED)
    assert_once(step, (state.replace(step=replicated(MESH, jnp.int32(0))),), ids_on(MESH))


@pytest.mark.slow
def test_an_nnx_optimizer_of_a_collection(assert_once):
    def step(model, optimizer, ids):
        grads = jzch.nnx.value_and_grad(lambda model: model({"a": ids})["a"].sum())(model)[1]
        optimizer.update(model, grads)
        return model, optimizer

    tables = {name: jzch.TableConfig(64, WIDTH) for name in "ab"}
    split = jax.NamedSharding(MESH.mesh, jax.P("y"))
    model = jzch.nnx.EmbedCollection(tables, sharding=split, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optim.partition(optim.adagrad(0.1)), wrt=nnx.Param)
    optimizer.step.set_value(replicated(MESH, optimizer.step[...]))
    assert_once(step, (model, optimizer), ids_on(MESH))
