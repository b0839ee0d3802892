"""The contenders of the GPU benchmark. Run as a script, it times one and prints JSON lines.

Each has a process of its own, so that it has all the device's memory and imports only its library.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gpu_workload import FULL, SMALL, Workload

Results = Iterator[tuple[str, Any]]
ROUNDS = 7


def seconds(call: Callable[[int], Any], wait: Callable[[Any], Any], calls: int) -> float:
    """The median time of a call. A round queues one for each batch, then waits for the last."""
    times = []
    for _ in range(1 + ROUNDS):  # The first round compiles and warms up.
        start = time.perf_counter()
        for batch in range(calls):
            result = call(batch)
        wait(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def time_jzch(work: Workload) -> Results:
    import jax
    import optax

    import jzch

    timed = partial(seconds, wait=jax.block_until_ready, calls=work.batch_count)
    device = jax.devices()[0]
    yield "device", f"{device.device_kind}, jax {jax.__version__}"
    yield "on_gpu", device.platform == "gpu"
    if work is FULL and device.platform != "gpu":
        sys.exit("JAX's default device is not a GPU. Only --small runs on the CPU.")

    source = jax.random.uniform(jax.random.key(0), (2 * work.ids, work.features))
    copy = jax.jit(jax.numpy.copy)
    yield "bandwidth", 2 * source.nbytes / timed(lambda _: copy(source))

    def ids_of(rows: Any) -> Any:
        # An odd factor spreads the rows over the 64-bit ids, and keeps them distinct.
        return jax.device_put(jzch.ids(rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)))

    cotangent = jax.device_put(work.cotangent)
    table = jzch.Table.create(work.rows, work.features)
    insert = jax.jit(jzch.insert, donate_argnums=0)
    for rows in np.arange(work.rows).reshape(-1, work.ids):
        table = insert(table, ids_of(rows), cotangent)
    if (held := jzch.stats(table).size) != work.rows:
        raise RuntimeError(f"The table holds {held} of {work.rows} ids.")

    batches, probes = [*map(ids_of, work.skewed)], [*map(ids_of, work.uniform)]
    lookup, locate = jax.jit(jzch.lookup), jax.jit(jzch.locate)
    if np.asarray(locate(table, probes[0])).min() < 0:
        raise RuntimeError("locate missed an id that the table holds.")
    yield "locate", timed(lambda batch: locate(table, probes[batch]))
    yield "lookup", timed(lambda batch: lookup(table, batches[batch]))

    @partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def step(tx: Any, table: Any, state: Any, ids: Any, cotangent: Any) -> Any:
        vectors = jzch.lookup(table, ids)
        updates, state = tx.update(jzch.lookup_grad(table, ids, cotangent), state, table)
        return optax.apply_updates(table, updates), state, vectors

    def train(batch: int) -> Any:
        nonlocal table, state
        table, state, vectors = step(tx, table, state, batches[batch], cotangent)
        return vectors, table

    tx = jzch.optim.sgd(work.learning_rate)
    state = tx.init(table)
    work.check_sgd(np.asarray(train(0)[0]), np.asarray(lookup(table, batches[0])))
    yield "sgd", timed(train)

    tx = jzch.optim.adam(work.learning_rate)
    state = tx.init(table)
    adam = timed(train)
    jzch.stats(table)  # Raises if a kernel skipped an update.
    yield "adam", adam


def time_jax(work: Workload) -> Results:
    """A dense array with no hashing. The update is its own program, so XLA copies no table."""
    import jax
    import jax.numpy as jnp

    timed = partial(seconds, wait=jax.block_until_ready, calls=work.batch_count)
    rate, cotangent = work.learning_rate, jax.device_put(work.cotangent)
    table = jax.jit(partial(jnp.tile, reps=(work.rows // work.ids, 1)))(cotangent)
    batches = [*map(jax.device_put, work.skewed)]
    gather = jax.jit(lambda table, rows: table[rows])
    yield "lookup", timed(lambda batch: gather(table, batches[batch]))

    def sgd(table: Any, state: Any, rows: Any, cotangent: Any) -> Any:
        return table.at[rows].add(-rate * cotangent), state

    def adam(table: Any, state: Any, rows: Any, cotangent: Any) -> Any:
        first, second, count = state
        rows, inverse = jnp.unique(rows, return_inverse=True, size=work.ids, fill_value=work.rows)
        gradient = jax.ops.segment_sum(cotangent, inverse, work.ids)
        m, v = 0.9 * first[rows] + 0.1 * gradient, 0.999 * second[rows] + 0.001 * gradient**2
        change = -rate * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        # The padding's row is out of bounds, so its writes are dropped.
        state = first.at[rows].set(m), second.at[rows].set(v), count + 1
        return table.at[rows].add(change), state

    def train(batch: int) -> Any:
        nonlocal table, state
        vectors = gather(table, batches[batch])
        table, state = update(table, state, batches[batch], cotangent)
        return vectors, table

    state: Any = ()
    update = jax.jit(sgd, donate_argnums=(0, 1))
    work.check_sgd(np.asarray(train(0)[0]), np.asarray(gather(table, batches[0])))
    yield "sgd", timed(train)

    state = jnp.zeros_like(table), jnp.zeros_like(table), jnp.ones((), jnp.float32)
    update = jax.jit(adam, donate_argnums=(0, 1))
    yield "adam", timed(train)


def time_torch(work: Workload) -> Results:
    """EmbeddingBag(sparse=True) with one id a bag and no hashing, under SGD and SparseAdam."""
    import torch

    device = "cuda" if work is FULL or torch.cuda.is_available() else "cpu"
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    timed = partial(seconds, wait=lambda _: wait(), calls=work.batch_count)
    yield "device", f"torch {torch.__version__} on {device}"

    bag = torch.nn.EmbeddingBag(work.rows, work.features, mode="sum", sparse=True, device=device)
    batches = torch.from_numpy(work.skewed).to(device, torch.int64)
    offsets = torch.arange(work.ids, device=device)
    cotangent = torch.from_numpy(work.cotangent).to(device)

    def lookup(batch: int) -> Any:
        with torch.no_grad():
            return bag(batches[batch], offsets)

    def train(batch: int) -> Any:
        optimizer.zero_grad()
        vectors = bag(batches[batch], offsets)
        vectors.backward(cotangent)
        optimizer.step()
        return vectors.detach()

    yield "lookup", timed(lookup)
    optimizer: Any = torch.optim.SGD(bag.parameters(), work.learning_rate)
    work.check_sgd(train(0).cpu().numpy(), lookup(0).cpu().numpy())
    yield "sgd", timed(train)
    optimizer = torch.optim.SparseAdam(list(bag.parameters()), work.learning_rate)
    yield "adam", timed(train)


CONTENDERS = {"jzch": time_jzch, "jax": time_jax, "torch": time_torch}

if __name__ == "__main__":
    for result in CONTENDERS[sys.argv[1]](SMALL if "--small" in sys.argv else FULL):
        print(json.dumps(result), flush=True)
