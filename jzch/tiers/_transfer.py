"""Packs all that a swap sends to a device into one array, since each operand costs time.

A transfer buffer is uint32 [length + 1, words]. A row has the key of an outgoing id, and then the
table index, slot, state and vector of an incoming id. Either part is zeros if the row has no such
id. The last row starts with the version stamp.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format
from jzch._base._contract import Batch
from jzch._inputs._padding import round_up
from jzch._ops._rows import Rows
from jzch._storage._heads import Words
from jzch.ffi import _fetch
from jzch.tiers._record import Block, Form
from jzch.tiers._store import Keys, check_size

# These columns must match csrc/host/fetch.cc. `_LEAVES` has the outgoing id's table index plus one.
_LOW, _HIGH, _LEAVES, _TABLE_INDEX, _SLOT = range(5)
_STATE = _SLOT + _format.SLOT_WORDS


class VersionStamp(NamedTuple):
    """The table's key in the store, and the digest and lineage, that a swap writes in the heads.

    `lineage` is added to the lineage of the table and of the optimizer state that moved with it.
    Any other optimizer state then stops matching the table.
    """

    key: Any
    digest: Any
    lineage: Any


def pack(form: Form, leaving: Keys, coming: Block, version_stamp: VersionStamp) -> Words:
    length = round_up(max(len(leaving.ids), len(coming.records)))
    transfer = np.zeros((length + 1, _STATE + form.words + (form.vector_bytes + 3) // 4), np.uint32)
    transfer[-1, : len(version_stamp)] = version_stamp
    check_size(coming.records.shape[1], form.size)
    _fetch.fill_transfer(transfer, leaving, coming.keys, coming.records, form.vector_bytes)
    return transfer


def unpack(form: Form, transfer: jax.Array) -> tuple[Batch, Rows, VersionStamp]:
    """The ids that leave, the records that come, and the version stamp. It runs under `jit`."""
    rows, vector_at = transfer[:-1], _STATE + form.words
    leaving = Batch(rows[:, _LOW], rows[:, _HIGH], rows[:, _LEAVES].astype(jnp.int32) - 1)
    weights = rows[:, vector_at:].view(form.dtype)[:, : form.features]
    state = rows[:, _STATE:vector_at] if form.words else None
    coming = Rows(rows[:, _SLOT:_STATE], rows[:, _TABLE_INDEX].astype(jnp.int32), weights, state)
    return leaving, coming, VersionStamp(*transfer[-1, : len(VersionStamp._fields)])
