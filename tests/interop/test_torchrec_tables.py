"""Imported tables give what TorchRec gave, and go on as it did. See data/torchrec/README.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import apply, assert_close, assert_same_bits, held, normal, train
from support.invariants import HEAD, check_invariants
from support.meshes import LAYOUTS, each_layout
from support.torchrec_states import (
    BAGS,
    NAMES,
    WIDTH,
    assert_holds,
    entry,
    hashed,
    key_of,
    key_value,
    recorded,
    sorted_ids,
    whole_rows,
    with_optimizer,
)

import jzch
from jzch.interop import from_torchrec

TX = jzch.optim.rowwise_adagrad(0.1, eps=1e-3)
RUNS = pytest.mark.parametrize("run", ["one_rank", "two_ranks"])


def scores(table, keys):
    """Each id's stamp and count, and the table's clock."""
    slots = np.asarray(table.slots).reshape(-1, 4)[jzch.locate(table, jzch.ids(keys))]
    (clock,) = set(np.asarray(table.heads)[:, HEAD["clock"]].tolist())
    return slots[:, 2].tolist(), (slots[:, 3] % 2**29 // 64).tolist(), clock


def steps(name):
    """Those that the two ranks took after they saved. TorchRec averages the ranks' gradients."""
    outputs = recorded("two_ranks_outputs")
    values, slopes = outputs[f"{name}/step_values"].reshape(3, -1), outputs[f"{name}/step_slopes"]
    lengths = np.tile(outputs["lengths"], 2)
    batches = [jzch.bags(each, lengths) if name in BAGS else jzch.ids(each) for each in values]
    return list(zip(batches, slopes.reshape(3, -1, WIDTH) / 2, strict=True))


def replay(name, table, state):
    for batch, slopes in steps(name):
        table, state = train(TX, table, state, batch, slopes)
    return table, state


def assert_trained(name, table):
    outputs = recorded("two_ranks_outputs")
    assert_close(jzch.lookup(table, jzch.ids(outputs[f"{name}/ids"])), outputs[f"{name}/trained"])


@RUNS
def test_every_held_id_gives_torchrecs_output(run):
    outputs, tables = recorded(f"{run}_outputs"), from_torchrec(recorded(run), NAMES)
    assert list(tables) == NAMES
    for name, table in tables.items():
        check_invariants(table)
        assert_holds(table, outputs[f"{name}/ids"], outputs[f"{name}/vectors"])
        values = outputs[f"{name}/values"]
        batch = jzch.bags(values, outputs["lengths"]) if name in BAGS else jzch.ids(values)
        assert_close(jzch.lookup(table, batch), outputs[f"{name}/output"], 1e-6)


@pytest.mark.parametrize("version", ["0.5.0", "0.8.0"])
def test_an_early_version_whose_weight_has_rows_for_hashed_ids_too(version):
    state = recorded(f"early_{version}")
    table = from_torchrec(state)["early"]
    assert_holds(table, state["ids"], state["vectors"])
    stamps, counts, clock = scores(table, state["ids"])
    assert clock == (5 if version == "0.8.0" else max(*counts, *stamps))  # 0.5.0 saves no step.


def test_one_more_id_than_mappings():
    state = sorted_ids([3, 9, 2**63 - 1], [1, 0], np.eye(2, WIDTH, dtype=np.float32))
    assert_holds(from_torchrec(state)["t"], [9, 3], np.eye(2, WIDTH, dtype=np.float32))


def test_a_nested_state_and_a_list_of_parts():
    flat, outputs, nested = recorded("two_ranks"), recorded("two_ranks_outputs"), {}
    for key, value in flat.items():
        first, rest = key.split(".", 1)
        nested.setdefault(first, {"epoch": 3, 0: None})[rest] = value
    for source in (nested, [{"model": nested["model"]}, {"optimizer": nested["optimizer"]}]):
        tables = from_torchrec(source)
        assert sorted(tables) == sorted(NAMES)
        assert_holds(tables["lru"], outputs["lru/ids"], outputs["lru/vectors"])


@RUNS
def test_counts_times_and_the_clock(run):
    state, tables = recorded(run), from_torchrec(recorded(run), NAMES)
    for name in ("lfu", "lru", "distance"):
        keys = entry(state, name, "_mch_sorted_raw_ids")
        real = keys != 2**63 - 1
        counts, stamps = np.zeros(len(keys)), np.full(len(keys), 12)
        if name != "lru":
            counts = entry(state, name, "_mch_counts")
        if name != "lfu":
            stamps = entry(state, name, "_mch_last_access_iter")
        assert scores(tables[name], keys[real]) == (
            stamps[real].tolist(),
            counts[real].tolist(),
            12,
        )
        assert tables[name].eviction == (jzch.evict.lru() if name == "lru" else jzch.evict.lfu())

    keys = entry(state, "hashed", "_hash_zch_identities")[:, 0]
    hours = entry(state, "hashed", "_hash_zch_metadata")[keys != -1, 0]
    stamps, _, clock = scores(tables["hashed"], keys[keys != -1])
    assert (stamps, clock) == ((hours - hours.min() + 1).tolist(), np.ptp(hours) + 1)


def test_pruning_sees_the_scores_and_a_huge_count_stays_the_highest(rng):
    more = {"_mch_counts": [1, 2**40, 5], "_mch_last_access_iter": [99, 10, 95]}
    state = sorted_ids(
        [1, 2, 3], [0, 1, 2], normal(rng, 3, WIDTH), _current_iter_tensor=[100], **more
    )
    table = from_torchrec(state)["t"]
    assert held(jzch.prune(table, min_touches=8e6)) == {2}
    assert held(jzch.prune(table, idle=6)) == {1, 3}


def test_frequency_goes_on_from_torchrecs_counts(rng):
    more = {"_mch_counts": [3, 40, 2**40], "_current_iter_tensor": [12]}
    state, keys = sorted_ids([1, 2, 3], [0, 1, 2], normal(rng, 3, WIDTH), **more), [1, 2, 3, 4]
    empty, tx = jzch.Table.create(32, WIDTH), jzch.optim.sgd(0.1)
    tables, opt_state = from_torchrec(state, {"t": empty}, opt_state=tx.init(empty))
    np.testing.assert_allclose(jzch.frequency(tables["t"], jzch.ids(keys)), [3 / 12, 1, 1, 0])
    table, _ = train(tx, tables["t"], opt_state, jzch.ids(keys), normal(rng, 4, WIDTH))
    expected = [4 / 13, 1, 1, 1 / 13]
    np.testing.assert_allclose(jzch.frequency(table, jzch.ids(keys)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_training_goes_on_as_torchrecs_did(name):
    empty = jzch.Table.create(32, WIDTH)
    tables, state = from_torchrec(recorded("two_ranks"), {name: empty}, opt_state=TX.init(empty))
    assert_trained(name, replay(name, tables[name], state)[0])


def test_without_its_state_a_row_starts_adagrad_again():
    table = from_torchrec(recorded("two_ranks"), {"lfu": jzch.Table.create(32, WIDTH)})["lfu"]
    keys, before = jzch.items(table)
    table, _ = train(TX, table, TX.init(table), jzch.ids(keys), np.ones_like(before))
    assert_close(jzch.items(table)[1], before - 0.1 / (1 + 1e-3))


@each_layout("4-set-mesh", "2x4-replicas", "2x4-explicit-both-axes", quick=["4-set-mesh"])
def test_on_a_mesh(layout):
    outputs = recorded("two_ranks_outputs")
    with layout.context():
        empty = layout.create()
        shardings = [array.sharding for array in jax.tree.leaves(empty)]
        source, state = recorded("two_ranks"), TX.init(empty)
        tables, state = from_torchrec(source, {"distance": empty}, opt_state=state)
        table = tables["distance"]
        assert [array.sharding for array in jax.tree.leaves(table)] == shardings
        check_invariants(table)
        assert_holds(table, outputs["distance/ids"], outputs["distance/vectors"])
        assert_trained("distance", replay("distance", table, state)[0])


def test_an_nnx_collection_keeps_its_other_tables_and_trains_on():
    names = ["lfu", "hashed"]
    configs = {name: jzch.TableConfig(32, WIDTH) for name in [*names, "own"]}
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    ones = np.ones((1, WIDTH), np.float32)
    model.set_table("own", jzch.insert(model.table("own"), jzch.ids([7]), ones))
    optimizer = nnx.Optimizer(model, jzch.optim.partition(TX), wrt=nnx.Param)

    empty = {name: model.table(name) for name in names}
    tables, optimizer.opt_state = from_torchrec(
        recorded("two_ranks"), empty, opt_state=optimizer.opt_state
    )
    for name, table in tables.items():
        model.set_table(name, table)

    @nnx.jit
    def step(model, optimizer, bags, slopes):
        def loss(model):
            return sum(jnp.sum(found * slopes[name]) for name, found in model(bags).items())

        optimizer.update(model, jzch.nnx.value_and_grad(loss)(model)[1])

    for i in range(3):
        bags, slopes = ({name: steps(name)[i][part] for name in names} for part in (0, 1))
        step(model, optimizer, bags, slopes)
    for name in names:
        assert_trained(name, model.table(name))
    assert_holds(model.table("own"), [7], ones)


@pytest.mark.slow
def test_linen_modules_on_a_mesh():
    outputs, state = recorded("two_ranks_outputs"), recorded("two_ranks")
    sharding = jax.NamedSharding(LAYOUTS["4-set-mesh"].mesh, jax.P("x"))
    keys = {name: jzch.ids(outputs[f"{name}/ids"]) for name in ("lru", "ranged")}

    embed = jzch.linen.Embed(64, WIDTH, sharding=sharding)
    params = embed.init(jax.random.key(0), keys["lru"])["params"]
    structure = jax.tree.structure(params)
    params["table"] = from_torchrec(state, {"lru": params["table"]})["lru"]
    assert jax.tree.structure(params) == structure
    assert np.array_equal(embed.apply({"params": params}, keys["lru"]), outputs["lru/vectors"])

    configs = {name: jzch.TableConfig(64, WIDTH, placement="table_wise") for name in keys}
    both = jzch.linen.EmbedCollection(configs, sharding=sharding)
    params = both.init(jax.random.key(0), keys)["params"]
    for name, table in from_torchrec(state, {n: both.table(params, n) for n in keys}).items():
        params = both.with_table(params, name, table)
    for name, found in both.apply({"params": params}, keys).items():
        assert np.array_equal(found, outputs[f"{name}/vectors"])


def test_tables_with_different_optimizers():
    params = {name: jzch.Table.create(32, WIDTH, seed=i) for i, name in enumerate(["lfu", "lru"])}
    offloaded = jzch.optim.rowwise_adagrad(0.1, eps=1e-3, offload=True)
    tx = jzch.optim.partition({"lfu": offloaded, "lru": jzch.optim.sgd(0.1)})
    params, state = from_torchrec(recorded("two_ranks"), params, opt_state=tx.init(params))
    for bags, slopes in steps("lfu"):
        grads = {n: jzch.lookup_grad(t, bags, slopes) for n, t in params.items()}
        params, state = apply(tx, params, state, grads)
    assert_trained("lfu", params["lfu"])


@pytest.mark.slow
def test_it_checkpoints_resizes_and_freezes(tmp_path):
    outputs, empty = recorded("two_ranks_outputs"), jzch.Table.create(32, WIDTH)
    tables, state = from_torchrec(recorded("two_ranks"), {"lfu": empty}, opt_state=TX.init(empty))
    frozen = jzch.serving.freeze(tables["lfu"], "float32")
    assert_holds(frozen, outputs["lfu/ids"], outputs["lfu/vectors"])

    jzch.checkpoint.save(tmp_path / "saved", (tables["lfu"], state))
    like = jzch.Table.create(100, WIDTH)
    table, state = jzch.checkpoint.restore(tmp_path / "saved", (like, TX.init(like)))
    assert scores(table, outputs["lfu/ids"]) == scores(tables["lfu"], outputs["lfu/ids"])
    assert_trained("lfu", replay("lfu", *jzch.resize(table, 32, state))[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_every_bit_of_a_vector_is_kept_across_blocks(dtype, rng, monkeypatch):
    monkeypatch.setattr("jzch._ops._stream.BLOCK_BYTES", 4096)
    weight = normal(rng, 1000, WIDTH).astype(dtype)
    tiny = jnp.finfo(dtype).smallest_subnormal
    weight[:100] = np.array([-0.0, jnp.finfo(dtype).max, tiny, -tiny]).astype(dtype)
    keys = np.sort(rng.integers(-(2**63), 2**63 - 1, 1000))
    keys[700:], rows = 2**63 - 1, rng.permutation(1000)
    table = from_torchrec(sorted_ids(keys, rows, weight))["t"]
    assert (table.capacity, table.dtype) == (1000, np.float32 if dtype == np.float16 else dtype)
    assert_holds(table, keys[:700], weight[rows[:700]].astype(table.dtype))


def test_a_bfloat16_table_rounds_to_the_nearest():
    outputs, empty = recorded("one_rank_outputs"), jzch.Table.create(32, WIDTH, jnp.bfloat16)
    table = from_torchrec(recorded("one_rank"), {"lru": empty})["lru"]
    assert_holds(table, outputs["lru/ids"], outputs["lru/vectors"].astype(jnp.bfloat16))


def test_tables_with_no_ids(rng):
    untrained = sorted_ids([2**63 - 1] * 32, range(32), normal(rng, 32, WIDTH))
    for state in (untrained, key_value([], normal(rng, 0, WIDTH))):
        assert held(from_torchrec(state)["t"]) == set()


def test_a_key_value_table(rng):
    keys, vectors = [0, 5, 2**50, 2**63 - 1], normal(rng, 4, 12)
    assert_holds(from_torchrec(key_value(keys, vectors))["t"], keys, vectors)


@pytest.mark.parametrize(
    ("dtype", "after", "offset"), [(np.float32, 4, 0), (np.float16, 4, 0), (np.float32, 0, 1000)]
)
def test_whole_rows_need_a_table_that_gives_their_width(dtype, after, offset, rng):
    keys, vectors = np.array([0, 5, 2**50]), normal(rng, 3, WIDTH).astype(dtype)
    state = whole_rows(keys, vectors, np.ones((3, after), dtype), offset)
    for tables in (None, {"t": jzch.Table.create(32, 3)}):
        with pytest.raises(ValueError, match=r"'t' cannot be imported: its weight has whole rows"):
            from_torchrec(state, tables)
    table = from_torchrec(state, {"t": jzch.Table.create(32, WIDTH)})["t"]
    assert_holds(table, keys, vectors.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("has_headers", [True, False])
def test_adagrads_sums_carry_over_in_the_dtype_of_the_weights(dtype, has_headers, rng):
    keys, vectors = [0, 5, 2**50], normal(rng, 3, WIDTH).astype(dtype)
    if has_headers:  # The bytes of a float32, whose halves would read as NaN and as negative.
        squares = np.uint32([[0x3E80FFFF], [0x40808001], [0]]).view(np.float32)
        saved = squares.view(dtype)
        state = whole_rows(keys, vectors, np.pad(saved, [(0, 0), (0, 4 - saved.shape[1])]))
    else:
        squares = np.float32([[0.25], [4], [0]])
        state, saved = key_value(keys, vectors), squares[:, 0].astype(dtype)
    empty, ids = jzch.Table.create(32, WIDTH), jzch.ids(keys)
    source = with_optimizer(state, momentum1=saved)
    tables, opt_state = from_torchrec(source, {"t": empty}, opt_state=TX.init(empty))
    table, _ = train(TX, tables["t"], opt_state, ids, np.ones((3, WIDTH), np.float32))
    expected = vectors.astype(np.float32) - 0.1 / (np.sqrt(squares + 1) + 1e-3)
    assert_close(jzch.lookup(table, ids), expected)


@pytest.mark.parametrize("latest", [1, 2, 3])
def test_an_id_in_several_rows_gets_the_one_that_was_used_last(latest, rng):
    weight, hours = normal(rng, 5, WIDTH), np.array([500, 502, 502, 502, 501])
    hours[latest] = 509
    state = hashed([11, 7, 7, 7, 12], weight, 1, hours)
    source = with_optimizer(state, momentum1=np.float32(hours))
    empty, ids = jzch.Table.create(32, WIDTH), jzch.ids([7])
    tables, opt_state = from_torchrec(source, {"t": empty}, opt_state=TX.init(empty))
    assert_holds(tables["t"], [11, 7, 12], weight[[0, latest, 4]])
    assert scores(tables["t"], [11, 7, 12])[0] == [1, 10, 2]
    table, _ = train(TX, tables["t"], opt_state, ids, np.ones((1, WIDTH), np.float32))
    assert_close(jzch.lookup(table, ids)[0], weight[latest] - 0.1 / (np.sqrt(510) + 1e-3))


@RUNS
@pytest.mark.parametrize("has_hours", [True, False])
def test_among_copies_of_one_hour_an_id_gets_the_one_that_torchrec_reads(run, has_hours):
    """TorchRec found each id before any empty row, so a copy in such a row comes later."""
    state, outputs = recorded(run), recorded(f"{run}_outputs")
    identities = entry(state, "hashed", "_hash_zch_identities")
    hours, before = entry(state, "hashed", "_hash_zch_metadata"), identities.copy()
    if not has_hours:
        del state[key_of(state, "hashed", "_hash_zch_metadata")]
    for place in range(8):
        for row in np.flatnonzero(before == -1):
            source = row // 8 * 8 + place
            identities[row], hours[row] = before[source], hours[source]
        table = from_torchrec(state, ["hashed"])["hashed"]
        assert_holds(table, outputs["hashed/ids"], outputs["hashed/vectors"])


@pytest.mark.parametrize(
    ("keys", "buckets"),
    [
        ([41, 2, 33, 4, 5, 6, 71, 60], 2),  # By range.
        ([41, -1, 71, 60, 99, 50, -1, 88], 2),
        ([20, 3, 30, 49, -1, 26, 41, 25], 4),  # The last two buckets have no ids, or no rows.
        ([9, 70, 40, 66, 35, 99, 80, -1], 3),
        ([8, -4, 2, 0, 6, 4, 7, -3], 2),  # By remainder.
    ],
)
def test_buckets_of_different_sizes(keys, buckets, rng):
    weight, used = normal(rng, 8, WIDTH), np.array(keys) != -1
    table = from_torchrec(hashed(keys, weight, buckets))["t"]
    assert_holds(table, np.array(keys)[used], weight[used])


def test_a_row_with_no_id_may_hold_anything(rng):
    weight, empty = normal(rng, 3, WIDTH), jzch.Table.create(32, WIDTH)
    weight[1] = np.nan
    source = with_optimizer(hashed([4, -1, 9], weight, 1), momentum1=np.float32([1, np.inf, 1]))
    tables, _ = from_torchrec(source, {"t": empty}, opt_state=TX.init(empty))
    assert_holds(tables["t"], [4, 9], weight[[0, 2]])


def test_namesakes_are_chosen_by_path_and_get_their_own_state(rng):
    weights = {tower: normal(rng, 2, WIDTH) for tower in ("user", "old.user")}
    state = {tower: sorted_ids([1, 2], [0, 1], weight) for tower, weight in weights.items()}
    with pytest.raises(ValueError, match=r"named 't'.*tables=\['old.user.t', 'user.t'\]"):
        from_torchrec(state)
    with pytest.raises(ValueError, match="Several tables are named 't'"):
        from_torchrec(state, ["t"])

    squares = {"user": np.float32([3, 8]), "old.user": np.float32([15, 24])}
    key = "{}._embedding_module.embedding_bags.t.weight"
    state["state"] = {key.format(tower): {"t.momentum1": s} for tower, s in squares.items()}
    params = {f"{tower}.t": jzch.Table.create(32, WIDTH, seed=len(tower)) for tower in weights}
    params, opt_state = from_torchrec(state, params, opt_state=TX.init(params))
    keys, ones = jzch.ids([1, 2]), np.ones((2, WIDTH), np.float32)
    grads = {name: jzch.lookup_grad(table, keys, ones) for name, table in params.items()}
    params, _ = apply(TX, params, opt_state, grads)
    for tower, weight in weights.items():
        step = 0.1 / (np.sqrt(squares[tower][:, None] + 1) + 1e-3)
        assert_close(jzch.lookup(params[f"{tower}.t"], keys), weight - step)


def test_the_source_is_left_as_it_was():
    state = {key: value.copy() for key, value in recorded("two_ranks").items()}
    empty = jzch.Table.create(32, WIDTH)
    from_torchrec(state, {"distance": empty}, opt_state=TX.init(empty))
    assert_same_bits(state, recorded("two_ranks"))
