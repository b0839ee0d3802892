"""The GPU benchmark's peers, which are given row numbers and hash nothing.

Each checks one call of a case, and returns the function to time, as those of cases.py do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu.reference import check_lookup, check_update
from gpu.workload import Workload

PEER_CASES = ("sgd", "adam", "lookup")


def plain_jax(work: Workload, case: str) -> Callable[[int], Any]:
    """A dense array. The update is its own program, so that XLA copies no table."""
    import jax
    import jax.numpy as jnp

    rate, cotangent = work.learning_rate, jax.device_put(work.cotangent)
    table = jax.jit(work.initial)(jnp.arange(work.rows), cotangent)
    batches, gather = jax.device_put([*work.skewed]), jax.jit(lambda table, rows: table[rows])

    def lookup(number: int) -> Any:
        return gather(table, batches[number % len(batches)])

    before = np.asarray(lookup(0))
    check_lookup(work, work.skewed[0], before)
    if case == "lookup":
        return lookup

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

    def train(number: int) -> Any:
        nonlocal table, state
        vectors = lookup(number)
        table, state = update(table, state, batches[number % len(batches)], cotangent)
        return vectors, table

    update = jax.jit(sgd if case == "sgd" else adam, donate_argnums=(0, 1))
    state: Any = ()
    if case == "adam":
        state = jnp.zeros_like(table), jnp.zeros_like(table), jnp.ones((), jnp.float32)
    train(0)
    check_update(work, case, work.skewed[0], work.cotangent, before, lookup(0))
    return train


def embedding_bag(work: Workload, case: str, device: str) -> Callable[[int], Any]:
    """EmbeddingBag(sparse=True) with one id a bag, under SGD or SparseAdam."""
    import torch

    cotangent = torch.from_numpy(work.cotangent).to(device)
    weights = work.initial(torch.arange(work.rows, device=device), cotangent)
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)
    batches = torch.from_numpy(work.skewed).to(device, torch.int64)
    offsets = torch.arange(work.ids, device=device)

    def lookup(number: int) -> Any:
        with torch.no_grad():
            return bag(batches[number % len(batches)], offsets)

    before = lookup(0).cpu().numpy()
    check_lookup(work, work.skewed[0], before)
    if case == "lookup":
        return lookup

    def train(number: int) -> None:
        optimizer.zero_grad()
        bag(batches[number % len(batches)], offsets).backward(cotangent)
        optimizer.step()

    rule = torch.optim.SGD if case == "sgd" else torch.optim.SparseAdam
    optimizer = rule(list(bag.parameters()), work.learning_rate)
    train(0)
    check_update(work, case, work.skewed[0], work.cotangent, before, lookup(0).cpu().numpy())
    return train
