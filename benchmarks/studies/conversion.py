"""How long do `jzch.ids` and `jzch.bags` take, beside the release's?"""

import functools
import time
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
    call, marks = prepared(name, count), [time.perf_counter()]
    for _ in range(CALLS):
        call()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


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
    return {"work": work, "ms": rows, "against_release": speeds}
