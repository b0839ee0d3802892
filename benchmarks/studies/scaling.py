"""Does a step's time, or its memory, follow anything but the batch?

The ids are uniform, so that a larger table has no more repeats in a batch to profit from. The width
is 16, so that the large table takes about 4 GB. The temporaries are those that XLA plans. "Beyond
it" is the peak resident memory of some steps, less the table, its optimizer state, the batches and
an idle JAX; it includes the kernels' scratch space and what compiling has left.
"""

from contextlib import ExitStack
from dataclasses import asdict, replace

import numpy as np
from harness import results
from harness.processes import Worker, ask_all
from harness.race import batches, take_turns
from harness.workloads import Tables, Workload

STEPS = 4


def measure(small: bool, turns: int) -> results.Result:
    tables, workload = Tables(widths=(16,)), Workload(zipf=0.0, batch_count=8)
    if small:
        tables, workload = tables.small(), workload.small()
    print(work := f"{tables}; {workload}", flush=True)
    variants = {
        "base": (tables, workload),
        "10x batch": (tables, replace(workload, bags=10 * workload.bags)),
        "10x capacity": (replace(tables, capacities=(10 * tables.capacities[0],)), workload),
    }
    with ExitStack() as stack:
        workers = {name: Worker("jzch", held, stack) for name, (held, _) in variants.items()}
        for name, (_, traffic) in variants.items():
            workers[name].ask("prepare", asdict(traffic))
        stream = batches(STEPS, workload.batch_count)
        ask_all(list(workers.values()), "run", next(stream))
        replies = take_turns(workers, stream, turns)
        memory = {name: worker.ask("memory") for name, worker in workers.items()}

    print(f"  {'':14}{'median ms':>10}{'table MB':>10}{'temporaries MB':>17}{'MB beyond it':>17}")
    seconds = {name: [turn["seconds"] for turn in each] for name, each in replies.items()}
    rows = {}
    for name in variants:
        time = results.ratio(np.median(seconds[name], axis=1), np.median(seconds["base"], axis=1))
        rows[name] = results.timing(seconds[name]) | {"time": time, "bytes": memory[name]}
        table, temporaries, beyond = (
            memory[name].get(key, np.nan) / 1e6 for key in ("table", "temporaries", "resident")
        )
        against = (
            "" if name == "base" else f"   {time['ratio']:.2f}x the time {results.spread(time)}"
        )
        sizes = f"{table:10.0f}{temporaries:17.1f}{beyond:17.1f}"
        print(f"  {name:14}{rows[name]['ms']:10.2f}{sizes}{against}")
    return {"work": work, "variants": rows}
