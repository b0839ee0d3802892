"""Where `HashZchManagedCollisionModule` puts an id: in which bucket, and in which row of it."""

import numpy as np

from jzch.interop._lazy_tensor import Array


def are_even(ids: Array, rows: Array, height: int, buckets: int) -> bool:
    """Whether `ids`, sorted by row, lie as raw ids would in buckets of equal size.

    TorchRec chooses an id's bucket either by the id's remainder or by the range that it is in.
    """
    if height % buckets:
        return False
    homes = rows // max(height // buckets, 1)
    if (ids % buckets == homes).all():
        return True
    starts = np.flatnonzero(np.diff(homes, prepend=-1))
    lowest, highest = np.minimum.reduceat(ids, starts), np.maximum.reduceat(ids, starts)
    return bool((highest[:-1] < lowest[1:]).all())


def are_uneven(ids: Array, buckets: int) -> bool:
    """Whether `ids`, sorted by row, lie as raw ids would in buckets of any sizes.

    A module may set the sizes of its buckets, but its state does not record them.
    """
    if (np.diff(ids % buckets) >= 0).all():
        return True
    # If buckets are chosen by range, all the ids before a bucket's start are below all those after
    # it. The ranges have equal length and cover every id, so only the first starts below `largest /
    # buckets`.
    before, after = np.maximum.accumulate(ids), np.minimum.accumulate(ids[::-1])[::-1]
    starts = after[1:][before[:-1] < after[1:]]
    return bool(after[0] >= 0 and (starts > before[-1] // buckets).any())


def probe_lengths(ids: Array, rows: Array, size: int) -> Array:
    """How many rows a search for each id passes before its row, in buckets of `size` rows."""
    return (rows - (_murmur3(ids) % np.uint64(size)).astype(np.int64)) % size


def _murmur3(ids: Array) -> Array:
    """FBGEMM's hash: MurmurHash3_x64_128 of the id and a zero word, with its halves xored."""

    def rotated(words: Array, bits: int) -> Array:
        return words << bits | words >> 64 - bits

    def mixed(words: Array) -> Array:
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            words = (words ^ words >> 33) * factor
        return words ^ words >> 33

    block = rotated(ids.astype(np.uint64) * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F
    low = rotated(block, 27) * 5 + 0x52DCE729
    high = (low * 5 + 0x38495AB5) ^ 16  # The input has 16 bytes.
    low = (low ^ 16) + high
    low, high = mixed(low), mixed(low + high)
    return (low + high) ^ (low + 2 * high)
