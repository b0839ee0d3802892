"""Under `keras.distribution` the tables are split over the devices, and train as on one."""

import contextlib

import jax
import keras
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import children
from support import keras_twins as twins
from support.keras_twins import data, fit

import jzch

pytestmark = pytest.mark.usefixtures("uncached")
X, _, Y = data()


def parallel(devices=4):
    return keras.distribution.DataParallel(devices=jax.devices("cpu")[:devices]).scope()


def compiled(segments=8, sharding=None, **options):
    x, tables = twins.inputs(True), {"item": jzch.TableConfig(100, 4, segments=segments)}
    features = {"item": "item", "history": jzch.Feature("item", "mean")}
    items = jzch.keras.EmbedCollection(tables, features, seed=1, name="items")
    users = jzch.keras.Embed(100, 3, segments=segments, sharding=sharding, seed=2, name="users")
    vectors = items({name: x[name] for name in features}, concatenate=True)
    model = jzch.keras.Model(x, twins.dense(1, 1)(keras.ops.hstack([vectors, users(x["user"])])))
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.5)
    model.compile(optimizer, "mse", table_optimizer=jzch.optim.adagrad(0.1), **options)
    return model


def predictions(model):
    return model.predict(X, batch_size=16, verbose=0)


@pytest.fixture(scope="module")
def expected():
    """The predictions after each of two calls of `fit`, on one device."""
    model = compiled()
    return [(fit(model, X, Y, epochs=1), predictions(model))[1] for _ in range(2)]


def shards(array):
    return len({str(shard.index) for shard in array.addressable_shards})


@pytest.mark.parametrize("steps", [1, 3])
def test_data_parallel_training(expected, steps):
    with parallel():
        model = compiled(steps_per_execution=steps)
        for each in expected:
            fit(model, X, Y, epochs=1, validation_data=(X, Y))
            np.testing.assert_allclose(predictions(model), each, atol=1e-5)
        arrays = jax.tree.leaves((model.get_tables(), model.get_table_state()))
        assert {shards(array) for array in arrays if array.ndim} == {4}


def test_model_parallel_with_a_table_on_one_axis(expected):
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], jax.devices("cpu")[:4])
    layouts = keras.distribution.LayoutMap(mesh)
    with keras.distribution.ModelParallel(layout_map=layouts).scope():
        model = compiled(sharding=NamedSharding(mesh.backend_mesh, P("model")))
        fit(model, X, Y, epochs=1)
        np.testing.assert_allclose(predictions(model), expected[0], atol=1e-5)
        assert shards(model.get_tables()["users"].weights) == 2


@pytest.mark.parametrize(
    ("segments", "saved_on", "loaded_on", "split"),
    [(8, 1, 4, 4), (8, 4, 2, 2), (2, 4, 1, 1), (2, 1, 4, 1)],
)
@pytest.mark.slow
def test_a_saved_model_resumes_on_other_devices(
    expected, segments, saved_on, loaded_on, split, tmp_path
):
    def scope(devices):
        return parallel(devices) if devices > 1 else contextlib.nullcontext()

    with scope(saved_on):
        model = compiled(segments)
        fit(model, X, Y, epochs=1)
        model.save(tmp_path / "model.keras")
    with scope(loaded_on):
        model = keras.saving.load_model(tmp_path / "model.keras")
        fit(model, X, Y, epochs=1)
        np.testing.assert_allclose(predictions(model), expected[1], atol=1e-5)
        assert shards(model.get_tables()["users"].weights) == split


@pytest.mark.slow
def test_sharded_tables_are_restored_resized_and_frozen(expected):
    with parallel():
        model = compiled()
        fit(model, X, Y, epochs=1)
        model.set_weights(model.get_weights())
        model.set_tables(*jzch.resize(model.get_tables(), {"users": 900}, model.get_table_state()))
        fit(model, X, Y, epochs=1)
        assert shards(model.get_tables()["users"].weights) == 4
        model.set_tables(jzch.serving.freeze(model.get_tables(), "float32"))
        np.testing.assert_allclose(predictions(model), expected[1], atol=1e-5)


def in_a_process(pipe, address, processes, index):
    children.join(address, processes, index)
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        model = compiled()
        own = np.arange(len(Y)) // 8 % 2 == index  # Its half of each batch of 16.
        x = {name: ids[own] for name, ids in X.items()}
        return fit(model, x, Y[own], batch_size=8, shuffle=False)["loss"]


@pytest.mark.heavy
def test_two_processes_train_together():
    losses = fit(compiled(), X, Y, shuffle=False)["loss"]
    assert (
        children.together(in_a_process, processes=2, devices=2) == [pytest.approx(losses, 1e-5)] * 2
    )
