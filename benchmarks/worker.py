"""Hold one contender's table, and answer the requests of run.py: a line of JSON for a line."""

import importlib
import json
import os
import sys
import time

import numpy as np
from workloads import Contender, Workload


def main() -> None:
    # Replies get the real standard output; whatever a library prints goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    name, settings = sys.argv[1:]
    module = importlib.import_module(f"contender_{name}")
    contender: Contender = module.Contender(Workload(**json.loads(settings)))
    print(json.dumps(contender.versions), file=replies, flush=True)

    for line in sys.stdin:
        request = json.loads(line)
        seconds, outputs, cpu = [], [], time.process_time()
        for batch in request["batches"]:
            start = time.perf_counter()
            pooled = contender.step(batch)
            seconds.append(time.perf_counter() - start)
            if request["save"]:
                outputs.append(np.asarray(pooled).copy())
        reply = {"seconds": seconds, "cores": (time.process_time() - cpu) / sum(seconds)}
        if request["save"]:
            np.save(request["save"], outputs)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
