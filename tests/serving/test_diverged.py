"""A dense NaN or infinity is refused by its name, unless it is one that a sound model has."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.served import assert_same_table, assign, filled

import jzch
from jzch.serving import Publisher, Replica, freeze, load, save

MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)
BAD = [np.float32([1, np.nan]), np.float32([0, np.inf]), np.float32([1, -np.inf])]


class Holder(nnx.Module):
    def __init__(self, head):
        self.params, self.inner = nnx.Dict(w=nnx.Param(jnp.ones(1))), nnx.Dict(head=head)


def linen(collection):
    return lambda x: {"params": {"w": jnp.ones(1)}} | {collection: {"head": x}}


LEARNED = {
    "bfloat16": lambda x: {"head": jnp.asarray(x, jnp.bfloat16)},
    "complex": lambda x: {"head": x.astype(np.complex64)},
    "scalar": lambda x: {"head": x[1]},
    "Param": lambda x: Holder(nnx.Param(jnp.asarray(x))),
    "BatchStat": lambda x: [nnx.state(Holder(nnx.BatchStat(jnp.asarray(x))))],
    "params": linen("params"),
    "beside params": linen("ema"),
    "batch_stats": linen("batch_stats"),
}
OTHERS = {
    "metric": lambda x: Holder(nnx.metrics.MetricState(jnp.asarray(x))),
    "attribute": lambda x: Holder(jnp.asarray(x)),
    "collection": linen("constants"),
}


def assert_refused(tree, folder):
    for call in freeze, lambda tree: save(folder / "file", tree), Publisher(folder).publish:
        with pytest.raises(ValueError, match=r"head' has (a NaN|an infinity)"):
            call(tree)
    assert not [name for name in os.listdir(folder) if name == "file" or "version" in name]


def assert_kept(tree, folder):
    save(folder / "file", freeze(tree))
    np.testing.assert_equal(
        *(list(map(np.asarray, jax.tree.leaves(x))) for x in (load(folder / "file", tree), tree))
    )


@pytest.mark.parametrize("kind", LEARNED)
def test_a_parameter_must_be_finite(kind, tmp_path):
    for i, bad in enumerate(BAD):
        assert_refused(LEARNED[kind](bad), tmp_path / str(i))


@pytest.mark.parametrize("kind", OTHERS)
def test_other_state_may_be_infinite_but_not_nan(kind, tmp_path):
    assert_refused(OTHERS[kind](BAD[0]), tmp_path)
    assert_kept(OTHERS[kind](np.float32([1, np.inf, -np.inf])), tmp_path)


def test_a_python_nan_is_refused(tmp_path):
    assert_refused({"head": float("nan")}, tmp_path)


def test_a_mask_and_a_python_float_are_kept(tmp_path):
    assert_kept({"mask": jnp.asarray(MASK), "best": np.inf}, tmp_path)


@pytest.mark.parametrize("whole", [False, True])
def test_the_last_good_version_stays_and_the_next_has_every_change(rng, whole, tmp_path):
    table, keys, _ = filled(rng)
    publisher = Publisher(tmp_path)
    publisher.publish({"table": table, "head": jnp.ones(2)})
    table = assign(jzch.remove(table, jzch.ids(keys[:2])), keys[2:5], 1)
    with pytest.raises(ValueError, match="'head' has a NaN"):
        publisher.publish({"table": table, "head": jnp.asarray(BAD[0])}, whole=whole)
    replica = Replica(tmp_path)
    assert replica.refresh() == 1
    assert replica.params["head"].tolist() == [1, 1]
    sent = publisher.publish({"table": table, "head": jnp.zeros(2)})
    assert (sent.version, sent.changed, sent.removed, replica.refresh()) == (2, 3, 2, 2)
    assert_same_table(replica.params["table"], table, keys)
