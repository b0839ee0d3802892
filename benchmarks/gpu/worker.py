"""Measures one contender of the GPU benchmark, and prints each result as a line of JSON.

Each has a process of its own, so that it has all the device's memory and imports only its library.
"""

import argparse
import contextlib
import gc
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

from gpu import peers, profiler
from gpu.workload import PROFILED_CALLS, Workload

Measure = Callable[[str, Workload], None]
Wait = Callable[[Any], Any]


def emit(section: str, contender: str, key: str, value: Any) -> None:
    print(json.dumps([section, contender, key, value]), flush=True)


@contextlib.contextmanager
def reporting_errors(contender: str, case: str) -> Iterator[None]:
    """Reports a case's error and goes on, since the other cases may still work."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        message = " ".join(str(error).split())
        emit("errors", contender, case, f"{type(error).__name__}: {message:.160}")


def run(call: peers.Call, wait: Wait, first: int, count: int) -> None:
    for number in range(first, first + count):
        result = call(number)
    wait(result)


def seconds(work: Workload, call: peers.Call, wait: Wait) -> float:
    """The median time of a call. A round queues its calls, and then waits for the last."""
    times = []
    for first in range(0, work.timed_calls, work.calls):
        start = time.perf_counter()
        run(call, wait, first, work.calls)
        times.append((time.perf_counter() - start) / work.calls)
    return statistics.median(times[1:])


def kernels(work: Workload, call: peers.Call, wait: Wait, trace: Any) -> Any:
    """Profiles the calls that follow the timed ones."""
    launches = trace(partial(run, call, wait, work.timed_calls, PROFILED_CALLS))
    return profiler.summarize(launches, PROFILED_CALLS)


def preparation(case: str) -> Callable[[Workload], peers.Call]:
    """Returns the function that sets up and checks jzch's case, and gives the call to time."""
    from gpu import collection, dlrm, one_table, search, serving

    return {
        "dlrm": dlrm.training,
        **dict.fromkeys(["sgd", "host", "adagrad", "adagrad_bf16", "adam"], one_table.training),
        **dict.fromkeys(
            ["pooled_128_exchange", "mlperf_exchange"],
            partial(collection.training, step=collection.exchanging_step),
        ),
        "lookup": one_table.looking_up,
        "locate": one_table.locating,
        "freeze": serving.freezing,
        "refresh": serving.refreshing,
        "turnover": one_table.turnover,
        "top_k": partial(search.searching, queries=256),
        "top_k_one": partial(search.searching, queries=1),
        "captured": partial(one_table.training, compiler_options=one_table.CAPTURED),
        "uncaptured": partial(one_table.training, compiler_options=one_table.UNCAPTURED),
    }.get(case, collection.training)


def start_jzch(options: argparse.Namespace) -> Measure:
    import jax

    from gpu.steps import check_no_fault

    device, name, wait = jax.devices()[0], options.contender, jax.block_until_ready
    if not options.small and device.platform != "gpu":
        sys.exit("JAX's default device is not a GPU. Only --small runs on the CPU.")
    emit("about", name, "device", f"{device.device_kind}, jax {jax.__version__}")
    work = Workload.of("lookup", options.small, options.folder)
    source = jax.random.uniform(jax.random.key(0), (2 * work.model.examples, 128))
    copy = jax.jit(jax.numpy.copy)
    emit(
        "about", name, "bandwidth", 2 * source.nbytes / seconds(work, lambda _: copy(source), wait)
    )

    def measure(case: str, work: Workload) -> None:
        call = preparation(case)(work)
        result = seconds(work, call, wait)
        check_no_fault(call)
        emit("times", name, case, result)
        if name == "jzch" and case != "dlrm":
            emit("bytes", name, case, work.least_bytes(case))
        if options.profile:
            with reporting_errors("profiler", case):
                emit("kernels", name, case, kernels(work, call, wait, profiler.trace_jax))

    return measure


def start_portable(options: argparse.Namespace) -> Measure:
    """Starts the contender that is jzch on its JAX backend."""
    os.environ["JZCH_BACKEND"] = "jax"
    return start_jzch(options)


def start_jax(_: argparse.Namespace) -> Measure:
    import jax

    def measure(case: str, work: Workload) -> None:
        emit("times", "jax", case, seconds(work, peers.plain_jax(work), jax.block_until_ready))

    return measure


def torch_device(options: argparse.Namespace) -> tuple[str, Wait]:
    import torch

    device = "cuda" if not options.small or torch.cuda.is_available() else "cpu"
    emit("about", options.contender, "device", f"torch {torch.__version__} on {device}")
    return device, lambda _: torch.cuda.synchronize() if device == "cuda" else None


def start_torch(options: argparse.Namespace) -> Measure:
    device, wait = torch_device(options)

    def measure(case: str, work: Workload) -> None:
        emit("times", "torch", case, seconds(work, peers.embedding_bag(work, device), wait))

    return measure


def start_fbgemm(options: argparse.Namespace) -> Measure:
    """Starts FBGEMM, which is timed by its kernels, since its eager calls add time on the host."""
    device, wait = torch_device(options)
    import fbgemm_gpu

    emit("about", "fbgemm", "version", f"FBGEMM {fbgemm_gpu.__version__}")

    def measure(case: str, work: Workload) -> None:
        model = work.model
        if device == "cpu" and (model.rule == "adam" or model.output_dtype == "bfloat16"):
            return  # FBGEMM has Adam and bfloat16 output only on a GPU.
        call = peers.fbgemm(work, device)
        run(call, wait, 0, work.timed_calls)
        found = kernels(work, call, wait, partial(profiler.trace_torch, device=device))
        emit("times", "fbgemm", case, profiler.total(found, "seconds"))
        emit("kernels", "fbgemm", case, found)

    return measure


START = {
    "jzch": start_jzch,
    "fbgemm": start_fbgemm,
    "jax": start_jax,
    "portable": start_portable,
    "torch": start_torch,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=START)
    parser.add_argument("folder", type=Path, help="for the batches that the contenders share")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args(arguments)
    measure = START[options.contender](options)
    for case in options.cases:
        with reporting_errors(options.contender, case):
            measure(case, Workload.of(case, options.small, options.folder))
        gc.collect()  # The next case needs this one's device memory.


if __name__ == "__main__":
    main()
