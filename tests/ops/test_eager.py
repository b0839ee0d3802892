"""Calls outside jit are padded to a few lengths, so that they seldom compile."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import apply, assert_close, assert_same_bits, by_id, normal, on_gpu
from support.marks import slow_except

import jzch
from jzch import _backend
from jzch._inputs import _padding


@pytest.fixture(autouse=True)
def no_shape_is_usual():
    _padding._recent.clear()


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


CALLS = {
    "insert": lambda table, ids, vectors: jzch.insert(table, ids, vectors),
    "insert-jax-arrays": lambda table, *given: jzch.insert(table, *jax.device_put(given)),
    "remove": lambda table, ids, _: jzch.remove(table, ids),
    "lookup": lambda table, ids, _: jzch.lookup(table, ids),
    "locate": lambda table, ids, _: jzch.locate(table, ids),
}


@pytest.mark.parametrize("name", slow_except(["insert", "lookup"], CALLS))
def test_two_hundred_lengths_compile_a_few_programs(rng, name):
    width = 5 + list(CALLS).index(name)  # So that no other test has compiled them.
    with jax.default_device(jax.devices("cpu")[0]):
        table = jzch.Table.create(10_007, width)
        with compilations() as seen:
            for length in rng.integers(1, 10_000, 200):
                CALLS[name](table, jzch.ids(np.arange(length)), normal(rng, length, width))
    assert 1 <= len(seen) <= 16  # Seven padded sizes, each with a write and a check for NaN.


@pytest.mark.parametrize("shape", [(), (1,), (256,), (257,), (3, 5), (2, 3, 300)])
def test_padding_changes_no_result(rng, shape):
    keys = np.ma.masked_array(rng.integers(400, size=shape), rng.random(shape) < 0.1)
    ids, vectors = jzch.ids(keys), normal(rng, *shape, 2)
    some = jzch.ids(rng.integers(400, size=100))

    def use(table):
        table = jzch.remove(jzch.insert(table, ids, vectors, now=5), some)
        pooled = jzch.lookup(table, ids, combiner="sum") if shape else None
        return table, pooled, jzch.locate(table, ids), jzch.lookup(table, ids, dtype=jnp.bfloat16)

    table = jzch.Table.create(512, 2)
    assert_same_bits(use(table), jax.jit(use)(table))
    if shape:  # A GPU's division may round otherwise where XLA knows the divisor.
        mean = functools.partial(jzch.lookup, table, combiner="mean")
        np.testing.assert_allclose(mean(ids), jax.jit(mean)(ids), rtol=3e-7 * on_gpu())


@pytest.mark.parametrize("committed", ["table", "ids"])
def test_a_result_is_on_the_device_that_an_argument_is_committed_to(committed):
    device = jax.devices("cpu")[-1]
    given = {"table": jzch.Table.create(64, 2), "ids": jzch.ids([1, 2, 3])}
    given[committed] = jax.device_put(given[committed], device)
    edited = jzch.insert(**given, vectors=np.ones((3, 2)))
    for result in (jzch.lookup(**given), jzch.locate(**given), edited.weights):
        assert result.devices() == {device}


def test_a_read_makes_no_implicit_transfer():
    table, ids = jzch.Table.create(64, 2), jax.device_put(jzch.ids([1, 2, 3]))
    bags = jax.device_put(jzch.bags([[1, 2], [3]]))
    with jax.transfer_guard("disallow"):
        rows = jzch.locate(table, ids)
        vectors = [jzch.lookup(table, each, "zeros", combiner="mean") for each in (ids, bags)]
    assert rows.tolist() == [-1] * 3
    assert [each.tolist() for each in vectors] == [[0, 0], [[0, 0]] * 2]


def test_a_usual_shape_gets_a_program_of_its_own():
    table, ids = jzch.Table.create(10_009, 3), jzch.ids([1, 2, 3])
    first = jzch.lookup(table, ids)
    with compilations() as seen:
        results = [jzch.lookup(table, ids) for _ in range(50)]
    assert len(seen) == 1
    assert_same_bits(results, [first] * 50)


def test_a_traced_call_on_constants_is_not_padded():
    """Or a pipeline's carry would differ between an eager `init` and a jitted step."""
    table, ids = jzch.Table.create(64, 2), jzch.ids([1, 2, 3])
    program = jax.make_jaxpr(lambda: jzch.lookup(table, ids))()
    assert re.findall(r"f32\[(\d+),2\]", str(program)) == ["3"]


def test_shapes_that_take_turns_never_become_usual():
    table, batches = jzch.Table.create(10_037, 3), [jzch.ids(np.arange(n)) for n in range(1, 17)]
    jzch.lookup(table, batches[0])
    with compilations() as seen:
        for ids in batches * 40:
            jzch.lookup(table, ids)
    assert not seen


def draw_bags(rng, count, size, weighted=False):
    keys = np.ma.masked_array(rng.integers(50, size=size), rng.random(size) < 0.1)
    lengths = np.bincount(rng.integers(count, size=size), minlength=count)
    return jzch.bags(keys, lengths, normal(rng, size) if weighted else None, pad_to=size + 2)


BATCHES = {
    "ids": (lambda rng, n: jzch.ids(rng.integers(50, size=(n, 2))), None),
    "pooled ids": (lambda rng, n: jzch.ids(rng.integers(50, size=(n, 5 + n % 4))), "mean"),
    "bags": (lambda rng, n: draw_bags(rng, n, 3 * n), None),
    "weighted bags": (lambda rng, n: jax.device_put(draw_bags(rng, n, 3 * n, True)), "sqrtn"),
}
TX = jzch.optim.adagrad(0.1)
backends = pytest.mark.parametrize("backend", slow_except(["auto"], ["auto", "jax"]))


@pytest.mark.parametrize("place", [lambda bags: bags, jax.device_put], ids=["host", "device"])
def test_unpooled_bags_of_many_sizes_share_their_programs(rng, place):
    table = jzch.Table.create(10_039, 3)

    def use(count):
        bags = place(draw_bags(rng, count, 3 * count, weighted=True))
        vectors = jzch.lookup(table, bags, pooled=False)
        grad = jzch.lookup_grad(table, bags, vectors, pooled=False)
        return bags, np.asarray(vectors), apply(TX, table, TX.init(table), grad)

    use(1)
    with compilations() as seen:
        bags, vectors, _ = [use(count) for count in range(2, 20)][-1]
    assert not seen
    assert_close(vectors, jzch.lookup(table, bags.values) * bags.weights[:, None])


def assert_same_update(padded, exact):
    """The padded one's means are divided on the host, and a GPU's division rounds otherwise."""
    if on_gpu():
        (keys, vectors), expected = padded.pop("items"), exact.pop("items")
        assert keys.tolist() == expected[0].tolist()
        assert_close(vectors, expected[1], 1e-6)
        del padded["words"][1:], exact["words"][1:]
    assert_same_bits(padded, exact)


def on(backend):
    return _backend.use("jax") if backend == "jax" else contextlib.nullcontext()


@pytest.mark.kernels
@backends
@pytest.mark.parametrize("name", slow_except(["weighted bags"], BATCHES))
def test_training_on_many_sizes_compiles_once_and_changes_no_bit(rng, monkeypatch, backend, name):
    draw, combiner = BATCHES[name]

    def step(table, state, batch):
        vectors = jzch.lookup(table, batch, combiner=combiner)
        return apply(TX, table, state, jzch.lookup_grad(table, batch, vectors, combiner)), vectors

    table = jzch.Table.create(64, 4)
    with on(backend):
        trained, _ = step(table, TX.init(table), draw(rng, 16))
        with compilations() as seen:
            for n in range(17, 25):
                trained, _ = step(*trained, draw(rng, n))
        batch = draw(rng, 25)
        padded, vectors = step(*trained, batch)
        monkeypatch.setattr(_padding, "_LONGEST", 0)
        exact, expected = step(*trained, batch)
    assert not seen
    assert_same_bits(vectors, expected)
    assert_same_update(by_id(*padded), by_id(*exact))


@pytest.mark.kernels
@backends
def test_a_collection_s_gradient_seldom_compiles_and_matches_jit(rng, backend):
    """The loss leaves one feature out, whose ids must get no rows."""
    tables = {name: jzch.TableConfig(64, 4) for name in "abc"}
    features = {"a": jzch.Feature("a", "mean"), "b": "b", "c": "c", "more": "a"}
    model = jzch.nnx.EmbedCollection(tables, features, rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)

    def step(params, state, batch):
        def loss(params):
            found = nnx.merge(graph, params)(batch)
            return jnp.sum(found["a"] * found["b"] + found["more"])

        return apply(TX, params, state, jzch.value_and_grad(loss)(params)[1])

    def draw():
        batch = {name: draw_bags(rng, 6, rng.integers(200), name == "b") for name in "abc"}
        return batch | {"more": jzch.ids(rng.integers(50, size=6))}

    with on(backend):
        trained = step(params, TX.init(params), draw())
        with compilations() as seen:
            for _ in range(5):
                trained = step(*trained, draw())
        batch = draw()
        padded, exact = (nnx.merge(graph, f(*trained, batch)[0]) for f in (step, jax.jit(step)))
    assert seen in ([], ["jit(_update)"])  # The features' total may pass 256.
    for name in tables:
        ids, vectors = jzch.items(padded.table(name))
        assert ids.tolist() == jzch.items(exact.table(name))[0].tolist()
        assert_close(vectors, jzch.items(exact.table(name))[1])
        assert bool(len(ids)) == (name != "c")


@pytest.mark.slow
def test_learned_weights_and_new_numbers_of_bags_need_no_new_kernel(rng):
    table, hidden = jzch.Table.create(64, 4), normal(rng, 4)

    def loss(params, bags):
        bags = jzch.bags(bags.values, bags.lengths, params["scale"] * bags.weights)
        return jnp.sum(jzch.lookup(params["table"], bags) @ hidden)

    params = {"table": table, "scale": jnp.float32(2)}
    for n in (3, 4, 5):
        bags = draw_bags(rng, n, 3 * n, True)
        with compilations() as seen:
            _, grads = jzch.value_and_grad(loss)(params, bags)
            apply(TX, table, TX.init(table), grads["table"])
        assert n == 3 or not {"jit(_run)", "jit(_update)"} & set(seen)
    _, expected = jax.jit(jzch.value_and_grad(loss))(params, bags)
    assert_close(grads["scale"], expected["scale"])
    assert_close(jzch.items(grads["table"])[1], jzch.items(expected["table"])[1])


@pytest.mark.kernels
def test_gradients_from_jit_are_padded_for_an_eager_update(rng):
    def gradient(table, bags):
        one = jzch.lookup_grad(table, bags, jnp.ones((len(bags), 4)))
        return one + jzch.lookup_grad(table, bags.values[:, None], jnp.ones((n + 2, 4)), "sum")

    table = jzch.Table.create(67, 4)
    with compilations() as seen:
        for n in (9, 10):
            grad = jax.jit(gradient)(table, draw_bags(rng, 3, n, True))
            padded = apply(TX, table, TX.init(table), grad)
    assert seen.count("jit(_update)") == 1
    exact = jax.jit(apply, static_argnums=0)(TX, table, TX.init(table), grad)
    assert_same_update(by_id(*padded), by_id(*exact))


@pytest.mark.parametrize("name", BATCHES)
def test_a_gradient_shows_no_padding(rng, name):
    """So one that is made outside jit can be the first carry of a scan."""
    draw, combiner = BATCHES[name]
    table, batch = jzch.Table.create(64, 4), draw(rng, 16)

    def gradients(table, batch):
        read = functools.partial(jzch.lookup, ids=batch, combiner=combiner)
        _, full = jzch.value_and_grad(lambda table: jnp.sum(read(table) ** 2) / 2)(table)
        return full, jzch.lookup_grad(table, batch, read(table), combiner)

    made = gradients(table, batch)
    traced = jax.eval_shape(gradients, table, batch)
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(made)] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(traced)
    ]
    assert_close(*(jzch.items(grad)[1] for grad in made))
