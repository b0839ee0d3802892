"""All but `jzch.nnx` works where Flax's NNX cannot be imported, as on jax 0.12.2."""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from support.harness import assert_same_bits
from support.torchrec_states import NAMES, recorded

import jzch

TX = jzch.optim.partition(tables=jzch.optim.adagrad(0.1), dense=optax.adam(0.1))


def trains_saves_and_serves_with_linen():
    module, bags = jzch.linen.EmbedBag(100, 4, combiner="mean"), jzch.bags([[1, 2**63], [3]])
    params = module.init(jax.random.key(0), bags)["params"]
    first = TrainState.create(apply_fn=module.apply, params=params, tx=TX)

    def read(params):
        return module.apply({"params": params}, bags)

    @jax.jit
    def step(state):
        _, grads = jzch.value_and_grad(lambda params: read(params).sum())(state.params)
        return state.apply_gradients(grads=grads)

    state = step(first)
    assert np.allclose(read(state.params), read(params) - 0.1, atol=1e-3)
    jzch.checkpoint.save("run", state)
    assert_same_bits(read(jzch.checkpoint.restore("run", first).params), read(state.params))

    jzch.serving.save("model.safetensors", jzch.serving.freeze(state.params, "int8"))
    assert np.allclose(read(jzch.serving.load("model.safetensors")), read(state.params), atol=0.01)
    with jzch.serving.Publisher("versions") as publisher:
        publisher.publish(params)
        publisher.publish(state.params)
    replica = jzch.serving.Replica("versions")
    assert replica.refresh() == 2
    assert_same_bits(read(replica.params), read(state.params))


def spills_to_a_tier():
    tier, table = jzch.tiers.Tier(jzch.tiers.HostStore()), jzch.Table.create(50, 4, eviction=None)
    state = TX.init(table)
    for first in range(0, 200, 40):
        ids = jzch.ids(np.arange(first, first + 40))
        table, state = tier.fetch(table, state, ids)
        updates, state = TX.update(jzch.lookup_grad(table, ids, np.ones((40, 4))), state, table)
        table = optax.apply_updates(table, updates)
    assert tier.items(table)[0].tolist() == [*range(200)]


@pytest.mark.slow
@pytest.mark.versions
def test_the_rest_works_and_only_jzch_nnx_explains(tmp_path):
    blocked = "import runpy, sys; sys.modules['flax.nnx'] = None"
    code = f"{blocked}; runpy.run_path({__file__!r}, run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


if __name__ == "__main__":
    trains_saves_and_serves_with_linen()
    spills_to_a_tier()
    tables = jzch.interop.from_torchrec(recorded("one_rank"), NAMES)
    assert all(jzch.stats(tables[name]).size > 0 for name in NAMES)
    with pytest.raises(ImportError, match=r"jzch\.nnx needs flax\.nnx.*jzch\.linen"):
        jzch.nnx.Embed(10, 2)
