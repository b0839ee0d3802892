"""The records of a frozen table, on the host. csrc/common/frozen.h reads them."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base._contract import Coding
from jzch._base._format import Storage
from jzch._storage._heads import Words

Keys = npt.NDArray[np.uint64]
Columns = Mapping[str, npt.NDArray[Any]]

_SCALE, _BIAS = 2, 3
_BLOCK_WORDS = 1 << 18
_FLOATS = {Storage.FLOAT32: np.float32, Storage.BFLOAT16: jnp.bfloat16, Storage.FLOAT16: np.float16}


def in_blocks(records: Words) -> list[Words]:
    step = max(1, _BLOCK_WORDS // records.shape[1])
    return [records[first : first + step] for first in range(0, len(records), step)]


def ids_of(records: Words) -> Keys:
    return np.ascontiguousarray(records)[:, :_SCALE].view(np.uint64)[:, 0].copy()


def columns_of(coding: Coding, records: Words) -> dict[str, npt.NDArray[Any]]:
    """Splits records into the columns that a file stores. All but the ids are views."""
    codes = records[:, coding.leading :].view(_FLOATS.get(coding.storage, np.uint8))
    length = -(-coding.features // 2) if coding.storage == Storage.INT4 else coding.features
    columns = {"ids": ids_of(records), "rows": codes[:, :length]}
    if coding.storage not in _FLOATS:
        floats = records.view(np.float32)
        columns |= {"scale": floats[:, _SCALE], "bias": floats[:, _BIAS]}
    return columns


def from_columns(coding: Coding, columns: Columns) -> Words:
    records = np.zeros((len(columns["ids"]), coding.words), np.uint32)
    for name, view in columns_of(coding, records).items():
        view[...] = columns[name]
    records[:, :_SCALE] = np.ascontiguousarray(columns["ids"]).view(np.uint32).reshape(-1, _SCALE)
    return records


def largest_of(coding: Coding, columns: Columns) -> npt.NDArray[Any]:
    """Returns the value that the highest quantized code decodes to in each row."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(columns["scale"] * np.float32(2**coding.bits - 1) + columns["bias"])


def decode(coding: Coding, records: Words) -> npt.NDArray[np.float32]:
    columns = columns_of(coding, records)
    codes = columns["rows"]
    if coding.storage in _FLOATS:
        return codes.astype(np.float32)
    if coding.storage == Storage.INT4:
        pairs = np.stack([codes & 15, codes >> 4], axis=-1)
        codes = pairs.reshape(len(codes), 2 * codes.shape[1])[:, : coding.features]
    return columns["scale"][:, None] * codes.astype(np.float32) + columns["bias"][:, None]
