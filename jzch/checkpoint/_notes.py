"""What jzch records of a tree beside its arrays, as Orbax's custom metadata."""

import json
from typing import Any, NamedTuple

import xxhash

from jzch.checkpoint._checksums import Checksums

_KEY, _DIGEST, _FORMAT = "jzch", "jzch_digest", 1


class Notes(NamedTuple):
    """The notes of one checkpoint, which refer to arrays and stacks by dotted path.

    A checkpoint that stock Orbax saved has no notes.

    Attributes:
        sums: The checksums of each array.
        tables: The name and capacity of each table in a stack. A plain table's name is empty.
        offloaded: The arrays that were in host memory.
    """

    sums: dict[str, Checksums]
    tables: dict[str, list[tuple[str, int]]]
    offloaded: list[str]

    def to_json(self) -> dict[str, Any]:
        sums = {name: each.to_json() for name, each in self.sums.items()}
        fields = {"format": _FORMAT, **self._asdict(), "sums": sums}
        return {_KEY: fields, _DIGEST: _digest(fields)}


def notes_in(custom: Any) -> Notes | None:
    """Returns the notes in Orbax's custom metadata, or None if it has none.

    Damaged notes raise a ValueError or a LookupError. Notes of a later format raise a
    NotImplementedError.
    """
    if not isinstance(custom, dict) or not {_KEY, _DIGEST} & custom.keys():
        return None
    fields = custom[_KEY]
    if _digest(fields) != custom[_DIGEST]:
        raise ValueError("its checksum is wrong")
    if fields["format"] > _FORMAT:
        raise NotImplementedError(f"of format {fields['format']}, but this jzch reads {_FORMAT}")
    sums = {name: Checksums.from_json(each) for name, each in fields["sums"].items()}
    return Notes(sums, fields["tables"], fields["offloaded"])


def _digest(fields: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
