"""The seeded hash of an id, as csrc/common/hash.h computes it.

The functions use only operators. So they take uint64 arrays of NumPy or JAX, and also the JAX
backend's pairs of 32-bit words, which need no 64-bit type.
"""

from typing import Any

import numpy as np

from jzch._base._format import GOLDEN


def mix64(x: Any) -> Any:
    """Scrambles 64-bit numbers with SplitMix64's constants. Distinct inputs stay distinct."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def hash_key(seeds: Any) -> Any:
    """Returns the key with which a table of each seed hashes its ids."""
    return mix64(seeds + np.uint64(GOLDEN))


def hash_ids(keys: Any, ids: Any) -> Any:
    """Returns the hash of each id. Under one key, equal hashes mean equal ids."""
    return mix64(ids ^ keys)
