"""Batches from every kind of source that Keras reads are checked before it narrows them."""

import threading
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
from support.keras_twins import NEEDS_IDS

import jzch.keras

Y = np.ones(1)
GOOD = [(jzch.keras.ids([n << 32]), Y) for n in range(3)]
RAW = (np.array([[2**32 + 7, 2**33 + 7]], np.uint64), Y)


class Dataset(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches, self.events, self.threads = batches, [], set()

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.events.append(index)
        self.threads.add(threading.get_ident())
        return self.batches[index]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def grain_dataset(batches):
    return pytest.importorskip("grain").MapDataset.source(batches)


def grain_loader(batches):
    grain = pytest.importorskip("grain")
    return grain.DataLoader(
        data_source=batches, sampler=grain.samplers.SequentialSampler(len(batches))
    )


def torch_loader(batches):
    """The loader reads a stream, so a batch that was read ahead would be lost."""
    data, stream = pytest.importorskip("torch.utils.data"), iter(batches)

    class Stream(data.IterableDataset):
        def __iter__(self):
            return stream

    return data.DataLoader(Stream(), batch_size=None)


def tf_dataset(batches):
    columns = tuple(map(np.stack, zip(*batches, strict=True)))
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(columns)


SOURCES = {
    "generator": lambda batches: (batch for batch in batches),
    "dataset": Dataset,
    "workers": lambda batches: Dataset(batches, workers=2),
    "grain": grain_dataset,
    "grain iterator": lambda batches: grain_dataset(batches).to_iter_dataset(),
    "torch": torch_loader,
}
OF_ONE_DTYPE = {"grain loader": grain_loader, "tf.data": tf_dataset}
EVERY_SOURCE = SOURCES | OF_ONE_DTYPE


def compiled():
    x = keras.Input((2,), dtype="uint32")
    model = jzch.keras.Model(x, jzch.keras.Embed(100, 1, name="item")(x))
    model.compile("sgd", "mse", table_optimizer=jzch.optim.sgd)
    return model


def held(model):
    return set(jzch.items(model.get_tables()["item"])[0].tolist())


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("method", ["fit", "evaluate", "predict", "validation"])
def test_raw_ids_in_a_later_batch_are_refused(source, method):
    def validate(batches, **options):
        model.fit(*GOOD[0], validation_data=batches, **options)

    # With workers, Keras may read some batches twice and skip others, so most of these are raw.
    model, batches = compiled(), SOURCES[source](GOOD + [RAW] * 4)
    run = validate if method == "validation" else getattr(model, method)
    with pytest.raises(TypeError, match=NEEDS_IDS):
        run(batches, verbose=0)
    assert held(model) <= {0, 1 << 32, 2 << 32}


@pytest.mark.parametrize("source", OF_ONE_DTYPE)
def test_a_source_of_raw_ids_is_refused(source):
    with pytest.raises(TypeError, match=NEEDS_IDS):
        compiled().fit(OF_ONE_DTYPE[source]([RAW] * 3), verbose=0)


@pytest.mark.parametrize("shape", [None, (None, None)])
def test_raw_ids_are_refused_if_tf_data_leaves_their_shape_open(shape):
    tf = pytest.importorskip("tensorflow")
    spec = tf.TensorSpec(shape, tf.uint64)
    batches = tf.data.Dataset.from_generator(lambda: iter(RAW[:1]), output_signature=spec)
    with pytest.raises(TypeError, match=NEEDS_IDS):
        compiled().predict(batches, verbose=0)


def test_raw_ids_are_refused_in_a_frame_or_a_spec():
    spec = (SimpleNamespace(shape=(None, 2), dtype=np.dtype("uint64")), Y)
    for x in pd.DataFrame(RAW[0]), SimpleNamespace(element_spec=spec):
        with pytest.raises(TypeError, match=NEEDS_IDS):
            compiled().predict(x, verbose=0)


@pytest.mark.parametrize("source", ["generator", "dataset", "grain", "grain loader", "tf.data"])
def test_targets_may_be_pairs_of_uint64(source):
    model = compiled()
    model.fit(EVERY_SOURCE[source]([(x, np.ones((1, 2), np.uint64)) for x, _ in GOOD]), verbose=0)
    assert held(model) == {0, 1 << 32, 2 << 32}


@pytest.mark.parametrize("source", EVERY_SOURCE)
def test_no_batch_is_lost(source):
    model = compiled()
    model.fit(*map(np.concatenate, zip(*GOOD, strict=True)), verbose=0)
    expected = np.concatenate([model(x) for x, _ in GOOD])
    np.testing.assert_array_equal(model.predict(EVERY_SOURCE[source](GOOD), verbose=0), expected)


def test_keras_reads_the_batches_as_it_does_for_a_plain_model():
    def reads(model):
        dataset, threaded = Dataset(GOOD), Dataset(GOOD, workers=2)
        stream = (GOOD[0] for _ in range(20))
        model.fit(dataset, epochs=2, verbose=0)
        model.evaluate(threaded, verbose=0)
        model.fit(stream, steps_per_epoch=5, verbose=0)
        return dataset.events, threading.get_ident() in threaded.threads, len([*stream])

    plain = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    plain.compile("sgd", "mse")
    assert reads(compiled()) == reads(plain)
