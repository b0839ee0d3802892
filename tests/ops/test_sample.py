"""sample gives each held id the same chance, however the rows lie."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import stats
from support.harness import UNIT_SGD, apply, assert_same_bits, held, random_keys
from support.invariants import segment_of
from support.meshes import LAYOUTS, ONE, WIDTH, crowd, each_layout
from support.served import Net
from support.tiering import without_mark

import jzch
from jzch._backend.jax import _draws
from jzch._backend.jax._hash import U64
from jzch._base._format import Head
from jzch._storage._table import arrays_of

DRAWS, KEY = 40_000, jax.random.key(0)
POOL = random_keys(np.random.default_rng(7), 4000)


def assert_uniform(table, key=KEY):
    ids, log_q = jzch.sample(table, key, DRAWS)
    keys, drawn = sorted(held(table)), ids.to_numpy()
    counts = collections.Counter(drawn.tolist())
    assert ids.present.all()
    assert counts.keys() <= set(keys)
    assert stats.chisquare([counts[key] for key in keys]).pvalue > 1e-4
    repeats = int(np.sum(drawn[1:] == drawn[:-1]))  # The draws are independent, too.
    assert stats.binomtest(repeats, DRAWS - 1, 1 / len(keys)).pvalue > 1e-4
    np.testing.assert_allclose(log_q, np.full(DRAWS, -np.log(len(keys))), rtol=1e-6)
    return drawn


def histories():
    """The ids that each table is given, and those that it then loses."""
    first = segment_of(ONE.create(), POOL) == 0
    return {
        "nearly empty": (POOL[:3], []),
        "full": (POOL, []),
        "a tenth left": (POOL, POOL[400:]),
        "a few left": (POOL, POOL[5:]),
        "uneven": (crowd()[:450] + POOL[:9], []),
        "one segment thinned": (POOL, np.array(POOL, np.uint64)[first][2:].tolist()),
    }


def made(layout, given, lost):
    ids, gone = (jzch.ids(each + [None] * (4000 - len(each))) for each in (given, lost))
    return jzch.remove(jzch.insert(layout.create(), ids, np.zeros((4000, WIDTH))), gone)


@functools.cache
def on_one_device():
    return [assert_uniform(made(ONE, *each)) for each in histories().values()]


@each_layout(
    "1",
    "4-set-mesh",
    "3-uneven-batch",
    "2x4-explicit-both-axes",
    "2-unsharded-table",
    quick=["4-set-mesh"],
)
def test_is_uniform_and_the_same_on_any_mesh(layout):
    wanted = on_one_device()
    with layout.context():
        drawn = [assert_uniform(made(layout, *each)) for each in histories().values()]
    np.testing.assert_array_equal(drawn, wanted)


@each_layout("4-set-mesh", "3-uneven-batch", "2x4-replicas", quick=["3-uneven-batch"])
def test_a_frozen_table(layout):
    def drawn(layout):
        with layout.context():
            return assert_uniform(jzch.serving.freeze(made(layout, *histories()["uneven"])))

    np.testing.assert_array_equal(drawn(layout), drawn(ONE))


def test_a_few_ids_among_many_blocks_of_free_rows(rng):
    keys = np.array(random_keys(rng, 200_000), np.uint64)
    table = jzch.insert(jzch.Table.create(200_000, 1), jzch.ids(keys), np.ones((200_000, 1)))
    assert_uniform(jzch.remove(table, jzch.ids(keys[100:])))


def test_a_collections_table_gives_only_its_own_ids():
    model = Net().fill()
    model.many.set_table("user", jzch.insert(model.many.table("user"), jzch.ids(1), np.ones(4)))
    for each in (model, jzch.serving.freeze(model)):
        assert_uniform(each.many.table("item"))
        ids, log_q = jzch.sample(each.many.table("unused"), KEY, 3)
        assert_same_bits((ids, log_q), (jzch.ids([None] * 3), np.zeros(3, np.float32)))


def test_ranks_are_exact_past_32_bits(rng):
    sizes = rng.integers(0, 2**31, 50) * (rng.random(50) < 0.8)
    numbers = [0, 2**64 - 1, *random_keys(rng, 1000)]
    words = np.array(numbers, np.uint64).view(np.uint32).reshape(-1, 2)
    segment, rank, _ = _draws._pick(jnp.asarray(sizes, jnp.uint32), U64(*jnp.asarray(words).T))
    assert (np.asarray(rank) < sizes[segment]).all()
    wanted = [number * int(sizes.sum()) >> 64 for number in numbers]
    assert ((np.cumsum(sizes) - sizes)[segment] + np.asarray(rank)).tolist() == wanted


def drawn_plainly(table, numbers):
    """A rank picks the segment, whose rows are then counted or tried, with Python's integers."""
    slots, used = np.asarray(table.slots), np.asarray(table.heads)[:, Head.USED].tolist()
    ids, is_held = slots[..., :2].copy().view(np.uint64)[..., 0], slots[..., 3] >= 2**31
    places, sizes = np.argwhere(is_held).tolist(), is_held.sum(axis=1)
    for number in numbers:
        segment, row = places[number * len(places) >> 64]
        for tries in (
            itertools.count(1) if used[segment] // 32 < sizes[segment] < used[segment] else ()
        ):
            x = (number + tries * 0x9E3779B97F4A7C15) % 2**64
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
            if is_held[segment, row := (x ^ x >> 31) * used[segment] >> 64]:
                break
        yield int(ids[segment, row])


@pytest.mark.parametrize("count", [7, 1001])
def test_an_id_follows_from_its_own_number_alone(rng, monkeypatch, count):
    monkeypatch.setattr(_draws, "_BLOCK", 300)
    numbers = random_keys(rng, count)
    words = np.array(numbers, np.uint64).view(np.uint32).reshape(-1, 2)
    draw = jax.jit(lambda table: _draws.draw(arrays_of(table), jnp.asarray(words), 0, None))
    for history in histories().values():
        picked = draw(table := made(ONE, *history))
        ids = jzch.Ids(picked.low, picked.high, picked.present)
        assert ids.to_numpy().tolist() == list(drawn_plainly(table, numbers))


def test_unlucky_draws_do_not_make_the_others_try_again(monkeypatch):
    tried, is_held = [], _draws.TableRows.is_held

    def counted(self, place):
        jax.debug.callback(lambda: tried.append(place.row.size))
        return is_held(self, place)

    monkeypatch.setattr(_draws.TableRows, "is_held", counted)
    table = made(ONE, POOL, POOL[2000:])
    draw = jax.jit(lambda table, words: _draws.draw(arrays_of(table), words, 0, None))
    jax.block_until_ready(draw(table, jax.random.bits(KEY, (DRAWS, 2))))
    jax.effects_barrier()
    assert 2 * DRAWS < sum(tried) < 5 * DRAWS  # The unluckiest of them needs about 16 tries.


def test_no_rows_are_counted_in_a_table_that_is_a_tenth_full(monkeypatch):
    def blocks_read(history):
        calls, block = [], _draws.TableRows.block

        def counted(self, *args):
            jax.debug.callback(lambda: calls.append(1))
            return block(self, *args)

        with monkeypatch.context() as patch:
            patch.setattr(_draws.TableRows, "block", counted)
            arrays = arrays_of(made(ONE, *histories()[history]))
            jax.block_until_ready(_draws.draw(arrays, jax.random.bits(KEY, (999, 2)), 0, None))
        jax.effects_barrier()
        return len(calls)

    assert (blocks_read("a tenth left"), blocks_read("a few left")) == (0, 1)


def test_vmap_a_callers_shard_map_and_strict_types():
    table, keys = made(ONE, *histories()["a tenth left"]), jax.random.split(KEY, 4)
    wanted = jax.tree.map(lambda *each: np.stack(each), *(jzch.sample(table, k, 5) for k in keys))
    mapped = jax.vmap(lambda key: jzch.sample(table, key, 5))
    assert_same_bits(mapped(keys), wanted)
    mesh = LAYOUTS["4-set-mesh"].mesh
    each = jax.shard_map(mapped, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_same_bits(jax.jit(each)(keys), wanted)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same_bits(mapped(jax.random.key_data(keys)), wanted)
    assert jzch.sample(table, KEY, 0)[0].shape == (0,)


def test_a_pipeline_trains_the_ids_that_it_drew():
    """By then the table holds others, so to draw again would give other ids."""
    table = made(ONE, POOL[:3], [])

    def embed(table, batch):
        ids, log_q = jzch.sample(table, KEY, 4)
        return jzch.lookup(table, batch), jzch.lookup(table, ids, touch=False), ids, log_q

    def loss(_, embedded, __):
        return embedded[0].sum() + embedded[1].sum(), embedded[2:]

    pipeline, batch = jzch.pipeline.semi_sync(embed, loss, UNIT_SGD, has_aux=True), jzch.ids([1, 2])
    drawn, step = jzch.sample(table, KEY, 4), jax.jit(pipeline.step)
    state = (table, UNIT_SGD.init(table), pipeline.init(table, batch))
    for _ in range(2):
        *state, (_, used) = step(*state, batch)
        assert_same_bits(used, drawn)
    assert jzch.stats(state[0]).hits == 2


def test_negatives_in_a_rematerialised_loss_copy_no_table():
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table, state, key):
        @jax.checkpoint
        def loss(table):
            ids, log_q = jzch.sample(table, key, 8)
            shares = jzch.frequency(table, ids)
            return jnp.sum(jzch.lookup(table, ids, touch=False).sum(1) ** 2 * log_q), shares

        (_, shares), grad = jzch.value_and_grad(loss, has_aux=True)(table)
        return *apply(UNIT_SGD, table, state, grad), shares

    table = ONE.create(200_000)
    assert jzch.check_in_place(step, table, UNIT_SGD.init(table), KEY).ok


def test_a_tiered_table_is_refused():
    table, ids = ONE.create(eviction=None), jzch.ids([1])
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, _ = tier.fetch(table, UNIT_SGD.init(table), ids)
        table = jzch.insert(table, ids, np.ones((1, WIDTH)))
    with pytest.raises(ValueError, match="only the cache of a store"):
        jzch.sample(table, KEY, 2)
    ids, log_q = jax.jit(jzch.sample, static_argnums=2)(without_mark(table), KEY, 2)
    assert np.isnan(log_q).all()
    assert ids.present.all()  # Or a mask would hide the NaN.


def test_bad_arguments():
    with pytest.raises(ValueError, match="n must be from 0"):
        jzch.sample(ONE.create(), KEY, -1)
    with pytest.raises(TypeError, match="Python int"):
        jax.jit(jzch.sample)(ONE.create(), KEY, 3)
    with pytest.raises(TypeError, match="PRNG key"):
        jzch.sample(ONE.create(), 0, 3)
