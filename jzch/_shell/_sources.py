"""Finds out what is saved at a path, and opens it."""

import contextlib
import pathlib
from collections.abc import Iterator, Sequence

from jzch._shell._source import Source


@contextlib.contextmanager
def opened(
    path: str, step: int | None, version: int | None, names: Sequence[str]
) -> Iterator[Source]:
    """Yields the source at `path`. `names` are guesses at names that were saved as hashes."""
    # Each format's libraries load only once they are needed, so that the other commands start fast.
    from jzch._shell import _served

    local = pathlib.Path(path).expanduser()
    if local.is_file():
        _refuse("a file", path, step=step, version=version)
        yield _served.frozen_file(local)
    elif _served.has_versions(local):
        _refuse("a folder of versions", path, step=step)
        yield _served.published(local, version)
    else:
        from jzch._shell import _checkpoints

        with _checkpoints.opened(path, step, names) as source:
            _refuse("a checkpoint or a manager's folder", path, version=version)
            yield source


def _refuse(kind: str, path: str, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{path} is {kind}, which has no {name}s. Leave out --{name}.")
