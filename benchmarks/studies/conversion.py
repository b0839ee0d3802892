"""Times `jzch.ids` and `jzch.bags`, and `jzch.batch` beside a copy."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xxhash
from harness import results
from harness.workloads import ids_of

import jzch

BAG, CALLS = 16, 9
# The values, their container and the function.
INPUTS = [
    *(
        f"{kind} {container} ids"
        for kind in ("integers", "text")
        for container in ("list", "NumPy", "Arrow")
    ),
    *("integers NumPy bags", "text Arrow bags"),
]
COLUMNS, HALF_THE_SPEED = 26, 0.5
# The container of the columns, their examples, and the ids of an example: a number, or 8 on average
# as "jagged" values with their lengths, or as "lists".
BATCHES = [
    *(f"{container} 65536 1" for container in ("NumPy", "Arrow", "pandas", "Polars")),
    *(f"NumPy {examples} {ids}" for examples in (512, 8192) for ids in (1, 8, "jagged")),
    *(f"{container} 8192 {ids}" for container in ("Arrow", "Polars") for ids in (8, "lists")),
]


def prepared(name: str, count: int) -> Any:
    """The call to time, after a check of the ids that it makes."""
    import pyarrow

    kind, container, function = name.split()
    values = bits = ids_of(np.arange(count)).tolist()
    if kind == "text":
        values = [f"user_{value % 16**8:08x}" for value in values]
        bits = [xxhash.xxh3_64_intdigest(text.encode()) for text in values]
    values = {"list": list, "NumPy": np.array, "Arrow": pyarrow.array}[container](values)
    lengths = [np.full(count // BAG, BAG)] if function == "bags" else []
    call = functools.partial(getattr(jzch, function), values, *lengths)
    made = jzch.Ids(*jax.tree.leaves(call())[:3])
    np.testing.assert_array_equal(made.to_numpy(), np.array(bits, np.uint64), err_msg=name)
    return call


def median_seconds(call: Callable[[], Any]) -> float:
    marks = [time.perf_counter()]
    for _ in range(CALLS):
        call()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def batch_and_copy(name: str, small: bool) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The two calls to time, after a check of the batch's ids."""
    import pandas
    import polars
    import pyarrow

    container, number, each = name.split()
    examples, jagged = int(number) // (64 if small else 1), each in ("jagged", "lists")
    size, rng = examples * (8 if jagged else int(each)), np.random.default_rng(0)
    shape = (size,) if jagged or each == "1" else (examples, int(each))
    arrays = {f"C{n}": rng.integers(2**63, size=shape) for n in range(COLUMNS)}
    lengths = {
        column: rng.multinomial(size, rng.dirichlet(np.ones(examples)))
        for column in (arrays if jagged else ())
    }

    def in_arrow(column: str, array: np.ndarray) -> Any:
        if each == "lists":
            return pyarrow.LargeListArray.from_arrays(np.append(0, lengths[column].cumsum()), array)
        if array.ndim == 2:
            return pyarrow.FixedSizeListArray.from_arrays(array.ravel(), int(each))
        return array

    table: Any = pandas.DataFrame(arrays) if container == "pandas" else arrays
    if container in ("Arrow", "Polars"):
        table = pyarrow.table({column: in_arrow(column, array) for column, array in arrays.items()})
        table = polars.DataFrame(table) if container == "Polars" else table
    batch = functools.partial(jzch.batch, table, None if each == "lists" else lengths)
    made = batch()
    for column, array in arrays.items():
        ids = made[column].values if jagged else made[column]
        np.testing.assert_array_equal(ids.to_numpy(np.int64), array, err_msg=name)
    return batch, lambda: [array.copy() for array in (*arrays.values(), *lengths.values())]


def measure_batches(small: bool, turns: int) -> results.Result:
    print(f"  jzch.batch of {COLUMNS} int64 columns: their container, examples and ids an example")
    print(f"  {'median ms':22}{'jzch':>8}{'a copy':>10}")
    rows, speeds = {}, {}
    for name in BATCHES:
        calls = batch_and_copy(name, small)
        ours, copies = np.transpose([list(map(median_seconds, calls)) for _ in range(turns)])
        speed = speeds[name] = results.ratio(copies, ours) | {"target": HALF_THE_SPEED}
        row = rows[name] = {"jzch": np.median(ours) * 1e3, "copy": np.median(copies) * 1e3}
        against = f"{speed['ratio']:.2f}x {results.spread(speed)}{results.verdict(speed)}"
        print(f"  {name:22}{row['jzch']:8.3f}{row['copy']:10.3f}   {against}", flush=True)
    return {"batch_ms": rows, "against_copy": speeds}


def measure(small: bool, turns: int) -> results.Result:
    count = 2**12 if small else 2**17
    print(work := f"{count:,} integers of 63 bits, or strings of 13 characters; bags of {BAG}")
    rows = {}
    for name in INPUTS:
        call = prepared(name, count)
        rows[name] = np.median([median_seconds(call) for _ in range(turns)]) * 1e3
        print(f"  {name:22}{rows[name]:8.3f} ms", flush=True)
    return {"work": work, "ms": rows} | measure_batches(small, turns)
