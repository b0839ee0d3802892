"""Steps copy no table, and check_in_place explains those that do.

XLA's own account of a program's memory is the independent judge of each report.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import OPTIMIZERS, apply, on_gpu, scratch_bytes

import jzch

TX = OPTIMIZERS["rowwise_adagrad"]
BATCH = jzch.ids(np.arange(12).reshape(4, 3))


def abstract(tx=TX, **options):
    table = jax.eval_shape(lambda: jzch.Table.create(2**16, 16, **options))
    return table, jax.eval_shape(tx.init, table)


TABLE, STATE = abstract()
WEIGHT_BYTES = TABLE.rows * 16 * 4


def loss_fn(table, batch):
    return jnp.sin(jzch.lookup(table, batch, combiner="mean")).sum()


def update(table, state, batch, tx=TX, loss_fn=loss_fn):
    loss, grad = jzch.value_and_grad(loss_fn)(table, batch)
    return *apply(tx, table, state, grad), loss


def new_bytes(step, *args):
    """The memory that the step takes beyond its arguments."""
    memory = step.lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def assert_in_place(function, *args):
    step = jax.jit(function, donate_argnums=(0, 1))
    report = jzch.check_in_place(step, *args)
    assert report, report
    assert (report.ok, report.copies) == (True, ())
    assert new_bytes(step, *args) < TABLE.rows + scratch_bytes()


# XLA's own operations cannot write part of a bfloat16 array on the CPU.
@pytest.mark.parametrize(
    "dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.native)]
)
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adagradw", "adam"])
def test_a_donated_step_is_in_place(rule, dtype):
    tx = OPTIMIZERS[rule]
    assert_in_place(lambda *args: update(*args, tx), *abstract(tx, dtype=dtype), BATCH)


def scanned(table, state, batch):
    def body(carry, ids):
        table, state, loss = update(*carry, ids)
        return (table, state), loss

    return jax.lax.scan(body, (table, state), batch)


def linear_loss(table, state, batch):
    return update(table, state, batch, loss_fn=lambda table, ids: jzch.lookup(table, ids).sum())


def rematerialised(table, state, batch):
    return update(table, state, batch, loss_fn=jax.checkpoint(loss_fn))


def metric_inside_the_loss(table, state, batch):
    grad_fn = jzch.value_and_grad(
        lambda table: (loss_fn(table, batch[0]), jzch.lookup(table, batch[1])), has_aux=True
    )
    (_, metric), grad = grad_fn(table)
    return *apply(TX, table, state, grad), metric


def microbatches(table, state, batch):
    grad_fn = jzch.value_and_grad(loss_fn)
    losses, grads = jax.lax.scan(lambda _, ids: (None, grad_fn(table, ids)), None, batch)[1]
    return *apply(TX, table, state, jzch.accumulate(grads)), losses


def read_after_the_update(table, state, batch):
    table, state, _ = update(table, state, batch)
    return table, state, jzch.lookup(table, batch)


def insert_and_remove(table, state, batch):
    return jzch.remove(jzch.insert(table, batch[0], jnp.ones((3, 16))), batch[1]), state


@pytest.mark.parametrize(
    "function",
    [
        scanned,
        linear_loss,
        rematerialised,
        metric_inside_the_loss,
        microbatches,
        read_after_the_update,
        insert_and_remove,
    ],
)
def test_common_shapes_of_step_are_in_place(function):
    assert_in_place(function, TABLE, STATE, BATCH)


def test_clipping_and_skipping_are_in_place():
    sparse = jzch.optim.partition(tables=TX, dense=optax.adam(0.1))
    tx = jzch.optim.skip_nonfinite(optax.chain(jzch.optim.clip_by_global_norm(1.0), sparse))
    assert_in_place(lambda *args: update(*args, tx), *abstract(tx), BATCH)


def test_evaluation_needs_no_donation():
    assert jzch.check_in_place(jax.jit(loss_fn), TABLE, BATCH)


def test_a_step_without_donation_copies_each_array_once():
    report = jzch.check_in_place(jax.jit(update), TABLE, STATE, BATCH)
    arrays = {f"table.{n}": getattr(TABLE, n) for n in ("weights", "slots", "index", "free")}
    arrays["state.tables.rows"] = STATE.tables.rows
    assert not report
    assert sorted((copy.path, copy.nbytes, copy.cause) for copy in report.copies) == sorted(
        (path, array.size * 4, "not donated") for path, array in arrays.items()
    )
    for text in ("table.weights", f"{WEIGHT_BYTES:,} bytes", "donate_argnums"):
        assert text in str(report)


def test_the_sketch_of_an_admission_policy_counts_as_part_of_the_table():
    table, state = abstract(admission=jzch.admit.after(2))
    assert_in_place(update, table, state, BATCH)
    copies = jzch.check_in_place(jax.jit(update), table, state, BATCH).copies
    assert [(copy.nbytes, copy.cause) for copy in copies if copy.path == "table.sketch"] == [
        (table.sketch.size * 4, "not donated")
    ]


def test_only_the_argument_that_is_not_donated_is_blamed():
    def step(unused, size, table, *, state, batch):
        return update(table, state, batch[:size])

    jitted = jax.jit(step, static_argnums=1, donate_argnames="table")
    report = jzch.check_in_place(jitted, TABLE, 2, TABLE, state=STATE, batch=BATCH)
    assert [(copy.path, copy.cause) for copy in report.copies] == [
        ("state.tables.rows", "not donated")
    ]


def returns_the_old_table(table, state, batch):
    return *update(table, state, batch), table


def updates_one_table_twice(table, state, batch):
    first, second = update(table, state, batch[0]), update(table, state, batch[1])
    return *first, jzch.lookup(second[0], batch)


def metric_outside_the_loss(table, state, batch):
    return *update(table, state, batch[0]), jzch.lookup(table, batch[1])


def metric_outside_the_loss_in_a_scan(table, state, batch):
    def body(carry, ids):
        table, state, _ = update(*carry, ids)
        return (table, state), jzch.lookup(carry[0], ids[:1])

    return jax.lax.scan(body, (table, state), batch)


def skips_with_where(table, state, batch):
    *new, loss = update(table, state, batch)
    return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(loss), a, b), new, [table, state])


def chooses_with_cond(table, state, batch):
    *new, loss = update(table, state, batch)
    return jax.lax.cond(jnp.isfinite(loss), lambda: new, lambda: [table, state])


def returns_scaled_weights(table, state, batch):
    table, state, _ = update(table, state, batch)
    return table, state, 0.9 * table.weights


def stacks_the_weights(table, state, batch):
    def body(carry, ids):
        table, state, _ = update(*carry, ids)
        return (table, state), table.weights

    return jax.lax.scan(body, (table, state), batch)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (returns_the_old_table, "old table kept"),
        (updates_one_table_twice, "old table kept"),
        (metric_outside_the_loss, "unordered read"),
        (metric_outside_the_loss_in_a_scan, "unordered read"),
        (skips_with_where, "select"),
        (chooses_with_cond, "cond"),
        (returns_scaled_weights, "dense operation"),
        (stacks_the_weights, "dense operation"),
    ],
)
def test_a_copy_is_found_and_explained(function, cause):
    if cause == "unordered read" and (on_gpu() or jax.__version_info__ >= (0, 12, 2)):
        assert_in_place(function, TABLE, STATE, BATCH)  # There XLA runs the read first.
        return
    step = jax.jit(function, donate_argnums=(0, 1))
    assert new_bytes(step, TABLE, STATE, BATCH) >= WEIGHT_BYTES
    report = jzch.check_in_place(step, TABLE, STATE, BATCH)
    assert not report.ok
    copies = [copy for copy in report.copies if copy.path == "table.weights"]
    assert {copy.cause for copy in copies} == {cause}, report
    assert copies[0].nbytes >= WEIGHT_BYTES
    assert copies[0].advice in str(report)


def test_a_copy_is_told_from_temporaries_that_are_larger():
    """The step that is in place takes more memory than the one that copies its table."""

    def unpooled(table, state, batch):
        return update(table, state, batch, loss_fn=lambda *args: jnp.sin(jzch.lookup(*args)).sum())

    def also_copies(table, state, batch):
        return *unpooled(table, state, batch), table

    clean, copying = (jax.jit(step, donate_argnums=(0, 1)) for step in (unpooled, also_copies))
    many = jzch.ids(np.arange(2**18))
    assert new_bytes(clean, TABLE, STATE, many) > new_bytes(copying, TABLE, STATE, BATCH)
    assert jzch.check_in_place(clean, TABLE, STATE, many)
    for batch in (BATCH, many):
        copies = jzch.check_in_place(copying, TABLE, STATE, batch).copies
        assert ("table.weights", "old table kept") in {(copy.path, copy.cause) for copy in copies}


def test_tables_returned_in_another_order_are_explained():
    def swapped(tables, states, batch):
        a, b = (update(tables[name], states[name], batch) for name in "ab")
        return b, a

    step = jax.jit(swapped, donate_argnums=(0, 1))
    args = dict.fromkeys("ab", TABLE), dict.fromkeys("ab", STATE), BATCH
    assert new_bytes(step, *args) >= WEIGHT_BYTES
    copies = jzch.check_in_place(step, *args).copies
    assert {copy.cause for copy in copies} == {"output order"}
    assert {"tables['a'].weights", "tables['b'].weights"} <= {copy.path for copy in copies}


def test_the_check_leaves_donated_arguments_alive():
    table = jzch.Table.create(64, 8)
    state = TX.init(table)
    assert jzch.check_in_place(jax.jit(update, donate_argnums=(0, 1)), table, state, BATCH)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((table, state)))


def test_a_step_that_is_not_jitted_is_an_error():
    with pytest.raises(TypeError, match=r"jax\.jit"):
        jzch.check_in_place(update, TABLE, STATE, BATCH)


def test_a_step_without_a_table_is_an_error():
    with pytest.raises(ValueError, match=r"no jzch\.Table"):
        jzch.check_in_place(jax.jit(jnp.sin), jnp.ones(3))


@pytest.mark.parametrize("donated", [True, False])
def test_arrays_that_a_step_closes_over_are_not_taken_for_its_table(donated):
    first, second = np.ones((2, 512, 2), np.float32) * [[[2]], [[3]]]
    args = jzch.Table.create(100_000, 2), jzch.ids(range(512)), np.ones((512, 2), np.float32)

    def step(table, ids, vectors):
        return jzch.insert(table, ids, vectors * first + second)

    report = jzch.check_in_place(jax.jit(step, donate_argnums=(0,) * donated), *args)
    sizes = {copy.nbytes for copy in report.copies if copy.path == "table.weights"}
    assert sizes == (set() if donated else {args[0].weights.nbytes})
    assert report.ok == donated
