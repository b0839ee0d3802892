"""How long does a collection's step take to trace and to compile, as its features grow?

It is the step of the case `features`, with Criteo's sizes repeated. No table is allocated.
"""

import itertools
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from contenders.jzch_collection import Model
from harness import results
from harness.cases import CASES

PHASES = ("trace", "lower", "compile")
MOST_TURNS = 3


def phases(count: int) -> list[float]:
    """Return the seconds of each phase, with nothing kept from an earlier turn."""
    case = CASES["features"]
    capacities = tuple(itertools.islice(itertools.cycle(case.tables.capacities), count))
    tables = replace(case.tables, capacities=capacities, widths=case.tables.widths[:1] * count)
    model, examples = (
        Model(tables, replace(case.workload, bag_sizes=(1,) * count)),
        case.workload.bags,
    )
    params = jax.eval_shape(model.init)
    state = jax.eval_shape(model.tx.init, params)
    batch = model.batch([np.zeros(examples, np.int64)] * count)
    cotangent = jax.ShapeDtypeStruct((examples, sum(tables.widths)), jnp.float32)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.clear_caches()

    marks = [time.perf_counter()]
    traced = model.train.trace(params, state, batch, cotangent)
    marks.append(time.perf_counter())
    lowered = traced.lower()
    marks.append(time.perf_counter())
    lowered.compile()
    return np.diff([*marks, time.perf_counter()]).tolist()


def measure(small: bool, turns: int) -> results.Result:
    print(work := "a table of width 16 for each feature, batch 4,096; no compilation cache")
    print(f"  {'median seconds':24}" + "".join(f"{phase:>9}" for phase in (*PHASES, "total")))
    phases(1)  # This loads the kernels and starts the compiler.
    rows = {}
    for count in (2, 8) if small else (26, 200):
        seconds = np.array([phases(count) for _ in range(min(turns, MOST_TURNS))])
        medians = [*np.median(seconds, axis=0), np.median(seconds.sum(axis=1))]
        rows[label := f"{count} features"] = medians
        print(f"  {label:24}" + "".join(f"{median:9.2f}" for median in medians), flush=True)
    return {"work": work, "seconds": rows}
