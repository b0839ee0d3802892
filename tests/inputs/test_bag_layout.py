"""The offsets, segment ids and positions of bags, against a loop over their lengths."""

import jax
import numpy as np
import pytest
from support.sequences import joined, layout_of, properties

import jzch

ROOM = 12
PARTS = {
    "one": [[2, 0, 3, 1]],
    "full": [[6, 6, 0, 0], [0, 0, 0, 12]],
    "padding between": [[1, 2, 0, 0], [0, 3, 0, 1], [4, 0, 0, 0]],
    "an empty part": [[0] * 4, [0, 1, 0, 0], [0] * 4],
}
WAYS = {
    "host": lambda function: function,
    "device": lambda function: lambda given: function(jax.device_put(given)),
    "jit": jax.jit,
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def bags_of(lengths):
    """Most of the ids are missing, so that only the lengths tell them from padding."""
    return jzch.bags([[None, 7, None][:n] + [None] * (n - 3) for n in lengths], pad_to=ROOM)


def listed(arrays):
    assert all(each.dtype == np.int32 for each in arrays)
    return [each.tolist() for each in arrays]


@each_way
@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_joined_bags_and_batches(parts, way):
    expected = layout_of(parts, ROOM)
    assert listed(way(properties)(joined(map(bags_of, parts)))) == expected
    batch = joined(jzch.batch({"history": bags_of(each), "user": range(4)}) for each in parts)
    assert listed(way(lambda batch: properties(batch["history"]))(batch)) == expected


@each_way
def test_stacked_bags_have_those_of_each_batch(way):
    parts = PARTS["padding between"]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(bags_of, parts))
    expected = zip(*(layout_of([each], ROOM) for each in parts), strict=True)
    assert listed(way(properties)(stacked)) == list(map(list, expected))


@each_way
@pytest.mark.parametrize(("lengths", "room"), [([], 0), ([], 3), ([0, 0], 0)])
def test_no_bags_or_no_entries(lengths, room, way):
    bags = jzch.bags([[]] * len(lengths), pad_to=room)
    assert listed(way(properties)(bags)) == layout_of([lengths], room)


def test_bags_that_are_made_or_chosen_inside_jit():
    @jax.jit
    def both(values, lengths):
        bags = jzch.bags(values, lengths, pad_to=ROOM)
        return properties(bags), properties(bags[1:])

    whole, rest = both(jzch.ids(range(8)), np.int32([3, 0, 2]))
    assert listed(whole) == layout_of([[3, 0, 2]], ROOM)
    assert listed(rest) == layout_of([[0, 2]], ROOM)


def test_leaves_of_another_type_are_refused():
    with pytest.raises(TypeError, match=r"Bags\.positions got damaged"):
        _ = jax.tree.map(np.float32, bags_of([1, 2])).positions


@each_way
def test_new_weights_leave_joined_bags_in_place(way):
    parts = [jzch.bags([[1], [2]], pad_to=3), jzch.bags([[3, 4], []], pad_to=3)]
    given = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    table = jzch.insert(jzch.Table.create(10, 1), jzch.ids([1, 2, 3, 4]), [[1], [2], [3], [4]])
    weights = np.array([10, 20, np.nan, 30, 40, 50], np.float32)

    def total(weights, given):
        return jzch.lookup(table, jzch.bags(given, weights=weights), combiner="sum").sum()

    weighted = way(lambda given: jzch.bags(given, weights=weights))(given)
    assert weighted.segment_ids.tolist() == [0, 1, -1, 2, 2, -1]
    assert jzch.lookup(table, weighted, combiner="sum")[:, 0].tolist() == [10, 40, 250, 0]
    assert way(lambda given: jax.grad(total)(weights, given))(given).tolist() == [1, 2, 0, 3, 4, 0]
    assert jzch.bags(given, weights=weights, keep_last=1).weights.tolist() == [10, 20, 40, 0]
    with pytest.raises(ValueError, match="one weight for each value"):
        jzch.bags(given, weights=weights[:4])
