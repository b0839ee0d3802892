"""Nothing takes a tier's cache for the whole table, and programs made before a fetch still fit."""

import copy
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import OPTIMIZERS, apply, assert_same_bits, through_orbax
from support.tiering import CACHE, IDS, WIDTH, batch, sharding_on, start, step, train, without_mark

import jzch
from jzch.checkpoint import restore, save
from jzch.tiers import HostStore, Tier

RULE = OPTIMIZERS["adagrad"]
TX = jzch.optim.partition(RULE)
TABLES = dict.fromkeys("ab", jzch.TableConfig(CACHE, WIDTH, eviction=None))
KEYS, ONES = jzch.ids([5, 6]), np.ones((2, WIDTH), np.float32)
REMEDY = r"jzch\.checkpoint\.save\(path, tree, tier=tier\)"
NEEDS_EVERY_ID = {
    "top_k": lambda table: jzch.top_k(table, ONES, 1),
    "sample": lambda table: jzch.sample(table, jax.random.key(0), 1),
    "prune": lambda table: jzch.prune(table, idle=1),
}


def two_devices():
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    return sharding_on(2)


def bare(tier, sharding=None):
    """As `in_linen` and `in_nnx`: a tree that was fetched and changed, and how to get its table."""
    table, state = train(RULE, *start(RULE, sharding=sharding), [0], tier)
    table = jzch.remove(table, batch(0)[0][:2])
    return (table, state), lambda tree: tree[0]


def in_linen(tier, sharding=None):
    module = jzch.linen.EmbedCollection(TABLES, sharding=sharding)
    params = module.init(jax.random.key(0), {})["params"]
    state = TrainState.create(apply_fn=module.apply, params=params, tx=TX)
    params, opt_state = tier.fetch(params, state.opt_state, {"a": KEYS})
    params = module.with_table(params, "a", jzch.insert(module.table(params, "a"), KEYS, ONES))
    state = state.replace(params=params, opt_state=opt_state)
    return state, lambda state: module.table(state.params, "b")


def in_nnx(tier, sharding=None):
    model = jzch.nnx.Embed(CACHE, WIDTH, eviction=None, sharding=sharding, rngs=nnx.Rngs(0))
    optimizer, graph = nnx.Optimizer(model, TX, wrt=nnx.Param), nnx.graphdef(model)
    tier.fetch(model, optimizer, KEYS)
    model.table = jzch.insert(model.table, KEYS, ONES)

    @nnx.jit
    def update(model, optimizer):
        optimizer.update(model, jzch.nnx.value_and_grad(lambda model: model(KEYS).sum())(model)[1])

    update(model, optimizer)
    return nnx.state(model), lambda state: nnx.merge(graph, state).table


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((make, split), id=f"{make.__name__}-{split}", marks=[pytest.mark.slow] * split)
        for make in (bare, in_linen, in_nnx)
        for split in (False, True)
    ],
)
def tiered(request):
    (make, split), tier = request.param, Tier(HostStore())
    return tier, *make(tier, two_devices() if split else None)


@pytest.mark.parametrize("call", NEEDS_EVERY_ID)
def test_what_needs_every_id_is_refused_as_it_is_traced(tiered, call):
    _, tree, table_of = tiered
    for run in (lambda f: f(tree), lambda f: jax.jit(f).trace(tree)):
        with pytest.raises(ValueError, match="tier"):
            run(lambda tree: NEEDS_EVERY_ID[call](table_of(tree)))


def test_items_refuses_a_cache_with_or_without_its_mark_and_a_copy_from_read(tiered):
    tier, tree, table_of = tiered
    table = table_of(tree)
    for part in (table, without_mark(table)):
        with pytest.raises(ValueError, match=r"tier\.items"):
            jzch.items(part)
    if len(table._spec.tables) == 1:
        with pytest.raises(ValueError, match=r"tier\.items"):
            jzch.items(tier.read(table, KEYS))


@pytest.mark.parametrize("args", [ocp.args.StandardSave, ocp.args.PyTreeSave])
def test_stock_orbax_refuses_it_and_names_the_remedy(tiered, args, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        with pytest.raises(ValueError, match=REMEDY):
            manager.save(1, args=args({"run": tiered[1]}))
        manager.wait_until_finished()
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.latest_step() is None


def test_pickle_and_flax_refuse_it_and_a_copy_is_still_a_cache(tiered):
    _, tree, table_of = tiered
    for dump in (pickle.dumps, serialization.to_bytes):
        with pytest.raises(TypeError, match=REMEDY):
            dump(table_of(tree))
    for same in (copy.deepcopy(table_of(tree)), jax.device_get(table_of(tree))):
        with pytest.raises(ValueError, match="tier"):
            jax.jit(NEEDS_EVERY_ID["sample"]).trace(same)


def test_a_restore_gives_a_cache_only_with_a_tier_whatever_like_is(tiered, tmp_path):
    tier, tree, table_of = tiered
    save(tmp_path / "run", tree, tier=tier)
    wanted = tier.items(table_of(tree))
    for like in (tree, without_mark(tree)):
        other = Tier(HostStore())
        cache = restore(tmp_path / "run", like, tier=other)
        assert jax.tree.structure(cache) == jax.tree.structure(tree)
        assert_same_bits(other.items(table_of(cache)), wanted)
        plain = restore(tmp_path / "run", like)
        assert_same_bits(jzch.items(table_of(plain)), wanted)
        through_orbax(tmp_path / f"plain{like is tree}", plain, plain)


def test_a_cache_that_was_stored_without_its_mark_opens_and_gets_it_at_a_fetch(tmp_path):
    tier = Tier(HostStore())
    run = without_mark(train(RULE, *start(RULE), range(3), tier))
    opened = [
        through_orbax(tmp_path / "stock", run, start(RULE)),
        pickle.loads(pickle.dumps(run)),
        serialization.from_bytes(start(RULE), serialization.to_bytes(run)),
    ]
    for each in opened:
        assert_same_bits(tier.items(each[0]), tier.items(run[0]))
        table, _ = tier.fetch(*each, batch(2)[0])
        with pytest.raises(ValueError, match="tier"):
            jax.jit(NEEDS_EVERY_ID["sample"]).trace(table)


def test_a_linen_module_keeps_the_mark_of_its_table():
    module = jzch.linen.Embed(CACHE, WIDTH, eviction=None)
    params, _ = Tier(HostStore()).fetch(module.init(jax.random.key(0), KEYS), None, KEYS)
    with pytest.raises(ValueError, match="tier"):
        jax.jit(nn.apply(lambda module: NEEDS_EVERY_ID["sample"](module.table), module)).trace(
            params
        )


def test_a_bare_cache_in_nnx_state_is_saved_with_its_store(tmp_path):
    tier = Tier(HostStore())
    table, _ = train(RULE, *start(RULE), range(3), tier)
    state = nnx.state(nnx.Dict(table=nnx.data(table)))
    with pytest.raises(ValueError, match=REMEDY):
        save(tmp_path / "run", state)
    save(tmp_path / "run", state, tier=tier)
    plain = restore(tmp_path / "run", {"table": start(RULE, IDS)[0]})["table"]
    assert_same_bits(jzch.items(plain), tier.items(table))


def test_a_step_on_a_cache_is_in_place_and_can_be_exported():
    (table, state), (ids, cotangent) = start(RULE, 20_000), batch(0)
    table, state = Tier(HostStore()).fetch(table, state, ids)
    assert jzch.check_in_place(step, RULE, table, state, ids, cotangent)
    undonated = jzch.check_in_place(jax.jit(jzch.remove), table, ids)
    assert "table.weights" in {each.path for each in undonated.copies}
    exported = jax.export.export(jax.jit(lambda table: table))(table)
    assert jax.export.deserialize(exported.serialize()).in_tree == exported.in_tree


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["bare", "linen", "nnx"])
def test_shardings_and_graphs_from_before_the_first_fetch_serve_a_step_that_compiles_once(flavour):
    sharding, traces = two_devices(), []
    if flavour == "linen":
        module = jzch.linen.Embed(CACHE, WIDTH, eviction=None, sharding=sharding)
        params = module.init(jax.random.key(0), KEYS)
        shardings, embed = nn.get_sharding(params, sharding.mesh), module.apply
    elif flavour == "nnx":
        model = jzch.nnx.Embed(CACHE, WIDTH, eviction=None, sharding=sharding, rngs=nnx.Rngs(0))
        graph, params = nnx.split(model)
        shardings = nnx.get_named_sharding(params, sharding.mesh)

        def embed(params, ids):
            return nnx.merge(graph, params)(ids)
    else:
        params, embed = start(RULE, sharding=sharding)[0], jzch.lookup
        shardings = jax.tree.map(lambda array: array.sharding, params)
    state, replicated = TX.init(params), NamedSharding(sharding.mesh, P())
    of_state = jax.tree.map(lambda array: array.sharding if array.ndim else replicated, state)
    state = jax.device_put(state, of_state)

    @jax.jit(in_shardings=(shardings, of_state, None), out_shardings=(shardings, of_state))
    def update(params, state, ids):
        traces.append(ids)
        grads = jzch.value_and_grad(lambda params: embed(params, ids).sum())(params)[1]
        return apply(TX, params, state, grads)

    tier = Tier(HostStore())
    for number in range(3):
        ids = batch(number)[0]
        params, state = update(*tier.fetch(params, state, ids), ids)
    assert (len(traces), jzch.optim.count(state)) == (1, 3)
    assert_same_bits(jax.device_put(params, shardings), params)
    if flavour == "nnx":
        assert_same_bits(
            jax.device_put(params, nnx.get_named_sharding(params, sharding.mesh)), params
        )
