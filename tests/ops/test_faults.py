"""A write that is refused raises, or leaves a table that reads NaN until the fault is cleared."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
from flax import nnx
from support.harness import KERNEL_ERRORS, assert_same_bits, train
from support.marks import each_backend
from support.meshes import WIDTH, each_layout

import jzch
from jzch._backend import use
from jzch._base._format import Fault, Head

IDS, ONES = jzch.ids([1, 2, 3]), np.ones((3, WIDTH), np.float32)
TX = jzch.optim.sgd(lambda count: jnp.where(count == 1, -1e-12, 0.25))
CAUSE = "learning rate is negative"


def filled(**options):
    return jzch.insert(jzch.Table.create(64, WIDTH, **options), IDS, ONES)


def faulted(table):
    """As a backend that cannot raise leaves it."""
    words = np.zeros(table.heads.shape, np.uint32)
    words[:, Head.FAULT] = Fault.BAD_RATE
    return table.replace(heads=table.heads + words)


def assert_write_refused(write, table, cause):
    """It raises; or it changes nothing but the fault, which no later write undoes."""
    try:
        after = jax.block_until_ready(write(table))
    except KERNEL_ERRORS as error:
        assert cause in str(error)  # noqa: PT017
        return
    assert np.isnan(jzch.lookup(after, IDS)).all()
    after = jax.jit(jzch.insert)(after, IDS, 2 * ONES)
    with pytest.raises(ValueError, match=cause):
        jzch.stats(after)
    assert_same_bits(jzch.clear_fault(after), table)


@each_backend
def test_after_a_bad_rate_no_loss_is_finite_and_training_can_go_on(backend):
    table = filled()
    table, state = train(TX, table, TX.init(table), IDS, ONES)
    assert_write_refused(lambda table: train(TX, table, state, IDS, ONES)[0], table, CAUSE)
    state = state._replace(count=state.count + 1)
    table, _ = train(TX, jzch.clear_fault(faulted(table)), state, IDS, ONES)
    assert jzch.items(table)[1].tolist() == (ONES / 2).tolist()


ASKED = jzch.ids([1, 99])
READS = {
    "ids": lambda table: jzch.lookup(table, ASKED),
    "unseen zeros": lambda table: jzch.lookup(table, ASKED, unseen="zeros"),
    "pooled": lambda table: jzch.lookup(table, ASKED, combiner="mean"),
    "bags": lambda table: jzch.lookup(table, jzch.bags([1, 99], [1, 1], weights=[0.0, 1.0])),
    "frequency": lambda table: jzch.frequency(table, ASKED),
    "top_k": lambda table: jzch.top_k(table, ONES, 2)[0],
    "sample": lambda table: jzch.sample(table, jax.random.key(0), 2)[1],
    "locate": lambda table: jnp.where(jzch.locate(table, ASKED) == -2, np.nan, 0),
}


def assert_every_read_is_nan(table):
    for name, read in READS.items():
        try:
            result = np.asarray(jax.jit(read)(table))
        except KERNEL_ERRORS as error:
            assert CAUSE in str(error)  # noqa: PT017
        else:
            assert np.isnan(result).all(), name


@each_backend
def test_every_read_is_nan_or_raises(backend):
    assert_every_read_is_nan(faulted(filled()))


@each_layout("4-set-mesh", "2x4-explicit-both-axes", quick=[])
def test_every_read_on_a_mesh_is_nan(layout):
    with layout.context():
        table = jzch.insert(layout.create(64), IDS, ONES)
        assert_every_read_is_nan(faulted(table))
        assert_same_bits(jzch.clear_fault(faulted(table)), table)


def test_every_host_call_raises_the_cause(tmp_path):
    table = faulted(filled(eviction=None))
    for call in (
        jzch.stats,
        jzch.items,
        jzch.serving.freeze,
        TX.init,
        lambda table: jzch.locate(table, IDS),
        lambda table: jzch.insert(table, IDS, ONES),
        lambda table: jzch.remove(table, IDS),
        lambda table: jzch.prune(table, idle=1),
        lambda table: jzch.resize(table, 128),
        lambda table: jzch.top_k(table, ONES, 1),
        lambda table: jzch.sample(table, jax.random.key(0), 1),
        lambda table: jzch.checkpoint.save(tmp_path / "saved", table),
        lambda table: jzch.serving.Publisher(tmp_path / "served").publish(table),
        lambda table: jzch.tiers.Tier(jzch.tiers.HostStore()).fetch(table, None, IDS),
    ):
        with pytest.raises(ValueError, match=f"{CAUSE}.* restore a checkpoint.*clear_fault"):
            call(table)


def test_a_model_s_faults_are_cleared_and_a_cache_s_are_not():
    model = jzch.nnx.Embed(64, WIDTH, rngs=nnx.Rngs(0))
    model.table = faulted(jzch.insert(model.table, IDS, ONES))
    nnx.update(model, jzch.clear_fault(nnx.state(model)))
    assert model(IDS).tolist() == ONES.tolist()

    tier = jzch.tiers.Tier(jzch.tiers.HostStore())
    cache, _ = tier.fetch(jzch.Table.create(64, WIDTH, eviction=None), None, IDS)
    with pytest.raises(ValueError, match="Only a checkpoint"):
        jzch.clear_fault(faulted(cache))


@each_backend
def test_a_traced_time_out_of_range_is_refused(backend):
    table, wrapped = filled(), np.int64(2**31 + 5)
    insert = jax.jit(lambda table, now: jzch.insert(table, IDS, 3 * ONES, now=now))
    prune = jax.jit(lambda table, idle, now: jzch.prune(table, idle=idle, now=now))
    assert_write_refused(lambda table: insert(table, wrapped), table, "is negative")
    assert_write_refused(lambda table: prune(table, wrapped, 9), table, "is negative")
    assert_write_refused(lambda table: prune(table, 9, wrapped), table, "is negative")


@pytest.mark.kernels
def test_an_update_refuses_milliseconds_in_64_bits():
    tx = jzch.optim.sgd(0.1)

    @jax.jit
    def update(table, now):
        grad = jzch.lookup_grad(table, IDS, ONES)
        return optax.apply_updates(table, tx.update(grad, tx.init(table), table, now=now)[0])

    with jax.enable_x64(True):
        assert_write_refused(
            lambda table: update(table, 1_700_000_000_000), filled(), "is negative"
        )


@each_backend
def test_a_traced_vector_that_is_not_finite_is_refused(backend):
    vectors = 3 * ONES
    vectors[1, 2] = np.nan
    insert = jax.jit(jzch.insert)
    assert_write_refused(lambda table: insert(table, IDS, vectors), filled(), "NaN or an infinity")
    table = insert(filled(), jzch.ids([1, None, 3]), vectors)
    assert jzch.lookup(table, IDS)[:, 0].tolist() == [3, 1, 3]


def test_a_number_that_would_round_to_infinity_is_refused():
    with pytest.raises(ValueError, match="id 7 is null, or has a NaN or an infinity"):
        jzch.insert(jzch.Table.create(8, 1, jnp.bfloat16), jzch.ids([7]), [[3.4e38]])


def test_the_checks_take_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        table = jax.jit(jzch.insert)(filled(), IDS, ONES, now=5)
        table = jax.jit(lambda table, n: jzch.prune(table, idle=n, min_touches=0, now=n))(table, 9)
        assert jzch.frequency(table, IDS).tolist() == [0] * 3


@each_layout("2x4-explicit-both-axes", quick=[])
def test_ids_and_vectors_may_be_split_differently(layout):
    ids = jax.device_put(jzch.ids(range(8)), jax.NamedSharding(layout.mesh, jax.P("x")))
    vectors = jax.device_put(np.ones((8, WIDTH)), jax.NamedSharding(layout.mesh, jax.P("y")))
    assert jzch.stats(jzch.insert(layout.create(64), ids, vectors)).size == 8


@pytest.mark.slow
def test_a_refused_update_is_not_taken_from_a_frozen_table_s_count():
    configs = dict.fromkeys("ab", jzch.TableConfig(64, WIDTH))
    graph, params = nnx.split(jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0)))
    tx = jzch.optim.partition({"a": jzch.optim.frozen(), "b": TX})

    @jax.jit
    def step(params, now):
        grads = jzch.value_and_grad(lambda p: nnx.merge(graph, p)({"b": IDS})["b"].sum())(params)[1]
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params, now=now)[0])

    with use("jax"):
        assert_same_bits(jzch.clear_fault(step(params, -1)), params)


ROWS = [[1.0, 2.0], None, [3.0, 4.0]]
COLUMNS = {
    "list": lambda: ROWS,
    "polars array": lambda: pytest.importorskip("polars").Series(ROWS).list.to_array(2),
    "polars list": lambda: pytest.importorskip("polars").Series(ROWS),
    "arrow": lambda: pa.array(ROWS, pa.list_(pa.float32(), 2)),
    "pandas": lambda: pd.Series(ROWS),
    "masked": lambda: np.ma.masked_equal([[1, 2], [0, 9], [3, 4]], 0),
    "masked rows": lambda: [*np.ma.masked_equal([[1, 2], [0, 9], [3, 4]], 0)],
    "overflow": lambda: np.array([[1, 2], [1e300, 0], [3, 4]]),
    "device": lambda: jnp.array([[1, 2], [0, np.nan], [3, 4]]),
}


@pytest.mark.parametrize("column", COLUMNS)
def test_a_null_vector_is_refused_by_its_id_unless_that_is_missing(column):
    table, vectors = jzch.Table.create(64, 2), COLUMNS[column]()
    with pytest.raises(ValueError, match=f"id {2**40} is null.* index 1 "):
        jzch.insert(table, jzch.ids([7, 2**40, 9]), vectors)
    keys, found = jzch.items(jzch.insert(table, jzch.ids([7, None, 9]), vectors))
    assert (keys.tolist(), found.tolist()) == ([7, 9], [[1, 2], [3, 4]])
