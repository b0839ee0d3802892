"""Resizing, growing and pruning whole models, against twins that had room all along."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from support.harness import OFFLOADED, OPTIMIZERS, assert_close, assert_same_bits, held, padded
from support.marks import each_backend, needs_devices
from support.runs import split

import jzch

SIZE = 64
TX = jzch.optim.partition(OPTIMIZERS["adam"], optax.adam(0.1))
EARLY, LATE = [range(64), range(20, 84)], [range(50, 114), range(114, 178), range(64)]
NAMES = ("user", "item", "tag")


def configs(user=100, item=200, **options):
    """The users and items share a stack, and the tags have their own."""
    return {
        "user": jzch.TableConfig(user, 2, **options),
        "item": jzch.TableConfig(item, 2, **options),
        "tag": jzch.TableConfig(200, 3),
    }


def batch(keys):
    return dict.fromkeys(NAMES, padded(keys, SIZE))


def loss_of(vectors, bias):
    return sum(jnp.sin(each + bias).sum() for each in vectors.values())


class Model(nnx.Module):
    def __init__(self, tables, **options):
        self.embed = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0), **options)
        self.bias = nnx.Param(jnp.zeros(()))


class LinenModel(nn.Module):
    user: int = 100
    sharding: jax.NamedSharding | None = None

    def setup(self):
        self.embed = jzch.linen.EmbedCollection(configs(self.user), sharding=self.sharding)
        self.lone = jzch.linen.Embed(self.user, 2, sharding=self.sharding)

    @nn.compact
    def __call__(self, inputs):
        vectors = {**self.embed(inputs), "lone": self.lone(inputs["user"])}
        return loss_of(vectors, self.param("bias", nn.initializers.zeros, ()))


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, inputs):
    grads = jzch.nnx.value_and_grad(lambda m: loss_of(m.embed(inputs), m.bias[...]))(model)[1]
    optimizer.update(model, grads)


@jax.jit
def linen_step(state, inputs):
    grads = jzch.value_and_grad(lambda p: state.apply_fn({"params": p}, inputs))(state.params)[1]
    return state.apply_gradients(grads=grads)


def run(model, optimizer, batches):
    for keys in batches:
        step(model, optimizer, batch(keys))
    return model, optimizer


def trained(tables, batches=EARLY, tx=TX, **options):
    model = Model(tables, **options)
    return run(model, nnx.Optimizer(model, tx, wrt=nnx.Param), batches)


def contents(model):
    return {name: jzch.items(model.embed.table(name)) for name in NAMES}, model.bias[...]


def capacities(tree):
    return {name: stats.capacity for name, stats in jzch.stats(tree).items()}


def nbytes(model, optimizer):
    parts = nnx.state(model.embed), optimizer.opt_state.tables.tables
    return sum(leaf.nbytes for leaf in jax.tree.leaves(parts))


def filled(count, capacity=100, **options):
    table = jzch.Table.create(capacity, 2, **options)
    return jzch.insert(table, padded(range(count), 128), np.ones((128, 2), np.float32))


@each_backend
def test_a_resized_model_trains_on_as_if_it_always_had_that_size(backend):
    model, optimizer = trained(configs())
    tags = model.embed.table("tag").weights
    result = jzch.resize(model, {"user": 400}, optimizer)
    assert result[0] is model
    assert result[1] is optimizer
    assert model.embed.table("tag").weights is tags
    twin, twin_optimizer = trained(configs(400), EARLY + LATE)
    assert_same_bits(contents(run(model, optimizer, LATE)[0]), contents(twin))
    assert jzch.stats(model) == jzch.stats(twin)
    assert model.embed.summary() == twin.embed.summary()
    assert jax.tree.structure(nnx.state(optimizer)) == jax.tree.structure(nnx.state(twin_optimizer))


def test_nnx_state_is_resized_and_fits_the_first_graph():
    model, optimizer = trained(configs())
    graph, state = nnx.split((model, optimizer))
    state, _ = jzch.resize(state, {"0.embed.user": 400})
    assert model.embed.table("user").capacity == 100
    twin = contents(trained(configs(400), EARLY + LATE)[0])
    assert_same_bits(contents(run(*nnx.merge(graph, state, copy=True), LATE)[0]), twin)
    with pytest.raises(TypeError, match="GraphDef again"):
        run(*nnx.merge(graph, nnx.as_pure(state)), LATE)
    with pytest.raises(TypeError, match="not the pure arrays"):
        jzch.resize(nnx.as_pure(nnx.state(model)), {"user": 400})


def test_a_table_is_taken_and_set_after_a_resize_but_not_across_it():
    model, optimizer = trained(configs())
    before = model.embed.table("item")
    model, optimizer.opt_state = jzch.resize(model, {"embed.user": 400}, optimizer.opt_state)
    with pytest.raises(ValueError, match=r"since any jzch\.resize"):
        model.embed.set_table("item", before)
    model = pickle.loads(pickle.dumps(model))
    model.embed.set_table("item", jzch.remove(model.embed.table("item"), padded(range(9), SIZE)))
    run(model, optimizer, [range(90, 95)])
    assert held(model.embed.table("item")) == {*range(9, 84), *range(90, 95)}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_linen_module_goes_on_with_its_first_capacities(devices):
    def trained_state(module, batches):
        params = module.init(jax.random.key(0), batch([]))["params"]
        state = TrainState.create(apply_fn=module.apply, params=params, tx=TX)
        for keys in batches:
            state = linen_step(state, batch(keys))
        return state

    def tables(state):
        embed = jzch.linen.EmbedCollection(configs(), sharding=split(devices))
        params = state.params["embed"]
        emptied = jzch.remove(embed.table(params, "user"), padded(range(9), SIZE))
        params = embed.with_table(params, "user", emptied)
        found = [*(embed.table(params, name) for name in NAMES), state.params["lone"]["table"]]
        return [jzch.items(table) for table in found]

    state = trained_state(LinenModel(100, split(devices)), EARLY)
    state, _ = jzch.grow(state, factor=4)
    assert [*capacities(state.params).values()] == [200, 200, 400, 400]
    for keys in LATE:
        state = linen_step(state, batch(keys))
    twin = trained_state(LinenModel(400, split(devices)), EARLY + LATE)
    assert_same_bits(tables(state), tables(twin))


def test_linen_still_refuses_another_width():
    with pytest.raises(Exception, match="shape"):
        jzch.linen.Embed(100, 3).apply({"params": {"table": filled(0)}}, jzch.ids([1]))


@pytest.mark.slow
@needs_devices(4)
@pytest.mark.parametrize("placement", ["row_wise", "table_wise", "table_row_wise", range(1, 3)])
def test_on_a_mesh_the_tables_lie_where_their_configs_would_put_them(placement):
    options = {"sharding": split(4), "devices_per_host": 2}
    model, optimizer = trained(configs(placement=placement), **options)
    jzch.resize(model, {"user": 4_000}, optimizer)
    twin = trained(configs(4_000, placement=placement), EARLY + LATE, **options)
    states = nnx.state((model, optimizer)), nnx.state(twin)
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])
    for ours, theirs in zip(*map(jax.tree.leaves, states), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    run(model, optimizer, LATE)
    jax.tree.map(assert_close, contents(model), contents(twin[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (jzch.optim.per_row(optax.lion(0.1)), {"dtype": "bfloat16"}),
        (OFFLOADED["adagrad"], {"segments": 3}),
        (OPTIMIZERS["adagrad"], {"memory": "host"}),
        (OPTIMIZERS["adagrad"], {"init": jzch.init.learned()}),
        ({"user": (sgd := OPTIMIZERS["sgd"]), "item": sgd, "tag": jzch.optim.frozen()}, {}),
    ],
)
def test_other_optimizers_and_memories(tx, options):
    tx = jzch.optim.partition(tx, optax.sgd(0.1))
    model, optimizer = trained(configs(**options), tx=tx)
    jzch.resize(model, {"user": 400}, optimizer)
    twin = trained(configs(400, **options), EARLY + LATE, tx)
    states = nnx.state((model, optimizer)), nnx.state(twin)
    forms = [[(a.shape, a.sharding.memory_kind) for a in jax.tree.leaves(s)] for s in states]
    assert forms[0] == forms[1]
    assert_same_bits(contents(run(model, optimizer, LATE)[0]), contents(twin[0]))


def test_a_full_sibling_keeps_every_id_and_its_state_and_does_not_creep():
    def items_by_id():
        table = model.embed.table("item")
        keys, vectors = jzch.items(table)
        at = np.asarray(jzch.locate(table, padded(keys.tolist(), 2_048)))[: len(keys)]
        (rows,) = (a for a in jax.tree.leaves(optimizer.opt_state) if a.shape[2:] == (1, 4))
        return keys, vectors, np.asarray(rows).reshape(-1, 4)[at]

    model, optimizer = trained(configs(3_000, 10), [range(i, i + 64) for i in range(0, 4096, 64)])
    before = items_by_id()
    assert len(before[0]) > 100
    with pytest.raises(ValueError, match=r"'embed.user' holds .* or pass evict=True"):
        jzch.resize(model, {"user": 50}, optimizer)
    assert capacities(model)["embed.user"] == 3_000
    jzch.resize(model, {"user": 50}, optimizer, evict=True)
    assert_same_bits(items_by_id(), before)
    assert held(model.embed.table("user")) < set(range(4032, 4096))
    assert jzch.stats(model)["embed.user"].size == 50
    rows = model.embed.table("item").rows
    jzch.resize(model, {"user": 51}, optimizer)
    assert (model.embed.table("item").rows, capacities(model)["embed.item"]) == (rows, 10)


def test_a_table_shrinks_even_if_its_stack_keeps_its_shape():
    model, optimizer = trained(configs(100, 3_000))
    shape = model.embed.table("user").weights.shape
    with pytest.raises(ValueError, match="or pass evict=True"):
        jzch.resize(model, {"user": 64}, optimizer)
    jzch.resize(model, {"user": 64}, optimizer, evict=True)
    assert model.embed.table("user").weights.shape == shape
    assert jzch.stats(model)["embed.user"].size == 64
    assert held(model.embed.table("item")) == set(range(84))


def test_equal_tables_are_told_apart_by_their_paths():
    tx, table = OPTIMIZERS["adam"], filled(5)
    params = {"a": table, "b": table, "untrained": filled(5, seed=1)}
    state = tx.init({"a": table, "b": table})
    new, new_state = jzch.resize(params, {"b": 200, "untrained": 200}, state)
    assert new["a"].weights is table.weights
    assert new_state.tables["a"].rows is state.tables["a"].rows
    assert new_state.tables["b"].rows.shape[:2] == new["b"].weights.shape[:2]
    both = {"params": {"a": table}, "state": (own := tx.init({"a": table}))}
    both, own = jzch.resize(both, 200, own)
    assert both["state"].tables["a"].rows.shape == new_state.tables["b"].rows.shape
    assert own.tables["a"].rows is both["state"].tables["a"].rows
    with pytest.raises(ValueError, match=r"fits both 'a' and 'b'"):
        jzch.resize(params, {"a": 200}, tx.init(table))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda m, o: jzch.resize(m, 400, o), "must be a dict by name"),
        (lambda m, o: jzch.resize(m, {"usr": 400}, o), r"'usr' .* none. The tables are \['embed.i"),
        (lambda m, o: jzch.resize(m, {"embed": 400}, o), r"must name one table, but names \["),
        (lambda m, o: jzch.resize(m, {"user": 4, "embed.user": 5}, o), "twice"),
        (lambda m, o: jzch.resize(m, {"tag": 400, "user": 0}, o), "capacity must be from 1"),
        (lambda m, o: jzch.resize(m, {"user": 400, "tag": 4}, o), "'embed.tag' holds 84 ids"),
        (lambda m, o: jzch.resize(m.embed.table("user"), 400), "pass the collection"),
        (lambda m, o: jzch.grow(m.embed.table("user")), "pass the collection"),
        (lambda m, o: jzch.grow(m, trained(configs(), [])[1]), "no state that belongs to 'embed"),
        (lambda m, o: jzch.grow(o), "needs a jzch.Table"),
        (lambda m, o: jzch.grow(m, o, at=80), "at most 1"),
        (lambda m, o: jzch.grow(m, o, factor=1), "factor must be"),
        (lambda m, o: jzch.grow(m, o, budget="1GB"), "budget must be a whole number"),
        (lambda m, o: nnx.jit(jzch.grow)(m, o), "outside jit"),
        (lambda m, o: jzch.prune(m, idle={"user": 1, "tag": -1}), "idle"),
    ],
)
def test_a_refusal_changes_nothing(call, text):
    model, optimizer = trained(configs())
    before = jax.tree.map(np.array, nnx.state((model, optimizer)))
    with pytest.raises((TypeError, ValueError), match=text):
        call(model, optimizer)
    assert_same_bits(nnx.state((model, optimizer)), before)


@pytest.mark.parametrize(
    ("size", "options", "capacity"),
    [
        (79, {}, 100),
        (80, {}, 200),
        (55, {"at": 0.55}, 200),
        (90, {"at": 0.3}, 400),
        (10, {"room": 90}, 100),
        (10, {"room": 191}, 400),
        (90, {"factor": 4}, 400),
        (90, {"at": {}}, 100),
    ],
)
def test_a_table_grows_until_it_is_below_the_mark(size, options, capacity):
    table, _ = jzch.grow(filled(size), **options)
    assert (table.capacity, held(table)) == (capacity, set(range(size)))


def test_a_table_grows_if_its_sketch_is_too_small_to_admit_any_id():
    table = jzch.Table.create(16, 2, admission=jzch.admit.after(3, memory=2))
    tx, ids = OPTIMIZERS["sgd"], jzch.ids(range(1_000))
    state = tx.init(table)
    for _ in range(5):
        grad = jzch.lookup_grad(table, ids, np.ones((1_000, 2)))
        updates, state = tx.update(grad, state, table)
        table = optax.apply_updates(table, updates)
        if not held(table):
            table, state = jzch.grow(table, state)
    assert (table.capacity, held(table)) == (1_024, set(range(1_000)))


def test_with_nothing_full_it_compiles_nothing_and_transfers_once(monkeypatch, caplog):
    model, optimizer = trained(configs(400))
    tree, transfers, device_get = {"model": model, "table": filled(5)}, [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: transfers.append(x) or device_get(x))
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        result = jzch.grow(tree, optimizer, budget=1)
    assert result[0] is tree
    assert result[1] is optimizer
    assert not caplog.records
    assert len(transfers) == 1
    assert {leaf.shape[-1] for leaf in jax.tree.leaves(transfers)} == {32, 12}  # heads and layout
    heads = model.embed.table("user").heads
    run(model, optimizer, EARLY)
    assert heads.is_deleted()


def test_it_keeps_to_a_budget_and_uses_it(caplog):
    model, optimizer = trained(configs())
    start, doubled = nbytes(model, optimizer), nbytes(*trained(configs(400), []))
    for _ in range(2):
        jzch.grow(model, optimizer, factor=4, budget=start)
    assert nbytes(model, optimizer) <= start
    jzch.grow(model, optimizer, at=0.01, factor=4, budget=start - 1)
    assert ["'embed.tag'" in each.getMessage() for each in caplog.records].count(True) == 1

    model, optimizer = trained(configs())
    jzch.grow(model, optimizer, factor=4, budget=doubled - 1)
    assert 300 < capacities(model)["embed.user"] < 400
    assert nbytes(model, optimizer) < doubled
    model, optimizer = trained(configs())
    jzch.grow(model, optimizer, factor=4, budget=doubled)
    assert (capacities(model)["embed.user"], nbytes(model, optimizer)) == (400, doubled)


def test_the_fullest_table_gets_the_budget():
    params = {"a": filled(85), "b": filled(95)}
    budget = sum(a.nbytes for a in jax.tree.leaves([filled(0), filled(0, 200)]))
    assert capacities(jzch.grow(params, budget=budget)[0]) == {"a": 100, "b": 200}


@pytest.mark.slow
def test_a_pipeline_carries_its_batch_across_growth():
    pipeline = jzch.pipeline.semi_sync(
        lambda params, ids: {"t": jzch.lookup(params["t"], ids)},
        lambda params, vectors, _: loss_of(vectors, params["b"]),
        TX,
    )
    ends, step = [], jax.jit(pipeline.step)
    for capacity in (100, 400):
        params = {"t": jzch.Table.create(capacity, 2), "b": jnp.zeros(())}
        state, carry = TX.init(params), pipeline.init(params, padded([], SIZE))
        for keys in EARLY + LATE:
            params, state = jzch.grow(params, state, room=SIZE, factor=4)
            params, state, carry, _ = step(params, state, carry, padded(keys, SIZE))
        ends.append(jzch.items(params["t"]))
    assert_same_bits(*ends)


def test_frozen_and_tiered_tables_are_left_unless_named():
    cache = jzch.Table.create(100, 2, eviction=None)
    tier, sgd = jzch.tiers.Tier(jzch.tiers.HostStore()), OPTIMIZERS["sgd"]
    cache, _ = tier.fetch(cache, sgd.init(cache), jzch.ids(range(90)))
    params = {"cache": cache, "frozen": jzch.serving.freeze(filled(90)), "live": filled(90)}
    grown, _ = jzch.grow(params)
    assert (grown["cache"].capacity, grown["live"].capacity) == (100, 200)
    assert grown["frozen"].records is params["frozen"].records
    for name, text in [("cache", "cache of a store"), ("frozen", "read-only")]:
        with pytest.raises((TypeError, ValueError), match=text):
            jzch.grow(params, at={name: 0.5})


def test_a_model_is_pruned_whole_or_by_name_and_trains_on():
    model, optimizer = trained(configs())
    tags = model.embed.table("tag").weights
    assert jzch.prune(model, idle={"user": 1}, min_touches={"item": 2}) is model
    assert model.embed.table("tag").weights is tags
    kept = [held(model.embed.table(name)) for name in NAMES]
    assert kept == [set(range(20, 84)), set(range(20, 64)), set(range(84))]
    run(model, optimizer, [range(30, 40)])
    nnx.jit(lambda both: jzch.prune(both, idle=1) and None)((model, optimizer))
    assert [held(model.embed.table(name)) for name in NAMES] == [set(range(30, 40))] * 3


def test_a_replica_and_a_frozen_model_follow_a_grown_trainer(tmp_path):
    model, optimizer = trained(configs())
    publisher = jzch.serving.Publisher(tmp_path)
    replica = jzch.serving.Replica(tmp_path, Model(configs()), reserve=True)
    publisher.publish(model)
    replica.refresh()
    jzch.grow(model, optimizer, factor=4)
    publisher.publish(run(model, optimizer, LATE)[0])
    replica.refresh()
    for served in (replica.params, jzch.serving.freeze(model, "float32")):
        assert_same_bits(contents(served), contents(model))
    assert len(contents(model)[0]["user"][0]) == 178


def test_a_number_of_segments_is_given_and_then_kept():
    model, _ = jzch.resize(Model(configs()), {"user": 400}, segments=4)
    tables = configs() | {"user": dataclasses.replace(configs(400)["user"], segments=4)}
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(Model(tables)))
    assert jzch.resize(model, {"user": 100})[0].embed.table("user").segments == 4
