"""Sizes and allocates buffers."""

import math
from ctypes import addressof, c_char
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64  # On the CPU, JAX uses an array with this alignment without copying it.


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def aligned(shape: tuple[int, ...], dtype: DTypeLike, *, zeros: bool = False) -> NDArray[Any]:
    """Returns a new host array that a CPU device can share. It is uninitialized unless `zeros`."""
    allocate = np.zeros if zeros else np.empty
    memory = allocate(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -address_of(memory) % _ALIGNMENT)


def address_of(array: Any) -> int:
    if array.flags.carray and array.size:  # This takes a third of the time of `ctypes.data`.
        return addressof(c_char.from_buffer(array))
    return int(array.ctypes.data)
