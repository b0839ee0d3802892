"""Finds a checkpoint's folder, checks that its save finished, and replaces it safely.

A local checkpoint is written beside its folder and then renamed. Saves to one folder take turns,
and the old checkpoint stays for as long as anyone reads it. A cloud storage bucket has neither
renames nor locks, so a checkpoint there is written in place.
"""

import contextlib
import fnmatch
import json
import os
import pathlib
import re
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

from etils import epath

from jzch._base import _files, _locks, _staging
from jzch._base._files import names_in

Folder: TypeAlias = Any  # A `pathlib.Path`, or an `epath.Path` in a bucket.

METADATA, STEP_METADATA, RECORDS = "_METADATA", "_CHECKPOINT_METADATA", "jzch_tiers"
_COMMITTED = "commit_success.txt"
_OWN = {METADATA, STEP_METADATA, RECORDS, _COMMITTED, "_sharding", "array_metadatas", "d"}
_UNFINISHED = re.compile(r"\.orbax-checkpoint-tmp|^\..*\.jzch-new")
_READERS: list[tuple[int, Folder]] = []  # The thread and the folder of each read in progress.


def folder_of(path: str | os.PathLike[str]) -> Folder:
    # One slash after the scheme is accepted, because `pathlib.Path` collapses a URL's two.
    if url := re.match(r"([a-zA-Z][\w+]+):/+(.*)", os.fspath(path)):
        if url[1] != "gs" or not url[2]:
            raise ValueError(
                f"jzch.checkpoint needs a path on a mounted file system or in gs://, not {path!r}."
            )
        return epath.Path(f"gs://{url[2]}")
    return pathlib.Path(path).expanduser().resolve()


def is_local(folder: Folder) -> bool:
    return isinstance(folder, pathlib.Path)


def kvstore(folder: Folder) -> dict[str, str]:
    """Returns TensorStore's spec for the key-value store in a folder."""
    if not str(folder).startswith("gs://"):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, path = f"{folder}/".removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": path}


def items_in(folder: Folder) -> dict[tuple[str, ...], Folder]:
    """Returns the folder of each saved tree, by the keys under which that tree appears.

    A checkpoint has one tree. A CheckpointManager's step may have several, one for each item.
    """
    names = names_in(folder)
    if not any(map(_is_own, names)):
        if any(names_in(folder / name) & {METADATA, STEP_METADATA} for name in names):
            raise ValueError(
                f"{folder} holds checkpoints, but is none. Pass the path that was given to save, "
                "or the folder of one step of a CheckpointManager."
            )
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if not is_committed(folder):
        raise ValueError(f"{folder} is a save that never finished. Use an earlier checkpoint.")
    items: dict[tuple[str, ...], Folder] = {(): folder}
    if not _has_arrays({name for name in names if not (folder / name / METADATA).exists()}):
        items = {(n,): folder / n for n in sorted(names) if _has_arrays(names_in(folder / n))}
    for item in items.values() or [folder]:
        if not (item / METADATA).exists():
            raise unreadable(item, METADATA, "it is not there")
    return {(): folder / "default"} if list(items) == [("default",)] else items


def unreadable(folder: Folder, what: str, cause: str) -> ValueError:
    return ValueError(
        f"Cannot read {what} of the checkpoint {folder}: a file is missing, cut short or corrupt. "
        f"Use an earlier checkpoint. Cause: {cause}"
    )


@contextlib.contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Keeps any save from replacing `latest(folder)` while the block runs."""
    while is_local(folder):
        found = latest(folder)
        before = _identity(found)
        with contextlib.ExitStack() as locks:
            with _locked(found / METADATA, shared=True):  # Queues behind any waiting save.
                locks.enter_context(_locked(found / STEP_METADATA, shared=True))
            if (latest(folder), _identity(found)) == (found, before):
                _READERS.append(reader := (threading.get_ident(), folder))
                locks.callback(_READERS.remove, reader)
                yield
                return
    yield


def latest(folder: Folder) -> Folder:
    """Returns the folder that holds the current checkpoint.

    An overwrite moves the old checkpoint aside, and then renames the new one. Between those two
    renames, or after a crash there, the result is the folder that was moved aside.
    """
    return _staging.current(folder) if is_local(folder) else folder


def check_name(folder: Folder) -> None:
    """Refuses a path that does not match itself as a glob, which is how Orbax finds its files."""
    if not fnmatch.fnmatchcase(str(folder), str(folder)):
        raise ValueError(
            f"Orbax cannot write to a path with square brackets, such as {folder}. Save elsewhere; "
            "a finished checkpoint can be moved there."
        )


def check_target(folder: Folder, overwrite: bool) -> None:
    folder = latest(folder)
    if _files.is_vacant(folder):
        return
    names = names_in(folder)
    others = sorted(name for name in names if not (_is_own(name) or _files.is_litter(name)))
    if not (names & {METADATA, STEP_METADATA}):
        raise FileExistsError(f"{folder} exists and is not a checkpoint. Save to another path.")
    if not is_local(folder) and _COMMITTED in names:
        raise FileExistsError(
            f"{folder} exists, and in a bucket it could not be replaced safely. Save each step to "
            "a path of its own, as a CheckpointManager does."
        )
    if not overwrite:
        raise FileExistsError(f"{folder} exists. Save to another path, or pass overwrite=True.")
    if others:
        raise FileExistsError(
            f"{folder} also holds {others}, which overwriting would delete. Move them, or save to "
            "another path."
        )


def staging(folder: Folder, number: int) -> Folder:
    """Returns the folder that a save writes to before it is published."""
    return _staging.folder_for(folder, number) if is_local(folder) else folder


def replacing(folder: Folder) -> contextlib.AbstractContextManager[_locks.Lock | None]:
    """Waits for any other save to this folder, and clears what killed saves left in its parent."""
    if (threading.get_ident(), folder) in _READERS:  # A signal handler may save during a restore.
        raise ValueError(f"{folder} is being restored by this thread, so it cannot be replaced.")
    return _staging.locked(folder, METADATA) if is_local(folder) else contextlib.nullcontext()


def sync(folder: Folder) -> None:
    if is_local(folder):
        _files.sync_tree(folder)


def publish(new: Folder, folder: Folder, lock: _locks.Lock | None) -> None:
    if lock is not None:  # In a bucket, the checkpoint was written in place.
        _staging.commit(new, folder, lock, _without_readers(latest(folder)))


@contextlib.contextmanager
def _without_readers(folder: pathlib.Path) -> Iterator[None]:
    """Locks readers out: the first lock stops new ones, and the second waits for current ones."""
    with _locked(folder / METADATA, shared=False), _locked(folder / STEP_METADATA, shared=False):
        yield


@contextlib.contextmanager
def _locked(path: pathlib.Path, *, shared: bool) -> Iterator[None]:
    """Where the file is missing or cannot be locked, checksums alone keep a reader safe."""
    with contextlib.ExitStack() as locks:
        with contextlib.suppress(OSError):
            lock = _locks.Flock(path, shared=shared, wait=True)
            locks.callback(lock.release)
        yield


def _identity(folder: pathlib.Path) -> tuple[int, int] | None:
    try:
        status = (folder / STEP_METADATA).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _is_own(name: str) -> bool:
    return name in _OWN or "ocdbt" in name


def _has_arrays(names: set[str]) -> bool:
    return any(map(_is_own, names - {STEP_METADATA, _COMMITTED}))


def is_committed(folder: Folder) -> bool:
    """Whether a save finished. `folder` is a checkpoint, a manager's step, or an item of a step."""
    is_item = not (folder / STEP_METADATA).exists() and (folder.parent / STEP_METADATA).exists()
    step = folder.parent if is_item else folder
    if _UNFINISHED.search(folder.name) or _UNFINISHED.search(step.name):
        return False
    if (marked := (step / _COMMITTED).exists()) or not is_local(folder):
        return bool(marked)
    try:
        return json.loads((step / STEP_METADATA).read_text())["commit_timestamp_nsecs"] is not None
    # The metadata does not say, but the folder has its final name.
    except (OSError, ValueError, LookupError, TypeError):
        return True
