"""The stored format of a table's bookkeeping. It mirrors the headers in csrc/common."""

import enum
from typing import Any

import numpy as np

FORMAT = 1
MAGIC = np.uint32(0xC5EA1ED5)
GOLDEN = 0x9E3779B97F4A7C15

SLOT_WORDS = 4
BUCKET_WORDS = 16
BUCKET_ENTRIES = 12
HEAD_WORDS = 32
SKETCH_WORDS = 16
LAYOUT_WORDS = 12
SETTING_WORDS = 10  # Room for a rule's settings.
LINK_WORDS = 4
FROZEN_BUCKET_WORDS = 4
SCORE_BYTES = 8  # A slot's stamp and score, as a record has them.

HELD = np.uint32(1 << 31)
FRESH = np.uint32(1 << 30)  # Without HELD, it marks a cache's reserved row.
PINNED = np.uint32(1 << 29)
TOUCH_MASK = np.uint32((1 << 29) - 1)
ONE_TOUCH = 64
UNKNOWN_COUNT = 2  # This fraction of a count marks a row that was imported without its count.
LARGE_COUNT = np.uint32((1 << 28) + 1)  # LARGE_COUNT + 2n stands for 2**23 + n * LARGE_STEP.
LARGE_STEP = 16
SAME_CLOCK = 16
UNFETCHED_ID = np.uint32(1 << 31)  # In Head.FAULT: this write has an id that was not fetched.
MAX_SIGHTINGS = 255  # A sketch's counters saturate at this value.
MAX_TIME = 2**32 - 1
MAX_CREDIT = 16  # Adaptive eviction divides a row's idle time by its count, up to this.
UNCOUNTED = np.uint32(1 << 31)  # Added to Layout.SINCE once a table's counts are incomplete.
ONLY_WAITED = np.uint32(1 << 30)  # Set with UNCOUNTED if they lack only the wait for admission.
CHUNK = 256  # A long sum is made in chunks of this many terms.

MAX_RULES = 64
MAX_FEATURES = 1 << 16
MAX_STATE_WORDS = 4 * MAX_FEATURES
MAX_ROWS_ON_DEVICE = 2**31 - 2
MAX_BATCH = 2**31 - 2


class Slot(enum.IntEnum):
    LOW = 0
    HIGH = 1
    STAMP = 2
    SCORE = 3


class Head(enum.IntEnum):
    FORMAT = 0
    POSITION = 1
    USED = 2
    VACANT = 3
    HAND = 4
    CLOCK = 5
    VERSION = 6
    LINEAGE = 7
    FAULT = 8
    WANTED = 9
    PINNED = 10
    SIGHTINGS = 11
    QUOTA = 26
    TURN = 27
    TIER = 28
    TICKS_FROM = 29
    OPTIMIZERS = 30
    DIGEST = 31


# Lifetime counters take two words each, the low one first.
_FIRST_COUNTER = 12
COUNTERS = ("hits", "misses", "inserted", "evicted", "dropped", "removed", "waiting")
COUNTER_WORDS = slice(_FIRST_COUNTER, _FIRST_COUNTER + 2 * len(COUNTERS))


class Layout(enum.IntEnum):
    SEGMENTS = 0
    FIRST = 1
    RUN = 2
    STRIDE = 3
    SEED_LOW = 4
    SEED_HIGH = 5
    INIT = 6
    INIT_OFFSET = 7
    INIT_SCALE = 8
    NAME = 9
    MAGIC = 10
    SINCE = 11


SEED_WORDS = slice(Layout.SEED_LOW, Layout.SEED_HIGH + 1)


class FrozenLayout(enum.IntEnum):
    """The words of `layout` that have another meaning in a frozen table."""

    BUCKETS = 0
    FIRST = 1
    SHARDS = 2
    SHARD = 3
    CODING = 11


class Storage(enum.IntEnum):
    """How a frozen table keeps a vector's elements."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4


def has_magic(layouts: Any) -> Any:
    """Whether a row of `layout` has an intact magic number, or none, as `HasMagic` in C++.

    A cast to a float, which ruins a table's ids, also changes the magic number.
    """
    return (layouts[0, Layout.MAGIC] == MAGIC) | (layouts[0, Layout.MAGIC] == 0)


def has_fault(heads: Any, layouts: Any) -> Any:
    """Whether every read of a device's segments gives NaN, as `FaultOf` in C++."""
    is_sound = has_magic(layouts) & (heads[0, Head.FORMAT] == FORMAT)
    return ~is_sound | (heads[0, Head.FAULT] & ~UNFETCHED_ID != 0)


def learns(layouts: Any) -> Any:
    """Whether the last row of each segment has its table's learned vector, as `Learns` in C++."""
    return layouts[0, Layout.INIT] == int(Distribution.LEARNED)


def plain_layout(table_count: int, segments: int) -> Any:
    """Returns a row of `layout` whose tables each have `segments` segments, interleaved.

    It has no seeds. It serves to merge a batch's ids where there is no real table.
    """
    layout = np.zeros((table_count, LAYOUT_WORDS), np.uint32)
    layout[:, : Layout.STRIDE + 1] = [
        (segments, first, 1, table_count) for first in range(table_count)
    ]
    return layout


def tables_at(layouts: Any, positions: Any) -> Any:
    """Returns the table that owns the segment at each uint32 position, as `TableOf` in C++.

    `layouts` is one row of `layout`. The arrays may be NumPy's or JAX's.
    """
    return has_segments(layouts, positions).argmax(axis=1).astype(np.int32)


def has_segments(layouts: Any, positions: Any) -> Any:
    """Returns bool [positions, tables]: which table owns each segment, as `HasSegment` in C++."""
    segments, first, run, stride = layouts[:, : Layout.STRIDE + 1].T[:, None]
    lane, offset = divmod(positions[:, None] - first, stride)
    return (positions[:, None] >= first) & (offset < run) & (lane * run + offset < segments)


class Link(enum.IntEnum):
    VERSION = 0
    LINEAGE = 1
    RULE = 2
    STEP = 3


class Operation(enum.IntEnum):
    """What a write does to each distinct id. csrc/common/calls.h describes each."""

    UPDATE = 0
    ADMIT = 1
    TRAIN = 2
    PREPARE = 3
    ASSIGN = 4
    ERASE = 5
    PUT = 6
    AUDIT = 7

    @property
    def is_update(self) -> bool:
        """Whether it is an optimizer's step, or a part of one."""
        return self <= Operation.PREPARE

    @property
    def applies_rule(self) -> bool:
        return self in (Operation.UPDATE, Operation.TRAIN)

    @property
    def only_trains(self) -> bool:
        """Whether it only trains rows, because an `ADMIT` has done the step's bookkeeping."""
        return self in (Operation.TRAIN, Operation.PREPARE)


class Form(enum.IntEnum):
    """Which arrays a feature's entries are in. csrc/common/features.h describes each."""

    FLAT = 0
    ARRAYS = 1
    ROWS = 2


class Combiner(enum.IntEnum):
    SUM = 0
    MEAN = 1
    SQRTN = 2


class Removal(enum.IntEnum):
    ERASE = 0
    SPILL = 1
    PRUNE = 2


class Phase(enum.IntFlag):
    MARK = 1
    EVICT = 2
    APPLY = 4
    FINISH = 8
    COUNT = 16
    AUDIT = 32
    ALL = MARK | EVICT | APPLY | COUNT | FINISH | AUDIT


class Policy(enum.IntEnum):
    KEEP = 0
    LRU = 1
    LFU = 2
    TTL = 3
    ADAPTIVE = 4


class AdmissionKind(enum.IntEnum):
    """How ids are admitted."""

    ALL = 0
    AFTER = 1
    BY_CHANCE = 2


class Distribution(enum.IntEnum):
    ZEROS = 0
    NORMAL = 1
    UNIFORM = 2
    LEARNED = 3


class Fault(enum.IntEnum):
    """Why a call was refused."""

    CORRUPT = 1
    WRONG_STATE = 2
    WRONG_RULE = 3
    LOST_COUNT = 4
    BAD_DECAY = 5
    BAD_RATE = 6
    NOT_FETCHED = 7
    ONLY_CACHE = 8
    INCOMPLETE = 9
    BAD_TIME = 10
    BAD_VECTOR = 11
    NO_COUNTS = 12
    MISPLACED = 13
