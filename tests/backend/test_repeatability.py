"""The same inputs give the same table, whatever the number of cores or the instruction set.

Run as a script, this file trains and saves the result to the path that it is given.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import OPTIMIZERS, assert_same_bits, normal, train

import jzch
from jzch.ffi import _library

pytestmark = pytest.mark.heavy

RUNS = [
    ("rowwise_adagrad", 64, jnp.float32),
    ("adam", 17, jnp.float32),
    ("adagradw", 130, jnp.bfloat16),
]


def results():
    """Trains on skewed batches, large enough to be split over threads, until tables evict."""
    rng, found = np.random.default_rng(0), {}
    for rule, features, dtype in RUNS:
        tx, table = OPTIMIZERS[rule], jzch.Table.create(2**15, features, dtype=dtype)
        state = tx.init(table)
        for _ in range(4):
            weights = normal(rng, 2**15)
            bags = jzch.bags(rng.zipf(1.05, 2**15), np.full(2**11, 16), weights=weights)
            pooled = jzch.lookup(table, bags, combiner="mean", dtype=jnp.float32)
            table, state = train(tx, table, state, bags, normal(rng, 2**11, features), "mean")
        assert jzch.stats(table).evicted > 0
        keys, vectors = jzch.items(table)
        found[f"{rule} ids"] = keys
        found[f"{rule} rows"] = np.asarray(jzch.locate(table, jzch.ids(keys)))
        found[f"{rule} vectors"] = np.asarray(vectors, np.float32)
        found[f"{rule} pooled"] = np.asarray(pooled)
        scores, best = jzch.top_k(table, normal(rng, 37, features), 10)
        found[f"{rule} scores"], found[f"{rule} best"] = np.asarray(scores), best.to_numpy()
        found[f"{rule} state"] = np.asarray(state.tables.rows)
    return found


@pytest.fixture(scope="module")
def here():
    return results()


def in_a_subprocess(tmp_path, prelude="", **environment):
    path = tmp_path / "results.npz"
    code = f"{prelude}\nimport runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", code, path], env=os.environ | environment, check=True)
    with np.load(path) as saved:
        return dict(saved)


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs several cores and a way to use just one",
)
def test_one_core_gives_the_same_bits_as_several(here, tmp_path):
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert_same_bits(in_a_subprocess(tmp_path, one_core), here)


def instruction_set():
    name = _library.load("cpu").jzch_instruction_set
    name.restype = ctypes.c_char_p
    return name().decode()


@pytest.mark.parametrize("name", ["portable", "avx2"])
def test_each_instruction_set_gives_the_same_bits(here, tmp_path, name):
    if name == "avx2" and instruction_set() == "portable":
        pytest.skip("this processor lacks AVX2")
    assert_same_bits(in_a_subprocess(tmp_path, JZCH_SIMD=name), here)
    assert (tmp_path / "results.txt").read_text() == name


if __name__ == "__main__":
    np.savez(sys.argv[1], **results())
    Path(sys.argv[1]).with_suffix(".txt").write_text(instruction_set())
