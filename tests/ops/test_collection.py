"""A collection of stacked tables does what a dict for each table does, wherever they are placed."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import (
    OPTIMIZERS,
    apply,
    as_bags,
    assert_close,
    assert_matches,
    normal,
    oracle_for,
    random_bags,
    random_keys,
)

import jzch
from jzch import Feature, TableConfig

TABLES = {
    "item": TableConfig(300, 4),
    "shop": TableConfig(100, 4, placement="table_wise", init=jzch.init.normal(1.0)),
    "tag": TableConfig(200, 4, placement="table_row_wise"),
    "user": TableConfig(100, 6),
}
FEATURES = {
    "target": "item",
    "history": "item",
    "basket": Feature("item", "sqrtn"),
    "shops": "shop",
    "tags": Feature("tag", "mean"),
    "user": "user",
}
RULES = {"item": "adagradw", "shop": "adagradw", "tag": "adagradw", "user": "sgd"}
TX = jzch.optim.partition({"embed": OPTIMIZERS["adagradw"], "embed.user": OPTIMIZERS["sgd"]})
BATCH = 8
KEYS = random_keys(np.random.default_rng(3), 24)  # All the tables see the same ids.


def split_over(devices, kind=AxisType.Auto):
    if not devices:
        return None
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    return NamedSharding(Mesh(jax.devices()[:devices], ("x",), axis_types=(kind,)), P("x"))


def build(tables=TABLES, features=FEATURES, **options):
    return jzch.nnx.EmbedCollection(tables, features, rngs=nnx.Rngs(0), **options)


def example(rng):
    """The inputs, and for each feature the same as (table, bags, combiner, weights)."""
    ids = {
        name: rng.choice(np.array(KEYS, np.uint64), (BATCH, *shape))
        for name, shape in {"target": (), "history": (3,), "basket": (2,), "user": ()}.items()
    }
    shops, tags = (random_bags(rng, KEYS, BATCH, 4) for _ in range(2))
    weights = [normal(rng, len(bag)).tolist() for bag in shops]
    inputs = {name: jzch.ids(array) for name, array in ids.items()}
    inputs.update(shops=as_bags(shops, 32, weights), tags=as_bags(tags, 32))
    return inputs, {
        "target": ("item", ids["target"].reshape(-1, 1).tolist(), "sum", None),
        "history": ("item", ids["history"].reshape(-1, 1).tolist(), "sum", None),
        "basket": ("item", ids["basket"].tolist(), "sqrtn", None),
        "shops": ("shop", shops, "sum", weights),
        "tags": ("tag", tags, "mean", None),
        "user": ("user", ids["user"].reshape(-1, 1).tolist(), "sum", None),
    }


def loss_of(outputs):
    return sum(jnp.sum((vectors - 1) ** 2) / 2 for vectors in outputs.values()), outputs


def check_training(rng, table, train):
    """`table(name)` gives a table as it is now, and `train(inputs)` a step's lookups."""
    oracles = {name: oracle_for(table(name), KEYS, rule) for name, rule in RULES.items()}
    for _ in range(3):
        inputs, plain = example(rng)
        outputs = jax.device_get(train(inputs))
        assert outputs.keys() == inputs.keys()
        assert outputs["history"].shape == (BATCH, 3, 4)
        terms = collections.defaultdict(list)
        for feature, (name, bags, combiner, weights) in plain.items():
            pooled = oracles[name].pool(bags, combiner, weights)
            assert_close(outputs[feature].reshape(pooled.shape), pooled)
            for i, bag in enumerate(bags):
                size = max(len(bag) - bag.count(None), 1)
                divisor = {"sum": 1, "mean": size, "sqrtn": np.sqrt(size)}[combiner]
                shares = np.divide(weights[i] if weights else [1] * len(bag), divisor)
                terms[name].append((bag, pooled[i] - 1, shares))
        for name, oracle in oracles.items():
            bags, cotangent, shares = zip(*terms[name], strict=True)
            oracle.update(bags, cotangent, "sum", shares)
    for name, oracle in oracles.items():
        assert_matches(table(name), oracle)
        assert jzch.stats(table(name)).size == len(oracle.vectors)


@nnx.jit(donate_argnums=(0, 1))
def nnx_step(model, optimizer, inputs):
    gradient = jzch.nnx.value_and_grad(lambda model: loss_of(model.embed(inputs)), has_aux=True)
    (_, outputs), grads = gradient(model)
    optimizer.update(model, grads)
    return outputs


@pytest.mark.parametrize(
    "devices", [pytest.param(0, marks=pytest.mark.kernels), pytest.param(4, marks=pytest.mark.slow)]
)
def test_an_nnx_collection_trains_as_its_tables_would_alone(devices, rng):
    model = nnx.Dict(embed=build(sharding=split_over(devices), devices_per_host=2))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    check_training(rng, model.embed.table, lambda inputs: nnx_step(model, optimizer, inputs))
    report = jzch.check_in_place(nnx_step, model, optimizer, example(rng)[0])
    assert report, report


@pytest.mark.slow
def test_a_linen_collection_trains_as_its_tables_would_alone(rng):
    sharding = split_over(2, AxisType.Explicit)
    model = jzch.linen.EmbedCollection(TABLES, FEATURES, sharding=sharding)

    @jax.jit
    def step(params, state, inputs):
        def loss(params):
            return loss_of(model.apply({"params": params["embed"]}, inputs))

        (_, outputs), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        return *apply(TX, params, state, grads), outputs

    def train(inputs):
        *held[:], outputs = step(*held, jax.device_put(inputs, sharding))
        return outputs

    with jax.set_mesh(sharding.mesh):
        params = {"embed": model.init(jax.random.key(0), {})["params"]}
        held = [params, TX.init(params)]
        check_training(rng, lambda name: model.table(held[0]["embed"], name), train)


def test_tables_of_a_stack_start_from_their_own_vectors():
    model, ids = build(), jzch.ids(KEYS)
    item, tag, shop = (
        np.asarray(jzch.lookup(model.table(n), ids)) for n in ("item", "tag", "shop")
    )
    assert not np.any(item == tag)
    assert item.std() < 0.02 < 0.5 < shop.std()


def test_each_placement_puts_rows_on_the_devices_that_the_summary_names():
    tables = {name: TABLES[name] for name in ("item", "shop", "tag")}
    tables["brand"], tables["colour"] = tables["shop"], tables["tag"]
    model = build(tables, None, sharding=split_over(8), devices_per_host=4)
    tx, homes = jzch.optim.partition(OPTIMIZERS["sgd"]), {}
    parent = nnx.Dict(embed=model)
    inputs = dict.fromkeys(tables, jzch.ids(range(96)))
    nnx_step(parent, nnx.Optimizer(parent, tx, wrt=nnx.Param), inputs)
    for name in tables:
        table = model.table(name)
        weights = np.asarray(table.weights).reshape(8, -1, 1, 4)
        homes[name] = set(np.nonzero((weights == jzch.items(table)[1]).all(-1))[0].tolist())
        span = "-".join(map(str, sorted({min(homes[name]), max(homes[name])})))
        assert re.search(rf"(?m)^{name} .* {tables[name].placement} +{span} ", model.summary())
    assert homes["item"] == set(range(8))
    assert sorted(map(sorted, (homes["tag"], homes["colour"]))) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(homes["shop"]) == len(homes["brand"]) == 1
    assert homes["shop"] != homes["brand"]
    held = sum(array.addressable_data(0).nbytes for array in jax.tree.leaves(nnx.state(model)))
    assert f"Each device allocates {held:,} bytes" in model.summary()


def test_set_table_changes_one_table_of_a_stack():
    model = build()
    model.set_table("tag", jzch.insert(model.table("tag"), jzch.ids([7]), [[1, 2, 3, 4]]))
    inputs = {"tags": jzch.bags([[7]]), "target": jzch.ids([7])}
    found = jax.tree.map(np.ndarray.tolist, jax.device_get(model(inputs, unseen="zeros")))
    assert found == {"tags": [[1, 2, 3, 4]], "target": [[0, 0, 0, 0]]}


def test_a_full_table_evicts_nothing_of_its_neighbour():
    model = jzch.linen.EmbedCollection({"a": TableConfig(50, 2), "b": TableConfig(50, 2)})
    params = model.init(jax.random.key(0), {})["params"]
    for name, first in [("b", 0), *(("a", first) for first in range(0, 1000, 40))]:
        ids = jzch.ids(range(first, first + 40))
        table = jzch.insert(model.table(params, name), ids, np.full((40, 2), ord(name)))
        params = model.with_table(params, name, table)
    assert jzch.stats(model.table(params, "a")).evicted > 500
    keys, vectors = jzch.items(model.table(params, "b"))
    assert (keys.tolist(), set(vectors.ravel())) == (list(range(40)), {ord("b")})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_nnx_finds_the_sharding_of_tables_and_their_state(kind):
    sharding = split_over(4, kind)

    def make():
        model = nnx.Dict(embed=build(sharding=sharding))
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    _, abstract = nnx.get_abstract_model(make, sharding.mesh)
    found = [leaf.sharding.spec for leaf in jax.tree.leaves(abstract) if leaf.ndim]
    assert found == [P("x")] * (2 * 7 + 3)


@pytest.mark.parametrize("part", ["params", "state"])
def test_linen_finds_the_sharding_of_tables_and_their_state(part):
    sharding = split_over(4)
    model = jzch.linen.EmbedCollection(TABLES, sharding=sharding)

    def init():
        params = {"embed": model.init(jax.random.key(0), {})["params"]}
        return {"params": params, "state": TX.init(params)}[part]

    made = jax.jit(init, out_shardings=nn.get_sharding(jax.eval_shape(init), sharding.mesh))()
    assert {leaf.sharding.spec for leaf in jax.tree.leaves(made) if leaf.ndim} == {P("x")}


@pytest.mark.slow
def test_26_features_cost_as_many_kernel_calls_and_exchanges_as_one():
    sharding, tx = split_over(4), jzch.optim.partition(OPTIMIZERS["rowwise_adagrad"])

    def calls(count):
        tables = {f"c{i}": TableConfig(100 * (i + 1), 16) for i in range(count)}
        model = nnx.Dict(embed=build(tables, None, sharding=sharding))
        inputs = jax.device_put(dict.fromkeys(tables, jzch.ids(range(64))), sharding)
        lowered = nnx_step.lower(model, nnx.Optimizer(model, tx, wrt=nnx.Param), inputs)
        text = lowered.compile().as_text()
        return text.count('custom_call_target="jzch_'), text.count(" all-to-all(")

    assert calls(26) == calls(1) == (4, 4)


def test_stacked_tables_need_one_optimizer_unless_labelled_apart():
    tx = jzch.optim.partition({"item": OPTIMIZERS["adam"], "tag": OPTIMIZERS["sgd"]})
    tables = {name: TABLES[name] for name in ("item", "tag")}
    with pytest.raises(ValueError, match="are stacked, so they need one optimizer"):
        tx.init(nnx.state(build(tables, None)))
    shared = jzch.optim.partition(dict.fromkeys(tables, OPTIMIZERS["adam"]))
    assert list(shared.init(nnx.state(build(tables, None))).tables) == ["item"]
    tables["tag"] = dataclasses.replace(tables["tag"], stack="other")
    assert set(tx.init(nnx.state(build(tables, None))).tables) == {"item", "tag"}


@pytest.mark.parametrize(
    ("error", "text", "misuse"),
    [
        (TypeError, "tables must be a dict", lambda: build({}, None)),
        (TypeError, "tables must be a dict", lambda: build({"a": (10, 4)}, None)),
        (TypeError, "features must be a dict", lambda: build(features=["item"])),
        (ValueError, "The feature 'f'.*'itme'", lambda: build(features={"f": "itme"})),
        (ValueError, "combiner", lambda: Feature("item", "max")),
        (ValueError, "placement", lambda: TableConfig(10, 4, placement="column_wise")),
        (ValueError, "does not divide", lambda: build(sharding=split_over(4), devices_per_host=3)),
        (ValueError, "keys among.*'itme'", lambda: build()({"itme": jzch.ids([1])})),
        (ValueError, "takes a dict", lambda: build()(jzch.ids([1]))),
        (TypeError, "The feature 'user'", lambda: build()({"user": np.arange(3)})),
        (KeyError, "There is no table 'target'", lambda: build().table("target")),
        (ValueError, "must derive", lambda: build().set_table("tag", build().table("item"))),
    ],
)
def test_bad_input_is_named(error, text, misuse):
    with pytest.raises(error, match=text):
        misuse()
