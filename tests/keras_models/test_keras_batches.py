"""Batches from a generator or a PyDataset, which are checked as Keras takes them."""

import threading

import keras
import numpy as np
import pytest

import jzch.keras

NEEDS_IDS = r"needs ids as uint32 .* jzch\.keras\.ids"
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


SOURCES = {
    "generator": lambda batches: (batch for batch in batches),
    "dataset": Dataset,
    "workers": lambda batches: Dataset(batches, workers=2),
}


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


@pytest.mark.parametrize("source", ["generator", "dataset"])
def test_targets_may_be_pairs_of_uint64(source):
    model = compiled()
    model.fit(SOURCES[source]([(x, np.ones((1, 2), np.uint64)) for x, _ in GOOD]), verbose=0)
    assert held(model) == {0, 1 << 32, 2 << 32}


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
