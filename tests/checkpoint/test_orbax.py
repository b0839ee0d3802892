"""Stock Orbax saves and restores a table with its optimizer state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    OPTIMIZERS,
    assert_same_bits,
    normal,
    random_keys,
    snapshot,
    through_orbax,
    train,
)

import jzch

pytestmark = pytest.mark.kernels


def test_ids_that_share_their_low_word_stay_apart_through_a_checkpoint(rng, tmp_path):
    keys, vectors = [5, 5 + 2**32, 5 + 2**40], normal(rng, 3, 8)
    table = jax.jit(jzch.insert)(jzch.Table.create(64, 8), jzch.ids(keys), vectors)
    restored = through_orbax(tmp_path / "table", table, jzch.Table.create(64, 8))
    assert jzch.items(restored)[0].tolist() == keys
    np.testing.assert_array_equal(jax.jit(jzch.lookup)(restored, jzch.ids(keys)), vectors)


def test_the_seed_travels_with_the_checkpoint(rng, tmp_path):
    batch = jzch.ids(random_keys(rng, 24))
    table = jzch.insert(jzch.Table.create(64, 8, seed=1), batch[:12], normal(rng, 12, 8))
    restored = through_orbax(tmp_path / "table", table, jzch.Table.create(64, 8, seed=2))
    assert_same_bits(jzch.lookup(restored, batch), jzch.lookup(table, batch))


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [("adagradw", jnp.float32), ("adagradw", jnp.bfloat16), ("adam", jnp.float32)],
)
def test_a_full_table_resumes_with_the_same_victims_and_bits(rng, tmp_path, rule, dtype):
    tx, keys = OPTIMIZERS[rule], np.array(random_keys(rng, 300), np.uint64)
    steps = [(jzch.ids(rng.choice(keys, 24)), normal(rng, 24, 8)) for _ in range(30)]

    def start():
        table = jzch.Table.create(64, 8, dtype=dtype, segments=2)
        return {"table": table, "state": tx.init(table)}

    def run(steps, table, state):
        for batch, cotangent in steps:
            table, state = train(tx, table, state, batch, cotangent)
        return {"table": table, "state": state}

    halfway, uninterrupted = run(steps[:20], **start()), run(steps, **start())
    assert 0 < jzch.stats(halfway["table"]).evicted < jzch.stats(uninterrupted["table"]).evicted
    restored = through_orbax(tmp_path / "run", halfway, jax.eval_shape(start))
    assert jzch.optim.count(restored["state"]) == 20
    assert_same_bits(snapshot(**run(steps[20:], **restored)), snapshot(**uninterrupted))
