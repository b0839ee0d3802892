"""Seeded jagged features, each with the matrix that makes its vectors from a dense table's."""

import jax
import jax.numpy as jnp
import numpy as np

import jzch
from support.harness import UNIT_SGD, apply, assert_close, normal

KEYS, EXAMPLES, ROOM = 40, 4, 16
EVERY_KEY = jzch.ids(np.arange(KEYS) << 31)
HELD = np.arange(KEYS) % 2 == 0
WIDTHS = {"item": 4, "tag": 6}
FEATURES = {
    "history": jzch.Feature("item", pooled=False),
    "target": jzch.Feature("item"),
    "dwell": jzch.Feature("tag", pooled=False),
    "tags": jzch.Feature("tag", "mean"),
    "negatives": jzch.Feature("item", touch=False),
    "skipped": jzch.Feature("item", pooled=False, touch=False),
}
TOUCHED = [name for name, feature in FEATURES.items() if feature.touch]


def joined(parts):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def layout_of(parts, room):
    """The offsets, segment ids and positions of joined parts, each a list of bags' lengths."""
    offsets, segment_ids, positions, end = [], [], [], 0
    for lengths in parts:
        for length in lengths:
            offsets.append(len(positions))
            segment_ids += [len(offsets) - 1] * length
            positions += range(length)
            end = len(positions)
        segment_ids += [-1] * (room - sum(lengths))
        positions += [0] * (room - sum(lengths))
    return [[*offsets, end], segment_ids, positions]


def properties(bags):
    return [bags.offsets, bags.segment_ids, bags.positions]


class Example:
    """The features of `parts` batches that are joined leaf by leaf, with padding between them."""

    def __init__(self, seed, parts=1, names=FEATURES):
        self.rng, self.picks = np.random.default_rng(seed), {name: [] for name in names}
        self.parts = [{name: self._feature(name) for name in names} for _ in range(parts)]
        self.picks = {name: np.concatenate(each) for name, each in self.picks.items()}
        self.cotangents = {
            name: normal(self.rng, len(picks), WIDTHS[FEATURES[name].table])
            for name, picks in self.picks.items()
        }

    def _feature(self, name):
        lengths = self.rng.permutation([0, 1, 3, self.rng.integers(ROOM - 3)])
        count = EXAMPLES if name in ("target", "negatives") else lengths.sum()
        keys, missing = self.rng.integers(KEYS, size=count), self.rng.random(count) < 0.2
        ids, picks = np.ma.masked_array(keys << 31, missing), np.eye(KEYS)[keys] * ~missing[:, None]
        if name in ("target", "negatives"):
            self.picks[name].append(picks)
            return jzch.ids(ids)
        weights = normal(self.rng, count) if name == "dwell" else None
        if name == "tags":
            sums = np.repeat(np.eye(EXAMPLES), lengths, axis=1) @ picks
            self.picks[name].append(sums / np.maximum(sums.sum(1, keepdims=True), 1))
        else:
            picks = picks if weights is None else picks * weights[:, None]
            self.picks[name].append(np.pad(picks, ((0, ROOM - count), (0, 0))))
        return jzch.bags(ids, lengths, weights, pad_to=ROOM)

    def given(self, pack=dict):
        return joined([pack(part) for part in self.parts])

    def vectors(self, dense):
        return {name: picks @ dense[FEATURES[name].table] for name, picks in self.picks.items()}

    def held_after(self, table):
        own = [name for name in self.picks if name in TOUCHED and FEATURES[name].table == table]
        return np.any([HELD, *(self.picks[name].any(0) for name in own)], axis=0)

    def stepped(self, dense):
        """The tables after a step of SGD. Only the ids that then have a row are trained."""
        after = {name: each.copy() for name, each in dense.items()}
        for name, picks in self.picks.items():
            table = FEATURES[name].table
            after[table] -= picks.T @ self.cotangents[name] * self.held_after(table)[:, None]
        return after


def collection(sharding=None, **options):
    tables = {name: jzch.TableConfig(256, width, **options) for name, width in WIDTHS.items()}
    return jzch.Collection(tables, FEATURES, sharding=sharding)


def half_filled(embed):
    params, rng = embed.init(0), np.random.default_rng(9)
    for name, width in WIDTHS.items():
        table = jzch.insert(embed.table(params, name), EVERY_KEY[HELD], normal(rng, 20, width))
        params = embed.with_table(params, name, table)
    return params


def dense(embed, params):
    ids = EVERY_KEY.to_numpy()
    tables = {name: embed.table(params, name) for name in WIDTHS}
    return {name: np.array(jzch.lookup(table, jzch.ids(ids))) for name, table in tables.items()}


def loss_of(params, embed, given, cotangents):
    found = embed.lookup(params, given)
    return sum(jnp.sum(found[name] * each) for name, each in cotangents.items()), found


def step(embed, params, given, cotangents, loss=loss_of):
    (_, found), grads = jzch.value_and_grad(loss, True)(params, embed, given, cotangents)
    return apply(UNIT_SGD, params, UNIT_SGD.init(params), grads)[0], found


def assert_dicts_close(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert_close(found[name], each)


def assert_stepped(embed, example, before, after):
    assert_dicts_close(dense(embed, after), example.stepped(dense(embed, before)))
    for name in WIDTHS:
        held = jzch.items(embed.table(after, name))[0] >> 31
        assert held.tolist() == np.flatnonzero(example.held_after(name)).tolist()
