"""How many ids a second does `jzch.ids` make?

The baseline is the obvious code for the same two words of each id, with no checks and no missing
values: a cast for integers, and a Python loop over xxhash for text.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import results
import xxhash
from workloads import ids_of

import jzch


def words(bits: Any) -> tuple[Any, Any]:
    bits = np.asarray(bits, np.uint64)
    return bits.astype(np.uint32), (bits >> np.uint64(32)).astype(np.uint32)


def hashed(texts: list[str]) -> tuple[Any, Any]:
    return words([xxhash.xxh3_64_intdigest(text.encode()) for text in texts])


def inputs(count: int) -> Iterator[tuple[str, Any, Callable[[Any], tuple[Any, Any]]]]:
    """Yield each input's name, its values and its baseline."""
    integers = ids_of(np.arange(count))
    texts = [f"user_{value % 16**8:08x}" for value in integers.tolist()]
    yield "integers, list", integers.tolist(), words
    yield "integers, NumPy", integers, words
    yield "text, list", texts, hashed
    yield "text, NumPy", np.array(texts), lambda values: hashed(values.tolist())
    if importlib.util.find_spec("pyarrow") is None:
        print("  Arrow is left out, because pyarrow is not installed.")
        return
    import pyarrow

    yield "integers, Arrow", pyarrow.array(integers), lambda values: words(values.to_numpy())
    yield "text, Arrow", pyarrow.array(texts), lambda values: hashed(values.to_pylist())


def timed(function: Callable[[Any], Any], values: Any) -> float:
    start = time.perf_counter()
    function(values)
    return time.perf_counter() - start


def measure(small: bool, turns: int) -> results.Result:
    count = 2**12 if small else 2**17
    print(work := f"jzch.ids on {count:,} integers of 63 bits, or strings of 13 characters")
    print(f"  {'million ids/s':17}{'jzch':>8}{'baseline':>10}")
    rows = {}
    for name, values, baseline in inputs(count):
        ids = jzch.ids(values)
        np.testing.assert_array_equal((ids.low, ids.high), baseline(values), err_msg=name)
        ours, theirs = np.transpose(
            [(timed(jzch.ids, values), timed(baseline, values)) for _ in range(turns)]
        )
        speed, rate, base = (
            results.ratio(theirs, ours),
            count / np.median(ours),
            count / np.median(theirs),
        )
        rows[name] = {"ids_per_second": rate, "baseline_ids_per_second": base, "speed": speed}
        against = f"{speed['ratio']:.2f}x the speed {results.spread(speed)}"
        print(f"  {name:17}{rate / 1e6:8.1f}{base / 1e6:10.1f}   {against}", flush=True)
    return {"work": work, "inputs": rows}
