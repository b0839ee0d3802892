"""Hold one contender's tables, and answer requests: a line of JSON for a line."""

import importlib
import json
import os
import sys
import time
from typing import Any

import numpy as np

from harness.contender import Base
from harness.workloads import Tables, Workload


def run(contender: Base, batches: list[int]) -> dict[str, Any]:
    """Return the "seconds" of each step, and how many "cores" were busy on average."""
    seconds, cpu, began = [], time.process_time(), time.perf_counter()
    for batch in batches:
        start = time.perf_counter()
        contender.step(batch)
        seconds.append(time.perf_counter() - start)
    return {
        "seconds": seconds,
        "cores": (time.process_time() - cpu) / (time.perf_counter() - began),
    }


def save(contender: Base, batches: list[int], path: str) -> None:
    np.save(path, [contender.as_array(contender.step(batch)) for batch in batches])


def hit_rate(contender: Base, batches: list[int]) -> float:
    rates = []
    for batch in batches:
        rates.append(contender.hit_rate(batch))
        contender.step(batch)
    return float(np.mean(rates))


def from_json(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})


REQUESTS = {
    "versions": lambda contender: contender.versions(),
    "prepare": lambda contender, workload: contender.prepare(from_json(Workload, workload)),
    "run": run,
    "save": save,
    "hit_rate": hit_rate,
    "evicted": lambda contender: contender.evicted(),
    "memory": lambda contender: contender.memory(),
}


def main() -> None:
    # Replies get the real standard output; whatever a library prints goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    name, tables = sys.argv[1], from_json(Tables, json.loads(sys.argv[2]))
    module = importlib.import_module(f"contenders.{name}")
    contender = module.Contender(tables)
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        print(json.dumps(REQUESTS[request](contender, *arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
