"""A collection gives for a `jzch.batch` what it gives for the dict of its features."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import export
from support.harness import assert_close, assert_same_bits, through_orbax
from support.marks import each_backend, needs_devices, slow_except
from support.meshes import LAYOUTS, each_layout

import jzch
from jzch.tiers import HostStore, Tier

WIDTHS = {"user": 2, "item": 4}
TABLES = {name: jzch.TableConfig(200, width, eviction=None) for name, width in WIDTHS.items()}
FEATURES = {
    "viewer": jzch.Feature("user"),
    "seen": jzch.Feature("item", "mean"),
    "rated": jzch.Feature("item"),
    "pair": jzch.Feature("item", "sum"),
}
EMBED = jzch.linen.EmbedCollection(TABLES, FEATURES)
KEYS = [2**63 + 2**32 * n + n % 3 for n in range(30)]
VECTORS = {name: np.random.default_rng(n).normal(size=(30, n)) for name, n in WIDTHS.items()}
TX = jzch.optim.partition(jzch.optim.rowwise_adagrad(0.1))


class Examples:
    """Seeded examples, as lists, as a dict of features, and as a batch."""

    def __init__(self, seed, count=8):
        rng = np.random.default_rng(seed)

        def draw(n):
            return [[*KEYS, None, None, None][i] for i in rng.integers(33, size=n)]

        self.lists = {name: list(map(draw, rng.integers(4, size=count))) for name in FEATURES}
        self.lists |= {"viewer": [draw(1) for _ in range(count)]}
        self.lists |= {"pair": [draw(2) for _ in range(count)]}
        self.weights = [rng.normal(size=len(bag)) for bag in self.lists["rated"]]
        self.features = {
            "viewer": jzch.ids(self.lists["viewer"])[:, 0],
            "seen": jzch.bags(self.lists["seen"], pad_to=3 * count),
            "rated": jzch.bags(self.lists["rated"], weights=self.weights, pad_to=4 * count),
            "pair": jzch.ids(self.lists["pair"]),
        }
        self.batch = jzch.batch(self.features)

    def expected(self):
        """The concatenated vectors, by NumPy."""

        def pool(name, example):
            feature, bag = FEATURES[name], self.lists[name][example]
            weights = self.weights[example] if name == "rated" else np.ones(len(bag))
            rows = VECTORS[feature.table]
            terms = [w * rows[KEYS.index(key)] for key, w in zip(bag, weights, strict=True) if key]
            return sum(terms, 0 * rows[0]) / (max(len(terms), 1) if name == "seen" else 1)

        examples = range(len(self.weights))
        return np.array([np.hstack([pool(name, n) for name in FEATURES]) for n in examples])


def filled(embed=EMBED):
    params = embed.init(jax.random.key(0), {})["params"]
    for name, vectors in VECTORS.items():
        table = jzch.insert(embed.table(params, name), jzch.ids(KEYS), vectors)
        params = embed.with_table(params, name, table)
    return params


@pytest.fixture(scope="module")
def params():
    return filled()


def vectors_of(params, inputs, embed=EMBED, **options):
    return embed.apply({"params": params}, inputs, concatenate=True, **options)


def train(params, state, inputs, embed=EMBED, touch=True):
    def loss(params):
        vectors = vectors_of(params, inputs, embed, touch=touch)
        return jnp.sin(vectors).sum(), vectors

    (_, vectors), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, vectors


@each_backend
def test_a_lookup_gives_the_vectors_of_each_column(params, backend):
    examples = Examples(0)
    assert_close(jax.jit(vectors_of)(params, examples.batch), examples.expected())


@pytest.mark.kernels
@pytest.mark.parametrize("touch", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_step_gives_the_bits_of_the_dict(params, touch):
    examples, step = Examples(0), jax.jit(functools.partial(train, touch=touch))
    found = step(params, TX.init(params), examples.batch)
    assert_same_bits(found, step(params, TX.init(params), examples.features))
    assert_close(found[2], examples.expected())


@pytest.mark.parametrize("put", [lambda batch: batch, jax.device_put], ids=["host", "device"])
def test_eager_calls_give_the_bits_of_the_dict(params, put):
    examples = Examples(1)
    for tree in params, jzch.serving.freeze(params, "float32"):
        found = EMBED.apply({"params": tree}, put(examples.batch))
        assert_same_bits(found, EMBED.apply({"params": tree}, examples.features))
        assert_close(vectors_of(tree, put(examples.batch)), examples.expected())


@pytest.mark.slow
def test_an_eager_step_gives_the_bits_of_the_dict(params):
    examples, state = Examples(2), TX.init(params)
    assert_same_bits(train(params, state, examples.batch), train(params, state, examples.features))


def test_a_feature_is_taken_out_inside_jit(params):
    first, second = Examples(3, 4), Examples(4, 4)
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), first.batch, second.batch)
    found = jax.jit(lambda params, batch: vectors_of(params, dict(batch)))(params, joined)
    assert_close(found, np.vstack([first.expected(), second.expected()]))


def test_outputs_are_concatenated_in_the_order_of_their_declaration():
    inputs = {"item": jzch.ids([1, 2]), "user": jzch.ids([3, 4])}
    embed = jzch.nnx.EmbedCollection(TABLES, rngs=nnx.Rngs(0))
    apart = embed(inputs)
    for each in inputs, jzch.batch(inputs):
        assert_same_bits(embed(each, concatenate=True), np.hstack([apart["user"], apart["item"]]))
    assert_same_bits(embed({"item": inputs["item"]}, concatenate=True), apart["item"])
    linen = jzch.linen.EmbedCollection(TABLES)
    apart, variables = linen.init_with_output(jax.random.key(0), inputs)
    found = linen.apply(variables, inputs, concatenate=True)
    assert_same_bits(found, np.hstack([apart["user"], apart["item"]]))
    for wrong in {}, inputs | {"item": jzch.ids([[1], [2]])}:
        with pytest.raises(ValueError, match="a vector of each for every example"):
            embed(wrong, concatenate=True)
    with pytest.raises(ValueError, match="keys among"):
        embed(jzch.batch({"label": [1]}))


@pytest.mark.parametrize("combiner", slow_except(["mean"], [None, "mean"]))
def test_concatenated_features_train_as_their_dict_does(combiner):
    widths = {"a": 4, "b": 4, "c": 2, "d": 4, "e": 4, "f": 4}
    tables = {name: jzch.TableConfig(100, width) for name, width in widths.items()}
    features = {name: jzch.Feature(name, combiner) for name in tables}
    embed = jzch.linen.EmbedCollection(tables, features | {"e2": features["e"]})
    drawn = np.random.default_rng(0).choice(np.array([*KEYS[:9], None]), (7, 6, 3))
    inputs = dict(zip([*tables, "e2"], map(jzch.ids, drawn.tolist()), strict=True))
    if combiner:
        inputs["f"] = inputs["f"][:, :2]

    def apart(variables, inputs, **_):
        found = embed.apply(variables, inputs)
        return jnp.concatenate([found[name] for name in [*tables, "e2"]], -1)

    def twice(embed, params, inputs):
        step = jax.jit(functools.partial(train, embed=embed))
        return step(*step(params, TX.init(params), inputs)[:2], inputs)[2]

    params = embed.init(jax.random.key(0), {})["params"]
    expected = twice(SimpleNamespace(apply=apart), params, inputs)
    with jax.numpy_rank_promotion("raise"):
        assert_close(twice(embed, params, jzch.batch(inputs)), expected)


def alike(**options):
    embed = jzch.linen.EmbedCollection(dict.fromkeys("abc", TABLES["item"]), **options)
    batch = jzch.batch({name: KEYS[n : n + 16] for n, name in enumerate("abc")})
    return embed, embed.init(jax.random.key(0), {})["params"], batch


def after_a_step(embed, params, batch):
    params, _, _ = jax.jit(functools.partial(train, embed=embed))(params, TX.init(params), batch)
    return jax.jit(embed.apply)({"params": params}, batch)


@pytest.mark.slow
@each_layout("4-set-mesh", "2x4-explicit-both-axes")
def test_features_that_are_alike_train_on_a_mesh_as_off_it(layout, uncached):
    expected = after_a_step(*alike())
    with layout.context():
        embed, params, batch = alike(sharding=jax.NamedSharding(layout.mesh, jax.P(layout.table)))
        found = after_a_step(embed, params, layout.put(batch))
    for name in "abc":
        assert_close(found[name], expected[name])


@needs_devices(4)
def test_neighbours_may_be_sharded_differently_on_the_pooled_axis():
    features = {name: jzch.Feature("item", "sum") for name in "ab"}
    embed = jzch.linen.EmbedCollection(TABLES, features)
    ids = jzch.ids(np.array(KEYS[:8], np.uint64).reshape(4, 2))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        inputs = {"a": jax.device_put(ids, jax.P("x", "y")), "b": jax.device_put(ids, jax.P("x"))}
        found = jax.jit(functools.partial(vectors_of, embed=embed))(filled(embed), inputs)
    assert_close(found, np.tile(VECTORS["item"][:8].reshape(4, 2, 4).sum(1), 2))


@pytest.mark.parametrize("run", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_a_pipeline_takes_a_batch_on_the_host(run):
    embed, params, batch = alike()
    look_up = functools.partial(vectors_of, embed=embed)
    pipe = jzch.pipeline.semi_sync(look_up, lambda _, vectors, __: jnp.sin(vectors).sum(), TX)
    found, *_ = run(pipe.step)(params, TX.init(params), pipe.init(params, batch), batch)
    expected = after_a_step(embed, params, batch)
    assert_close(look_up(found, batch), np.hstack([expected[name] for name in "abc"]))


def test_a_transform_that_sorts_a_modules_dicts_keeps_the_columns(params):
    class Parent(nn.Module):
        embed: nn.Module

        def __call__(self, batch):
            return self.embed(batch, concatenate=True)

    examples = Examples(0)
    found = nn.remat(Parent)(EMBED).apply({"params": {"embed": params}}, examples.batch)
    assert_close(found, examples.expected())


@pytest.mark.parametrize("rows", [[0, 1, 2], [None, 1, None], [None] * 3], ids=str)
def test_a_combiner_does_not_pool_across_examples(params, rows):
    batch = jzch.batch({"seen": [None if row is None else KEYS[row] for row in rows]})
    expected = [np.zeros(4) if row is None else VECTORS["item"][row] for row in rows]
    assert_close(jax.jit(vectors_of)(params, batch), np.array(expected))


def test_stacked_runs_have_no_length_and_no_iteration():
    runs = Examples(0).batch.split(2)
    for misuse in len, list:
        with pytest.raises(TypeError, match="take one of its runs by number"):
            misuse(runs)
    with pytest.raises(IndexError, match="no run 2 among 2"):
        runs[2]
    assert len(runs[-1]) == 4


def test_microbatches_are_scanned(params):
    examples = Examples(5)

    @jax.jit
    def scan(params, runs):
        return jax.lax.map(functools.partial(vectors_of, params), runs).reshape(8, -1)

    split = jax.jit(lambda batch: batch.split(2))
    for runs in examples.batch.split(2), split(examples.batch):
        assert_close(scan(params, runs), examples.expected())


def test_bags_that_were_cut_or_do_not_fit_read_nan(params):
    examples, read = Examples(6), jax.jit(vectors_of)
    expected = examples.expected()[:4]
    expected[:, 2:10] = np.nan
    cut = jax.tree.map(lambda leaf: leaf[:4], examples.batch)
    np.testing.assert_allclose(read(params, cut), expected, atol=1e-5)
    np.testing.assert_allclose(vectors_of(params, jax.device_put(cut)), expected, atol=1e-5)
    assert np.isnan(vectors_of(params, {"seen": jax.device_put(cut)["seen"]})).all()
    with pytest.raises(ValueError, match="lost their ids"):
        vectors_of(params, cut)

    crowded = jzch.batch({"seen": [KEYS[:3], [], KEYS[:1], []]})
    runs = jax.jit(lambda batch: batch.split(2, {"seen": 2}))(crowded)
    assert np.isnan(vectors_of(params, runs[0])).all()
    assert_close(vectors_of(params, runs[1]), [VECTORS["item"][0], np.zeros(4)])


@pytest.mark.native
@pytest.mark.parametrize("pack", [jzch.batch, dict])
def test_jagged_features_cost_no_reduction(pack):
    features = {f"f{n}": jzch.Feature("item", "mean") for n in range(5)}
    embed = jzch.linen.EmbedCollection({"item": TABLES["item"]}, features)
    batch = pack({name: jzch.bags([[1, 2], [3]]) for name in features})
    variables = jax.eval_shape(embed.init, jax.random.key(0), batch)
    text = jax.jit(embed.apply).lower(variables, batch).as_text()
    assert re.findall(r"stablehlo\.(reduce\w*|sort|scatter|while)", text) == []


@pytest.mark.slow
@each_layout("4-set-mesh", "2x4-explicit-both-axes")
def test_a_sharded_batch_trains_as_the_dict_does(layout, uncached):
    sharding = jax.NamedSharding(layout.mesh, jax.P(layout.table))
    embed = jzch.linen.EmbedCollection(TABLES, FEATURES, sharding=sharding)
    parts, full = [Examples(n, 2) for n in range(8)], Examples(8, 16)
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(p.batch for p in parts))
    joined = jax.tree.map(
        functools.partial(jax.make_array_from_process_local_data, layout.put(np.zeros(8)).sharding),
        joined,
    )
    with layout.context():
        params = filled(embed)
        state, step = TX.init(params), jax.jit(functools.partial(train, embed=embed))
        found = step(params, state, layout.put(full.batch))
        assert_same_bits(found, step(params, state, layout.put(full.features)))
        assert_close(found[2], full.expected())
        assert_close(step(params, state, joined)[2], np.vstack([p.expected() for p in parts]))


@pytest.mark.slow
@each_layout("4-set-mesh", "8-explicit-set-mesh")
def test_a_sharded_batch_is_split_and_indexed(params, layout):
    examples = Examples(9, 16)
    with layout.context():
        runs = layout.put(examples.batch).split(2)
        seen = layout.put(examples.batch)["seen"]
    assert_close(vectors_of(params, jax.device_get(runs)[1]), examples.expected()[8:])
    assert_close(vectors_of(params, {"seen": jax.device_get(seen)}), examples.expected()[:, 2:6])


@pytest.mark.slow
def test_each_device_of_a_shard_map_reads_its_own_part(params):
    layout, parts = LAYOUTS["4-set-mesh"], [Examples(n, 2) for n in range(4)]
    specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P("x")}
    read = jax.jit(jax.shard_map(vectors_of, mesh=layout.mesh, **specs))
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(p.batch for p in parts))
    assert_close(read(params, joined), np.vstack([p.expected() for p in parts]))
    assert np.isnan(read(params, Examples(0).batch)[:, 2:10]).all()


def test_one_exported_program_serves_any_number_of_examples(params):
    frozen = jzch.serving.freeze(params, "float32", portable=True)
    spec = export.symbolic_args_specs(Examples(0).batch, "n, _")
    program = export.deserialize(export.export(jax.jit(vectors_of))(frozen, spec).serialize())
    for examples in Examples(10, 3), Examples(11, 8):
        assert_close(program.call(frozen, examples.batch), examples.expected())


@pytest.mark.slow
def test_a_tier_fetches_and_reads_a_batch():
    def run(kind):
        params = EMBED.init(jax.random.key(0), {})["params"]
        tier, state, examples = Tier(HostStore()), TX.init(params), Examples(12)
        inputs = getattr(examples, kind)
        params, state = tier.fetch(params, state, jax.device_put(inputs))
        params, state, _ = jax.jit(train)(params, state, examples.features)
        return vectors_of(tier.read(params, inputs), inputs), np.array(list(tier.stats().values()))

    assert_same_bits(run("batch"), run("features"))


@pytest.mark.slow
def test_a_pipelines_carry_is_saved_with_its_batch(params, tmp_path):
    pipe = jzch.pipeline.semi_sync(vectors_of, lambda _, vectors, __: jnp.sin(vectors).sum(), TX)
    first, second, step = Examples(13), Examples(14), jax.jit(pipe.step)
    carry = pipe.init(params, first.batch)
    jzch.checkpoint.save(tmp_path / "own", carry)
    like = pipe.init(params, second.batch)
    assert_same_bits(through_orbax(tmp_path / "stock", carry, like), carry)
    restored = jzch.checkpoint.restore(tmp_path / "own", like)
    found = step(params, TX.init(params), restored, second.batch)
    expected = step(params, TX.init(params), pipe.init(params, first.features), second.features)
    assert_same_bits((found[:2], found[3]), (expected[:2], expected[3]))

    renamed = jzch.batch({f"{name}2": feature for name, feature in first.features.items()})
    with pytest.raises(ValueError, match="words_"):
        jzch.checkpoint.restore(tmp_path / "own", like._replace(batch=renamed))
