"""`per_row` gives each row its own noise, and has the rank of a dense embedding."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import apply, assert_close, normal, train
from support.marks import slow_except
from support.meshes import LAYOUTS, WIDTH

import jzch
from jzch._backend import use
from jzch.optim import per_row

ZEROS = jzch.init.zeros()


def noisy(key, draw):
    """Its update is `draw(key, shape)`."""

    def update(g, key, w=None):
        key, own = jax.random.split(key)
        return draw(own, g.shape), key

    return optax.GradientTransformation(lambda _: key, update)


def in_a_loop(key, shape):
    return jax.lax.fori_loop(0, 1, lambda _, w: jax.random.normal(key, shape), jnp.zeros(shape))


def from_a_count(g, count, w=None):
    return jax.random.normal(jax.random.fold_in(jax.random.key(3), count), g.shape), count + 1


RAW, TYPED = jax.random.PRNGKey(1), jax.random.key(1)
NOISE = {  # Each has a variance of one.
    "typed": optax.noisy_sgd(1.0, 1.0, 0.0, key=0),
    "raw": noisy(RAW, jax.random.normal),
    "rbg": noisy(jax.random.key(1, impl="rbg"), jax.random.normal),
    "gamma": noisy(TYPED, lambda key, shape: jax.random.gamma(key, 1.0, shape) - 1),
    "in a cond": optax.apply_if_finite(noisy(RAW, jax.random.normal), 1),
    "in a loop": noisy(TYPED, in_a_loop),
    "from a count": optax.GradientTransformation(lambda _: jnp.int32(0), from_a_count),
}


def noise_of(tx, table, keys):
    """[steps, ids, features]: how far two steps with no gradient move each id."""
    ids, state = jzch.ids(keys), tx.init(table)
    seen = [jzch.lookup(table, ids)]
    for _ in range(2):
        table, state = train(tx, table, state, ids, np.zeros((len(keys), WIDTH), np.float32))
        seen.append(jzch.lookup(table, ids))
    return np.diff(seen, axis=0)


@pytest.mark.kernels
@pytest.mark.parametrize("name", slow_except(["typed", "raw"], NOISE))
def test_each_row_and_step_has_its_own_noise(name):
    noise = noise_of(per_row(NOISE[name]), jzch.Table.create(512, WIDTH, init=ZEROS), range(512))
    assert len(np.unique(noise.reshape(-1, WIDTH), axis=0)) == 2 * 512
    np.testing.assert_allclose(noise.std(axis=1), 1, atol=0.25)
    correlations = np.corrcoef(noise.transpose(0, 2, 1).reshape(-1, 512))
    np.testing.assert_allclose(correlations, np.eye(2 * WIDTH), atol=0.2)


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("place", ["elsewhere", "jax", "2x4-replicas", "8-explicit-set-mesh"])
def test_an_id_s_noise_does_not_depend_on_its_place(place):
    tx, keys = per_row(NOISE["typed"]), [7, 2**40, 2**63 + 7]
    expected = noise_of(tx, jzch.Table.create(16, WIDTH, init=ZEROS), keys)
    others = [*range(100, 161), *keys[::-1]]
    if place in LAYOUTS:
        with LAYOUTS[place].context():
            actual = noise_of(tx, LAYOUTS[place].create(900, init=ZEROS), others)
    else:
        with use("jax") if place == "jax" else contextlib.nullcontext():
            actual = noise_of(tx, jzch.Table.create(900, WIDTH, init=ZEROS, segments=3), others)
    assert_close(actual[:, :-4:-1], expected)


def test_two_tables_have_different_noise():
    tx, ids = per_row(NOISE["typed"]), jzch.ids([7])
    tables = [jzch.Table.create(8, WIDTH, init=ZEROS) for _ in range(2)]
    grads = [jzch.lookup_grad(table, ids, np.zeros((1, WIDTH))) for table in tables]
    first, second = jax.jit(apply, static_argnums=0)(tx, tables, tx.init(tables), grads)[0]
    assert (jzch.lookup(first, ids) != jzch.lookup(second, ids)).all()


def test_a_loop_that_hides_its_key_is_refused():
    with pytest.raises(TypeError, match=r"per_row cannot give each row.*jax.random.key"):
        noise_of(per_row(noisy(RAW, in_a_loop)), jzch.Table.create(8, WIDTH), [1])


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def stateless(function):
    return optax.stateless(lambda g, w: -0.1 * function(g, w))


BY_RANK = {
    "adamw": optax.adamw(0.1, weight_decay=0.5, mask=matrices),
    "masked": optax.masked(optax.adam(0.1), matrices),
    "labels": optax.partition(
        {True: optax.sgd(0.1, momentum=0.9), False: optax.adam(0.1)}, matrices
    ),
    "in a cond": optax.apply_if_finite(optax.lion(0.1, weight_decay=0.5, mask=matrices), 1),
    "centralize": optax.chain(optax.centralize(), optax.sgd(0.1)),
    "a constant": stateless(lambda g, w: g * (2.0 if w.ndim == 2 else 3.0)),
    "an axis": stateless(lambda g, w: g / jnp.abs(g).max(axis=1, keepdims=True)),
}
FOR_VECTORS = {
    "len": stateless(lambda g, w: g / len(g)),
    "an index": stateless(lambda g, w: g.at[0].set(g[jnp.argmax(w)])),
    "an axis": stateless(lambda g, w: g - g.mean(axis=0)),
    "a norm": stateless(lambda g, w: g / jnp.linalg.norm(g, ord=1)),
    "a product": stateless(lambda g, w: g - (g @ w) * w),
}


def assert_trains_as(rng, given, reference):
    ids, dense = jzch.ids(range(3)), jnp.asarray(normal(rng, 3, WIDTH))
    table, tx = jzch.insert(jzch.Table.create(8, WIDTH), ids, dense), per_row(given)
    state, dense_state = tx.init(table), reference.init(dense)
    for cotangent in normal(rng, 3, 3, WIDTH):
        table, state = train(tx, table, state, ids, cotangent)
        dense, dense_state = apply(reference, dense, dense_state, jnp.asarray(cotangent))
    assert_close(jzch.lookup(table, ids), dense, 1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("name", slow_except(["adamw"], BY_RANK))
def test_what_asks_for_the_rank_trains_as_on_a_dense_embedding(rng, name):
    assert_trains_as(rng, BY_RANK[name], BY_RANK[name])


@pytest.mark.parametrize("name", slow_except(["len"], FOR_VECTORS))
def test_what_is_written_for_a_vector_gets_one(rng, name):
    given = FOR_VECTORS[name]
    assert_trains_as(rng, given, optax.GradientTransformation(*map(jax.vmap, given)))


def by_rank(matrix, vector):
    return optax.partition({True: optax.sgd(matrix), False: optax.sgd(vector)}, matrices)


def test_a_choice_by_rank_between_rates_that_are_arrays(rng):
    rates = jnp.float32(0.1), jnp.float32(1)
    assert_trains_as(rng, by_rank(*rates), optax.sgd(0.1))
    assert_trains_as(rng, lambda n: by_rank(0.1 / (n + 1), 1 / (n + 1)), optax.sgd(slowing))


def slowing(n):
    return 0.1 / (n + 1)


@pytest.mark.parametrize("make", [optax.adamw, optax.lamb])
def test_a_mask_that_one_row_cannot_pass_is_refused(make):
    tx = per_row(make(0.1, weight_decay=0.5, mask=lambda p: p.squeeze().ndim > 1))
    with pytest.raises(TypeError, match="treats one row as a vector"):
        tx.init(jzch.Table.create(8, WIDTH))


def test_a_mask_keeps_the_state_that_it_has_with_vectors(rng):
    """A mask that is always true does not ask for the rank."""
    vectors = per_row(optax.adamw(0.1, weight_decay=0.5, mask=lambda _: True))
    table, batch = jzch.Table.create(8, WIDTH), (jzch.ids(range(3)), normal(rng, 3, WIDTH))
    run = train(vectors, table, vectors.init(table), *batch)
    assert_close(
        *(train(tx, *run, *batch)[0].weights for tx in (vectors, per_row(BY_RANK["adamw"])))
    )


@pytest.mark.parametrize(
    ("given", "digest", "words"),
    [
        (BY_RANK["adamw"], 1372321688, 12),
        (optax.noisy_sgd(0.1, key=0), 2363387241, 4),
        (optax.scale_by_lbfgs(), 4241621909, 122),
        (optax.sm3(0.1), 3384117664, 11),
        (optax.contrib.muon(0.1), 2120625268, 16),
        (optax.contrib.galore(0.1, weight_decay=0.1), 2364063716, 13),
    ],
    ids=["mask", "noise", "lbfgs", "sm3", "muon", "galore"],
)
def test_a_state_has_the_number_that_checkpoints_know_it_by(given, digest, words):
    links = per_row(given).init(jzch.Table.create(8, 5)).tables.links
    assert int(links[0, 2]) == 2**31 | digest % 2**12 << 19 | words
