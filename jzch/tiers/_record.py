"""An id's record in a store or a checkpoint: its vector, its stamp and score, then its state."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jzch._base import _format
from jzch._base._contract import TableAndState
from jzch._base._format import SCORE_BYTES, Slot
from jzch._inputs._padding import padded
from jzch._ops._rows import Rows
from jzch.tiers._store import Keys

Bytes = npt.NDArray[np.uint8]


class Block(NamedTuple):
    """Some ids, and their records as [ids, size]."""

    keys: Keys
    records: Bytes

    def pick(self, which: Any) -> "Block":
        return Block(pick(self.keys, which), self.records[which])


def pick(keys: Keys, which: Any) -> Keys:
    return Keys(keys.ids[which], keys.table_ids[which])


class Form(NamedTuple):
    """The shape of a table's records. `words` is the width of the optimizer's state."""

    features: int
    dtype: np.dtype[Any]
    words: int

    @classmethod
    def of(cls, stored: TableAndState) -> "Form":
        weights, state = stored.arrays.weights, stored.state.rows
        return cls(
            stored.arrays.features, np.dtype(weights.dtype), 0 if state is None else state.shape[-1]
        )

    @property
    def size(self) -> int:
        return self._state_at + 4 * self.words

    @property
    def block(self) -> int:
        """How many records to stream at a time."""
        return max(256, 1 << ((4 << 20) // self.size).bit_length())

    @property
    def vector_bytes(self) -> int:
        return self.features * self.dtype.itemsize

    @property
    def _state_at(self) -> int:
        return self.vector_bytes + SCORE_BYTES

    def has_vector(self, records: Bytes) -> npt.NDArray[np.bool_]:
        """False for the record of a row that is reserved or free."""
        return records[:, self._state_at - 1] >= _format.HELD >> 24

    def without_state(self, records: Bytes) -> Bytes:
        """Converts records saved with any optimizer to this form, with the state set to zero."""
        out = np.zeros((len(records), self.size), np.uint8)
        out[:, : self._state_at] = records[:, : self._state_at]
        return out

    def pack(self, rows: Rows) -> Block:
        """Converts rows on the host to records."""
        parts = (rows.weights, rows.slots[:, Slot.STAMP :], rows.state)
        records = np.concatenate([p.view(np.uint8) for p in parts if p is not None], axis=1)
        return Block(Keys(rows.ids, rows.table_ids.astype(np.uint32)), records)

    def unpack(self, block: Block, length: int) -> Rows:
        """Converts records to `length` padded rows. A record of zeros becomes a reserved row."""
        count, records = len(block.records), block.records
        slots = np.zeros((length, _format.SLOT_WORDS), np.uint32)
        weights = np.zeros((length, self.features), self.dtype)
        state = np.zeros((length, self.words), np.uint32)
        slots.view(np.uint64)[:count, 0] = block.keys.ids
        weights.view(np.uint8)[:count] = records[:, : self.vector_bytes]
        slots.view(np.uint8)[:count, -SCORE_BYTES:] = records[:, self.vector_bytes : self._state_at]
        state.view(np.uint8)[:count] = records[:, self._state_at :]
        scores = slots[:count, Slot.SCORE]
        scores[scores == 0] = _format.FRESH
        table_ids = padded(block.keys.table_ids.view(np.int32), length)
        return Rows(slots, table_ids, weights, state if self.words else None)
