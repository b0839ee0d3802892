"""Several optimizers on one table, against dense embeddings and against each one training alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import apply
from support.marks import slow_except
from support.meshes import each_layout
from support.twins import KEYS, ROWS, VECTORS, WIDTH, Dense, Sparse

import jzch
from jzch import optim
from jzch.tiers import HostStore, Tier

MAKERS = {
    "sgd": functools.partial(optim.sgd, 0.1),
    "adagrad": functools.partial(optim.adagrad, 0.1),
    "rowwise_adagrad": functools.partial(optim.rowwise_adagrad, 0.1, weight_decay=0.1),
    "adagradw": functools.partial(optim.adagradw, 0.1, 0.1),
    "adam": functools.partial(optim.adam, optax.linear_schedule(0.1, 0.01, 5)),
    "rowwise_adam": functools.partial(optim.rowwise_adam, 0.1),
    "ftrl": functools.partial(optim.ftrl, 0.1, l1=0.01),
    "per_row": functools.partial(optim.per_row, optax.sgd(0.1, momentum=0.9)),
}
ADAM, ADAGRAD, SGD = (MAKERS[name](shared=True) for name in ("adam", "adagrad", "sgd"))
ALL = jzch.ids(KEYS)
either_backend = pytest.mark.parametrize(
    "backend", slow_except(["native"], ["native", "jax"]), indirect=True
)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, equal_nan=False)


@functools.partial(jax.jit, static_argnums=0)
def turn(tx, table, state, ids=ALL, phase=0.0):
    loss = jzch.value_and_grad(lambda table: jnp.sin(jzch.lookup(table, ids) + phase).sum())
    return apply(tx, table, state, loss(table)[1])


def in_turns(txs, table, states, order, step=turn):
    states = list(states)
    for i in order:
        table, states[i] = step(txs[i], table, states[i], phase=float(i))
    return table, tuple(states)


def on_dense(order):
    """The vectors after these turns of optax's Adam, Adagrad and SGD."""

    def step(tx, table, state, phase):
        return apply(tx, table, state, jnp.cos(table + phase))

    txs = optax.adam(optax.linear_schedule(0.1, 0.01, 5)), optax.adagrad(0.1, 0, 0), optax.sgd(0.1)
    return in_turns(txs, VECTORS, [tx.init(VECTORS) for tx in txs], order, step)[0]


TXS, FIRST, SECOND = (ADAM, ADAGRAD, SGD), [0, 0, 1, 2, 1, 0], [1, 0, 2, 0, 1]


def started(table=None, txs=TXS):
    table = Sparse().table if table is None else jzch.insert(table, ALL, VECTORS)
    return table, tuple(tx.init(table) for tx in txs)


def assert_goes_on_as_dense(table, states):
    table, states = in_turns(TXS, table, states, SECOND)
    assert_close(jzch.lookup(table, ALL), on_dense(FIRST + SECOND))
    assert [int(optim.count(state)) for state in states] == [5, 4, 2]


@either_backend
def test_three_optimizers_train_as_on_a_dense_embedding(backend):
    assert_goes_on_as_dense(*in_turns(TXS, *started(), FIRST))


def test_eagerly():
    table, _ = in_turns(TXS, *started(), FIRST, turn.__wrapped__)
    assert_close(jzch.lookup(table, ALL), on_dense(FIRST))


@each_layout("4-set-mesh", "8-explicit-set-mesh", "2x4-replicas", quick=["4-set-mesh"])
def test_on_a_mesh(layout):
    with layout.context():
        sharding = jax.NamedSharding(layout.mesh, jax.P(layout.table))
        table, states = started(jzch.Table.create(4000, WIDTH, sharding=sharding))
        assert_goes_on_as_dense(*in_turns(TXS, table, states, FIRST))


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": jnp.bfloat16}, {"init": jzch.init.learned()}, {"memory": "host"}],
    ids=["plain", "bfloat16", "learned", "host"],
)
@pytest.mark.parametrize("name", slow_except(["adagradw"], MAKERS))
def test_alone_a_shared_optimizer_trains_as_an_ordinary_one(name, options, rng):
    batches, found = [jzch.ids(keys) for keys in rng.integers(60, size=(8, 12))], []
    for tx in MAKERS[name](), MAKERS[name](shared=True):
        table = jzch.Table.create(16, WIDTH, segments=1, **options)
        state = tx.init(table)
        for ids in batches:
            table, state = turn(tx, table, state, ids)
        assert jzch.stats(table).evicted
        found.append(jzch.items(table))
    np.testing.assert_array_equal(found[0][0], found[1][0])
    rounding = {"rtol": 0.02} if "dtype" in options else {}
    assert_close(np.float32(found[1][1]), np.float32(found[0][1]), **rounding)


@pytest.mark.parametrize("name", MAKERS)
def test_each_optimizer_keeps_its_own_state(name):
    """The twin gives each optimizer a table of its own, and copies the vectors between them."""
    txs = [MAKERS[name](shared=True)] * 2
    table, _ = in_turns(txs, *started(txs=txs), order := [0, 1, 1, 0, 1, 0])
    alone, vectors = MAKERS[name](), VECTORS
    twins = [(own, alone.init(own)) for own in (Sparse().table, Sparse().table)]
    for i in order:
        twins[i] = turn(alone, jzch.insert(twins[i][0], ALL, vectors), twins[i][1], phase=float(i))
        vectors = jzch.lookup(twins[i][0], ALL)
    assert_close(jzch.lookup(table, ALL), vectors)


@either_backend
@pytest.mark.parametrize("frees", ["eviction", "remove"])
def test_no_id_inherits_the_state_of_the_id_that_had_its_row(backend, frees):
    """The other optimizer gives the rows to new ids, so this one never sees them change hands."""
    table = jzch.Table.create(8, WIDTH, eviction=jzch.evict.lru(), segments=1)
    old, new = (jzch.ids(first + np.arange(table.rows)) for first in (0, 1000))
    ours, theirs = ADAGRAD.init(table), ADAM.init(table)
    table, ours = turn(ADAGRAD, table, ours, old)
    rows = jzch.locate(table, old)
    table = jzch.remove(table, old) if frees == "remove" else table
    table, theirs = turn(ADAM, table, theirs, new)
    assert sorted(jzch.locate(table, new)) == sorted(rows) == [*range(table.rows)]
    before = jzch.lookup(table, new)
    table, ours = turn(ADAGRAD, table, ours, new)
    assert_close(jzch.lookup(table, new), before - 0.1)  # Adagrad's first step has this size.


@pytest.mark.parametrize("capacity", [64, 50_000])
def test_a_checkpoint_has_every_state(tmp_path, capacity):
    jzch.checkpoint.save(tmp_path / "run", in_turns(TXS, *started(), FIRST))
    like = started(jzch.Table.create(capacity, WIDTH))
    assert_goes_on_as_dense(*jzch.checkpoint.restore(tmp_path / "run", like))


@pytest.mark.parametrize("by_name", [{}, {"missing": "keep"}], ids=["exact", "by name"])
def test_a_checkpoint_keeps_two_states_of_one_rule_apart(tmp_path, by_name):
    def run(table, states):
        return {"table": table, **dict(zip("abc", states, strict=False))}

    txs = [ADAM] * 3
    table, states = in_turns(txs, *started(txs=txs), [0, 0, 1])
    jzch.checkpoint.save(tmp_path / "run", run(table, states[: 2 if by_name else 3]))
    like = run(*started(jzch.Table.create(500, WIDTH), txs))
    restored = jzch.checkpoint.restore(tmp_path / "run", like, **by_name)
    got, _ = in_turns(txs, restored["table"], map(restored.get, "abc"), SECOND)
    assert_close(jzch.lookup(got, ALL), jzch.lookup(in_turns(txs, table, states, SECOND)[0], ALL))


def test_with_offloading_and_untouched_ids():
    @functools.partial(jax.jit, static_argnums=0)
    def step(tx, table, state, phase):
        def loss(table):
            parts = jzch.lookup(table, ALL[:5]), jzch.lookup(table, ALL[5:], touch=False)
            return jnp.sin(jnp.concatenate(parts) + phase).sum()

        return apply(tx, table, state, jzch.value_and_grad(loss)(table)[1])

    txs = [MAKERS[name](shared=True, offload=True) for name in ("adam", "adagrad", "sgd")]
    table, states = in_turns(txs, *started(txs=txs), FIRST, step)
    assert states[0].tables.rows.sharding.memory_kind == "pinned_host"
    assert_close(jzch.lookup(table, ALL), on_dense(FIRST))


def test_a_pipeline_takes_turns_with_another_optimizer():
    pipe = jzch.pipeline.semi_sync(jzch.lookup, lambda _, vectors, __: jnp.sin(vectors).sum(), ADAM)
    table, (ours, theirs, _) = started()
    for _ in range(2):
        table, ours, _ = pipe.flush(table, ours, pipe.init(table, ALL))
        table, theirs = turn(ADAGRAD, table, theirs, phase=1.0)
    assert_close(jzch.lookup(table, ALL), on_dense([0, 1, 0, 1]))


def test_in_a_shard_map():
    def turns(table, states, ids):
        step = functools.partial(turn.__wrapped__, ids=ids)
        return in_turns(TXS, table, states, [0, 1, 2, 0], step)[0]

    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P()}
    table = jax.jit(jax.shard_map(turns, mesh=mesh, **specs))(*started(), ALL)
    assert_close(jzch.lookup(table, ALL), on_dense([0, 1, 2, 0]))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_resize_moves_every_state(order):
    table, states = in_turns(TXS, *started(), FIRST)
    table, moved = jzch.resize(table, 50_000, [states[i] for i in order])
    assert_goes_on_as_dense(table, [moved[i] for i in order])


def test_a_state_that_resize_was_not_given_is_refused():
    table, states = in_turns(TXS, *started(), FIRST)
    table, _ = jzch.resize(table, 500, states[0])
    with pytest.raises(TypeError, match=r"jzch\.resize together with the table"):
        turn(ADAGRAD, table, states[1])


def test_grow_counts_every_state_in_its_budget():
    table, states = in_turns(TXS, *started(), FIRST)
    grown = jzch.grow(table, states, at=0.1, factor=100, budget=100_000)
    arrays = jax.tree.leaves((grown[0], [state.tables for state in grown[1]]))
    assert 90_000 < sum(array.nbytes for array in arrays) <= 100_000
    assert_goes_on_as_dense(*grown)


def test_resize_tells_the_states_of_two_tables_with_one_seed_apart():
    params = {"user": Sparse().table, "item": Sparse().table}
    states = tuple(tx.init(params) for tx in (ADAM, ADAGRAD))
    with pytest.raises(ValueError, match="name="):
        jzch.resize(params["user"], 500, states)
    for tree, options in (params, {}), (params["user"], {"name": "user"}):
        capacity = 500 if options else {"user": 500}
        for state in jzch.resize(tree, capacity, states, **options)[1]:
            assert state.tables["item"].rows.shape[:2] == params["item"].weights.shape[:2]
            assert np.prod(state.tables["user"].rows.shape[:2]) >= 500


def nnx_run(twin, txs):
    """A model, and two optimizers of which only the first trains its head."""
    model, wrts = twin.model(), (nnx.Param, nnx.All(nnx.Param, nnx.PathContains("embed")))
    return model, tuple(nnx.Optimizer(model, txs[i], wrt=wrts[i]) for i in range(2))


def nnx_turns(twin, model, optimizers):
    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return jnp.sin(model(twin.ids(range(ROWS)))).sum()

        if isinstance(twin, Sparse):
            grads = jzch.nnx.value_and_grad(loss, wrt=optimizer.wrt)(model)[1]
        else:
            grads = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model)
        optimizer.update(model, grads)

    for i in 0, 1, 1, 0:
        step(model, optimizers[i])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((optim.adam(0.1, shared=True), ADAGRAD), optax.adagrad(0.1, 0, 0)),
        ((optim.adam(0.1), optim.frozen()), optax.set_to_zero()),
    ],
    ids=["shared", "frozen"],
)
def test_two_nnx_optimizers_through_a_resize_and_a_checkpoint(tmp_path, ours, theirs):
    txs, sparse = [optim.partition(tx, optax.adam(0.1)) for tx in ours], Sparse()
    model, optimizers = nnx_run(sparse, txs)
    jzch.resize(model, 100, optimizers)
    nnx_turns(sparse, model, optimizers)
    jzch.resize(model, 50_000, optimizers)
    nnx_turns(sparse, model, optimizers)
    jzch.checkpoint.save(tmp_path / "run", nnx.state((model, optimizers)))
    run = nnx_run(sparse, txs)
    nnx.update(run, jzch.checkpoint.restore(tmp_path / "run", nnx.state(run)))
    nnx_turns(sparse, *run)
    dense = nnx_run(Dense(), (optax.adam(0.1), theirs))
    for _ in range(3):
        nnx_turns(Dense(), *dense)
    assert_close(sparse.seen(run[0]), Dense().seen(dense[0]))


def test_resize_leaves_the_frozen_state_of_another_table():
    params = {"user": Sparse().table, "item": Sparse().table}
    tx = optim.partition({"user": optim.sgd(0.1), "item": optim.frozen()})
    grads = jzch.value_and_grad(lambda params: jzch.lookup(params["user"], ALL).sum())(params)[1]
    params, state = apply(tx, params, tx.init(params), grads)
    _, moved = jzch.resize(params["user"], 50_000, state)
    assert moved.tables["item"].tables["item"].links is state.tables["item"].tables["item"].links


def test_two_optimizers_each_train_one_table_of_a_stack():
    embed = jzch.Collection({name: jzch.TableConfig(64, WIDTH) for name in "ab"})
    params = embed.init(0)
    for name in "ab":
        table = jzch.insert(embed.table(params, name), ALL, VECTORS)
        params = embed.with_table(params, name, table)
    pairs = {"a": ADAM, "b": optim.frozen()}, {"a": optim.frozen(), "b": ADAGRAD}
    txs = [optim.partition(pair) for pair in pairs]

    @functools.partial(jax.jit, static_argnums=0)
    def step(tx, params, state, phase):
        def loss(params):
            vectors = embed.lookup(params, {"a": ALL, "b": ALL}, concatenate=True)
            return jnp.sin(vectors + phase).sum()

        return apply(tx, params, state, jzch.value_and_grad(loss)(params)[1])

    params, _ = in_turns(txs, params, [tx.init(params) for tx in txs], [0, 1, 1, 0, 1], step)
    assert_close(jzch.lookup(embed.table(params, "a"), ALL), on_dense([0, 0]))
    assert_close(jzch.lookup(embed.table(params, "b"), ALL), on_dense([1, 1, 1]))


@either_backend
def test_both_turns_in_one_step_are_in_place_and_can_be_skipped(backend):
    txs = [optim.skip_nonfinite(tx) for tx in TXS]

    @jax.jit(donate_argnums=(0, 1))
    def step(table, states, spoil):
        def own(tx, table, state, phase):
            return turn.__wrapped__(tx, table, state, phase=phase + spoil * phase)

        return in_turns(txs[:2], table, states, [0, 1], own)

    table, states = started(jzch.Table.create(100_000, WIDTH), txs[:2])
    report = jzch.check_in_place(step, table, states, 0.0)
    assert report.ok, report
    for spoil in 0.0, np.nan, 0.0:
        table, states = step(table, states, spoil)
    assert_close(jzch.lookup(table, ALL), on_dense([0, 1, 0, 1]))


def assert_refused(message, tx, table, state):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jzch.stats(turn(tx, table, state)[0])


@either_backend
@pytest.mark.parametrize(("first", "second"), [(False, False), (True, False), (False, True)])
def test_an_optimizer_that_is_not_shared_is_told_the_remedy(backend, first, second, tmp_path):
    txs = [MAKERS["adagrad"](shared=shared) for shared in (first, second)]
    table, states = in_turns(txs, *started(txs=txs), [0])
    assert_refused("each need shared=True", txs[1], table, states[1])
    with pytest.raises(ValueError, match="each need shared=True"):
        jzch.checkpoint.save(tmp_path / "run", (table, states))


def test_a_shared_state_must_still_be_of_this_table_and_rule():
    start, states = started()
    table, (adam, *_) = in_turns(TXS, start, states, [0])
    assert_refused("does not belong", ADAM, start, adam)
    assert_refused("does not belong", ADAM, jzch.Table.create(64, WIDTH, seed=1), states[0])
    assert_refused("count is behind", ADAM, table, adam._replace(count=states[0].count))
    assert_refused("made by another optimizer", MAKERS["ftrl"](shared=True), table, adam)
    assert_refused("made by another optimizer", SGD, table, optim.sgd(0.1).init(table))
    decaying = optim.adagradw(lambda _: 2.0, 1.0, shared=True)
    assert_refused("weight_decay < 1", decaying, table, decaying.init(table))
    with pytest.raises(TypeError, match="shared must be True or False"):
        optim.sgd(0.1, shared="yes")


def test_a_tiered_table_is_refused():
    table, tier = jzch.Table.create(64, WIDTH, eviction=None), Tier(HostStore())
    state, refused = ADAM.init(table), "tiered table cannot have optimizers with shared=True"
    for given in state, (state, ADAGRAD.init(table)):
        with pytest.raises(ValueError, match=refused):
            tier.fetch(table, given, ALL)
    cache, _ = tier.fetch(table, optim.sgd(0.1).init(table), ALL)
    with pytest.raises(ValueError, match=refused):
        ADAM.init(cache)
    with pytest.raises(ValueError, match=refused):
        turn(ADAM, cache, state)
