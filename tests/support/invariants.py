"""Checks a table's arrays against the format in csrc/common: layout.h, hash.h and index.h.

It restates the format in NumPy, and shares no code with jzch.
"""

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
HELD, PINNED = 1 << 31, 1 << 29
HEAD = {"position": 1, "used": 2, "vacant": 3, "hand": 4, "clock": 5, "fault": 8}


def mix(x):
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def scale(words, size):
    return ((words & 0xFFFFFFFF) * np.uint64(size) >> 32).astype(np.int64)


def hash_of(table, keys):
    seed = np.asarray(table.layout).ravel()[4:6].copy().view(np.uint64)
    return mix(np.array(keys, np.uint64) ^ mix(seed + GOLDEN))


def segment_of(table, keys):
    """The segment that each id belongs in, held or not."""
    return scale(hash_of(table, keys) >> 32, table.segments)


def check_invariants(table):
    arrays = (np.asarray(x) for x in (table.heads, table.slots, table.index, table.free))
    for segment, (words, slots, index, free) in enumerate(zip(*arrays, strict=True)):
        head = {name: int(words[place]) for name, place in HEAD.items()}
        assert (head["position"], head["fault"]) == (segment, 0)
        rows = np.flatnonzero(slots[:, 3] & HELD)
        keys = slots[rows, :2].copy().view(np.uint64).ravel()
        assert len(np.unique(keys)) == len(keys), "an id has two rows"
        assert np.all(segment_of(table, keys) == segment), "an id is in the wrong segment"
        check_rows(head, slots, free, rows)
        check_index(index, rows, hash_of(table, keys))


def check_rows(head, slots, free, rows):
    """Every row that was ever given out is either held or on the free stack, once."""
    assert head["vacant"] <= head["used"] <= len(slots)
    assert head["hand"] < len(slots)
    given_out = np.sort(np.concatenate([rows, free[: head["vacant"]]]))
    np.testing.assert_array_equal(given_out, np.arange(head["used"]))
    assert not np.delete(slots, rows, axis=0).any(), "a vacant row's slot is not zero"
    assert not np.any(slots[:, 3] & PINNED), "a row is still pinned"
    assert np.all(slots[:, 2] <= head["clock"]), "a row is stamped in the future"


def index_entries(index):
    """Each entry's segment, row and tag, in order. On a GPU, entries race for their places."""
    tags = index[..., :3].copy().view(np.uint8)
    segments, buckets, places = np.nonzero(tags)
    entries = np.stack([segments, index[segments, buckets, 4 + places], tags[tags != 0]], axis=1)
    return entries[np.lexsort(entries.T[::-1])]


def check_index(index, rows, hashes):
    """Each held row has one entry, on its probe path, and the buckets count who passed them."""
    tags = index[:, :3].copy().view(np.uint8)
    buckets, places = np.nonzero(tags)
    order = np.argsort(index[buckets, 4 + places])
    buckets, places = buckets[order], places[order]
    np.testing.assert_array_equal(index[buckets, 4 + places], rows)
    np.testing.assert_array_equal(tags[buckets, places], np.maximum(hashes >> 32 & 0xFF, 1))

    size = len(index)
    at, stride = scale(hashes, size), 1 + scale(hashes * GOLDEN >> 32, size - 1)
    passed = np.zeros(size, np.int64)
    for _ in range(size):
        moving = at != buckets
        if not moving.any():
            break
        np.add.at(passed, at[moving], 1)
        at[moving] = (at + stride)[moving] % size
    np.testing.assert_array_equal(at, buckets)
    np.testing.assert_array_equal(index[:, 3], passed)
