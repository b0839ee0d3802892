"""The Keras layers' inputs, masks and refusals."""

import os
import subprocess
import sys

import jax
import keras
import numpy as np
import optax
import pytest
from support import keras_twins as twins
from support.keras_twins import IDS, NEEDS_IDS, RATE, START, data, dense, embedding, filled, fit

import jzch

X, ROWS, Y = data()


def test_ids_are_the_halves_of_each_id():
    values = np.array([[0, -1, 2**40 + 7], [-(2**63), 2**63 - 1, 0x6A7A6368]])
    words = jzch.keras.ids(values)
    assert (type(words), words.dtype) == (np.ndarray, np.uint32)
    np.testing.assert_array_equal(words, values.astype("<i8")[..., None].view("<u4"))
    embed = jzch.keras.Embed(100, 1)
    embed.table = jzch.insert(embed.table, jzch.ids(values.ravel()), np.arange(1.0, 7)[:, None])
    np.testing.assert_array_equal(embed(words).ravel(), np.arange(1, 7))
    np.testing.assert_array_equal(embed(jzch.ids(values)).ravel(), np.arange(1, 7))
    np.testing.assert_array_equal(jax.jit(jzch.keras.ids)(jzch.ids(values)), words)


def test_text_padding_and_the_id_that_marks_padding():
    words = jzch.keras.ids([["a", "b", "c"], ["d"]], pad_to=2, side="left")
    np.testing.assert_array_equal(words, jzch.keras.ids([["b", "c"], [None, "d"]]))
    assert words[1, 0].tolist() == [0x6A7A6368] * 2
    with pytest.raises(ValueError, match="to mark missing ids"):
        jzch.keras.ids([0x6A7A63686A7A6368])


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "float32"])
@pytest.mark.parametrize("shape", [(8,), (8, 2), (2,)])
@pytest.mark.parametrize("kind", ["layer", "functional", "subclass"])
def test_raw_ids_are_refused(kind, shape, dtype):
    class Subclass(jzch.keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = embed

        def call(self, x):
            return self.embed(x)

    embed, raw, x = (
        jzch.keras.Embed(100, 1),
        np.ones(shape, dtype),
        keras.Input((2,), dtype="uint32"),
    )
    if kind == "layer":
        with pytest.raises(TypeError, match=NEEDS_IDS):
            embed(raw)
        return
    model = Subclass() if kind == "subclass" else jzch.keras.Model(x, embed(x))
    model.compile("sgd", "mse", table_optimizer=jzch.optim.sgd)
    for method in model.predict, lambda x, **options: model.fit(x, np.ones(len(x)), **options):
        with pytest.raises((TypeError, RuntimeError), match=NEEDS_IDS):
            method(raw, verbose=0)


def test_raw_validation_ids_are_refused():
    x, y = keras.Input((2,), dtype="uint32"), np.ones(8)
    model = jzch.keras.Model(x, jzch.keras.Embed(100, 1)(x))
    model.compile("sgd", "mse", table_optimizer=jzch.optim.sgd)
    with pytest.raises(TypeError, match=NEEDS_IDS):
        fit(model, jzch.keras.ids(range(8)), y, validation_data=(np.ones((8, 2), np.uint64), y))


def test_a_refusal_loses_no_weights():
    model, twin = twins.pair()
    for each, x in (model, X), (twin, ROWS):
        fit(each, x, Y, epochs=1)
    for method in model.fit, model.evaluate, lambda x, _, **options: model.predict(x, **options):
        with pytest.raises(TypeError, match=NEEDS_IDS):
            method(ROWS, Y, verbose=0)
    for each, x in (model, X), (twin, ROWS):
        fit(each, x, Y, epochs=1)
    twins.assert_alike(model, twin)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_input_that_is_not_uint32_is_refused(dtype):
    with pytest.raises(TypeError, match=NEEDS_IDS):
        jzch.keras.Embed(100, 1)(keras.Input((2,), dtype=dtype))


def test_shapes_and_the_summary():
    embed, bag = jzch.keras.Embed(100, 3), jzch.keras.EmbedBag(100, 5)
    x = keras.Input((None, 2), dtype="uint32")
    assert (embed(x).shape, bag(x).shape) == ((None, None, 3), (None, 5))
    assert bag.compute_output_shape((7, None, 2)) == (7, 5)
    lines = []
    jzch.keras.Model(x, embed(x)).summary(print_fn=lines.append)
    assert "(None, None, 3)" in "".join(lines)
    with pytest.raises(ValueError, match=r"needs ids as \[batch, length, 2\]"):
        bag(jzch.keras.ids([1, 2]))


def test_seeds():
    def first(**options):
        return jzch.keras.Embed(100, 2, **options)(jzch.keras.ids([7])).tolist()

    keras.utils.set_random_seed(3)
    vectors = [first(), first(), first(seed=1), first(seed=1)]
    keras.utils.set_random_seed(3)
    assert first() == vectors[0] != vectors[1] != vectors[2] == vectors[3]


def collection(features, **options):
    embed = jzch.keras.EmbedCollection({"items": jzch.TableConfig(100, 4)}, features, **options)
    embed.set_table("items", filled(embed.table("items")))
    return embed


def test_a_collection_masks_the_features_with_a_vector_for_each_id():
    features = {"b": "items", "a": jzch.Feature("items", "mean")}
    embed, x = collection(features, mask_missing=True), keras.Input((3, 2), dtype="uint32")
    vectors = embed({"b": x, "a": x})
    pooled = keras.layers.GlobalAveragePooling1D()(vectors["b"])
    means = keras.Model(x, [pooled, vectors["a"]]).predict(X["history"], verbose=0)
    present = (ROWS["history"] > 0)[..., None]
    expected = (START[ROWS["history"]] * present).sum(1) / present.sum(1)
    np.testing.assert_allclose(means, [expected] * 2, atol=1e-6)
    with pytest.raises(ValueError, match="mask_missing needs a vector for each id"):
        embed({"b": X["item"]}, concatenate=True)


def jagged(rows, weights):
    present = rows > 0
    padding = (0, rows.size - present.sum())
    values, flat_weights = (np.pad(each[present], padding) for each in (rows, weights))
    return {"ids": twins.words(values), "lengths": present.sum(1), "weights": flat_weights}


@pytest.mark.parametrize("layer", ["bag", "collection"])
@pytest.mark.parametrize("form", ["padded", "jagged"])
def test_weighted_bags_train_as_the_twin_does(form, layer):
    weights = np.random.default_rng(0).random(ROWS["history"].shape, np.float32)
    shape = (3,) if form == "padded" else ()
    x = {"ids": keras.Input((*shape, 2), dtype="uint32", name="ids")}
    x["weights"] = keras.Input(shape, name="weights")
    if form == "jagged":
        x["lengths"] = keras.Input((), dtype="int32", name="lengths")
    extra = {name: tensor for name, tensor in x.items() if name != "ids"}
    if layer == "bag":
        embed = jzch.keras.EmbedBag(100, 4)
        embed.table = filled(embed.table)
        pooled = embed(x["ids"], **extra)
    else:
        embed = collection({"h": jzch.Feature("items", "sum")})
        pooled = embed({"h": x["ids"]}, **{name: {"h": t} for name, t in extra.items()})["h"]
    model = jzch.keras.Model(x, dense(1, 1)(pooled))
    model.compile(keras.optimizers.SGD(RATE), "mse", table_optimizer=jzch.optim.sgd)

    rows, scales = keras.Input((3,), dtype="int32"), keras.Input((3, 1))
    summed = keras.ops.sum(embedding(False, "items")(rows) * scales, 1)
    twin = keras.Model([rows, scales], dense(1, 1)(summed))
    twin.compile(keras.optimizers.SGD(RATE), "mse")
    theirs = [ROWS["history"], (weights * (ROWS["history"] > 0))[..., None]]

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, n):
            part = slice(20 * n, 20 * n + 20)
            if form == "padded":
                return {"ids": X["history"][part], "weights": weights[part]}, Y[part]
            batch = jagged(ROWS["history"][part], weights[part])
            padding = (0, 60 - len(batch["ids"]))
            batch["ids"] = np.pad(batch["ids"], (padding, (0, 0)), constant_values=0x6A7A6368)
            return batch | {"weights": np.pad(batch["weights"], padding)}, Y[part]

    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    ours = model.fit(Batches(), **options).history["loss"]
    assert ours == pytest.approx(twin.fit(theirs, Y, 20, **options).history["loss"], 1e-5)
    loss = model.evaluate(Batches(), verbose=0)
    assert loss == pytest.approx(twin.evaluate(theirs, Y, verbose=0), 1e-5)
    expected = twin.predict(theirs, verbose=0)
    np.testing.assert_allclose(model.predict(Batches(), verbose=0), expected, atol=1e-5)


def test_bags_that_are_not_pooled():
    bags, present = jzch.bags([IDS[row[row > 0]] for row in ROWS["history"]]), ROWS["history"] > 0
    expected, flat = START[ROWS["history"][present]], jzch.keras.ids(bags.values)
    np.testing.assert_array_equal(embedding(True, "items")(bags, pooled=False), expected)
    embed = collection({"h": jzch.Feature("items", pooled=False)})
    x, lengths = keras.Input((2,), dtype="uint32"), keras.Input((), dtype="int32")
    model = jzch.keras.Model([x, lengths], embed({"h": x}, {"h": lengths})["h"])
    np.testing.assert_array_equal(model.predict_on_batch([flat, bags.lengths]), expected)


class Holder(keras.Model):
    def __init__(self, read):
        super().__init__()
        self.embed, self.head, self.read = embedding(True, "items"), dense(1, 1), read

    def call(self, x):
        return self.head(self.read(self.embed, x["item"]))


class OwnStep(jzch.keras.Model):
    train_step = keras.Model.train_step


def sequential():
    return keras.Sequential(
        [keras.Input((2,), dtype="uint32"), embedding(True, "items"), dense(1, 1)]
    )


PLAIN = {
    "functional": lambda: twins.functional(True, keras.Model),
    "subclass": lambda: Holder(lambda embed, x: embed(x)),
    "table": lambda: Holder(lambda embed, x: jzch.lookup(embed.table, jzch.ids(IDS[:16]))),
    "own step": lambda: twins.functional(True, OwnStep),
    "sequential": sequential,
}


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("kind", PLAIN)
def test_another_training_step_is_refused_unless_the_tables_are_not_trainable(kind, eager):
    def compiled(trainable):
        model = PLAIN[kind]()
        for layer in model.layers:
            layer.trainable = trainable or not isinstance(layer, jzch.keras.Embed)
        options = {"table_optimizer": jzch.optim.sgd} if kind == "own step" else {}
        model.compile("sgd", "mse", run_eagerly=eager, **options)
        return model

    x, _, y = data(16)
    x = x["item"] if kind == "sequential" else x
    model = compiled(True)
    assert np.isfinite(model.test_on_batch(x, y))
    with pytest.raises(TypeError, match=r"Make the outermost model a jzch\.keras\.Model"):
        fit(model, x, y)
    first, second = fit(compiled(False), x, y, shuffle=False)["loss"]
    assert second < first


def test_a_custom_loop_is_refused():
    model = twins.functional(True)
    trainable, others = (
        [v.value for v in own] for own in (model.trainable_variables, model.non_trainable_variables)
    )

    @jax.jit
    def loss(trainable):
        return model.stateless_call(trainable, others, X)[0].sum()

    assert np.isfinite(loss(trainable))
    with pytest.raises(TypeError, match="would leave a jzch table as it is"):
        jax.grad(loss)(trainable)


class Bare(keras.Layer):
    def __init__(self, table, **options):
        super().__init__(**options)
        self.table = table

    def call(self, x):
        return jzch.lookup(self.table, jzch.ids(x, narrow=True))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("model_class", [keras.Model, jzch.keras.Model])
def test_a_bare_table_on_a_layer_is_refused_unless_it_is_meant_to_be_constant(model_class, eager):
    def compiled(layer):
        x = keras.Input((), dtype="int32")
        model = model_class(x, dense(1, 1)(layer(x)))
        model.compile("sgd", "mse", run_eagerly=eager)
        return model

    x, y = ROWS["item"][:16], Y[:16]
    table = jzch.insert(jzch.Table.create(100, 4), jzch.ids(range(len(START))), START)
    model = compiled(Bare(table))
    assert np.isfinite(model.test_on_batch(x, y))
    with pytest.raises(TypeError, match=r"not among its weights.*Use jzch\.keras\.Embed"):
        fit(model, x, y)
    expected = fit(compiled(embedding(False, "items", trainable=False)), x, y)["loss"]
    for layer in Bare(table, trainable=False), Bare(jzch.serving.freeze(table, "float32")):
        assert fit(compiled(layer), x, y)["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_accumulation_steps": 2}, "cannot use gradient_accumulation_steps"),
        ({"use_ema": True}, "cannot use use_ema"),
        ({"clipvalue": 1.0}, "cannot use clipvalue"),
        ({"clipnorm": 1.0}, "since they are stacked"),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_settings_that_cannot_reach_the_tables_are_refused(options, message, scaled):
    embed = jzch.keras.EmbedCollection(dict.fromkeys("ab", jzch.TableConfig(100, 1)))
    x, optimizer = keras.Input((2,), dtype="uint32"), keras.optimizers.SGD(**options)
    model = jzch.keras.Model(x, embed({"a": x})["a"])
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
    model.compile(optimizer, "mse", table_optimizer=jzch.optim.sgd)
    with pytest.raises(ValueError, match=message):
        fit(model, X["item"], Y)


def test_the_table_optimizer_must_be_one_of_jzch():
    model = twins.functional(True)
    with pytest.raises(TypeError, match=r"must come from jzch\.optim"):
        model.compile("sgd", "mse", table_optimizer=keras.optimizers.SGD())
    with pytest.raises(TypeError, match=r"needs an optimizer from jzch\.optim"):
        model.compile("sgd", "mse", table_optimizer=optax.sgd(0.1))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="Pass table_optimizer to compile"):
        fit(model, X, Y)


def test_an_assigned_table_is_a_copy_and_a_compiled_step_takes_its_policy():
    x, embed = keras.Input((2,), dtype="uint32"), jzch.keras.Embed(100, 1, name="items")
    model = jzch.keras.Model(x, embed(x))
    model.compile("sgd", "mse", table_optimizer=jzch.optim.sgd)
    ids = jzch.keras.ids(range(1600))
    for eviction in jzch.evict.lru(), None:
        embed.table = table = jzch.Table.create(100, 1, eviction=eviction)
        model.reset_table_state()
        fit(model, ids, np.ones(1600), epochs=1)
        assert jzch.stats(table).size == 0
        assert (jzch.stats(embed.table).evicted > 0) == (eviction is not None)
    with pytest.raises(ValueError, match="cannot take plain table of width 2"):
        embed.table = jzch.Table.create(100, 2)
    with pytest.raises(ValueError, match=r"keys among \['items'\]"):
        model.set_tables({"users": table})


def test_a_callback_must_reach_a_layer_through_the_model():
    model, _ = twins.pair()
    layer = model.get_layer("items")
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: layer.table)
    with pytest.raises(RuntimeError, match=r"through self\.model"):
        fit(model, X, Y, callbacks=[callback])


def run(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


TRY = """
for line in {lines}:
    try:
        exec(line)
    except Exception as error:
        print(type(error).__name__, error)
"""


def test_importing_all_of_jzch_leaves_the_name_keras_alone():
    names = {"keras": keras}
    exec("from jzch import *", names)
    assert (names["keras"], names["lookup"]) == (keras, jzch.lookup)


@pytest.mark.slow
def test_without_keras_only_its_names_fail():
    lines = ["from jzch import *", "import jzch.keras", "import jzch; jzch.keras.Embed"]
    output = run("import sys; sys.modules['keras'] = None" + TRY.format(lines=lines)).splitlines()
    assert len(output) == 2
    assert all(line.startswith("ImportError") and "jzch[keras]" in line for line in output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "remedy"),
    [({"KERAS_BACKEND": "numpy"}, "KERAS_BACKEND=jax"), ({"KERAS_NNX_ENABLED": "1"}, "NNX mode")],
)
def test_another_backend_is_refused(environment, remedy):
    lines = ["jzch.keras.Embed(100, 2)", "jzch.keras.Model()"]
    output = run("import jzch" + TRY.format(lines=lines), **environment).splitlines()
    assert [remedy in line for line in output] == [True, True]
