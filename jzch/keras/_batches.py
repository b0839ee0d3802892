"""Checks a model's data before Keras cuts its 64-bit integers to 32 bits."""

import sys
from types import GeneratorType
from typing import Any

import keras

from jzch.keras._ids import refuse_lookalikes


def checked(data: Any, *, has_targets: bool) -> Any:
    """Checks arrays now. Wraps a source of batches, so that each is checked when Keras takes it.

    Args:
        data: The `x` or `validation_data` of `fit`.
        has_targets: Whether arrays are given as a tuple that starts with the inputs.
    """
    if isinstance(data, GeneratorType):
        return (_checked_batch(batch) for batch in data)
    if isinstance(data, keras.utils.PyDataset):
        return _CheckedDataset(data)
    grain, torch = sys.modules.get("grain"), sys.modules.get("torch")
    if torch and isinstance(data, torch.utils.data.DataLoader):
        return _checked_loader(data)
    if grain and isinstance(data, grain.MapDataset | grain.IterDataset):
        return data.map(_checked_batch)
    if grain and isinstance(data, grain.DataLoader):
        _checked_batch(next(iter(data), None))  # Each iterator starts from the first record.
    elif hasattr(data, "element_spec"):  # tf.data declares its dtypes.
        _checked_batch(data.element_spec)
    elif has_targets:
        _checked_batch(data)
    else:
        refuse_lookalikes(data)
    return data


def _checked_batch(batch: Any) -> Any:
    refuse_lookalikes(batch[:1] if isinstance(batch, tuple | list) else batch)
    return batch


def _checked_loader(loader: Any) -> Any:
    """Keras takes only torch's own class. The batches still come from the loader's workers."""
    stand_in = type(
        "CheckedLoader", (type(loader),), {"__iter__": lambda _: map(_checked_batch, loader)}
    )
    result: Any = object.__new__(stand_in)
    vars(result).update(vars(loader))
    return result


class _CheckedDataset(keras.utils.PyDataset):
    """Stands in for a dataset. To read one batch ahead instead would lose it from a stream."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return _checked_batch(self._dataset[index])

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
