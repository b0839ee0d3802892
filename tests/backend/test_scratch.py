"""The CPU kernels' working memory follows the batch, not the batch times the threads."""

import ctypes
import platform

import jax
import numpy as np
import psutil
import pytest
from support import children
from support.harness import OPTIMIZERS, apply

import jzch


def resident_megabytes():
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 1e6


def growth(_pipe):
    """Over steps on a million copies of one id, so that whichever thread takes them needs much."""
    tx = OPTIMIZERS["rowwise_adagrad"]

    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        grad = jzch.value_and_grad(lambda t: jzch.lookup(t, ids).sum())(table)[1]
        return apply(tx, table, state, grad)

    table, ids = jzch.Table.create(10**6, 2), jzch.ids(np.zeros(10**6, int))
    run = jax.block_until_ready(step(table, tx.init(table), ids))
    first = resident_megabytes()
    for _ in range(40):
        run = jax.block_until_ready(step(*run, ids))
    return resident_megabytes() - first


@pytest.mark.heavy
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it trims glibc's heap")
def test_many_threads_keep_no_more_than_one_does():
    # XLA starts a thread for each device.
    with children.start(growth, devices=32) as (_, pipe):
        assert children.receive(pipe) < 100
