"""The host memory of frozen tables, and copies from one version to the next."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from jzch._base._buffers import aligned
from jzch._storage._heads import Numbers, Words

_TASK_WORDS = 1 << 21


class PooledBuffer:
    """Rows that can be used again once nothing refers to them. New pages cost more than a copy."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._rows, self._used = shape, aligned(shape, np.uint32, zeros=True), 0
        self._view: weakref.ref[Words] | None = None

    @property
    def is_in_use(self) -> bool:
        return self._view is not None and self._view() is not None

    def acquire(self, used: int) -> Words:
        """The caller will fill so many rows. The rest are zeros."""
        self._rows[used : self._used], self._used = 0, used
        # Its base is no array, so every view keeps this one alive, as does JAX while it reads one.
        view = np.frombuffer(self._rows.data, np.uint32)
        self._view = weakref.ref(view)
        return view.reshape(self.shape)


@contextlib.contextmanager
def copying(old: Words, sources: Numbers | None, new: Words) -> Iterator[None]:
    """Fills `new` with these rows of `old`, or its first, while the body runs. It frees the GIL."""

    step = max(1, _TASK_WORDS // new.shape[1])
    firsts = range(0, len(new), step)
    left, shared = set(firsts), iter(firsts)

    def copy(tasks: Iterable[int]) -> None:
        for first in tasks:
            part = slice(first, min(first + step, len(new)))
            if sources is None:
                new[part] = old[part]
            else:
                old.take(sources[part], axis=0, out=new[part], mode="clip")  # "raise" has a buffer.
            left.remove(first)

    # Not an executor, which takes no work once a server's main thread has ended.
    helper = threading.Thread(target=copy, args=[shared])
    helper.start()
    try:
        yield
        copy(shared)
    finally:
        helper.join()
    copy([*left])  # If the helper failed.
