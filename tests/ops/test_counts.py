"""Counts of touches that are very large, or that an import did not bring."""

import jax
import numpy as np
import pytest
from support.harness import KERNEL_ERRORS, UNIT_SGD, held, padded, train
from support.marks import each_backend

import jzch
from jzch._base._format import Head

MODULE = "_managed_collision_collection._managed_collision_modules.item."
ONES = np.ones((4, 2), np.float32)


def imported(counts, steps, **options):
    """Ids 0 to 3."""
    state = {
        MODULE + "_mch_sorted_raw_ids": np.array([0, 1, 2, 3, 2**63 - 1]),
        MODULE + "_mch_remapped_ids_mapping": np.arange(5),
        MODULE + "_current_iter_tensor": np.array([steps]),
        "_embedding_module.embeddings.item.weight": np.ones((5, 2), np.float32),
    }
    if counts:
        state[MODULE + "_mch_counts"] = np.array([*counts, 0])
    else:
        state[MODULE + "_mch_last_access_iter"] = np.full(5, steps)
    like = {"item": jzch.Table.create(4, 2, segments=1, **options)}
    return jzch.interop.from_torchrec(state, like)["item"]


def counts_of(table, updates):
    return np.float64(jzch.frequency(table, jzch.ids(range(4)))) * updates


@each_backend
def test_counts_go_on_past_2_to_the_23(backend):
    """Id n is in every (n + 1)-th batch."""
    start, steps = [2**23 - 5, 2**23 + 160, 2**23 + 800, 1000], 480
    table = imported(start, 2**24)
    state = UNIT_SGD.init(table)
    for i in range(steps):
        ids = padded([n for n in range(4) if i % (n + 1) == 0], 4)
        table, state = train(UNIT_SGD, table, state, ids, ONES)
    table = jzch.insert(table, jzch.ids(range(4)), ONES)
    expected = [count + steps // (n + 1) for n, count in enumerate(start)]
    np.testing.assert_allclose(counts_of(table, 2**24 + steps), expected, rtol=0, atol=48)
    assert counts_of(table, 2**24 + steps)[3].round() == expected[3]
    assert held(jzch.prune(table, min_touches=2**23 + 700)) == {2}


def test_counts_reach_the_last_update():
    counts = [2**31 - 1, 2**30, 2**23, 2**23 - 1]
    np.testing.assert_allclose(counts_of(imported(counts, 2**31 - 1), 2**31 - 1), counts, 1e-6)


@pytest.mark.kernels
def test_lfu_keeps_a_large_count_over_a_smaller_one():
    table = imported([2**23, 2**23 - 2, 2**23 - 1, 2**30], 2**30, eviction=jzch.evict.lfu())
    assert held(jzch.insert(table, jzch.ids([8, 9]), ONES[:2])) == {0, 3, 8, 9}


def test_a_stored_count_that_had_stopped_is_nan():
    table = imported([1, 2, 3, 4], 2**24)
    table = table.replace(slots=table.slots.at[0, :, 3].set(np.uint32(2**31 + 2**29 - 1)))
    table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), jzch.ids(range(4)), ONES)
    assert table.heads[0, Head.VERSION] == 1
    assert np.isnan(counts_of(table, 1)).all()


@each_backend
def test_pruning_by_count_is_refused_while_an_imported_id_would_go(backend):
    table = imported(None, 100)
    table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), jzch.ids(range(4)), ONES)
    assert counts_of(table, 1).tolist() == [1] * 4
    with pytest.raises(ValueError, match="imported without their counts"):
        jzch.prune(table, min_touches=2)
    with pytest.raises(KERNEL_ERRORS, match="imported without their counts"):
        jzch.stats(jax.jit(lambda table: jzch.prune(table, min_touches=2))(table))
    assert held(jzch.prune(table, min_touches=1)) == {0, 1, 2, 3}
    assert held(jzch.prune(table, min_touches=2, idle=0)) == set()


def test_that_holds_under_admission_too():
    table = imported(None, 100, admission=jzch.admit.after(2))
    table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), jzch.ids(range(4)), ONES)
    with pytest.raises(ValueError, match="imported without their counts"):
        jzch.prune(table, min_touches=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"eviction": jzch.evict.lfu(1)}, {"admission": jzch.admit.after(2)}],
    ids=["default", "half-life", "admission"],
)
def test_an_import_with_no_counts_is_not_emptied(options):
    table = jzch.insert(imported(None, 100, **options), jzch.ids(range(4)), ONES)
    with pytest.raises(ValueError, match="imported without their counts"):
        jzch.prune(jzch.resize(table, 100)[0], min_touches=1)
    assert held(jzch.prune(imported([1, 5, 1, 5], 100, **options), min_touches=2)) == {1, 3}
