"""Encodes as bytes the leaves that Orbax cannot store: text, times and integers past 64 bits.

The bytes are in NumPy's `.npy` format, or in JSON if the leaf holds Python objects. Neither is a
pickle.
"""

import io
import json
from typing import Any

import numpy as np
import numpy.typing as npt

_NPY, _JSON = np.lib.format.MAGIC_PREFIX, b'{"shape": '
_IN_JSON = (str, int, float, bool, type(None))


def is_encoded(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "MmOSTU" or leaf.dtype.names is not None
    return isinstance(leaf, int) and not -(2**63) <= leaf < 2**64


def encoded(name: str, leaf: Any) -> npt.NDArray[np.uint8]:
    array = np.asarray(leaf)
    if array.dtype.kind not in "OT" and not array.dtype.hasobject:
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        return np.frombuffer(file.getvalue(), np.uint8)
    values = [str(v) if isinstance(v, np.str_) else v for v in array.ravel().tolist()]
    for value in values:
        if type(value) not in _IN_JSON:
            raise TypeError(
                f"{name} holds a {type(value).__name__}, but an array of objects is saved only if "
                "they are Python strings, numbers or None. Convert it with astype, or leave it out."
            )
    return np.frombuffer(json.dumps({"shape": array.shape, "values": values}).encode(), np.uint8)


def decoded(stored: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Reverses `encoded`. An array that is not encoded is returned as it is."""
    data = stored.tobytes() if stored.dtype == np.uint8 else b""
    if data.startswith(_NPY):
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
    if data.startswith(_JSON):
        fields = json.loads(data)
        return np.array(fields["values"], object).reshape(fields["shape"])
    return stored
