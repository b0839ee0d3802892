"""Semi-synchronous training, against a plain loop whose lookups are delayed by one update."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import apply, assert_close, assert_same_bits, snapshot, through_orbax
from support.marks import slow_except

import jzch

TX = jzch.optim.partition(jzch.optim.adagradw(0.1, 0.1, eps=1e-3), optax.adam(0.05))


def make_params(devices=1):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P("x")) if devices > 1 else None
    table = jzch.Table.create(24, 4, init=jzch.init.normal(0.3), sharding=sharding, segments=4)
    return {"table": table, "gain": jnp.full(4, 0.5), "w": jnp.arange(4.0) / 4}


def make_batches(count=12):
    rng = np.random.default_rng(0)
    return [
        {
            "ids": jzch.ids(rng.integers(0, 300, 24)),
            "bags": jzch.bags(rng.integers(0, 300, 48), rng.multinomial(48, [1 / 24] * 24)),
            "y": rng.standard_normal(24, np.float32),
        }
        for _ in range(count)
    ]


def read(table, batch):
    pooled = jzch.lookup(table, batch["bags"], combiner="mean")
    return jzch.lookup(table, batch["ids"]), pooled, jzch.locate(table, batch["ids"])


def mix(params, single, pooled, rows):
    return {"vector": jnp.tanh(single * params["gain"]) + pooled, "rows": rows}


def embed(params, batch):
    return mix(params, *read(params["table"], batch))


def loss(params, embedded, batch):
    score = embedded["vector"] @ params["w"] + 0.01 * embedded["rows"]
    return jnp.mean((score - batch["y"]) ** 2)


PIPE = jzch.pipeline.semi_sync(embed, loss, TX)
STEP = jax.jit(PIPE.step, donate_argnums=(0, 1, 2))


@jax.jit
def delayed_step(params, state, stale, batch):
    """Plain `jax.grad` on vectors that were read earlier, then the explicit table gradient."""

    def of_dense(dense, single, pooled):
        return loss(dense, mix(dense, single, pooled, stale[2]), batch)

    dense = {name: params[name] for name in ("gain", "w")}
    value, (grads, single, pooled) = jax.value_and_grad(of_dense, (0, 1, 2))(dense, *stale[:2])
    parts = [
        jzch.lookup_grad(params["table"], batch["bags"], pooled, combiner="mean"),
        jzch.lookup_grad(params["table"], batch["ids"], single),
    ]
    return *apply(TX, params, state, {**grads, "table": jzch.accumulate(parts)}), value


@functools.cache
def delayed_run():
    params, batches = make_params(), make_batches()
    state, stale, losses, evicted = TX.init(params), read(params["table"], batches[0]), [], [0]
    for batch, following in zip(batches, [*batches[1:], batches[0]], strict=True):
        early = read(params["table"], following)
        params, state, value = delayed_step(params, state, stale, batch)
        stale = early
        losses.append(value)
        evicted.append(jzch.stats(params["table"]).evicted)
    assert (np.diff(evicted)[2:] > 0).all(), "the table should evict at every step once it is full"
    return params, losses


def advance(run, batches):
    losses = []
    for batch in batches:
        *run, value = STEP(*run, batch)
        losses.append(value)
    return run, losses


def start(devices, batch):
    params = make_params(devices)
    return [params, TX.init(params), jax.jit(PIPE.init)(params, batch)]


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_it_equals_a_loop_with_delayed_lookups_while_evicting(devices):
    first, *rest = make_batches()
    run, losses = advance(start(devices, first), rest)
    params, state, last = jax.jit(PIPE.flush)(*run)

    expected, expected_losses = delayed_run()
    assert_close([*losses, last], expected_losses)
    (keys, vectors), twin = jzch.items(params["table"]), jzch.items(expected["table"])
    assert keys.tolist() == twin[0].tolist()
    assert_close(vectors, twin[1])
    assert_close(params["gain"], expected["gain"])
    assert jzch.optim.count(state) == len(expected_losses)


@pytest.mark.parametrize("devices", slow_except([1], [1, 4]))
def test_a_resume_in_mid_pipeline_is_exact(devices, tmp_path):
    first, *rest = make_batches()
    run, _ = advance(start(devices, first), rest[:5])
    resumed = through_orbax(tmp_path / "saved", run, run)
    ends = [advance(each, rest[5:])[0] for each in (run, resumed)]
    assert_same_bits(*[(snapshot(p["table"], state), p["w"], carry) for p, state, carry in ends])


@pytest.mark.parametrize("devices", slow_except([1], [1, 4]))
def test_the_step_is_in_place(devices):
    first, second, third = make_batches(3)
    run, _ = advance(start(devices, first), [second])
    report = jzch.check_in_place(STEP, *run, third)
    assert report.ok, report


def test_the_next_lookup_needs_nothing_of_the_dense_pass():
    first, second = make_batches(2)
    run = start(1, first)

    def inputs_of(pick):
        """The step's arguments that XLA keeps when only this result is wanted."""
        lowered = jax.jit(lambda *args: pick(PIPE.step(*args))).lower(*run, second)
        shardings = lowered.compile().input_shardings[0]
        return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shardings)}

    needed = inputs_of(lambda out: out[2].lookups)
    assert "[0]['table'].weights" in needed
    assert all(name.startswith(("[0]['table']", "[3]")) for name in needed), needed
    assert {"[0]['w']", "[2].batch['y']"} <= inputs_of(lambda out: out[3])


def test_the_callers_batch_survives_donation():
    first, second = jax.device_put(make_batches(2))
    params = make_params()
    STEP(params, TX.init(params), PIPE.init(params, first), second)
    assert_same_bits(first, make_batches(1)[0])


def test_an_nnx_model_with_aux_and_a_clock_trains_as_it_does_without_delay():
    """With no id in two batches, a delay changes nothing."""

    def make():
        rngs = nnx.Rngs(0)
        tables = {name: jzch.TableConfig(100, 4) for name in "ab"}
        return nnx.Dict(
            e=jzch.nnx.EmbedCollection(tables, rngs=rngs), h=nnx.Linear(4, 1, rngs=rngs)
        )

    def head(model, embedded):
        return jnp.mean((model["h"](embedded["a"]) - 1) ** 2)  # "b" is read, and not used.

    batches = [{name: jzch.ids([i, i + 10]) for name in "ab"} for i in range(3)]
    graph, params = nnx.split(make())
    pipe = jzch.pipeline.semi_sync(
        lambda p, batch: nnx.merge(graph, p)["e"](batch),
        lambda p, embedded, _: (head(nnx.merge(graph, p), embedded), {"n": 2}),
        TX,
        has_aux=True,
    )
    run, step = (params, TX.init(params), pipe.init(params, batches[0])), jax.jit(pipe.step)
    for now, batch in enumerate(batches[1:]):
        *run, _ = step(*run, batch, now=100 * now)
    params, _, (_, aux) = jax.jit(pipe.flush)(*run, now=200)
    model = nnx.merge(graph, params)

    twin = make()
    optimizer = nnx.Optimizer(twin, TX, wrt=nnx.Param)

    @nnx.jit
    def plain(twin, optimizer, batch):
        optimizer.update(twin, jzch.nnx.value_and_grad(lambda m: head(m, m["e"](batch)))(twin)[1])

    for batch in batches:
        plain(twin, optimizer, batch)
    assert aux == {"n": 2}
    assert_close(jzch.items(model["e"].table("a"))[1], jzch.items(twin["e"].table("a"))[1])
    assert_close(model["h"].kernel[...], twin["h"].kernel[...])
    assert jzch.stats(model["e"].table("b")).size == 0
    assert jzch.items(jzch.prune(model["e"].table("a"), idle=100))[0].tolist() == [2, 12]


def test_lookups_under_scan_and_in_the_loss_itself_get_their_gradients():
    table, tx = jzch.Table.create(10, 1, init=jzch.init.zeros()), jzch.optim.sgd(1.0)
    pipe = jzch.pipeline.semi_sync(
        lambda table, ids: jax.lax.map(lambda one: 2 * jzch.lookup(table, one), ids),
        lambda table, embedded, ids: embedded.sum() + jzch.lookup(table, ids[0]).sum(),
        tx,
    )
    table, *_ = pipe.flush(table, tx.init(table), pipe.init(table, jzch.ids([1, 2, 2])))
    assert jzch.items(table)[1].ravel().tolist() == [-3, -4]


def test_learned_bag_weights_are_refused_rather_than_left_without_a_gradient():
    def weighted(params, ids):
        return jzch.lookup(params["table"], jzch.bags(ids, [4], weights=params["w"]))

    params, pipe = make_params(), jzch.pipeline.semi_sync(weighted, lambda p, e, b: e.sum(), TX)
    with pytest.raises(TypeError, match="pooled=False"):
        pipe.flush(params, TX.init(params), pipe.init(params, jzch.ids([1, 2, 3, 4])))


def test_a_carry_of_another_pipeline_is_refused():
    params, (batch,) = make_params(), make_batches(1)
    other = jzch.pipeline.semi_sync(lambda p, b: jzch.lookup(p["table"], b["ids"]), loss, TX)
    with pytest.raises(ValueError, match="does not fit"):
        PIPE.flush(params, TX.init(params), other.init(params, batch))


def test_a_table_that_only_the_loss_reads_is_trained_also_as_bare_nnx_arrays():
    rngs, ids = nnx.Rngs(0), jzch.ids([1, 2])
    model = nnx.Dict({name: jzch.nnx.Embed(10, 2, rngs=rngs) for name in "ab"})
    graph, params = nnx.split(model)
    params, tx = nnx.as_pure(params), jzch.optim.sgd(1.0)
    pipe = jzch.pipeline.semi_sync(
        lambda p, ids: nnx.merge(graph, p)["a"](ids),
        lambda p, embedded, ids: jnp.sum(embedded * nnx.merge(graph, p)["b"](ids)),
        tx,
    )
    nnx.update(model, pipe.flush(params, tx.init(params), pipe.init(params, ids))[0])
    assert [jzch.stats(model[name].table).size for name in "ab"] == [2, 2]


def test_a_table_passed_through_embed_is_refused_rather_than_frozen():
    pipe = jzch.pipeline.semi_sync(lambda p, b: (embed(p, b), p["table"]), loss, TX)
    with pytest.raises(TypeError, match="returns a table"):
        pipe.init(make_params(), make_batches(1)[0])


def test_a_cond_is_replayed_in_the_branch_that_made_the_read():
    table = jzch.insert(jzch.Table.create(10, 1), jzch.ids([1, 2]), np.array([[5.0], [7.0]]))

    def either(params, ids):
        first, second = (functools.partial(jzch.lookup, params["table"], one) for one in ids)
        return jax.lax.cond(params["w"] > 0, first, second)

    pipe = jzch.pipeline.semi_sync(either, lambda p, embedded, _: embedded.sum(), TX)
    carry = pipe.init({"table": table, "w": jnp.array(1.0)}, jzch.ids([1, 2]))
    params = {"table": table, "w": jnp.array(-1.0)}
    assert pipe.flush(params, TX.init(params), carry)[2] == 5


def test_an_eager_pipeline_may_make_its_ids_on_the_host():
    table, tx = jzch.Table.create(8, 2, init=jzch.init.zeros()), jzch.optim.sgd(1.0)
    pipe = jzch.pipeline.semi_sync(
        lambda table, batch: jzch.lookup(table, jzch.ids(batch["keys"].tolist()[: batch["n"]])),
        lambda _, vectors, batch: vectors.sum(),
        tx,
    )
    first, second = ({"keys": np.array([key, 3]), "n": 1} for key in (2**40 + 7, 8))
    run = pipe.step(table, tx.init(table), pipe.init(table, first), second)
    keys, vectors = jzch.items(pipe.flush(*run[:3])[0])
    assert (keys.tolist(), vectors.tolist()) == ([8, 2**40 + 7], [[-1, -1]] * 2)
