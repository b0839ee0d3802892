"""Reuses the host memory of frozen tables, and copies records from one version to the next."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from jzch._base._buffers import aligned
from jzch._storage._heads import Numbers, Words

_TASK_WORDS = 1 << 21


class PooledBuffer:
    """A buffer that is reused once nothing refers to it, as new pages cost more than a copy."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._rows, self._used = shape, aligned(shape, np.uint32, zeros=True), 0
        self._view: weakref.ref[Words] | None = None

    @property
    def is_in_use(self) -> bool:
        return self._view is not None and self._view() is not None

    def acquire(self, used: int) -> Words:
        """Returns a view of all rows. The caller fills the first `used`; the rest are zeros."""
        self._rows[used : self._used], self._used = 0, used
        # The base of `view` is not an array, so each slice of `view` keeps `view` itself alive,
        # including a slice that JAX is reading. The weak reference thus tracks every user.
        view = np.frombuffer(self._rows.data, np.uint32)
        self._view = weakref.ref(view)
        return view.reshape(self.shape)


@contextlib.contextmanager
def copying(old: Words, sources: Numbers | None, new: Words) -> Iterator[None]:
    """Fills `new` with the rows `sources` of `old`, on a thread, while the `with` body runs.

    If `sources` is None, it copies the first rows of `old`. NumPy releases the GIL as it copies.
    """

    step = max(1, _TASK_WORDS // new.shape[1])
    firsts = range(0, len(new), step)
    left, shared = set(firsts), iter(firsts)

    def copy(tasks: Iterable[int]) -> None:
        for first in tasks:
            part = slice(first, min(first + step, len(new)))
            if sources is None:
                new[part] = old[part]
            else:
                # The default mode, "raise", would copy through a temporary buffer.
                old.take(sources[part], axis=0, out=new[part], mode="clip")
            left.remove(first)

    # This is a plain thread, since an executor refuses work once a server's main thread has ended.
    helper = threading.Thread(target=copy, args=[shared])
    helper.start()
    try:
        yield
        copy(shared)
    finally:
        helper.join()
    copy([*left])  # Tasks are left only if the helper thread failed.
