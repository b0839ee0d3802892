"""What only a GPU shows: its compiled programs, command buffers, large sizes and scheduling.

`make gpu-check` runs these. Its rehearsal runs them small on the CPU, to test the tests.
`make cuda` runs those marked `compiles`, for an H100 that is only described.
"""

import functools
import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deviceless.programs import DEVICELESS, abstract_arguments, compile_step
from support.harness import (
    OFFLOADED,
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    assert_close,
    assert_same_bits,
    normal,
    snapshot,
)
from support.invariants import check_invariants

import jzch

ON_GPU = jax.default_backend() == "gpu"
REHEARSAL = bool(os.environ.get("JZCH_REHEARSE_ON_CPU"))
LARGE = 2**20 if ON_GPU else 2**12
CAPTURED = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
UNCAPTURED = {"xla_gpu_enable_command_buffer": ""}

VOCABULARY = 1000
IDS = jzch.ids(np.arange(512).reshape(4, 16, 8))

pytestmark = pytest.mark.skipif(not (ON_GPU or REHEARSAL or DEVICELESS), reason="needs a GPU")
reads_thunks = pytest.mark.skipif(not (ON_GPU or DEVICELESS), reason="needs a GPU")


def step(tx, table, state, batch, cotangent):
    """A step whose arithmetic is all in the kernels, so that XLA's fusions cannot change a bit."""
    pooled = jzch.lookup(table, batch, dtype=jnp.float32)
    return *apply(tx, table, state, jzch.lookup_grad(table, batch, cotangent)), pooled


def jitted(function, tx, **options):
    return jax.jit(functools.partial(function, tx), donate_argnums=(0, 1), **options)


def skewed(rng, size):
    """Zipf ids, with a quarter replaced by one hot id and a few missing."""
    keys = rng.zipf(1.05, size)
    keys[rng.random(size) < 0.25] = 2**40
    return np.ma.masked_array(keys, rng.random(size) < 0.01)


def run(
    rule,
    features,
    size,
    bag=1,
    dtype=jnp.float32,
    steps=3,
    offload=False,
    memory="device",
    **options,
):
    """Trains on seeded batches until the table evicts, and returns all the results."""
    rng, tx = np.random.default_rng(0), (OFFLOADED if offload else OPTIMIZERS)[rule]
    table = jzch.Table.create(size // 2, features, dtype=dtype, memory=memory)
    state, train, outputs = tx.init(table), jitted(step, tx, **options), []
    for _ in range(steps):
        keys = skewed(rng, size)
        batch = jzch.ids(keys) if bag == 1 else jzch.bags(keys, np.full(size // bag, bag))
        table, state, pooled = train(table, state, batch, normal(rng, size // bag, features))
        outputs.append(pooled)
    assert jzch.stats(table).evicted > 0
    assert table.weights.devices() == jnp.zeros(()).devices()
    check_invariants(table)
    return snapshot(table, state) | {"outputs": outputs}


def differentiated(tx, table, state, batch):
    def loss(table):
        return jnp.sin(jzch.lookup(table, batch, combiner="mean")).sum()

    value, grad = jzch.value_and_grad(loss)(table)
    return *apply(tx, table, state, grad), value


def scanned(tx, table, state, batch):
    def body(carry, ids):
        *carry, value = differentiated(tx, *carry, ids)
        return tuple(carry), value

    return jax.lax.scan(body, (table, state), batch)


def two_stage(tx, table, state, batch):
    """Nothing but the token orders this update after its lookup."""
    return step(tx, table, state, batch, jnp.ones((*batch.shape, table.features)))


def scanned_steps(tx, table, state, batches, cotangents):
    """The kernels read slices of the inputs and write slices of the outputs directly."""

    def body(carry, inputs):
        *carry, pooled = step(tx, *carry, *inputs)
        return tuple(carry), pooled

    return jax.lax.scan(body, (table, state), (batches, cotangents))


def stacked_inputs(size, features):
    rng = np.random.default_rng(0)
    return jzch.ids(skewed(rng, 5 * size).reshape(5, size)), normal(rng, 5, size, features)


@pytest.mark.compiles
@pytest.mark.parametrize("function", [differentiated, scanned, two_stage])
@pytest.mark.parametrize("rule", ["sgd", "rowwise_adagrad", "adam"])
def test_a_donated_step_is_in_place(rule, function):
    tx = OPTIMIZERS[rule]
    train, arguments = jitted(function, tx), abstract_arguments(tx, IDS)
    report = jzch.check_in_place(train, *arguments)
    assert report, report
    memory = train.lower(*arguments).compile().memory_analysis()
    new = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert new < 4 * arguments[0].rows  # the smallest array that has an entry for each row


@pytest.mark.compiles
def test_a_step_without_donation_is_reported():
    tx = OPTIMIZERS["sgd"]
    train = jax.jit(functools.partial(differentiated, tx))
    assert not jzch.check_in_place(train, *abstract_arguments(tx, IDS))


@pytest.mark.compiles
@reads_thunks
@pytest.mark.parametrize("wanted", [True, False])
def test_xla_puts_the_kernels_in_command_buffers_unless_told_not_to(wanted):
    tx = OPTIMIZERS["adam"]
    options = CAPTURED if wanted else UNCAPTURED
    program = compile_step(functools.partial(two_stage, tx), abstract_arguments(tx, IDS), options)
    # One lookup and one write: the read that orders the update is merged with the lookup.
    assert program.calls == [("jzch_lookup", wanted), ("jzch_update", wanted)]


@pytest.mark.compiles
@reads_thunks
@pytest.mark.parametrize("function", [differentiated, scanned])
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_a_step_is_one_command_buffer_by_default_also_under_scan(rule, function):
    tx = OPTIMIZERS[rule]
    program = compile_step(functools.partial(function, tx), abstract_arguments(tx, IDS))
    assert program.calls == [("jzch_lookup", True), ("jzch_update", True)]
    (buffer,) = [thunk for thunk in program.thunks if thunk.kind == "kCommandBuffer"]
    assert buffer.within == (("kWhile",) if function is scanned else ())


# The ids in a slice and the width, and whether the kernels get a slice without a copy. XLA gives
# them only slices that start on a boundary: here all, all, only the vectors, and none.
SLICES = {(1024, 32): True, (1024, 17): True, (1001, 64): True, (1001, 3): False}


@pytest.mark.compiles
@reads_thunks
@pytest.mark.parametrize(("size", "features"), SLICES)
def test_a_scan_over_slices_has_dynamic_slice_fusions(size, features):
    tx = OPTIMIZERS["adam"]
    arguments = abstract_arguments(tx, *stacked_inputs(size, features), features=features)
    program = compile_step(functools.partial(scanned_steps, tx), arguments)
    assert program.in_place, program.in_place
    fused = [thunk for thunk in program.thunks if "kDynamicSliceFusion" in thunk.within]
    assert fused
    wraps_kernels = SLICES[size, features] and jax.__version_info__ >= (0, 11)
    expected = ["jzch_lookup", "jzch_update"] if wraps_kernels else []
    assert [thunk.target for thunk in fused if thunk.target] == expected


@pytest.mark.parametrize("options", [{}, UNCAPTURED], ids=["default", "uncaptured"])
@pytest.mark.parametrize(("size", "features"), SLICES)
def test_a_scan_over_slices_gives_the_same_bits_as_a_loop(size, features, options):
    tx, inputs = OPTIMIZERS["adam"], stacked_inputs(size, features)
    table = jzch.Table.create(size // 2, features)
    state, train, outputs = tx.init(table), jitted(step, tx), []
    for i in range(len(inputs[1])):
        table, state, pooled = train(table, state, inputs[0][i], inputs[1][i])
        outputs.append(pooled)
    assert jzch.stats(table).evicted > 0

    fresh = jzch.Table.create(size // 2, features)
    scan = jitted(scanned_steps, tx, compiler_options=options)
    trained, stacked = scan(fresh, tx.init(fresh), *inputs)
    assert_same_bits(stacked, np.stack(outputs))
    assert_same_bits(snapshot(*trained), snapshot(table, state))


def check_pooled_step(features, batches):
    """Compares the mean of each bag, and a step of SGD, with NumPy in float64.

    `batches` has each feature's ids, lengths and padding. Ids are their own places in `vectors`.
    """
    rng, vocabulary = np.random.default_rng(1), jzch.ids(np.arange(VOCABULARY))
    vectors = 1 + normal(rng, VOCABULARY, features)  # With a mean of 0, rounding would not add up.
    table = jzch.insert(jzch.Table.create(VOCABULARY, features), vocabulary, vectors)
    bags = [jzch.bags(keys, lengths, pad_to=len(keys) + extra) for keys, lengths, extra in batches]
    cotangents = [normal(rng, len(each), features) for each in bags]

    def loss(table, bags):
        pooled = [jzch.lookup(table, each, combiner="mean") for each in bags]
        return sum(jnp.sum(a * b) for a, b in zip(pooled, cotangents, strict=True)), pooled

    @jax.jit
    def train(table, bags):
        (_, pooled), grad = jzch.value_and_grad(loss, has_aux=True)(table, bags)
        return apply(UNIT_SGD, table, UNIT_SGD.init(table), grad)[0], pooled

    table, pooled = train(table, bags)
    expected = vectors.astype(np.float64)
    for (keys, lengths, _), actual, cotangent in zip(batches, pooled, cotangents, strict=True):
        bag_ids = np.repeat(np.arange(len(lengths)), lengths)
        shares = np.zeros((len(lengths), VOCABULARY))
        np.add.at(shares, (bag_ids, keys), 1 / lengths[bag_ids])
        assert_close(actual, shares @ vectors)
        expected -= shares.T @ cotangent
    assert_close(jzch.lookup(table, vocabulary), expected)


@pytest.mark.parametrize("features", [16, 128])
def test_two_heavily_padded_features_match_numpy(features, rng):
    lengths = rng.integers(0, 20, (2, 512))
    check_pooled_step(
        features, [(rng.integers(VOCABULARY, size=n.sum()), n, 20_000) for n in lengths]
    )


@pytest.mark.parametrize("features", [3, 64])
def test_a_bag_of_a_million_ids_matches_numpy(features, rng):
    lengths = np.array([5, 2**20, 0, 300])
    check_pooled_step(features, [(rng.integers(VOCABULARY, size=lengths.sum()), lengths, 0)])


@pytest.mark.parametrize(("rule", "bag"), [("adam", 1), ("rowwise_adagrad", 16)])
def test_replayed_command_buffers_give_the_same_bits_as_plain_launches(rule, bag):
    train = functools.partial(run, rule, 32, LARGE // 16, bag, steps=8)
    assert_same_bits(train(compiler_options=CAPTURED), train(compiler_options=UNCAPTURED))


@pytest.mark.parametrize(
    ("rule", "features", "bag"), [("sgd", 128, 16), ("adam", 16, 1), ("rowwise_adagrad", 3, 64)]
)
def test_large_batches_with_a_hot_id_match_the_cpu(rule, features, bag):
    actual = run(rule, features, LARGE, bag)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run(rule, features, LARGE, bag)
    for name in ("ids", "rows", "stats"):
        assert_same_bits(actual[name], expected[name])
    # They sum a hot id in chunks of other sizes, and Adam magnifies the error of a sum near zero.
    tolerance = 1e-4 if rule == "adam" else 2e-5
    assert_close(actual["vectors"], expected["vectors"], tolerance)
    for ours, theirs in zip(actual["outputs"], expected["outputs"], strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("rule", "features", "dtype"),
    [("rowwise_adam", 64, jnp.float32), ("adagradw", 17, jnp.bfloat16)],
)
def test_large_runs_repeat_bit_for_bit(rule, features, dtype):
    train = functools.partial(run, rule, features, LARGE, 16, dtype)
    assert_same_bits(train(), train())


@pytest.mark.parametrize(
    ("rule", "features", "options"),
    [("adam", 32, CAPTURED), ("rowwise_adam", 17, UNCAPTURED), ("adagradw", 8, {})],
)
def test_offloading_changes_no_bit(rule, features, options):
    train = functools.partial(run, rule, features, LARGE // 16, steps=6, compiler_options=options)
    offloaded = train(offload=True)
    assert offloaded["state"].tables.rows.sharding.memory_kind == "pinned_host"
    assert_same_bits(offloaded, train())


@pytest.mark.parametrize(
    ("rule", "features", "bag", "options"),
    [("sgd", 128, 1, CAPTURED), ("adam", 17, 4, UNCAPTURED), ("adagradw", 256, 1, {})],
)
def test_a_table_in_host_memory_changes_no_bit(rule, features, bag, options):
    train = functools.partial(run, rule, features, LARGE // 16, bag, compiler_options=options)
    assert_same_bits(train(steps=6, memory="host"), train(steps=6))


def device_bytes():
    """What the allocator has in use. The CPU has no such figure, so there the arrays are summed."""
    gc.collect()
    if ON_GPU:
        return jax.devices()[0].memory_stats()["bytes_in_use"]
    return sum(a.nbytes for a in jax.live_arrays() if a.sharding.memory_kind == "device")


@pytest.mark.parametrize("function", [differentiated, scanned])
def test_offloading_lowers_device_memory_by_the_size_of_the_state(function):
    def measure(tx):
        """The bytes held after a step, the most that `init` or the step adds, and the state's."""
        before, train = device_bytes(), jitted(function, tx)
        table = jzch.Table.create(LARGE, 64)
        state = tx.init(table)
        report = jzch.check_in_place(train, table, state, IDS)
        assert report, report
        programs = (jax.jit(tx.init).lower(table), train.lower(table, state, IDS))
        working = max(each.compile().memory_analysis().temp_size_in_bytes for each in programs)
        size, kept = state.tables.rows.nbytes, jax.block_until_ready(train(table, state, IDS))
        assert any(leaf.nbytes == size for leaf in jax.tree.leaves(kept))
        return device_bytes() - before, working, size

    held, _, size = measure(OPTIMIZERS["adam"])
    held_offloaded, working, _ = measure(OFFLOADED["adam"])
    # The allocator may hand out a somewhat larger block than was asked for.
    assert 0.95 * size < held - held_offloaded < 1.3 * size
    assert working < size / 4


def test_rows_past_two_to_the_31_elements_train_as_in_a_small_table(rng):
    limit, features, tx = 2**11 * LARGE, 128, OPTIMIZERS["adagrad"]
    batch = jzch.ids(rng.integers(0, 2**64, LARGE // 16, dtype=np.uint64))
    cotangent = normal(rng, LARGE // 16, features)

    def trained(capacity):
        table = jzch.Table.create(capacity, features)
        state, train = tx.init(table), jitted(step, tx)
        for _ in range(2):
            table, state, _ = train(table, state, batch, cotangent)
        return table

    table = trained(limit // features * 17 // 16)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jzch.lookup(trained(LARGE // 16), batch))
    rows = np.asarray(jzch.locate(table, batch), np.int64)
    assert rows.min() >= 0
    assert rows.max() * features >= limit
    assert_close(jzch.lookup(table, batch), expected)
    # XLA's own gather shows that the vectors are where the rows say, not at a wrapped offset.
    assert_close(table.weights[np.divmod(rows, table.weights.shape[1])], expected)
