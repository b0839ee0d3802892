"""A Keras model with tables trains as its twin with `keras.layers.Embedding` does."""

import functools

import jax
import keras
import numpy as np
import optax
import pytest
from support import keras_twins as twins
from support.keras_twins import RATE, START, assert_alike, data, dense, embedding, fit, pair

import jzch

SGD = functools.partial(keras.optimizers.SGD, RATE)


def fit_both(model, twin, atol=1e-5, **options):
    x, rows, y = data()
    ours, theirs = fit(model, x, y, **options), fit(twin, rows, y, **options)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=10 * atol, err_msg=name)
    assert_alike(model, twin, atol)
    return ours


def test_fit_evaluate_and_predict_with_metrics_weights_and_validation():
    model, twin = pair(metrics=["mae"], weighted_metrics=["mse"])
    x, rows, y = data()
    weights = np.linspace(0.1, 2, len(y), dtype=np.float32)
    logs = fit_both(model, twin, sample_weight=weights, validation_split=0.2)
    assert {"loss", "mae", "mse", "val_loss", "val_mae"} <= logs.keys()
    assert not np.allclose(twins.vectors(model.get_tables()["items"]), START[1:], atol=1e-3)
    options = {"batch_size": 20, "verbose": 0}
    assert model.evaluate(x, y, **options) == pytest.approx(twin.evaluate(rows, y, **options), 1e-4)
    np.testing.assert_allclose(
        model.predict(x, **options), twin.predict(rows, **options), atol=1e-5
    )


def test_the_methods_for_one_batch():
    (model, twin), (x, rows, y) = pair(), data(16)
    for method in ("train_on_batch", "train_on_batch", "test_on_batch"):
        assert getattr(model, method)(x, y) == pytest.approx(getattr(twin, method)(rows, y), 1e-4)
    assert_alike(model, twin)


@pytest.mark.parametrize(
    "options", [{"steps_per_execution": 2}, {"run_eagerly": True}, {"jit_compile": False}], ids=str
)
def test_the_ways_to_run_a_step(options):
    fit_both(*pair(**options), epochs=1)


class Tower(keras.Layer):
    """It makes its layers late, which Keras does within a trace."""

    def __init__(self, sparse, **options):
        super().__init__(**options)
        self.sparse = sparse

    def build(self, _):
        zeros = {"name": "users"}
        if self.sparse:
            self.embed = jzch.keras.Embed(100, 4, embedding_init=jzch.init.zeros(), **zeros)
        else:
            self.embed = keras.layers.Embedding(twins.VOCABULARY, 4, "zeros", **zeros)

    def call(self, ids):
        vectors = self.embed(ids)
        self.add_loss(0.01 * keras.ops.sum(vectors**2))
        return vectors


def subclassed(sparse):
    class Ranker(jzch.keras.Model if sparse else keras.Model):
        def __init__(self):
            super().__init__()
            self.users = Tower(sparse)
            self.items = keras.Sequential([embedding(sparse, "items"), dense(4, 3)])
            self.drop, self.head = keras.layers.Dropout(0.2, seed=1), dense(1, 4)

        def call(self, x, training=False):
            product = (1 + self.users(x["user"])) * self.items(x["item"])
            return self.head(self.drop(product, training=training))

    return Ranker()


def test_a_subclass_with_nested_late_and_random_layers():
    jzch.keras.Model(*[keras.Input((2,))] * 2)  # A functional model leaves the subclasses alone.
    fit_both(*pair(subclassed))


def test_a_functional_subclass_and_a_nested_model_that_was_compiled():
    def make(sparse):
        class Outer(jzch.keras.Model if sparse else keras.Model):
            def __init__(self):
                inner, x = twins.functional(sparse), twins.inputs(sparse)
                options = {"table_optimizer": jzch.optim.adam(1.0)} if sparse else {}
                inner.compile("adam", "mae", **options)
                super().__init__(x, dense(1, 5)(inner(x)))

        return Outer()

    fit_both(*pair(make))
    assert subclassed(True).layers  # The other subclasses are not functional now.


def test_a_model_with_no_dense_weights_and_a_loss_of_its_own():
    def make(sparse):
        class Dot(jzch.keras.Model if sparse else keras.Model):
            def __init__(self):
                super().__init__()
                self.users, self.items = embedding(sparse, "users"), embedding(sparse, "items")

            def call(self, x):
                return keras.ops.sum(self.users(x["user"]) * self.items(x["item"]), -1)

            def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
                others = keras.ops.mean(self.items(x["history"][:, 0]) ** 2)
                return keras.ops.mean(keras.ops.abs(y[:, 0] - y_pred)) + others

        return Dot()

    fit_both(*pair(make))


@pytest.mark.filterwarnings("ignore:.*Ignored fields")
def test_rematerialized_layers():
    def make(sparse):
        with keras.RematScope("full"):
            x = twins.inputs(sparse)
            y = dense(1, 1)(embedding(sparse, "users")(x["user"]))
        return (jzch.keras.Model if sparse else keras.Model)({"user": x["user"]}, y)

    fit_both(*pair(make))


@pytest.mark.parametrize(
    "options",
    [
        {"global_clipnorm": 0.3},
        {"clipnorm": 0.05},
        {"loss_scale_factor": 128.0},
        {"loss_scale_factor": 128.0, "global_clipnorm": 0.3},
    ],
    ids=str,
)
def test_the_optimizers_clipping_and_scaling_cover_the_tables(options):
    fit_both(*pair(optimizer=lambda: SGD(**options)))


@pytest.mark.parametrize("poisoned", ["both", "table", "dense"])
def test_dynamic_loss_scaling_skips_both_optimizers_together(poisoned):
    @jax.custom_gradient
    def overflow(x, flag):
        return x, lambda grad: (grad * jax.numpy.where(flag > 0, np.inf, 1), None)

    def make(sparse):
        class Scaled(jzch.keras.Model if sparse else keras.Model):
            def __init__(self):
                super().__init__()
                self.users = embedding(sparse, "users")
                self.bias = self.add_weight(shape=(), initializer="zeros")

            def call(self, x):
                flag = x["flag"].max()
                vectors = overflow(self.users(x["user"]), flag * (poisoned != "dense"))
                bias = overflow(self.bias.value, flag * (poisoned != "table"))
                return vectors.sum(-1, keepdims=True) + bias

        return Scaled()

    def optimizer():
        return keras.optimizers.LossScaleOptimizer(SGD(), 1024.0, dynamic_growth_steps=2)

    (model, twin), (x, rows, y), scales = pair(make, optimizer), data(16), []
    for flag in (0, 1, 0, 0, 0):
        model.train_on_batch(x | {"flag": np.full(16, flag, np.float32)}, y)
        twin.train_on_batch(rows | {"flag": np.full(16, flag, np.float32)}, y)
        scales.append(float(model.optimizer.dynamic_scale.numpy()))
    assert scales == [1024, 512, 512, 1024, 1024]
    assert jzch.optim.count(model.get_table_state()) == 4
    assert model.bias.numpy() == pytest.approx(twin.bias.numpy(), 1e-4)
    theirs = twin.users.embeddings.numpy()[1:]
    np.testing.assert_allclose(twins.vectors(model.users.table), theirs, atol=1e-5)


@pytest.mark.parametrize(("policy", "atol"), [("mixed_bfloat16", 1e-2), ("mixed_float16", 2e-3)])
def test_mixed_precision(policy, atol):
    keras.config.set_dtype_policy(policy)
    try:
        model, twin = pair()
    finally:
        keras.config.set_dtype_policy("float32")
    assert model.get_layer("users").output.dtype == policy.removeprefix("mixed_")
    assert model.get_tables()["users"].dtype == np.float32
    fit_both(model, twin, atol)
    assert np.abs(twins.vectors(model.get_tables()["items"]) - START[1:]).max() > 3 * atol


def test_adagrad_follows_the_learning_rate_that_callbacks_set():
    def optimizer():
        return keras.optimizers.Adagrad(0.05, initial_accumulator_value=0, epsilon=1e-20)

    model, twin = pair(optimizer=optimizer, tables=functools.partial(jzch.optim.adagrad, eps=1e-10))
    x, rows, y = data()
    for each, inputs in (model, x), (twin, rows):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10)
        assert fit(each, inputs, y, epochs=4, callbacks=[plateau])["learning_rate"][-1] < 0.02
    assert_alike(model, twin, 1e-4)


def test_a_schedule_reaches_the_tables():
    def optimizer():
        return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.7))

    fit_both(*pair(optimizer=optimizer, tables=jzch.optim.sgd))


def test_optimizers_by_name_and_chains():
    slow = optax.chain(jzch.optim.scale(0.5), jzch.optim.sgd(2 * RATE))
    fit_both(*pair(tables={"users": slow, "items": jzch.optim.sgd}))


def test_a_layer_that_is_not_trainable_stays_until_it_is_compiled_as_trainable():
    (model, twin), tables = pair(), dict.fromkeys(("users", "items"), jzch.optim.sgd)
    for trainable in (False, True):
        for each, options in (model, {"table_optimizer": tables}), (twin, {}):
            each.get_layer("items").trainable = trainable
            each.compile(SGD(), "mse", **options)
        fit_both(model, twin, epochs=1)
        assert np.array_equal(twins.vectors(model.get_tables()["items"]), START[1:]) != trainable
    model.get_layer("items").trainable = False
    with pytest.raises(ValueError, match="compile again"):
        fit_both(model, twin)


@pytest.mark.filterwarnings("ignore:.*Ignored fields")
@pytest.mark.filterwarnings("ignore:.*does not support masking")  # Keras says so for the twin too.
def test_a_sequential_model_with_masks_is_wrapped():
    def make(sparse):
        keras.utils.set_random_seed(0)
        head = [keras.layers.GRU(3), dense(1, 1)]
        layers = keras.Sequential([embedding(sparse, "items", mask=True), *head])
        x = twins.inputs(sparse)
        return (jzch.keras.Model if sparse else keras.Model)(
            {"history": x["history"]}, layers(x["history"])
        )

    fit_both(*pair(make))


@pytest.mark.parametrize("same_optimizer", [False, True])
def test_compiling_again_keeps_the_state_as_keras_does(same_optimizer):
    def optimizer():
        return keras.optimizers.Adagrad(0.05, initial_accumulator_value=0, epsilon=1e-20)

    model, twin = pair(optimizer=optimizer, tables=jzch.optim.adagrad(0.05, 1e-10))
    fit_both(model, twin, 1e-4, epochs=1)
    for each, options in (model, {"table_optimizer": jzch.optim.adagrad(0.05, 1e-10)}), (twin, {}):
        each.compile(each.optimizer if same_optimizer else optimizer(), "huber", **options)
    fit_both(model, twin, 1e-4, epochs=1)
    assert jzch.optim.count(model.get_table_state()) == 3 + 3 * same_optimizer


def test_two_models_take_turns_on_shared_layers():
    def optimizer():
        return keras.optimizers.Adagrad(0.05, initial_accumulator_value=0, epsilon=1e-20)

    tables = jzch.optim.adagrad(0.05, 1e-10, shared=True)
    model, twin = pair(optimizer=optimizer, tables=tables)
    other, other_twin = (
        jzch.keras.Model(model.input, model.output),
        keras.Model(twin.input, twin.output),
    )
    other.compile(optimizer(), "huber", table_optimizer=tables)
    other_twin.compile(optimizer(), "huber")
    for both in [(model, twin), (other, other_twin)] * 2:
        fit_both(*both, 1e-4, epochs=1)


def test_the_table_optimizer_can_be_replaced_in_a_callback():
    class Slower(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate = RATE / 4
            if isinstance(self.model, jzch.keras.Model):
                self.model.table_optimizer = jzch.optim.sgd(RATE / 4)

    model, twin = pair()
    fit_both(model, twin, callbacks=[Slower()])
    assert jzch.optim.count(model.get_table_state()) == 6


def test_early_stopping_restores_tables_that_can_train_on():
    (model, twin), (x, rows, y) = pair(), data()
    for each, inputs in (model, x), (twin, rows):
        stop = keras.callbacks.EarlyStopping("loss", 10, patience=2, restore_best_weights=True)
        assert len(fit(each, inputs, y, epochs=9, callbacks=[stop])["loss"]) == 3
    assert jzch.optim.count(model.get_table_state()) == 3
    assert_alike(model, twin)
    fit_both(model, twin)


def test_a_step_writes_the_tables_in_place():
    model = twins.functional(True)
    model.compile("adam", "mse", table_optimizer=jzch.optim.adam(0.1))
    x, _, y = data()

    def addresses():
        arrays = [table.weights for table in model.get_tables().values()]
        arrays += [leaf for leaf in jax.tree.leaves(model.get_table_state()) if leaf.ndim == 4]
        return [array.unsafe_buffer_pointer() for array in arrays]

    before = addresses()
    fit(model, x, y, validation_data=(x, y))
    model.predict(x, verbose=0)
    model.train_on_batch(x, y)
    assert len(before) == 4
    assert addresses() == before


def test_a_callback_predicts_from_a_generator_between_steps():
    class Predict(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.predict(((inputs,) for _ in range(2)), verbose=0)

    (model, twin), (x, rows, y) = twins.pair(), data()
    for each, inputs in (model, x), (twin, rows):
        fit(each, inputs, y, callbacks=[Predict()], shuffle=False)
    twins.assert_alike(model, twin)


def test_a_multi_optimizer_trains_unless_the_tables_need_its_rate_or_clipping():
    def multi(**options):
        default, head = keras.optimizers.SGD(twins.RATE, **options), keras.optimizers.SGD(0.01)
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(default, {".*/bias": head})
        )

    (model, twin), (x, rows, y) = twins.pair(optimizer=multi), data()
    for each, inputs in (model, x), (twin, rows):
        fit(each, inputs, y, shuffle=False)
    twins.assert_alike(model, twin)
    for options, message in ({}, "no single learning rate"), ({"clipnorm": 1.0}, "cannot reach"):
        model.compile(multi(**options), "mse", table_optimizer=jzch.optim.sgd)
        with pytest.raises(ValueError, match=message):
            fit(model, x, y)
