"""All that a swap sends to a device, as one array, since each operand of a program costs time.

A parcel is uint32 [length + 1, words]. A row has the key of an id that leaves, then the member,
slot, state and vector of one that comes. Zeros stand for neither. The last row starts with the tie.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format
from jzch._inputs._padding import round_up
from jzch._ops._records import Records
from jzch._storage._heads import Words
from jzch.ffi import Batch, _fetch
from jzch.tiers._record import Block, Form
from jzch.tiers._store import Keys

# Mirrored in csrc/host/fetch.cc.
_LOW, _HIGH, _LEAVES, _MEMBER, _SLOT = range(5)  # `_LEAVES` has the member plus one.
_STATE = _SLOT + _format.SLOT_WORDS


def pack(form: Form, leaving: Keys, coming: Block, tie: Sequence[int]) -> Words:
    length = round_up(max(len(leaving.ids), len(coming.records)))
    parcel = np.zeros((length + 1, _STATE + form.words + (form.vector_bytes + 3) // 4), np.uint32)
    parcel[-1, : len(tie)] = tie
    _fetch.fill_parcel(parcel, form, leaving, coming)
    return parcel


def unpack(form: Form, parcel: jax.Array) -> tuple[Batch, Records, jax.Array]:
    """The ids that leave, the records that come, and the row with the tie. It runs under `jit`."""
    rows, vector_at = parcel[:-1], _STATE + form.words
    leaving = Batch(rows[:, _LOW], rows[:, _HIGH], rows[:, _LEAVES].astype(jnp.int32) - 1)
    weights = rows[:, vector_at:].view(form.dtype)[:, : form.features]
    state = rows[:, _STATE:vector_at] if form.words else None
    coming = Records(rows[:, _SLOT:_STATE], rows[:, _MEMBER].astype(jnp.int32), weights, state)
    return leaving, coming, parcel[-1]
