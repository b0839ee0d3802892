"""The example's steps on the real ratings give the same model on every build of the kernels.

Run as a script, this file trains and saves the result to the path that it is given.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import jax
import movielens
import numpy as np
import pytest
import ratings
from flax import nnx
from support.harness import assert_same_bits, on_the_stock_cpu, snapshot

STEPS = 6


def trained():
    data = ratings.movielens().sample(STEPS * movielens.BATCH_SIZE, random_state=0)
    data["liked"] = data.rating >= 4
    model = movielens.Recommender(data.user.nunique(), data.item.nunique(), rngs=nnx.Rngs(0))
    with tempfile.TemporaryDirectory() as folder:
        movielens.train(model, data, 1, Path(folder))
    results = [snapshot(model.users.table), snapshot(model.items.table), model.bias[...]]
    assert results[0]["stats"]["size"] == data.user.nunique()
    return jax.tree.map(np.asarray, results)


@pytest.mark.kernels
@pytest.mark.skipif(
    not os.environ.get("JZCH_CPU_LIBRARY"), reason="needs another build; use `make emulate`"
)
def test_a_few_steps_on_movielens_give_the_stock_bits(tmp_path):
    assert_same_bits(trained(), on_the_stock_cpu(__file__, tmp_path))


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(trained()))
