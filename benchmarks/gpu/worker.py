"""Measures one contender of the GPU benchmark, and prints each result as a line of JSON.

Each has a process of its own, so that it has all the device's memory and imports only its library.
The profiler has one too, so that it can neither slow nor lose another figure.
"""

import gc
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

from gpu.peers import embedding_bag, plain_jax
from gpu.workload import FULL, SMALL, Workload

Measure = Callable[[str], Any]


def emit(key: str, value: Any) -> None:
    print(json.dumps([key, value]), flush=True)


def seconds(work: Workload, call: Callable[[int], Any], wait: Callable[[Any], Any]) -> float:
    """The median time of a call. A round queues one for each batch, then waits for the last."""
    times, calls = [], work.batch_count
    for first in range(0, (1 + work.rounds) * calls, calls):  # The first round warms up.
        start = time.perf_counter()
        for number in range(first, first + calls):
            result = call(number)
        wait(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def start_jzch(work: Workload) -> Measure:
    import jax

    from gpu.cases import PREPARE, check_no_fault

    device = jax.devices()[0]
    if work is FULL and device.platform != "gpu":
        sys.exit("JAX's default device is not a GPU. Only --small runs on the CPU.")
    emit("device", f"{device.device_kind}, jax {jax.__version__}")
    source = jax.random.uniform(jax.random.key(0), (2 * work.ids, work.features))
    copy = jax.jit(jax.numpy.copy)
    each_copy = seconds(work, lambda _: copy(source), jax.block_until_ready)
    emit("bandwidth", 2 * source.nbytes / each_copy)
    emit("distinct", work.distinct)
    emit("bytes", work.least_bytes())

    def measure(case: str) -> float:
        call = PREPARE[case](work)
        result = seconds(work, call, jax.block_until_ready)
        check_no_fault(call)
        return result

    return measure


def start_profiler(work: Workload) -> Measure:
    from gpu.cases import PREPARE
    from gpu.profiler import kernel_times

    return lambda case: kernel_times(PREPARE[case](work), work.batch_count)


def start_jax(work: Workload) -> Measure:
    import jax

    return lambda case: seconds(work, plain_jax(work, case), jax.block_until_ready)


def start_portable(work: Workload) -> Measure:
    """jzch's JAX backend."""
    os.environ["JZCH_BACKEND"] = "jax"
    return start_jzch(work)


def start_torch(work: Workload) -> Measure:
    import torch

    device = "cuda" if work is FULL or torch.cuda.is_available() else "cpu"
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    emit("device", f"torch {torch.__version__} on {device}")
    return lambda case: seconds(work, embedding_bag(work, case, device), lambda _: wait())


START = {
    "jzch": start_jzch,
    "profiler": start_profiler,
    "jax": start_jax,
    "portable": start_portable,
    "torch": start_torch,
}


def main(contender: str, size: str, *cases: str) -> None:
    measure = START[contender](SMALL if size == "small" else FULL)
    for case in cases:
        try:
            emit(case, measure(case))
        except Exception as error:  # The other cases may still work.
            traceback.print_exc()
            emit("error", f"{case}: {type(error).__name__}: {' '.join(str(error).split()):.160}")
        gc.collect()  # The next case needs this one's device memory.


if __name__ == "__main__":
    main(*sys.argv[1:])
