"""How long does a collection's step take to trace and to compile, as its features grow?

It is the step of the case `features`, with Criteo's sizes repeated. No table is allocated.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import results
from cases import CASES
from contender_jzch_collection import TX, Model

import jzch

PHASES = ("trace", "lower", "compile")
MOST_TURNS = 3


def phases(count: int) -> list[float]:
    """Return the seconds of each phase, with nothing kept from an earlier turn."""
    case = CASES["features"]
    capacities = list(itertools.islice(itertools.cycle(case.tables.capacities), count))
    model, batch = Model(capacities, case.tables.features), case.workload.bags
    params = jax.eval_shape(model.init)
    state = jax.eval_shape(TX.init, params)
    ids = jzch.ids(np.zeros((count, batch), np.int64))
    cotangents = [jax.ShapeDtypeStruct((batch, case.tables.features), jnp.float32)] * count
    jax.clear_caches()

    marks = [time.perf_counter()]
    traced = model.train.trace(params, state, ids, cotangents)
    marks.append(time.perf_counter())
    lowered = traced.lower()
    marks.append(time.perf_counter())
    lowered.compile()
    return np.diff([*marks, time.perf_counter()]).tolist()


def measure(small: bool, turns: int) -> results.Result:
    jax.config.update("jax_enable_compilation_cache", False)
    few, many = (2, 8) if small else (26, 200)
    print(
        work := "a table of width 16 for each feature, batch 4,096; no compilation cache",
        flush=True,
    )
    with jax.default_device(jax.devices("cpu")[0]):
        phases(1)  # The first program also loads the kernels and starts the compiler.
        seconds = np.array([(phases(few), phases(many)) for _ in range(min(turns, MOST_TURNS))])

    print(f"  {'median seconds':16}" + "".join(f"{phase:>9}" for phase in (*PHASES, "total")))
    rows, totals = {}, seconds.sum(axis=2)
    for column, count in enumerate((few, many)):
        medians = [*np.median(seconds[:, column], axis=0), np.median(totals[:, column])]
        rows[str(count)] = dict(zip((*PHASES, "total"), medians, strict=True))
        print(f"  {f'{count} features':16}" + "".join(f"{median:9.2f}" for median in medians))
    growth = results.ratio(totals[:, 1], totals[:, 0])
    against = f"{growth['ratio']:.2f}x the time {results.spread(growth)}"
    print(f"  {many / few:.1f}x the features take {against}")
    return {"work": work, "seconds": rows, "growth": growth}
