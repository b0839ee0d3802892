"""How long does a collection's step take to trace and to compile, as its features grow?

It is the step of the case `features`, with Criteo's sizes repeated. No table is allocated.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from contenders.jzch_collection import TX, Model
from harness import results
from harness.cases import CASES
from harness.processes import beside_release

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
    jax.config.update("jax_enable_compilation_cache", False)
    jax.clear_caches()

    marks = [time.perf_counter()]
    traced = model.train.trace(params, state, ids, cotangents)
    marks.append(time.perf_counter())
    lowered = traced.lower()
    marks.append(time.perf_counter())
    lowered.compile()
    return np.diff([*marks, time.perf_counter()]).tolist()


def measure(small: bool, turns: int) -> results.Result:
    print(work := "a table of width 16 for each feature, batch 4,096; no compilation cache")
    print(f"  {'median seconds':24}" + "".join(f"{phase:>9}" for phase in (*PHASES, "total")))
    rows, speeds = {}, {}
    with beside_release() as call:
        call(1, __name__, "phases", 1)  # This also loads the kernels and starts the compiler.
        for count, target in ({2: None, 8: None} if small else {26: None, 200: 3.0}).items():
            both = np.array(call(min(turns, MOST_TURNS), __name__, "phases", count))
            for name, seconds in zip(("jzch", "release"), both, strict=True):
                medians = [*np.median(seconds, axis=0), np.median(seconds.sum(axis=1))]
                rows[label := f"{count} features, {name}"] = medians
                print(f"  {label:24}" + "".join(f"{median:9.2f}" for median in medians))
            ours, theirs = both.sum(axis=2)
            speed = speeds[str(count)] = results.ratio(theirs, ours) | {"target": target}
            against = f"{results.spread(speed)}{results.verdict(speed)}"
            print(f"  {speed['ratio']:.2f}x the speed of the release {against}", flush=True)
    return {"work": work, "seconds": rows, "against_release": speeds}
