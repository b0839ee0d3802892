"""Lookups with touch=False train held rows, and leave the books as if they had not been made."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import (
    HYPER,
    KERNEL_ERRORS,
    OFFLOADED,
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    assert_close,
    assert_matches,
    assert_same_bits,
    held,
    normal,
    oracle_for,
    padded,
    random_keys,
)
from support.invariants import check_invariants
from support.marks import slow_except
from support.meshes import ONE, WIDTH, crowd, each_layout

import jzch
from jzch import _backend

SIZE = 48
POLICIES = {
    "adaptive": {},
    "after": {"eviction": jzch.evict.lfu(3), "admission": jzch.admit.after(2)},
    "chance": {"eviction": jzch.evict.ttl(2), "admission": jzch.admit.with_probability(0.7)},
}


@functools.partial(jax.jit, static_argnums=0)
def step(tx, table, state, named, negatives, slopes):
    def loss(table):
        total = jnp.sum(jzch.lookup(table, named) * slopes[0])
        if negatives is None:
            return total
        return total + jnp.sum(jzch.lookup(table, negatives, touch=False) * slopes[1])

    return apply(tx, table, state, jzch.value_and_grad(loss)(table)[1])


def draw(rng, keys, size=SIZE):
    return [keys[i] for i in rng.integers(len(keys), size=size)]


def books(table):
    return table.slots, table.free, table.heads, table.sketch


@pytest.mark.kernels
@pytest.mark.parametrize("rule", slow_except(["adagradw"], list(HYPER)))
def test_held_rows_get_their_whole_gradient_at_once(rng, rule):
    check_rule(rng, rule, OPTIMIZERS[rule])


@pytest.mark.slow
def test_offloaded_state(rng):
    check_rule(rng, "adam", OFFLOADED["adam"])


@pytest.mark.slow
def test_the_jax_backend(rng):
    with _backend.use("jax"):
        check_rule(rng, "rowwise_adagrad", OPTIMIZERS["rowwise_adagrad"])
        check_books(rng, POLICIES["after"], plain_backend="native")


def check_rule(rng, rule, tx, same_state=True):
    """Inserted ids take over rows that have old state, which a negative's first step must clear."""
    table, keys = ONE.create(200), random_keys(rng, 120)
    oracle, state = oracle_for(table, keys, rule), tx.init(table)
    for i in range(5):
        named, negatives = draw(rng, keys[: 20 + 10 * i]), draw(rng, [*keys, None])
        slopes = normal(rng, 2, SIZE, WIDTH)
        table, state = step(tx, table, state, jzch.ids(named), jzch.ids(negatives), slopes)
        known = [key if key in oracle.vectors or key in named else None for key in negatives]
        oracle.update([[key] for key in named + known], slopes.reshape(-1, WIDTH))
        if i == 1:
            vectors = normal(rng, 30, WIDTH)
            table = jzch.remove(table, jzch.ids(keys[:30]))
            table = jzch.insert(table, jzch.ids(keys[90:]), vectors)
            oracle.remove(keys[:30])
            oracle.insert(keys[90:], vectors)
    assert_matches(table, oracle, state if same_state else None)


def test_per_row(rng):
    def adam(count):
        """As the oracle's, whose correction follows the table's steps and not the row's."""
        first, second = 1 - 0.9 ** (count + 1), 1 - 0.999 ** (count + 1)

        def update(grad, state, weights):
            m, v = 0.9 * state[0] + 0.1 * grad, 0.999 * state[1] + 0.001 * grad**2
            return -0.05 * (m / first / (jnp.sqrt(v / second) + 1e-3) + 0.1 * weights), (m, v)

        return optax.GradientTransformation(lambda row: (jnp.zeros_like(row),) * 2, update)

    check_rule(rng, "adam", jzch.optim.per_row(adam), same_state=False)


@pytest.mark.kernels
@pytest.mark.parametrize("policies", slow_except(["after"], list(POLICIES)))
def test_the_books_are_those_of_a_run_without_negatives(rng, policies):
    check_books(rng, POLICIES[policies])


def check_books(rng, options, plain_backend=None):
    """The negatives include every cold id. One that is evicted must not train its heir."""
    tx, keys = UNIT_SGD, random_keys(rng, 300)
    table = plain = ONE.create(40, segments=1, init=jzch.init.zeros(), **options)
    state = plain_state = tx.init(table)
    slopes, sums = np.ones((2, SIZE, WIDTH), np.float32), {}
    for i in range(20):
        named = draw(rng, keys[10 * i : 10 * i + 40], 24)
        negatives = [*held(table), *keys[-4:], *named[:4]]
        table, state = step(tx, table, state, padded(named, SIZE), padded(negatives, SIZE), slopes)
        with _backend.use(plain_backend):
            plain, plain_state = step(tx, plain, plain_state, padded(named, SIZE), None, slopes)
        assert_same_bits(books(table), books(plain))
        sums = {key: sums.get(key, 0) + (named + negatives).count(key) for key in held(plain)}
        assert jzch.items(table)[1][:, 0].tolist() == [-sums[key] for key in sorted(sums)]
    check_invariants(table)
    assert jzch.stats(plain).evicted > 40


@each_layout("4-set-mesh", "3-uneven-batch", "2x4-explicit-both-axes", quick=["4-set-mesh"])
def test_a_mesh_gives_what_one_device_does(layout):
    """The ids crowd into one shard, so they take several rounds, and evict."""

    def run(layout):
        rng, tx = np.random.default_rng(0), OPTIMIZERS["rowwise_adagrad"]
        with layout.context():
            table = layout.create(**POLICIES["chance"])
            state = tx.init(table)
            for _ in range(6):
                named, negatives = (draw(rng, crowd()[:1500], 1200) for _ in range(2))
                bags = jzch.bags(named, [3, 0, 1, 0] * 300)
                given = layout.put((bags, jzch.ids(negatives)))
                table, state = step(tx, table, state, *given, normal(rng, 2, 1200, WIDTH))
        assert jzch.stats(table).evicted
        return table

    one, many = run(ONE), run(layout)
    np.testing.assert_array_equal(np.asarray(many.slots)[: len(one.slots)], one.slots)
    assert_close(jzch.items(many)[1], jzch.items(one)[1])


def test_it_survives_sums_scales_scans_and_skipped_steps():
    table = jzch.insert(ONE.create(), jzch.ids([1, 2]), np.zeros((2, WIDTH)))
    tx = jzch.optim.skip_nonfinite(optax.chain(jzch.optim.scale(2.0), UNIT_SGD))

    @jax.jit
    def update(table, slope):
        def one(_, ids):
            return None, jzch.lookup_grad(table, ids, jnp.full(WIDTH, slope), touch=False)

        grad = jzch.accumulate(jax.lax.scan(one, None, jzch.ids([1, 1, 3]))[1]) / 4
        grad += jzch.lookup_grad(table, jzch.ids(4), np.zeros(WIDTH))
        return apply(tx, table, tx.init(table), grad)[0]

    assert_same_bits(update(table, np.nan), table)
    trained = update(table, 1.0)
    assert held(trained) == {1, 2, 4}
    assert jzch.items(trained)[1][:2, 0].tolist() == [-1, 0]
    assert jzch.frequency(trained, jzch.ids([1, 4])).tolist() == [0, 1]


def test_modules_pass_it_on():
    configs, ids = {"a": jzch.TableConfig(9, 2), "b": jzch.TableConfig(9, 2)}, jzch.ids([[1]])
    tx = jzch.optim.partition({"a": UNIT_SGD, "b": jzch.optim.frozen()})
    for kind, sizes, batch in [
        ("Embed", (9, 2), ids),
        ("EmbedBag", (9, 2), ids),
        ("EmbedCollection", (configs,), {"a": ids}),
    ]:
        own, linen = (
            (tx if isinstance(batch, dict) else UNIT_SGD),
            getattr(jzch.linen, kind)(*sizes),
        )
        graph, state = nnx.split(getattr(jzch.nnx, kind)(*sizes, rngs=nnx.Rngs(0)))
        for params, call in [
            (state, lambda p, *a, graph=graph, **k: nnx.merge(graph, p)(*a, **k)),
            (linen.init(jax.random.key(0), batch), linen.apply),
        ]:

            def loss(params, call=call, batch=batch):
                return sum(map(jnp.sum, jax.tree.leaves(call(params, batch, touch=False))))

            params, _ = apply(own, params, own.init(params), jzch.value_and_grad(loss)(params)[1])
            assert {each.size for each in jzch.stats(params).values()} == {0}


@pytest.mark.kernels
def test_on_a_tier_they_must_be_fetched_and_stay_reserved(rng):
    table, tx = ONE.create(200, eviction=None, init=jzch.init.zeros()), UNIT_SGD
    slopes = np.ones((2, SIZE, WIDTH), np.float32)
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, state = tier.fetch(table, tx.init(table), jzch.ids([1, 2]))
        table, state = step(tx, table, state, padded([1], SIZE), padded([1, 2], SIZE), slopes)
        keys, vectors = tier.items(table)
        assert (keys.tolist(), vectors[:, 0].tolist()) == ([1], [-2])
        grad = jzch.lookup_grad(table, jzch.ids(3), np.ones(WIDTH), touch=False)
        with pytest.raises(KERNEL_ERRORS, match="not fetched"):
            jzch.stats(apply(tx, table, state, grad)[0])


def test_touch_is_a_bool():
    with pytest.raises(TypeError, match="touch must be True or False"):
        jzch.lookup(ONE.create(), jzch.ids([1]), touch="no")
