"""Keras models with tables are saved, resumed, resized and frozen."""

import functools
import pickle
import pickletools

import jax
import keras
import numpy as np
import optax
import pytest
from support import keras_twins as twins
from support.keras_twins import data, fit

import jzch

X, ROWS, Y = data()


def graph(capacity=100, names=(None, None), **options):
    """Its tables start empty, with seeds that differ from model to model."""
    x = twins.inputs(True)
    tables = {
        "user": jzch.TableConfig(capacity, 4),
        "item": jzch.TableConfig(capacity, 4, **options),
    }
    features = {"user": "user", "item": jzch.Feature("item")}
    both = jzch.keras.EmbedCollection(tables, features, name=names[0])
    bag = jzch.keras.EmbedBag(capacity, 3, "mean", name=names[1])
    joined = both({"user": x["user"], "item": x["item"]}, concatenate=True)
    joined = keras.ops.concatenate([joined, bag(x["history"])], -1)
    return jzch.keras.Model(x, keras.layers.Dense(1)(joined))


@keras.saving.register_keras_serializable("tests")
class Ranker(jzch.keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.users = keras.Sequential(
            [jzch.keras.Embed(100, 4, name="users"), keras.layers.Dense(4)]
        )
        self.items = jzch.keras.Embed(
            100, 4, eviction=jzch.evict.lfu(50), admission=jzch.admit.after(2), name="items"
        )
        self.head = keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.users(x["user"]) + self.items(x["item"]))


def compiled(model, tables=None):
    model.compile(
        keras.optimizers.Adam(0.01), "mse", table_optimizer=tables or jzch.optim.adam(0.05)
    )
    return model


def trained(make=graph, tables=None):
    model = compiled(make(), tables)
    fit(model, X, Y, epochs=1)
    return model


def predictions(model):
    return model.predict(X, batch_size=16, verbose=0)


def assert_train_alike(resumed, uninterrupted):
    for each in resumed, uninterrupted:
        fit(each, X, Y, epochs=1)
    np.testing.assert_array_equal(predictions(resumed), predictions(uninterrupted))


@pytest.mark.parametrize("make", [graph, Ranker])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_model_resumes_in_safe_mode(make, tmp_path):
    model = trained(make)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    assert type(loaded) is type(model)
    assert_train_alike(loaded, model)


def test_a_pickle_resumes():
    model = trained()
    stored = pickle.dumps(model)
    assert "jzch.keras" in {each for _, each, _ in pickletools.genops(stored)}
    assert_train_alike(pickle.loads(stored), model)


def test_a_state_tree_has_the_tables_and_their_state():
    model = trained()
    tree = model.get_state_tree("numpy_array")
    fit(model, X, Y, epochs=1)
    expected = predictions(model)
    model.set_state_tree(tree)
    fit(model, X, Y, epochs=1)
    np.testing.assert_array_equal(predictions(model), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_saved_weights_resume_under_other_layer_names(sharded, tmp_path):
    model = trained(lambda: graph(names=("a", "b")))
    path = tmp_path / f"model.weights.{'json' if sharded else 'h5'}"
    model.save_weights(path, max_shard_size=1e-4 if sharded else None)
    loaded = compiled(graph(names=("b", "a")))
    loaded.load_weights(path)
    assert_train_alike(loaded, model)


def test_a_model_that_is_not_compiled_takes_trained_weights(tmp_path):
    model, loaded, assigned = trained(), graph(), graph()
    model.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    assigned.set_weights(model.get_weights())
    for each in loaded, assigned:
        np.testing.assert_array_equal(predictions(each), predictions(model))
    assert_train_alike(compiled(loaded), compiled(model))


def test_get_weights_has_the_tables_state_and_is_a_copy():
    model, other = (graph() for _ in range(2))
    for each in model, other:
        each.compile("sgd", "mse", table_optimizer=jzch.optim.adam(0.05))
    fit(model, X, Y, epochs=1)
    weights = model.get_weights()
    copies = [array.copy() for array in weights]
    other.set_weights(weights)
    assert_train_alike(other, model)
    assert all(map(np.array_equal, weights, copies))
    with pytest.raises(ValueError, match="The model has 18 weights, but got 3"):
        model.set_weights(weights[:3])
    with pytest.raises(ValueError, match="has the shape"):
        graph(5000).set_weights(weights)


def test_weights_with_no_state_start_the_tables_optimizer_afresh(tmp_path):
    model, start = trained(), graph()
    model.set_weights(start.get_weights())
    assert jzch.optim.count(model.get_table_state()) == 0
    assert [each.size for each in jzch.stats(model.get_tables()).values()] == [0, 0, 0]


@pytest.mark.parametrize(
    "tables",
    [
        jzch.optim.rowwise_adagrad,
        functools.partial(jzch.optim.adam, b1=np.float32(0.5)),
        {"user": (both := jzch.optim.ftrl(0.1, l1=1e-3)), "item": both, "bag": jzch.optim.frozen()},
    ],
    ids=["function", "partial", "dict"],
)
def test_a_saved_model_has_its_table_optimizer(tables, tmp_path):
    model = trained(lambda: graph(names=(None, "bag")), tables)
    model.save(tmp_path / "model.keras")
    assert_train_alike(keras.saving.load_model(tmp_path / "model.keras"), model)


def test_a_table_optimizer_with_code_must_be_given_again_and_keeps_its_state(tmp_path):
    tables = jzch.optim.adam(optax.linear_schedule(0.1, 0.01, 6))
    model = trained(tables=tables)
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").save(tmp_path / "again.keras")
    loaded = keras.saving.load_model(tmp_path / "again.keras")
    with pytest.raises(ValueError, match=r"set model\.table_optimizer"):
        fit(loaded, X, Y)
    loaded.table_optimizer = tables
    assert_train_alike(loaded, model)


@pytest.mark.parametrize("other", [jzch.optim.rowwise_adagrad(0.1), jzch.optim.ftrl(0.1)])
def test_the_state_of_another_optimizer_is_refused_and_nothing_is_lost(other, tmp_path):
    model, loaded = trained(), compiled(graph(), other)
    model.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="does not belong to the tables"):
        fit(loaded, X, Y)
    np.testing.assert_array_equal(predictions(loaded), predictions(model))
    loaded.reset_table_state()
    fit(loaded, X, Y, epochs=1)
    assert jzch.optim.count(loaded.get_table_state()) == 3


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


class Grow(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        model = self.model
        model.set_tables(*jzch.grow(model.get_tables(), model.get_table_state(), room=48))


def test_backups_and_checkpoints_of_tables_that_grow_in_a_callback(tmp_path):
    def seeded(capacity):
        keras.utils.set_random_seed(0)
        return compiled(graph(capacity))

    def callbacks():
        last = keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")
        return [Grow(), keras.callbacks.BackupAndRestore(tmp_path / "backup"), last]

    roomy, resumed = seeded(1000), compiled(graph(48))
    options = {"epochs": 3, "shuffle": False, "validation_data": (X, Y)}
    fit(roomy, X, Y, **options)
    with pytest.raises(InterruptedError):
        fit(seeded(48), X, Y, callbacks=[*callbacks(), Interrupt()], **options)
    assert len(fit(resumed, X, Y, callbacks=callbacks(), **options)["loss"]) == 1
    last = keras.saving.load_model(tmp_path / "last.keras")
    for each in resumed, last:
        assert [table.capacity for table in jzch.stats(each.get_tables()).values()] == [96] * 3
        np.testing.assert_allclose(predictions(each), predictions(roomy), atol=1e-6)
    for each in resumed, last:
        each.train_on_batch(X, Y)
    np.testing.assert_array_equal(predictions(last), predictions(resumed))


def test_a_resize_needs_its_state(tmp_path):
    model, control = (trained(lambda: graph(names=("both", "bag"))) for _ in range(2))
    control.set_weights(model.get_weights())
    control.optimizer.set_weights([each.numpy() for each in model.optimizer.variables])
    tables, state = jzch.resize(model.get_tables(), {"user": 50_000}, model.get_table_state())
    model.set_tables(tables)
    with pytest.raises(ValueError, match=r"Give model\.set_tables the state"):
        fit(model, X, Y)
    model.set_tables({}, state)
    assert model.get_layer("both").table("user").capacity == 50_000
    assert_train_alike(model, control)


@pytest.mark.filterwarnings("ignore:Skipping nested container")
def test_weights_of_other_tables_are_refused(tmp_path):
    trained().save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="has the capacity 100, less than the 200"):
        graph(200).load_weights(path)
    with pytest.raises(ValueError, match="The file has no tables"):
        graph(stack="apart").load_weights(path)
    graph(stack="apart").save_weights(path)
    with pytest.raises(ValueError, match="The saved table is float32"):
        graph(dtype="bfloat16").load_weights(path)
    with pytest.raises(ValueError, match="The saved table has admission=None"):
        graph(admission=jzch.admit.after(2)).load_weights(path)


def test_two_models_cannot_take_turns_with_a_stale_state():
    model = trained()
    fit(compiled(jzch.keras.Model(model.input, model.output)), X, Y, epochs=1)
    with pytest.raises(ValueError, match="trained by another model"):
        model.train_on_batch(X, Y)


def test_a_table_that_a_callback_replaces_needs_a_fresh_state():
    def replace(*_, **__):
        model.state_sync()
        model.get_layer("bag").table = jzch.Table.create(
            100, 3, seed=model.optimizer.iterations.value
        )

    model = compiled(graph(names=(None, "bag")))
    fit(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=replace)])
    assert jzch.optim.count(model.get_table_state()) == 6  # The state was still unused.
    with pytest.raises(ValueError, match="reset_table_state"):
        fit(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=replace)])
    model.reset_table_state()
    fit(model, X, Y)
    assert jzch.stats(model.get_tables())["bag"].size == len(np.unique(ROWS["history"])) - 1


def test_weights_load_into_a_model_whose_run_has_failed(tmp_path):
    class Fail(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            raise InterruptedError

    model = trained()
    model.save(tmp_path / "model.keras")
    with pytest.raises(InterruptedError):
        keras.Model(model.input, model.output).predict(X, callbacks=[Fail()], verbose=0)
    with pytest.raises(RuntimeError, match="load the weights again"):
        model.get_tables()
    model.load_weights(tmp_path / "model.keras")
    assert_train_alike(model, keras.saving.load_model(tmp_path / "model.keras"))


def test_jzch_checkpoints_and_pruning(tmp_path):
    model, other = (graph(names=("both", "bag")) for _ in range(2))
    for each in model, other:
        each.compile("sgd", "mse", table_optimizer=jzch.optim.adam(0.05))
    fit(model, X, Y, epochs=1)
    before = jzch.stats(model.get_tables())["bag"].size
    model.set_tables(jzch.prune(model.get_tables(), idle=1))
    assert 0 < jzch.stats(model.get_tables())["bag"].size < before
    jzch.checkpoint.save(tmp_path / "tables", (model.get_tables(), model.get_table_state()))
    like = other.get_tables(), other.get_table_state()
    other.set_tables(*jzch.checkpoint.restore(tmp_path / "tables", like))
    other.layers[-1].set_weights(model.layers[-1].get_weights())
    assert_train_alike(other, model)


@pytest.mark.parametrize("make", [graph, Ranker])
def test_frozen_tables_predict_and_are_saved(make, tmp_path):
    model = trained(make)
    expected, live = predictions(model), model.get_tables()
    exact = jzch.serving.freeze(live, "float32")
    for frozen, atol in (exact, 1e-6), (jzch.serving.freeze(live, "int8"), 1e-2):
        model.set_tables(frozen)
        np.testing.assert_allclose(predictions(model), expected, atol=atol)
        model.save(tmp_path / "model.keras")
        served = keras.saving.load_model(tmp_path / "model.keras")
        np.testing.assert_array_equal(predictions(served), predictions(model))
    jzch.serving.save(tmp_path / "tables.safetensors", exact)  # The model took a copy.
    served.set_tables(jzch.serving.load(tmp_path / "tables.safetensors", exact))
    np.testing.assert_allclose(predictions(served), expected, atol=1e-6)
    fit(served, X, Y, epochs=1)  # Only the dense weights train.
    assert all(map(np.array_equal, jax.tree.leaves(served.get_tables()), jax.tree.leaves(exact)))
    model.set_tables(live)
    fit(model, X, Y, epochs=1)
    assert jzch.optim.count(model.get_table_state()) == 6


@pytest.mark.parametrize("options", [{"memory": "host"}, {"dtype": "bfloat16"}], ids=str)
def test_other_kinds_of_table_resume(options, tmp_path):
    model = trained(lambda: graph(init=jzch.init.learned(), **options))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.set_tables(jax.tree.map(lambda array: array, loaded.get_tables()))
    assert_train_alike(loaded, model)
    ours, theirs = (
        jax.tree.leaves((each.get_tables(), each.get_table_state())) for each in (loaded, model)
    )
    kinds = [[(a.dtype, a.sharding.memory_kind) for a in each] for each in (ours, theirs)]
    assert kinds[0] == kinds[1]
    assert len({kind for kind in kinds[0] if kind[0] != np.uint32 and kind[0] != np.int32}) == 2


class Interrupting(keras.utils.PyDataset):
    """It has one batch, and raises `error` in its place once that is set."""

    error = None

    def __len__(self):
        return 1

    def __getitem__(self, index):
        if self.error:
            raise self.error
        return X, Y


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_keeps_what_a_callback_has_just_stored(error):
    class Grow(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            tables, state = self.model.get_tables(), self.model.get_table_state()
            self.model.set_tables(*jzch.resize(tables, {"bag": 1000}, state))
            expected.extend(self.model.get_weights())
            batches.error = error

    model, batches, expected = compiled(graph(names=(None, "bag"))), Interrupting(), []
    with pytest.raises(error):
        model.fit(batches, epochs=2, callbacks=[Grow()], verbose=0)
    jax.tree.map(np.testing.assert_array_equal, model.get_weights(), expected)


def test_a_run_that_ends_early_loses_no_weights():
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = trained()
    expected = model.get_weights()
    hooks = dict.fromkeys(["on_predict_batch_end", "on_test_batch_end"], interrupt)
    for run in model.predict, functools.partial(model.evaluate, y=Y):
        with pytest.raises(KeyboardInterrupt):
            run(X, callbacks=[keras.callbacks.LambdaCallback(**hooks)], verbose=0)
        jax.tree.map(np.testing.assert_array_equal, model.get_weights(), expected)
