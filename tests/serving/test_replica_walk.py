"""A replica never differs from its trainer without an error.

A random walk trains, edits, restarts, damages files, rolls back and changes the model.
"""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import UNIT_SGD, normal, padded, random_keys, train
from support.marks import slow_except
from support.served import DTYPES, Twins, assert_same_table

import jzch
from jzch.serving import Publisher, freeze

# The trainer's collections, with the stack of each table. The last lacks one that a server needs.
MODELS = [{"a": "", "b": ""}, {"a": "", "b": "", "c": ""}, {"a": "x", "b": "", "c": "x"}, {"a": ""}]
# What each server's `like` has of the collection, and whether it reserves rows.
SERVERS = [(None, False), ({"a": ""}, False), ({"a": "", "b": ""}, True)]


def collection(stacks):
    tables = {name: jzch.TableConfig(100, 5, stack=stack) for name, stack in stacks.items()}
    return jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))


class Walk:
    def __init__(self, seed, root):
        self.rng, self.dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
        self.folder, self.keys = root / "live", random_keys(self.rng, 500)
        table = jzch.Table.create(100, 5)
        self.run = self.saved = table, UNIT_SGD.init(table)
        self.model, self.embed = MODELS[0], collection(MODELS[0])
        with Publisher(root / "other", self.dtype) as other:
            other.publish(self.tree(0))
            other.publish(self.tree(0))
        self.others = [path.read_bytes() for path in (root / "other").glob("*.safetensors")]
        self.publisher = Publisher(self.folder, self.dtype, whole_every=9)
        self.replicas = [self.server(n) for n in range(len(SERVERS))]
        self.truth, self.counts, self.is_sound = {}, collections.Counter(), True
        self.snapshots, self.damaged_up_to = [], 0

    def tree(self, mark):
        return {"table": self.run[0], "embed": self.embed, "mark": jnp.full(2, mark)}

    def server(self, n):
        stacks, reserve = SERVERS[n]
        like = stacks and self.tree(0) | {"embed": collection(stacks)}
        return Twins(self.folder, like, reserve=reserve)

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

    def resize(self):
        self.run = jzch.resize(self.run[0], 300 - self.run[0].capacity, self.run[1], evict=True)

    def edit(self):
        table = self.embed.table(name := str(self.rng.choice([*self.model])))
        table = jzch.insert(jzch.remove(table, self.ids()), self.ids(), normal(self.rng, 32, 5))
        self.embed.set_table(name, table)

    def remodel(self):
        """Adds or drops a table, or stacks them anew. Each keeps up to 32 of its ids."""
        model = MODELS[(MODELS.index(self.model) + 1) % len(MODELS)]
        embed = collection(model)
        for name in sorted(model.keys() & self.model.keys()):
            keys = jzch.items(old := self.embed.table(name))[0]
            ids = padded(keys[:32].tolist(), 32)
            embed.set_table(name, jzch.insert(embed.table(name), ids, jzch.lookup(old, ids)))
        self.model, self.embed = model, embed

    def checkpoint(self):
        self.saved = self.run

    def restore(self):
        self.run = self.saved

    def restart(self):
        self.publisher.close()
        self.publisher = Publisher(self.folder, self.dtype, whole_every=9)

    def join(self):
        n = self.rng.integers(len(SERVERS))
        self.replicas[n] = self.server(n)

    def publish(self):
        sent = self.publisher.publish(self.tree(mark := self.counts.total()))
        assert sent.version > max(self.truth, default=0)
        self.truth[sent.version] = freeze(self.tree(mark), self.dtype), self.model
        self.snapshots += [sent.version] * sent.whole
        self.is_sound = True
        self.counts.update(deltas=not sent.whole, removed=sent.removed)

    def damage(self):
        """One fault between two versions."""
        files = sorted(self.folder.glob("*.safetensors"))
        if not self.is_sound or not files:
            return
        self.is_sound, self.damaged_up_to = False, max(self.truth)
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

    def roll_back(self):
        self.refresh(max(1, max(self.truth, default=0) + 1 - int(self.rng.integers(10))))

    def refresh(self, version=None):
        replica, stacks = self.replicas[n := self.rng.integers(len(SERVERS))], SERVERS[n][0] or {}
        before, goal = replica.version, version or max(self.truth, default=0)
        snapshot = max((each for each in self.snapshots if each <= goal), default=0)
        is_intact = self.is_sound and (version is None or snapshot > self.damaged_up_to)
        is_kept = goal == before or (goal in self.truth and snapshot in self.snapshots[-2:])
        fits = goal not in self.truth or stacks.keys() <= self.truth[goal][1].keys()
        try:
            assert replica.refresh(version) == goal
        except (ValueError, FileNotFoundError):
            assert not (is_intact and is_kept and fits)
            assert replica.version == before
            self.counts.update(errors=not is_intact, gone=not is_kept)
        else:
            assert fits
            assert is_kept or not is_intact
            self.counts.update(back=goal < before)
        if replica.version:
            self.compare(replica, stacks)

    def compare(self, replica, stacks):
        expected, model = self.truth[replica.version]
        assert_same_table(replica.params["table"], expected["table"], self.keys)
        assert replica.params["mark"].tolist() == expected["mark"].tolist()
        for name in stacks:
            tables = (each["embed"].table(name) for each in (replica.params, expected))
            assert_same_table(*tables, self.keys)
        self.counts["other models"] += len(stacks) == 2 and stacks != model


MOVES = {"train": 12, "insert": 2, "remove": 3, "prune": 1, "checkpoint": 1, "restore": 1}
MOVES |= {"restart": 1, "join": 1, "publish": 12, "damage": 2, "refresh": 10}
MOVES |= {"resize": 1, "edit": 5, "remodel": 1, "roll_back": 7}


@pytest.mark.parametrize("seed", slow_except([3], range(10)))
def test_a_replica_equals_the_frozen_trainer_or_raises(seed, tmp_path):
    walk = Walk(seed, tmp_path)
    for move in walk.rng.choice([*collections.Counter(MOVES).elements()], 300):
        getattr(walk, move)()
        walk.counts[move] += 1
    assert all(walk.counts[name] for name in ("deltas", "removed", "errors", "back", "gone"))
    assert walk.counts["other models"] > 0
