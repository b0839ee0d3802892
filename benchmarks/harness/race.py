"""Checks that the contenders of a case agree, and then times them in turns."""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from harness import results
from harness.cases import Case
from harness.processes import Worker, ask_all
from harness.workloads import CHECKED, POPULAR, Floats

TOLERANCE = 1e-4  # On outputs of about 0.1 to 1, which contenders sum in different orders.
FILLING_TURNS = 3  # Turns of new ids, which use up the rows that jzch has beyond its capacity.
PAUSE = 0.1  # Seconds. The last worker's threads spin for a while before they sleep.


def race(case: Case, workers: list[Worker], turns: int) -> results.Result:
    """Time `workers`, of which the first is jzch."""
    turns, workload = min(turns, case.most_turns or turns), case.workload
    if workload.new:  # No batch may come twice.
        count = POPULAR + 1 + (FILLING_TURNS + turns + 1) * case.steps
        workload = replace(workload, batch_count=count)
    stream = batches(case.steps, workload.batch_count, POPULAR + 1 if workload.new else 0)

    for worker in workers:  # In turn, since a peer may time its own settings.
        worker.ask("prepare", asdict(workload))
    verify(workers, workload.train)
    for _ in range(FILLING_TURNS if workload.new else 1):
        ask_all(workers, "run", next(stream))
    if workload.new:
        verify_eviction(workers)

    replies = take_turns({worker.name: worker for worker in workers}, stream, turns)
    # A peer that evicts now and then pays in those steps alone, which a median would leave out.
    result = results.compare(replies, case.peers, by_mean=bool(workload.new))
    timings = [result["timings"][worker.name] for worker in workers]
    for timing, versions in zip(timings, ask_all(workers, "versions"), strict=True):
        timing["versions"] = versions
    if workload.new:
        for timing, rate in zip(timings, ask_all(workers, "hit_rate", next(stream)), strict=True):
            timing["hit_rate"] = rate
    return result


def batches(steps: int, count: int, first: int = 0) -> Iterator[list[int]]:
    """Yield the batches of each turn."""
    for start in itertools.count(first, steps):
        yield [batch % count for batch in range(start, start + steps)]


def take_turns(
    workers: dict[str, Worker], stream: Iterator[list[int]], turns: int
) -> dict[str, list[Any]]:
    replies: dict[str, list[Any]] = {name: [] for name in workers}
    for turn, work in enumerate(itertools.islice(stream, turns)):
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE)
            replies[name].append(workers[name].ask("run", work))
    return replies


def verify(workers: list[Worker], trains: bool) -> None:
    """Exit unless all workers give the same outputs, large enough for a difference to show."""
    ours, *others = outputs(workers, CHECKED)
    signal = np.abs(ours[-1] - ours[0] if trains else ours).mean()
    what = "training moved the outputs by" if trains else "the outputs are about"
    if not signal > 100 * TOLERANCE:
        sys.exit(f"error: {what} {signal:.1e}, too little to compare.")
    for worker, theirs in zip(workers[1:], others, strict=True):
        # The floor has no optimizer. It checks its own scatter, so only its gather is compared.
        steps = 1 if trains and worker.name == "floor" else None
        difference = agreement(worker, ours[:steps], theirs[:steps])
        when = " before training" if steps else f"; {what} {signal:.1e}"
        print(f"  {worker.name} agrees to {difference:.1e}{when}")


def verify_eviction(workers: list[Worker]) -> None:
    """Exit unless every worker has evicted, and all agree on the vectors of popular ids."""
    for worker, count in zip(workers, ask_all(workers, "evicted"), strict=True):
        if not count:
            sys.exit(f"error: {worker.name} has evicted nothing, so its table is not full.")
        print(f"  {worker.name} evicted {count:,} ids while warming up")
    ours, *others = outputs(workers, [POPULAR])
    for worker, theirs in zip(workers[1:], others, strict=True):
        print(
            f"  {worker.name} still agrees to {agreement(worker, ours, theirs):.1e} on popular ids"
        )


def outputs(workers: list[Worker], work: Sequence[int]) -> list[Floats]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{worker.name}.npy" for worker in workers]
        for worker, path in zip(workers, paths, strict=True):
            worker.send("save", work, path)
        for worker in workers:
            worker.receive()
        return [np.load(path) for path in paths]


def agreement(worker: Worker, ours: Floats, theirs: Floats) -> float:
    difference = float(np.abs(theirs - ours).max()) if theirs.shape == ours.shape else np.inf
    if not difference <= TOLERANCE:
        sys.exit(f"error: {worker.name} differs from jzch by {difference:.1e}. It was not timed.")
    return difference
