"""The native code that makes ids and bags, against NumPy."""

import copy
import pickle

import jax
import numpy as np
import pytest
from support.harness import assert_same_bits

import jzch

pytestmark = pytest.mark.host_index

LAYOUTS = {
    "plain": lambda keys: keys,
    "signed": lambda keys: keys.view(np.int64),
    "strided": lambda keys: np.repeat(keys, 2, axis=1)[:, ::2],
    "by-column": np.asfortranarray,
    "big-endian": lambda keys: keys.astype(">u8"),
    "big-endian-signed": lambda keys: keys.view(np.int64).astype(">i8"),
    "misaligned": lambda keys: np.frombuffer(b"." + keys.tobytes(), np.uint64, offset=1).reshape(
        keys.shape
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_integers_gives_the_same_words(rng, layout):
    keys = rng.integers(2**64, size=(7, 11), dtype=np.uint64)
    ids = jzch.ids(layout(keys))
    assert_same_bits([ids.low, ids.high], [each.astype(np.uint32) for each in (keys, keys >> 32)])


def test_each_entry_is_in_its_bag(rng):
    for _ in range(300):
        lengths = rng.integers(rng.choice([1, 3, 20, 70]), size=rng.integers(12))
        size, padding = lengths.sum(), rng.choice([0, 1, 16, 45])
        bags = jzch.bags(np.arange(size), lengths, pad_to=size + padding)
        bag_ids = np.repeat(np.arange(len(lengths) + 1), [*lengths, padding])
        np.testing.assert_array_equal(bags._arrays.bag_ids, bag_ids)
        np.testing.assert_array_equal(bags._arrays.counts, lengths)


def view_as_ids(low):
    return jzch.Ids(low, np.zeros_like(low), np.ones_like(low, bool))


@pytest.mark.parametrize("wrap", [np.asarray, view_as_ids], ids=["array", "ids"])
def test_a_caller_may_reuse_its_buffers(wrap):
    buffers = np.arange(6, dtype=np.uint32), np.int32([2, 4]), np.ones(6, np.float32)
    given = (wrap(buffers[0]), *buffers[1:])
    made = [jzch.bags(*given), jzch.ids(given[0]) if wrap is np.asarray else None]
    expected = jax.tree.map(np.copy, made)
    for array in buffers:
        array[:] = 0
    assert_same_bits(made, expected)


def test_no_result_can_be_written_to():
    """JAX reads the arrays in place, so a write would change a batch that is already queued."""
    ids, bags = jzch.ids([[1, 2], [3, None]]), jzch.bags([[1, 2], [3]], weights=[[1, 2], [3]])
    results = [
        *(ids, ids[[1, 0]], ids[:, ::-1].reshape(4), ids[0, 0], jzch.ids([ids, ids])),
        *(jzch.ids([[1], []], pad_to=2), jzch.Ids.from_words([1], 0), jzch.where(True, ids, None)),
        *(bags, bags[1:], bags.split(2), bags.split(2)[0], jzch.bags(bags, pad_to=8)),
        *(jzch.concatenate([each, each]) for each in (ids, bags)),
        *(copy.deepcopy((ids, bags)), pickle.loads(pickle.dumps((ids, bags), 4))),
        jax.tree.map(np.copy, (ids, bags)),
    ]
    for array in jax.tree.leaves(results):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
