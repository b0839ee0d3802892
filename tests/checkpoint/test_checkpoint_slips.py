"""Trees and folders with which a checkpoint could lose or mix up data without a word."""

import jax
import numpy as np
import pytest
from support.harness import OPTIMIZERS, held, train

import jzch
from jzch.checkpoint import restore, save

TX = OPTIMIZERS["adagrad"]


def touch(table, state, keys):
    return train(TX, table, state, jzch.ids(keys), np.ones((len(keys), 2), np.float32))


def test_state_is_not_rehashed_by_an_edited_copy_of_its_table(tmp_path):
    table = jzch.Table.create(100, 2)
    table, state = touch(table, TX.init(table), range(20))
    save(tmp_path, {"export": jzch.remove(table, jzch.ids([3])), "params": table, "opt": state})
    big = jzch.Table.create(400, 2)
    with pytest.raises(ValueError, match="only its own table"):
        restore(tmp_path, {"export": big, "params": big, "opt": TX.init(big)})


@pytest.mark.parametrize(("capacity", "admitted"), [(100, set(range(20))), (400, set())])
def test_waiting_ids_keep_their_counts_unless_the_table_is_rehashed(tmp_path, capacity, admitted):
    def create(capacity):
        table = jzch.Table.create(capacity, 2, admission=jzch.admit.after(2, memory=8))
        return table, TX.init(table)

    save(tmp_path, touch(*create(100), range(20)))
    table, state = restore(tmp_path, create(capacity))
    assert jzch.stats(table).waiting == 20
    assert held(touch(table, state, range(20))[0]) == admitted


def test_a_key_named_value_is_not_taken_for_a_flax_box(tmp_path):
    tree = {"policy": {"kernel": np.ones(2)}, "value": {"kernel": np.full(2, 9.0)}}
    save(tmp_path, tree)
    with pytest.raises(ValueError, match="several parts"):
        restore(tmp_path, tree["policy"])
    assert restore(tmp_path, {"policy": tree["policy"]})["policy"]["kernel"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("like", "message"),
    [(jax.ShapeDtypeStruct((2,), np.int64), "32 bits"), (np.zeros(0, np.int64), "was saved as")],
)
def test_a_dense_leaf_is_never_cut_short(tmp_path, like, message):
    save(tmp_path, {"seen": np.array([2**40 + 5, 7]), "step": 1})
    with pytest.raises(ValueError, match=message):
        restore(tmp_path, {"seen": like, "step": 0})


def test_overwriting_deletes_no_other_file(tmp_path):
    save(tmp_path, {"step": 1})
    (tmp_path / "vocab.txt").write_text("x")
    with pytest.raises(FileExistsError, match=r"vocab\.txt"):
        save(tmp_path, {"step": 2}, overwrite=True)


def test_an_overwrite_stopped_between_its_renames_survives_a_new_empty_folder(tmp_path):
    save(folder := tmp_path / "run", {"step": 1})
    folder.rename(tmp_path / ".run.jzch-old")
    folder.mkdir()
    assert restore(folder, {"step": 0}) == {"step": 1}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(folder, {"step": 2})
    save(folder, {"step": 2}, overwrite=True)
    assert restore(folder, {"step": 0}) == {"step": 2}
