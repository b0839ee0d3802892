"""torch's tensors and folders give what their arrays do. `make test-torch` runs these."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import assert_same_bits, by_id, normal
from support.torchrec_states import FOLDER, NAMES, WIDTH, assert_holds, key_value, recorded

import jzch
from jzch.interop import from_torchrec

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
sharded = pytest.importorskip("torch.distributed._shard.sharded_tensor")
dtensor = pytest.importorskip("torch.distributed.tensor")

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Please use DTensor"
)
KEYS, WEIGHT = [5, 2**40, 0, 9], "ec.embeddings.t.weight"


@pytest.fixture
def world(request):
    """This process as rank 0 of so many, in a group that sends nothing."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    size = request.param
    torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=size)
    yield size
    torch.distributed.destroy_process_group()


def tensors(state):
    return {key: torch.as_tensor(value) for key, value in state.items()}


def in_quarters(weight, world):
    """A ShardedTensor, whose lower half belongs to the last rank."""
    places = [([row, column], row // 2 * (world - 1)) for row in (0, 2) for column in (2, 0)]
    metadata = [sharded.ShardMetadata(at, [2, 2], f"rank:{rank}/cpu") for at, rank in places]
    own = [
        sharded.Shard(weight[row : row + 2, column : column + 2].contiguous(), each)
        for ((row, column), rank), each in zip(places, metadata, strict=True)
        if rank == 0
    ]
    overall = sharded.ShardedTensorMetadata(metadata, weight.size(), sharded.TensorProperties())
    return sharded.ShardedTensor._init_from_local_shards_and_global_metadata(own, overall)


def by_rows(weight, world):
    mesh = torch.distributed.init_device_mesh("cpu", (world,))
    return dtensor.DTensor.from_local(weight.chunk(world)[0], mesh, [dtensor.Shard(0)])


def test_the_folder_that_two_ranks_saved():
    outputs, tables = (
        recorded("two_ranks_outputs"),
        from_torchrec(FOLDER / "two_ranks", trusted=True),
    )
    assert sorted(tables) == sorted(NAMES)
    for name, table in tables.items():
        assert_holds(table, outputs[f"{name}/ids"], outputs[f"{name}/vectors"])


def test_a_folder_and_tensors_give_the_scores_and_state_that_arrays_do():
    def imported(source):
        empty = jzch.Table.create(32, WIDTH)
        state = jzch.optim.rowwise_adagrad(0.1).init(empty)
        tables, state = from_torchrec(source, {"distance": empty}, opt_state=state, trusted=True)
        return jax.tree.map(np.asarray, by_id(tables["distance"], state))

    expected = imported(recorded("two_ranks"))
    assert_same_bits(imported(FOLDER / "two_ranks"), expected)
    assert_same_bits(imported(tensors(recorded("two_ranks"))), expected)


def test_only_the_chosen_tables_entries_are_read(monkeypatch):
    read, read_data = [], dcp.FileSystemReader.read_data

    def spy(self, plan, planner):
        read.extend(item.storage_index.fqn for item in plan.items)
        return read_data(self, plan, planner)

    monkeypatch.setattr(dcp.FileSystemReader, "read_data", spy)
    from_torchrec(FOLDER / "two_ranks", ["lru"], trusted=True)
    assert [key for key in read if ".lru." not in key or "momentum" in key] == []
    assert sum(key.endswith("weight") for key in read) == 2  # Each rank's piece, once.


def test_a_folder_that_lacks_a_ranks_file(tmp_path):
    folder = shutil.copytree(FOLDER / "two_ranks", tmp_path / "copy")
    (folder / "__1_0.distcp").unlink()
    with pytest.raises(FileNotFoundError, match="__1_0"):
        from_torchrec(folder, trusted=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_parameter_of_each_dtype(dtype, rng, tmp_path):
    weight = torch.tensor(normal(rng, WIDTH, 4)).to(getattr(torch, dtype)).T
    state = tensors(key_value(KEYS, torch.nn.Parameter(weight)))
    dcp.save(state | {"note": "not a tensor"}, checkpoint_id=tmp_path)
    expected = weight.float().numpy().astype(jnp.bfloat16 if dtype == "bfloat16" else np.float32)
    for source in (state, tmp_path):
        assert_holds(from_torchrec(source, trusted=True)["t"], KEYS, expected)


@pytest.mark.parametrize("split", [in_quarters, by_rows])
@pytest.mark.parametrize("world", [1, 2], indirect=True)
def test_a_sharded_tensor_is_read_only_if_this_rank_has_all_of_it(split, world, rng, tmp_path):
    weight = normal(rng, 4, WIDTH)
    state = tensors(key_value(KEYS, weight)) | {WEIGHT: split(torch.tensor(weight), world)}
    if world == 1:
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
        for source in (state, tmp_path):
            assert_holds(from_torchrec(source, trusted=True)["t"], KEYS, weight)
    else:
        with pytest.raises(ValueError, match=f"'t' cannot .* only a part of '{WEIGHT}'"):
            from_torchrec(state)


def test_a_folder_with_a_vector_that_is_not_finite(rng, tmp_path):
    weight = normal(rng, 4, WIDTH)
    weight[1, 3] = np.nan
    dcp.save(tensors(key_value(KEYS, weight)), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=f"the id {KEYS[1]}, in row 1, is NaN"):
        from_torchrec(tmp_path, trusted=True)


def test_a_tensor_with_no_values():
    with pytest.raises(ValueError, match="meta device"):
        from_torchrec(tensors(key_value(KEYS, torch.empty(4, WIDTH, device="meta"))))
