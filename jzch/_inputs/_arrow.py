"""Reads Arrow arrays, and undoes their encodings: dictionaries, run ends, extensions and views.

pyarrow's `take`, `fill_null` and `to_numpy` each fail on some of these encodings, or round their
integers.
"""

import functools
import importlib
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._base._format import MAX_BATCH
from jzch._inputs._limit import check_count
from jzch.ffi._id_arrays import TextLayout


def library() -> Any:
    """Returns the pyarrow module, or None if it is not installed."""
    try:
        return sys.modules.get("pyarrow") or importlib.import_module("pyarrow")
    except ImportError:
        return None


def required(user: str) -> Any:
    """Returns the pyarrow module, or raises an error that says how to install it for `user`."""
    if (arrow := library()) is None:
        raise ImportError(f"{user} needs pyarrow: pip install 'jzch[arrow]'")
    return arrow


def text_layout(kind: Any) -> TextLayout | None:
    """Returns the layout of an Arrow type of text or bytes, or None for any other type."""
    return _text_layouts().get(kind.id)


@functools.cache
def _text_layouts() -> dict[int, TextLayout]:
    arrow = sys.modules["pyarrow"]
    kinds = {
        TextLayout.OFFSETS: (arrow.string(), arrow.binary()),
        TextLayout.LARGE_OFFSETS: (arrow.large_string(), arrow.large_binary()),
        TextLayout.VIEWS: (arrow.string_view(), arrow.binary_view()),
        TextLayout.FIXED_WIDTH: (arrow.binary(1),),
    }
    return {kind.id: layout for layout, each in kinds.items() for kind in each}


def check_intact(array: Any) -> None:
    try:
        array.validate(full=True)
    except (ValueError, IndexError) as error:
        raise ValueError(f"This Arrow array of {array.type} is damaged: {error}") from None


def chunks_of(column: Any) -> list[Any]:
    """Returns a column's chunks, at least one, with extension arrays replaced by their storage."""
    arrow = sys.modules["pyarrow"]
    chunks = [column]
    if isinstance(column, arrow.ChunkedArray):
        chunks = column.chunks or [arrow.nulls(0, column.type)]
    while isinstance(chunks[0], arrow.ExtensionArray):
        chunks = [chunk.storage for chunk in chunks]
    return chunks


def integers_of(column: Any) -> npt.NDArray[Any] | None:
    """Converts a column of integers, or of fixed-size lists of them, to NumPy.

    Returns None if the column has another type, has a null, or is longer than a batch can be.
    """
    arrow, kind = sys.modules["pyarrow"], column.type
    if column.null_count or len(column) > MAX_BATCH:
        return None
    if arrow.types.is_integer(kind):
        return column.to_numpy()
    if not isinstance(kind, arrow.FixedSizeListType):
        return None
    chunks = [_fixed_items(chunk) for chunk in chunks_of(column)]
    items = integers_of(chunks[0] if len(chunks) == 1 else arrow.chunked_array(chunks))
    return None if items is None else items.reshape(len(column), kind.list_size, *items.shape[1:])


def is_coded(array: Any) -> bool:
    """Whether the array is dictionary or run-end encoded, so that its items index other values."""
    types = sys.modules["pyarrow"].types
    return bool(types.is_dictionary(array.type) or types.is_run_end_encoded(array.type))


def is_list(array: Any) -> bool:
    return hasattr(array, "value_lengths") and not sys.modules["pyarrow"].types.is_map(array.type)


def plain_type(kind: Any) -> Any:
    """Returns the type that a type's items have once they are decoded."""
    types = sys.modules["pyarrow"].types
    if hasattr(kind, "storage_type"):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    return kind


def has_lists(kind: Any) -> bool:
    """Whether a type's items, once decoded, are lists of no fixed length."""
    types, kind = sys.modules["pyarrow"].types, plain_type(kind)
    return hasattr(kind, "value_field") and not types.is_fixed_size_list(kind)


def codes_of(array: Any) -> tuple[npt.NDArray[np.int64], Any]:
    """Returns each item's index into a coded array's values (-1 for a null), and those values."""
    arrow = sys.modules["pyarrow"]
    is_dictionary = arrow.types.is_dictionary(array.type)
    # pyarrow's own readers do not check the offsets of text.
    if text_layout(array.type.value_type) is not None:
        check_intact(array.dictionary if is_dictionary else array.values)
    if is_dictionary:
        return array.indices.cast(arrow.int64()).fill_null(-1).to_numpy(), decoded(array.dictionary)
    ends = np.clip(array.run_ends.to_numpy().astype(np.int64) - array.offset, 0, len(array))
    return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0)), decoded(array.values)


def unpacked(lists: Any) -> tuple[Any, npt.NDArray[np.int64]] | None:
    """Returns the flat items and the lengths of a plain list array, straight from its offsets.

    Returns None for any other array, and for one that is empty, too long or has a null list.
    """
    arrow = sys.modules["pyarrow"]
    if type(lists) not in (arrow.ListArray, arrow.LargeListArray) or lists.null_count:
        return None
    if not 0 < len(lists) <= MAX_BATCH:
        return None
    offsets = lists.offsets.to_numpy().astype(np.int64, copy=False)
    return lists.values[offsets.item(0) : offsets.item(-1)], offsets[1:] - offsets[:-1]


def lengths_of(lists: Any) -> npt.NDArray[np.int64]:
    """Returns the length of each list in an array, which may be coded. A null list has length 0."""
    if parts := unpacked(lists):
        return parts[1]
    if is_coded(lists):
        codes, values = codes_of(lists)
        return np.append(lengths_of(values), 0)[codes]
    if not is_list(lists):
        return np.zeros(len(lists), np.int64)
    return lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def items_of(lists: Any) -> Any:
    """Returns the items of the lists that are not null, in order."""
    arrow, kind = sys.modules["pyarrow"], lists.type.value_type
    if parts := unpacked(lists):
        return parts[0]
    if arrow.types.is_fixed_size_list(lists.type) and not lists.null_count:
        return _fixed_items(lists)
    if arrow.types.is_primitive(kind) or kind in (arrow.string(), arrow.large_string()):
        return lists.flatten()
    # `flatten` cannot join some runs, and in older versions it loses the text of wrapped views.
    lengths = lengths_of(lists)
    if arrow.types.is_fixed_size_list(lists.type):
        starts = (lists.offset + np.arange(len(lists))) * lists.type.list_size
    else:
        starts = lists.offsets.to_numpy()[: len(lists)].astype(np.int64)
    check_count(count := int(lengths.sum()))
    places = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(count)
    first, end = (places.min(), places.max() + 1) if count else (0, 0)
    return decoded(lists.values[first:end]).take(places - first)


def taken(column: Any, places: npt.NDArray[np.int64]) -> Any:
    """Returns the items at these places of an array or a chunked array, in any encoding."""
    arrow, chunks = sys.modules["pyarrow"], chunks_of(column)
    if text_layout(chunks[0].type) is not None:  # `take` does not check the offsets of text.
        for chunk in chunks:
            check_intact(chunk.view(_as_bytes().get(chunk.type, chunk.type)))
    if len(chunks) > 1:
        return arrow.chunked_array(map(decoded, chunks)).take(places)
    return (chunks[0] if arrow.types.is_dictionary(chunks[0].type) else decoded(chunks[0])).take(
        places
    )


def _as_bytes() -> dict[Any, Any]:
    """Maps each type of text to that of its bytes, which are checked several times as fast."""
    arrow = sys.modules["pyarrow"]
    return {
        arrow.string(): arrow.binary(),
        arrow.large_string(): arrow.large_binary(),
        arrow.string_view(): arrow.binary_view(),
    }


def _fixed_items(lists: Any) -> Any:
    """Returns the items of an array of fixed-size lists, including those of its null lists."""
    size = lists.type.list_size
    return lists.values.slice(lists.offset * size, len(lists) * size)


def decoded(array: Any) -> Any:
    """Returns the same items with every encoding undone, also inside nested lists."""
    arrow = sys.modules["pyarrow"]
    check_count(len(array))
    (array,) = chunks_of(array)
    kind = array.type
    if is_coded(array):
        codes, values = codes_of(array)
        return values.take(arrow.array(codes, mask=codes < 0))
    if arrow.types.is_string_view(kind):
        return array.cast(arrow.large_string())
    if arrow.types.is_binary_view(kind):
        return array.cast(arrow.large_binary())
    if arrow.types.is_fixed_size_list(kind) and (size := kind.list_size):
        items = decoded(_fixed_items(array))
        return arrow.FixedSizeListArray.from_arrays(items, size, mask=array.is_null())
    if is_list(array) and not arrow.types.is_fixed_size_list(kind):
        offsets = np.append(0, np.cumsum(lengths_of(array)))
        check_count(offsets[-1])
        items = decoded(items_of(array))
        return arrow.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
    return array
