"""Reuses the host memory of frozen tables, and copies records from one version to the next."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from jzch._base._buffers import aligned
from jzch._storage._heads import Numbers, Words
from jzch.serving._shifts import Shifts

_TASK_WORDS = 1 << 21


class PooledBuffer:
    """A buffer that is reused once nothing refers to it, as new pages cost more than a copy.

    Attributes:
        contents: A token for the version that it holds. Each `acquire` makes a new token.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._rows, self._used = shape, aligned(shape, np.uint32, zeros=True), 0
        self._view: weakref.ref[Words] | None = None
        self.contents = object()

    @property
    def is_in_use(self) -> bool:
        if self._view is not None and self._view() is not None:
            gc.collect(0)  # JAX lets go of a deleted array's memory at its next call, or at this.
        return self._view is not None and self._view() is not None

    def acquire(self, used: int) -> Words:
        """Returns a view of all rows. The first `used` are as they were, and the rest zeros."""
        self.contents = object()
        self._rows[used : self._used], self._used = 0, used
        # The base of `view` is not an array, so each slice of `view` keeps `view` itself alive,
        # including a slice that JAX is reading. The weak reference thus tracks every user.
        view = np.frombuffer(self._rows.data, np.uint32)
        self._view = weakref.ref(view)
        return view.reshape(self.shape)


def block_rows(words: int) -> int:
    """How many rows `copying` takes as one block."""
    return max(1, _TASK_WORDS // words)


def put_rows(records: Words, rows: Numbers, values: Words) -> None:
    """Does `records[rows] = values`, with each record as one item, which NumPy copies faster."""
    item = f"V{4 * records.shape[1]}"
    records.view(item)[:, 0][rows] = np.ascontiguousarray(values).view(item)[:, 0]


@contextlib.contextmanager
def copying(old: Words, shifts: Shifts, new: Words, blocks: Numbers) -> Iterator[None]:
    """Fills some blocks of `new` from `old`, on a thread, while the `with` body runs.

    Each row is copied from the row of `old` that is its shift further on. NumPy releases the GIL as
    it copies. It gets a block at a time, and not each run of rows between two changes, since every
    call must then wait for the serving threads to give the GIL back.
    """
    step, firsts = block_rows(new.shape[1]), blocks.tolist()
    left, shared = set(firsts), iter(firsts)

    def copy(tasks: Iterable[int]) -> None:
        for block in tasks:
            part = slice(block * step, min((block + 1) * step, len(new)))
            runs, _ = shifts.runs(part)
            if len(runs) == 1 and part.start + runs[0] >= 0 and part.stop + runs[0] <= len(old):
                new[part] = old[part.start + runs[0] : part.stop + runs[0]]
            else:
                # The default mode, "raise", would copy through a temporary buffer.
                old.take(shifts.sources(part), axis=0, out=new[part], mode="clip")
            left.remove(block)

    # This is a plain thread, since an executor refuses work once a server's main thread has ended.
    helper = threading.Thread(target=copy, args=[shared])
    if len(firsts) > 1:
        helper.start()
    try:
        yield
        copy(shared)
    finally:
        if helper.ident is not None:
            helper.join()
    copy([*left])  # Tasks are left only if the helper thread failed.
