"""What do microbatches cost, with `accumulate=True` and with a scan that stacks the gradients?"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import results

import jzch

WIDTH, CAPACITY = 64, 2**20
TX = jzch.optim.partition(jzch.optim.rowwise_adagrad(0.01), optax.sgd(0.01))


def loss(params: Any, ids: jzch.Ids) -> jax.Array:
    table, layer = params
    vectors = jzch.lookup(table, ids, combiner="sum")
    return jnp.tanh(jnp.tile(vectors, len(layer) // WIDTH) @ layer).mean()


def summed(params: Any, ids: jzch.Ids) -> Any:
    return jzch.value_and_grad(loss, accumulate=True)(params, ids)[1]


def stacked(params: Any, ids: jzch.Ids) -> Any:
    grads = jax.lax.map(lambda own: jzch.value_and_grad(loss)(params, own)[1], ids)
    return jzch.accumulate(grads, mean=True)


class Run:
    """A model with a square dense layer, and its compiled step."""

    def __init__(self, gradient: Callable[..., Any], side: int, ids: jzch.Ids) -> None:
        def step(params: Any, state: Any, ids: jzch.Ids) -> Any:
            updates, state = TX.update(gradient(params, ids), state, params)
            return optax.apply_updates(params, updates), state

        params = jzch.Table.create(CAPACITY, WIDTH), jnp.eye(side)
        self.carry, self.ids = (params, TX.init(params)), ids
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carry, ids).compile()
        self.seconds()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.carry = jax.block_until_ready(self.step(*self.carry, self.ids))
        return time.perf_counter() - start

    @property
    def megabytes(self) -> float:
        memory: Any = self.step.memory_analysis()
        return memory.temp_size_in_bytes / 1e6


def measure(small: bool, turns: int) -> results.Result:
    print(work := "microbatches of bags of 16 uniform ids, into a square dense layer")
    rows, rng = {}, np.random.default_rng(0)
    for side, bags in [(64, 8)] if small else [(2048, 64), (64, 256)]:
        for count in 4, 32:
            ids = jax.device_put(jzch.ids(rng.integers(CAPACITY, size=(count, bags, 16))))
            runs = [Run(gradient, side, ids) for gradient in (summed, stacked)]
            ours, theirs = np.transpose([[run.seconds() for run in runs] for _ in range(turns)])
            speed, megabytes = results.ratio(theirs, ours), [run.megabytes for run in runs]
            label = f"layer of side {side}, {count} x {bags} bags"
            rows[label] = {"megabytes": megabytes, "time": results.timing(ours), "speed": speed}
            print(
                f"  {label}: {megabytes[0]:.1f} MB of temporaries against {megabytes[1]:.1f}; "
                f"{np.median(ours) * 1e3:.1f} ms, {speed['ratio']:.2f}x {results.spread(speed)}",
                flush=True,
            )
    return {"work": work, "rows": rows}
