"""Publishers in real processes: killed, in competition, and spread over several."""

import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import children
from support.harness import UNIT_SGD, train
from support.served import KEYS, assert_same_table, contents

import jzch
from jzch._base import _files
from jzch._ops import _stream
from jzch.serving import Publisher, Replica, freeze, load, save


def table_at(step, sharding=None):
    """Each step drops eight ids, adds eight, and changes eight."""
    table = jzch.Table.create(4096, 3, sharding=sharding)
    vectors = np.arange(8 * step, 8 * step + 32, dtype=np.float32)[:, None].repeat(3, 1)
    vectors[:8] *= -1
    return jzch.insert(table, jzch.ids(KEYS[8 * step :][:32]), vectors)


def _die_at_a_sync(pipe, folder, syncs):
    def sync(path, ignored):
        if not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    left, publisher = iter(range(syncs, -1, -1)), Publisher(folder)
    pipe.send("locked")
    pipe.recv()
    with mock.patch.object(_files, "sync", sync):
        for step in range(3):
            publisher.publish({"table": table_at(step), "step": step})


@pytest.mark.heavy
def test_a_publisher_may_be_killed_at_any_point_and_excludes_others(tmp_path):
    replica, versions = Replica(tmp_path), []
    for syncs in range(8):
        with children.start(_die_at_a_sync, tmp_path, syncs, devices=1) as (process, pipe):
            children.receive(pipe)
            with pytest.raises(RuntimeError, match="Another Publisher"):
                Publisher(tmp_path)
            pipe.send("go")
            process.join(children.LIMIT)
            assert process.exitcode == -signal.SIGKILL
        for each in replica, Replica(tmp_path):
            if each.refresh():
                assert_same_table(each.params["table"], table_at(each.params["step"]))
        versions.append(replica.version)
    assert versions == sorted(versions)
    assert replica.params["step"] == 1
    Publisher(tmp_path, keep=1).publish(table_at(0))
    assert len([name for name in os.listdir(tmp_path) if name != "publisher.lock"]) == 3


def _train_together(pipe, address, processes, index, folder):
    children.join(address, processes, index)
    _stream.BLOCK_BYTES = 512
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))
    dense = jax.device_put(np.arange(8.0, dtype=np.float32), sharding)
    publisher, sent = Publisher(folder / "live"), []
    for step, diverges in (0, False), (1, False), (2, True), (2, False), (3, False):
        table, ids = table_at(step, sharding), jzch.ids(KEYS[8 * step :][:8])
        if diverges:
            table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), ids, np.full((8, 3), np.nan))
        tree = {"table": table, "dense": dense}
        try:
            sent.append(publisher.publish(tree)._replace(nbytes=0))
        except ValueError:
            sent.append("refused")
    save(folder / "file", split := freeze(tree, "int8", sharding=sharding))
    again = load(folder / "file", tree)["table"]
    assert not again.records.is_fully_addressable
    with pytest.raises(NotImplementedError, match="one process"):
        Replica(folder / "live", tree)
    found = jax.jit(jzch.lookup, out_shardings=sharding.update(spec=P()))(again, jzch.ids(KEYS))
    return sent, contents(split["table"]), np.asarray(found)


@pytest.mark.heavy
def test_a_trainer_in_two_processes(tmp_path):
    expected = freeze(table_at(3))
    for sent, held, found in children.together(_train_together, tmp_path, processes=2, devices=2):
        full, delta = (32, 0, 0, True), (16, 8, 0, False)
        assert sent == [(1, *full), (2, *delta), "refused", (3, *full), (4, *delta)]
        assert held == contents(expected)
        np.testing.assert_array_equal(found, jzch.lookup(expected, jzch.ids(KEYS)))
    (replica := Replica(tmp_path / "live")).refresh()
    assert_same_table(replica.params["table"], table_at(3))
    assert replica.params["dense"].tolist() == list(range(8))
