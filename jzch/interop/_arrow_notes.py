"""The facts about a whole table that travel in an Arrow schema's metadata, as JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jzch._base import _checks, _format
from jzch._base._format import Distribution, Head, Layout
from jzch._storage._config import DTYPES
from jzch._storage._heads import Words
from jzch._storage._policies import Init

_KEY = b"jzch"
_LARGEST = float(np.finfo(np.float32).max)


class Notes(NamedTuple):
    """What a table has besides its rows.

    Attributes:
        dtype: The name of the vectors' dtype. Arrow has no bfloat16, so its column is float32.
        clock, ticks_from: As in a head. Both are 0 for a frozen table.
        updates: The number of updates that the counts cover, or None if they are incomplete.
        learned: The learned vector, if `init` has one.
    """

    dtype: str
    seed: int
    init: Init
    clock: int = 0
    ticks_from: int = 0
    updates: int | None = None
    learned: tuple[float, ...] = ()

    @classmethod
    def of(cls, dtype: Any, layout: Words, heads: Words | None = None) -> "Notes":
        """Reads one table's `layouts_with_learned`, and the heads of its segments if it is live."""
        # The shortest decimal of each float32 is the number that the user gave to `jzch.init`.
        spread = layout[[Layout.INIT_OFFSET, Layout.INIT_SCALE]].view(np.float32)
        init = Init(Distribution(layout[Layout.INIT]), *(float(str(each)) for each in spread))
        seed = layout[_format.SEED_WORDS].copy().view(np.uint64).item()
        notes = cls(jnp.dtype(dtype).name, seed, init)
        if init._is_learned:
            vector = layout[_format.LAYOUT_WORDS :].view(np.float32)
            notes = notes._replace(learned=tuple(vector.tolist()))
        if heads is None:
            return notes
        head = heads[heads[:, Head.CLOCK].argmax()].tolist()
        updates = (head[Head.VERSION] - int(layout[Layout.SINCE])) % 2**32
        return notes._replace(
            clock=head[Head.CLOCK],
            ticks_from=head[Head.TICKS_FROM],
            updates=updates if updates < _format.UNCOUNTED else None,
        )

    def as_metadata(self) -> dict[bytes, str]:
        init = [self.init._kind.name.lower(), self.init._offset, self.init._scale]
        return {_KEY: json.dumps(self._asdict() | {"init": init})}


def notes_in(metadata: Mapping[bytes, bytes] | None) -> Notes | None:
    """Returns the checked notes of a schema's metadata, if it has any. Unknown keys are ignored."""
    if not metadata or _KEY not in metadata:
        return None
    try:
        found = json.loads(metadata[_KEY])
        kind, offset, scale = found["init"]
        kinds = [each.name.lower() for each in Distribution]
        updates = found["updates"]
        return Notes(
            _checks.choice("dtype", found["dtype"], [dtype.name for dtype in DTYPES]),
            _checks.integer("seed", found["seed"], 0, 2**64 - 1),
            Init(
                Distribution[_checks.choice("init", kind, kinds).upper()],
                _checks.real("init's offset", offset, low=-_LARGEST, below=_LARGEST),
                _checks.real("init's scale", scale, low=0, below=_LARGEST),
            ),
            _checks.integer("clock", found["clock"], 0, _format.MAX_TIME),
            _checks.integer("ticks_from", found["ticks_from"], 0, _format.MAX_TIME),
            None if updates is None else _checks.integer("updates", updates, 0, 2**31 - 1),
            tuple(
                _checks.real("learned", each, low=-_LARGEST, below=_LARGEST)
                for each in (found["learned"] if kind == "learned" else ())
            ),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"The metadata {_KEY!r} of this data's schema is damaged ({error!r:.200}). To import "
            "the rows without it, pass pyarrow.table(data).replace_schema_metadata(), or for a "
            "file pyarrow.parquet.read_table(path).replace_schema_metadata()."
        ) from None
