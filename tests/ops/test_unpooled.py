"""Bags that give a vector for each entry, and features that do not touch, against dense tables."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import sequences
from support.harness import UNIT_SGD, apply, assert_close, assert_same_bits
from support.marks import each_backend, slow_except
from support.sequences import (
    FEATURES,
    HELD,
    TOUCHED,
    Example,
    assert_dicts_close,
    assert_stepped,
    dense,
    loss_of,
    step,
)

import jzch

EMBED = sequences.collection()
packs = pytest.mark.parametrize("pack", [dict, jzch.batch], ids=["dict", "batch"])
runs = pytest.mark.parametrize("run", [jax.jit, lambda f: f], ids=["jit", "eager"])
unpooled = functools.partial(jzch.lookup, pooled=False)


@pytest.fixture(scope="module")
def params():
    return sequences.half_filled(EMBED)


@pytest.fixture(scope="module")
def table():
    return jzch.insert(jzch.Table.create(100, 2), jzch.ids([1, 2, 3]), [[1, 2], [3, 4], [5, 6]])


@each_backend
@packs
@runs
def test_a_step_is_that_of_dense_tables(params, pack, run, backend):
    example = Example(0, parts=3)
    after, found = run(step)(EMBED, params, example.given(pack), example.cotangents)
    assert_dicts_close(found, example.vectors(dense(EMBED, params)))
    assert_stepped(EMBED, example, params, after)


@pytest.mark.slow
@packs
@runs
def test_strict_settings_of_jax(params, pack, run):
    def use(params, given, cotangents):
        history = jzch.bags(given["history"], keep_last=2)
        return step(EMBED, params, given, cotangents)[0], sequences.properties(history)

    example = Example(0, parts=2)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        after, layout = run(use)(params, jax.device_put(example.given(pack)), example.cotangents)
    assert_stepped(EMBED, example, params, after)
    lengths = np.minimum(example.given()["history"].lengths, 2)
    assert [each.tolist() for each in layout] == sequences.layout_of([lengths], 16)
    assert {each.dtype for each in layout} == {np.dtype(np.int32)}


@pytest.mark.native
@packs
def test_pooled_and_unpooled_features_take_one_lookup_and_one_update(params, pack):
    def calls(example):
        def train(params, state, *args):
            return apply(
                UNIT_SGD, params, state, jzch.value_and_grad(loss_of, True)(params, *args)[1]
            )

        args = params, UNIT_SGD.init(params), EMBED, example.given(pack), example.cotangents
        return re.findall(r"@(jzch_\w+)", jax.jit(train).lower(*args).as_text())

    assert calls(Example(1, names=TOUCHED)) == ["jzch_lookup", "jzch_update"]
    assert calls(Example(1)).count("jzch_lookup") == 1


@packs
def test_a_step_is_in_place(pack):
    embed = jzch.Collection({n: jzch.TableConfig(50_000, 4) for n in ("item", "tag")}, FEATURES)
    params, given = embed.init(), Example(1).given(pack)

    @jax.jit(donate_argnums=(0, 1))
    def train(params, state, given):
        loss = lambda params: sum(map(jnp.sum, embed.lookup(params, given).values()))  # noqa: E731
        return apply(UNIT_SGD, params, state, jzch.value_and_grad(loss)(params)[1])

    assert jzch.check_in_place(train, params, UNIT_SGD.init(params), given).ok


@each_backend
@runs
@pytest.mark.parametrize("name", ["history", "dwell", "skipped"])
def test_one_table_and_lookup_grad(params, name, run, backend):
    example, feature = Example(2, parts=2, names=[name]), FEATURES[name]
    bags, cotangent, before = example.given()[name], example.cotangents[name], dense(EMBED, params)
    table = jzch.Table.create(256, cotangent.shape[1], init=jzch.init.zeros())
    before[feature.table] *= HELD[:, None]
    table = jzch.insert(table, sequences.EVERY_KEY[HELD], before[feature.table][HELD])

    def both(table, bags):
        options = {"pooled": False, "touch": feature.touch}
        loss = lambda table: jnp.vdot(jzch.lookup(table, bags, **options), cotangent)  # noqa: E731
        grads = (
            jzch.value_and_grad(loss)(table)[1],
            jzch.lookup_grad(table, bags, cotangent, **options),
        )
        assert jax.tree.structure(grads[0]) == jax.tree.structure(grads[1])
        return unpooled(table, bags), [
            apply(UNIT_SGD, table, UNIT_SGD.init(table), g)[0] for g in grads
        ]

    found, trained = run(both)(table, jax.device_put(bags))
    assert_close(found, example.vectors(before)[name])
    for after in trained:
        assert_close(
            jzch.lookup(after, sequences.EVERY_KEY), example.stepped(before)[feature.table]
        )


@runs
def test_weighted_entries_sum_to_the_pooled_bags_and_their_weights_are_learned(table, run):
    bags = jzch.bags([[1, None, 2], [], [3]], weights=[[2, 9, -1], [], [0.5]], pad_to=6)
    found = run(unpooled)(table, bags)
    assert found.tolist() == [[2, 4], [0, 0], [-3, -4], [2.5, 3], [0, 0], [0, 0]]
    assert_close(jax.ops.segment_sum(found, bags.segment_ids, 3), jzch.lookup(table, bags))

    def loss(both):
        return unpooled(both[0], jzch.bags(bags.values, bags.lengths, both[1])).sum()

    grad, slopes = run(jzch.value_and_grad(loss))((table, jnp.asarray(bags.weights)))[1]
    assert slopes.tolist() == [3, 0, 7, 11, 0, 0]
    assert jzch.items(grad)[1].tolist() == [[2, 2], [-1, -1], [0.5, 0.5]]


@runs
def test_a_nan_in_the_cotangent_of_padding_trains_nothing(table, run):
    bags, cotangent = jzch.bags([[1, None]], pad_to=3), np.float32([[1, 1], *[[np.nan] * 2] * 2])
    grad = run(jzch.value_and_grad(lambda table: jnp.vdot(unpooled(table, bags), cotangent)))(table)
    after, _ = apply(UNIT_SGD, table, UNIT_SGD.init(table), grad[1])
    assert jzch.items(after)[1].tolist() == [[0, 1], [3, 4], [5, 6]]


@runs
@pytest.mark.parametrize(("rows", "pad_to"), [([], 0), ([], 2), ([[], []], 0), ([[], []], 3)])
def test_bags_with_no_entries(table, run, rows, pad_to):
    found = run(unpooled)(table, jzch.bags(rows, pad_to=pad_to))
    np.testing.assert_array_equal(found, np.zeros((pad_to, 2), np.float32), strict=True)


def scanned(params, embed, stacked, cotangents):
    return jax.lax.map(
        lambda each: loss_of(params, embed, *each)[0], (stacked, cotangents)
    ).sum(), 0


def mapped(params, embed, stacked, cotangents):
    return jax.vmap(lambda *each: loss_of(params, embed, *each)[0])(stacked, cotangents).sum(), 0


def rematted(params, *args):
    return jax.checkpoint(scanned)(params, *args)


@packs
@pytest.mark.parametrize("loss", slow_except([scanned, mapped], [scanned, mapped, rematted]))
@pytest.mark.parametrize("names", slow_except([FEATURES], [FEATURES, ["dwell"], ["skipped"]]))
def test_gradients_pass_through_transforms(params, loss, pack, names):
    example = Example(3, parts=2, names=names)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(pack, example.parts))
    cotangents = {k: v.reshape(2, -1, v.shape[1]) for k, v in example.cotangents.items()}
    after, _ = jax.jit(functools.partial(step, loss=loss))(EMBED, params, stacked, cotangents)
    assert_stepped(EMBED, example, params, after)


@packs
@runs
def test_frozen_tables_and_other_dtypes(params, pack, run):
    example = Example(4, parts=2)
    frozen, expected = jzch.serving.freeze(params, "float32"), example.vectors(dense(EMBED, params))
    assert_dicts_close(run(EMBED.lookup)(frozen, example.given(pack)), expected)
    found = run(functools.partial(EMBED.lookup, dtype=jnp.bfloat16))(params, example.given(pack))
    assert_same_bits(found["history"], expected["history"].astype(jnp.bfloat16))
    assert_close(found["dwell"].astype(np.float32), expected["dwell"], 2**-7)


def test_a_lookup_with_touch_false_touches_no_feature(params):
    example = Example(5)

    def loss(params, embed, given, cotangents):
        return sum(map(jnp.sum, embed.lookup(params, given, touch=False).values())), 0

    after, _ = jax.jit(functools.partial(step, loss=loss))(EMBED, params, example.given(), None)
    assert [len(jzch.items(EMBED.table(after, name))[0]) for name in ("item", "tag")] == [20, 20]


@runs
def test_only_the_touched_features_of_a_call_are_counted(run):
    features = {"a": jzch.Feature("t", touch=False), "b": "t", "c": jzch.Feature("t", touch=False)}
    embed = jzch.Collection({"t": jzch.TableConfig(100, 1, init=jzch.init.zeros())}, features)
    params = embed.init()

    @run
    def train(params, state, batch):
        def loss(params):
            return (embed.lookup(params, batch, concatenate=True) @ jnp.array([1.0, 10, 100])).sum()

        return apply(UNIT_SGD, params, state, jzch.value_and_grad(loss)(params)[1])

    state = UNIT_SGD.init(params)
    for a, b, c in [([1, 9], [1, 2], [2, 2]), ([2, 2], [1, 3], [9, 3])]:
        params, state = train(params, state, jzch.batch({"a": a, "b": b, "c": c}))
    table = embed.table(params, "t")
    assert [each.tolist() for each in jzch.items(table)] == [[1, 2, 3], [[-21], [-212], [-110]]]
    assert jzch.frequency(table, jzch.ids([1, 2, 3, 9])).tolist() == [1, 0.5, 0.5, 0]


@packs
def test_ids_without_a_row_train_the_learned_vector(pack):
    embed, example = sequences.collection(init=jzch.init.learned()), Example(6, parts=2)
    params, unknown = sequences.half_filled(embed), jzch.ids([12345])
    after, found = jax.jit(step)(embed, params, example.given(pack), example.cotangents)
    assert_dicts_close(found, example.vectors(dense(embed, params)))
    for table in ("item", "tag"):
        own = [name for name in FEATURES if FEATURES[name].table == table]
        total = sum(
            (example.picks[name].T @ example.cotangents[name])[~HELD].sum(0) for name in own
        )
        old, new = (jzch.lookup(embed.table(each, table), unknown)[0] for each in (params, after))
        assert_close(old - new, total)


@packs
def test_a_pipeline_trains_them(params, pack):
    example = Example(7, parts=2)

    def loss(params, found, batch):
        return sum(jnp.vdot(found[name], each) for name, each in example.cotangents.items())

    pipe = jzch.pipeline.semi_sync(EMBED.lookup, loss, UNIT_SGD)
    carry = pipe.init(params, example.given(pack))
    after, *_ = jax.jit(pipe.step)(params, UNIT_SGD.init(params), carry, example.given(pack))
    assert_stepped(EMBED, example, params, after)


def test_a_pipeline_learns_the_weights_of_entries(table):
    def embed(params, bags):
        return unpooled(params["t"], jzch.bags(bags.values, bags.lengths, params["w"]))

    params, bags = {"t": table, "w": jnp.array([1.0, 2])}, jzch.bags([[1, 3]])
    tx = jzch.optim.partition(UNIT_SGD, dense=optax.sgd(1.0))
    pipe = jzch.pipeline.semi_sync(embed, lambda params, vectors, bags: vectors.sum(), tx)
    after, *_ = jax.jit(pipe.flush)(params, tx.init(params), pipe.init(params, bags))
    assert after["w"].tolist() == [1 - 3, 2 - 11]
    assert jzch.items(after["t"])[1].tolist() == [[0, 1], [3, 4], [3, 4]]


def test_microbatches_are_accumulated(params):
    example = Example(9, parts=2)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(jzch.batch, example.parts))
    cotangents = {k: 2 * v.reshape(2, -1, v.shape[1]) for k, v in example.cotangents.items()}
    mean = jzch.value_and_grad(lambda p, *args: loss_of(p, EMBED, *args)[0], accumulate=True)
    grads = jax.jit(mean)(params, stacked, cotangents)[1]
    assert_stepped(EMBED, example, params, apply(UNIT_SGD, params, UNIT_SGD.init(params), grads)[0])


def test_a_tiered_table_trains_as_a_large_one_does(rng):
    features = {"history": jzch.Feature("t", pooled=False), "no": jzch.Feature("t", touch=False)}
    embeds = [
        jzch.Collection({"t": jzch.TableConfig(n, 2, eviction=None)}, features) for n in (64, 4096)
    ]
    tier, trees = jzch.tiers.Tier(jzch.tiers.HostStore()), [each.init() for each in embeds]
    states = [UNIT_SGD.init(each) for each in trees]

    @jax.jit
    def train(embed, params, state, batch):
        def loss(params):
            return sum(jnp.sum(jnp.cos(each + 1)) for each in embed.lookup(params, batch).values())

        value, grads = jzch.value_and_grad(loss)(params)
        return *apply(UNIT_SGD, params, state, grads), value

    for _ in range(20):
        history = [rng.integers(300, size=n) for n in rng.integers(9, size=4)]
        batch = jzch.batch(
            {"history": history, "no": rng.integers(300, size=4)}, pad_to={"history": 32}
        )
        trees[0], states[0] = tier.fetch(trees[0], states[0], batch)
        trees, states, losses = map(
            list, zip(*map(train, embeds, trees, states, [batch] * 2), strict=True)
        )
        assert_close(*losses)


def test_a_bucketed_function_pools_them_itself(table):
    def latest(table, batch):
        bags = batch["history"]
        vectors = unpooled(table, bags) * (bags.positions + 1)[:, None]
        return jax.ops.segment_sum(vectors, bags.segment_ids, len(bags))

    frozen, batch = (
        jzch.serving.freeze(table, "float32"),
        jzch.batch({"history": [[1, 2], [], [3]] * 3}),
    )
    serve = jzch.serving.bucketed(latest, sizes=[2, 4], entries=2)
    assert serve(frozen, batch).tolist() == [[7, 10], [0, 0], [5, 6]] * 3
    for entries in (1, 2):
        serve = jzch.serving.bucketed(unpooled, sizes=[4], entries=entries)
        with pytest.raises(ValueError, match=r"pooled=False.*segment_ids"):
            serve(frozen, batch["history"])


def test_the_modules_take_pooled(table):
    bags, expected = jzch.bags([[3], [1, 2]], pad_to=4), [[5, 6], [1, 2], [3, 4], [0, 0]]
    for module in jzch.linen.Embed(100, 2), jzch.linen.EmbedBag(100, 2, "mean"):
        assert module.apply({"params": {"table": table}}, bags, pooled=False).tolist() == expected
    for kind in jzch.nnx.EmbedBag, jzch.nnx.Embed:
        module = kind(100, 2, rngs=nnx.Rngs(0))
        module.table = jax.tree.map(jnp.copy, table)
        assert nnx.jit(lambda m, b: m(b, pooled=False))(module, bags).tolist() == expected
    for call in module, functools.partial(jzch.linen.Embed(100, 2).init, jax.random.key(0)):
        with pytest.raises(TypeError, match="EmbedBag, or pass pooled=False"):
            call(bags)


def test_the_collection_modules_follow_their_features(params):
    example, tables = Example(10, parts=2), EMBED._configs
    batch, module = example.given(jzch.batch), jzch.linen.EmbedCollection(tables, FEATURES)
    found = jax.jit(module.apply)({"params": params}, batch)
    assert_dicts_close(found, example.vectors(dense(EMBED, params)))
    model = jzch.nnx.EmbedCollection(tables, FEATURES, rngs=nnx.Rngs(0))
    initial = {
        name: np.array(jzch.lookup(model.table(name), sequences.EVERY_KEY)) for name in tables
    }
    assert_dicts_close(nnx.jit(lambda m, b: m(b))(model, batch), example.vectors(initial))


@runs
def test_a_vmap_over_only_the_weights_and_of_lookup_grad(table, run):
    def weighted(table, weights):
        bags = jzch.bags([1, 3], [2], weights, pad_to=3)
        vectors = unpooled(table, bags)
        return vectors, jzch.lookup_grad(table, bags, jnp.ones_like(vectors), pooled=False)

    vectors, grads = run(jax.vmap(weighted, (None, 0)))(table, jnp.array([[1.0, 2], [3, 0]]))
    assert vectors.tolist() == [[[1, 2], [10, 12], [0, 0]], [[3, 6], [0, 0], [0, 0]]]
    assert jzch.items(jzch.accumulate(grads))[1].tolist() == [[4, 4], [2, 2]]


def test_bad_settings_are_refused(table):
    bags = jzch.bags([[1]])
    for call in (
        functools.partial(jzch.lookup, table, bags),
        functools.partial(jzch.lookup_grad, table, bags, [[1, 1]]),
        functools.partial(jzch.Feature, "item"),
    ):
        with pytest.raises(ValueError, match="combiner='mean' pools each bag, but pooled=False"):
            call(combiner="mean", pooled=False)
        for name in ("pooled", "touch"):
            with pytest.raises(TypeError, match=f"{name} must be True or False"):
                call(**{name: "no"})
    with pytest.raises(ValueError, match=r"shape, \(1, 2\).*pooled=False"):
        jzch.lookup_grad(table, jzch.bags([[1, 2]]), np.ones((2, 2)))
    assert unpooled(table, jzch.ids([[1, 2]])).tolist() == [[[1, 2], [3, 4]]]


@packs
@runs
def test_sequences_of_the_same_lengths_are_concatenated(params, pack, run):
    rows = [[0, 2 << 31], [], [4 << 31]]
    given = {
        "dwell": jzch.bags(rows[::-1], pad_to=6),
        "history": jzch.bags([[0], [], [0, 1 << 31]], pad_to=6),
    }
    join, tables = run(functools.partial(EMBED.lookup, concatenate=True)), dense(EMBED, params)
    expected = np.hstack([tables["item"][[0, 0, 1]], tables["tag"][[4, 0, 2]]])
    assert_close(join(params, pack(given)), np.pad(expected, ((0, 3), (0, 0))))

    other = pack(given | {"dwell": jzch.bags(rows, pad_to=6)})
    if run is jax.jit:
        assert np.isnan(join(params, other)).all()
    else:
        with pytest.raises(ValueError, match="need bags of the same lengths"):
            join(params, other)
    with pytest.raises(ValueError, match="with the same pad_to"):
        join(params, pack(given | {"dwell": jzch.bags(rows[::-1], pad_to=9)}))
    # There are as many entries as examples, so the shapes alone would allow this.
    with pytest.raises(ValueError, match=r"cannot join \['history'\].*to \['target'\]"):
        join(params, pack({"history": jzch.bags(rows), "target": jzch.ids([1, 2, 3])}))


def with_lengths(bags, lengths):
    return jax.tree.map(lambda leaf: np.int32(lengths) if leaf is bags.lengths else leaf, bags)


BAGS = jzch.bags([[1, 2], [3], [None, 2, 1], [3]], pad_to=8)
DAMAGED = {
    "sliced": jax.tree.map(lambda leaf: leaf[:2], BAGS),
    "reversed": jax.tree.map(lambda leaf: leaf[::-1], jzch.bags([[1, 2]], pad_to=3)),
    "too long": with_lengths(BAGS, [2, 1, 3, 9]),
    "too short": with_lengths(BAGS, [1, 1, 3, 1]),
    "moved": with_lengths(BAGS, [1, 2, 3, 1]),
    "negative": with_lengths(jzch.bags([[1], []]), [1, -1]),
    "cut padding": jax.tree.map(lambda leaf: leaf[:2], jzch.bags([[1, None, None]])),
}


@each_backend
@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_bags_raise_or_read_nan_that_no_mask_hides(table, name, backend):
    bags = DAMAGED[name]
    shorten = functools.partial(jzch.bags, keep_last=1)
    assert np.isnan(
        jax.jit(lambda table, bags: jzch.lookup(table, shorten(bags)))(table, bags)
    ).all()
    for call in functools.partial(unpooled, table), sequences.properties, shorten:
        with pytest.raises(ValueError, match="ids are not those of their bags"):
            call(bags)

    def loss(table, bags):
        sums = jax.ops.segment_sum(unpooled(table, bags), bags.segment_ids, len(bags))
        return sums.sum(), sums

    (_, sums), grad = jax.jit(jzch.value_and_grad(loss, has_aux=True))(table, bags)
    assert np.isnan(sums[: bags.values.size]).all()
    assert jzch.items(grad)[0].size == 0


@pytest.mark.parametrize("name", ["too long", "too short", "negative", "cut padding"])
def test_bags_with_wrong_lengths_are_not_packed(name):
    with pytest.raises(ValueError, match="ids are not those of their bags"):
        jzch.batch({"history": DAMAGED[name]})


@each_backend
def test_a_damaged_batch_trains_only_its_other_features(params, backend):
    example = Example(8, names=["history", "target"])
    shuffled = jax.tree.map(lambda words: words[::-1], example.given(jzch.batch))
    after, found = jax.jit(step)(EMBED, params, shuffled, example.cotangents)
    assert np.isnan(found["history"]).all()
    example.picks = {"target": example.picks["target"][::-1]}
    assert_stepped(EMBED, example, params, after)


def test_a_run_that_does_not_fit_reads_nan(table):
    found = jax.jit(lambda bags: jax.vmap(functools.partial(unpooled, table))(bags.split(2, 3)))(
        BAGS
    )
    assert found[0].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert np.isnan(found[1]).all()


def test_an_exported_program_takes_any_number_of_entries(table):
    def program(table, values, lengths):
        bags = jzch.bags(values, lengths)
        return unpooled(table, bags) * bags.positions[:, None], bags.offsets

    frozen = jzch.serving.freeze(table, "float32", portable=True)
    args = jzch.ids([1, 2, 3]), np.int32([1, 2])
    specs = jax.export.symbolic_args_specs((frozen, *args), (None, "e", "b"))
    exported = jax.export.export(jax.jit(program))(*specs)
    found, offsets = exported.call(frozen, jzch.ids([1, 2, 3, None]), np.int32([0, 3, 0]))
    assert (found.tolist(), offsets.tolist()) == ([[0, 0], [3, 4], [10, 12], [0, 0]], [0, 0, 3, 3])


def test_a_feature_from_an_older_pickle_is_pooled_and_touches():
    old = object.__new__(jzch.Feature)
    vars(old).update(table="item", combiner="mean")
    assert pickle.loads(pickle.dumps(old)) == jzch.Feature("item", "mean", pooled=True, touch=True)
    assert pickle.loads(pickle.dumps(FEATURES)) == FEATURES
