"""How tiered_1/ was made. Never remake it: later versions must open its checkpoint and its store.

    JAX_NUM_CPU_DEVICES=2 PYTHONPATH=tests python tests/data/tiered_1.py

`run` is a checkpoint from two devices. `store` is the closed DiskStore of a run on one, and
`cache.npz` has that run's table and state. Both have taken the first STEPS steps of `tiering.batch`
as it was then, which `plain.npz` records from a table that held every id.
"""

from pathlib import Path

import jax
import numpy as np
from support.harness import OPTIMIZERS, by_id
from support.tiering import plain_run, start, train

import jzch
from jzch.tiers import DiskStore, HostStore, Tier

HERE = Path(__file__).with_suffix("")
RULE, STEPS = "adagradw", 6
TX = OPTIMIZERS[RULE]


def main():
    HERE.mkdir()
    np.savez_compressed(HERE / "plain.npz", *jax.tree.leaves(by_id(*plain_run(RULE, STEPS)[:2])))
    with Tier(HostStore()) as tier:
        run = train(TX, *start(TX, devices=2), range(STEPS), tier)
        jzch.checkpoint.save(HERE / "run", run, tier=tier)
    with Tier(DiskStore(HERE / "store")) as tier:
        run = train(TX, *start(TX), range(STEPS), tier)
        np.savez_compressed(HERE / "cache.npz", *jax.tree.leaves(run))
    for log in HERE.glob("store/**/LOG*"):  # RocksDB's diary, which has the folder's path.
        log.unlink()


if __name__ == "__main__":
    main()
