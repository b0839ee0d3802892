"""RocksDB in a store's folder, kept usable through full disks, crashes and damaged files.

Every write goes to RocksDB's log, unsynced, so reopening the database loses nothing. The database
recovers from a failed write by reopening. Writes are numbered, so a truncated log is noticed.
"""

import contextlib
import ctypes
import errno
import itertools
import json
import os
import resource
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jzch.tiers._folder import CleanShutdown, Folder

_NOTES = b"\0"  # The key of the notes, which sorts before every record's key.
_MB = 1 << 20
_BUFFER_BYTES = 32 * _MB
_FILE_BYTES = 64 * _MB  # The target size of a file in the upper levels.
_LEVEL_BYTES = 512 * _MB  # The size of the first level.
_CACHE_BYTES = 64 * _MB
_OPEN_FILES = 4096  # The most files that RocksDB may keep open.
_READERS = 4
_KEYS_A_READER = 1024  # The fewest keys that are worth a reader thread.
_CAUSES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.EACCES, errno.EROFS)


def _rocksdict() -> Any:
    try:
        import rocksdict
    except ImportError as error:
        raise ImportError('DiskStore needs rocksdict: pip install "jzch[disk]"') from error
    return rocksdict


def _open_files() -> int:
    """RocksDB's limit on open files: at most half of the process's, to leave room for others."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _OPEN_FILES if limit == resource.RLIM_INFINITY else min(limit // 2, _OPEN_FILES)


def _options(rocks: Any) -> Any:
    table = rocks.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    table.set_block_size(1024)
    # Partitions of the index and filter always go through the block cache. Other index data stays
    # in memory with its open file. That is a small index of the partitions or, for an unpartitioned
    # file, megabytes that would thrash a shard of the block cache.
    table.set_index_type(rocks.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_cache_index_and_filter_blocks(False)
    table.set_index_block_restart_interval(8)
    table.set_block_cache(rocks.Cache(_CACHE_BYTES))
    options = rocks.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocks.DBCompressionType.none())
    options.set_write_buffer_size(_BUFFER_BYTES)
    options.set_max_write_buffer_number(3)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_max_bytes_for_level_base(_LEVEL_BYTES)
    options.set_max_open_files(_open_files())
    # The cache of open files has one shard, since several would each round their limit up.
    options.set_table_cache_num_shard_bits(0)
    # Opening a file again reads all its partitions, so a large store must have few files.
    options.set_target_file_size_base(_FILE_BYTES)
    options.set_target_file_size_multiplier(4)
    # Writes wait when compaction is far behind, and are never merely slowed.
    options.set_level_zero_slowdown_writes_trigger(16)
    options.set_level_zero_stop_writes_trigger(16)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(4 * _MB)
    return options


def _is_from_rocksdb(error: BaseException) -> bool:
    return type(error) is Exception or isinstance(error, OSError)


class Database:
    """A map from bytes to bytes, with JSON notes that are replaced atomically with each write."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._rocks = _rocksdict()
        self._lock = threading.RLock()
        self._db: Any = None
        self._writable = False
        self._writes = 0
        self.notes: dict[str, Any] = {}
        self.intact = False
        self.folder = Folder(path)
        try:
            self._start()
        except BaseException:
            self._shut()
            self.folder.release(self.folder.shutdown)
            raise

    def _start(self) -> None:
        shutdown = self.folder.shutdown
        self.intact = shutdown is not None
        if shutdown is not None and not shutdown.writes:  # The first write creates the database.
            return
        try:
            with self._using():
                # The fingerprint is taken first, since opening the database rewrites a file.
                touched = shutdown is not None and shutdown.fingerprint != self.folder.fingerprint()
                self._open_to_read()
                self._writes, self.notes = self._stored_notes()
                if touched:
                    self._verify()
                self.intact = shutdown is not None and shutdown.writes == self._writes
        except OSError as error:
            if self.intact and error.errno in _CAUSES:  # The fault is not in the files.
                raise
            self.intact = False

    def _stored_notes(self) -> tuple[int, dict[str, Any]]:
        writes, notes = json.loads(self._db.get(_NOTES) or "[0, {}]")
        return writes, notes

    def _verify(self) -> None:
        """Reads every record, which makes RocksDB verify its checksums."""
        with self._cursor() as cursor:
            cursor[0].seek_to_first()
            while cursor[0].valid():
                cursor[0].next()

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[list[Any]]:
        # An iterator keeps the database open, so no traceback may be left holding one.
        cursor = [self._db.iter()]
        try:
            yield cursor
            cursor[0].status()
        finally:
            cursor.clear()

    def _open(self, *, write: bool, create: bool = False) -> None:
        self._shut()
        options = _options(self._rocks)
        options.create_if_missing(create)
        access = self._rocks.AccessType
        self._db = self._rocks.Rdict(
            str(self.folder.data),
            options,
            {"default": options},
            access.read_write() if write else access.read_only(False),
        )
        self._writable = write

    def _open_to_read(self) -> None:
        if self._db is None:
            self._open(write=False)

    def _open_to_write(self) -> None:
        if self._writable:
            return
        empty = self.intact and not self._writes
        if empty:  # An attempt to create the database may have failed half way.
            self._shut()
            self.folder.erase()
        self._open(write=True, create=empty)
        self.folder.sync()
        if self._stored_notes()[0] != self._writes:
            self._writable = False
            raise OSError("Corruption: the log does not end with the last write")

    def _shut(self) -> None:
        db, self._db, self._writable = self._db, None, False
        if db is not None:
            # Closing would wait for a flush, which may never find room. The log has every write.
            db.cancel_all_background(True)
            with contextlib.suppress(Exception):
                db.close()

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """Holds the lock so that `close` must wait, and turns RocksDB's errors into OSErrors."""
        with self._lock if self.folder.held else contextlib.nullcontext():
            if not self.folder.held:
                raise ValueError(
                    f"The DiskStore in {self.folder.path} is closed, or belongs to the process "
                    "that this one was forked from. Open it again with DiskStore(path)."
                )
            try:
                yield
            except Exception as error:
                if not _is_from_rocksdb(error):
                    raise
                raise self._explain(error) from None

    def _explain(self, error: Exception) -> OSError:
        path = self.folder.path
        if "Corruption" in str(error) or not self.intact:
            self.intact = False
            advice = "Restore a checkpoint into it, or use a new folder."
            return OSError(errno.EIO, f"The DiskStore in {path} is damaged ({error}). {advice}")
        code = next((code for code in _CAUSES if os.strerror(code) in str(error)), errno.EIO)
        return OSError(
            code,
            f"The DiskStore in {path} failed ({error}). It still holds all that was written "
            "before. Make room on its disk, or mend the fault, and try again.",
        )

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with self._using():
            if not self._writes and self.intact:
                return [None] * len(keys)
            self._open_to_read()
            readers = min(len(keys) // _KEYS_A_READER, _READERS)
            if readers < 2:
                return self._db.get(keys)
            # One call reads one block at a time, without the GIL, but a disk can serve several.
            each = -(-len(keys) // readers)
            parts = [keys[start : start + each] for start in range(0, len(keys), each)]
            with ThreadPoolExecutor(readers) as pool:
                return list(itertools.chain.from_iterable(pool.map(self._db.get, parts)))

    def between(self, start: bytes, stop: bytes, limit: int) -> tuple[list[bytes], list[bytes]]:
        """The first `limit` keys from `start` up to but excluding `stop`, and their values."""
        keys: list[bytes] = []
        values: list[bytes] = []
        with self._using():
            if not self._writes and self.intact:
                return keys, values
            self._open_to_read()
            with self._cursor() as cursor:
                cursor[0].seek(start)
                while len(keys) < limit and cursor[0].valid() and (key := cursor[0].key()) < stop:
                    keys.append(key)
                    values.append(cursor[0].value())
                    cursor[0].next()
        return keys, values

    def write(self, fill: Callable[[Any], None], notes: dict[str, Any]) -> None:
        """Writes the notes and what `fill` puts in a WriteBatch, all or nothing."""
        with self._using():
            text = json.dumps([self._writes + 1, notes]).encode()
            options = self._rocks.WriteOptions()
            # On a full disk, RocksDB's own wait for compaction would never end.
            options.no_slowdown = True
            self._open_to_write()
            options.sync = notes.get("run") != self._stored_notes()[1].get("run")
            try:
                while not self._try_write(fill, text, options):
                    time.sleep(0.05)
                self._writes, self.notes = json.loads(text)
            except BaseException as error:
                self._writable = not _is_from_rocksdb(error)
                # An interrupt may have come just after the write.
                self._writes, self.notes = self._stored_notes()
                raise

    def _try_write(self, fill: Callable[[Any], None], notes: bytes, options: Any) -> bool:
        """Returns False if the write must wait for a flush or a compaction."""
        if self._db.property_int_value("rocksdb.background-errors"):
            # An empty write raises the background error, unless a compaction ran out of room.
            self._commit(self._rocks.WriteBatch(raw_mode=True), options)
            free = shutil.disk_usage(self.folder.path).free
            raise OSError(f"{os.strerror(errno.ENOSPC)} for compaction: {free:,} bytes are free")
        if self._db.property_int_value("rocksdb.is-write-stopped"):
            return False
        batch = self._rocks.WriteBatch(raw_mode=True)
        fill(batch)
        batch.put(_NOTES, notes)
        return self._commit(batch, options)

    def _commit(self, batch: Any, options: Any) -> bool:
        try:
            self._db.write(batch, options)
        except Exception as error:
            if "Write stall" in str(error):
                return False
            raise
        return True

    def clear(self) -> None:
        with self._using():
            self._shut()
            self.intact = False
            self.folder.erase()
            self._writes, self.notes, self.intact = 0, {}, True

    def close(self) -> None:
        if not self.folder.held:
            if self._db is not None:
                # This is a forked child, where freeing the database would write to its files.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._db))
            return
        with self._lock:
            self._shut()
            shutdown = (
                CleanShutdown(self._writes, self.folder.fingerprint()) if self.intact else None
            )
            self.folder.release(shutdown)
