"""Zero-collision embedding tables for JAX: each 64-bit id gets a vector of its own.

The examples in these docstrings assume `jzch`, `jax`, `jax.numpy as jnp`, `numpy as np`, `optax`
and `flax.nnx as nnx`.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jzch import _exporting, _pickling, admit, evict, ffi, init, optim, pipeline
from jzch._grad._autodiff import value_and_grad
from jzch._in_place import check_in_place
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch, batch
from jzch._inputs._id_inputs import ids
from jzch._inputs._id_ops import concatenate, isin, where
from jzch._inputs._ids import Ids
from jzch._inputs._make_bags import bags
from jzch._ops._collection import Collection
from jzch._ops._edit import insert, remove
from jzch._ops._grow import grow
from jzch._ops._inspect import Stats, TableFullWarning, items, stats
from jzch._ops._lookup import locate, lookup, lookup_grad
from jzch._ops._plan import plan
from jzch._ops._prune import prune
from jzch._ops._recover import clear_fault
from jzch._ops._resize import resize
from jzch._ops._retrieval import frequency, sample, top_k
from jzch._ops._sparse_grad import SparseGrad, accumulate
from jzch._storage._config import Feature, TableConfig
from jzch._storage._table import Table

if TYPE_CHECKING:
    from jzch import checkpoint, interop, linen, nnx, serving, tiers
    from jzch import keras as keras

__all__ = [
    "Bags",
    "Collection",
    "Feature",
    "FeatureBatch",
    "Ids",
    "SparseGrad",
    "Stats",
    "Table",
    "TableConfig",
    "TableFullWarning",
    "accumulate",
    "admit",
    "bags",
    "batch",
    "check_in_place",
    "checkpoint",
    "clear_fault",
    "concatenate",
    "evict",
    "ffi",
    "frequency",
    "grow",
    "ids",
    "init",
    "insert",
    "interop",
    "isin",
    "items",
    "linen",
    "locate",
    "lookup",
    "lookup_grad",
    "nnx",
    "optim",
    "pipeline",
    "plan",
    "prune",
    "remove",
    "resize",
    "sample",
    "serving",
    "stats",
    "tiers",
    "top_k",
    "value_and_grad",
    "where",
]

_exporting.install()
_pickling.install()


def __getattr__(name: str) -> ModuleType:
    # The remaining submodules import slow libraries, so they load on first use. `keras` is not in
    # `__all__`, where `from jzch import *` would put it in the place of Keras itself.
    if name not in (*__all__, "keras"):
        raise AttributeError(f"module 'jzch' has no attribute {name!r}")
    return importlib.import_module(f"jzch.{name}")
