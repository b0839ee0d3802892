"""What cannot be imported exactly is refused by name, before anything is donated."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from support.harness import normal
from support.invariants import segment_of
from support.torchrec_states import FOLDER, WIDTH, key_of, key_value, recorded, sorted_ids

import jzch
from jzch.interop import from_torchrec

TX = jzch.optim.rowwise_adagrad(0.1)
IDS, ROWS, IDENTITIES = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_hash_zch_identities"


def empty(capacity=32, width=WIDTH, **options):
    return jzch.Table.create(capacity, width, **options)


def copied(array, source, target):
    array[target] = array[source]
    return array


def refused(name, text):
    return pytest.raises(ValueError, match=f"table '{name}' cannot be imported: .*{text}")


@pytest.mark.parametrize(
    ("name", "field", "change", "text"),
    [
        ("lfu", "weight", lambda a: a[:16], "32 mappings and 16 vectors"),
        ("lfu", "weight", lambda a: np.tile(a, (2, 1)), "32 mappings and 64 vectors"),
        ("lfu", "weight", np.ravel, r"shape \(128,\)"),
        ("lfu", "weight", lambda a: a.view(np.uint8), "quantized"),
        ("lfu", "weight", lambda a: a.astype(np.float64), "float64"),
        ("lfu", "weight", lambda a: a.tolist(), "of type list"),
        ("lfu", "weight", None, "no vectors"),
        ("lfu", IDS, lambda a: a[:-2], "30 sorted ids, but mappings for 32"),
        ("lfu", IDS, lambda a: a.astype(np.float64), "float64, not int64"),
        ("lfu", IDS, lambda a: a.astype(np.int32), "int32, not int64"),
        ("lfu", IDS, lambda a: copied(a, 0, 16), "holds the id -9223372036854775808 in each"),
        ("lfu", IDS, None, "kind that jzch does not know"),
        ("lfu", ROWS, None, "lacks"),
        ("lfu", ROWS, lambda a: a + 1, "from 1 to 32, but its weight has 32 rows"),
        ("lfu", ROWS, lambda a: a - 1, "from -1 to 30"),
        ("lfu", ROWS, lambda a: a % 16, "both map to row"),
        ("lfu", "_mch_counts", lambda a: a[:16], r"_mch_counts' has shape \(16,\)"),
        ("lfu", "_output_segments_tensor", None, "older than 1.0"),
        ("hashed", "weight", lambda a: a[:16], r"has shape \(32, 1\)"),
        ("hashed", IDENTITIES, lambda a: a.astype(np.int32), "hashes of 64-bit ids"),
        ("hashed", IDENTITIES, lambda a: copied(a, a[:8].argmax(), slice(8)), "holds the id"),
    ],
)
def test_a_damaged_table(name, field, change, text):
    state = recorded("two_ranks")
    key = key_of(state, name, field)
    old = state.pop(key)
    with refused(name, text):
        from_torchrec(state if change is None else state | {key: change(old)})


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_arrays(rank):
    state = recorded("two_ranks")
    local = {k: np.split(v, 2)[rank] if len(v) == 32 else v for k, v in state.items()}
    with refused("lfu", "pass those of all the ranks"):
        from_torchrec(local, ["lfu"])


def test_a_table_with_no_id_mapping():
    with refused("plain", "no id mapping"):
        from_torchrec(recorded("one_rank"), ["lfu", "plain"])
    with refused("plain", "no id mapping"):
        from_torchrec({k: v for k, v in recorded("one_rank").items() if "divided" not in k})


def test_a_module_that_stored_divided_ids():
    state, outputs = recorded("one_rank"), recorded("one_rank_outputs")
    stored = state[key_of(state, "divided", IDENTITIES)]
    assert np.isin(outputs["divided/ids"] // 4, stored).all()
    with refused("divided", "only a part of each id"):
        from_torchrec(state, ["divided"])


def test_a_key_value_table_whose_parts_disagree(rng):
    with refused("t", r"weight_id' has shape \(2, 1\)"):
        from_torchrec(key_value([1, 2], normal(rng, 3, WIDTH)))
    with refused("t", "holds the id 0 in each"):
        from_torchrec(key_value([0, 0], normal(rng, 2, WIDTH)))
    with refused("t", "counts 5 ids"):
        buckets = {"ec.embeddings.t.bucket": np.array([[5]])}
        from_torchrec(key_value([1, 2], normal(rng, 2, WIDTH)) | buckets)


def test_a_table_that_does_not_fit_leaves_the_others_usable():
    state, first = recorded("two_ranks"), empty()
    with refused("lfu", "holds 30 ids, but its new table has a capacity of 29"):
        from_torchrec(state, {"lru": first, "lfu": empty(29)})
    with refused("lfu", "4 features, but its new table has 3"):
        from_torchrec(state, {"lru": first, "lfu": empty(width=3)})
    assert jzch.stats(from_torchrec(state, {"lru": first})["lru"]).size == 16
    with pytest.raises(ValueError, match="'lru' was donated"):
        from_torchrec(state, {"lru": first})


def test_ids_that_crowd_one_segment_are_not_lost_in_silence(rng):
    table, keys = empty(200, segments=4), np.arange(2000, dtype=np.uint64)
    keys = keys[segment_of(table, keys) == 0][:200]
    with refused("t", "found their segment of the new table full"):
        from_torchrec(sorted_ids(keys, range(200), normal(rng, 200, WIDTH)), {"t": table})


def test_tables_that_cannot_be_filled():
    state, table = recorded("two_ranks"), empty()
    with pytest.raises(ValueError, match="two share one"):
        from_torchrec(state, {"lfu": table, "lru": table})
    with pytest.raises(ValueError, match="'lfu' must be empty"):
        from_torchrec(state, {"lfu": from_torchrec(state, {"lru": empty()})["lru"]})
    with pytest.raises(TypeError, match=r"needs a jzch\.Table"):
        from_torchrec(state, {"lfu": jzch.TableConfig(32, WIDTH)})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda table: from_torchrec(state, {"lfu": table}))(table)


def test_optimizer_state_that_cannot_carry_over():
    state, table = recorded("two_ranks"), empty()
    key, opt_state = key_of(state, "lfu", "momentum1"), TX.init(table)
    with pytest.raises(ValueError, match="dict of the empty tables"):
        from_torchrec(state, ["lfu"], opt_state=opt_state)
    with refused("lfu", "no momentum1"):
        from_torchrec(recorded("one_rank"), {"lfu": table}, opt_state=opt_state)
    with refused("lfu", "No other optimizer's state"):
        adam = state | {key: np.zeros((32, WIDTH), np.float32)}
        from_torchrec(adam, {"lfu": table}, opt_state=opt_state)
    with refused("lfu", "Pass only one"):
        from_torchrec(state | {f"old.{key}": state[key]}, {"lfu": table}, opt_state=opt_state)
    with refused("lfu", "that of adam"):
        from_torchrec(state, {"lfu": table}, opt_state=jzch.optim.adam(0.1).init(table))
    with refused("lfu", "no state that belongs"):
        from_torchrec(state, {"lfu": empty(seed=1)}, opt_state=opt_state)
    twins = {"lfu": table, "lru": empty()}
    with refused("lfu", "different seeds"):
        from_torchrec(state, twins, opt_state=TX.init(twins))


def test_wrong_arguments():
    state = recorded("two_ranks")
    with pytest.raises(ValueError, match=r"no table 'fu'.*'model\.bags\.lfu'"):
        from_torchrec(state, ["fu"])
    with pytest.raises(TypeError, match="a list of names"):
        from_torchrec(state, "lfu")
    with pytest.raises(TypeError, match=r"model\.state_dict\(\)"):
        from_torchrec(object())
    with pytest.raises(ValueError, match="no TorchRec table"):
        from_torchrec({"head.weight": np.ones((1, 4))})
    with pytest.raises(ValueError, match="twice"):
        from_torchrec([state, state])
    with pytest.raises(TypeError, match="True or False"):
        from_torchrec(FOLDER / "two_ranks", trusted="no")


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_an_untrusted_folder_is_not_unpickled(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"is a pickle.*trusted=True"):
        from_torchrec(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_paths_that_are_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.metadata"):
        from_torchrec(tmp_path, trusted=True)
    with pytest.raises(ValueError, match="is a file"):
        from_torchrec(FOLDER / "two_ranks.npz", trusted=True)


def test_a_folder_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="needs torch"):
        from_torchrec(FOLDER / "two_ranks", trusted=True)


@pytest.mark.slow
def test_arrays_never_import_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    state = f"numpy.load({str(FOLDER / 'two_ranks.npz')!r})"
    code = f"import jzch, numpy; print(*jzch.interop.from_torchrec({state}, ['lru']))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"lru"), done.stderr
