"""`jzch.plan` evens out memory and ids, and `summary` reports what the arrays and batch show."""

import dataclasses
import math
import pickle
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.marks import slow_except
from support.plans import assert_lies_as_its_spec_says, shards_of_ids, split_over

import jzch
from jzch import Feature, TableConfig
from jzch._in_place import _hlo
from jzch._ops import _plan, _workload
from jzch._sharding import _costs, _planner

# The rows and the ids an example of MLPerf's DLRM-DCNv2.
LARGE = 40_000_000
ROWS = [LARGE, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, LARGE, 3067956, 405282, 10, 2209]
ROWS += [11938, 155, 4, 976, 14, LARGE, LARGE, LARGE, 590152, 12973, 108, 36]
LENGTHS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


def abstract(*shape, axes="x"):
    return NamedSharding(AbstractMesh(shape, ("x", "y")[: len(shape)]), P(axes))


def like_ids(*shape):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(shape, leaf.dtype), jzch.ids([1]))


def model(devices, rows=ROWS, lengths=LENGTHS, examples=6912):
    """The leading arguments of `jzch.plan`."""
    tables = {f"t{i:02}": TableConfig(n, 128) for i, n in enumerate(rows)}
    batch = {t: like_ids(examples * devices, n) for t, n in zip(tables, lengths, strict=True)}
    return tables, {name: Feature(name, "sum") for name in tables}, batch, abstract(devices)


def placements(tables):
    return {name: table.placement for name, table in tables.items()}


def summary(tables, features, batch, sharding, **options):
    return jzch.linen.EmbedCollection(tables, features, sharding=sharding, **options).summary(batch)


def figures(text):
    """What a summary says, with a number for each shard."""

    def number(word):
        return int(word.replace(",", ""))

    rows = re.findall(r"(?m)^(\d+)(?:-(\d+))? +([\d,]+) +([\d,]+) ", text)
    counts = [int(last or first) - int(first) + 1 for first, last, *_ in rows]
    used, ids = np.repeat([[*map(number, row[2:])] for row in rows], counts, axis=0).T
    allocated, traffic = map(number, re.findall(r"Each device \w+ ([\d,]+) bytes", text))
    return types.SimpleNamespace(used=used, ids=ids, allocated=allocated, traffic=traffic)


def score(tables, features, batch, sharding):
    collection = jzch.Collection(tables, features, sharding=sharding)
    shapes = collection._shapes_in(batch)
    stacks = _workload.stacks(tables, collection._specs.values(), shapes, None)
    costs = [_costs.stack_cost(stack, collection._devices) for stack in stacks]
    return _planner.score(stacks, costs, None)


@pytest.mark.parametrize(("dtype", "most"), [(None, 450e6), (jnp.bfloat16, 270e6)])
def test_mlperf_on_eight_devices(dtype, most):
    tables, *rest = model(8)
    text = summary(jzch.plan(tables, *rest, dtype=dtype), *rest, dtype=dtype)
    found = figures(text)
    assert found.traffic <= most
    assert found.ids.sum() == 8 * 6912 * sum(LENGTHS)
    assert found.ids.max() <= 1.3 * found.ids.mean()
    assert found.allocated <= 1.25 * found.used.mean()
    assert text.count("pooled at its shards") == 26


@pytest.mark.parametrize("devices", slow_except([2, 3, 64], [2, 3, 12, 64, 512]))
def test_a_plan_is_even_and_no_worse_than_row_wise(devices):
    tables, *rest = model(devices)
    planned = jzch.plan(tables, *rest)
    assert score(planned, *rest) <= score(tables, *rest)
    found = figures(summary(planned, *rest))
    assert found.traffic <= figures(summary(tables, *rest)).traffic
    assert found.allocated <= 1.3 * found.used.mean()
    assert found.ids.max() <= 1.6 * found.ids.mean()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_model_gets_a_plan_that_is_no_worse_than_row_wise(seed):
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.integers(1, 8, 9)
    tables = {str(i): TableConfig(n, rng.choice([8, 64])) for i, n in enumerate(sizes)}
    features = {f"f{i}": Feature(str(rng.integers(8)), [None, "sum"][i % 2]) for i in range(12)}
    batch = {name: like_ids(rng.choice([0, 100, 4096]), rng.integers(1, 50)) for name in features}
    rest = features, batch, abstract(int(rng.choice([2, 5, 6, 16])), int(rng.choice([1, 2])))
    assert score(jzch.plan(tables, *rest), *rest) <= score(tables, *rest)


def test_a_table_that_is_too_large_or_too_busy_is_split():
    def shards(rows, lengths):
        planned = jzch.plan(*model(8, rows, lengths))
        return [8 if each == "row_wise" else len(each) for each in placements(planned).values()]

    assert shards([10**6] * 8, [2] * 8) == [1] * 8
    assert shards([4 * 10**6, *[10**6] * 4], [2] * 5)[0] >= 4
    assert shards([10**6] * 16, [200, *[2] * 15])[0] >= 4


def test_tables_stay_within_hosts_and_the_hosts_are_even():
    tables, *rest = model(12, [10**6] * 4 + [10**5] * 12, [20] * 4 + [1] * 12)
    planned = jzch.plan(tables, *rest, devices_per_host=3)
    for each in placements(planned).values():
        assert each[0] // 3 == each[-1] // 3
    found = figures(summary(planned, *rest))
    for loads in (found.ids, found.used):
        hosts = loads.reshape(4, 3).sum(axis=1)
        assert hosts.max() <= 1.05 * hosts.mean()


def test_the_order_of_a_dict_does_not_matter():
    *dicts, sharding = model(8)
    backward = jzch.plan(*(dict(reversed(each.items())) for each in dicts), sharding)
    assert backward == jzch.plan(*dicts, sharding)
    assert list(backward) == list(reversed(dicts[0]))


def test_a_user_s_placement_is_kept_and_a_planned_one_is_planned_again():
    tables, *rest = model(8)
    given = {"t01": range(1, 4), "t02": "table_wise"}
    tables |= {name: dataclasses.replace(tables[name], placement=p) for name, p in given.items()}
    planned = jzch.plan(tables, *rest)
    assert placements(planned).items() >= given.items()
    smaller = model(4)[1:]
    assert jzch.plan(planned, *smaller) == jzch.plan(tables, *smaller)
    pinned = dataclasses.replace(planned["t03"], placement=range(3))
    assert jzch.plan(planned | {"t03": pinned}, *rest)["t03"] == pinned


def test_a_plan_fits_the_memory_or_says_that_none_does():
    tables, *rest = model(8)
    free, tight = (figures(summary(each, *rest)) for each in (jzch.plan(tables, *rest), tables))
    assert tight.allocated < free.allocated
    fitted = jzch.plan(tables, *rest, memory=free.allocated - 1)
    assert figures(summary(fitted, *rest)).allocated < free.allocated
    with pytest.raises(
        ValueError, match=rf"do not fit.* {tight.allocated:,} bytes .* more devices"
    ):
        jzch.plan(tables, *rest, memory=tight.allocated - 1)


def test_an_accelerator_s_memory_is_the_default_limit(monkeypatch):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 10**9})
    monkeypatch.setattr(_plan.jax, "local_devices", lambda: [device])
    with pytest.raises(ValueError, match="a device has 1,000,000,000"):
        jzch.plan(*model(1)[:3], None)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "tables must be a dict", {"tables": [TableConfig(10, 4)]}),
        (ValueError, "must be a table's name", {"features": {"a": "b"}}),
        (ValueError, r"keys among \['a'\].* \['b'\]", {"batch": {"b": like_ids(8)}}),
        (ValueError, "takes a dict .* NoneType", {"batch": None}),
        (TypeError, "'a' needs ids made by jzch.ids", {"batch": {"a": np.arange(8)}}),
        (ValueError, "must be a NamedSharding", {"sharding": abstract(2).mesh}),
        (ValueError, "does not divide", {"devices_per_host": 3}),
        (ValueError, "dtype must be a floating type", {"dtype": jnp.int32}),
        (TypeError, "memory must be a whole number", {"memory": "80GB"}),
        (ValueError, "memory must be from 1", {"memory": 0}),
        (ValueError, "only 4 shards", {"tables": {"a": TableConfig(9, 4, placement=range(5))}}),
    ],
)
def test_bad_input_is_refused(error, message, change):
    arguments = {"tables": {"a": TableConfig(10, 4)}, "features": None}
    arguments |= {"batch": {"a": like_ids(8)}, "sharding": abstract(4)}
    with pytest.raises(error, match=message):
        jzch.plan(**arguments | change)


BUFFER = math.ceil(1.125 * 100 + 5 * 10)  # For 400 ids on a device, and 4 shards.
BAGS = jzch.bags(np.arange(1600), [4] * 400)
WEIGHTED = jzch.bags(np.arange(1600), [4] * 400, weights=np.ones(1600))


@pytest.mark.parametrize(
    ("ids", "combiner", "sharding", "dtype", "from_each_shard"),
    [
        (like_ids(400, 4), "sum", abstract(4), None, 400 * 12 + 2 * 100 * 32),
        (like_ids(398, 4), "sum", abstract(4), jnp.bfloat16, 400 * 12 + 2 * 100 * 16),
        (BAGS, None, abstract(4), None, 400 * 16 + 2 * 100 * 32),
        (WEIGHTED, None, abstract(4), None, 400 * 20 + 2 * 100 * 32),
        (like_ids(800, 4), "sum", abstract(4, 2), None, 3 * 400 * 12 + 4 * 100 * 32),
        (like_ids(400, 4), None, abstract(4), None, 2 * BUFFER * (12 + 32)),
        (like_ids(1600), None, abstract(4), jnp.bfloat16, 2 * BUFFER * (12 + 16)),
        (like_ids(400, 4), "sum", abstract(2, 2, axes=("y", "x")), None, 2 * BUFFER * (12 + 32)),
        (like_ids(400, 4), "sum", None, None, 0),
    ],
    ids=["pooled", "bf16", "jagged", "weights", "replicas", "sequence", "short", "order", "alone"],
)
def test_the_traffic_of_one_feature(ids, combiner, sharding, dtype, from_each_shard):
    tables, features = {"a": TableConfig(10_000, 8)}, {"a": Feature("a", combiner)}
    text = summary(tables, features, {"a": ids}, sharding, dtype=dtype)
    assert figures(text).traffic == 4 * from_each_shard


def test_a_sequence_on_one_shard_takes_more_rounds():
    tables = {"a": TableConfig(10_000, 8, placement=range(1))}
    text = summary(tables, None, {"a": like_ids(400, 4)}, abstract(4))
    assert f"a vector for each id, in {math.ceil(400 / BUFFER)} rounds" in text
    assert figures(text).ids.tolist() == [1600, 0, 0, 0]


TABLES = {
    "item": TableConfig(40_000, 4),
    "shop": TableConfig(9_000, 4),
    "tag": TableConfig(9_000, 4),
    "unused": TableConfig(5_000, 4),
    "user": TableConfig(20_000, 6),
}
FEATURES = {"history": Feature("item", "mean"), "target": "item", "tags": "tag"}
FEATURES |= {"shop": Feature("shop", "sum"), "user": "user"}


def columns(seed, examples):
    rng = np.random.default_rng(seed)
    shapes = {"history": (examples, 10), "tags": (examples, 3)}
    own = {name: rng.integers(2**40, size=shapes.get(name, examples)) for name in FEATURES}
    return own | {"tags": own["tags"].tolist()}


def build(tables, devices):
    return jzch.nnx.EmbedCollection(
        tables, FEATURES, sharding=split_over(devices), rngs=nnx.Rngs(0)
    )


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_the_summary_has_the_real_bytes_and_ids(devices):
    keys = columns(0, 4800)
    batch = jzch.batch(keys, pad_to={"tags": 3 * 4800})
    embed = build(jzch.plan(TABLES, FEATURES, batch, split_over(devices)), devices)
    found, ids = figures(embed.summary()), np.zeros(devices)
    for name, feature in FEATURES.items():
        table = embed.table(getattr(feature, "table", feature))
        ids += np.bincount(shards_of_ids(table, np.ravel(keys[name]), devices), minlength=devices)
    np.testing.assert_allclose(found.ids, ids, rtol=0.04)
    assert ids.max() <= 1.3 * ids.mean()
    arrays = jax.tree.leaves(nnx.state(embed))
    assert found.allocated == sum(array.addressable_data(0).nbytes for array in arrays)


def test_only_the_shapes_of_a_batch_count():
    batch = jzch.batch(columns(0, 48))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), batch)
    as_dict = {**batch, "shop": batch["shop"][:, None]}
    plans = [jzch.plan(TABLES, FEATURES, each, abstract(8)) for each in (batch, shapes, as_dict)]
    assert plans[0] == plans[1] == plans[2] != TABLES
    assert len({summary(each, FEATURES, None, abstract(8)) for each in plans}) == 1


def test_planned_tables_remember_their_batch_and_others_ask_for_one():
    rest = FEATURES, jzch.batch(columns(0, 48)), abstract(8)
    planned = jzch.plan(TABLES, *rest)
    bare = {name: dataclasses.replace(table) for name, table in planned.items()}
    assert (bare, repr(bare)) == (planned, repr(planned))
    for tables in (planned, pickle.loads(pickle.dumps(planned))):
        assert summary(tables, FEATURES, None, abstract(8)) == summary(bare, *rest)
    for tables, features in ((bare, FEATURES), (planned, None)):
        text = summary(tables, features, None, abstract(8))
        assert "summary(batch)" in text
        assert "receives" not in text


@nnx.jit
def step(embed, optimizer, batch):
    def loss(embed):
        return jnp.sum((embed(batch, concatenate=True) - 1) ** 2)

    value, grads = jzch.nnx.value_and_grad(loss)(embed)
    optimizer.update(embed, grads)
    return value


@pytest.mark.parametrize("planned", slow_except([True], [True, False]))
def test_the_summary_has_the_traffic_of_the_compiled_step(planned):
    batch, split = jzch.batch(columns(0, 4800), pad_to={"tags": 3 * 4800}), split_over(8)
    embed = build(jzch.plan(TABLES, FEATURES, batch, split) if planned else TABLES, 8)
    optimizer = nnx.Optimizer(embed, jzch.optim.partition(jzch.optim.sgd(0.1)), wrt=nnx.Param)
    text = step.lower(embed, optimizer, jax.device_put(batch, split)).compile().as_text()
    received = sum(
        shape.nbytes * (8 if instruction.opcode == "reduce-scatter" else 1)
        for computation in _hlo.parse(text).computations.values()
        for instruction in computation.instructions.values()
        if instruction.opcode in ("all-to-all", "all-gather", "reduce-scatter")
        for shape in instruction.shapes
    )
    assert figures(embed.summary(batch)).traffic == pytest.approx(received, rel=0.01)


@pytest.mark.parametrize("devices", slow_except([(2, 3)], [(2, 3), (8, 2), (3, None)]), ids=str)
def test_a_checkpoint_restores_under_another_plan(devices, tmp_path, uncached):
    def start(count):
        embed = build(jzch.plan(TABLES, FEATURES, batch, split_over(count)), count)
        tx = jzch.optim.partition(jzch.optim.rowwise_adagrad(0.1))
        return embed, nnx.Optimizer(embed, tx, wrt=nnx.Param)

    def assert_same_items(tolerance):
        for name in TABLES:
            (ids, vectors), own = (jzch.items(run[0].table(name)) for run in (old, new))
            assert np.array_equal(own[0], ids)
            np.testing.assert_allclose(own[1], vectors, atol=tolerance, rtol=0)

    batch = jzch.batch(columns(0, 24))
    old, new = map(start, devices)
    step(*old, batch)
    jzch.checkpoint.save(tmp_path, nnx.state(old))
    nnx.update(new, jzch.checkpoint.restore(tmp_path, nnx.state(new)))
    assert_same_items(0)
    assert len(jzch.items(new[0].table("item"))[0]) == 24 * 11
    for name in TABLES:
        assert_lies_as_its_spec_says(new[0].table(name))
    assert float(step(*new, batch)) == pytest.approx(float(step(*old, batch)), rel=1e-5)
    assert_same_items(1e-5)
