"""What databases and data frames give becomes the ids of the plain Python values."""

import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.harness import assert_same_bits

import jzch

NUMBERS, TEXTS = [2**53 + 1, None, -3, 0], ["a", None, "", "é"]
UUIDS = [uuid.UUID(int=2**100 + 256), uuid.UUID(int=0)]  # They end in zero bytes.
RAW = [each.bytes for each in UUIDS]


class Stream:
    """Another library's column."""

    def __init__(self, column):
        self.__column = column

    def __arrow_c_stream__(self, requested_schema=None):
        return self.__column.__arrow_c_stream__(requested_schema)


SAME = {
    "polars int64": (pl.Series(NUMBERS), NUMBERS),
    "polars int128": (pl.Series([2**63 + 1, None], dtype=pl.Int128), [2**63 + 1, None]),
    "polars decimal": (pl.Series(NUMBERS).cast(pl.Decimal(20, 2)), NUMBERS),
    "polars text": (pl.Series(TEXTS), TEXTS),
    "polars categories": (pl.Series(TEXTS, dtype=pl.Categorical), TEXTS),
    "polars enum": (pl.Series(["b", None], dtype=pl.Enum(["a", "b"])), ["b", None]),
    "polars bytes": (pl.Series([*RAW, None]), [*RAW, None]),
    "polars nulls": (pl.Series([None, None]), [None, None]),
    "polars frame": (pl.DataFrame({"n": NUMBERS, "t": TEXTS}), [*zip(NUMBERS, TEXTS, strict=True)]),
    "polars arrays": (
        pl.Series([[1, None], None], dtype=pl.Array(int, 2)),
        [[1, None], [None] * 2],
    ),
    "stream": (Stream(pa.chunked_array([NUMBERS[:1], NUMBERS[1:]])), NUMBERS),
    "stream of a table": (Stream(pa.table({"n": NUMBERS})), [[n] for n in NUMBERS]),
    "uuids": ([*UUIDS, None], [*RAW, None]),
    "uuids in pandas": (pd.Series(UUIDS), RAW),
    "uuids in arrow": (pa.array(RAW, pa.uuid()), RAW),
    "memoryview": (memoryview(RAW[0]), RAW[0]),
    "memoryviews": ([memoryview(raw).cast("c") for raw in RAW], RAW),
    "a buffer of numbers": (memoryview(np.array([2**40, 1])), [2**40, 1]),
    "a buffer of small numbers": (memoryview(np.array([2, 1], np.uint8)), [2, 1]),
    "voids": (np.array(RAW, "V16"), RAW),
    "decimals": ([Decimal(2**63 + 1), Decimal("NaN"), Decimal("-3.00")], [2**63 + 1, None, -3]),
    "decimals in arrow": (pa.array([Decimal(2**53 + 1), None]), [2**53 + 1, None]),
}


@pytest.mark.parametrize(("values", "plain"), SAME.values(), ids=SAME)
def test_the_same_ids_as_plain_values(values, plain):
    assert_same_bits(jzch.ids(values), jzch.ids(plain))


@pytest.mark.parametrize("column", [pl.Series, lambda rows: Stream(pa.chunked_array([rows]))])
def test_list_columns_make_bags(column):
    rows, weights = [NUMBERS, None, [], [7]], [[1.0, 2.0, 3.0, 4.0], None, [], [0.5]]
    made = jzch.bags(column(rows), weights=column(weights))
    assert_same_bits(made, jzch.bags(rows, weights=weights))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([Decimal("1.5")], "not a whole number"),
        ([Decimal("1e999999")], "does not fit in 64 bits"),
        ([Decimal("Infinity")], "does not fit in 64 bits"),
        (pl.Series([2**64], dtype=pl.Int128), "does not fit in 64 bits"),
        (pl.Series([[1], [2, 3]]), "pad_to"),
        (pl.Series([True]), "bool"),
        (pl.Series([2.0**53]), "2\\*\\*53"),
        (np.zeros(2, [("a", int), ("b", int)]), "cannot make an id"),
    ],
)
def test_what_is_no_id_is_refused(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jzch.ids(values)


@pytest.mark.slow
def test_polars_needs_no_pyarrow():
    script = (
        "import sys; sys.modules['pyarrow'] = None; import jzch, polars as pl; "
        "print(jzch.bags(pl.Series([[2**53 + 1, None], []])).values)"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.startswith(f"Ids([{2**53 + 1}, None]")


@pytest.mark.parametrize(
    "keys",
    [
        [b"a", b"bcd", b"", "é\x1f\n".encode()],
        [b"a", "aéé".encode()[:4]],
        [bytes(range(200, 216)), bytes(15) + b"\1"],
    ],
    ids=["text", "text cut in a character", "binary of full width"],
)
def test_an_s_array_gives_the_ids_of_its_bytes(keys):
    assert_same_bits(jzch.ids(np.array(keys)), jzch.ids(keys))


@pytest.mark.parametrize(
    "keys",
    [[b"\xc8" * 15 + b"\0"], RAW[:1], [b"\xff" * 16, b"a" * 15 + b"\0"], [b"\xff" * 16, RAW[1]]],
)
def test_zeros_that_end_binary_ids_in_an_s_array_are_refused(keys):
    array = np.array(keys, "S16")
    for make in (jzch.ids, lambda array: jzch.bags([array, array])):
        with pytest.raises(ValueError, match=r"view\('V16'\).*astype\(object\)"):
            make(array)
    assert_same_bits(jzch.ids(array.view("V16")), jzch.ids(keys))
    assert_same_bits(jzch.ids(array.astype(object)), jzch.ids([k.rstrip(b"\0") for k in keys]))
