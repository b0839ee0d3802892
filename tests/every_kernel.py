"""A small case that launches every kernel, for compute-sanitizer. `make gpu-check` runs it.

It runs without jit. In a larger program XLA packs all temporaries into one allocation, where an
overrun goes unnoticed; here every operand, result and scratch buffer has its own.
"""

import argparse
import ctypes
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import OPTIMIZERS, apply, normal
from invariants import check_invariants

import jzch

IDS, BAGS = 1200, 75
# Rows move 16 bytes at a time at the first width, and a column at a time at the second. Both take
# a warp more than one pass.
WIDTHS = (264, 33)
NARROW = 3


def draw(rng):
    """Half are one id, which is summed in chunks. The rest overfill the table, or are missing."""
    keys = rng.integers(1, 2**63, IDS)
    keys[rng.random(IDS) < 0.5] = 7
    return np.ma.masked_array(keys, rng.random(IDS) < 0.05)


def exercise(rng, features, dtype, optimizers):
    empty = jzch.Table.create(512, features, dtype=dtype, segments=2)
    ids = jzch.ids(draw(rng))
    full = jzch.insert(empty, ids, normal(rng, IDS, features))
    assert np.asarray(jzch.locate(full, ids)).max() >= 0
    jzch.lookup(full, ids).block_until_ready()
    assert jzch.stats(jzch.remove(full, ids)).size == 0

    for tx in optimizers:
        lengths = rng.multinomial(IDS, np.full(BAGS, 1 / BAGS))
        bags = jzch.bags(draw(rng), lengths, weights=normal(rng, IDS))
        pooled = jzch.lookup(full, bags, dtype=jnp.float32)
        grad = jzch.lookup_grad(full, bags, pooled)
        table, _ = apply(tx, full, tx.init(full), grad)
        assert jzch.stats(table).evicted > 0
        check_invariants(table)
    assert jzch.optim.global_norm(grad) > 0  # This merges equal ids.


def exercise_policies(rng):
    tx = OPTIMIZERS["adagradw"]
    policies = {"eviction": jzch.evict.ttl(2), "admission": jzch.admit.after(2)}
    table = jzch.Table.create(512, NARROW, segments=2, **policies)
    state = tx.init(table)
    for ids in [jzch.ids(draw(rng))] * 2 + [jzch.ids(draw(rng))] * 3:
        grad = jzch.lookup_grad(table, ids, normal(rng, IDS, NARROW))
        table, state = apply(tx, table, state, grad)
    assert min(jzch.stats(table).waiting, jzch.stats(table).evicted) > 0
    check_invariants(jzch.resize(table, 1024, state)[0])


def exercise_empty_batch():
    tx, table = OPTIMIZERS["sgd"], jzch.Table.create(512, NARROW, segments=2)
    ids = jzch.ids(np.zeros(0, np.int64))
    jzch.locate(table, ids).block_until_ready()
    grad = jzch.lookup_grad(table, ids, jzch.lookup(table, ids))
    assert jzch.stats(apply(tx, table, tx.init(table), grad)[0]).size == 0


def require_own_allocations():
    """Asks the driver whether a small array lies in a large allocation, as in a pool."""
    array, size = jax.device_put(np.ones(256, np.float32)), ctypes.c_size_t()
    range_size = 12  # CU_POINTER_ATTRIBUTE_RANGE_SIZE
    status = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(
        ctypes.byref(size), range_size, ctypes.c_uint64(array.unsafe_buffer_pointer())
    )
    if status != 0 or size.value >= 2**20:
        sys.exit(
            f"An array of {array.nbytes} bytes lies in an allocation of {size.value} (CUDA status "
            f"{status}), so memcheck could miss overruns. It needs a jax in which "
            "XLA_PYTHON_CLIENT_ALLOCATOR=platform turns pooling off."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own-allocations", action="store_true", help="fail if XLA pools memory")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    with jax.disable_jit():
        for features, dtype in itertools.product(WIDTHS, (jnp.float32, jnp.bfloat16)):
            print(f"width {features}, {jnp.dtype(dtype)}, on {jax.default_backend()}")
            exercise(rng, features, dtype, OPTIMIZERS.values())
        exercise(rng, NARROW, jnp.float32, [OPTIMIZERS["rowwise_adam"]])
        exercise_policies(rng)
    exercise_empty_batch()
    if options.own_allocations:
        require_own_allocations()


if __name__ == "__main__":
    main()
