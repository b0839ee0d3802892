"""What cannot be imported exactly is refused by name, before anything is donated."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.harness import normal
from support.invariants import segment_of
from support.torchrec_states import (
    FOLDER,
    WIDTH,
    assert_holds,
    hashed,
    key_of,
    key_value,
    recorded,
    sorted_ids,
    whole_rows,
    with_optimizer,
)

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
        ("hashed", IDENTITIES, lambda a: copied(a, a[:8].argmax(), -1), "as raw ids would"),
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


@pytest.mark.parametrize("by", ["remainder", "range"])
@pytest.mark.parametrize("buckets", [2, 8])
def test_divided_ids_are_not_taken_for_buckets_of_different_sizes(by, buckets, rng):
    keys, length = rng.choice(2**20, 1000, replace=False), 2**20 // buckets
    homes, stored = np.divmod(keys, length) if by == "range" else np.divmod(keys, buckets)[::-1]
    with refused("t", "only a part of each id"):
        in_rows = stored[np.argsort(homes, kind="stable")]
        from_torchrec(hashed(in_rows, normal(rng, 1000, WIDTH), buckets))


def test_copies_of_an_id_among_which_the_state_cannot_choose(rng):
    weight = normal(rng, 4, WIDTH)
    with refused("t", "the id 7 in several rows.*Add .*_hash_zch_bucket"):
        from_torchrec(hashed([7, 1, 7, 2], weight, None, [5, 5, 6, 5]))
    with refused("t", r"the id 8 in each of the rows \[0 2\]"):  # The buckets have 3 rows and 1.
        from_torchrec(hashed([8, 2, 8, 1], weight, 2, [5, 5, 5, 5]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_a_vector_that_is_not_finite(value, dtype, rng, monkeypatch):
    monkeypatch.setattr("jzch._ops._stream.BLOCK_BYTES", 256)
    keys, rows = np.arange(40) - 50, rng.permutation(40)
    weight = normal(rng, 40, WIDTH).astype(dtype)
    weight[37, 2] = value
    states = {
        keys[rows == 37][0]: sorted_ids(keys, rows, weight),
        keys[37]: hashed(keys, weight, 1),
        37: whole_rows(np.arange(40), weight, weight[:, :0]),
    }
    for key, state in states.items():
        with refused("t", f"the id {key}, in row 37, is NaN or infinite"):
            from_torchrec(state, {"t": empty(40)})
    with refused("t", "the id 37, in row 37, is NaN or infinite"):
        from_torchrec(key_value(np.arange(40), weight))


def test_a_vector_that_bfloat16_would_round_to_infinity():
    weight = np.full((1, WIDTH), np.finfo(np.float32).max)
    with refused("t", "the id 5, in row 0, is NaN or infinite as bfloat16"):
        from_torchrec(key_value([5], weight), {"t": empty(dtype=jnp.bfloat16)})


def test_a_vector_that_is_not_finite_costs_no_table_of_the_collection():
    state, ones = recorded("two_ranks"), np.ones((1, WIDTH), np.float32)
    state[key_of(state, "lru", "weight")][:] = np.nan
    configs = {name: jzch.TableConfig(32, WIDTH) for name in ("lfu", "lru", "own")}
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    model.set_table("own", jzch.insert(model.table("own"), jzch.ids([7]), ones))
    for tables in ({"lru": model.table("lru")}, {"lru": None}):
        with refused("lru", "NaN"):
            from_torchrec(state, {"lfu": model.table("lfu")} | tables)
    assert_holds(model.table("own"), [7], ones)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0])
def test_a_sum_of_squares_that_cannot_be_one(value, rng):
    state, table = sorted_ids([3, 9], [1, 0], normal(rng, 2, WIDTH)), empty()
    source = with_optimizer(state, momentum1=np.float32([1, value]))
    with refused("t", f"momentum1 of the id 3, in row 1, is {value}"):
        from_torchrec(source, {"t": table}, opt_state=TX.init(table))


@pytest.mark.parametrize(
    "others", [["prev_iter", "iter"], ["prev_iter", "row_counter"], ["sparse_ema"], ["momentum2"]]
)
def test_an_optimizer_that_keeps_more_than_momentum1(others, rng):
    weight, table = normal(rng, 2, WIDTH), empty()
    arrays = dict.fromkeys(["momentum1", *others], np.ones(2, np.float32))
    source = with_optimizer(hashed([7, 8], weight, 1), **arrays)
    with refused("t", f"keeps {', '.join(others)} beside momentum1.*pass no opt_state"):
        from_torchrec(source, {"t": table}, opt_state=TX.init(table))
    assert_holds(from_torchrec(source, {"t": table})["t"], [7, 8], weight)


def test_two_halves_are_taken_for_a_float32_only_in_whole_rows():
    halves, table = np.ones((2, 2), np.float16), empty(width=2)
    source = with_optimizer(key_value([7, 8], halves), momentum1=halves)
    with refused("t", "No other optimizer's state"):
        from_torchrec(source, {"t": table}, opt_state=TX.init(table))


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
