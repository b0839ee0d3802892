"""How a table reports the ids that it had no room for."""

import re
import warnings

import jax
import numpy as np
import pytest
from support.harness import UNIT_SGD, train
from support.marks import each_backend

import jzch

ROWS, BATCH = 16, 8
ONES = np.ones((BATCH, 2), np.float32)


@pytest.fixture(autouse=True)
def _nothing_reported(monkeypatch):
    monkeypatch.setattr("jzch._ops._inspect._reported_drops", {})


def touch(table, state, *firsts):
    for first in firsts:
        table, state = train(UNIT_SGD, table, state, jzch.ids(range(first, first + BATCH)), ONES)
    return table, state


def full(seed=0):
    table = jzch.Table.create(ROWS, 2, segments=1, eviction=None, seed=seed)
    return touch(table, UNIT_SGD.init(table), 0, BATCH)


def warnings_of(call, *arguments, **keywords):
    with warnings.catch_warnings(record=True, action="always") as seen:
        call(*arguments, **keywords)
    return [each for each in seen if each.category is jzch.TableFullWarning]


@each_backend
def test_the_next_host_call_warns_and_later_only_stats(backend, tmp_path):
    table, state = full()
    with jzch.serving.Publisher(tmp_path / "versions") as publisher:
        calls = [
            jzch.stats,
            jzch.items,
            lambda table: jzch.checkpoint.save(tmp_path / "saved", {"t": table}, overwrite=True),
            jzch.serving.freeze,
            publisher.publish,
        ]
        assert not any(warnings_of(call, table) for call in calls)
        for call, later in zip(calls, calls[1:] + calls[:1], strict=True):
            table, state = touch(table, state, 100)
            (warning,) = warnings_of(call, table)
            assert "more capacity, or an eviction policy" in str(warning.message)
            assert warning.filename == __file__
            table, state = touch(table, state, 0)  # These ids have rows.
            for each in (call, later):
                assert len(warnings_of(each, table)) == (each is jzch.stats)
    assert jzch.stats(table).dropped == BATCH * len(calls)


def test_each_table_has_its_own_warning():
    tables = {name: touch(*full(seed), 100)[0] for seed, name in enumerate("ab")}
    assert len(warnings_of(jzch.stats, tables)) == 2
    assert not warnings_of(jzch.serving.freeze, tables)


def test_a_filter_that_makes_it_an_error_stops_stats_but_not_a_save(tmp_path, caplog):
    table = touch(*full(), 100)[0]
    with warnings.catch_warnings(action="error", category=jzch.TableFullWarning):
        jzch.checkpoint.save(tmp_path / "saved", {"t": table})
        with pytest.raises(jzch.TableFullWarning):
            jzch.stats(table)
    assert "has dropped ids" in caplog.text
    restored = jzch.checkpoint.restore(tmp_path / "saved", {"t": full()[0]})["t"]
    assert jzch.stats(restored).dropped == BATCH


def test_a_stack_names_the_table_that_dropped_ids(tmp_path):
    config = jzch.TableConfig(ROWS, 2, segments=1, eviction=None)
    module = jzch.linen.EmbedCollection({"a": config, "b": config})
    params = module.init(jax.random.key(0), {"a": jzch.ids([1]), "b": jzch.ids([1])})["params"]
    overfill = jax.jit(lambda table: jzch.insert(table, jzch.ids(range(99)), np.ones((99, 2))))
    params = module.with_table(params, "b", overfill(module.table(params, "b")))
    assert not warnings_of(jzch.items, module.table(params, "a"))
    (warning,) = warnings_of(jzch.checkpoint.save, tmp_path / "saved", params)
    assert "named 'b'" in str(warning.message)
    assert not warnings_of(jzch.serving.freeze, params)


def test_drops_that_an_insert_warned_of_are_not_reported_again():
    with pytest.warns(jzch.TableFullWarning, match="insert dropped 8 ids"):
        table = jzch.insert(full()[0], jzch.ids(range(100, 100 + BATCH)), ONES)
    assert not warnings_of(jzch.items, table)


@pytest.mark.native
def test_the_cpu_kernels_also_print_a_line_at_each_power_of_ten(capfd):
    with jax.default_device(jax.devices("cpu")[0]):
        jax.block_until_ready(touch(*full(), 100, 200, 300))
    said = capfd.readouterr().err
    assert re.findall(r"is full, and has dropped the gradients of (\d+) ids", said) == ["8", "16"]
