"""A change that no lookup can see does not make a full snapshot."""

import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.meshes import each_layout
from support.served import KEYS, Twins, assert_same_table, assign, contents, filled

import jzch
from jzch.serving import Publisher, Replica


def test_a_table_that_is_not_trained_leaves_the_versions_deltas(tmp_path):
    embed = jzch.nnx.EmbedCollection(
        {name: jzch.TableConfig(300, 5) for name in "ab"}, rngs=nnx.Rngs(0)
    )
    for name in "ab":
        embed.set_table(name, assign(embed.table(name), KEYS, 1))
    tx = jzch.optim.partition({"a": jzch.optim.sgd(0.1), "b": jzch.optim.frozen()})
    optimizer, batch = nnx.Optimizer(embed, tx, wrt=nnx.Param), jzch.ids(KEYS[:1])
    grad = jzch.nnx.value_and_grad(lambda m: sum(m({"a": batch, "b": batch}).values()).sum())
    publisher, replica = Publisher(tmp_path), Replica(tmp_path, embed)
    publisher.publish(embed)
    for _ in range(2):
        optimizer.update(embed, grad(embed)[1])
        sent = publisher.publish(embed)
        assert (sent.whole, sent.changed) == (False, 1)
        replica.refresh()
        for name in "ab":
            assert_same_table(replica.params.table(name), embed.table(name))


@pytest.mark.parametrize("reserve", [False, True])
def test_a_resize_sends_only_what_differs_by_id(rng, reserve, tmp_path):
    table, keys, _ = filled(rng)
    publisher, replica = Publisher(tmp_path), Twins(tmp_path, reserve=reserve)
    publisher.publish(table)
    replica.refresh()
    for capacity, edits in (900, 0), (900, 3), (100, 5):
        before = contents(table)
        table = assign(jzch.resize(table, capacity, evict=True)[0], KEYS[:edits], capacity)
        sent, after = publisher.publish(table), contents(table)
        assert (sent.whole, sent.changed) == (False, len(after.items() - before.items()))
        assert sent.removed == len(before.keys() - after.keys())
        replica.refresh()
        assert_same_table(replica.params, table, keys)
        assert not reserve or table.rows <= replica.params.capacity <= 2 * table.rows
    assert sent.removed > 0


@each_layout(quick=["2x4-explicit-both-axes"])
def test_a_move_to_a_mesh_sends_only_what_differs_by_id(layout, tmp_path):
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    publisher.publish(assign(jzch.Table.create(960, 4), KEYS[:40], 1))
    with layout.context():
        table = jzch.Table.create(960, 4, sharding=NamedSharding(layout.mesh, P(layout.table)))
        table = jzch.insert(table, jzch.ids(KEYS[8:56]), np.ones((48, 4), np.float32))
        sent = publisher.publish(table)
    assert (sent.whole, sent.changed, sent.removed) == (False, 16, 8)
    replica.refresh()
    assert_same_table(replica.params, table)
