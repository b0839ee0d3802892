"""Which ids a TorchRec table holds, and in which rows: a function for each kind of mapping."""

from typing import NamedTuple

import numpy as np

from jzch.interop import _buckets
from jzch.interop._lazy_tensor import Array, Entries

_NO_SORTED_ID = 2**63 - 1
_NO_IDENTITY = -1


class HeldIds(NamedTuple):
    """The held ids as int64, and for each its row, its count and the time of its last use.

    Attributes:
        counts, stamps: None if the table kept none.
        steps: How many steps the table was trained for, or 0 if its state does not say.
    """

    ids: Array
    rows: Array
    counts: Array | None = None
    stamps: Array | None = None
    steps: int = 0


def managed(entries: Entries, prefix: str, height: int) -> HeldIds:
    """Reads the held ids of a managed-collision module, whose weight has `height` rows."""
    if prefix + "_mch_sorted_raw_ids" in entries:
        return _in_order(_sorted(entries, prefix, height))
    if prefix + "_hash_zch_identities" in entries:
        return _in_order(_hashed(entries, prefix, height))
    raise ValueError(
        f"there is no _mch_sorted_raw_ids or _hash_zch_identities under {prefix[:-1]!r}, so its "
        "module is of a kind that jzch does not know."
    )


def key_value(entries: Entries, weight: str, height: int) -> HeldIds:
    """Reads the held ids of a key-value (virtual) table, which saves one row for each id."""
    ids = _column(entries, weight + "_id", height)
    bucket = weight.removesuffix("weight") + "bucket"
    if bucket in entries and (total := int(_column(entries, bucket).sum())) != height:
        raise ValueError(f"{bucket!r} counts {total:,} ids, but its weight has {height:,} rows.")
    return _in_order(HeldIds(ids, np.arange(height)))


def _sorted(entries: Entries, prefix: str, height: int) -> HeldIds:
    """Reads the held ids of an `MCHManagedCollisionModule`.

    Each shard has a row that all unmapped ids share. That row is paired with the shard's last id,
    which is empty, so it is left out.
    """
    ids = _column(entries, prefix + "_mch_sorted_raw_ids")
    rows = _column(entries, prefix + "_mch_remapped_ids_mapping")
    if len(ids) == len(rows) + 1 and ids[-1] == _NO_SORTED_ID:
        ids = ids[:-1]  # The earliest TorchRec versions append an id that only bounds the search.
    if len(ids) != len(rows):
        raise ValueError(f"it has {len(ids):,} sorted ids, but mappings for {len(rows):,}.")
    if (segments := prefix + "_output_segments_tensor") in entries:
        size = int(_column(entries, segments).max(initial=0))
        if (len(rows), height) != (size, size):
            raise ValueError(
                f"its module has {size:,} rows, but there are {len(rows):,} mappings and "
                f"{height:,} vectors. If these are one rank's, pass those of all the ranks."
            )
    elif (ids[1:] < ids[:-1]).any():
        raise ValueError(
            "its ids are not in one sorted run, and it has no _output_segments_tensor. So it was "
            "sharded by a TorchRec older than 1.0, whose ranks stored other ids than the raw ones."
        )
    # TorchRec before 1.0 could hash unmapped ids to further rows, so the weight may be longer.
    if len(rows) > height or ((rows < 0) | (rows >= height)).any():
        raise ValueError(
            f"its {len(rows):,} mappings go from {rows.min():,} to {rows.max():,}, but its weight "
            f"has {height:,} rows."
        )
    held = ids != _NO_SORTED_ID
    counts, stamps = (
        _column(entries, key, len(ids))[held] if key in entries else None
        for key in (prefix + "_mch_counts", prefix + "_mch_last_access_iter")
    )
    clock = prefix + "_current_iter_tensor"
    steps = int(_column(entries, clock, 1, "int32").max(initial=0)) if clock in entries else 0
    return HeldIds(ids[held], rows[held], counts, stamps, steps)


def _hashed(entries: Entries, prefix: str, height: int) -> HeldIds:
    """Reads the held ids of a `HashZchManagedCollisionModule`.

    The rows that the module reserves for opt-in have no identity, so they are left out.
    """
    key = prefix + "_hash_zch_identities"
    if entries[key]().dtype == "int32":
        raise ValueError("its identities are int32, which hold hashes of 64-bit ids, not the ids.")
    identities = _column(entries, key, height)
    rows = np.flatnonzero(identities != _NO_IDENTITY)
    ids, stamps, bucket_rows = identities[rows], None, None
    if (metadata := prefix + "_hash_zch_metadata") in entries and len(rows):
        hours = _column(entries, metadata, height, "int32")[rows]
        first = hours[hours >= 0].min(initial=2**31)  # -1 stands for no hour.
        stamps = np.maximum(hours - first + 1, 0)
    held = HeldIds(ids, rows, None, stamps)
    if (bucket := prefix + "_hash_zch_bucket") not in entries:
        if (repeated := _repeated(ids)).size:
            raise ValueError(
                f"it holds the id {repeated[0]} in several rows, and its buckets tell which one "
                f"TorchRec reads. Add {bucket!r} to the state, as np.array([[total_num_buckets]])."
            )
        return held
    buckets = int(_column(entries, bucket).max(initial=1))
    if _buckets.are_even(ids, rows, height, buckets):
        bucket_rows = height // buckets
    elif not _buckets.are_uneven(ids, buckets):
        raise ValueError(
            f"its identities do not lie in the {buckets:,} buckets as raw ids would. With "
            "inference_dispatch_div_train_world_size=True it stores only a part of each id. If "
            "they are raw, and lie in a single bucket to which output_segments gave more rows, "
            f"leave {bucket!r} out of the state."
        )
    return _without_stale_copies(held, bucket_rows)


def _without_stale_copies(held: HeldIds, bucket_rows: int | None) -> HeldIds:
    """Drops the duplicate rows of an id that TorchRec does not read.

    Under LRU, each occurrence of a new id in one batch can take a row of its own. TorchRec then
    reads the copy that its search meets first, so only that copy's hour of last use advances. Where
    neither the hours nor `bucket_rows` identify that copy, the duplicates stay.
    """
    copies = np.flatnonzero(np.isin(held.ids, _repeated(held.ids)))
    if not copies.size:
        return held
    ids, rows = held.ids[copies], held.rows[copies]
    ages = np.zeros_like(rows) if held.stamps is None else -held.stamps[copies]
    probes = _buckets.probe_lengths(ids, rows, bucket_rows) if bucket_rows else np.zeros_like(rows)
    order = np.lexsort([probes, ages, ids])
    best = order[np.searchsorted(ids[order], ids)]
    stale = copies[(ages != ages[best]) | (probes != probes[best])]
    stamps = None if held.stamps is None else np.delete(held.stamps, stale)
    return HeldIds(np.delete(held.ids, stale), np.delete(held.rows, stale), None, stamps)


def _repeated(ids: Array) -> Array:
    ranked = np.sort(ids)
    return ranked[1:][ranked[1:] == ranked[:-1]]


def _in_order(held: HeldIds) -> HeldIds:
    """Sorts the held ids by row, and raises if an id or a row occurs twice."""
    order = np.argsort(held.rows, kind="stable")
    ids, rows = held.ids[order], held.rows[order]
    if (shared := np.flatnonzero(rows[1:] == rows[:-1])).size:
        at = shared[0]
        raise ValueError(f"the ids {ids[at]} and {ids[at + 1]} both map to row {rows[at]}.")
    if (repeated := _repeated(ids)).size:
        raise ValueError(
            f"it holds the id {repeated[0]} in each of the rows {rows[ids == repeated[0]][:8]}, so "
            "that id has no one vector. Mark all but one of its entries as empty."
        )
    counts, stamps = (None if each is None else each[order] for each in (held.counts, held.stamps))
    return HeldIds(ids, rows, counts, stamps, held.steps)


def _column(entries: Entries, key: str, length: int | None = None, *others: str) -> Array:
    """Reads an entry with one integer per row as int64. `others` are further dtypes to accept."""
    if key not in entries:
        raise ValueError(f"the state lacks {key!r}.")
    stored = entries[key]()
    if stored.dtype not in ("int64", *others):
        raise ValueError(f"{key!r} has dtype {stored.dtype}, not int64.")
    length = stored.shape[0] if length is None else length
    if stored.shape not in ((length,), (length, 1)):
        raise ValueError(
            f"{key!r} has shape {stored.shape}, but needs one number for {length:,} rows."
        )
    return stored.read_all().reshape(length).astype(np.int64, copy=False)
