"""Sorts a table's ids and vectors by id, with little memory beyond the result."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._base._format import Slot
from jzch._ops._rows import Rows
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys

Items = tuple[Keys, npt.NDArray[Any]]

_NUMBERS_IN_CACHE = 1 << 16


def gathered(
    slots: Words,
    places: Iterable[Numbers],
    vectors_at: Callable[[Numbers], npt.NDArray[Any]],
    features: int,
    dtype: Any,
) -> Items:
    """Returns the sorted ids and vectors of rows on the host, which can be read in any order.

    Args:
        slots: [rows, words], where each row starts with its id. Frozen records have this form too.
        places: The numbers of the wanted rows, in blocks.
    """
    every_id = slots[:, : Slot.STAMP].view(np.uint64)[:, 0]
    order = sorted_by_id(np.concatenate([np.zeros(0, np.int64), *places]), every_id)
    vectors = np.empty((len(order), features), dtype)
    ids = order.view(np.uint64)  # The ids overwrite the row numbers in place, to save memory.
    step = max(1, _NUMBERS_IN_CACHE // features)
    for first in range(0, len(order), step):
        block = slice(first, first + step)
        vectors[block] = vectors_at(order[block])
        ids[block] = every_id[order[block]]
    return ids, vectors


def streamed(
    read: Callable[[bool], Iterable[Rows]], table_index: int, features: int, dtype: Any
) -> Items:
    """Returns the sorted ids and vectors of one table of a stack whose rows come in blocks.

    `read(vectors)` streams held rows on the host. It is called twice, first for the ids alone.
    """

    def own(vectors: bool) -> Iterator[Rows]:
        for rows in read(vectors):
            mine = rows.table_ids == table_index
            yield rows if mine.all() else rows.pick(mine)

    ids = np.concatenate([np.zeros(0, np.uint64), *(rows.ids for rows in own(False))])
    ids.sort()
    vectors = np.empty((len(ids), features), dtype)
    # NumPy scatters a vector faster as one opaque element than as a row.
    vector = f"V{features * vectors.itemsize}"
    for rows in own(True):
        keys = rows.ids
        # Searching for the keys in sorted order keeps the search in the CPU's cache.
        order = sorted_by_id(np.arange(len(keys)), keys)
        places = np.empty(len(keys), np.intp)
        places[order] = np.searchsorted(ids, keys[order])
        vectors.view(vector).put(places, np.ascontiguousarray(rows.weights, dtype).view(vector))
    return ids, vectors


def sorted_by_id(places: Numbers, ids: Keys) -> Numbers:
    """Returns the places, sorted by `ids[places]`.

    It sorts words that have an id's leading bits and then its place, which is several times as fast
    as `argsort`. Only ids whose leading bits tie are compared in full.
    """
    if not len(places):
        return places
    words, place_bits = ids[places], int(places.max()).bit_length()
    words -= words.min()
    lost_bits = max(0, int(words.max()).bit_length() + place_bits - 64)
    words >>= lost_bits
    words <<= place_bits
    words |= places.view(np.uint64)
    words.sort()
    tied = np.zeros(len(words), bool)
    if lost_bits:
        tied[1:] = (words[1:] ^ words[:-1]) < 1 << place_bits
        tied[:-1] |= tied[1:]
    words &= (1 << place_bits) - 1
    order = words.view(np.int64)
    unsettled = order[tied]
    order[tied] = unsettled[np.argsort(ids[unsettled])]
    return order
