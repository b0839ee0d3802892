"""The files of tiered tables' records, beside Orbax's. docs/checkpoints.md has their format."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from jzch._storage._heads import Words
from jzch._trees import Path
from jzch.checkpoint._places import RECORDS, Folder, unreadable
from jzch.tiers._snapshot import Block, Keys

_INDEX = f"{RECORDS}/index.json"
_FORMAT = 1
_KEY_BYTES = 12


class Listing(NamedTuple):
    """The record files of one tiered table. Each shard has a file `<number>-<shard>.records`.

    `size` is the size of one record in bytes.
    """

    number: int
    shards: int
    size: int

    def write(self, folder: Folder, shard: int, heads: Words, blocks: Iterable[Block]) -> None:
        digest = self._digest(shard, heads)
        with _created(folder / self._name(shard)) as file:

            def append(*arrays: Any) -> None:
                for array in (len(arrays[0]).to_bytes(8, "little"), *arrays):
                    digest.update(array)
                    file.write(bytes(memoryview(array)))
                file.write(digest.digest())

            for keys, records in blocks:
                if len(records):
                    append(*keys, records)
            append(np.zeros(0, np.uint8))

    def read(self, folder: Folder, shard: int, heads: Words) -> Iterator[Block]:
        digest, name = self._digest(shard, heads), self._name(shard)
        try:
            with (folder / name).open("rb") as file:
                file.seek(0, os.SEEK_END)
                left = file.tell()
                file.seek(0)
                while True:
                    header = file.read(8)
                    count = int.from_bytes(header, "little")
                    length = count * (_KEY_BYTES + self.size)
                    if (left := left - length - 16) < 0:
                        raise unreadable(folder, name, "it ends early")
                    data = np.frombuffer(file.read(length), np.uint8)
                    digest.update(header)
                    digest.update(data)
                    if file.read(8) != digest.digest():
                        raise unreadable(folder, name, "its checksum is wrong")
                    if not count:
                        return
                    ids, table_ids, records = np.split(data, [8 * count, _KEY_BYTES * count])
                    keys = Keys(ids.view(np.uint64), table_ids.view(np.uint32))
                    yield Block(keys, records.reshape(count, self.size))
        except OSError as error:
            raise unreadable(folder, name, str(error)) from error

    def _name(self, shard: int) -> str:
        return f"{RECORDS}/{self.number}-{shard}.records"

    def _digest(self, shard: int, heads: Words) -> Any:
        """Starts a checksum from the shard's heads, so a file of another table or step fails it."""
        return xxhash.xxh3_64(np.split(heads, self.shards)[shard].tobytes())


@contextlib.contextmanager
def _created(path: Folder) -> Iterator[BinaryIO]:
    """Opens a file for writing, and adds its path to any OSError.

    A failed write does not name its file, and the user could blame the store's disk instead.
    """
    try:
        with path.open("wb") as file:
            yield file
    except OSError as error:
        error.add_note(f"This happened while writing {path}.")
        raise


class Manifest(NamedTuple):
    """The contents of `index.json`.

    Attributes:
        run: The name of the training run, or None if the checkpoint was saved without a tier.
        keys: The keys of all the tables that the store had.
    """

    run: str | None
    keys: list[int]
    listings: dict[Path, Listing]


def only_cache(label: str) -> ValueError:
    return ValueError(
        f"The checkpoint has only the cache of the tiered table {label!r}, and none of its store. "
        "Save with jzch.checkpoint.save(path, tree, tier=tier)."
    )


def write_index(folder: Folder, index: Manifest) -> None:
    tables = [{"path": at, **listing._asdict()} for at, listing in index.listings.items()]
    fields = {"format": _FORMAT, "run": index.run, "keys": index.keys, "tables": tables}
    (folder / _INDEX).write_text(json.dumps(fields))


def read_index(folder: Folder) -> Manifest:
    if not (folder / RECORDS).exists():
        return Manifest(None, [], {})
    try:
        index = json.loads((folder / _INDEX).read_text())
        if index["format"] <= _FORMAT:
            listings = {tuple(each.pop("path")): Listing(**each) for each in index["tables"]}
            return Manifest(index["run"], index["keys"], listings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(folder, _INDEX, repr(error)) from error
    raise ValueError(
        f"The records in {folder} are of format {index['format']}, but this version of jzch reads "
        f"format {_FORMAT}. Upgrade jzch."
    )
