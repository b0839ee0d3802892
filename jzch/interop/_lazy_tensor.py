"""A tensor that is read in runs of rows, wherever it is kept."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class LazyTensor(NamedTuple):
    """A tensor whose rows are read only when they are asked for.

    Attributes:
        dtype: The dtype's name, which is the same in NumPy and torch.
        read: Returns the rows from a start to a stop.
        cuts: The first row of each stored piece, if a piece can only be read all at once.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[int, int], Array]
    cuts: Sequence[int] = ()

    def read_all(self) -> Array:
        return self.read(0, self.shape[0])

    def runs(self, length: int) -> Iterator[tuple[int, Array]]:
        """Yields (first row, rows) for each stored piece, or else for each `length` rows."""
        starts = self.cuts or range(0, self.shape[0], length)
        for start, stop in itertools.pairwise([*starts, self.shape[0]]):
            if start < stop:
                yield start, self.read(start, stop)


# Each entry's dotted key, and how to open it. An entry that no table needs is never opened.
Entries = dict[str, Callable[[], LazyTensor]]


def covers(shape: Sequence[int], pieces: Iterable[Sequence[int]]) -> bool:
    """Whether pieces of these shapes, which do not overlap, make up the whole."""
    return sum(map(math.prod, pieces)) == math.prod(shape)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(torch: Any, tensor: Any) -> Array:
    """Converts a torch tensor to NumPy, without a copy if the tensor is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return np.asarray(tensor.numpy())
