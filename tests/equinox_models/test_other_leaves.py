"""Models whose leaves include functions, strings, numbers and arrays of integers."""

import enum
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from support.harness import assert_same_bits
from support.meshes import Layout

import jzch
from jzch import optim, serving

KEY = jax.random.key(0)
BATCH = jzch.batch({"user": [1, 2, 3, 1], "seen": [[1, 2], [], [5], [2]]})
TX = optim.partition(optim.adagrad(0.1), optax.adam(0.1))


class Model(eqx.Module):
    embed: jzch.Collection
    tables: dict
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    scale: float
    token: str
    dtype: type

    def __init__(self, seed=0, activation=jax.nn.relu, combiner="mean", scale=0.5, sharding=None):
        tables = {name: jzch.TableConfig(100, 2) for name in ("user", "item")}
        features = {"user": "user", "seen": jzch.Feature("item", combiner)}
        self.embed = jzch.Collection(tables, features, sharding=sharding)
        self.tables = self.embed.init(seed)
        self.mlp = eqx.nn.MLP(4, "scalar", 8, 1, activation, key=jax.random.key(seed))
        self.dropout, self.order = eqx.nn.Dropout(0.25), jnp.array([3, 1, 2, 0])
        self.scale, self.token, self.dtype = scale, "a secret", jnp.float32

    def embedded(self, batch):
        return self.embed.lookup(self.tables, batch, dtype=self.dtype, concatenate=True)

    def head(self, x, key):
        return self.scale * jax.vmap(self.mlp)(self.dropout(x[:, self.order], key=key))

    def __call__(self, batch, key=None):
        return self.head(self.embedded(batch), key)


def loss_of(model):
    return ((model(BATCH, KEY) - 1) ** 2).mean()


def step(model, state, tx=TX, kept=lambda leaf: True):
    grads = jzch.value_and_grad(loss_of)(model)[1]
    updates, state = tx.update(grads, state, eqx.filter(model, kept))
    return eqx.apply_updates(model, updates), state


def scores(model):
    return eqx.nn.inference_mode(model)(BATCH)


def assert_same(actual, expected):
    assert eqx.tree_equal(actual, expected)


@pytest.fixture(scope="module")
def trained():
    return eqx.filter_jit(step)(Model(), TX.init(Model()))


def test_the_dense_gradient_is_that_of_equinox():
    model = Model()
    x = model.embedded(BATCH)
    expected = eqx.filter_grad(lambda model: ((model.head(x, KEY) - 1) ** 2).mean())(model)
    grads = jzch.value_and_grad(loss_of)(model)[1]
    ours, theirs = (eqx.tree_at(lambda each: each.tables, each, {}) for each in (grads, expected))
    assert eqx.tree_equal(ours, theirs, atol=1e-6)
    assert grads.scale is grads.order is grads.dropout.p is None


def test_in_a_dict_a_float_is_a_parameter_and_other_leaves_are_not():
    table = jzch.insert(jzch.Table.create(10, 1), jzch.ids([7]), [[3.0]])
    params = {"table": table, "w": 2.0, "f": jnp.square, "power": 2, "mode": "sum"}

    def loss(params):
        x = params["f"](jzch.lookup(params["table"], jzch.ids([7])))
        return getattr(x, params["mode"])() * params["w"] ** params["power"]

    value, grads = jzch.value_and_grad(loss)(params)
    assert (value, grads["w"], jzch.items(grads["table"])[1].item()) == (36, 36, 24)
    assert grads["f"] is grads["power"] is grads["mode"] is None


def test_filtering_for_arrays_changes_nothing(trained):
    model = Model()
    state = TX.init(eqx.filter(model, eqx.is_array))
    assert_same(eqx.filter_jit(step)(model, state, kept=eqx.is_array), trained)

    arrays, rest = eqx.partition(model, eqx.is_array)
    grads = jax.jit(jzch.value_and_grad(lambda own: loss_of(eqx.combine(own, rest))))(arrays)[1]
    assert eqx.tree_equal(grads.mlp, jzch.value_and_grad(loss_of)(model)[1].mlp, atol=1e-6)


def test_filtering_for_floats_names_the_remedy(trained, tmp_path):
    floats, rest = eqx.partition(trained[0], eqx.is_inexact_array)
    for misuse in [
        lambda: TX.init(floats),
        lambda: step(*trained, kept=eqx.is_inexact_array),
        lambda: jzch.value_and_grad(lambda own: loss_of(eqx.combine(own, rest)))(floats),
        lambda: jzch.checkpoint.save(tmp_path / "run", floats),
        lambda: jzch.checkpoint.save(tmp_path / "run", rest),
        lambda: jzch.checkpoint.restore(tmp_path / "run", floats),
        lambda: serving.freeze(floats),
    ]:
        with pytest.raises(TypeError, match=r"Filter with eqx\.is_array"):
            misuse()
    with pytest.raises(TypeError, match=r"jzch\.value_and_grad"):
        eqx.filter_grad(loss_of)(trained[0])


def test_a_table_that_is_partitioned_out_is_frozen(tmp_path):
    def loss(trained, rest):
        params, ids = eqx.combine(trained, rest), jzch.ids([7])
        return (jzch.lookup(params["old"], ids) * jzch.lookup(params["new"], ids)).sum()

    old = jzch.insert(jzch.Table.create(10, 1), jzch.ids([7]), [[3.0]])
    params = {"old": old, "new": jzch.Table.create(10, 1, init=jzch.init.zeros())}
    trained, rest = eqx.partition(params, {"old": False, "new": True})
    tx, grads = optim.sgd(0.5), jzch.value_and_grad(loss)(trained, rest)[1]
    trained = eqx.apply_updates(trained, tx.update(grads, tx.init(trained), trained)[0])
    jzch.checkpoint.save(tmp_path, trained)
    params = eqx.combine(jzch.checkpoint.restore(tmp_path, trained), rest)
    assert [jzch.items(params[name])[1].item() for name in ("old", "new")] == [3, -1.5]


@pytest.mark.parametrize(
    "tx",
    [
        optim.skip_nonfinite(TX),
        optax.chain(optim.clip_by_global_norm(1e6), optim.scale(1.0), TX),
        optim.partition({"tables": optim.adagrad(0.1)}, optax.adamw(0.1, weight_decay=0)),
    ],
    ids=["skip_nonfinite", "chain", "named"],
)
def test_wrapped_optimizers(trained, tx):
    model = eqx.filter_jit(step)(Model(), tx.init(Model()), tx)[0]
    np.testing.assert_allclose(scores(model), scores(trained[0]), atol=1e-6)


def test_a_model_of_tables_and_functions_needs_no_dense_optimizer():
    params = {"table": jzch.Table.create(10, 1, init=jzch.init.zeros()), "f": jnp.sum}
    grads = jzch.value_and_grad(lambda p: p["f"](jzch.lookup(p["table"], jzch.ids([7]))))(params)[1]
    tx = optim.partition(optim.sgd(0.5))
    new = eqx.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert (jzch.items(new["table"])[1].item(), new["f"]) == (-0.5, jnp.sum)


def test_a_model_of_one_example_trains_under_vmap():
    def batched(model, ids):
        return jax.vmap(model.mlp)(model.embed.lookup(model.tables, ids, concatenate=True)).sum()

    def single(model, ids):
        def one(own):
            return model.mlp(model.embed.lookup(model.tables, own, concatenate=True))

        return jax.vmap(one)(ids).sum()

    ids = {"user": jzch.ids([1, 2, 1]), "seen": jzch.ids([[4, 5], [5, None], [6, 6]])}
    found = []
    for loss in (batched, single):
        model = Model()
        updates, _ = TX.update(jzch.value_and_grad(loss)(model, ids)[1], TX.init(model), model)
        found.append(float(loss(eqx.apply_updates(model, updates), ids)))
    assert found[0] == pytest.approx(found[1], abs=1e-5)
    assert found[0] < batched(Model(), ids) - 0.1


def test_check_in_place_takes_filter_jit():
    model, _ = jzch.resize(Model(), {"user": 100_000})
    args = model, TX.init(model)
    assert jzch.check_in_place(eqx.filter_jit(step, donate="all"), *args).ok
    assert jzch.check_in_place(eqx.filter_jit(step), *args).copies[0].cause == "not donated"


def test_the_first_semi_synchronous_step_is_the_plain_one(trained):
    def loss(model, x, _):
        return ((model.head(x, KEY) - 1) ** 2).mean()

    pipeline, model = jzch.pipeline.semi_sync(Model.embedded, loss, TX), Model()
    carry = pipeline.init(model, BATCH)
    model = eqx.filter_jit(pipeline.step)(model, TX.init(model), carry, BATCH)[0]
    np.testing.assert_allclose(scores(model), scores(trained[0]), atol=1e-6)


def test_it_trains_on_a_mesh_and_is_restored_off_it(trained, tmp_path):
    model = Model(sharding=NamedSharding(Layout((2,)).mesh, jax.P("x")))
    run = eqx.filter_jit(step)(model, TX.init(model))
    jzch.checkpoint.save(tmp_path, run)
    model, _ = jzch.checkpoint.restore(tmp_path, (Model(1), TX.init(Model(1))))
    np.testing.assert_allclose(scores(model), scores(trained[0]), atol=1e-6)


def test_a_checkpoint_has_the_numbers_and_like_has_the_functions(trained, tmp_path):
    jzch.checkpoint.save(tmp_path, trained)
    like = Model(1, activation=jnp.tanh, scale=2.0)
    model, state = jzch.checkpoint.restore(tmp_path, (like, TX.init(like)))
    assert model.mlp.activation is jnp.tanh
    assert (model.scale, model.dropout.inference) == (0.5, False)
    assert_same((eqx.tree_at(lambda m: m.mlp.activation, model, jax.nn.relu), state), trained)


def test_a_grown_model_resumes_through_a_manager(trained, tmp_path):
    run = jzch.resize(trained[0], {"user": 1_000}, trained[1])
    like = Model(1), TX.init(Model(1))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=jzch.checkpoint.SaveArgs(run))
        manager.wait_until_finished()
        restored = manager.restore(1, args=jzch.checkpoint.RestoreArgs(like, capacity="saved"))
    assert restored[0].embed.table(restored[0].tables, "user").capacity == 1_000
    assert_same_bits(scores(step(*restored)[0]), scores(step(*run)[0]))


def test_an_object_that_may_hold_data_is_not_left_out(tmp_path):
    class Reader:
        def __call__(self):
            return 0

    code = {"f": functools.partial(jnp.sum, axis=0), "dtype": np.dtype("float32"), "w": 1}
    jzch.checkpoint.save(tmp_path / "code", code)
    assert jzch.checkpoint.restore(tmp_path / "code", code | {"w": 0}) == code
    for save in (jzch.checkpoint.save, serving.save):
        with pytest.raises(TypeError, match="Reader"):
            save(tmp_path / "reader", code | {"reader": Reader()})


def test_a_partial_that_is_a_pytree_is_saved_with_its_arrays(tmp_path):
    def tree(value):
        partial, array = jax.tree_util.Partial, jnp.float32(value)
        return [
            partial(jnp.multiply, array),
            partial(jax.nn.leaky_relu, negative_slope=array),
            partial(lambda f, g, x: f(g(x)), partial(jnp.abs), partial(jnp.add, array)),
        ]

    jzch.checkpoint.save(tmp_path, tree(3))
    assert [f(-2.0) for f in jzch.checkpoint.restore(tmp_path, tree(0))] == [-6, -6, 1]


def test_a_dropout_rate_of_zero_in_like_is_kept(trained, tmp_path):
    serving.save(path := tmp_path / "model", serving.freeze(trained[0], "float32"))
    like = eqx.tree_at(lambda model: model.dropout.p, Model(1, scale=0.0), 0.0)
    np.testing.assert_allclose(serving.load(path, like)(BATCH, KEY), scores(trained[0]), atol=1e-6)


@pytest.mark.parametrize("kind", [enum.Enum, enum.IntEnum, enum.StrEnum])
def test_a_served_module_has_its_saved_enum(kind, tmp_path):
    modes = kind("Mode", ["FAST", "EXACT"])
    serving.save(tmp_path / "model", eqx.Partial(max, mode=modes.EXACT))
    served = serving.load(tmp_path / "model", eqx.Partial(max, mode=modes.FAST))
    assert served.keywords["mode"] is modes.EXACT


def test_a_saved_array_does_not_replace_a_function(tmp_path):
    serving.save(tmp_path / "model", {"f": jnp.ones(())})
    with pytest.raises(ValueError, match="'f' was saved as an array"):
        serving.load(tmp_path / "model", {"f": jnp.sin})


def test_a_served_model_has_its_saved_settings(trained, tmp_path):
    path = tmp_path / "model"
    serving.save(path, serving.freeze(trained[0], "float32"))
    served = serving.load(path, eqx.nn.inference_mode(Model(1, combiner="sum", scale=2.0)))
    assert served.dropout.inference
    np.testing.assert_allclose(served(BATCH), scores(trained[0]), atol=1e-6)
    assert b"a secret" not in path.read_bytes()

    plain = serving.load(path)
    assert (plain["scale"], plain["embed"], plain["mlp"]["activation"]) == (0.5, None, None)
    with pytest.raises(ValueError, match=r"'mlp\.activation' was saved as the function relu"):
        serving.load(path, Model(activation=jnp.tanh))

    serving.save(path, served)
    assert serving.load(path, Model()).dropout.inference


def test_a_replica_serves_each_version_and_compiles_for_new_settings_alone(trained, tmp_path):
    traces, warmed = [], []

    def score(model, batch):
        traces.append(model.scale)
        return model(batch)

    def warm(model):
        warmed.append(model.scale)
        serve.warm(model, BATCH)

    serve = serving.bucketed(score, sizes=[8], check=False)
    replica = serving.Replica(tmp_path, eqx.nn.inference_mode(Model(1)), reserve=True, warm=warm)
    rescaled = eqx.tree_at(lambda model: model.scale, trained[0], 3.0)
    with serving.Publisher(tmp_path, "float32") as publisher:
        for model in (trained[0], step(*trained)[0], rescaled):
            publisher.publish(model)
            replica.refresh()
            before = len(traces)
            np.testing.assert_allclose(serve(replica.params, BATCH), scores(model), atol=1e-6)
            assert len(traces) == before
    assert warmed == [0.5, 3.0]
