"""Random training, eviction, edits, restarts and file faults never part a replica in silence."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import UNIT_SGD, normal, padded, random_keys, train
from support.marks import slow_except
from support.served import DTYPES, Twins, assert_same_table

import jzch
from jzch.serving import Publisher, freeze


class Walk:
    def __init__(self, seed, root):
        self.rng, self.dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
        self.folder, self.keys = root / "live", random_keys(self.rng, 500)
        table = jzch.Table.create(100, 5)
        self.run = self.saved = table, UNIT_SGD.init(table)
        with Publisher(root / "other", self.dtype) as other:
            other.publish(self.tree(0))
            other.publish(self.tree(0))
        self.others = [path.read_bytes() for path in (root / "other").glob("*.safetensors")]
        self.publisher = Publisher(self.folder, self.dtype, whole_every=9)
        self.replicas = [Twins(self.folder), Twins(self.folder)]
        self.truth, self.counts, self.is_sound = {}, collections.Counter(), True

    def tree(self, mark):
        return {"table": self.run[0], "mark": jnp.full(2, mark)}

    def ids(self):
        return padded(
            [self.keys[i] for i in self.rng.integers(500, size=self.rng.integers(33))], 32
        )

    def train(self):
        self.run = train(UNIT_SGD, *self.run, self.ids(), normal(self.rng, 32, 5))

    def insert(self):
        self.run = jzch.insert(self.run[0], self.ids(), normal(self.rng, 32, 5)), self.run[1]

    def remove(self):
        self.run = jzch.remove(self.run[0], self.ids()), self.run[1]

    def prune(self):
        self.run = jzch.prune(self.run[0], idle=3), self.run[1]

    def checkpoint(self):
        self.saved = self.run

    def restore(self):
        self.run = self.saved

    def restart(self):
        self.publisher.close()
        self.publisher = Publisher(self.folder, self.dtype, whole_every=9)

    def join(self):
        self.replicas[1] = Twins(self.folder)

    def publish(self):
        sent = self.publisher.publish(self.tree(mark := self.counts.total()))
        assert sent.version > max(self.truth, default=0)
        self.truth[sent.version], self.is_sound = (freeze(self.run[0], self.dtype), mark), True
        self.counts.update(deltas=not sent.whole, removed=sent.removed)

    def damage(self):
        """One fault between two versions."""
        files = sorted(self.folder.glob("*.safetensors"))
        if not self.is_sound or not files:
            return
        self.is_sound = False
        path, other = self.rng.choice([*files, self.folder / "latest.json"], 2)
        data = bytearray(path.read_bytes())
        at = self.rng.integers(len(data))
        match self.rng.integers(5):
            case 0:
                path.unlink()
            case 1:
                path.write_bytes(data[:at])
            case 2:
                data[at] ^= 1 << self.rng.integers(8)
                path.write_bytes(data)
            case 3:
                path.write_bytes(self.others[at % 2])
            case 4:
                path.write_bytes(other.read_bytes())
                other.write_bytes(data) if len(files) > 2 else None

    def refresh(self):
        replica = self.replicas[self.rng.integers(2)]
        before = replica.version
        try:
            assert replica.refresh() == max(self.truth, default=0)
        except (ValueError, FileNotFoundError):
            assert not self.is_sound
            assert replica.version == before
            self.counts["errors"] += 1
        if replica.version:
            table, mark = self.truth[replica.version]
            assert_same_table(replica.params["table"], table, self.keys)
            assert replica.params["mark"].tolist() == [mark, mark]


MOVES = {"train": 12, "insert": 2, "remove": 3, "prune": 1, "checkpoint": 1, "restore": 1}
MOVES |= {"restart": 1, "join": 1, "publish": 10, "damage": 3, "refresh": 10}


@pytest.mark.parametrize("seed", slow_except([3], range(10)))
def test_a_replica_equals_the_frozen_trainer_or_raises(seed, tmp_path):
    walk = Walk(seed, tmp_path)
    for move in walk.rng.choice([*collections.Counter(MOVES).elements()], 300):
        getattr(walk, move)()
        walk.counts[move] += 1
    assert min(walk.counts[name] for name in ("deltas", "removed", "errors")) > 0
