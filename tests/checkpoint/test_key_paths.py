"""Checkpoints store the key paths of pytrees, so those of jzch's own nodes never change."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx, serialization
from support.harness import OPTIMIZERS

import jzch

IDS = jzch.ids([3, 4])
BAGS = jzch.bags([[3, 4], [5]], weights=[[1, 2], [3]])
TABLES = {"user": jzch.TableConfig(8, 2), "item": jzch.TableConfig(8, 2)}
FEATURES = {"viewer": "user", "history": jzch.Feature("item", "mean")}
INPUTS = {"viewer": IDS, "history": BAGS}
ADAM = OPTIMIZERS["adam"]


def table():
    return jzch.Table.create(8, 2)


def lookup_grad(ids, touch=True):
    return jzch.lookup_grad(table(), ids, jnp.ones((2, 2)), touch=touch)


def collection_grad(sharding=None):
    module = jzch.linen.EmbedCollection(TABLES, FEATURES, sharding=sharding)
    params = module.init(jax.random.key(0), INPUTS)
    _, grads = jzch.value_and_grad(lambda p: module.apply(p, INPUTS)["history"].sum())(params)
    return linen.meta.unbox(grads)["params"]["stack_b84ed2ef"]


def carry():
    def embed(table, queries):
        return jzch.lookup(table, BAGS), jzch.top_k(table, queries, 1)

    return jzch.pipeline.semi_sync(embed, None, ADAM).init(table(), jnp.ones((1, 2)))


def nnx_embed():
    return jzch.nnx.Embed(8, 2, rngs=nnx.Rngs(0))


def two_devices():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))


def key_paths(tree):
    """With those of None, which Orbax stores too."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
    return [jax.tree_util.keystr(keys, simple=True, separator=".") for keys, _ in pairs]


def under(prefix, paths, suffix=""):
    return [prefix + path + suffix for path in paths]


TABLE = ["weights", "slots", "index", "free", "heads", "sketch", "layout"]
BATCH = ["batch.low", "batch.high", "batch.members", "batch.owners", "batch.scales"]
GRAD = ["_token", *under("_packed.0.", ["values", *BATCH, "hints"]), "_skipped"]
STATE = ["count", "tables.rows", "tables.links"]
CASES = {
    "table": (table, TABLE),
    "ids": (lambda: IDS, ["low", "high", "present"]),
    "bags": (
        lambda: BAGS,
        ["values.low", "values.high", "values.present", "lengths", "weights", "_drift", "_counts"],
    ),
    "batch": (lambda: jzch.batch({"a": [1]}), ["words_d567d261"]),
    "gradient of ids": (lambda: lookup_grad(IDS), GRAD),
    "gradient of bags": (lambda: lookup_grad(BAGS), GRAD),
    "untouched gradient": (lambda: lookup_grad(BAGS, touch=False), GRAD),
    "gradient of a collection": (collection_grad, GRAD),
    "gradient on a mesh": (lambda: collection_grad(two_devices()), GRAD),
    **{name: (lambda tx=tx: tx.init(table()), STATE) for name, tx in OPTIMIZERS.items()},
    "frozen": (lambda: jzch.optim.frozen().init(table()), STATE),
    "per_row": (lambda: jzch.optim.per_row(optax.adam(0.1)).init(table()), STATE),
    "wrappers": (
        lambda: jzch.optim.skip_nonfinite(jzch.optim.partition(ADAM, optax.trace(0.9))).init(
            {"t": table(), "w": jnp.ones(2)}
        ),
        [
            "skipped",
            *under("inner.tables.", ["count", "tables.t.rows", "tables.t.links"]),
            *under("inner.dense.trace.", ["t", "w"]),
        ],
    ),
    "carry": (
        carry,
        [
            "batch",
            *under("lookups.0.", ["output", *BATCH]),
            *(f"lookups.{n}.{key}" for n in range(1, 5) for key in ("output", "batch")),
            *under("lookups.5.", ["output", *BATCH]),
        ],
    ),
    "nnx": (lambda: nnx.state(nnx_embed()), under("arrays.", sorted(TABLE), ".value")),
    "nnx collection": (
        lambda: nnx.state(jzch.nnx.EmbedCollection(TABLES, FEATURES, rngs=nnx.Rngs(0))),
        under("stacks.stack_b84ed2ef.", sorted(TABLE), ".value"),
    ),
    "nnx optimizer": (
        lambda: nnx.state(nnx.Optimizer(nnx_embed(), jzch.optim.partition(ADAM), wrt=nnx.Param)),
        [
            "opt_state.tables.count.value",
            *under("opt_state.tables.tables.table.", ["links", "rows"], ".value"),
            "step.value",
        ],
    ),
    "linen": (
        lambda: jzch.linen.Embed(8, 2).init(jax.random.key(0), IDS),
        under("params.table.", TABLE),
    ),
    "linen collection": (
        lambda: jzch.linen.EmbedCollection(TABLES, FEATURES).init(jax.random.key(0), INPUTS),
        under("params.stack_b84ed2ef.", TABLE),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_key_paths_are_as_stored(name):
    make, expected = CASES[name]
    assert key_paths(jax.eval_shape(make)) == expected


def test_key_paths_of_a_frozen_table_are_as_stored():
    assert key_paths(jzch.serving.freeze(table())) == ["records", "index", "layout"]


def test_flax_stores_a_carry_under_the_same_keys():
    """It reads the fields of a named tuple, and ignores a pytree registration."""
    shapes = jax.eval_shape(carry)
    state = serialization.to_state_dict(shapes)
    assert sorted(key_paths(state)) == sorted(CASES["carry"][1])
    assert serialization.from_state_dict(shapes, state) == shapes
