"""A folder of published versions: a file for each, and one that lists them."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jzch._base import _checks, _staging
from jzch.serving import _tensors
from jzch.serving._lazy_file import LazyFile
from jzch.serving._tensors import VerifiedFile

_NAME = re.compile(r"version-([0-9]{12})\.safetensors")
_STREAM_FILES = "stream-" + "[0-9a-f]" * 32
LAST_VERSION = 10**12 - 1
_F = TypeVar("_F", VerifiedFile, LazyFile)


class Chain(NamedTuple):
    """A full snapshot and its deltas: the snapshot's number, and the checksum of each file."""

    first: int
    checksums: tuple[str, ...]

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + len(self.checksums))


class Latest(NamedTuple):
    """The contents of `latest.json`. A version counts as published once that file names it.

    Attributes:
        stream: A random id for the folder's history, made by its first publisher.
        checksum: The checksum of the version's file. It is None for version 0, which means that
            nothing is published yet.
        kept: The chains that the folder keeps, oldest first. It is empty in a folder whose
            publisher kept only the latest chain, and did not list it.
    """

    stream: str
    version: int
    checksum: str | None
    kept: tuple[Chain, ...] = ()


class Versions:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, folder / "latest.json"

    def path(self, version: int) -> Path:
        return self.folder / f"version-{version:012d}.safetensors"

    def numbers(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Latest | None:
        """Reads `latest.json`, or returns None if no publisher has used the folder."""
        # The versions are listed first, since a publisher writes `latest.json` before any version.
        if not self.numbers() and not self.record.exists():
            return None
        data = self.record.read_bytes()
        with _tensors.parsing(self.record):
            fields = _tensors.check_format(json.loads(data))
            kept = tuple(Chain(first, tuple(sums)) for first, sums in fields.get("kept", ()))
            latest = Latest(fields["stream"], fields["version"], fields["checksum"], kept)
            found = {name: fields[name] for name in ("check", "kept_check") if name in fields}
            if found != _checks_of(latest):
                raise ValueError("its checksum is wrong")
            for chain in kept:
                _checks.integer("version", chain.first, 1, LAST_VERSION)
            return latest._replace(
                version=_checks.integer("version", latest.version, 0, LAST_VERSION)
            )

    def commit(self, latest: Latest) -> None:
        fields = {"format": _tensors.FORMAT, **latest._asdict(), **_checks_of(latest)}
        with _staging.replacing_file(self.record) as partial:
            partial.write_text(json.dumps(fields))

    def kept(self, latest: Latest) -> tuple[Chain, ...]:
        """The chains that `latest` keeps, each cut short before its first missing file."""
        present, chains = {*self.numbers()}, []
        for chain in latest.kept or self._unlisted(latest):
            if count := len([*itertools.takewhile(present.__contains__, chain.numbers)]):
                chains.append(Chain(chain.first, chain.checksums[:count]))
        return tuple(chains)

    def _unlisted(self, latest: Latest) -> list[Chain]:
        """Finds the latest chain by following the parents in its files' headers."""
        checksums, checksum = [], latest.checksum
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            for number in range(latest.version, 0, -1):
                if _tensors.unchecked_checksum(self.path(number)) != checksum:
                    break
                checksums.append(str(checksum))
                if (checksum := _tensors.unchecked_header(self.path(number))["parent"]) is None:
                    return [Chain(number, tuple(reversed(checksums)))]
        return []

    def find(self, latest: Latest | None, version: int) -> Latest:
        """Returns a kept version's stream, number and checksum, or raises and lists the kept."""
        chains = self.kept(latest) if latest else ()
        for chain in chains:
            if latest and version in chain.numbers:
                return Latest(latest.stream, version, chain.checksums[version - chain.first])
        is_past = latest is not None and version <= latest.version
        problem = f"is not kept in {self.folder}" if is_past else f"is not in {self.folder} yet"
        remedy = " Choose one of those. Publisher(keep=) sets how many are kept." * bool(chains)
        raise ValueError(f"Version {version} {problem}. It has {_listed(chains)}.{remedy}")

    def chain(self, latest: Latest, held: str | None, read: Callable[[Path], _F]) -> Iterator[_F]:
        """Yields the files that lead to `latest`, newest first, as `read` gives them.

        It stops after a full snapshot, or before the file whose checksum is `held`.
        """
        version, checksum = latest.version, latest.checksum
        while checksum is not None and checksum != held:
            file = read(self.path(version))
            if file.checksum != checksum or "parent" not in file.header:
                raise ValueError(
                    f"{file.path} is not the file that was published under that name. It is of "
                    "another version or another folder."
                )
            version, checksum = version - 1, file.header["parent"]
            yield file

    def resume(self, own: Latest) -> Latest:
        """Returns the stream and the highest version number, from which a publisher continues.

        The result also has the chains that are kept, unless `latest.json` is damaged or foreign.
        A version counts even if it was never committed. An unused folder gets the stream of `own`.
        """
        numbers, latest = self.numbers(), None
        # Another OSError may pass, and going on would delete the versions that the file lists.
        with contextlib.suppress(FileNotFoundError, ValueError):
            latest = self.latest()
        if latest is None:
            self._refuse_newer_format()
        if (version := max([latest.version if latest else 0, *numbers])) > LAST_VERSION // 2:
            raise ValueError(f"No publisher wrote {self.path(version)}. Remove it.")
        is_used = latest is not None or bool(numbers)
        stream = self._stream((latest or own).stream, is_used)
        if not is_used:
            self.commit(Latest(stream, 0, None))
        kept = self.kept(latest) if latest and latest.stream == stream else ()
        return Latest(stream, max(version, own.version if stream == own.stream else 0), None, kept)

    def _stream(self, default: str, is_used: bool) -> str:
        """A used folder's one `stream-` file names its stream. Any other folder gets `default`."""
        files = [*self.folder.glob(_STREAM_FILES)]
        if is_used and len(files) == 1:
            return files[0].name.removeprefix("stream-")
        for file in files:
            file.unlink()
        (self.folder / f"stream-{default}").touch()
        return default

    def _refuse_newer_format(self) -> None:
        """Raises if the folder's files state a format, and none states the one that jzch writes.

        A folder with any file of jzch's format is merely damaged, and can be continued.
        """
        formats = []
        for number in self.numbers():
            with contextlib.suppress(OSError, ValueError):
                formats.append(_tensors.unchecked_header(self.path(number)).get("format"))
        with contextlib.suppress(OSError, ValueError), _tensors.parsing(self.record):
            formats.append(json.loads(self.record.read_bytes())["format"])
        if _tensors.FORMAT not in formats and any(type(each) is int for each in formats):
            raise ValueError(f"{self.folder} has versions of a newer format, so upgrade jzch.")

    def stamp(self, path: Path) -> Any:
        """The file's size and modification time, or None if it is missing. Any write changes it."""
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            return status.st_size, status.st_mtime_ns
        return None

    def keep_only(self, chains: Sequence[Chain]) -> None:
        """Removes every version's file that is not in one of the chains."""
        kept = {number for chain in chains for number in chain.numbers}
        for path in (self.path(number) for number in self.numbers() if number not in kept):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                logging.getLogger("jzch").warning("%s could not be cleared: %s", path, error)


def _checks_of(latest: Latest) -> dict[str, str]:
    """The fields of `latest.json` that show whether the others are intact."""
    checks = {"check": _tensors.digest_of(latest[:3])}
    if latest.kept:
        words = [word for first, checksums in latest.kept for word in (first, *checksums)]
        checks["kept_check"] = _tensors.digest_of([checks["check"], *words])
    return checks


def _listed(chains: Sequence[Chain]) -> str:
    """Describes the versions in words, as in "versions 1 to 4, 6"."""
    runs: list[list[int]] = []
    for number in (number for chain in chains for number in chain.numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    text = ", ".join(" to ".join(map(str, run)) for run in runs)
    return f"versions {text}" if runs else "no versions"
