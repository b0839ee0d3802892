"""A bucketed function gives what NumPy gives for the unpadded request, and compiles only ahead."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jzch
from jzch.serving import bucketed

SIZES, FIRST = (2, 8), 2**40
VECTORS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def ids(rows):
    return jzch.ids(FIRST + np.asarray(rows, np.int64))


@pytest.fixture(scope="module")
def live():
    return jzch.insert(jzch.Table.create(64, 3), ids(np.arange(20)), VECTORS)


@pytest.fixture(scope="module")
def table(live):
    return jzch.serving.freeze(live, "float32")


def everything(table, request):
    packed, (tags, scale) = request["packed"], request["more"]
    pooled = jzch.lookup(table, packed["history"], combiner="mean")
    pooled += jzch.lookup(table, tags, combiner="sum")
    single = jzch.lookup(table, packed["user"]) + jzch.lookup(table, request["plain"]["item"])
    return {
        "score": (pooled + single) * request["dense"] * scale + jzch.lookup(table, request["shop"]),
        "pairs": request["pairs"],
    }


def random_request(seed, examples, longest):
    """Returns a request for `everything`, and the result that NumPy computes."""
    rng = np.random.default_rng(seed)
    user, item, pairs = (rng.integers(20, size=(examples, *rest)) for rest in ((), (), (2,)))
    history, tags = (
        [rng.integers(20, size=n) for n in rng.integers(longest + 1, size=examples)] for _ in "ab"
    )
    weights = [rng.normal(size=len(each)) for each in tags]
    dense = rng.normal(size=(examples, 3))

    def bags(rows, weights=None):
        flat = None if weights is None else np.concatenate([[], *weights])
        lengths = np.array([len(each) for each in rows], np.int32)
        return jzch.bags(
            ids(np.concatenate([[], *rows])), lengths, flat, lengths.sum() + seed % 3 * 50
        )

    request = {
        "packed": jzch.batch({"user": ids(user), "history": bags(history)}),
        "plain": jzch.batch({"item": ids(item)}),
        "more": (bags(tags, weights), 0.5),
        "dense": dense,
        "shop": ids([seed % 20])[0],
        "pairs": ids(pairs),
    }
    pooled = [
        VECTORS[h].sum(0) / max(len(h), 1) + w @ VECTORS[t]
        for h, t, w in zip(history, tags, weights, strict=True)
    ]
    total = np.reshape(pooled, (examples, 3)) + VECTORS[user] + VECTORS[item]
    return request, (total * dense * 0.5 + VECTORS[seed % 20], FIRST + pairs)


def assert_right(result, expected):
    assert isinstance(result["score"], np.ndarray)
    assert result["score"].shape == expected[0].shape
    np.testing.assert_allclose(result["score"], expected[0], atol=1e-4)
    np.testing.assert_array_equal(result["pairs"].to_numpy(), expected[1])


@pytest.fixture(scope="module")
def serve(table):
    serve = bucketed(everything, SIZES, entries=3)
    with compilations() as events:
        serve.warm(table, random_request(0, 1, 2)[0])
    assert len(events) >= len(SIZES)
    return serve


def test_threads_serve_every_size_with_no_compilation(serve, table):
    shapes = [(n, longest) for n in (0, 1, 2, 3, 8, 9, 16, 27) for longest in (0, 3, 24)]
    cases = [random_request(seed, *shape) for seed, shape in enumerate(shapes)]
    with compilations() as events, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: serve(table, case[0]), cases))
    assert not events
    for result, (_, expected) in zip(results, cases, strict=True):
        assert_right(result, expected)


def test_a_request_on_a_device_compiles_nothing(serve, table):
    request, expected = random_request(1, 11, 5)
    shared = {"shop": request.pop("shop"), "more": request.pop("more")}
    request = jax.device_put(request, jax.devices()[0]) | shared
    request["more"] = jax.device_put(shared["more"][0]), 0.5
    with compilations() as events:
        assert_right(serve(table, request), expected)
    assert not events


def test_bags_that_were_concatenated_with_their_padding(serve, table):
    request, (score, pairs) = random_request(1, 5, 4)
    twice = jax.tree.map(lambda a: np.concatenate([a, a]) if np.ndim(a) else a, request)
    assert_right(serve(table, twice), (np.tile(score, (2, 1)), np.tile(pairs, (2, 1))))


def test_a_request_takes_the_smallest_size_that_holds_each_feature():
    def room(params, request):
        return jnp.full(len(request["a"]), request["a"].values.size + request["b"].values.size)

    serve = bucketed(room, SIZES, entries={"a": 1, "b": 10}, check=False)

    def served(a, b):
        columns = {k: jzch.bags(np.arange(sum(v)), v) for k, v in {"a": a, "b": b}.items()}
        return serve(None, columns).tolist()

    assert served([2, 0], [0, 20]) == [22, 22]
    assert served([3], [0]) == served([0], [21]) == [88]
    assert served([4, 4, 1], [0, 0, 0]) == [88, 88, 22]
    with pytest.raises(ValueError, match=r"Example 1 .* 81 entries in batch\['b'\].*entries=11"):
        served([0, 0], [1, 81])
    with pytest.raises(ValueError, match="but not 'c'"):
        serve(None, {"c": jzch.bags([[1]])})


def test_an_nnx_model_is_read_at_each_call_and_refused_in_train_mode(live):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = jzch.nnx.Embed(64, 3, rngs=rngs)
            self.dropout, self.shift = nnx.Dropout(0.5, rngs=rngs), nnx.Param(np.float32(0))

    model, rows = Model(nnx.Rngs(0)), np.arange(11)
    model.embed.table = live
    serve = bucketed(lambda m, x: m.dropout(m.embed(x)) + m.shift[...], [8])
    with pytest.raises(ValueError, match="eval mode"):
        serve.warm(model, ids(rows))
    model.eval()
    serve.warm(model, ids([]))
    with compilations() as events:
        for shift in (0, 1):
            model.shift.set_value(np.float32(shift))
            np.testing.assert_array_equal(serve(model, ids(rows)), VECTORS[rows] + shift)
    assert not events


def test_a_linen_collection_takes_a_batch():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, batch):
            tables = {"user": jzch.TableConfig(64, 3), "history": jzch.TableConfig(64, 3)}
            return jzch.linen.EmbedCollection(tables)(batch)

    batch = jzch.batch({"user": [1, None, 3], "history": [[4, 5, None], [], [6]]})
    variables = jzch.serving.freeze(jax.jit(Model().init)(jax.random.key(0), batch), "float32")
    served, expected = (
        bucketed(Model().apply, [2])(variables, batch),
        Model().apply(variables, batch),
    )
    for name in batch:
        np.testing.assert_array_equal(served[name], expected[name])


def test_a_replica_that_grows_compiles_only_in_refresh(tmp_path, live):
    serve, rows = bucketed(jzch.lookup, [8]), np.arange(20)
    replica = jzch.serving.Replica(tmp_path, warm=lambda params: serve.warm(params, ids([1, 2])))
    larger = jzch.insert(jzch.Table.create(4000, 3), ids(rows), VECTORS)
    tables = [live, jzch.insert(larger, jzch.ids(np.arange(3000)), np.ones((3000, 3)))]
    shapes = set()
    with jzch.serving.Publisher(tmp_path) as publisher, ThreadPoolExecutor(1) as refresher:
        for table in tables:
            publisher.publish(table)
            refresher.submit(replica.refresh).result()
            shapes.add(replica.params.capacity)
            with compilations() as events:
                np.testing.assert_array_equal(serve(replica.params, ids(rows)), VECTORS)
            assert not events
    assert len(shapes) == 2


def test_a_sharded_table(live):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    table = jzch.serving.freeze(live, "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    serve = bucketed(jzch.lookup, [4])
    serve.warm(table, ids([1]))
    with compilations() as events:
        np.testing.assert_array_equal(serve(table, ids(np.arange(7))), VECTORS[:7])
    assert not events


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {"mean": x.mean()}, r"result\['mean'\] has the shape \(\) for 4"),
        (lambda x: x.sum(0), r"shape \(4,\) for 8 examples"),
        (lambda x: x @ x.T, "Only the first axis"),
        (lambda x: jax.nn.softmax(x, 0), "depends on the other examples"),
        (lambda x: x.cumsum(0), "depends on the other examples"),
        (lambda x: x[:, 0].argsort(), "depends on the other examples"),
    ],
)
def test_results_that_padding_would_change_are_refused(function, message):
    serve, x = bucketed(lambda _, x: function(x), [4]), np.arange(12.0).reshape(3, 4)
    for request in (x, 0 * x):
        with pytest.raises(ValueError, match=message):
            serve(None, request)


@pytest.mark.parametrize(("sizes", "method"), [([4, 8], "__call__"), ([4], "warm")])
def test_a_result_that_depends_on_the_number_of_examples_is_refused(sizes, method):
    with pytest.raises(ValueError, match="on their number"):
        getattr(bucketed(lambda _, x: x / len(x), sizes), method)(None, np.float32([1, 5, 9]))


def test_each_warm_tests_again_whether_examples_mix():
    serve, x = bucketed(lambda w, x: w * x - (w * x).mean(), [4]), np.float32([1, 5, 9])
    serve.warm(np.float32(0), x)
    with pytest.raises(ValueError, match="depends on the other examples"):
        serve.warm(np.float32(1), x)


def test_a_result_for_each_entry_is_refused():
    bags = jzch.bags([[1], [2]])
    with pytest.raises(ValueError, match="cannot be cut off"):
        bucketed(lambda _, bags: bags.values.low, [4], entries=1)(None, bags)
    with pytest.raises(TypeError, match="has bags"):
        bucketed(lambda _, bags: bags, [4])(None, bags)


def test_the_check_allows_nan_and_can_be_turned_off():
    x = np.array([-1, 0, 1], np.float32)
    served = bucketed(lambda _, x: jnp.log(x).astype(jnp.bfloat16), [4])(None, x)
    np.testing.assert_array_equal(served.astype(float), [np.nan, -np.inf, 0])
    noise = bucketed(lambda key, x: jax.random.uniform(key, x.shape), [4], check=False)
    assert noise(jax.random.key(0), x).shape == (3,)


def test_bad_arguments():
    serve = bucketed(lambda _, x: x)
    with pytest.raises(ValueError, match=r"batch\[0\] has 1 and batch\[1\] has 2"):
        serve(None, (ids([1]), np.zeros(2)))
    with pytest.raises(ValueError, match="no such axis"):
        serve(None, [7, 8])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(serve)(None, np.zeros(2))
    for sliced in (jzch.bags([[1, 2], [3], [4]]), jzch.batch({"a": [[1, 2], [3], [4]]})):
        with pytest.raises(ValueError, match="slices"):
            serve(None, jax.tree.map(lambda leaf: leaf[1:], sliced))
    for options in ({"sizes": ()}, {"sizes": 8}, {"sizes": [0]}, {"entries": {"a": 0}}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            bucketed(jzch.lookup, **options)
