"""A tiered table against a plain one that holds every id."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import (
    HYPER,
    KERNEL_ERRORS,
    OPTIMIZERS,
    apply,
    assert_same_bits,
    normal,
    padded,
)
from support.marks import slow_except
from support.tiering import (
    BATCH,
    CACHE,
    IDS,
    KEYS,
    STEPS,
    WIDTH,
    assert_same_items,
    batch,
    cached_ids,
    plain_run,
    start,
    step,
    store_of,
    train,
    without_mark,
)

import jzch
from jzch.tiers import HostStore, Tier

ADAM = OPTIMIZERS["adam"]
kernels = pytest.mark.kernels


@pytest.fixture
def tier():
    with Tier(HostStore()) as tier:
        yield tier


@pytest.mark.parametrize("kind", ["host", "disk"])
@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("rule", slow_except(["rowwise_adagrad", "adam"], OPTIMIZERS))
def test_a_cache_of_a_twentieth_gives_the_same_bits(rule, devices, kind, tmp_path):
    tx, outputs = OPTIMIZERS[rule], []
    plain, _, expected = plain_run(rule)
    assert jzch.stats(plain).size > 0.95 * IDS
    with Tier(store_of(kind, tmp_path)) as tier:
        table, _ = train(tx, *start(tx, devices=devices), range(STEPS), tier, outputs)
        assert_same_bits(outputs, expected)
        assert_same_items(tier, table, plain)
        assert min(tier.stats().loaded, tier.stats().written) > 3 * IDS
    assert table.capacity == IDS // 20


@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_rows_that_a_program_copies_out_as_on_a_gpu_give_the_same_bits(tier, rule, monkeypatch):
    monkeypatch.setattr("jzch.tiers._cache._in_cpu_memory", lambda _: False)
    tx = OPTIMIZERS[rule]
    table, _ = train(tx, *start(tx), range(STEPS), tier)
    assert_same_items(tier, table, plain_run(rule)[0])


@kernels
@pytest.mark.parametrize(
    "options", [{"dtype": jnp.bfloat16}, {"admission": jzch.admit.with_probability(0.5)}], ids=str
)
def test_rounding_admission_and_counts_are_as_in_a_plain_table(tier, options):
    tx, ours, theirs = OPTIMIZERS["adagradw"], [], []
    plain, _ = train(tx, *start(tx, IDS, **options), range(30), outputs=theirs)
    table, _ = train(tx, *start(tx, **options), range(30), tier, ours)
    assert_same_bits(ours, theirs)
    assert_same_items(tier, table, plain)
    for name in ("hits", "misses", "inserted", "waiting", "removed", "evicted", "dropped"):
        assert jzch.stats(table)[name] == jzch.stats(plain)[name], name


@kernels
def test_inserts_removes_and_idle_fetches_are_as_in_a_plain_table(tier, rng):
    (plain, plain_state), (table, state) = start(ADAM, IDS), start(ADAM)
    insert, remove = jax.jit(jzch.insert), jax.jit(jzch.remove)
    for number, action in enumerate(rng.integers(4, size=60)):
        ids, values = batch(number)
        table, state = tier.fetch(table, state, ids)
        for unseen in ("init", "zeros"):
            assert_same_bits(jzch.lookup(table, ids, unseen), jzch.lookup(plain, ids, unseen))
        assert_same_bits(jzch.locate(table, ids) < 0, jzch.locate(plain, ids) < 0)
        if action == 0:
            table, plain = insert(table, ids, values), insert(plain, ids, values)
        elif action == 1:
            table, plain = remove(table, ids), remove(plain, ids)
        elif action == 2:
            table, state, _ = step(ADAM, table, state, ids, values)
            plain, plain_state, _ = step(ADAM, plain, plain_state, ids, values)
    assert_same_items(tier, table, plain)
    assert jzch.stats(table).removed == jzch.stats(plain).removed > 100


@pytest.mark.heavy
def test_replicas_on_an_explicit_mesh_with_offloaded_state(tier):
    tx, outputs = jzch.optim.adam(**HYPER["adam"], offload=True), []
    mesh = jax.make_mesh((2, 2), ("data", "x"))
    with jax.set_mesh(mesh):
        table, state = start(tx, sharding=NamedSharding(mesh, P("x")))
        table, state = train(tx, table, state, range(STEPS), tier, outputs)
        small = tier.read(table, batch(0)[0])
        read = jzch.lookup(small, batch(0)[0])
    plain, _, expected = plain_run("adam")
    assert_same_bits(outputs, expected)
    assert_same_bits(read, jzch.lookup(plain, batch(0)[0]))
    assert state.tables.rows.sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("rule", ["adam", "adagradw", "sgd"])
def test_a_trained_table_becomes_a_cache_and_later_gets_a_new_optimizer(tier, rule):
    tx = OPTIMIZERS[rule]

    def run(capacity, tier):
        table, state = train(ADAM, *start(ADAM, capacity), range(1))
        table, _ = train(ADAM, table, state, range(1, 20), tier)
        return train(tx, table, tx.init(table), range(40), tier)[0]

    assert_same_items(tier, run(CACHE, tier), run(IDS, None))


@kernels
def test_a_new_optimizer_is_told_from_the_old_one_whatever_its_count(tier):
    def run(capacity, tier):
        table, state = train(ADAM, *start(ADAM, capacity), range(20), tier)
        if tier:
            with pytest.raises(ValueError, match="too large"):
                tier.fetch(table, ADAM.init(table), jzch.ids(KEYS))
        table, state = train(ADAM, table, state._replace(count=state.count + 9), range(10), tier)
        fresh = ADAM.init(table)._replace(count=state.count)
        table, state, _ = step(ADAM, table, fresh, *batch(9))  # These ids are still in the cache.
        return train(ADAM, table, state, range(20), tier)

    table, state = run(CACHE, tier)
    assert_same_items(tier, table, run(IDS, None)[0])
    old = jax.tree.map(jnp.copy, (table, state))
    tier.fetch(table, ADAM.init(table), batch(19)[0])
    with pytest.raises(ValueError, match="later optimizer"):
        tier.fetch(*old, batch(0)[0])


def test_vectors_load_through_a_cache_before_it_has_an_optimizer(tier):
    (plain, plain_state), (table, state) = start(ADAM, IDS), start(ADAM)
    for number in range(10):
        table, _ = tier.fetch(table, None, batch(number)[0])
        table, plain = (jzch.insert(each, *batch(number)) for each in (table, plain))
    table, state = train(ADAM, table, state, range(20), tier)
    assert_same_items(tier, table, train(ADAM, plain, plain_state, range(20))[0])
    with pytest.raises(ValueError, match=r"Give tier\.fetch the opt_state"):
        tier.fetch(table, None, batch(0)[0])


@pytest.mark.parametrize(("devices", "dtype"), [(1, "float32"), (1, "bfloat16"), (4, "float32")])
def test_a_fetch_changes_the_arrays_in_place(tier, devices, dtype):
    def addresses(*trees):
        arrays = [a for a in jax.tree.leaves(trees) if a.ndim > 2 and a.shape[1] > 1]
        return [s.data.unsafe_buffer_pointer() for a in arrays for s in a.addressable_shards]

    table, state = start(ADAM, devices=devices, dtype=dtype)
    before = addresses(table, state)
    for number in range(6):
        table, state = tier.fetch(table, state, batch(number)[0])
        assert addresses(table, state) == before


def test_ids_that_keep_coming_stay_in_the_cache(tier, rng):
    table, _ = start(ADAM, 1_000)
    for number in range(100):
        before = tier.stats()
        hot = rng.choice(200, 100, replace=False)
        table, _ = tier.fetch(
            table, None, jzch.ids(np.r_[hot, 1000 + 100 * number + np.arange(100)])
        )
        assert number < 20 or tier.stats().misses - before.misses <= 102
    assert tier.stats().hits + tier.stats().misses == 100 * 200


def test_reading_changes_nothing_and_needs_no_room_in_the_cache(tier):
    table, state = train(ADAM, *start(ADAM), range(20), tier)
    plain, _, _ = plain_run("adam", 20)
    before, written = jax.tree.map(np.array, table), tier.stats().written
    ids = jzch.ids(KEYS)
    small = tier.read(table, ids)
    assert_same_bits(table, before)
    assert tier.stats().written == written
    table, state = train(ADAM, table, state, range(20, 22), tier)
    for unseen in ("init", "zeros"):
        assert_same_bits(jzch.lookup(small, ids, unseen), jzch.lookup(plain, ids, unseen))
    assert len({jax.tree.structure(tier.read(table, batch(n)[0])) for n in range(3)}) == 1
    with pytest.raises(TypeError, match="read-only"):
        jzch.remove(small, ids)
    with pytest.raises(TypeError, match="read-only"):
        tier.fetch(small, None, ids)


@pytest.mark.parametrize("kind", ["host", "disk"])
def test_reading_ahead_gives_the_same_bits(kind, tmp_path):
    table, state = start(ADAM)
    with Tier(store_of(kind, tmp_path)) as tier:
        for number in tier.read_ahead(range(STEPS), ids=lambda number: batch(number)[0]):
            table, state = train(ADAM, table, state, [number], tier)
        assert_same_items(tier, table, plain_run("adam")[0])
        assert tier.stats().read_ahead == tier.stats().loaded > IDS


def test_a_row_that_is_written_back_after_it_was_read_ahead_is_not_stale():
    """In between, the next batch is trained and pushed out again, at times by a second tier."""
    store, order = HostStore(), []
    tier, other = Tier(store), Tier(store)
    table, state = start(ADAM)
    for number in tier.read_ahead(range(6), ids=lambda number: batch(number)[0]):
        table, state = train(ADAM, table, state, [number], tier)
        tier.items(table)  # This waits for the thread.
        between = [number + 1, *range(10, 20)]
        table, state = train(ADAM, table, state, between, other if number % 2 else tier)
        for first in range(0, 10 * BATCH, BATCH):
            table, state = other.fetch(table, state, jzch.ids(1 + first + np.arange(BATCH)))
        order += [number, *between]
    assert_same_items(tier, table, train(ADAM, *start(ADAM, IDS), order)[0])


def test_reading_ahead_yields_every_batch_before_an_error(tier):
    def batches():
        yield from (batch(0)[0], batch(1)[0])
        raise OSError("unreadable")

    ahead = tier.read_ahead(batches())
    assert [next(ahead), next(ahead)] == [batch(0)[0], batch(1)[0]]
    with pytest.raises(OSError, match="unreadable"):
        next(ahead)
    assert list(tier.read_ahead([])) == []


def raises_unfetched(action):
    """At once on the CPU; CUDA records a fault."""
    with pytest.raises(KERNEL_ERRORS, match="was not fetched"):
        jzch.stats(jax.block_until_ready(action()))


@pytest.mark.parametrize(
    "devices", [pytest.param(1, marks=kernels), pytest.param(4, marks=pytest.mark.slow)]
)
def test_a_step_on_an_id_that_was_not_fetched_is_an_error(tier, devices):
    table, state = train(ADAM, *start(ADAM, devices=devices), range(10), tier)
    stored = np.setdiff1d(tier.items(table)[0], cached_ids(table))
    ids = padded([*cached_ids(table)[:40].tolist(), int(stored[0])], BATCH)
    raises_unfetched(lambda: step(ADAM, table, state, ids, batch(0)[1])[0])


@kernels
def test_nothing_else_restarts_an_id_that_was_not_fetched(tier, rng):
    guarded = jzch.optim.skip_nonfinite(ADAM)
    table, state = train(guarded, *start(guarded), range(10), tier)
    ids = jzch.ids(np.setdiff1d(tier.items(table)[0], cached_ids(table))[:1])
    raises_unfetched(lambda: jzch.insert(table, ids, normal(rng, 1, WIDTH)))
    raises_unfetched(lambda: jzch.remove(table, ids))
    skipped = jzch.lookup_grad(table, ids, np.full((1, WIDTH), np.nan))
    raises_unfetched(lambda: apply(guarded, table, state, skipped)[0])
    for each in (table, tier.read(table, batch(0)[0][:0])):
        try:
            assert np.isnan(jzch.lookup(each, ids)).all()
        except KERNEL_ERRORS as error:
            assert "was not fetched" in str(error)  # noqa: PT017
    for prune in (jzch.prune, jax.jit(jzch.prune)):
        with pytest.raises(KERNEL_ERRORS, match="cannot see the rows"):
            jzch.stats(prune(without_mark(table), idle=1))


def test_a_batch_that_is_too_large_is_refused_and_changes_nothing(tier):
    table, state = start(ADAM)
    for first in (0, 10):
        with pytest.raises(ValueError, match=r"too large.*capacity 100: 2,000 distinct ids"):
            tier.fetch(table, state, jzch.ids(KEYS))
        table, state = train(ADAM, table, state, range(first, first + 10), tier)
    assert_same_items(tier, table, plain_run("adam", 20)[0])


def test_a_table_is_refused_with_any_store_or_state_but_its_own(tier):
    table, state = train(ADAM, *start(ADAM), range(5), tier)
    old_table, old_state = jax.tree.map(jnp.copy, (table, state))
    ids = batch(5)[0]
    table, state = tier.fetch(table, state, ids)
    with pytest.raises(ValueError, match="no state that belongs"):
        tier.fetch(table, old_state, ids)
    table, state = train(ADAM, table, state, range(5, 20), tier)
    with pytest.raises(ValueError, match="another step or run"):
        tier.fetch(old_table, old_state, ids)
    with pytest.raises(ValueError, match="has no ids of it"):
        Tier(HostStore()).fetch(table, state, ids)
    with pytest.raises(ValueError, match="new to this store"):
        tier.fetch(*start(ADAM, 2 * CACHE), ids)
    assert_same_items(tier, table, plain_run("adam", 20)[0])
    tier.clear()
    table, _ = train(ADAM, *start(ADAM), range(20), tier)
    assert_same_items(tier, table, plain_run("adam", 20)[0])


def test_misuse_names_its_fix(tier):
    table, state = start(ADAM)
    ids, both = batch(0)[0], {"a": table, "b": table}
    for error, text, call in [
        (TypeError, "HostStore", lambda: Tier("folder")),
        (ValueError, "eviction=None", lambda: tier.fetch(jzch.Table.create(9, 2), None, ids)),
        (TypeError, r"jzch\.ids", lambda: tier.fetch(table, state, KEYS)),
        (TypeError, "outside jit", lambda: jax.jit(tier.fetch)(table, state, ids)),
        (TypeError, r"no jzch\.Table", lambda: tier.fetch({"w": jnp.ones(2)}, None, ids)),
        (ValueError, r"a dict of ids.*\['a', 'b'\]", lambda: tier.fetch(both, None, ids)),
        (ValueError, "named 'c'", lambda: tier.fetch(both, None, {"a": ids, "c": ids})),
        (ValueError, "ids for none", lambda: tier.fetch(both, None, {"labels": KEYS})),
        (ValueError, "same arrays", lambda: tier.fetch(both, None, {"a": ids, "b": ids})),
    ]:
        with pytest.raises(error, match=text):
            call()
    sketched = jzch.Table.create(9, 2, eviction=None, admission=jzch.admit.after(2))
    with pytest.raises(ValueError, match="with_probability"):
        tier.fetch(sketched, None, ids)
    for _ in tier.read_ahead([(ids, KEYS)] * 2):
        with pytest.raises(TypeError, match="Give it ids="):
            tier.fetch(table, state, ids)
        break
    fetched, new_state = tier.fetch(table, state, ids)
    with pytest.raises(ValueError, match="donated"):
        tier.fetch(table, state, ids)
    with pytest.raises(ValueError, match="cache of a store"):
        jzch.resize(fetched, 1_000, new_state)


@pytest.mark.parametrize("dtypes", [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)])
def test_a_cache_that_was_cast_is_refused(tier, dtypes):
    """Its store's records have another size, and would be read as garbage."""
    table, ids = jzch.Table.create(CACHE, WIDTH, dtypes[0], eviction=None), jzch.ids(KEYS[:50])
    table, _ = tier.fetch(table, None, ids)
    table = jzch.insert(table, ids, np.ones((50, WIDTH)))
    for first in range(50, 500, 50):
        table, _ = tier.fetch(table, None, jzch.ids(KEYS[first : first + 50]))
    cast = table.replace(weights=table.weights.astype(dtypes[1]))
    for use in (lambda: tier.fetch(cast, None, ids), lambda: tier.read(cast, ids)):
        with pytest.raises(ValueError, match=f"vectors are not 5 of {cast.dtype}"):
            use()
    np.testing.assert_array_equal(jzch.lookup(tier.fetch(table, None, ids)[0], ids), 1)


def test_a_fetch_promotes_no_rank_or_type(tier):
    table, state = start(ADAM)
    ids, _ = batch(0)
    expected = jzch.lookup(table, ids)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        table, state = tier.fetch(table, state, ids)
    assert_same_bits(jzch.lookup(table, ids), expected)
