"""HostStore and DiskStore, against a dict."""

import numpy as np
import pytest

from jzch.tiers._disk_store import DiskStore
from jzch.tiers._host_store import HostStore
from jzch.tiers._store import Change, Keys


def keys_of(pairs):
    return Keys(np.array([p[0] for p in pairs], np.uint64), np.array([p[1] for p in pairs], "u4"))


def plain(ids):
    return Keys(np.array(ids, np.uint64), np.zeros(len(ids), np.uint32))


def pairs_of(keys):
    return list(zip(keys.ids.tolist(), keys.members.tolist(), strict=True))


def contents(store, space, size, limit=1000):
    held = {}
    for keys, records in store._scan(space, size, limit):
        assert 0 < len(records) <= limit
        assert held.keys().isdisjoint(pairs_of(keys))
        held.update(zip(pairs_of(keys), map(bytes, records), strict=True))
    return held


@pytest.fixture(params=["host", "disk"])
def store(request, tmp_path):
    with HostStore() if request.param == "host" else DiskStore(tmp_path / "store") as store:
        yield store


@pytest.mark.parametrize("seed", range(2))
def test_random_operations_agree_with_a_dict(store, seed):
    rng = np.random.default_rng(seed)
    ids = [*range(100), *(i << 32 for i in range(1, 100)), 2**63, 2**64 - 1]
    pool = [(i, member) for i in ids for member in (0, 1, 300, 2**32 - 1)]
    sizes = {0: 140, 1: 1, 255: 0, 2**32 - 1: 7}
    model, notes = {space: {} for space in sizes}, {}

    def draw():
        return [pool[i] for i in rng.permutation(len(pool))[: rng.choice([0, 1, 30, 400])]]

    for step in range(150):
        space, action = int(rng.choice(list(sizes))), rng.random()
        if action < 0.015:
            store._clear()
            model, notes = {space: {} for space in sizes}, {}
        elif action < 0.05:
            store._drop(space)
            model[space] = {}
        else:
            changes, notes = [], {"step": step}
            for each in rng.choice(list(sizes), rng.integers(4)).tolist():
                pairs = draw()
                cut = rng.integers(len(pairs) + 1)
                records = rng.integers(0, 256, (cut, sizes[each]), np.uint8)
                changes.append(Change(each, keys_of(pairs[:cut]), records, keys_of(pairs[cut:])))
                model[each].update(zip(pairs, map(bytes, records), strict=False))
                for pair in pairs[cut:]:
                    model[each].pop(pair, None)
            store._write(changes, notes)
        pairs, size = draw() * 2, sizes[space]
        found, records = store._get(space, keys_of(pairs), size)
        assert found.tolist() == [pair in model[space] for pair in pairs]
        assert list(map(bytes, records)) == [model[space].get(p, bytes(size)) for p in pairs]
        assert records.flags.writeable
        assert contents(store, space, size, limit=97) == model[space]
        assert store._notes == notes
        assert store._intact
