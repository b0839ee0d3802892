"""How many segments, rows and index buckets a capacity needs."""

import functools
import math

# The chance that a table must evict or drop before it holds `capacity` ids.
_FAILURE_CHANCE = 1e-5


def default_segments(capacity: int) -> int:
    """A power of two near sqrt(capacity) / 16, and at least 8.

    More segments give more parallelism and more ways to shard; larger ones need fewer spare rows.
    """
    return 1 << max(3, (capacity - 1).bit_length() // 2 - 4)


def segment_rows(capacity: int, segments: int) -> int:
    """Rows a segment, such that `capacity` hashed ids almost surely overflow none.

    This solves Bernstein's bound on a binomial tail, with a union bound over the segments.
    """
    mean = capacity / segments
    log_odds = math.log(segments / _FAILURE_CHANCE)
    spare = log_odds / 3 + math.sqrt(log_odds**2 / 9 + 2 * log_odds * mean)
    return min(capacity, math.ceil(mean + spare))


@functools.cache
def segment_buckets(rows: int) -> int:
    """A prime number of 12-entry buckets with 1.5 entries a row, so that probes reach them all."""
    buckets = max(2, -(-rows // 8))
    while any(buckets % divisor == 0 for divisor in range(2, math.isqrt(buckets) + 1)):
        buckets += 1
    return buckets
