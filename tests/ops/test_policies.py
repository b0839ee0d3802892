"""Eviction, admission, the caller's clock and pruning, against plain Python models."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import (
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    assert_close,
    assert_same_bits,
    held,
    padded,
    snapshot,
    through_orbax,
)
from support.invariants import check_invariants
from support.marks import needs_devices

import jzch
from jzch import admit, evict
from jzch._base._format import HELD, ONE_TOUCH, TOUCH_MASK, UNKNOWN_COUNT, Slot

POLICIES = {
    "adaptive": {"eviction": evict.adaptive()},
    "lru": {"eviction": evict.lru()},
    "lfu": {"eviction": evict.lfu()},
    "decaying-lfu": {"eviction": evict.lfu(half_life=3)},
    "ttl": {"eviction": evict.ttl(2)},
    "after": {"admission": admit.after(2, memory=16)},
    "chance": {"admission": admit.with_probability(0.7)},
}
every_policy = pytest.mark.parametrize("policy", POLICIES)
ROWS = 16


def small(**policy):
    """One segment, so that the choice of victims is exact."""
    return jzch.Table.create(ROWS, 2, segments=1, **policy)


@functools.partial(jax.jit, static_argnums=0)
def update(tx, table, state, ids, cotangent, now=None):
    grad = jzch.lookup_grad(table, ids, cotangent)
    updates, state = tx.update(grad, state, table, now=now)
    return optax.apply_updates(table, updates), state


class Run:
    def __init__(self, table, tx=UNIT_SGD, size=ROWS):
        self.table, self.tx, self.state, self.size = table, tx, tx.init(table), size

    def touch(self, keys, now=None, cotangent=1.0):
        values = np.full((self.size, self.table.features), cotangent, np.float32)
        ids = padded(keys, self.size)
        self.table, self.state = update(self.tx, self.table, self.state, ids, values, now)
        return self

    def until_held(self, keys, **options):
        """Touches the ids that admission keeps waiting again, and each held one just once."""
        for _ in range(40):
            if not (keys := set(keys) - held(self.table)):
                return self
            self.touch(sorted(keys), **options)
        raise AssertionError(f"{keys} were never admitted")


@pytest.mark.kernels
@pytest.mark.parametrize("half_life", [None, 4])
def test_lfu_takes_the_least_touched(rng, half_life):
    run, touches = Run(small(eviction=evict.lfu(half_life))), {}
    for _ in range(40):
        keys = set((rng.zipf(1.2, 6) % 60).tolist())
        touches = {k: n * 0.5 ** (1 / (half_life or np.inf)) for k, n in touches.items()}
        kept = held(run.touch(keys).table)
        victims, spared = touches.keys() - kept, (touches.keys() & kept) - keys
        assert keys <= kept
        for victim in victims:  # Counts are kept to 1/64 of a touch.
            assert touches[victim] <= min(touches[key] for key in spared) + 0.05
        touches = {key: touches.get(key, 0) + (key in keys) for key in kept}
    assert jzch.stats(run.table).evicted > 40
    check_invariants(run.table)


@pytest.mark.kernels
@pytest.mark.parametrize(("half_life", "stays"), [(None, True), (4, False)])
def test_only_a_half_life_lets_an_old_favourite_go(half_life, stays):
    run = Run(small(eviction=evict.lfu(half_life)))
    for _ in range(20):
        run.touch([0])
    for i in range(1, 40):
        run.touch(range(4 * i, 4 * i + 8))
    assert (0 in held(run.table)) == stays


@pytest.mark.kernels
def test_ttl_takes_only_idle_rows_and_drops_the_rest():
    run = (
        Run(small(eviction=evict.ttl(100))).touch(range(4), now=1000).touch(range(4, 16), now=1050)
    )
    assert held(run.touch([20], now=1099).table) == set(range(16))
    now_held = held(run.touch(range(20, 26), now=1100).table)
    assert now_held & set(range(16)) == set(range(4, 16))
    assert (jzch.stats(run.table).evicted, jzch.stats(run.table).dropped) == (4, 3)


@pytest.mark.kernels
def test_ttl_finds_the_few_idle_rows_of_a_large_segment():
    run = Run(jzch.Table.create(1500, 2, eviction=evict.ttl(10), segments=1), size=1500)
    idle = {3, 700, 1499}
    run.touch(range(1500), now=0).touch(set(range(1500)) - idle, now=5)
    assert (
        held(run.touch([2000, 2001, 2002], now=10).table) == {*range(1500), 2000, 2001, 2002} - idle
    )


@pytest.mark.kernels
def test_when_rows_are_short_every_new_id_has_its_chance():
    """One row comes free at each step, and the same eight ids ask for it."""
    run, wins = Run(small(eviction=None)).touch(range(100, 115)), []
    remove = jax.jit(jzch.remove)
    for _ in range(80):
        (winner,) = held(run.touch(range(8)).table) & set(range(8))
        run.table = remove(run.table, jzch.ids([winner]))
        wins.append(winner)
    assert np.bincount(wins, minlength=8).min() >= 3


@pytest.mark.kernels
@every_policy
def test_a_clock_that_goes_back_keeps_the_later_time(policy):
    run = Run(small(**POLICIES[policy])).until_held([1], now=10).touch([1], now=5)
    assert held(jzch.prune(run.table, idle=3, now=12)) == {1}
    assert held(jzch.prune(run.table, idle=3, now=13)) == set()


@pytest.mark.kernels
@every_policy
@pytest.mark.parametrize("rule", ["adagrad", "adagradw", "rowwise_adam"])
def test_a_new_id_in_an_evicted_row_trains_as_in_an_empty_table(policy, rule):
    used, empty = (Run(small(**POLICIES[policy]), OPTIMIZERS[rule]) for _ in range(2))
    used.until_held(range(ROWS), cotangent=3.0).touch([]).touch([])
    for _ in range(int(used.state.count)):
        empty.touch([])
    for run in (used, empty):
        run.until_held([100]).touch([100], cotangent=-0.5)
    assert jzch.stats(used.table).evicted == 1
    assert_same_bits(*(jzch.lookup(run.table, jzch.ids([100])) for run in (used, empty)))


@pytest.mark.kernels
@every_policy
def test_a_pending_gradient_of_an_evicted_id_leaves_the_new_owner_alone(policy):
    run = Run(small(**POLICIES[policy])).until_held([0])
    pending, row = (
        jzch.lookup_grad(run.table, jzch.ids([0]), np.full((1, 2), 1e3)),
        jzch.locate(run.table, jzch.ids(0)),
    )
    run.until_held(range(1, ROWS)).touch(range(1, ROWS)).touch(range(1, ROWS)).until_held([100])
    assert jzch.locate(run.table, jzch.ids(100)) == row
    for _ in range(ROWS):  # The new owner must not be the next victim.
        run.touch([100])
    expected = jzch.lookup(run.table, jzch.ids([100]))
    while 0 not in held(run.table) and run.state.count < 100:  # It may have to wait for admission.
        run.table, run.state = apply(run.tx, run.table, run.state, pending)
    assert_close(jzch.lookup(run.table, jzch.ids(0)), jzch.lookup(small(), jzch.ids(0)) - 1e3)
    assert_same_bits(jzch.lookup(run.table, jzch.ids([100])), expected)


def stream(run, rng, steps):
    for _ in range(steps):
        run.touch((rng.zipf(1.1, run.size) % 2000).tolist(), cotangent=rng.standard_normal())
    return run


@every_policy
def test_a_full_table_resumes_with_the_same_victims_and_bits(policy, tmp_path):
    def fresh():
        return Run(small(**POLICIES[policy]), OPTIMIZERS["adagradw"])

    run, resumed = stream(fresh(), np.random.default_rng(0), 60), fresh()
    before = jzch.stats(run.table)
    like = (resumed.table, resumed.state)
    resumed.table, resumed.state = through_orbax(tmp_path / "saved", (run.table, run.state), like)
    for each in (run, resumed):
        stream(each, np.random.default_rng(1), 60)
    assert jzch.stats(run.table, since=before).evicted > 0
    assert_same_bits(snapshot(resumed.table, resumed.state), snapshot(run.table, run.state))


@pytest.mark.slow
@needs_devices(4)
@pytest.mark.parametrize(
    ("policy", "segments"),
    [
        (
            {"eviction": evict.lfu(5), "admission": admit.after(2, memory=8)},
            1,
        ),  # One shard: several rounds.
        ({"eviction": evict.ttl(3), "admission": admit.with_probability(0.5)}, 4),
    ],
)
def test_a_mesh_and_a_move_to_one_device_change_no_choice(policy, segments, tmp_path):
    def fresh(sharding):
        table = jzch.Table.create(64, 2, sharding=sharding, segments=segments, **policy)
        return Run(table, OPTIMIZERS["adagrad"], size=256)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    one, four, moved = fresh(None), fresh(jax.NamedSharding(mesh, jax.P("x"))), fresh(None)
    for run in (one, four):
        stream(run, np.random.default_rng(0), 12)
        run.table = jzch.prune(run.table, idle=4, min_touches=1.2)
    jzch.checkpoint.save(tmp_path / "saved", (four.table, four.state))
    moved.table, moved.state = jzch.checkpoint.restore(
        tmp_path / "saved", (moved.table, moved.state)
    )
    for run in (one, four, moved):
        stream(run, np.random.default_rng(1), 12)
    expected = jzch.stats(one.table)
    assert min(expected.evicted, expected.waiting, expected.removed) > 0
    for run in (four, moved):
        assert jzch.stats(run.table) == expected
        assert held(run.table) == held(one.table)
        assert_close(jzch.items(run.table)[1], jzch.items(one.table)[1])


@pytest.mark.kernels
def test_an_id_waits_with_its_initial_vector_until_its_nth_update():
    run = Run(small(admission=admit.after(3)))
    initial = jzch.lookup(run.table, jzch.ids([7]))
    for _ in range(2):
        assert_same_bits(jzch.lookup(run.touch([7, 7, 7]).table, jzch.ids([7])), initial)
    assert_close(jzch.lookup(run.touch([7]).table, jzch.ids([7])), initial - 1)
    stats = jzch.stats(run.table)
    assert (stats.misses, stats.waiting, stats.admitted, stats.dropped) == (3, 2, 1, 0)
    assert held(jzch.insert(run.table, jzch.ids([8]), np.ones((1, 2)))) == {7, 8}


def test_the_sketch_decays_so_that_an_endless_stream_of_strangers_stays_out():
    run = Run(jzch.Table.create(4096, 1, admission=admit.after(2)), size=512)
    run.touch(range(-200, 0))
    for i in range(200):  # 25 times the capacity.
        run.touch(range(512 * i, 512 * (i + 1)))
    assert jzch.stats(run.table).admitted / (200 * 512) == pytest.approx(0.02, abs=0.005)
    assert len(held(run.touch(range(-200, 0)).table) & set(range(2**64 - 200, 2**64))) < 10


@pytest.mark.parametrize("n", [3, 10, 40])
def test_a_high_threshold_admits_the_regular_ids_of_large_batches_and_no_strangers(n):
    run = Run(jzch.Table.create(4096, 1, admission=admit.after(n)), size=2048)
    for i in range(3 * n):
        run.touch([*range(100), *range(2048 * (i + 1), 2048 * (i + 2) - 100)])
    assert held(run.table) >= set(range(100))
    assert jzch.stats(run.table).admitted - 100 < 0.01 * 3 * n * 1948


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_admission_by_chance_has_its_rate_at_each_try_and_repeats(p):
    runs = [
        Run(jzch.Table.create(4096, 1, admission=admit.with_probability(p)), size=4096)
        for _ in "ab"
    ]
    for tries in (1, 2):
        first, second = (held(run.touch(range(4096)).table) for run in runs)
        assert first == second
        assert len(first) / 4096 == pytest.approx(1 - (1 - p) ** tries, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_the_hit_rate_is_within_a_point_of_the_exact_policy(policy):
    run = Run(jzch.Table.create(8192, 1, **POLICIES[policy]), size=512)
    rows, rng = run.table.rows, np.random.default_rng(0)
    weights = np.cumsum(np.arange(1.0, 10 * rows + 1) ** -1.05)
    stamps, touches = np.zeros((2, 10 * rows), np.int64)  # A stamp of 0 means not held.
    ours = exact = total = 0
    for step in range(1, 801):
        keys = np.searchsorted(weights, rng.random(512) * weights[-1])
        if step > 400:
            ours += np.count_nonzero(np.asarray(jzch.locate(run.table, jzch.ids(keys))) >= 0)
            exact, total = exact + np.count_nonzero(stamps[keys]), total + len(keys)
        run.touch(keys.tolist())
        stamps[keys] = step
        touches[keys] += 1
        if (excess := np.count_nonzero(stamps) - rows) > 0:
            others = np.flatnonzero((stamps > 0) & (stamps < step))
            scores = stamps[others] + (touches[others] << 32) * (policy == "lfu")
            victims = others[np.argpartition(scores, excess)[:excess]]
            stamps[victims] = touches[victims] = 0
    print(f"{policy}: {ours / total:.2%} against {exact / total:.2%}")
    assert jzch.stats(run.table).evicted > 4 * rows
    assert abs(ours - exact) / total < 0.01


@pytest.mark.kernels
def test_pruning_removes_the_idle_or_rare_and_training_goes_on():
    run = Run(small(), OPTIMIZERS["adagrad"]).touch([1, 2, 3]).touch([1, 2]).touch([1, 4]).touch([])
    assert held(jzch.prune(run.table, idle=2)) == {1, 4}
    assert held(jzch.prune(run.table, min_touches=2)) == {1, 2}
    run.table = jax.jit(lambda table: jzch.prune(table, idle=2, min_touches=2))(run.table)
    assert (held(run.table), jzch.stats(run.table).removed) == ({1}, 3)
    check_invariants(run.touch([2, 5]).table)
    twin = Run(small(), OPTIMIZERS["adagrad"]).touch([2])
    assert_same_bits(*(jzch.lookup(each.table, jzch.ids([2])) for each in (run, twin)))


def test_pruning_one_table_of_a_stack_in_pieces_spares_the_others(monkeypatch):
    monkeypatch.setattr("jzch._ops._prune._ROWS_AT_ONCE", 200)
    module = jzch.linen.EmbedCollection({name: jzch.TableConfig(200, 1) for name in "abc"})
    params, ids = module.init(jax.random.key(0), {})["params"], jzch.ids(range(200))
    for name in "abc":
        table = jzch.insert(module.table(params, name), ids, np.ones((200, 1)))
        params = module.with_table(params, name, table)
    params = module.with_table(params, "b", jzch.prune(module.table(params, "b"), min_touches=1))
    assert [len(held(module.table(params, name))) for name in "abc"] == [200, 0, 200]


def test_stats_are_plain_numbers_for_the_whole_life_or_an_interval():
    run = Run(small()).touch([1, 2, 3, 4])
    first = jzch.stats(run.table)
    run.touch([1, 2, 3, 5])
    lifetime, recent = jzch.stats(run.table), jzch.stats(run.table, since=first)
    assert json.loads(json.dumps(lifetime)) == lifetime
    assert (lifetime["hit_rate"], lifetime["admitted"], lifetime["load"]) == (3 / 8, 5, 5 / ROWS)
    assert (recent.hit_rate, recent.admitted, recent.size) == (3 / 4, 1, 5)


def decaying(sharding=None):
    """Returns a table of 16 ids with uneven counts, and those as the kernels have them at 50."""
    table = jzch.Table.create(64, 2, segments=2, eviction=evict.lfu(13), sharding=sharding)
    run = Run(table)
    for now in range(1, 17):
        run.touch(range(now - 1, 16, 1 + now % 3), now=2 * now)
    # An insert stores the decayed count, and adds no touch.
    slots = np.asarray(jzch.insert(run.table, jzch.ids(range(16)), np.ones((16, 2)), now=50).slots)
    rows = slots[slots[..., Slot.SCORE] >= HELD]
    counts = (rows[:, Slot.SCORE] & TOUCH_MASK) / ONE_TOUCH
    assert counts.min() > UNKNOWN_COUNT / ONE_TOUCH  # An insert avoids storing that one.
    return run, dict(zip(rows[:, Slot.LOW].tolist(), counts.tolist(), strict=True))


@pytest.mark.kernels
def test_min_touches_agrees_with_the_decayed_count_of_the_kernels_at_the_boundary():
    run, counts = decaying()
    assert len(set(counts.values())) > 8
    for count in set(counts.values()):
        for least in (count, count + 2**-16):
            kept = {key for key, own in counts.items() if own >= least}
            assert held(jzch.prune(run.table, min_touches=least, now=50)) == kept


@pytest.mark.parametrize("axis", [None, jax.sharding.AxisType.Explicit])
def test_a_shrinking_table_keeps_the_highest_decayed_counts_of_the_kernels(axis):
    mesh = axis and jax.make_mesh((2,), ("x",), (axis,), devices=jax.devices("cpu")[:2])
    run, counts = decaying(mesh and jax.NamedSharding(mesh, jax.P("x")))
    table = jzch.insert(run.table, jzch.ids([99]), np.ones((1, 2)), now=50)
    kept = held(jzch.resize(table, 5, evict=True)[0])
    assert sorted(counts[key] for key in kept) == sorted(counts.values())[-5:]


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: evict.lfu(0), "half_life"),
        (lambda: evict.ttl(1.5), "age"),
        (lambda: admit.after(256), "255"),
        (lambda: admit.with_probability(0), "above 0"),
        (lambda: small(admission=2), r"jzch.admit.after\(2\)"),
        (lambda: jzch.prune(small()), "idle, min_touches"),
        (lambda: Run(small()).touch([1], now=jnp.float32(1.7e9)), "whole seconds"),
        (
            lambda: jzch.insert(small(), jzch.ids(1), np.ones(2), now=1_700_000_000_000),
            "now must be",
        ),
    ],
)
def test_bad_settings_are_named(slip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        slip()
