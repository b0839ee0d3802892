"""`value_and_grad(accumulate=True)` against a dense embedding, one large batch and a loop."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P
from support.harness import apply
from support.marks import slow_except
from support.meshes import each_layout
from support.twins import KEYS, ROWS, VECTORS, WIDTH, Dense, Sparse

import jzch
from jzch.tiers import HostStore, Tier

N, SIZE = 4, 8  # The number of microbatches, and of examples in each.
RNG = np.random.default_rng(1)
PICKS = RNG.integers(ROWS, size=(N, SIZE))
LABELS = RNG.standard_normal((N, SIZE), np.float32)
LISTS = [KEYS[RNG.integers(ROWS, size=n)] for n in RNG.integers(4, size=N * SIZE)]
IDS = jzch.ids(KEYS[PICKS])
accumulated = functools.partial(jzch.value_and_grad, accumulate=True)
either_way = pytest.mark.parametrize("jit", [lambda f, **_: f, jax.jit], ids=["eager", "jit"])
either_backend = pytest.mark.parametrize(
    "backend", slow_except(["native"], ["native", "jax"]), indirect=True
)
either_way_in_nnx = pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["eager", "jit"])


def assert_close(got, expected):
    got, expected = Sparse().seen(got), Sparse().seen(expected)
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6, equal_nan=False)


def squared_error(params, ids, labels, lookup=jzch.lookup):
    return jnp.mean((jnp.sin(lookup(params["table"], ids)) @ params["w"] - labels) ** 2)


def on_dense(picks=PICKS, labels=LABELS):
    """The loss and the gradients of a dense embedding on all the examples at once."""
    dense = Dense()
    return jax.value_and_grad(squared_error)(dense.params, picks, labels, dense.lookup)


@either_way
@either_backend
@pytest.mark.parametrize("n", slow_except([N], [1, N]))
def test_it_equals_a_dense_embedding_on_one_batch(jit, backend, n):
    got = jit(accumulated(squared_error))(Sparse().params, IDS[:n], labels=LABELS[:n])
    assert_close(got, on_dense(PICKS[:n], LABELS[:n]))


@either_way
def test_aux_is_stacked_and_keeps_its_other_leaves(jit):
    def loss(params, ids):
        vectors = jzch.lookup(params["table"], ids)
        return vectors.sum(), {"vectors": vectors, "ids": ids, "n": 2, "name": "text", "none": None}

    def call(params, ids):
        (_, aux), _ = accumulated(loss, has_aux=True)(params, ids)
        assert (aux.pop("name"), aux.pop("none")) == ("text", None)
        return aux

    expected = {"vectors": VECTORS[PICKS], "ids": PICKS, "n": np.full(N, 2)}
    assert_close(jit(call)(Sparse().params, IDS), expected)


def test_outside_jit_numpy_arrays_in_aux_keep_their_64_bits():
    def loss(table, keys):
        return jzch.lookup(table, jzch.ids(keys)).sum(), keys

    keys = np.array([[2**40 + 1], [1]])
    (_, aux), _ = accumulated(loss, has_aux=True)(Sparse().table, keys)
    assert aux.tolist() == keys.tolist()


@either_way
def test_scalars_text_and_tables_go_to_every_microbatch(jit):
    def loss(params, ids, teacher, scale, power, *, mode):
        assert (mode, power) == ("train", 2)
        return scale * jnp.mean((jzch.lookup(params, ids) + jzch.lookup(teacher, ids)) ** power)

    def call(table, teacher, scale):
        return accumulated(loss)(table, IDS, teacher, scale, 2, mode="train")

    expected = jax.value_and_grad(lambda t: 3 * jnp.mean((t[PICKS] + VECTORS[PICKS]) ** 2))(VECTORS)
    table = Sparse().table
    for teacher in Sparse().table, jzch.serving.freeze(table, "float32"):
        assert_close(jit(call)(table, teacher, jnp.float32(3)), expected)


@either_way
def test_each_microbatch_gets_its_own_key(jit):
    def loss(table, ids, key):
        return jzch.lookup(table, ids).sum(), jax.random.uniform(key)

    key, call = jax.random.key(3), jit(accumulated(loss, has_aux=True))
    keys = jax.random.split(key, N)
    for given in key, keys:
        (_, drawn), _ = call(Sparse().table, IDS, given)
        np.testing.assert_array_equal(drawn, [jax.random.uniform(each) for each in keys])


@either_way
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_gradients_are_summed_in_float32(jit, dtype):
    terms = jnp.array([4096, *[1] * 31], dtype)  # In `dtype`, 4096 + 1 is 4096.
    with jax.numpy_dtype_promotion("strict"):
        loss, grad = jit(accumulated(jnp.multiply))(jnp.ones((), dtype), terms)
    assert loss.dtype == grad.dtype == dtype
    assert loss == grad == dtype(4127 / 32) != 128


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS, LABELS[:3]), {}, r"argument 1\.low has 4 and argument 2 has 3"),
        ((IDS,), {"w": {"a": np.ones(5)}}, r"argument 'w'\['a'\] has 5.*close over"),
        ((IDS, np.zeros(2, np.uint32)), {}, r"jax\.random\.key"),
        ((jzch.bags([[1], [2]]),), {}, r"argument 1 is a single Bags.*split\(n\)"),
        (({"x": jzch.batch({"a": [1, 2]})},), {}, r"argument 1\['x'\] is a single FeatureBatch"),
        ((), {}, "none of them is an array"),
        ((2.0, jax.random.key(0)), {}, "none of them is an array"),
        ((IDS[:0],), {}, "no mean of 0 microbatches"),
    ],
)
def test_arguments_that_are_not_stacked_alike_are_refused(args, kwargs, message):
    with pytest.raises(ValueError, match=message):
        accumulated(lambda *_, **__: 0.0)(Sparse().table, *args, **kwargs)


def test_other_slips_are_refused():
    for make in jzch.value_and_grad, jzch.nnx.value_and_grad:
        with pytest.raises(TypeError, match="accumulate must be True or False, but is 4"):
            make(squared_error, accumulate=4)
    with pytest.raises(TypeError, match="cannot hold a table"):
        accumulated(lambda table, x: (x, table), has_aux=True)(Sparse().table, jnp.ones(2))


def stack(parts):
    return jax.tree.map(lambda *each: np.stack(each), *parts)


def bags_of(lists, **options):
    return {"history": jzch.bags(lists, **options)}


def batch_of(lists, pad_to=None):
    return jzch.batch({"history": lists}, pad_to={"history": pad_to or 3 * len(lists)})


RUNS = [LISTS[i : i + SIZE] for i in range(0, N * SIZE, SIZE)]
STACKINGS = {
    "bags.split": lambda: {"history": jzch.bags(LISTS).split(N, pad_to=24)},
    "batch.split": lambda: batch_of(LISTS).split(N, pad_to={"history": 24}),
    "stacked bags": lambda: stack([bags_of(run, pad_to=24) for run in RUNS]),
    "stacked batches": lambda: stack([batch_of(run, 24) for run in RUNS]),
    "ids.reshape": lambda: {"history": jzch.ids(LISTS, pad_to=3).reshape(N, -1, 3)},
}


@either_way
@pytest.mark.parametrize("stacking", slow_except(["bags.split", "batch.split"], STACKINGS))
def test_a_collection_takes_each_kind_of_stack(jit, stacking):
    features = {"history": jzch.Feature("item", "mean")}
    embed = jzch.Collection({"item": jzch.TableConfig(64, WIDTH)}, features)
    params = embed.init(0)
    table = jzch.insert(embed.table(params, "item"), jzch.ids(KEYS), VECTORS)
    shares = np.array([(run[:, None] == KEYS).sum(0) / max(len(run), 1) for run in LISTS])

    def loss(params, batch):
        return jnp.sin(embed.lookup(params, batch)["history"]).mean()

    got = jit(accumulated(loss))(embed.with_table(params, "item", table), STACKINGS[stacking]())
    assert_close(got, jax.value_and_grad(lambda t: jnp.sin(shares @ t).mean())(VECTORS))


def guarded(table):
    inner = jzch.optim.partition(table, optax.sgd(0.1))
    return jzch.optim.skip_nonfinite(optax.chain(jzch.optim.clip_by_global_norm(0.5), inner))


def train_step(tx, accumulate=True, loss=squared_error):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, *batch):
        grads = jzch.value_and_grad(loss, accumulate=accumulate)(params, *batch)[1]
        return apply(tx, params, state, grads)

    return step


@either_backend
def test_clipped_and_skipped_steps_equal_a_dense_embedding(backend):
    tx, params = guarded(jzch.optim.sgd(0.1)), Sparse().params
    theirs = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)), 9)
    step, state, dense = train_step(tx), tx.init(params), Dense().params
    spoiled = LABELS.copy()
    spoiled[2, 3] = np.nan
    for labels in LABELS, spoiled, -LABELS:
        params, state = step(params, state, IDS, labels)
        grads = jax.grad(squared_error)(dense, PICKS, labels, Dense().lookup)
        dense, _ = apply(theirs, dense, theirs.init(dense), grads)
    assert_close(params, dense)
    assert (state.skipped, jzch.optim.count(state)) == (1, 2)


SETTINGS = {
    "learned and admitted": {"init": jzch.init.learned(), "admission": jzch.admit.after(2)},
    "evicting": {"capacity": 16, "eviction": jzch.evict.lfu()},
    "in host memory": {"memory": "host"},
}


@pytest.mark.parametrize("name", slow_except(["learned and admitted"], SETTINGS))
def test_microbatches_are_one_update_of_the_table(name, rng):
    tx, batches = guarded(jzch.optim.adam(0.1)), rng.integers(100, size=(6, N, SIZE))

    def trained(accumulate):
        table = jzch.Table.create(**{"capacity": 200, "features": WIDTH} | SETTINGS[name])
        params, step = {"table": table, "w": jnp.ones(WIDTH)}, train_step(tx, accumulate)
        state = tx.init(params)
        for keys in batches:
            params, state = step(params, state, jzch.ids(keys), LABELS)
        table = params["table"]
        return jzch.stats(table), (jzch.lookup(table, jzch.ids(np.arange(101))), params["w"])

    (stats, got), (expected_stats, expected) = trained(True), trained(False)
    assert_close(got, expected)
    assert (stats.size, stats.hits) == (expected_stats.size, expected_stats.hits)
    assert 0 < stats.size < 100


@pytest.mark.parametrize("stacking", ["bags.split", "batch.split", "ids.reshape"])
def test_a_tier_fetches_for_all_the_microbatches(stacking):
    def loss(params, batch):
        return jnp.sin(jzch.lookup(params["history"], batch["history"], combiner="sum")).mean()

    tx, batch, tier = jzch.optim.adagrad(0.1), STACKINGS[stacking](), Tier(HostStore())
    cache, plain = ({"history": jzch.Table.create(64, WIDTH, eviction=None)} for _ in range(2))
    cache, state = tier.fetch(cache, tx.init(cache), batch)
    cache, _ = train_step(tx, loss=loss)(cache, state, batch)
    plain, _ = train_step(tx, False, loss)(plain, tx.init(plain), bags_of(LISTS))
    assert_close(cache, plain)


@either_backend
def test_the_step_is_in_place(backend):
    tx = guarded(jzch.optim.adagrad(0.1))
    params = {"table": jzch.Table.create(100_000, WIDTH), "w": jnp.ones(WIDTH)}
    report = jzch.check_in_place(train_step(tx), params, tx.init(params), IDS, LABELS)
    assert report.ok, report


@either_way
@each_layout(
    "4-set-mesh", "8-explicit-set-mesh", "2x4-replicas", "2-unsharded-table", quick=["4-set-mesh"]
)
def test_on_a_mesh(layout, jit):
    tx = jzch.optim.partition(jzch.optim.sgd(0.5), optax.sgd(0.5))

    def step(params, state, ids, labels):
        loss, grads = accumulated(squared_error)(params, ids, labels)
        return loss, apply(tx, params, state, grads)[0]

    with layout.context():
        sharding = layout.table and jax.NamedSharding(layout.mesh, P(layout.table))
        table = jzch.Table.create(4000, WIDTH, sharding=sharding)
        params = {"table": jzch.insert(table, jzch.ids(KEYS), VECTORS), "w": Dense().params["w"]}
        loss, params = jit(step)(params, tx.init(params), *layout.put((IDS, LABELS), None))
        vectors = np.array(jzch.lookup(params["table"], jzch.ids(KEYS)))
    expected, grads = on_dense()
    got = jax.device_get((loss, {"table": vectors, "w": params["w"]}))
    assert_close(got, (expected, Dense().step(grads=grads)))


@each_layout("4-set-mesh", "8-explicit-set-mesh", quick=["8-explicit-set-mesh"])
def test_a_collection_with_pooled_and_unpooled_bags_on_a_mesh(layout):
    def loss(params, batch):
        return sum(jnp.sin(vectors).sum() for vectors in embed.lookup(params, batch).values())

    features = {"pooled": jzch.Feature("item", "sum"), "each": jzch.Feature("item", pooled=False)}
    batch = jzch.batch(dict.fromkeys(features, LISTS)).split(N, dict.fromkeys(features, 24))
    tx, sharding = jzch.optim.sgd(0.5), jax.NamedSharding(layout.mesh, P("x"))
    with layout.context():
        embed = jzch.Collection(
            {"item": jzch.TableConfig(4000, WIDTH)}, features, sharding=sharding
        )
        params = embed.init(0)
        table = jzch.insert(embed.table(params, "item"), jzch.ids(KEYS), VECTORS)
        params = embed.with_table(params, "item", table)
        params, _ = train_step(tx, loss=loss)(params, tx.init(params), layout.put(batch, None))
        got = np.array(jzch.lookup(embed.table(params, "item"), jzch.ids(KEYS)))
    counts = np.array([(run[:, None] == KEYS).sum(0) for run in LISTS], np.float32)
    grad = jax.grad(lambda t: (jnp.sin(counts @ t) + counts @ jnp.sin(t)).sum() / N)(VECTORS)
    assert_close(got, VECTORS - 0.5 * grad)


def test_microbatches_on_different_devices_are_refused():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    labels = jax.device_put(LABELS, jax.NamedSharding(mesh, P("x")))
    with pytest.raises(ValueError, match=r"argument 2 has them .* Shard its second axis"):
        jax.jit(accumulated(squared_error))(Sparse().params, IDS, labels)


def each_device(function, *in_specs, out_specs):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def test_in_a_shard_map():
    twin = Sparse()

    def step(params, batch):
        loss = accumulated(lambda *args: jax.lax.pmean(squared_error(*args), "x"))
        return twin.step(params=params, grads=loss(params, *batch)[1])

    got = each_device(step, P(), P(None, "x"), out_specs=P())(twin.params, (IDS, LABELS))
    assert_close(got, Dense().step(grads=on_dense()[1]))


@either_way
def test_linen(jit):
    class Model(linen.Module):
        embed: linen.Module

        @linen.compact
        def __call__(self, ids):
            return linen.Dropout(0.5, deterministic=False)(self.embed(ids))

    def loss(embed, params, ids, key):
        variables = {"params": {"embed": params["params"]}}
        return jnp.sin(Model(embed).apply(variables, ids, rngs={"dropout": key})).mean()

    (embed, params), (dense, weights), key = Sparse().linen(), Dense().linen(), jax.random.key(0)
    each = jax.vmap(functools.partial(loss, dense), (None, 0, 0))
    expected = jax.value_and_grad(lambda w: each(w, PICKS, jax.random.split(key, N)).mean())
    got = jit(accumulated(functools.partial(loss, embed)))(params, IDS, key)
    assert_close(got, expected(weights))


@pytest.mark.parametrize("jit", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_a_model_with_leaves_that_are_not_arrays(jit):
    def loss(model, ids, lookup=jzch.lookup):
        return jax.vmap(model[1])(lookup(model[0], ids)).mean()

    mlp = eqx.nn.MLP(WIDTH, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    got = jit(accumulated(loss))((Sparse().table, mlp), IDS)
    dense = eqx.filter_value_and_grad(loss)((Dense().table, mlp), PICKS.ravel(), Dense().lookup)
    assert got[1][1].activation is None
    assert_close(got, dense)


class Noisy(nnx.Module):
    def __init__(self, twin):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = twin.model().embed, nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        self.dropout, self.calls = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(0)

    def loss(self, ids, rngs, seen):
        self.calls.set_value(self.calls.get_value() + 1)
        vectors = self.dropout(self.norm(self.embed(ids))) + rngs.normal((WIDTH,))
        seen.update(values=vectors)
        return jnp.sin(vectors).mean(), vectors


def other_state(*objects):
    leaves = jax.tree.leaves(nnx.state(objects, nnx.Not(nnx.Param)))
    return [jax.random.key_data(x) if "key" in str(jnp.result_type(x)) else x for x in leaves]


@either_way_in_nnx
def test_nnx_state_advances_as_in_a_loop(jit):
    ours, theirs = ((Noisy(t), nnx.Rngs(5), nnx.metrics.Average()) for t in (Sparse(), Dense()))
    call = jit(jzch.nnx.value_and_grad(Noisy.loss, has_aux=True, accumulate=True))
    single = nnx.value_and_grad(Noisy.loss, has_aux=True)
    for _ in range(2):
        (loss, aux), grads = call(ours[0], IDS, ours[1], seen=ours[2])
        (losses, auxes), each = stack([single(theirs[0], x, *theirs[1:]) for x in PICKS])
        means = jax.tree.map(lambda stacked: stacked.mean(0), each)
        assert_close((loss, aux, grads), (losses.mean(), auxes, means))
        assert_close(other_state(*ours), other_state(*theirs))
    assert ours[0].calls.get_value() == 2 * N


def test_nnx_statistics_may_come_to_differ_in_a_shard_map():
    def statistics(state, ids):
        model = nnx.merge(graph, state, copy=True)
        loss = jzch.nnx.value_and_grad(lambda m, x: m.norm(m.embed(x)).sum(), accumulate=True)
        loss(model, ids)
        return model.norm.mean[...][None]

    graph, state = nnx.split(Noisy(Sparse()))
    got = each_device(statistics, P(), P(None, "x"), out_specs=P("x"))(state, IDS)
    means = VECTORS[PICKS].reshape(N, 2, -1, WIDTH).mean(2)
    assert_close(got, functools.reduce(lambda old, new: (old + new) / 2, means, 0))


def test_an_nnx_step_is_in_place_beside_tables_that_it_does_not_train():
    def loss(model, ids, teacher):
        return jnp.sin(model["a"](ids) + model["b"](ids) + teacher(ids)).mean()

    @nnx.jit(donate_argnums=(0, 1, 3))
    def step(model, optimizer, ids, teacher):
        differentiated = jzch.nnx.value_and_grad(loss, wrt=wrt, accumulate=True)
        optimizer.update(model, differentiated(model, ids, teacher)[1])

    a, b, teacher = (jzch.nnx.Embed(100_000, WIDTH, rngs=nnx.Rngs(n)) for n in range(3))
    model, wrt = nnx.Dict(a=a, b=b), nnx.PathContains("a")
    optimizer = nnx.Optimizer(model, jzch.optim.partition(jzch.optim.adam(0.1)), wrt=wrt)
    report = jzch.check_in_place(step, model, optimizer, IDS, teacher)
    assert report.ok, report
    step(model, optimizer, IDS, teacher)
    assert [jzch.stats(each.table).size for each in (a, b, teacher)] == [ROWS, 0, 0]


@pytest.fixture(params=[False, True], ids=["scan", "scan3"])
def either_scan(request):
    before = jax.config.jax_scan3
    jax.config.update("jax_scan3", request.param)
    yield
    jax.config.update("jax_scan3", before)


@pytest.mark.usefixtures("either_scan")
def test_a_jitted_function_may_close_over_an_nnx_model_that_does_not_change():
    def loss(model, ids):
        return jnp.sin(model(ids)).mean()

    model = Sparse().model()
    got = jax.jit(lambda ids: jzch.nnx.value_and_grad(loss, accumulate=True)(model, ids))(IDS)
    assert_close(got, nnx.value_and_grad(loss)(Dense().model(), PICKS))


def test_an_nnx_variable_that_holds_a_reference_is_refused():
    model = Noisy(Sparse())
    model.calls = nnx.Variable(jnp.zeros(()), ref=True)
    with pytest.raises(TypeError, match="cannot use array references"):
        jzch.nnx.value_and_grad(lambda m, ids: m.embed(ids).sum(), accumulate=True)(model, IDS)


@either_way_in_nnx
def test_new_variables_must_be_returned_as_aux(jit):
    def loss(model, ids, pop):
        model.vectors = nnx.Intermediate(model.embed(ids))
        return model(ids).sum(), pop and nnx.pop(model, nnx.Intermediate)

    def call(pop):
        own = functools.partial(loss, pop=pop)
        differentiated = jzch.nnx.value_and_grad(own, has_aux=True, accumulate=True)
        return jit(lambda model: differentiated(model, IDS)[0][1])(Sparse().model())

    with pytest.raises(TypeError, match=r"as aux, for example with nnx\.pop"):
        call(None)
    assert_close(call(True), VECTORS[PICKS])


@pytest.mark.parametrize("in_nnx", [False, True], ids=["plain", "nnx"])
def test_temporaries_are_flat_but_for_the_sparse_gradients(in_nnx):
    width, examples, side = 16, 64, 2048  # The layer takes 17 MB.
    tx = jzch.optim.partition(jzch.optim.adagrad(0.1), optax.sgd(0.1))

    def loss(vectors, layer):
        return jnp.tanh(jnp.tile(vectors, side // width) @ layer).mean()

    def step(params, state, ids):
        if in_nnx:
            own = lambda m, ids: loss(m["embed"](ids), m["layer"][...])  # noqa: E731
            model = nnx.merge(graph, params)
            grads = jzch.nnx.value_and_grad(own, accumulate=True)(model, ids)[1]
        else:
            grads = accumulated(lambda p, ids: loss(jzch.lookup(p[0], ids), p[1]))(params, ids)[1]
        return apply(tx, params, state, grads)

    def temporaries(n):
        ids = jzch.ids(np.zeros((n, examples), np.int64))
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), ids)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    embed, layer = jzch.nnx.Embed(1000, width, rngs=nnx.Rngs(0)), jnp.zeros((side, side))
    graph, params = nnx.split(nnx.Dict(embed=embed, layer=nnx.Param(layer)))
    params = params if in_nnx else (embed.table, layer)
    few, many = temporaries(4), temporaries(32)
    assert layer.nbytes < few < 3 * layer.nbytes
    # Each entry has a vector and a few words, of which the update may make one copy.
    assert many - few <= 2 * (32 - 4) * examples * 4 * (width + 8)
