"""Any sequence of updates, inserts, removals, saves and restores agrees with a dict.

On the JAX backend, it must also agree after every step with a twin on the native one.
"""

import collections
import copy
import functools

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.harness import (
    OPTIMIZERS,
    assert_close,
    assert_matches,
    assert_same_bits,
    held,
    normal,
    oracle_for,
    padded,
    train,
)
from support.invariants import check_invariants, segment_of

import jzch
from jzch._backend import use

BATCH, FEATURES = 32, 3
KEYS = [0, 2**63 - 1, 2**63, 2**64 - 1, *range(1, 61), *(5 + (n << 32) for n in range(1, 61))]

# Free lists find the corners, and runs of neighbouring ids fill the table.
batches = st.one_of(
    st.lists(st.sampled_from([*KEYS, None]), max_size=BATCH),
    st.integers(0, len(KEYS)).map(lambda start: (2 * KEYS)[start : start + BATCH]),
)
numbers = st.integers(0, 2**16).map(lambda n: normal(np.random.default_rng(n), BATCH, FEATURES))
jitted_insert = jax.jit(jzch.insert)


class TableMachine(RuleBasedStateMachine):
    def __init__(self, optimizer, capacity, eviction, checkpointer, folders, seen):
        super().__init__()
        self.checkpointer, self.folders, self.seen = checkpointer, folders, seen
        self.tx, self.evicts = OPTIMIZERS[optimizer], eviction is not None
        self.table = jzch.Table.create(capacity, FEATURES, eviction=eviction, segments=2)
        self.state = self.tx.init(self.table)
        self.oracle = oracle_for(self.table, KEYS, optimizer)
        self.segment = dict(zip(KEYS, segment_of(self.table, KEYS).tolist(), strict=True))
        self.counts = collections.Counter()
        self.saved, self.restores = None, 0

    def change(self, function):
        """`function(table, state)` gives the new ones."""
        self.table, self.state = function(self.table, self.state)

    def settle(self, before, batch):
        """Checks that the table forgot only as many ids as it had to, and forgets them too."""
        batch, after = set(batch) - {None}, held(self.table)
        assert after <= before | batch
        evicted, dropped = before - after, batch - after
        assert evicted.isdisjoint(batch)
        room = self.table.rows // self.table.segments
        for segment in range(self.table.segments):
            own = {key for key in KEYS if self.segment[key] == segment}
            assert len(after & own) == min(room, len((before | batch) & own))
            if self.evicts:
                assert len(dropped & own) == max(0, len(batch & own) - room)
        assert self.evicts or not evicted
        self.oracle.remove(evicted | dropped)
        changes = {"inserted": after - before, "evicted": evicted, "dropped": dropped}
        for counter in (self.counts, self.seen):
            counter.update({name: len(keys) for name, keys in changes.items()})

    @rule(batch=batches, cotangent=numbers)
    def update(self, batch, cotangent):
        before, distinct = set(self.oracle.vectors), set(batch) - {None}
        self.change(lambda *run: train(self.tx, *run, padded(batch, BATCH), cotangent))
        self.oracle.update([[key] for key in batch], cotangent)
        self.counts.update(hits=len(distinct & before), misses=len(distinct - before))
        self.settle(before, batch)

    @rule(batch=batches, vectors=numbers)
    def insert(self, batch, vectors):
        before = set(self.oracle.vectors)
        self.change(lambda t, state: (jitted_insert(t, padded(batch, BATCH), vectors), state))
        self.oracle.insert(batch, vectors[: len(batch)])
        self.settle(before, batch)

    @rule(batch=batches)
    def remove(self, batch):
        self.counts["removed"] += len(set(batch) & set(self.oracle.vectors))
        self.change(lambda t, state: (jzch.remove(t, padded(batch, BATCH)), state))
        self.oracle.remove(batch)

    @precondition(lambda self: self.saved is None and self.oracle.count > 1)
    @rule()
    def save(self):
        path = self.folders.mktemp("machine") / "checkpoint"
        self.checkpointer.save(path, [self.table, self.state])
        self.checkpointer.wait_until_finished()
        self.saved = path, copy.deepcopy((self.oracle, self.counts))

    @precondition(lambda self: self.saved is not None and self.restores < 2)
    @rule()
    def restore(self):
        self.change(lambda *run: self.checkpointer.restore(self.saved[0], list(run)))
        self.oracle, self.counts = copy.deepcopy(self.saved[1])
        self.restores += 1
        self.seen["restores"] += 1

    @invariant()
    def agrees_with_the_dict(self):
        check_invariants(self.table)
        assert_matches(self.table, self.oracle, self.state)
        expected = [self.oracle.read(key) for key in KEYS]
        np.testing.assert_allclose(jzch.lookup(self.table, jzch.ids(KEYS)), expected, atol=1e-4)
        stats = jzch.stats(self.table)
        assert stats.size == len(self.oracle.vectors)
        for name in ("inserted", "evicted", "dropped", "removed", "hits", "misses"):
            assert getattr(stats, name) == self.counts[name], name


class TwinMachine(TableMachine):
    def __init__(self, *args):
        super().__init__(*args)
        self.twin = self.table, self.state

    def change(self, function):
        with use("jax"):
            super().change(function)
        with use("native"):
            self.twin = function(*self.twin)

    @invariant()
    def agrees_with_the_twin(self):
        twin, _ = self.twin
        exact = [
            (t.slots, t.heads, s.tables.links) for t, s in ((self.table, self.state), self.twin)
        ]
        assert_same_bits(*exact)
        assert_close(self.table.weights, twin.weights)
        # Each backend reads the other's index.
        for table, backend in ((self.table, "native"), (twin, "jax")):
            with use(backend):
                rows = jzch.locate(table, jzch.ids(KEYS))
            np.testing.assert_array_equal(rows, jzch.locate(twin, jzch.ids(KEYS)))


@pytest.mark.parametrize(
    "machine",
    [
        pytest.param(TableMachine, marks=pytest.mark.kernels),
        pytest.param(TwinMachine, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.parametrize(
    ("optimizer", "capacity", "eviction", "outcome"),
    [
        ("adagradw", 12, jzch.evict.lru(), "evicted"),
        pytest.param("adam", 12, None, "dropped", marks=pytest.mark.slow),
        pytest.param(
            "rowwise_adagrad", len(KEYS), jzch.evict.lru(), "inserted", marks=pytest.mark.slow
        ),
    ],
    ids=["evicting", "dropping", "with room"],
)
def test_a_table_behaves_like_a_dict(
    tmp_path_factory, machine, optimizer, capacity, eviction, outcome
):
    seen = collections.Counter()
    with ocp.StandardCheckpointer() as checkpointer:
        run_state_machine_as_test(
            functools.partial(
                machine, optimizer, capacity, eviction, checkpointer, tmp_path_factory, seen
            ),
            settings=settings(
                max_examples=12,
                stateful_step_count=40,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
    assert seen[outcome] > 0
    assert seen["restores"] > 0
