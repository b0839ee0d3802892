"""Records early_<version>.npz from a TorchRec older than 1.0: python record_early.py 0.8.0"""

import sys
from pathlib import Path

import numpy as np
import torch
import torchrec
from torchrec.modules import mc_embedding_modules, mc_modules

HELD, HASHED = 16, 8


def singles(keys):
    return torchrec.KeyedJaggedTensor(
        ["early"], torch.tensor(keys), lengths=torch.ones(len(keys), dtype=torch.int64)
    )


torch.manual_seed(0)
rng, pool = np.random.default_rng(0), np.arange(30) * 10**12
configs = [torchrec.EmbeddingBagConfig(HELD + HASHED, 4, "early", feature_names=["early"])]
index = mc_modules.MCHManagedCollisionModule(
    zch_size=HELD,
    device=torch.device("cpu"),
    eviction_policy=mc_modules.DistanceLFU_EvictionPolicy(),
    eviction_interval=1,
    mch_size=HASHED,
    mch_hash_func=lambda keys, size: keys % size,
)
model = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
    torchrec.EmbeddingBagCollection(configs),
    mc_modules.ManagedCollisionCollection({"early": index}, configs),
    return_remapped_features=True,
)
for _ in range(5):
    model(singles(rng.choice(pool, 20)))
vectors, rows = model.eval()(singles(pool))
held = rows.values().numpy() < HELD
np.savez_compressed(
    Path(__file__).with_name(f"early_{sys.argv[1]}.npz"),
    ids=pool[held],
    vectors=vectors.values().detach().numpy()[held],
    **{key: value.numpy() for key, value in model.state_dict().items()},
)
