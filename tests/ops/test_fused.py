"""One call for a whole collection gives what a lookup and an update of each feature give."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from support.harness import UNIT_SGD, apply, assert_close, assert_same_bits, normal
from support.marks import each_backend, needs_devices, slow_except

import jzch

KEYS, EXAMPLES = 30, 6
WIDTHS = {"one": 1, "four": 4, "also": 4, "six": 6, "wide": 132}
FEATURES = {
    "plain": jzch.Feature("wide"),
    "mean": jzch.Feature("four", "mean"),
    "bags": jzch.Feature("also", "sqrtn"),
    "weighted": jzch.Feature("six", "mean"),
    "bias": jzch.Feature("one", "sum"),
    "again": jzch.Feature("four"),
}
TABLES = {name: jzch.TableConfig(64, width) for name, width in WIDTHS.items()}
EMBED = jzch.linen.EmbedCollection(TABLES, FEATURES)
EVERY_KEY = jzch.ids(np.arange(KEYS))


class Inputs:
    """Seeded features, and for each the matrix that makes its vectors from its table's."""

    def __init__(self, seed, sequence=False):
        self.rng, self.features, self.picks = np.random.default_rng(seed), {}, {}
        self.add_ids("plain", EXAMPLES, *[3] * sequence)
        self.add_ids("mean", EXAMPLES, 3)
        self.add_ids("bias", EXAMPLES, 2)
        for name in ("bags", "weighted", "again"):
            self.add_bags(name)

    def draw(self, *shape):
        keys = np.ma.masked_array(self.rng.integers(KEYS, size=shape), self.rng.random(shape) < 0.2)
        return keys, np.eye(KEYS)[keys.data] * ~keys.mask[..., None]

    def add(self, name, feature, picks, counts):
        power = {"mean": 1, "sqrtn": 0.5}.get(FEATURES[name].combiner, 0)
        self.features[name], self.picks[name] = feature, picks / np.maximum(counts, 1) ** power

    def add_ids(self, name, *shape):
        keys, picks = self.draw(*shape)
        picks = picks.sum(-2) if FEATURES[name].combiner else picks
        self.add(name, jzch.ids(keys), picks, picks.sum(-1, keepdims=True))

    def add_bags(self, name):
        lengths = self.rng.permutation([0, 1, 2, 3, 4, 8])
        keys, picks = self.draw(18)
        weights = self.rng.normal(size=18) if name == "weighted" else None
        bags = np.repeat(np.eye(EXAMPLES), lengths, axis=1)
        weighted = picks if weights is None else picks * weights[:, None]
        feature = jzch.bags(keys, lengths, weights, pad_to=24)
        self.add(name, feature, bags @ weighted, (bags @ picks).sum(-1, keepdims=True))

    def cotangents(self):
        return {
            name: normal(self.rng, *picks.shape[:-1], WIDTHS[FEATURES[name].table])
            for name, picks in self.picks.items()
        }

    def dense_gradients(self, cotangents):
        sums = {name: np.zeros((KEYS, width)) for name, width in WIDTHS.items()}
        for name, each in cotangents.items():
            picks = self.picks[name].reshape(-1, KEYS)
            sums[FEATURES[name].table] += picks.T @ each.reshape(len(picks), -1)
        return sums


@pytest.fixture(scope="module")
def params():
    """Half the ids have a row, and the rest read their initial vectors."""
    params, rng = EMBED.init(jax.random.key(0), {})["params"], np.random.default_rng(9)
    for name, width in WIDTHS.items():
        table = jzch.insert(EMBED.table(params, name), EVERY_KEY[::2], normal(rng, 15, width))
        params = EMBED.with_table(params, name, table)
    return params


def dense(params):
    return {name: np.array(jzch.lookup(EMBED.table(params, name), EVERY_KEY)) for name in WIDTHS}


def read(params, inputs, embed=EMBED, **options):
    return embed.apply({"params": params}, inputs, **options)


def loss_of(params, inputs, cotangents, look_up=read):
    found = look_up(params, inputs)
    return sum(jnp.vdot(found[name], each) for name, each in cotangents.items())


def gradient_of(params, *args, loss=loss_of):
    return jzch.value_and_grad(loss)(params, *args)[1]


def trained(params, *args, tx=UNIT_SGD, loss=loss_of):
    return apply(tx, params, tx.init(params), gradient_of(params, *args, loss=loss))[0]


def assert_stepped(after, before, gradients, rate=1.0):
    for (name, found), start in zip(dense(after).items(), dense(before).values(), strict=True):
        assert_close(found, start - rate * gradients[name])


packs = pytest.mark.parametrize("pack", [dict, jzch.batch], ids=["dict", "batch"])


@pytest.mark.kernels
@packs
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_lookup_gives_the_vectors_of_each_feature_apart(params, pack, dtype):
    inputs, embed = Inputs(0, sequence=True), EMBED.clone(dtype=dtype)
    for tree in params, jzch.serving.freeze(params, "int8"):
        found = jax.jit(functools.partial(read, embed=embed))(tree, pack(inputs.features))
        for name, feature in FEATURES.items():
            table, ids = EMBED.table(tree, feature.table), inputs.features[name]
            apart = jzch.lookup(table, ids, dtype=dtype, combiner=feature.combiner)
            if feature.combiner in ("mean", "sqrtn"):  # XLA's division is not exactly rounded.
                assert_close(found[name], apart, 2 * jnp.finfo(dtype).eps)
            else:
                assert_same_bits(found[name], apart)


@pytest.mark.kernels
@each_backend
@packs
def test_a_step_is_that_of_dense_tables(params, pack, backend):
    inputs = Inputs(1, sequence=True)
    cotangents, given = inputs.cotangents(), pack(inputs.features)
    for name, found in jax.jit(read)(params, given).items():
        assert_close(found, inputs.picks[name] @ dense(params)[FEATURES[name].table])
    after = jax.jit(trained)(params, given, cotangents)
    assert_stepped(after, params, inputs.dense_gradients(cotangents))


@pytest.mark.native
def test_a_step_is_one_lookup_and_one_update(params):
    inputs = Inputs(2, sequence=True)
    state = UNIT_SGD.init(params)
    step = jax.jit(lambda p, s, *args: apply(UNIT_SGD, p, s, gradient_of(p, *args)))
    text = step.lower(params, state, jzch.batch(inputs.features), inputs.cotangents()).as_text()
    assert re.findall(r"@(jzch_\w+)", text) == ["jzch_lookup", "jzch_update"]


def test_a_feature_that_the_loss_does_not_need_gives_no_id_a_row():
    inputs, params = Inputs(3), EMBED.init(jax.random.key(0), {})["params"]
    cotangents = {name: each for name, each in inputs.cotangents().items() if name == "mean"}
    after = jax.jit(trained)(params, jzch.batch(inputs.features), cotangents)
    used = np.flatnonzero(inputs.picks["mean"].any(0)).tolist()
    held = {name: jzch.items(EMBED.table(after, name))[0].tolist() for name in WIDTHS}
    assert held == {name: used if name == "four" else [] for name in WIDTHS}


def scanned(params, stacked, cotangents):
    return jax.lax.map(lambda each: loss_of(params, each, cotangents), stacked).sum()


def mapped(params, stacked, cotangents):
    return jax.vmap(lambda each: loss_of(params, each, cotangents))(stacked).sum()


def chosen(params, stacked, cotangents):
    first, second = (jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(2))
    later = functools.partial(jax.checkpoint(loss_of), params, second, cotangents)
    taken = cotangents["bias"].sum() < 1e9
    return loss_of(params, first, cotangents) + jax.lax.cond(taken, later, lambda: 2 * later())


@pytest.mark.parametrize("loss", [scanned, mapped, chosen])
@pytest.mark.parametrize("pack", slow_except([jzch.batch], [dict, jzch.batch]))
def test_gradients_pass_through_transforms(params, loss, pack):
    both = Inputs(4), Inputs(5)
    cotangents = both[0].cotangents()
    stacked = jax.tree.map(lambda *each: np.stack(each), *(pack(each.features) for each in both))
    after = jax.jit(functools.partial(trained, loss=loss))(params, stacked, cotangents)
    sums = jax.tree.map(np.add, *(each.dense_gradients(cotangents) for each in both))
    assert_stepped(after, params, sums)


@each_backend
def test_the_weights_of_bags_are_learned(params, backend):
    inputs = Inputs(6)
    cotangents, bags = inputs.cotangents(), inputs.features["weighted"]

    def loss(both):
        scaled = jzch.bags(bags.values, bags.lengths, both[1] * bags.weights)
        return loss_of(both[0], inputs.features | {"weighted": scaled}, cotangents)

    grads, by_scale = jax.jit(jzch.value_and_grad(loss))((params, jnp.float32(1)))[1]
    pooled = inputs.picks["weighted"] @ dense(params)["six"]
    assert_close(by_scale, np.vdot(pooled, cotangents["weighted"]))
    after, _ = apply(UNIT_SGD, params, UNIT_SGD.init(params), grads)
    assert_stepped(after, params, inputs.dense_gradients(cotangents))


@pytest.mark.kernels
def test_a_gradient_is_read_measured_and_added_outside_jit(params):
    inputs = Inputs(7)
    cotangents = inputs.cotangents()
    grads = jax.jit(gradient_of)(params, jzch.batch(inputs.features), cotangents)
    sums = inputs.dense_gradients(cotangents)
    for name, expected in sums.items():
        ids, found = jzch.items(grads, name=name)
        assert_close(found, expected[ids])
    assert_close(jzch.optim.global_norm(grads), np.sqrt(sum((g**2).sum() for g in sums.values())))
    both = jzch.accumulate([grads, gradient_of(params, inputs.features, cotangents)])
    for update in apply, jax.jit(apply, static_argnums=0):
        assert_stepped(update(UNIT_SGD, params, UNIT_SGD.init(params), both)[0], params, sums, 2)


OPTIMIZERS = {
    "clipped": optax.chain(jzch.optim.clip_by_global_norm(1e6), UNIT_SGD),
    "skipping": jzch.optim.skip_nonfinite(UNIT_SGD),
    "per_row": jzch.optim.per_row(optax.sgd(1.0)),
    "several": jzch.optim.partition(dict.fromkeys(WIDTHS, UNIT_SGD)),
}


@pytest.mark.parametrize("name", slow_except(["clipped"], OPTIMIZERS))
def test_any_optimizer_takes_it(params, name):
    inputs = Inputs(8)
    cotangents = inputs.cotangents()
    step = jax.jit(functools.partial(trained, tx=OPTIMIZERS[name]))
    after = step(params, jzch.batch(inputs.features), cotangents)
    assert_stepped(after, params, inputs.dense_gradients(cotangents))


def test_untouched_features_train_the_held_ids_alone(params):
    inputs = Inputs(9)
    cotangents = inputs.cotangents()
    loss = functools.partial(loss_of, look_up=functools.partial(read, touch=False))
    after = jax.jit(functools.partial(trained, loss=loss))(params, inputs.features, cotangents)
    held = np.arange(KEYS)[:, None] % 2 == 0
    sums = {name: each * held for name, each in inputs.dense_gradients(cotangents).items()}
    assert_stepped(after, params, sums)


@pytest.mark.slow
@needs_devices(2)
def test_a_gradient_from_one_device_trains_tables_on_a_mesh(params, uncached):
    inputs, mesh = Inputs(10), jax.sharding.Mesh(jax.devices()[:2], "x")
    cotangents = inputs.cotangents()
    grads = jax.jit(gradient_of)(params, jzch.batch(inputs.features), cotangents)
    table = jzch.Table.create(64, 6, sharding=jax.NamedSharding(mesh, jax.P("x")))
    grad = next(each for each in grads.values() if each._features == 6)
    grad = jax.device_put(grad, jax.NamedSharding(mesh, jax.P()))
    object.__setattr__(grad, "_spec", table._spec)
    after, _ = jax.jit(apply, static_argnums=0)(UNIT_SGD, table, UNIT_SGD.init(table), grad)
    expected = jzch.lookup(table, EVERY_KEY) - inputs.dense_gradients(cotangents)["six"]
    assert_close(jzch.lookup(after, EVERY_KEY), expected)


def test_bags_that_were_cut_read_nan_and_train_nothing(params):
    inputs = Inputs(11)
    cotangents = inputs.cotangents()
    shuffled = jax.tree.map(lambda leaf: leaf[::-1], inputs.features["bags"])
    given = jax.device_put(inputs.features | {"bags": shuffled})
    nans = {name: np.isnan(each).mean() for name, each in jax.jit(read)(params, given).items()}
    assert nans == dict.fromkeys(FEATURES, 0) | {"bags": 1}
    sums = inputs.dense_gradients({k: v for k, v in cotangents.items() if k != "bags"})
    assert_stepped(jax.jit(trained)(params, given, cotangents), params, sums)


@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
@pytest.mark.parametrize("names", [["mean", "again"], ["plain", "bias"]])
def test_a_linen_transform_keeps_the_declared_order_or_is_refused(names, transform):
    class Parent(nn.Module):
        features: object

        @nn.compact
        def __call__(self, inputs):
            given = dict(self.features) if isinstance(self.features, tuple) else self.features
            return jzch.linen.EmbedCollection(TABLES, given, name="embed")(inputs, concatenate=True)

    inputs, features = ({n: each[n] for n in names} for each in (Inputs(12).features, FEATURES))
    variables = Parent(features).init(jax.random.key(0), inputs)
    embed = jzch.linen.EmbedCollection(TABLES, features)
    apart = embed.apply({"params": variables["params"]["embed"]}, inputs)
    expected = np.concatenate([apart[name] for name in names], -1)
    assert_close(Parent(features).apply(variables, inputs), expected)
    assert_close(transform(Parent)(tuple(features.items())).apply(variables, inputs), expected)
    with pytest.raises(ValueError, match="order in which the features were declared"):
        transform(Parent)(features).init(jax.random.key(0), inputs)


@pytest.mark.kernels
@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_long_equal_bags_are_averaged_over_their_present_ids(combiner):
    rng = np.random.default_rng(13)
    keys = np.ma.masked_array(rng.integers(KEYS, size=(3, 700)), rng.random((3, 700)) < 0.3)
    keys[1] = np.ma.masked
    picks = (np.eye(KEYS)[keys.data] * ~keys.mask[..., None]).sum(1)
    picks /= np.maximum(picks.sum(1, keepdims=True), 1) ** (1 if combiner == "mean" else 0.5)
    embed = jzch.linen.EmbedCollection({"t": TABLES["four"]}, {"x": jzch.Feature("t", combiner)})
    params, cotangent = embed.init(jax.random.key(0), {})["params"], normal(rng, 3, 4)
    given, look_up = jzch.batch({"x": jzch.ids(keys)}), functools.partial(read, embed=embed)
    before = np.array(jzch.lookup(embed.table(params, "t"), EVERY_KEY))
    assert_close(jax.jit(look_up)(params, given)["x"], picks @ before)
    step = functools.partial(trained, loss=functools.partial(loss_of, look_up=look_up))
    table = embed.table(jax.jit(step)(params, given, {"x": cotangent}), "t")
    assert_close(jzch.lookup(table, EVERY_KEY), before - picks.T @ cotangent)


@pytest.mark.kernels
def test_a_tables_bits_do_not_depend_on_the_widths_beside_it():
    hot, cotangent = jzch.ids(np.full(200, 7)), normal(np.random.default_rng(14), 200, 8)

    def step(neighbour):
        tables = {"a": jzch.TableConfig(64, neighbour), "b": jzch.TableConfig(64, 8)}
        embed = jzch.linen.EmbedCollection(tables)
        loss = functools.partial(loss_of, look_up=functools.partial(read, embed=embed))
        train = jax.jit(functools.partial(trained, loss=loss))
        params = embed.init(jax.random.key(0), {})["params"]
        for _ in range(2):
            params = train(params, {"a": hot, "b": hot}, {"b": cotangent})
        return jzch.items(embed.table(params, "b"))[1]

    assert_same_bits(step(1), step(16))


@packs
def test_a_gradient_that_leaves_jit_holds_one_float32_copy_of_the_cotangent(params, pack):
    inputs = Inputs(15, sequence=True)
    cotangents = inputs.cotangents()
    look_up = functools.partial(read, embed=EMBED.clone(dtype=jnp.bfloat16))
    gradient = functools.partial(gradient_of, loss=functools.partial(loss_of, look_up=look_up))
    grads = jax.eval_shape(gradient, params, pack(inputs.features), cotangents)
    floats = [each for each in jax.tree.leaves(grads) if jnp.issubdtype(each.dtype, jnp.floating)]
    assert {each.dtype for each in floats} == {np.dtype(np.float32)}
    assert sum(each.size for each in floats) == sum(each.size for each in cotangents.values())


def test_a_vmap_over_one_feature_leaves_the_other_stacks_unmapped(params):
    inputs = Inputs(16)
    candidates = jzch.ids(np.arange(2 * EXAMPLES).reshape(2, -1))
    axes = dict.fromkeys(FEATURES) | {"plain": 0}
    look_up = jax.vmap(lambda ids: read(params, inputs.features | {"plain": ids}), out_axes=axes)
    found, tables = jax.jit(look_up)(candidates), dense(params)
    assert_close(found["plain"], tables["wide"][: 2 * EXAMPLES].reshape(2, EXAMPLES, -1))
    assert_close(found["bias"], inputs.picks["bias"] @ tables["one"])


READS = {
    "widened": (jnp.bfloat16, lambda t, ids: jzch.lookup(t, ids).astype(jnp.float32)),
    "asked wide": (jnp.bfloat16, lambda t, ids: jzch.lookup(t, ids, dtype=jnp.float32)),
    "cast to bfloat16": (jnp.float32, lambda t, ids: jzch.lookup(t, ids).astype(jnp.bfloat16)),
    "asked for bfloat16": (jnp.float32, lambda t, ids: jzch.lookup(t, ids, dtype=jnp.bfloat16)),
    "mapped": (jnp.float32, lambda t, ids: jax.vmap(functools.partial(jzch.lookup, t))(ids)),
}


@pytest.mark.native
@pytest.mark.parametrize("name", READS)
def test_lookup_grad_adds_no_lookup_to_the_callers(name):
    dtype, look_up = READS[name]
    table, ids = jzch.Table.create(1000, 4, dtype=dtype), jzch.ids(np.arange(8).reshape(4, 2))

    def step(table, state, ids):
        vectors = look_up(table, ids)
        grad = jzch.lookup_grad(table, ids, jnp.ones_like(vectors))
        return *apply(UNIT_SGD, table, state, grad), vectors

    text = jax.jit(step).lower(table, UNIT_SGD.init(table), ids).compile().as_text()
    assert text.count('custom_call_target="jzch_lookup"') == 1


@pytest.mark.slow
@needs_devices(2)
@pytest.mark.parametrize("width", [2, 3], ids=["one stack", "two stacks"])
def test_in_a_shard_map_a_replicated_feature_stays_replicated(width, uncached):
    widths, mesh = {"split": 2, "same": width}, jax.sharding.Mesh(jax.devices()[:2], "x")
    tables = {n: jzch.TableConfig(64, w, init=jzch.init.zeros()) for n, w in widths.items()}
    embed = jzch.linen.EmbedCollection(tables)

    def loss(params, split, same):
        found = read(params, {"split": split, "same": same}, embed)
        return jax.lax.psum(found["split"].sum(), "x") + found["same"].sum()

    specs = {"in_specs": (jax.P(), jax.P("x"), jax.P()), "out_specs": jax.P()}
    step = jax.jit(jax.shard_map(functools.partial(trained, loss=loss), mesh=mesh, **specs))
    after = step(embed.init(jax.random.key(0), {})["params"], jzch.ids([1, 2]), jzch.ids([9]))
    for name, count in {"split": 2, "same": 1}.items():
        assert_close(jzch.items(embed.table(after, name))[1], -np.ones((count, widths[name])))


@pytest.mark.slow
@needs_devices(2)
def test_in_a_shard_map_a_replicated_table_stays_so_beside_a_local_one(uncached):
    def body(locals_, shared, ids):
        def loss(tables):
            return jax.lax.psum(sum(jzch.lookup(each, ids).sum() for each in tables), "x")

        return trained([jax.tree.map(lambda a: a[0], locals_), shared], loss=loss)[1]

    table, mesh = jzch.Table.create(64, 2), jax.sharding.Mesh(jax.devices()[:2], "x")
    specs = {"in_specs": (jax.P("x"), jax.P(), jax.P("x")), "out_specs": jax.P()}
    locals_, ids = jax.tree.map(lambda a: jnp.stack([a, a]), table), jzch.ids([1, 2])
    after = jax.jit(jax.shard_map(body, mesh=mesh, **specs))(locals_, table, ids)
    assert_close(jzch.lookup(after, ids), jzch.lookup(table, ids) - 1)
