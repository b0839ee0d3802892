"""Keras models with tables, and their twins with `keras.layers.Embedding`."""

import keras
import numpy as np

import jzch

NEEDS_IDS = r"needs ids as uint32 .* jzch\.keras\.ids"
VOCABULARY, WIDTH, RATE = 40, 4, 0.1
# The twin's row n is the table's id IDS[n]. All have the same lower half. Row 0 is padding.
IDS = (np.arange(VOCABULARY, dtype=np.int64) << 40) + 5
START = np.random.default_rng(1).normal(0, 0.3, (VOCABULARY, WIDTH)).astype(np.float32)


def words(rows):
    return jzch.keras.ids(np.ma.masked_array(IDS[rows], rows == 0))


def data(examples=48, seed=0):
    """Returns the inputs of a model with tables, those of its twin, and the labels."""
    rng = np.random.default_rng(seed)
    history = rng.integers(1, VOCABULARY, (examples, 3))
    history[np.arange(3) >= rng.integers(1, 4, (examples, 1))] = 0
    rows = {"history": history, "item": rng.integers(1, VOCABULARY, examples)}
    rows["user"] = rng.integers(1, VOCABULARY, examples)
    y = rng.normal(size=(examples, 1)).astype(np.float32)
    return {name: words(each) for name, each in rows.items()}, rows, y


def filled(table):
    return jzch.insert(table, jzch.ids(IDS[1:]), START[1:])


def embedding(sparse, name, mask=False, **options):
    if not sparse:
        return keras.layers.Embedding(
            VOCABULARY, WIDTH, mask_zero=mask, weights=[START], name=name, **options
        )
    layer = jzch.keras.Embed(100, WIDTH, mask_missing=mask, name=name, **options)
    layer.table = filled(layer.table)
    return layer


def dense(units, seed, **options):
    initializer = keras.initializers.GlorotUniform(seed)
    return keras.layers.Dense(units, kernel_initializer=initializer, **options)


def inputs(sparse):
    tail, dtype = ((2,), "uint32") if sparse else ((), "int32")
    shapes = {"history": (3,), "item": (), "user": ()}
    return {
        name: keras.Input(shape + tail, dtype=dtype, name=name) for name, shape in shapes.items()
    }


def functional(sparse, model_class=None):
    """It calls one layer twice, once with padding, and has state in a layer that is not a table."""
    x = inputs(sparse)
    user, item = embedding(sparse, "users"), embedding(sparse, "items", mask=True)
    history = keras.layers.GlobalAveragePooling1D()(item(x["history"]))
    joined = keras.ops.concatenate([user(x["user"]), item(x["item"]), history], -1)
    hidden = keras.layers.BatchNormalization()(dense(8, 1, activation="tanh")(joined))
    model_class = model_class or (jzch.keras.Model if sparse else keras.Model)
    return model_class(x, dense(1, 2)(hidden))


def pair(make=functional, optimizer=lambda: keras.optimizers.SGD(RATE), tables=None, **options):
    """Returns a compiled model with tables, and its twin."""
    model, twin = make(True), make(False)
    model.compile(optimizer(), "mse", table_optimizer=tables or jzch.optim.sgd(RATE), **options)
    twin.compile(optimizer(), "mse", **options)
    return model, twin


def vectors(table):
    return np.asarray(jzch.lookup(table, jzch.ids(IDS[1:])), np.float32)


def assert_alike(model, twin, atol=1e-5):
    """Compares the tables with the embeddings of the same names, and the predictions."""
    embeddings = {v.path.split("/")[-2]: v for v in twin.weights if v.name == "embeddings"}
    assert embeddings.keys() == model.get_tables().keys()
    for name, table in model.get_tables().items():
        np.testing.assert_allclose(vectors(table), embeddings[name].numpy()[1:], atol=atol)
    x, rows, _ = data(16, seed=9)
    ours, theirs = model.predict(x, verbose=0), twin.predict(rows, verbose=0)
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=10 * atol)


def fit(model, x, y, **options):
    return model.fit(x, y, **{"batch_size": 16, "epochs": 2, "verbose": 0} | options).history
