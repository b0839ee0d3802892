"""top_k against NumPy. Small whole numbers make every score exact, and many of them equal."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support.harness import (
    KERNEL_ERRORS,
    UNIT_SGD,
    apply,
    assert_close,
    diverged,
    listed,
    normal,
    random_keys,
)
from support.marks import slow_except
from support.meshes import LAYOUTS, ONE, WIDTH, each_layout
from support.served import DTYPES, KEYS, Net
from support.tiering import without_mark

import jzch
from jzch import _backend
from jzch._backend.jax import _portable
from jzch._backend.jax._blocks import block_sizes_for

each_backend = pytest.mark.parametrize("backend", ["native", "jax"])


@pytest.fixture(
    params=[block_sizes_for(["cpu"]), block_sizes_for(["cuda"])._replace(ids=2**12)],
    ids=["cpu", "gpu"],
)
def each_way_to_rank(request, monkeypatch):
    """The JAX backend on whatever device there is, with its program for a CPU or for a GPU."""
    monkeypatch.setattr(_portable, "block_sizes_for", lambda _: request.param)
    jax.clear_caches()
    with _backend.use("jax"):
        yield
    jax.clear_caches()


def integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def expected(held, queries, k, exclude=None):
    """For a dict of vectors, the scores and the lists of ids."""
    keys = np.array(sorted(held), np.uint64)
    vectors = np.reshape([held[key] for key in keys.tolist()], (len(keys), queries.shape[1]))
    scores, ids = np.full((len(queries), k), -np.inf), []
    for i, row in enumerate(queries.astype(np.float64) @ vectors.T):
        banned = np.array([key for key in exclude[i] if key is not None] if exclude else [], "u8")
        order = np.argsort(-row, kind="stable")
        order = order[~np.isin(keys[order], banned)][:k]
        scores[i, : len(order)] = row[order]
        ids.append(keys[order].tolist() + [None] * (k - len(order)))
    return scores.astype(np.float32), ids


def assert_finds(found, wanted):
    assert listed(found[1]) == wanted[1]
    np.testing.assert_array_equal(np.asarray(found[0]), wanted[0], strict=True)
    assert not found[1].to_numpy()[~np.asarray(found[1].present)].any()


def with_holes(rng, table, count):
    """A third of its ids have been removed. Some differ only in their upper words."""
    keys = [0, 2**64 - 1, 2**63, 5, 2**32 + 5, *random_keys(rng, count - 5)]
    vectors = integers(rng, count, table.features)
    table = jzch.insert(table, jzch.ids(keys), vectors)
    kept = 2 * count // 3
    return jzch.remove(table, jzch.ids(keys[kept:])), dict(zip(keys[:kept], vectors, strict=False))


def histories(held, queries):
    """Each query's own best ids, with a repeat, padding and a stranger. The first has none."""
    best = expected(held, queries, 6)[1]
    return [[], *([*ids[: 1 + i % 6], ids[0], None, 77] for i, ids in enumerate(best[1:]))]


@pytest.mark.parametrize("backend", [pytest.param("native", marks=pytest.mark.kernels), "jax"])
@pytest.mark.parametrize(
    "sizes",
    slow_except(
        [(20_000, 5, 19, 40)], [(20_000, 5, 19, 40), (300, 1, 300, 250), (900, 1100, 2, 1)]
    ),
    ids=str,
)
def test_equals_numpy(rng, backend, sizes):
    count, width, queries, k = sizes
    table, held = with_holes(rng, jzch.Table.create(count, width), count)
    queries = integers(rng, queries, width)
    queries[-1] = 0
    seen = histories(held, queries)
    with _backend.use(backend):
        found = jzch.top_k(table, queries, k, jzch.bags(seen, pad_to=9 * len(seen)))
    assert_finds(found, expected(held, queries, k, seen))


@each_backend
def test_real_numbers_equal_numpy_and_equal_vectors_tie(rng, backend):
    keys, vectors = random_keys(rng, 20_000), np.tile(normal(rng, 5_000, 5), (4, 1))
    table = jzch.insert(jzch.Table.create(20_000, 5), jzch.ids(keys), vectors)
    queries, nothing = normal(rng, 19, 5), jzch.bags([[]] * 19, pad_to=9 * 19)
    with _backend.use(backend):
        scores, ids = jzch.top_k(table, queries, 40, nothing)
    wanted = expected(dict(zip(keys, vectors, strict=True)), queries, 40)
    assert listed(ids) == wanted[1]
    assert_close(scores, wanted[0], 1e-6)


@each_backend
def test_infinities_nan_and_too_few_ids(backend):
    table, queries = jzch.Table.create(20, 1), np.float32([[1], [-1]])
    with _backend.use(backend):
        assert_finds(jzch.top_k(table, queries, 7), expected({}, queries, 7))
        vectors = np.float32([-np.inf, -0.0, np.nan, np.inf, 0.0, -np.nan])[:, None]
        table = diverged(table, [1, 2, 3, 4, 5, 6], vectors)
        scores, ids = jzch.top_k(table, queries, 7)
    assert listed(ids) == [[3, 6, 4, 2, 5, 1, None], [3, 6, 1, 2, 5, 4, None]]
    np.testing.assert_array_equal(scores, [[np.nan, np.nan, np.inf, 0, 0, -np.inf, -np.inf]] * 2)


@pytest.mark.usefixtures("each_way_to_rank")
def test_near_ties_mass_ties_and_excluded_best_rows(rng):
    """Each query reads one column, so every score is exact. The rows make three blocks."""
    count, k, largest = 70_000, 100, np.finfo(np.float32).max
    columns = [
        1 + rng.integers(0, 3000, count) * 2.0**-23,  # Neighbouring floats, each in a few groups.
        np.zeros(count),
        rng.random(count) < 0.01,  # Hundreds of groups tie, and not by their lowest ids.
        rng.random(count) < 0.0005,  # Too few, so the last places go to zeros.
        rng.integers(-3, 0, count) * largest / 4,
        np.zeros(count),
    ]
    # Half of the ids have the same upper word.
    keys = np.array([*random_keys(rng, count // 2), *range(count // 2)], np.uint64)
    ids, vectors = jzch.ids(keys), np.stack(columns, 1).astype(np.float32)
    with _backend.use("auto"):
        table = jzch.insert(jzch.Table.create(count, len(columns)), ids, vectors)
        neighbours = np.argsort(jzch.locate(table, ids))[5000:5600]  # The best fill whole groups.
        vectors[neighbours, -1] = 1 + rng.permutation(600)
        table = jzch.remove(jzch.insert(table, ids, vectors), ids[::7])
    held = {key: vectors[i] for i, key in enumerate(keys.tolist()) if i % 7}
    queries = np.tile(np.eye(len(columns), dtype=np.float32), (2, 1))
    seen = [[]] * len(columns) + expected(held, queries[: len(columns)], 3 * k)[1]
    assert_finds(jzch.top_k(table, queries, k, jzch.bags(seen)), expected(held, queries, k, seen))


@pytest.mark.usefixtures("each_way_to_rank")
def test_one_query_tells_excluded_rows_from_nan_and_infinity_from_the_largest_float():
    largest = np.finfo(np.float32).max
    scores = np.float32([np.nan, np.inf, largest, -largest, -np.inf])
    signalling = np.uint32([0x7FA00000]).view(np.float32)
    vectors = np.concatenate([scores[::-1], signalling, scores])[:, None]
    with _backend.use("auto"):
        table = diverged(jzch.Table.create(20, 1), [*range(11)], vectors)
    found, ids = jzch.top_k(table, np.float32([1]), 8, jzch.ids([6, 7, 10, 9]))
    assert listed(ids) == [4, 5, 3, 2, 8, 1, 0, None]
    np.testing.assert_array_equal(found, [*scores[[0, 0, 1, 2, 2, 3, 4]], -np.inf])
    assert listed(jzch.top_k(table, np.float32([1]), 1, jzch.ids([4, 5, 6]))[1]) == [3]


@each_layout(quick=["4-set-mesh"])
def test_any_mesh_gives_the_same_answer(rng, layout):
    queries = integers(rng, 24, WIDTH)
    with layout.context():
        table, held = with_holes(rng, layout.create(), 3000)
        seen = histories(held, queries)
        given = layout.put((queries, jzch.ids(seen, pad_to=9)))
        search = jax.jit(lambda table, queries, seen: jzch.top_k(table, queries, 600, seen))
        assert_finds(search(table, *given), expected(held, queries, 600, seen))
        frozen = jzch.serving.freeze(table, "float32")
        found = jzch.top_k(frozen, queries[:7], 5, jzch.bags(seen[:7]))
    assert_finds(found, expected(held, queries[:7], 5, seen))


@pytest.mark.slow
@each_backend
def test_real_scores_have_the_same_bits_on_a_mesh(rng, backend):
    keys, vectors, queries = random_keys(rng, 4000), normal(rng, 4000, WIDTH), normal(rng, 2, WIDTH)
    tables = [
        jzch.insert(layout.create(), jzch.ids(keys), vectors)
        for layout in (ONE, LAYOUTS["2x4-replicas"])
    ]
    with _backend.use(backend):
        one, many = (jzch.top_k(table, queries, 50) for table in tables)
    assert_finds(many, (np.asarray(one[0]), listed(one[1])))


@pytest.mark.parametrize("portable", [pytest.param(False, marks=pytest.mark.kernels), True])
@pytest.mark.parametrize("dtype", slow_except(["int4"], DTYPES))
def test_frozen_tables(rng, dtype, portable):
    keys, queries = random_keys(rng, 500), normal(rng, 3, 21)
    table = jzch.insert(jzch.Table.create(500, 21), jzch.ids(keys), normal(rng, 500, 21))
    frozen = jzch.serving.freeze(table, dtype, portable)
    held = dict(zip(sorted(keys), jzch.items(frozen)[1], strict=True))
    seen = histories(held, queries)
    scores, ids = jzch.top_k(frozen, queries, 10, jzch.bags(seen))
    wanted = expected(held, queries, 10, seen)
    assert listed(ids) == wanted[1]
    assert_close(scores, wanted[0], 1e-6)


@pytest.mark.parametrize("backend", slow_except(["native"], ["native", "jax"]))
def test_a_collections_table_gives_only_its_own_ids(rng, backend):
    live = Net().fill()
    for model in (live, jzch.serving.freeze(live, "float32")):
        for name in ("item", "unused", "wide"):
            table = model.many.table(name)
            keys, vectors = jzch.items(table)
            held = dict(zip(keys.tolist(), vectors.astype(np.float32), strict=True))
            queries = np.eye(2, table.features, dtype=np.float32)
            with _backend.use(backend):
                found = jzch.top_k(table, queries, 40, jzch.ids([KEYS[:3]]))
            assert_finds(found, expected(held, queries, 40, [KEYS[:3]] * 2))
    with pytest.raises(ValueError, match="needs one table"):
        jzch.top_k(next(s.get() for s in live.many.stacks.values() if s.get().features == 4), 0, 1)


def test_leading_dimensions_vmap_and_a_callers_shard_map(rng):
    table, held = with_holes(rng, ONE.create(), 90)
    queries = integers(rng, 8, WIDTH)
    seen = histories(held, queries)
    wanted, padded = expected(held, queries, 3, seen), jzch.ids(seen, pad_to=9)

    def search(queries, seen):
        return jzch.top_k(table, queries, 3, seen)

    def flat(found):
        return jax.tree.map(lambda array: array.reshape(8, 3), found)

    assert_finds(flat(search(queries.reshape(2, 4, -1), padded.reshape(2, 4, -1))), wanted)
    assert_finds(jax.vmap(search)(queries, padded), wanted)
    assert_finds(
        flat(jax.vmap(search)(queries.reshape(2, 4, -1), jzch.bags(seen).split(2))), wanted
    )
    mesh = LAYOUTS["4-set-mesh"].mesh
    each = jax.shard_map(search, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_finds(jax.jit(each)(queries, padded), wanted)
    assert jzch.top_k(table, queries, 0)[1].shape == (8, 0)
    assert jzch.top_k(table, queries[:0], 2)[0].shape == (0, 2)
    assert_finds(search(queries, padded[:, :0]), expected(held, queries, 3))


def test_scores_have_a_dense_tables_gradient(rng):
    keys, vectors, queries = sorted(random_keys(rng, 50)), normal(rng, 50, 4), normal(rng, 6, 4)
    table, slopes = jzch.insert(ONE.create(), jzch.ids(keys), vectors), normal(rng, 6, 5)
    _, (grad, of_queries) = jzch.value_and_grad(lambda p: jnp.sum(jzch.top_k(*p, 5)[0] * slopes))(
        (table, queries)
    )
    dense = jax.grad(lambda p: jnp.sum(jax.lax.top_k(p[1] @ p[0].T, 5)[0] * slopes))
    with jax.default_matmul_precision("highest"):
        of_vectors, wanted = dense((vectors, queries))
    assert_close(of_queries, wanted)
    trained, _ = apply(UNIT_SGD, table, UNIT_SGD.init(table), grad)
    assert_close(jzch.items(trained)[1], vectors - of_vectors)
    assert jzch.stats(trained).hits == 0


def test_a_search_beside_the_loss_trains_nothing_and_copies_no_table(rng):
    table, held = with_holes(rng, ONE.create(), 90)
    queries, ids = integers(rng, 2, WIDTH), jzch.ids([1, 2])

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table, state):
        def loss(table):
            return jzch.lookup(table, ids).sum(), jzch.top_k(table, queries, 3)

        (_, found), grad = jzch.value_and_grad(loss, has_aux=True)(table)
        return *apply(UNIT_SGD, table, state, grad), grad, found

    state = UNIT_SGD.init(table)
    assert jzch.check_in_place(step, table, state).ok
    *_, grad, found = step(table, state)
    assert jzch.items(grad)[0].tolist() == [1, 2]
    assert_finds(found, expected(held, queries, 3))


@pytest.mark.native
def test_a_loss_that_uses_only_the_ids_looks_up_no_vectors():
    def loss(params):
        _, ids = jzch.top_k(*params, 500)
        return jnp.sum(jzch.lookup(params[0], ids[:, -1], touch=False) * params[1])

    params = jzch.Table.create(1000, 128), np.ones((64, 128), np.float32)
    program = jax.jit(jzch.value_and_grad(loss)).lower(params).compile().as_text()
    assert "f32[64,128]" in program
    assert not re.search(r"f32\[(64,500|32000),128\]", program)


def test_a_pipelines_scores_are_those_of_the_current_queries(rng):
    table, _ = with_holes(rng, ONE.create(), 90)
    params = {"table": table, "queries": integers(rng, 2, WIDTH)}
    tx = jzch.optim.partition(jzch.optim.frozen(), optax.sgd(1.0))
    pipeline = jzch.pipeline.semi_sync(
        lambda params, _: jzch.top_k(params["table"], params["queries"], 3),
        lambda _, found, __: (found[0].sum(), found),
        tx,
        has_aux=True,
    )
    state, step = (params, tx.init(params), pipeline.init(params, ())), jax.jit(pipeline.step)
    for _ in range(2):
        queries = state[0]["queries"]
        *state, (_, (scores, ids)) = step(*state, ())
        assert_close(scores, (jzch.lookup(table, ids) * queries[:, None]).sum(-1))
    assert not np.array_equal(queries, params["queries"])


def test_bags_that_were_cut_give_nan_and_no_ids(rng):
    table, _ = with_holes(rng, ONE.create(), 90)

    @jax.jit
    def search(bags):
        return jzch.top_k(table, jnp.ones((1, WIDTH)), 2, bags.split(1, pad_to=1)[0])

    assert_finds(search(jzch.bags([[1, 2]])), (np.float32([[np.nan] * 2]), [[0, 0]]))


@each_backend
def test_memory_and_traffic_do_not_follow_the_rows(backend):
    def compiled(capacity):
        layout = LAYOUTS["4-set-mesh"]
        with layout.context(), _backend.use(backend):
            table = jax.eval_shape(lambda: layout.create(capacity))
            search = jax.jit(lambda table, queries: jzch.top_k(table, queries, 10))
            return search.lower(table, np.zeros((256, WIDTH), np.float32)).compile()

    program = compiled(40_000_000)
    assert program.memory_analysis().temp_size_in_bytes < 2**26
    lines = re.findall(r"= (.*) (?:all-\w+(?:-\w+)?|collective-permute)\(", program.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    assert {np.prod([*map(int, shape.split(","))]) for shape in shapes} == {4 * 256 * 10}
    if jax.default_backend() == "cpu":  # To sort whole blocks would take twenty times as long.
        sorted_shapes = re.findall(r"= \(?\w+\[256,(\d+)\].* sort\(", program.as_text())
        assert max(map(int, sorted_shapes)) == 4 * 10


def test_a_portable_search_exports_with_any_number_of_queries(rng):
    table, held = with_holes(rng, ONE.create(), 90)
    frozen = jzch.serving.freeze(table, "float32", portable=True)
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {WIDTH}"), np.float32)
    search = jax.jit(lambda table, queries: jzch.top_k(table, queries, 4))
    exported = jax.export.export(search, platforms=["cpu", "cuda", "tpu"])(frozen, like)
    queries = integers(rng, 5, WIDTH)
    found = jax.export.deserialize(exported.serialize()).call(frozen, queries)
    assert_finds(found, expected(held, queries, 4))


@pytest.mark.parametrize("backend", slow_except(["native"], ["native", "jax"]))
def test_a_tiered_table_is_refused(backend):
    table, ids, queries = ONE.create(eviction=None), jzch.ids([1]), np.ones((1, WIDTH), np.float32)
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, _ = tier.fetch(table, UNIT_SGD.init(table), ids)
        table = jzch.insert(table, ids, queries)
        for refused in (table, tier.read(table, ids)):
            with pytest.raises(ValueError, match="only the cache of a store"):
                jzch.top_k(refused, queries, 1)
        assert listed(jzch.top_k(jzch.serving.freeze(table, tier=tier), queries, 1)[1]) == [[1]]
    search = jax.jit(lambda table: jzch.top_k(table, queries, 1))
    table = without_mark(table)  # Then only the kernels can tell.
    with _backend.use(backend):
        if backend == "native" and jax.default_backend() == "cpu":
            with pytest.raises(KERNEL_ERRORS, match="only the cache of a store"):
                jax.block_until_ready(search(table))
        else:
            assert_finds(search(table), (np.float32([[np.nan]]), [[0]]))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((np.ones((2, 5)), 1), ValueError, r"shape \[\.\.\., 4\]"),
        ((jzch.ids([1, 2, 3, 4]), 1), TypeError, "jzch.lookup"),
        ((np.ones(4, complex), 1), TypeError, "real numbers"),
        ((np.ones(4), -1), ValueError, "k must be from 0"),
        ((np.ones((4, 4)), 2**30), ValueError, "k must be from 0"),
        ((np.ones(4), 1.5), TypeError, "whole number"),
        ((np.ones((2, 4)), 1, np.ones((2, 1), int)), TypeError, "jzch.ids"),
        ((np.ones((2, 4)), 1, jzch.ids([1, 2])), ValueError, r"ids\[:, None\]"),
        ((np.ones((2, 4)), 1, jzch.ids([[1]] * 3)), ValueError, "a row of ids for each"),
        ((np.ones((2, 4)), 1, jzch.bags([[1]])), ValueError, "one bag a query"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        jzch.top_k(ONE.create(), *arguments)
