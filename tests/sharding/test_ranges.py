"""A table lies on the range of shards that it is given, and moves from there to any other."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.plans import assert_lies_as_its_spec_says, shards_of_ids, split_over

import jzch
from jzch import TableConfig

KEYS = np.arange(1, 301) * 7919


def placed(**placements):
    return {name: TableConfig(400, 4, placement=each) for name, each in placements.items()}


def build(tables, devices):
    return jzch.nnx.EmbedCollection(tables, sharding=split_over(devices), rngs=nnx.Rngs(0))


def test_a_table_lies_on_its_range():
    tables = placed(a=range(1, 4), b=range(3, 5), c=range(7, 8), d="row_wise", e="table_wise")
    embed = build(tables, 8)
    homes = {name: set(shards_of_ids(embed.table(name), KEYS, 8)) for name in tables}
    assert homes == {"a": {1, 2, 3}, "b": {3, 4}, "c": {7}, "d": {*range(8)}, "e": {0}}
    alone = build(placed(**dict.fromkeys(tables, "row_wise")), None)
    assert [embed.table(n).segments for n in tables] == [alone.table(n).segments for n in tables]


def test_a_table_of_few_segments_takes_the_start_of_its_range():
    embed = build({"a": TableConfig(400, 4, placement=range(3, 8), segments=2)}, 8)
    assert set(shards_of_ids(embed.table("a"), KEYS, 8)) == {3, 4}


@pytest.mark.parametrize("devices", [None, 1])
def test_one_device_ignores_a_range(devices):
    ranged, plain = placed(a=range(4, 8), b=range(1)), placed(a="row_wise", b="row_wise")
    leaves = (jax.tree.leaves(nnx.state(build(each, devices))) for each in (ranged, plain))
    assert all(map(np.array_equal, *leaves))


@pytest.mark.parametrize(
    "bad", [range(0), range(-1, 2), range(0, 8, 2), range(3, 1, -1), (0, 1), 3]
)
def test_a_placement_that_is_no_run_of_shards_is_refused(bad):
    with pytest.raises(ValueError, match=r"placement must be .* range\(4, 8\)"):
        TableConfig(10, 4, placement=bad)


def test_a_range_past_the_mesh_is_refused():
    with pytest.raises(ValueError, match=r"'a' .* range\(1, 3\).* only 2 shards. Give it a range"):
        build(placed(a=range(1, 3)), 2)


def test_a_table_keeps_its_ids_and_takes_the_places_of_its_new_collection(tmp_path):
    embed, vectors = build(placed(a=range(2), b=range(1, 2)), 2), np.ones((len(KEYS), 4))
    embed.set_table("b", jzch.insert(embed.table("b"), jzch.ids(KEYS), vectors))
    jzch.checkpoint.save(tmp_path, nnx.state(embed))
    swapped = build(placed(a=range(2), b=range(1)), 2)  # Its arrays have the same shapes.
    larger = placed(a=range(1), b=range(1, 3))
    larger = build({n: dataclasses.replace(c, capacity=900) for n, c in larger.items()}, 3)
    alone = build(placed(a=range(2), b=range(1, 2)), None)
    for other in (swapped, larger, alone):
        nnx.update(other, jzch.checkpoint.restore(tmp_path, nnx.state(other)))
    for each in (embed, swapped, larger, alone, pickle.loads(pickle.dumps(alone))):
        assert_lies_as_its_spec_says(each.table("b"))
        assert sorted(jzch.items(each.table("b"))[0]) == sorted(KEYS)
    with pytest.raises(ValueError, match="must derive from this collection's own"):
        swapped.set_table("b", jax.tree.map(jnp.copy, embed.table("b")))


class Model(nnx.Module):
    def __init__(self, tables, devices):
        self.tables, self.embed = tables, build(tables, devices)


def test_a_server_keeps_its_own_placement(tmp_path):
    model, ids = Model(placed(a=range(1, 2), b="table_wise"), 2), jzch.ids([7])
    model.embed.set_table("a", jzch.insert(model.embed.table("a"), ids, [[1, 2, 3, 4]]))
    jzch.serving.save(tmp_path / "file", [jzch.serving.freeze(model, "float32")])
    own = placed(a="row_wise", b=range(4, 8))
    (served,) = jzch.serving.load(tmp_path / "file", [Model(own, None)])
    assert served.tables == own
    assert served.embed({"a": ids})["a"].tolist() == [[1, 2, 3, 4]]
