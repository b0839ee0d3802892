"""Reads from a table's arrays where its ids lie."""

import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from support.invariants import GOLDEN, mix, scale
from support.meshes import Layout


def split_over(devices):
    return devices and NamedSharding(Layout((devices,)).mesh, P("x"))


def shards_of_ids(table, keys, shards):
    """The shard that each id belongs to, held or not."""
    words = np.asarray(table.layout)[0, table._spec.selected]
    count, first, run, stride = words[:4].tolist()
    hashes = mix(np.asarray(keys, np.uint64) ^ mix(words[4:6].copy().view(np.uint64) + GOLDEN))
    segments = scale(hashes >> 32, count)
    positions = first + segments // run * stride + segments % run
    return (positions // (len(table.layout) // shards)).tolist()


def assert_lies_as_its_spec_says(table):
    places = [[table_spec.segments, *table_spec.place] for table_spec in table._spec.tables]
    assert (np.asarray(table.layout)[:, :, :4] == places).all()
