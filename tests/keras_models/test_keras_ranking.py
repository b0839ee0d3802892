"""A keras-rs ranking model trains on MovieLens as its dense twin does, and is saved and frozen."""

import keras
import keras_rs
import numpy as np
import pytest
import ratings

import jzch

WIDTH, RATE, NAMES = 16, 0.03, ("user", "item")
FIT = {"batch_size": 500, "verbose": 0}


def ranker(model_class, inputs, vectors, **options):
    user, item = (vectors[name] for name in NAMES)
    joined = keras.ops.concatenate([user, item], -1)
    crossed = keras_rs.layers.FeatureCross()(joined, keras_rs.layers.FeatureCross()(joined))
    x = keras.ops.concatenate([crossed, keras_rs.layers.DotInteraction()([user, item])], -1)
    model = model_class(inputs, keras.layers.Dense(1)(keras.layers.Dense(32, "tanh")(x)))
    # Keras puts epsilon under the root, so only a negligible one gives the same rule as jzch's.
    optimizer = keras.optimizers.Adagrad(RATE, initial_accumulator_value=0, epsilon=1e-30)
    auc = keras.metrics.AUC(from_logits=True, name="auc")
    model.compile(optimizer, keras.losses.BinaryCrossentropy(True), metrics=[auc], **options)
    return model


def models(known):
    """Returns a model with empty tables, and a twin whose rows are the ids' initial vectors."""
    keras.utils.set_random_seed(0)
    tables = {name: jzch.TableConfig(len(known[name]), WIDTH) for name in NAMES}
    embed = jzch.keras.EmbedCollection(tables, name="embed")
    x = {name: keras.Input((2,), dtype="uint32", name=name) for name in NAMES}
    model = ranker(jzch.keras.Model, x, embed(x), table_optimizer=jzch.optim.adagrad(RATE, 1e-15))
    x, vectors = {name: keras.Input((), dtype="int32", name=name) for name in NAMES}, {}
    for name in NAMES:
        start = np.asarray(jzch.lookup(embed.table(name), jzch.ids(known[name])))
        vectors[name] = keras.layers.Embedding(*start.shape, weights=[start], name=f"{name}s")(
            x[name]
        )
    twin = ranker(keras.Model, x, vectors)
    ours = [weight for weight in model.trainable_weights if weight.ndim]
    theirs = [weight for weight in twin.trainable_weights if weight.name != "embeddings"]
    for source, target in zip(ours, theirs, strict=True):
        target.assign(source.numpy())
    return model, twin


@pytest.mark.slow
def test_it_matches_its_twin_and_is_saved_restored_and_frozen(tmp_path):
    frame = ratings.movielens().sample(frac=1, random_state=0)
    y, known, rows, ids = (frame.rating.to_numpy()[:, None] >= 4).astype(np.float32), {}, {}, {}
    for name in NAMES:
        wide = frame[name].to_numpy(np.int64) << 32  # Cut to 32 bits, they would all be one id.
        known[name], rows[name] = np.unique(wide, return_inverse=True)
        ids[name] = jzch.keras.ids(wide)
    model, twin = models(known)

    def epoch(model, x):
        return model.fit(x, y, validation_split=0.1, **FIT).history

    for _ in range(2):
        ours, theirs = epoch(model, ids), epoch(twin, rows)
        assert ours == {name: pytest.approx(values, abs=1e-4) for name, values in theirs.items()}
    assert ours["val_auc"][0] > 0.76
    predictions = model.predict(ids, **FIT)
    np.testing.assert_allclose(predictions, twin.predict(rows, **FIT), atol=2e-4)
    for name in NAMES:
        held, vectors = jzch.items(model.get_layer("embed").table(name))
        trained = np.unique(rows[name][: int(0.9 * len(y))])
        np.testing.assert_array_equal(np.sort(held), known[name][trained])
        dense = twin.get_layer(f"{name}s").embeddings.numpy()[trained]
        np.testing.assert_allclose(vectors[np.argsort(held)], dense, atol=2e-4)

    model.save(tmp_path / "ranker.keras")
    restored = keras.saving.load_model(tmp_path / "ranker.keras")
    assert epoch(restored, ids) == epoch(model, ids)
    predictions = model.predict(ids, **FIT)
    np.testing.assert_array_equal(restored.predict(ids, **FIT), predictions)

    restored.set_tables(jzch.serving.freeze(restored.get_tables(), "int8"))
    restored.save(tmp_path / "served.keras")
    served = keras.saving.load_model(tmp_path / "served.keras", compile=False)
    np.testing.assert_allclose(served.predict(ids, **FIT), predictions, atol=0.05)
    sizes = [(tmp_path / f"{name}.keras").stat().st_size for name in ("served", "ranker")]
    assert sizes[0] < sizes[1] / 3
