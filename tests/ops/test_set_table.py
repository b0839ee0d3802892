"""Putting a table back into its collection leaves the other tables of its stack as they are."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import apply, assert_close, assert_same_bits

import jzch
from jzch import _backend
from jzch._base._format import Fault, Head

pytestmark = pytest.mark.kernels

NAMES = ("a", "b", "c")
CONFIG = jzch.TableConfig(100, 2, init=jzch.init.zeros(), eviction=None)
TX = jzch.optim.partition(jzch.optim.adagrad(1.0))
STEPS = [n**-0.5 for n in (1, 2, 3)]  # Adagrad's, on gradients of 1.
EDITS = {
    "a": lambda table: jzch.remove(table, jzch.ids([1])),
    "b": lambda table: jzch.insert(table, jzch.ids([2, 9]), np.full((2, 2), 5.0), now=30),
    "c": lambda table: jzch.prune(table, idle=5),
}
EDITED = {"a": {2: 2, 3: 3}, "b": {1: 1, 2: 5, 3: 3, 9: 5}, "c": {3: 3}}


@pytest.fixture(
    params=[
        pytest.param("native", marks=pytest.mark.native),
        pytest.param("jax", marks=pytest.mark.slow),
    ]
)
def backend(request):
    with _backend.use(request.param):
        yield


def split_over(devices, kind=AxisType.Auto):
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    return NamedSharding(Mesh(jax.devices()[:devices], ("x",), axis_types=(kind,)), P("x"))


def filled(table):
    table = jzch.insert(table, jzch.ids([1, 2]), np.array([[1.0, 1], [2, 2]]), now=10)
    return jzch.insert(table, jzch.ids([3]), np.full((1, 2), 3.0), now=20)


def linen(seed=0, sharding=None, config=CONFIG, fill=filled):
    tables = dict.fromkeys(NAMES, config)
    if sharding:
        tables["b"] = dataclasses.replace(config, placement="table_wise")
    module = jzch.linen.EmbedCollection(tables, sharding=sharding)
    params = module.init(jax.random.key(seed), {})["params"]
    for name in NAMES:
        params = module.with_table(params, name, fill(module.table(params, name)))
    return module, params


def model(config=CONFIG, fill=filled):
    embed = jzch.nnx.EmbedCollection(dict.fromkeys(NAMES, config), rngs=nnx.Rngs(0))
    for name in NAMES:
        embed.set_table(name, fill(embed.table(name)))
    return embed


def contents(table_of):
    """The first element of each id's vector, by table."""
    pairs = {name: jzch.items(table_of(name)) for name in NAMES}
    return {n: dict(zip(k.tolist(), v[:, 0].tolist(), strict=True)) for n, (k, v) in pairs.items()}


def edit_apart(module, params):
    tables = {name: EDITS[name](module.table(params, name)) for name in NAMES}
    for name, table in tables.items():
        params = module.with_table(params, name, table)
    return params


def trainer(module):
    def loss(params, inputs):
        return sum(each.sum() for each in module.apply({"params": params}, inputs).values())

    @jax.jit
    def step(params, state, inputs):
        return apply(TX, params, state, jzch.value_and_grad(loss)(params, inputs)[1])

    return step


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_linen_tables_that_are_edited_apart_keep_every_edit(wrap, backend):
    module, params = linen()
    params = wrap(functools.partial(edit_apart, module))(params)
    assert contents(functools.partial(module.table, params)) == EDITED
    # The time that one table was given has not aged another.
    assert jzch.stats(jzch.prune(module.table(params, "c"), idle=5)).size == 1


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_tables_that_are_edited_apart_keep_every_edit(wrap):
    def edit(embed):
        for name, table in {name: EDITS[name](embed.table(name)) for name in NAMES}.items():
            embed.set_table(name, table)

    embed = model()
    wrap(edit)(embed)
    assert contents(embed.table) == EDITED


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_edits_hold_and_the_stack_stays_split(kind):
    sharding = split_over(2, kind)
    with jax.set_mesh(sharding.mesh):
        module, params = linen(sharding=sharding)
    edit = functools.partial(edit_apart, module)
    for edited in (edit(params), jax.jit(edit)(params)):
        assert contents(functools.partial(module.table, edited)) == EDITED
        assert all(isinstance(stack, nn.Partitioned) for stack in edited.values())
        assert all(a.sharding.is_equivalent_to(sharding, a.ndim) for a in jax.tree.leaves(edited))


@pytest.mark.parametrize("name", NAMES)
def test_taking_changing_and_setting_a_table_is_in_place(name):
    config = dataclasses.replace(CONFIG, capacity=20_000)

    @nnx.jit(donate_argnums=0)
    def edit(embed):
        for each in (name, "a"):
            embed.set_table(each, EDITS[each](embed.table(each)))

    assert jzch.check_in_place(edit, model(config, lambda table: table))
    module, params = linen(config=config, fill=lambda table: table)

    @jax.jit(donate_argnums=0)
    def edit_params(params):
        return module.with_table(params, name, EDITS[name](module.table(params, name)))

    assert jzch.check_in_place(edit_params, params)


def test_a_table_that_was_donated_brings_the_stack_back():
    embed = model()
    pruned = EDITS["c"](embed.table("c"))
    embed.set_table("a", EDITS["a"](embed.table("a")))
    donated = jax.jit(EDITS["b"], donate_argnums=0)(embed.table("b"))
    with pytest.raises(ValueError, match="stack of 'c' was donated"):
        embed.set_table("c", pruned)
    embed.set_table("b", donated)
    embed.set_table("c", pruned)
    assert contents(embed.table) == EDITED


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_training_in_between_holds_for_the_others_and_the_optimizer_goes_on(wrap, backend):
    module, params = linen(fill=lambda table: table)
    step, kept, others = trainer(module), jzch.ids([1]), jzch.ids(np.arange(100, 140))
    params, state = step(params, TX.init(params), dict.fromkeys(NAMES, kept))
    new = jzch.ids(np.arange(200, 240))
    stale = jzch.insert(module.table(params, "a"), new, np.zeros((40, 2)))
    for ids in (kept, others):  # These take the rows that `stale` has given to `new`.
        params, state = step(params, state, dict.fromkeys(NAMES, ids))
    params = wrap(lambda params, table: module.with_table(params, "a", table))(params, stale)
    assert jzch.frequency(module.table(params, "a"), kept) == 1
    assert_close(jzch.frequency(module.table(params, "b"), kept), [2 / 3])
    for ids in (kept, new):
        params, state = step(params, state, dict.fromkeys(NAMES, ids))

    found, (first, second, third) = contents(functools.partial(module.table, params)), STEPS
    wanted = dict.fromkeys(range(200, 240), -first)
    assert found["a"] == pytest.approx(wanted | {1: -first - third}, rel=1e-5)
    wanted |= dict.fromkeys(range(100, 140), -first)
    assert found["b"] == pytest.approx(wanted | {1: -first - second - third}, rel=1e-5)


def test_a_table_of_another_collection_brings_its_seed_and_none_of_the_state():
    config = dataclasses.replace(CONFIG, init=jzch.init.normal(1.0))
    (module, params), (_, other) = (linen(seed, config=config, fill=lambda t: t) for seed in (0, 1))
    step, ids, unseen = trainer(module), jzch.ids(np.arange(60)), jzch.ids([777])
    params, state = step(params, TX.init(params), dict.fromkeys(NAMES, ids))
    other_state = TX.init(other)
    for _ in range(2):
        other, other_state = step(other, other_state, dict.fromkeys(NAMES, ids))
    before = {"a": module.table(params, "a"), "b": module.table(other, "b")}
    params = module.with_table(params, "b", before["b"])
    params, state = step(params, state, dict.fromkeys(NAMES, ids))
    for name, size in {"a": STEPS[1], "b": STEPS[0]}.items():
        table = module.table(params, name)
        assert_close(jzch.lookup(table, ids), jzch.lookup(before[name], ids) - size)
        assert_same_bits(jzch.lookup(table, unseen), jzch.lookup(before[name], unseen))
        assert_close(jzch.frequency(table, ids), np.ones(60))


def test_a_table_that_was_trained_by_itself_keeps_its_optimizer():
    embed, tx, ids = model(), jzch.optim.adagrad(1.0), jzch.ids([7])

    def step(table, state):
        return apply(tx, table, state, jzch.lookup_grad(table, ids, np.ones((1, 2))))

    table, state = step(embed.table("b"), tx.init(embed.table("b")))
    embed.set_table("a", EDITS["a"](embed.table("a")))
    embed.set_table("b", table)
    embed.set_table("b", step(embed.table("b"), state)[0])
    found = contents(embed.table)
    assert found["a"] == EDITED["a"]
    assert found["b"][7] == pytest.approx(-sum(STEPS[:2]), rel=1e-5)


@pytest.mark.parametrize("name", ["a", "c"])
@pytest.mark.parametrize("faulty", ["stack", "table"])
def test_a_fault_on_either_side_stays(faulty, name):
    module, params = linen(fill=lambda table: table)
    ((key, stack),) = params.items()
    bad = {key: stack.replace(heads=stack.heads.at[0, Head.FAULT].set(int(Fault.BAD_RATE)))}
    into, source = (bad, params) if faulty == "stack" else (params, bad)
    with pytest.raises(ValueError, match="learning rate"):
        jzch.stats(module.with_table(into, name, module.table(source, name)))


def test_a_table_of_another_dtype_or_that_was_cast_is_refused():
    module, params = linen(fill=lambda table: table)
    table = module.table(params, "b")
    with pytest.raises(ValueError, match="'b' must have 2 features of float32"):
        module.with_table(params, "b", table.replace(weights=table.weights.astype(jnp.bfloat16)))
    cast = jax.tree.map(lambda a: a.astype(jnp.float32).astype(a.dtype), table)
    with pytest.raises(ValueError, match=r"'b' lies in other segments .* cast"):
        module.with_table(params, "b", cast)


def test_an_abstract_collection_takes_tables():
    embed, source = nnx.eval_shape(lambda: model(fill=lambda table: table)), model()
    assert embed.table("a").capacity == 100
    for name in NAMES:
        embed.set_table(name, EDITS[name](source.table(name)))
    assert contents(embed.table) == EDITED


def test_a_tiered_stack_keeps_edits_made_apart_and_refuses_those_from_before_a_fetch():
    module, params = linen()
    tier = jzch.tiers.Tier(jzch.tiers.HostStore())

    def fetch(params, keys):
        return tier.fetch(params, None, dict.fromkeys(NAMES, jzch.ids(keys)))[0]

    params = fetch(params, [1, 2, 9])
    tables = {name: EDITS[name](module.table(params, name)) for name in "ab"}
    for name, table in tables.items():
        params = module.with_table(params, name, table)
    for first in range(1_000, 1_500, 100):  # All that was edited goes to the store.
        params = fetch(params, np.arange(first, first + 100))
    for name in tables:
        keys, vectors = tier.items(module.table(params, name))
        assert dict(zip(keys.tolist(), vectors[:, 0].tolist(), strict=True)) == EDITED[name]

    with pytest.raises(ValueError, match=r"'a' was taken before the last tier\.fetch"):
        module.with_table(params, "a", tables["a"])
    traced = jax.jit(lambda params, table: module.with_table(params, "a", table))
    with pytest.raises(ValueError, match="not fetched"):
        fetch(traced(params, tables["a"]), [1])


def test_a_table_from_an_earlier_jit_is_not_taken_for_the_donated_one():
    embed = model()
    early = jax.jit(EDITS["a"])(embed.table("a"))
    embed.set_table("c", EDITS["c"](embed.table("c")))
    donated = jax.jit(EDITS["b"], donate_argnums=0)(embed.table("b"))
    with pytest.raises(ValueError, match="stack of 'a' was donated"):
        embed.set_table("a", early)
    embed.set_table("b", donated)
    embed.set_table("a", early)
    assert contents(embed.table) == EDITED


@pytest.mark.parametrize("late", [1, 2])
@pytest.mark.parametrize("alone", ["module", "collection"])
def test_a_lone_tiered_table_from_before_a_fetch_is_refused(alone, late):
    tier, rngs = jzch.tiers.Tier(jzch.tiers.HostStore()), nnx.Rngs(0)
    if alone == "module":
        embed = jzch.nnx.EmbedBag(100, 2, eviction=None, rngs=rngs)
        take, put = (functools.partial(f, embed, "table") for f in (getattr, setattr))
    else:
        embed = jzch.nnx.EmbedCollection({"a": CONFIG}, rngs=rngs)
        take, put = (functools.partial(f, "a") for f in (embed.table, embed.set_table))
    copies = []
    for ids in jzch.ids(np.arange(240).reshape(4, 60)):
        tier.fetch(embed, None, ids)
        put(jzch.insert(take(), ids, np.ones((60, 2))))
        copies.append(jax.tree.map(jnp.copy, take()))
    with pytest.raises(ValueError, match=r"taken before the last tier\.fetch"):
        put(copies[-1 - late])
    with pytest.raises(ValueError, match="store is of another step"):
        tier.fetch(copies[-1 - late], None, ids)
    put(tier.fetch(copies[-1], None, jzch.ids([999]))[0])  # It is ahead of the module's.
    put(tier.fetch(take(), None, jzch.ids([998]))[0])
    assert tier.items(take())[0].tolist() == list(range(240))


def test_a_module_takes_a_restored_cache_in_place_of_a_later_one(tmp_path):
    tier = jzch.tiers.Tier(jzch.tiers.HostStore())
    embed = jzch.nnx.Embed(100, 2, eviction=None, rngs=nnx.Rngs(0))
    for key in (1, 2):
        embed.table, _ = tier.fetch(embed.table, None, jzch.ids([key]))
        embed.table = jzch.insert(embed.table, jzch.ids([key]), np.ones((1, 2)))
        jzch.checkpoint.save(tmp_path / str(key), embed.table, tier=tier)
    embed.table = jzch.checkpoint.restore(tmp_path / "1", embed.table, tier=tier)
    assert tier.items(embed.table)[0].tolist() == [1]
