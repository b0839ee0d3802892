"""Keras 3 layers that hold tables, and a model that trains them, on Keras' JAX backend."""

from jzch import _pickling

try:
    import keras  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"jzch.keras needs Keras 3, which cannot be imported: {error}. Install it with "
        '`pip install "jzch[keras]"`, and set the environment variable KERAS_BACKEND=jax.'
    ) from error

from jzch.keras._ids import ids
from jzch.keras._layers import Embed, EmbedBag, EmbedCollection
from jzch.keras._model import Model

__all__ = ["Embed", "EmbedBag", "EmbedCollection", "Model", "ids"]

_pickling.publish(__name__)
