"""A leaf comes back from a checkpoint as it was, or is refused by its name before any writing."""

import datetime
import os

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jzch.checkpoint import RestoreArgs, SaveArgs, restore, save

TEXT = np.dtypes.StringDType()
# Each saved leaf, and what `like` has in its place.
LEAVES = {
    "huge": (-(2**100) - 1, 0),
    "unsigned": (2**63 + 1, 0),
    "small": (5, 2**100),
    "int64": (np.array([2**60 + 1]), np.zeros(1, np.int64)),
    "float64": (np.array([0.1]), np.zeros(1)),
    "big-endian": (np.arange(3, dtype=">i8"), np.zeros(3, ">i8")),
    "str": (np.array([["jazz", "fölk\0 x"]]), np.array([["", ""]])),
    "bytes": (np.array([b"a\0b"]), np.array([b""])),
    "object": (np.array(["\ud800", None, 2**70, 0.1, True], object), np.empty(5, object)),
    "text": (np.array(["jazz"], TEXT), np.array([""], TEXT)),
    "empty": (np.array([], object), np.array([], object)),
    "times": (np.array(["2020-01-01T01:02:03", "NaT"], "M8[s]"), np.zeros(2, "M8[D]")),
    "time": (np.datetime64("2020-02"), np.datetime64("1970")),
    "span": (np.timedelta64(3, "ms"), np.timedelta64(0, "s")),
    "records": (np.array([(1, "ab")], "i8,U2"), np.zeros(1, "i8,U1")),
}
SAVED, LIKE = ({name: pair[i] for name, pair in LEAVES.items()} for i in (0, 1))


def assert_saved(found):
    assert {k: repr(v) for k, v in found.items()} == {k: repr(v) for k, v in SAVED.items()}


def test_text_times_and_wide_numbers_come_back(tmp_path):
    save(tmp_path, SAVED)
    assert_saved(restore(tmp_path, LIKE))
    for name, like in [
        ("str", np.array([""])),
        ("times", np.array(["", ""])),
        ("huge", np.int64(0)),
    ]:
        with pytest.raises(ValueError, match=f"'{name}' was saved as"):
            restore(tmp_path, {name: like})


def test_a_manager_keeps_them_too(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=SaveArgs(SAVED))
        manager.wait_until_finished()
        assert_saved(manager.restore(1, args=RestoreArgs(LIKE)))


def test_a_sampler_goes_on_where_it_was(tmp_path):
    sampler, other = np.random.default_rng(3), np.random.default_rng(4).bit_generator
    save(tmp_path, sampler.bit_generator.state["state"])
    other.state = other.state | {"state": restore(tmp_path, other.state["state"])}
    assert np.random.Generator(other).random() == sampler.random()


@pytest.mark.parametrize(
    "leaf",
    [
        np.ma.array([1, 2], mask=[0, 1]),
        np.array([datetime.date(2020, 1, 1)]),
        np.zeros(1, [("name", object)]),
        np.ones(2, jnp.uint4),
        datetime.date(2020, 1, 1),
    ],
    ids=["masked", "objects", "records", "uint4", "date"],
)
def test_any_other_leaf_is_refused_by_its_name(leaf, tmp_path):
    with pytest.raises(TypeError, match=r"tree\['odd'\]"):
        save(tmp_path / "run", {"odd": leaf, "step": 1})
    assert not os.listdir(tmp_path)


def test_a_number_is_never_cast_to_another(tmp_path):
    save(tmp_path, {"float": 1e300, "array": np.float32([3.4e38]), "int": 2**53 + 1, "inf": np.inf})
    likes = {"float": jnp.float32(0), "array": jnp.zeros(1, jnp.bfloat16), "int": 0.0}
    for name, like in likes.items():
        with pytest.raises(ValueError, match=f"'{name}' (has a number too large|was saved as)"):
            restore(tmp_path, {name: like})
    assert restore(tmp_path, {"inf": jnp.float32(0)})["inf"] == np.inf


def test_only_strings_become_text(tmp_path):
    save(tmp_path, {"words": np.array(["a", "b"], object), "gaps": np.array(["a", None], object)})
    like = np.array(["", ""], TEXT)
    assert restore(tmp_path, {"words": like})["words"].tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="'gaps' was saved as object"):
        restore(tmp_path, {"gaps": like})
