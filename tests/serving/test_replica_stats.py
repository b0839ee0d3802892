"""What a replica reports to a logger."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.served import LinenNet, Net, filled, linen_variables, version

import jzch
from jzch.serving import Publisher, Replica, _publisher, _replica, _tensors


def known(replica):
    stats = replica.stats()
    assert {type(value) for value in stats.values()} <= {int, float}
    return {name: value for name, value in stats.items() if not math.isnan(value)}


def test_the_numbers_follow_versions_errors_and_the_clock(tmp_path, monkeypatch):
    clock = mock.Mock(**{"time_ns.return_value": 100 * 10**9, "time.return_value": 130.0})
    clock.monotonic.return_value = 0.0
    for module in _publisher, _replica:
        monkeypatch.setattr(module, "time", clock)
    replica = Replica(folder := tmp_path / "live")
    assert known(replica) == {"version": 0, "refresh_errors": 0}
    publisher = Publisher(folder)
    assert known(replica)["versions_behind"] == 0
    publisher.publish(1)
    clock.time_ns.return_value = 120 * 10**9
    publisher.publish(2)
    assert known(replica) == {"version": 0, "versions_behind": 2, "refresh_errors": 0}

    clock.monotonic.side_effect = [1.0, 3.0, 8.0]
    replica.refresh(1)
    assert known(replica) == {
        "version": 1,
        "age_seconds": 30,
        "versions_behind": 1,
        "refresh_seconds": 2,
        "seconds_since_refresh": 5,
        "refresh_errors": 0,
    }
    clock.monotonic.side_effect = None
    version(folder, 2).write_bytes(b"")
    for count in 1, 2:
        with pytest.raises(ValueError, match="damaged") as raised:
            replica.refresh()
        assert known(replica)["refresh_errors"] == count
        assert replica.last_error == f"ValueError: {raised.value}"
    publisher.publish(3)
    replica.refresh()
    assert [known(replica)[n] for n in ("age_seconds", "refresh_errors")] == [10, 0]
    assert replica.last_error is None
    (folder / "latest.json").write_text("")
    assert "versions_behind" not in known(replica)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_sizes_have_the_names_that_the_trainer_reports(kind, tmp_path):
    model = Net().fill() if kind == "nnx" else linen_variables(LinenNet())
    Publisher(tmp_path).publish(model)
    expected = {f"size/{name}": stats.size for name, stats in jzch.stats(model).items()}
    for replica in Replica(tmp_path), Replica(tmp_path, model):
        replica.refresh()
        assert {k: v for k, v in replica.stats().items() if "/" in k} == expected


def test_stats_do_not_wait_for_a_refresh(rng, tmp_path):
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    table, keys, _ = filled(rng)
    publisher.publish(table)
    replica.refresh()
    publisher.publish(jzch.remove(table, jzch.ids(keys[:1])))
    read, during = _tensors.read, []

    def watched(path, unneeded):
        during.append(pool.submit(replica.stats).result(60))
        return read(path, unneeded)

    with ThreadPoolExecutor() as pool, mock.patch.object(_tensors, "read", watched):
        replica.refresh()
    names = "version", "versions_behind", "size/table"
    assert [[each[n] for n in names] for each in (*during, replica.stats())] == [
        [1, 1, 300],
        [2, 0, 299],
    ]
