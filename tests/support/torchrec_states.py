"""TorchRec's states: those recorded in data/torchrec, and small ones in the same layout."""

import numpy as np

import jzch
from support import ROOT

FOLDER = ROOT / "tests/data/torchrec"
WIDTH = 4
BAGS = ["lfu", "lru", "hashed"]
NAMES = [*BAGS, "distance", "ranged"]


def recorded(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


def key_of(state, table, field):
    (key,) = (key for key in state if key.endswith(f".{table}.{field}"))
    return key


def entry(state, table, field):
    return state[key_of(state, table, field)]


def sorted_ids(keys, rows, weight, **more):
    """A table "t" behind an MCH module."""
    fields = {"_mch_sorted_raw_ids": keys, "_mch_remapped_ids_mapping": rows, **more}
    prefix = "_managed_collision_collection._managed_collision_modules.t."
    state = {prefix + name: np.array(values, np.int64) for name, values in fields.items()}
    return state | {"_embedding_module.embedding_bags.t.weight": weight}


def hashed(keys, weight, buckets, hours=None):
    """A table "t" behind a hashed module. -1 is an empty row."""
    fields = {"identities": keys, "bucket": buckets, "metadata": hours}
    prefix = "_managed_collision_collection._managed_collision_modules.t._hash_zch_"
    state = {
        prefix + name: np.array(values, np.int32 if name == "metadata" else np.int64).reshape(-1, 1)
        for name, values in fields.items()
        if values is not None
    }
    return state | {"_embedding_module.embedding_bags.t.weight": weight}


def whole_rows(keys, vectors, after, offset=0):
    """A key-value table whose rows have a header before each vector, and columns after it."""
    header = np.stack([np.add(keys, offset), [2**63 - 7] * len(keys)], axis=1).view(vectors.dtype)
    return key_value(keys, np.hstack([header, vectors, after]))


def with_optimizer(state, **arrays):
    """Adds the fused optimizer's state for the table "t"."""
    (key,) = (key for key in state if key.endswith(".weight"))
    return state | {"state": {key: {f"t.{name}": array for name, array in arrays.items()}}}


def key_value(keys, weight):
    """A virtual table "t" with two buckets."""
    return {
        "ec.embeddings.t.weight": weight,
        "ec.embeddings.t.weight_id": np.array(keys, np.int64).reshape(-1, 1),
        "ec.embeddings.t.bucket": np.array([[len(keys)], [0]]),
    }


def assert_holds(table, keys, vectors):
    """Asserts that the table holds exactly these ids, with these vectors bit for bit."""
    keys = np.array(keys, np.int64).view(np.uint64)
    order, (held, found) = np.argsort(keys), jzch.items(table)
    assert held.tolist() == keys[order].tolist()
    assert (found.dtype, found.tobytes()) == (vectors.dtype, vectors[order].tobytes())
