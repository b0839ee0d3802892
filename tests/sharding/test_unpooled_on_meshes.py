"""Unpooled and untouched features, and the layout of bags, on meshes and in several processes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import children, sequences
from support.harness import UNIT_SGD, apply
from support.marks import slow_except
from support.meshes import LAYOUTS, each_layout
from support.sequences import (
    ROOM,
    Example,
    assert_dicts_close,
    assert_stepped,
    dense,
    joined,
    layout_of,
    properties,
    step,
)

import jzch

PARTS = [[i, 0, 2, 7 - i % 3] for i in range(8)]
FOUR = LAYOUTS["4-set-mesh"]


def collection_on(layout, **options):
    sharding = NamedSharding(layout.mesh, P(layout.table)) if layout.table else None
    return sequences.collection(sharding, **options)


@each_layout(quick=["4-set-mesh"])
@pytest.mark.parametrize("pack", slow_except([jzch.batch], [dict, jzch.batch]))
def test_a_step_is_that_of_dense_tables(layout, pack):
    example = Example(0, parts=8)
    with layout.context():
        params = sequences.half_filled(embed := collection_on(layout))
        given, cotangents = layout.put((example.given(pack), example.cotangents))
        after, found = jax.jit(step)(embed, params, given, cotangents)
        assert_dicts_close(found, example.vectors(dense(embed, params)))
        assert_stepped(embed, example, params, after)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "lookup_grad", "pipeline"])
def test_tables_on_one_shard_train_in_other_ways(way):
    example, embed = Example(1, parts=4), collection_on(FOUR, placement="table_wise")
    params, given = sequences.half_filled(embed), FOUR.put(example.given())
    if way == "eager":
        after, _ = step(embed, params, given, example.cotangents)
    elif way == "pipeline":

        def loss(params, found, batch):
            return sum(jnp.sum(found[name] * each) for name, each in example.cotangents.items())

        pipe = jzch.pipeline.semi_sync(embed.lookup, loss, UNIT_SGD)
        after, *_ = jax.jit(pipe.flush)(params, UNIT_SGD.init(params), pipe.init(params, given))
    else:
        example.picks = {"dwell": example.picks["dwell"]}

        @jax.jit
        def train(table, bags):
            grad = jzch.lookup_grad(table, bags, example.cotangents["dwell"], pooled=False)
            return apply(UNIT_SGD, table, UNIT_SGD.init(table), grad)[0]

        after = embed.with_table(params, "tag", train(embed.table(params, "tag"), given["dwell"]))
    assert_stepped(embed, example, params, after)


def test_a_sequence_is_never_pooled_at_its_shards():
    sharding, example = NamedSharding(FOUR.mesh, P("x")), Example(2, 4, ["history", "target"])
    embed, given = collection_on(FOUR, placement="table_wise"), example.given(jzch.batch)
    tables = jzch.plan(embed._configs, sequences.FEATURES, jax.eval_shape(lambda: given), sharding)
    text = jzch.Collection(tables, sequences.FEATURES, sharding=sharding).summary()
    assert re.search(r"history +item +64 +a vector for each id", text)
    assert re.search(r"target +item +16 +pooled at its shards", text)
    for name, loops in ("history", True), ("target", False):
        program = jax.jit(embed.lookup).lower(embed.init(), {name: given[name]}).as_text()
        assert ("stablehlo.while" in program) == loops


@each_layout("4-set-mesh", "8-explicit-set-mesh", "2x4-explicit-both-axes", "2x4-replicas")
@pytest.mark.parametrize("form", ["bags", "batch", "made whole"])
def test_the_layout_of_sharded_bags_moves_no_entries(layout, form):
    room, rows = 400, [[[None, 5] * n for n in lengths] for lengths in PARTS]
    parts = [[2 * n for n in lengths] for lengths in PARTS]
    given, find = joined(jzch.bags(each, pad_to=room) for each in rows), properties
    expected = layout_of(parts, room)
    if form == "batch":
        given = joined(jzch.batch({"h": each}, pad_to={"h": room}) for each in rows)
        find = lambda batch: properties(batch["h"])  # noqa: E731
    elif form == "made whole":  # Most entries lie on another device than their bag.
        given, expected = jzch.bags(given), layout_of([np.ravel(parts).tolist()], 8 * room)
    with layout.context():
        compiled = jax.jit(find).lower(given := layout.put(given)).compile()
        for found in compiled(given), find(given):
            assert [each.tolist() for each in found] == expected
            assert found[1].sharding.shard_shape((8 * room,))[0] <= 4 * room
    sent = re.findall(r"= (.*) (?:all-\w+|collective-permute)(?:-\w+)?\(", compiled.as_text())
    largest = max(int(n) for each in sent for n in re.findall(r"[\[,](\d+)", each))
    # Devices that hold the same entries may share the work on them, and exchange the results.
    assert largest <= (4 * room if layout.shape == (2, 4) and layout.batch == "x" else room / 4)


@pytest.mark.parametrize("pack", [dict, jzch.batch])
def test_each_device_of_a_shard_map_has_its_own_layout(pack):
    example, embed = Example(3, parts=4), sequences.collection()
    params = sequences.half_filled(embed)

    @jax.jit
    @jax.shard_map(mesh=FOUR.mesh, in_specs=(P(), P("x"), P("x")), out_specs=(P(), P("x"), P("x")))
    def on_each(params, given, cotangents):
        return *step(embed, params, given, cotangents), properties(given["history"])

    after, found, layouts = on_each(params, example.given(pack), example.cotangents)
    assert_dicts_close(found, example.vectors(dense(embed, params)))
    assert_stepped(embed, example, params, after)
    own = [layout_of([part["history"].lengths], ROOM) for part in example.parts]
    assert [each.tolist() for each in layouts] == [
        np.ravel(each).tolist() for each in zip(*own, strict=True)
    ]


@pytest.mark.parametrize("pack", [dict, jzch.batch])
def test_a_shard_map_after_the_lookup_needs_a_part_for_each_device(pack):
    rows, table = [[1, 2, 3], [4], [], [5, 6]], FOUR.create(init=jzch.init.normal(1.0))
    factors = np.float32([1, 10, 100])

    @jax.shard_map(mesh=FOUR.mesh, in_specs=P("x"), out_specs=P("x"))
    def attend(vectors, given):
        bags = given["h"]
        vectors *= jnp.take(factors, bags.positions)[:, None]
        return jax.ops.segment_sum(vectors, bags.segment_ids, len(bags))

    @jax.jit
    def users(table, given):
        return attend(jzch.lookup(table, given["h"], pooled=False), given)

    unsplit = pack({"h": jzch.bags(rows, pad_to=12)})
    runs = {"h": unsplit["h"].split(4, 3)} if pack is dict else unsplit.split(4, {"h": 3})
    vectors = np.asarray(jzch.lookup(table, jzch.ids(np.arange(7))))
    expected = [factors[: len(row)] @ vectors[row] for row in rows]
    found = users(table, FOUR.put(jax.tree.map(np.concatenate, runs)))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    found = np.asarray(users(table, FOUR.put(unsplit)))
    assert np.isnan(found[[1, 3]]).all()  # The entries of these bags lie on another device.


@each_layout("4-set-mesh", "8-explicit-set-mesh", quick=["4-set-mesh"])
def test_sequences_are_concatenated_and_shortened_on_a_mesh(layout):
    example = Example(5, parts=8, names=["history"])
    with layout.context():
        params = sequences.half_filled(embed := collection_on(layout))
        tables, bags = dense(embed, params), layout.put(example.given()["history"])
        join = jax.jit(lambda p, b: embed.lookup(p, {"history": b, "dwell": b}, concatenate=True))
        expected = example.picks["history"] @ np.hstack([tables["item"], tables["tag"]])
        np.testing.assert_allclose(join(params, bags), expected, atol=1e-6)
        latest = jax.jit(functools.partial(jzch.bags, keep_last=1))(bags)
    starts = np.array(layout_of([part["history"].lengths for part in example.parts], ROOM)[0][:-1])
    lengths, values = np.asarray(bags.lengths), bags.values.to_numpy()
    expected = values[(starts + lengths - 1)[lengths > 0]].tolist()
    assert latest.values.to_numpy()[: len(expected)].tolist() == expected


def test_damaged_bags_read_nan_on_a_mesh():
    table, bags = FOUR.create(), jzch.bags([[1, 2, 3]] * 8)
    sliced = FOUR.put(jax.tree.map(lambda leaf: leaf[:4], bags))
    assert np.isnan(jax.jit(functools.partial(jzch.lookup, pooled=False))(table, sliced)).all()


def in_a_process(pipe, address, processes, index):
    children.join(address, processes, index)
    split = NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), P("x"))
    example, embed = Example(4, parts=4), sequences.collection(split)
    params = sequences.half_filled(embed)
    local = joined(map(jzch.batch, example.parts[2 * index : 2 * index + 2]))
    batch = jax.tree.map(functools.partial(jax.make_array_from_process_local_data, split), local)
    after, _ = jax.jit(step)(embed, params, batch, example.cotangents)
    gather = jax.jit(lambda tree: tree, out_shardings=NamedSharding(split.mesh, P()))
    tables = (
        {
            name: jzch.lookup(embed.table(each, name), sequences.EVERY_KEY)
            for name in sequences.WIDTHS
        }
        for each in (params, after)
    )
    return jax.device_get(gather((*tables, properties(batch["history"]))))


@pytest.mark.heavy
def test_two_processes_join_their_parts():
    example = Example(4, parts=4)
    expected = layout_of([part["history"].lengths for part in example.parts], ROOM)
    for before, after, layout in children.together(in_a_process, processes=2, devices=2):
        assert_dicts_close(after, example.stepped(before))
        assert [each.tolist() for each in layout] == expected
