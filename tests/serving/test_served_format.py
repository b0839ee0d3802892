"""Files that were written in format 1 open, and their folder can be continued."""

import math
import shutil

import jax.numpy as jnp
import pytest
from data.served_1 import DTYPES, FIRST, FOLDER, SECOND, table_of
from support.served import assert_same_table

from jzch.serving import Publisher, Replica, load


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_saved_table_opens(dtype):
    found = load(FOLDER / "frozen.safetensors")
    assert (found[dtype].storage, found["more"][0].tolist()) == (dtype, [0, 1])
    assert_same_table(found[dtype], table_of(FIRST))


def test_a_folder_is_followed_and_continued(tmp_path):
    replica = Replica(folder := shutil.copytree(FOLDER / "versions", tmp_path / "versions"))
    assert replica.refresh() == replica.params["number"] == 2
    assert_same_table(replica.params["table"], table_of(SECOND), [*FIRST])
    Publisher(folder, "int8").publish({"table": table_of(FIRST), "number": jnp.int32(3)})
    assert replica.refresh() == replica.params["number"] == 3
    assert_same_table(replica.params["table"], table_of(FIRST), [*SECOND])


def test_a_folder_is_rolled_back_into_before_and_after_it_is_continued(tmp_path):
    replica = Replica(folder := shutil.copytree(FOLDER / "versions", tmp_path / "versions"))

    def visit(*numbers):
        for number in numbers:
            assert replica.refresh(number) == replica.params["number"] == number
            expected = table_of(SECOND if number == 2 else FIRST)
            assert_same_table(replica.params["table"], expected, [*FIRST, *SECOND])
            assert math.isnan(replica.stats()["age_seconds"]) == (number < 3)

    visit(2, 1)
    with pytest.raises(ValueError, match="It has versions 1 to 2"):
        replica.refresh(3)
    Publisher(folder, "int8").publish({"table": table_of(FIRST), "number": jnp.int32(3)})
    visit(3, 2, 1, 3)
