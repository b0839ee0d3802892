"""Times `jzch.ids` and `jzch.bags` beside the release's, and `jzch.batch` beside a copy."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xxhash
from harness import results
from harness.processes import beside_release
from harness.workloads import ids_of

import jzch

BAG, CALLS = 16, 9
# The values, their container and the function; and the least speed to reach.
INPUTS = {
    "integers NumPy ids": 4.0,
    "integers NumPy bags": 4.0,
    "integers list ids": None,
    "integers Arrow ids": None,
    "text list ids": None,
    "text NumPy ids": None,
    "text Arrow ids": None,
}
COLUMNS, HALF_THE_SPEED = 26, 0.5
# The container of the columns, their examples, and the ids of an example: a number, or "jagged".
BATCHES = [
    *(f"{container} 65536 1" for container in ("NumPy", "Arrow", "pandas", "Polars")),
    *(f"NumPy 8192 {ids}" for ids in (1, 8, "jagged")),
]


@functools.cache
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


def seconds(name: str, count: int) -> float:
    return median_seconds(prepared(name, count))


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
    examples, jagged = int(number) // (64 if small else 1), each == "jagged"
    size, rng = examples * (8 if jagged else int(each)), np.random.default_rng(0)
    shape = (size,) if jagged or each == "1" else (examples, int(each))
    arrays = {f"C{n}": rng.integers(2**63, size=shape) for n in range(COLUMNS)}
    lengths = {
        column: rng.multinomial(size, rng.dirichlet(np.ones(examples)))
        for column in (arrays if jagged else ())
    }
    tables = {"Arrow": pyarrow.table, "pandas": pandas.DataFrame, "Polars": polars.DataFrame}
    table = tables.get(container, dict)(arrays)
    made = jzch.batch(table, lengths)
    for column, array in arrays.items():
        ids = made[column].values if jagged else made[column]
        np.testing.assert_array_equal(ids.to_numpy(np.int64), array, err_msg=name)

    def copy() -> Any:
        columns = arrays.values() if container == "NumPy" else (table[c].to_numpy() for c in arrays)
        return [array.copy() for array in (*columns, *lengths.values())]

    return functools.partial(jzch.batch, table, lengths), copy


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
    print(f"  {'median ms':22}{'jzch':>8}{'release':>10}")
    rows, speeds = {}, {}
    with beside_release() as call:
        for name, target in INPUTS.items():
            ours, theirs = call(turns, __name__, "seconds", name, count)
            speed = speeds[name] = results.ratio(theirs, ours) | {"target": target}
            row = rows[name] = {"jzch": np.median(ours) * 1e3, "release": np.median(theirs) * 1e3}
            against = f"{speed['ratio']:.2f}x {results.spread(speed)}{results.verdict(speed)}"
            print(f"  {name:22}{row['jzch']:8.3f}{row['release']:10.3f}   {against}", flush=True)
    return {"work": work, "ms": rows, "against_release": speeds} | measure_batches(small, turns)
