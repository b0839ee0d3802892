"""Tiers under trees of parameters, Flax models and collections."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.harness import OPTIMIZERS, as_bags, assert_same_bits, random_bags
from support.tiering import CACHE, IDS, KEYS, WIDTH, assert_same_items, batch, sharding_on, start

import jzch
from jzch.tiers import HostStore, Tier

TX = jzch.optim.partition(OPTIMIZERS["rowwise_adam"], optax.adam(0.01))
FEATURES = {"seen": jzch.Feature("item", "mean"), "item": "item", "viewer": "user"}


def configs(capacity):
    return dict.fromkeys(["user", "item"], jzch.TableConfig(capacity, WIDTH, eviction=None))


def inputs(number):
    rng = np.random.default_rng(number)
    seen = as_bags(random_bags(rng, KEYS.tolist(), 24, 3), pad_to=72)
    return {"seen": seen, "item": batch(number)[0][:24], "viewer": batch(number)[0][12:36]}


class Model(nnx.Module):
    def __init__(self, capacity, sharding=None):
        rngs = nnx.Rngs(0)
        self.tables = jzch.nnx.EmbedCollection(
            configs(capacity), FEATURES, sharding=sharding, rngs=rngs
        )
        self.page = jzch.nnx.Embed(capacity, WIDTH, eviction=None, sharding=sharding, rngs=rngs)
        self.small = jzch.nnx.Embed(IDS, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, inputs):
        vectors = [
            *self.tables(inputs).values(),
            self.page(inputs["item"]),
            self.small(inputs["item"]),
        ]
        return jnp.square(self.head(sum(vectors)) - 1).mean()


def ids_of(inputs):
    return inputs | {"page": inputs["item"], "labels": np.ones(3)}


@nnx.jit(donate_argnums=(0, 1))
def nnx_step(model, optimizer, inputs):
    loss, grads = jzch.nnx.value_and_grad(Model.__call__)(model, inputs)
    optimizer.update(model, grads)
    return loss


@pytest.mark.slow
def test_an_nnx_model_trains_evaluates_and_resumes_as_with_plain_tables(tmp_path):
    def begin(capacity):
        model = Model(capacity)
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    plain, (model, optimizer), tier = begin(IDS), begin(CACHE), Tier(HostStore())
    for number in range(40):
        if number == 20:
            jzch.checkpoint.save(tmp_path / "run", nnx.state((model, optimizer)), tier=tier)
            (model, optimizer), tier = begin(CACHE), Tier(HostStore())
            like = nnx.state((model, optimizer))
            nnx.update(
                (model, optimizer), jzch.checkpoint.restore(tmp_path / "run", like, tier=tier)
            )
        assert tier.fetch(model, optimizer, ids_of(inputs(number))) == (model, optimizer)
        assert nnx_step(model, optimizer, inputs(number)) == nnx_step(*plain, inputs(number))
    for name in ("user", "item"):
        assert_same_items(tier, model.tables.table(name), plain[0].tables.table(name))
    assert_same_items(tier, model.page.table, plain[0].page.table)

    evaluate = nnx.jit(Model.__call__)
    assert evaluate(tier.read(model, ids_of(inputs(0))), inputs(0)) == evaluate(plain[0], inputs(0))
    assert model.page.capacity == CACHE
    with pytest.raises(ValueError, match=r"'small.table' has eviction=adaptive"):
        tier.fetch(model, optimizer, {"small": batch(0)[0]})


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.heavy)])
def test_a_linen_collection_trains_and_evaluates_as_with_plain_tables(devices):
    def run(capacity, tier):
        module = jzch.linen.EmbedCollection(
            configs(capacity), FEATURES, sharding=sharding_on(devices)
        )
        params = module.init(jax.random.key(0), {})["params"]
        state = TrainState.create(apply_fn=module.apply, params=params, tx=TX)

        @jax.jit
        def step(state, inputs):
            def loss(params):
                return jnp.sin(sum(module.apply({"params": params}, inputs).values())).sum()

            return state.apply_gradients(grads=jzch.value_and_grad(loss)(state.params)[1])

        for number in range(30):
            if tier:
                params, opt_state = tier.fetch(state.params, state.opt_state, inputs(number))
                state = state.replace(params=params, opt_state=opt_state)
            state = step(state, inputs(number))
        params = tier.read(state.params, inputs(0)) if tier else state.params
        return jax.jit(module.apply)({"params": params}, inputs(0))

    assert_same_bits(run(CACHE, Tier(HostStore())), run(IDS, None))


def test_a_semi_sync_step_needs_the_ids_of_both_its_batches():
    tx = OPTIMIZERS["adagradw"]
    pipeline = jzch.pipeline.semi_sync(
        lambda params, ids: jzch.lookup(params["a"], ids) * jzch.lookup(params["b"], ids[::-1]),
        lambda params, vectors, ids: jnp.sin(100 * vectors).sum(),
        tx,
    )
    step = jax.jit(pipeline.step, donate_argnums=(0, 1, 2))

    def run(capacity, fetch):
        params = {"a": start(tx, capacity)[0], "b": start(tx, capacity)[0]}
        first = batch(0)[0]
        params, state = fetch(params, tx.init(params), {"a": first, "b": first})
        carry = pipeline.init(params, first)
        for number in range(1, 30):
            ids = [carry.batch, batch(number)[0]]
            params, state = fetch(params, state, {"a": ids, "b": ids})
            params, state, carry, _ = step(params, state, carry, ids[1])
        return params

    tier = Tier(HostStore())
    params, plain = run(2 * CACHE, tier.fetch), run(IDS, lambda params, state, _: (params, state))
    for name in params:
        assert_same_items(tier, params[name], plain[name])


def test_a_read_only_copy_of_a_collection_is_about_the_size_of_its_batch():
    tables = {f"t{n}": jzch.TableConfig(100 << n, 2, eviction=None) for n in range(12)}
    model = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    ids = dict.fromkeys(tables, jzch.ids(KEYS))
    assert Tier(HostStore()).read(model, ids).table("t0").rows < 3 * len(tables) * IDS


def test_collections_with_other_features_exchange_tables_and_keep_their_own_names():
    def collection(feature):
        return jzch.nnx.EmbedCollection(configs(CACHE), {feature: "user"}, rngs=nnx.Rngs(0))

    for feature in ("links", "viewer"):
        model, tier = collection(feature), Tier(HostStore())
        model.set_table("user", collection("other").table("user"))
        for number in range(3):
            ids = {feature: batch(number)[0]}
            tier.fetch(model, None, ids)
            assert_same_bits(model(ids), collection(feature)(ids))


def test_a_table_may_be_named_like_a_part_of_the_optimizers_state():
    tx = OPTIMIZERS["adam"]
    params = {"links": start(tx)[0]}
    params, state = Tier(HostStore()).fetch(params, tx.init(params), {"links": batch(0)[0]})
    assert jzch.stats(params["links"]).size == 80
    assert state.tables["links"].rows.ndim == 4
