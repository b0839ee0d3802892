"""Records the states in this folder from TorchRec on a CPU. README.md says what they hold.

Run it in an environment with TorchRec and no jzch: python record.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import hash_mc_evictions, mc_embedding_modules, mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

CPU = torch.device("cpu")
ROWS, WIDTH, BUCKETS, STEPS = 32, 4, 4, 12
FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 1e-3}
POLICIES = {
    "lfu": mc_modules.LFU_EvictionPolicy,
    "lru": mc_modules.LRU_EvictionPolicy,
    "distance": mc_modules.DistanceLFU_EvictionPolicy,
}
HASHED = {
    "hashed": {
        "eviction_policy_name": hash_mc_evictions.HashZchEvictionPolicyName.LRU_EVICTION,
        "eviction_config": hash_mc_evictions.HashZchEvictionConfig(["hashed"], single_ttl=24),
    },
    "ranged": {"input_hash_size": 2**62, "opt_in_prob": 50, "percent_reserved_slots": 25},
    "divided": {"inference_dispatch_div_train_world_size": True},
}


def pool_of(name):
    """The ids of a table's feature, most popular first. All but `lru` get more than they hold."""
    rng = np.random.default_rng(list(name.encode()))
    if name == "ranged":
        return rng.integers(0, 2**62, 60)
    edges = [0, 2**32, -5, -(2**63), 2**63 - 2, 7]
    return np.array([*edges, *rng.integers(-(2**63), 2**63 - 1, 10 if name == "lru" else 54)])


def managed(names, pooled, device):
    def index(name):
        if name in POLICIES:
            return mc_modules.MCHManagedCollisionModule(ROWS, device, POLICIES[name](), 2)
        return HashZchManagedCollisionModule(ROWS, device, BUCKETS, **HASHED[name])

    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    configs = [config(ROWS, WIDTH, name, feature_names=[name]) for name in names]
    indexes = mc_modules.ManagedCollisionCollection({n: index(n) for n in names}, configs)
    if pooled:
        vectors = torchrec.EmbeddingBagCollection(configs, device=device)
        return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(vectors, indexes, True)
    vectors = torchrec.EmbeddingCollection(configs, device=device)
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(vectors, indexes, True)


class Model(torch.nn.Module):
    def __init__(self, bags, sequences, device):
        super().__init__()
        self.names = {"bags": bags, "sequences": sequences}
        self.bags = managed(bags, True, device)
        self.sequences = managed(sequences, False, device)
        self.head = torch.nn.Linear(WIDTH, 1)

    def forward(self, inputs):
        """Each feature's vectors and rows, for its (values, lengths)."""
        vectors, rows = {}, {}
        for kind, names in self.names.items():
            values, lengths = (np.concatenate([inputs[n][i] for n in names]) for i in (0, 1))
            batch = torchrec.KeyedJaggedTensor(
                names, torch.tensor(values), lengths=torch.tensor(lengths)
            )
            found, remapped = getattr(self, kind)(batch)
            for name in names:
                vectors[name] = found[name] if kind == "bags" else found[name].values()
                rows[name] = remapped[name].values().numpy()
        return vectors, rows

    def indexes(self):
        for kind in self.names:
            yield from getattr(
                self, kind
            )._managed_collision_collection._managed_collision_modules.items()


def fill(name, index):
    """Does the GPU's part, since on a CPU the hashed module only reads. Returns the ids placed.

    An id goes to the first empty row from the one where the real kernel starts to look for it.
    """
    index.reset_intrainer_bulk_eval_mode()
    size = ROWS // BUCKETS
    usable = size - max(index.get_reserved_slots_per_bucket(), 0)
    rng, placed = np.random.default_rng(1), []
    for key in pool_of(name)[:22]:
        stored, _, offset = map(int, index.input_mapper(torch.tensor([key])))
        hour = int(rng.integers(490_000, 490_009))
        if not index._start_bucket <= offset // size < index._end_bucket:
            continue
        empty = torch.full((usable, 1), -1)
        start = torch.ops.fbgemm.zero_collision_hash(
            torch.tensor([stored]), empty, 1, True, -1, True
        )
        for step in range(usable):
            row = offset - index._start_bucket * size + (int(start[0]) + step) % usable
            if index._hash_zch_identities[row] == -1:
                index._hash_zch_identities[row] = stored
                if name == "hashed":
                    index._hash_zch_metadata[row] = hour
                placed.append(key)
                break
    return np.array(placed, np.int64)


def batch_of(rng, pools):
    lengths = np.array([3, 0, 5, 1, 4, 7])
    chances = {name: 1 / np.arange(3, len(pool) + 3) for name, pool in pools.items()}
    return {
        name: (rng.choice(pools[name], lengths.sum(), p=p / p.sum()), lengths)
        for name, p in chances.items()
    }


def backward(model, rng, inputs):
    vectors, _ = model(inputs)
    slopes = {name: rng.standard_normal(v.shape, np.float32) for name, v in vectors.items()}
    sum((vectors[name] * torch.tensor(slopes[name])).sum() for name in vectors).backward()
    return slopes


def everyone(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train(model, rng, after_backward=lambda: None):
    """Returns each table's held ids, and what TorchRec gives for them."""
    indexes = dict(model.indexes())
    pools = {name: pool_of(name) for name in indexes}
    placed = {name: fill(name, index) for name, index in indexes.items() if name in HASHED}
    for _ in range(STEPS):
        backward(model, rng, batch_of(rng, pools))
        after_backward()

    for index in indexes.values():
        index.eval()  # The mapping now stays as it is.
    singles = {name: (pool, np.arange(60) < len(pool)) for name, pool in pools.items()}
    _, rows = model({name: (pool, ones.astype(int)) for name, (pool, ones) in singles.items()})
    world = len(everyone(0))
    shared = [ROWS // world * (rank + 1) - 1 for rank in range(world)]
    held = {name: pools[name][~np.isin(rows[name], shared)] for name in pools}
    held |= {name: np.concatenate(everyone(keys)) for name, keys in placed.items()}

    bags = batch_of(np.random.default_rng(2), held)
    recorded = {f"{name}/ids": keys for name, keys in held.items()}
    recorded |= {f"{name}/vectors": found for name, found in vectors_of(model, held).items()}
    for name, output in model(bags)[0].items():
        recorded |= {f"{name}/values": bags[name][0], f"{name}/output": output.detach().numpy()}
    return held, recorded | {"lengths": bags["lfu"][1]}


def vectors_of(model, held):
    ones = {name: (np.arange(ROWS) < len(keys)).astype(int) for name, keys in held.items()}
    vectors, _ = model({name: (keys, ones[name]) for name, keys in held.items()})
    return {name: vectors[name].detach().numpy()[: len(keys)] for name, keys in held.items()}


def arrays_of(state, prefix=""):
    """A flat copy in NumPy, with every sharded tensor put together."""
    arrays = {}
    for key, value in state.items():
        if isinstance(value, dict):
            arrays |= arrays_of(value, f"{prefix}{key}.")
        elif isinstance(value, ShardedTensor):
            own = value.local_shards()[0].tensor.detach().numpy()
            arrays[prefix + key] = np.concatenate(everyone(own))
        elif isinstance(value, torch.Tensor):
            arrays[prefix + key] = value.detach().numpy().copy()
    return arrays


def one_rank():
    torch.manual_seed(0)
    model = Model(["lfu", "lru", "hashed"], ["distance", "ranged", "divided"], CPU)
    plain = torchrec.EmbeddingBagConfig(5, WIDTH, "plain", feature_names=["plain"])
    model.small = torchrec.EmbeddingBagCollection([plain])
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

    def step():
        optimizer.step()
        optimizer.zero_grad()

    _, recorded = train(model, np.random.default_rng(0), step)
    np.savez_compressed("one_rank.npz", **arrays_of(model.state_dict()))
    np.savez_compressed("one_rank_outputs.npz", **recorded)


def reset_momentum(self, pruned_indices, logical_table_ids, **_):
    """In place of the kernel that clears an evicted row's state, which only the GPU has."""
    self.split_optimizer_states()[int(logical_table_ids)][0][pruned_indices] = 0


def two_ranks(rank, rendezvous):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    SplitTableBatchedEmbeddingBagsCodegen.reset_embedding_weight_momentum = reset_momentum
    torch.manual_seed(rank)
    model = Model(["lfu", "lru", "hashed"], ["distance", "ranged"], torch.device("meta"))
    sharders = {
        "bags": ManagedCollisionEmbeddingBagCollectionSharder(
            EmbeddingBagCollectionSharder(fused_params=FUSED)
        ),
        "sequences": ManagedCollisionEmbeddingCollectionSharder(
            EmbeddingCollectionSharder(fused_params=FUSED)
        ),
    }
    plans = {
        kind: sharding_plan.construct_module_sharding_plan(
            getattr(model, kind),
            {name: sharding_plan.row_wise(compute_kernel="fused") for name in model.names[kind]},
            sharder,
            local_size=2,
            world_size=2,
            device_type="cpu",
        )
        for kind, sharder in sharders.items()
    }
    parallel = DistributedModelParallel(
        model,
        device=CPU,
        plan=ShardingPlan(plans),
        sharders=list(sharders.values()),
        init_data_parallel=False,
    )
    model, rng = parallel.module, np.random.default_rng(rank)
    held, recorded = train(model, rng)
    state = {"model": parallel.state_dict(), "optimizer": parallel.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id="two_ranks")  # The path goes into the files, so it is relative.
    arrays = arrays_of(state)

    steps = []
    for _ in range(3):
        inputs = batch_of(rng, held)
        steps.append(everyone((inputs, backward(model, rng, inputs))))
    for name, vectors in vectors_of(model, held).items():
        recorded[f"{name}/trained"] = vectors
        recorded[f"{name}/step_values"] = [[each[0][name][0] for each in step] for step in steps]
        recorded[f"{name}/step_slopes"] = [[each[1][name] for each in step] for step in steps]
    if rank == 0:
        np.savez_compressed("two_ranks.npz", **arrays)
        np.savez_compressed("two_ranks_outputs.npz", **recorded)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    one_rank()
    shutil.rmtree("two_ranks", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(two_ranks, (f"{folder}/rendezvous",), nprocs=2)
