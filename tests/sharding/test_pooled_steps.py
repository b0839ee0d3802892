"""What a step that pools at the shards sends, and how it goes with the rest of jzch."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import clicks
from support.clicks import COLUMNS, POOLED, TABLES, TX, assert_same_tables, loss_of, tables_of
from support.harness import KERNEL_ERRORS, OPTIMIZERS, apply, assert_close, normal, through_orbax
from support.marks import slow_except
from support.meshes import ONE, Layout

import jzch
from jzch._in_place import _hlo
from jzch.serving import freeze

pytestmark = pytest.mark.usefixtures("uncached")

TWO, FOUR = Layout((2,)), Layout((4,))
EXPLICIT = Layout((2,), explicit=True, ambient=True)
FEW = ("history", "shop", "city")  # Jagged and fixed, row-wise and table-wise, in two stacks.


@functools.cache
def batches(names=FEW):
    rng = np.random.default_rng(4)
    return [clicks.features_of(clicks.draw(rng, np.arange(1500)), names) for _ in range(7)]


def operations(function, *args):
    """The bytes of each operation's results in the compiled program, by its name."""
    text, found = jax.jit(function).lower(*args).compile().as_text(), collections.defaultdict(list)
    for computation in _hlo.parse(text).computations.values():
        for each in computation.instructions.values():
            name = each.attribute("custom_call_target") or each.opcode
            found[name].append(sum(shape.nbytes for shape in each.shapes))
    return found


def gradient(embed, params, features, **options):
    return jzch.value_and_grad(lambda p: loss_of(embed.apply(p, features, **options)))(params)[1]


@pytest.mark.native
@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 4), (jnp.bfloat16, 2)])
def test_a_pooled_step_has_no_loop_and_sends_its_ids_once_and_a_vector_a_slot(dtype, size):
    # So large that no buffer can be taken for a copy of one.
    tables = {
        n: dataclasses.replace(each, capacity=50_000, segments=8) for n, each in TABLES.items()
    }
    embed = clicks.collection(FOUR, POOLED, tables, dtype=dtype)
    args = *clicks.start(embed), FOUR.put(batches(POOLED)[0])
    found = operations(functools.partial(clicks.train, embed), *args)
    assert not {"while", "conditional", "all-gather", "collective-permute"} & found.keys()
    assert (len(found["jzch_lookup"]), len(found["jzch_update"])) == (2, 1)
    # Of width 8: history, terms, and shop beside tags. Of width 4: words, and city.
    vectors = clicks.EXAMPLES * (3 * 8 + 2 * 4) * size
    ids = clicks.EXAMPLES * 4 * ((10 + 9 + 3) * 5 + (12 + 2) * 3)
    assert sorted(found["all-to-all"]) == [vectors, vectors, ids]
    assert jzch.check_in_place(clicks.stepper(embed), *args)


@pytest.mark.native
@pytest.mark.parametrize(
    ("shape", "combiner", "placement", "loops"),
    [
        ((8, 4), "sum", "row_wise", 0),
        ((8, 3), "sum", "row_wise", 1),
        ((8,), None, "row_wise", 1),
        ((8,), None, "table_wise", 0),
        ((8,), None, range(1, 3), 0),
        ((8, 4), None, "table_wise", 1),
    ],
    ids=str,
)
def test_the_way_follows_a_feature_s_shape_and_its_table_s_place(shape, combiner, placement, loops):
    embed = jzch.linen.EmbedCollection(
        {"a": jzch.TableConfig(100, 4, placement=placement)},
        {"a": jzch.Feature("a", combiner)},
        sharding=NamedSharding(FOUR.mesh, P("x")),
    )
    features = {"a": jzch.ids(np.zeros(shape, int))}
    text = jax.jit(embed.apply).lower(clicks.start(embed)[0], features).as_text()
    assert text.count("stablehlo.all_to_all") == 2
    assert text.count("jzch_merge") == loops


def in_microbatches(embed, params, state, first, second):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    grads = jax.lax.map(functools.partial(gradient, embed, params), stacked)
    return apply(TX, params, state, jzch.accumulate(grads))


def summed_and_clipped(embed, params, state, first, second):
    grads = jzch.accumulate([gradient(embed, params, each) for each in (first, second)])
    return apply(TX, params, state, jzch.optim.clip_by_global_norm(3.0).update(grads, ())[0])


def late(embed, params, state, first, second):
    """The second gradient's rows are those from before the first update, which evicts."""
    for grads in [gradient(embed, params, each) for each in (first, second)]:
        params, state = apply(TX, params, state, grads)
    return params, state


def looked_up_twice(embed, params, state, first, second):
    def loss(params):
        return loss_of(embed.apply(params, first)) * loss_of(embed.apply(params, second)) / 10

    return apply(TX, params, state, jzch.value_and_grad(loss)(params)[1])


def with_negatives(embed, params, state, first, second):
    grads = gradient(embed, params, first), gradient(embed, params, second, touch=False)
    return apply(TX, params, state, jzch.accumulate(grads))


def with_a_feature_unused(embed, params, state, first, _):
    def loss(params):
        return loss_of({k: v for k, v in embed.apply(params, first).items() if k != "history"})

    return apply(TX, params, state, jzch.value_and_grad(loss)(params)[1])


def under_transformations(embed, params, state, first, second):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)

    def loss(params):
        mapped = jax.vmap(lambda each: loss_of(embed.apply(params, each)))(stacked).sum()
        again = jax.checkpoint(lambda: loss_of(embed.apply(params, second)))
        return mapped + jax.lax.cond(first["shop"].present.any(), again, lambda: 0.0)

    each = jax.vmap(functools.partial(gradient, embed, params))(stacked)
    grads = jzch.accumulate([jzch.value_and_grad(loss)(params)[1], jzch.accumulate(each)])
    return apply(TX, params, state, grads)


def in_two_stages(embed, params, state, first, _):
    grads = {}
    for name, ids in first.items():
        table, combiner = embed.table(params["params"], COLUMNS[name].table), COLUMNS[name].combiner
        cotangent = jnp.cos(jzch.lookup(table, ids, combiner=combiner))
        stack = embed._collection()._stack_of(COLUMNS[name].table)
        grads[stack] = grads.get(stack, 0) + jzch.lookup_grad(table, ids, cotangent, combiner)
    return apply(TX, params, state, {"params": grads})


def semi_synchronous(embed, params, state, first, second):
    pipe = jzch.pipeline.semi_sync(embed.apply, lambda _, vectors, __: loss_of(vectors), TX)
    params, state, carry, _ = pipe.step(params, state, pipe.init(params, first), second)
    return pipe.flush(params, state, carry)[:2]


STEPS = [
    in_microbatches,
    summed_and_clipped,
    late,
    looked_up_twice,
    with_negatives,
    with_a_feature_unused,
    under_transformations,
    in_two_stages,
    semi_synchronous,
]


@functools.cache
def tables_after(layout, step, names=FEW, **options):
    embed = clicks.collection(layout, names, **options)
    with layout.context():
        run, held = jax.jit(functools.partial(step, embed)), clicks.start(embed)
        for i in range(6):
            held = run(*held, *layout.put(batches(names)[i : i + 2]))
    return tables_of(embed, held[0])


@pytest.mark.parametrize("step", slow_except([late], STEPS))
@pytest.mark.parametrize("layout", slow_except([TWO], [TWO, EXPLICIT]), ids=["auto", "explicit"])
def test_a_step_of_any_kind_matches_one_device(layout, step):
    expected = tables_after(ONE, step)
    assert jzch.stats(expected["item"]).evicted or step is with_a_feature_unused
    assert_same_tables(tables_after(layout, step), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("step", [late, with_negatives])
def test_so_does_one_whose_tables_are_reached_in_both_ways(step):
    names = (*FEW, "target")
    assert_same_tables(tables_after(TWO, step, names), tables_after(ONE, step, names), 1e-4)


@pytest.mark.slow
@pytest.mark.native
def test_a_semi_synchronous_step_has_no_loop_and_its_carry_fits_one_device():
    carries = []
    for layout in (ONE, TWO):
        embed = clicks.collection(layout, FEW)
        pipe = jzch.pipeline.semi_sync(embed.apply, lambda _, vectors, __: loss_of(vectors), TX)
        (params, state), (first, second) = clicks.start(embed), layout.put(batches()[:2])
        carries.append(pipe.init(params, first))
    assert "while" not in operations(pipe.step, params, state, carries[1], second)
    jax.tree.map(assert_close, *carries)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_vectors_and_gradients_travel_in_the_output_s_dtype_and_are_summed_in_float32(dtype, rng):
    table = TWO.create(100, init=jzch.init.zeros())
    keys = np.arange(8)
    vectors = np.zeros((8, 4), np.float32)
    vectors[:, 0], vectors[:, 1] = 2.0**-10 * keys, normal(rng, 8)
    table = jzch.insert(table, jzch.ids(keys), vectors)
    bags = np.stack([np.repeat(keys, 40), np.tile(keys[:4], 80)])
    cotangents = [normal(rng, 2, 4).astype(dtype), normal(rng, 8, 4).astype(dtype)]
    tx = OPTIMIZERS["sgd"]

    @jax.jit
    def step(table, state):
        def loss(table):
            pooled = jzch.lookup(table, jzch.ids(bags), dtype=dtype, combiner="sum")
            outputs = pooled, jzch.lookup(table, jzch.ids(keys), dtype=dtype)
            pairs = zip(outputs, cotangents, strict=True)
            return sum((a * b).astype(jnp.float32).sum() for a, b in pairs), outputs

        (_, outputs), grads = jzch.value_and_grad(loss, has_aux=True)(table)
        return apply(tx, table, state, grads)[0], outputs

    table, (pooled, singles) = step(table, tx.init(table))
    assert pooled.dtype == singles.dtype == dtype
    np.testing.assert_array_equal(singles, vectors.astype(dtype))
    tolerance = 2e-5 if dtype == jnp.float32 else 2**-6  # A bfloat16 sum would stall far short.
    for column in (0, 1):
        assert_close(pooled[:, column], vectors[bags, column].sum(1), tolerance)
    counts = np.stack([np.bincount(bag, minlength=8) for bag in bags], 1)
    total = counts @ cotangents[0].astype(np.float64) + cotangents[1].astype(np.float64)
    assert_close(jzch.items(table)[1], vectors - 0.1 * total)


@pytest.mark.parametrize("layout", [TWO, EXPLICIT._replace(table=None)], ids=["auto", "explicit"])
def test_a_gradient_can_be_mapped_and_its_update_cannot(layout):
    keys = np.arange(16).reshape(2, 2, 4)

    def gradient_of(table, ids):
        return jzch.value_and_grad(lambda t: jzch.lookup(t, ids, combiner="sum").sum())(table)[1]

    def step(table, state, ids):  # The cotangent is not mapped, so only the ids can be refused.
        return apply(TX, table, state, gradient_of(table, ids))

    with layout.context():
        table, ids = layout.create(), layout.put(jzch.ids(keys))
        grads = jax.jit(jax.vmap(gradient_of, (None, 0)))(table, ids)
        with pytest.raises((TypeError, ValueError), match=r"cannot be vmapped|shard_map"):
            jax.jit(jax.vmap(step, (None, None, 0)))(table, TX.init(table), ids)
        found, sums = jzch.items(jzch.accumulate(grads))
    np.testing.assert_array_equal(found, keys.ravel())
    np.testing.assert_array_equal(sums, np.ones((16, 4)))


def test_the_gradients_of_two_row_wise_tables_can_be_branches_of_a_cond():
    tables = {name: jzch.TableConfig(100, 4) for name in "ab"}
    embed = jzch.linen.EmbedCollection(tables, sharding=NamedSharding(TWO.mesh, P("x")))
    bags = jzch.bags([[1, 2], [3, 4]])

    @jax.jit
    def step(params, state, is_first):
        ways = (functools.partial(gradient, embed, params, {name: bags}) for name in "ab")
        return apply(TX, params, state, jax.lax.cond(is_first, *ways))[0]

    held = tables_of(embed, step(*clicks.start(embed), False))
    assert [jzch.items(held[name])[0].tolist() for name in "ab"] == [[], [1, 2, 3, 4]]


@pytest.mark.slow
def test_row_wise_tables_go_on_from_wherever_stock_orbax_left_them(tmp_path):
    def collection(layout):
        tables = {n: jzch.TableConfig(60, 8, segments=2) for n in ("item", "query")}
        return clicks.collection(layout, ("history", "terms"), tables)

    saved, embed, features = collection(TWO), collection(FOUR), batches(("history", "terms"))
    held = clicks.stepper(saved)(*clicks.start(saved), TWO.put(features[0]))[:2]
    moved = through_orbax(tmp_path / "saved", held, like := clicks.start(embed))
    layouts = [np.asarray(tables_of(embed, each[0])["query"].layout) for each in (moved, like)]
    assert (layouts[0] != layouts[1]).any()
    expected = clicks.stepper(saved)(*held, TWO.put(features[1]))[0]
    actual = clicks.stepper(embed)(*moved, FOUR.put(features[1]))[0]
    assert_same_tables(tables_of(embed, actual), tables_of(saved, expected))


@pytest.mark.slow
def test_a_bag_s_weights_get_their_gradient():
    def slopes(layout):
        embed, features = clicks.collection(layout, FEW), layout.put(batches()[0])
        history = features["history"]

        def loss(weights, params):
            moved = jax.tree.map(lambda leaf: weights if leaf is history.weights else leaf, history)
            return loss_of(embed.apply(params, features | {"history": moved}))

        return jax.jit(jax.grad(loss))(history.weights, clicks.start(embed)[0])

    assert_close(slopes(FOUR), slopes(ONE))


@pytest.mark.parametrize(
    ("layout", "portable"),
    [
        (FOUR, False),
        pytest.param(Layout((3,)), False, marks=pytest.mark.slow),
        pytest.param(Layout((2, 2), "y", ("x", "y")), True, marks=pytest.mark.slow),
    ],
    ids=["4", "3", "2x2-portable"],
)
def test_frozen_tables_are_read_in_both_ways(layout, portable):
    embed, features = clicks.collection(ONE), batches(tuple(COLUMNS))
    params, _, _ = clicks.stepper(embed)(*clicks.start(embed), features[0])
    expected = jax.jit(embed.apply)(freeze(params, "int8"), features[1])
    rows = NamedSharding(layout.mesh, P(layout.table))
    args = freeze(params, "int8", sharding=rows, portable=portable), layout.put(features[1])
    jax.tree.map(assert_close, jax.jit(embed.apply)(*args), expected)
    assert not portable or "jzch_" not in jax.jit(embed.apply).lower(*args).as_text()


@pytest.mark.native
def test_a_frozen_shard_reads_only_its_share_of_single_ids():
    table = jzch.insert(ONE.create(), jzch.ids([1, 2]), np.ones((2, 4)))
    frozen = freeze(table, "float32", sharding=NamedSharding(FOUR.mesh, P("x")))
    found = operations(jzch.lookup, frozen, FOUR.put(jzch.ids(np.arange(40_000))))
    (read,) = found["jzch_lookup"]
    assert read < 40_000 / 3 * (4 * 4 + 4)  # A vector and a row for each id.
    assert sum(found["all-reduce"]) < 100


def test_tables_that_stock_orbax_left_on_other_shards_are_refused_until_they_are_moved(tmp_path):
    def collection(first, second):
        places = {"shop": range(first, first + 1), "tag": range(second, second + 1)}
        tables = {n: jzch.TableConfig(60, 8, placement=place) for n, place in places.items()}
        return clicks.collection(TWO, ("shop", "tags"), tables)

    saved, embed = collection(0, 1), collection(1, 0)
    features = TWO.put(batches(("shop", "tags"))[0])
    params, state, _ = clicks.stepper(saved)(*clicks.start(saved), features)
    expected, like = saved.apply(params, features), clicks.start(embed)
    params, state = through_orbax(tmp_path / "saved", (params, state), like)
    with pytest.raises(ValueError, match=r"other shards.*jzch\.checkpoint\.restore"):
        embed.apply(params, features)
    assert np.isnan(jax.jit(embed.apply)(params, features)["shop"]).all()
    with pytest.raises(KERNEL_ERRORS, match="other shards"):
        jzch.stats(jax.jit(functools.partial(clicks.train, embed))(params, state, features)[0])
    params, _ = jzch.checkpoint.restore(tmp_path / "saved", like)
    jax.tree.map(assert_close, embed.apply(params, features), expected)
