"""How many segments, rows and index buckets a capacity needs."""

import functools
import math
from collections.abc import Sequence

from jzch._base._format import BUCKET_ENTRIES

# The chance that a table must evict or drop before it holds `capacity` ids.
_FAILURE_CHANCE = 1e-5


def default_segments(capacity: int) -> int:
    """Returns a power of two near sqrt(capacity) / 16, and at least 8.

    More segments give more parallelism and more ways to shard; larger ones need fewer spare rows.
    """
    return 1 << max(3, (capacity - 1).bit_length() // 2 - 4)


def segment_rows(capacity: int, segments: int) -> int:
    """Returns the rows each segment needs so that `capacity` ids almost surely overflow none.

    This solves Bernstein's bound on a binomial tail, with a union bound over the segments.
    """
    mean = capacity / segments
    log_odds = math.log(segments / _FAILURE_CHANCE)
    spare = log_odds / 3 + math.sqrt(log_odds**2 / 9 + 2 * log_odds * mean)
    return min(capacity, math.ceil(mean + spare))


@functools.cache
def segment_buckets(rows: int) -> int:
    """Returns the number of buckets in a segment's index, which has 1.5 entries for each row.

    The number is prime, so that a probe sequence reaches every bucket.
    """
    buckets = max(2, -(-3 * rows // (2 * BUCKET_ENTRIES)))
    while any(buckets % divisor == 0 for divisor in range(2, math.isqrt(buckets) + 1)):
        buckets += 1
    return buckets


def stack_segments(capacities: Sequence[int], fixed: Sequence[int | None]) -> list[int]:
    """Returns the number of segments of each table in a stack. A `fixed` number is kept.

    Every segment has as many rows as the fullest one needs. To keep them equally full, each table
    gets a multiple of 8 segments in proportion to its capacity. Several totals are tried, and the
    one that wastes least is chosen.
    """
    if len(capacities) == 1:
        return [fixed[0] or default_segments(capacities[0])]
    total = sum(capacities)

    def at_grain(segments: int) -> list[int]:
        pairs = zip(capacities, fixed, strict=True)
        return [given or 8 * -(-capacity * segments // (8 * total)) for capacity, given in pairs]

    def cost(counts: Sequence[int]) -> int:
        # The cost is counted in rows. Besides its rows, a segment costs a head, a copy of the
        # layout, and some time in each step.
        return sum(counts) * (stack_rows(capacities, counts) + 64 + len(counts))

    return min((at_grain(default_segments(total) << k) for k in range(8)), key=cost)


def stack_rows(capacities: Sequence[int], segments: Sequence[int]) -> int:
    return max(map(segment_rows, capacities, segments))
