"""A folder of published versions: a file for each, and one that names the latest."""

import collections
import contextlib
import json
import re
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from jzch._base import _checks
from jzch.serving import _tensors
from jzch.serving._tensors import Sealed

_NAME = re.compile(r"version-([0-9]{12})\.safetensors")
_PARTIAL = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(_tensors.PARTIAL)}")


class Latest(NamedTuple):
    """What `latest.json` says. A version exists once this names it.

    Attributes:
        stream: Made at random by the folder's first publisher.
        checksum: Of the version's file; None for version 0, which stands for none yet.
    """

    stream: str
    version: int
    checksum: str | None


class Versions:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, folder / "latest.json"

    def path(self, version: int) -> Path:
        return self.folder / f"version-{version:012d}.safetensors"

    def numbers(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Latest | None:
        """None if no publisher has been here."""
        # In this order, since a publisher writes the record before any version.
        if not self.numbers() and not self.record.exists():
            return None
        data = self.record.read_bytes()
        with _tensors.parsing(self.record):
            fields = _tensors.check_format(json.loads(data))
            latest = Latest(*(fields[name] for name in Latest._fields))
            if fields["check"] != _tensors.digest_of(latest):
                raise ValueError("its checksum is wrong")
            return latest._replace(version=_checks.whole("version", latest.version, 0, 10**12 - 2))

    def commit(self, latest: Latest) -> None:
        fields = {
            "format": _tensors.FORMAT,
            **latest._asdict(),
            "check": _tensors.digest_of(latest),
        }
        with _tensors.replacing(self.record) as partial:
            partial.write_text(json.dumps(fields))

    def chain(self, latest: Latest, held: str | None) -> list[Sealed]:
        """The files that lead to `latest`, newest first, from a whole one or a checksum's heir."""
        files: list[Sealed] = []
        checksum = latest.checksum
        while checksum is not None and checksum != held:
            files.append(file := _tensors.read(self.path(latest.version - len(files))))
            if file.checksum != checksum:
                raise ValueError(
                    f"{file.path} is not the file that was published under that name. It is of "
                    "another version or another folder."
                )
            checksum = file.header["parent"]
        return files

    def resume(self) -> Latest:
        """For a new publisher: the folder's stream, and its highest version, whole or not."""
        numbers, streams, latest = self.numbers(), [], None
        with contextlib.suppress(OSError, ValueError):
            if latest := self.latest():
                streams.append(latest.stream)
        for number in numbers:
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                streams.append(str(_tensors.unchecked_header(self.path(number))["stream"]))
        # One foreign file must not cut the replicas off.
        ((stream, _),) = collections.Counter(streams or [uuid.uuid4().hex]).most_common(1)
        if latest is None and not numbers:
            self.commit(Latest(stream, 0, None))
        return Latest(stream, max([latest.version if latest else 0, *numbers]), None)

    def stamp(self, path: Path) -> Any:
        """Changes when anyone writes to the file, or removes it."""
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            return status.st_size, status.st_mtime_ns
        return None

    def clear(self, kept: int | None) -> None:
        """Removes half-written files, and any version but one, if that is given."""
        for path in self.folder.iterdir():
            name = _NAME.fullmatch(path.name)
            if _PARTIAL.fullmatch(path.name) or (name and kept not in (None, int(name[1]))):
                path.unlink(missing_ok=True)
