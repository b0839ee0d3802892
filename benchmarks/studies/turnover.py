"""Does a full table slow down, or grow, as all its ids are replaced again and again?

For each policy, one table is turned over 100 times and another once. They then take steps in
turns, so that the machine's own drift cancels. Half of each batch is new ids.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.

import jax
import numpy as np
import optax
from harness import resident

import jzch

POLICIES: dict[str, dict[str, Any]] = {
    "adaptive()": {},
    "lru()": {"eviction": jzch.evict.lru()},
    "lfu(100)": {"eviction": jzch.evict.lfu(100)},
    "ttl(8)": {"eviction": jzch.evict.ttl(8)},
    "lru(), after(2)": {"eviction": jzch.evict.lru(), "admission": jzch.admit.after(2)},
}
TX = jzch.optim.rowwise_adagrad(0.05)


@jax.jit(donate_argnums=(0, 1))
def train(table: jzch.Table, state: Any, ids: jzch.Ids) -> Any:
    _, grad = jzch.value_and_grad(lambda table: (jzch.lookup(table, ids) ** 2).sum())(table)
    updates, state = TX.update(grad, state, table)
    return optax.apply_updates(table, updates), state


class Stream:
    def __init__(self, capacity: int, policy: dict[str, Any]) -> None:
        self.table = jzch.Table.create(capacity, 16, **policy)
        self._state, self._next, self._new = TX.init(self.table), 0, capacity // 32

    def step(self) -> float:
        """Takes a step, and returns its seconds. Each id appears in two consecutive steps."""
        ids = jax.device_put(jzch.ids(np.arange(self._next, self._next + 2 * self._new)))
        self._next += self._new
        start = time.perf_counter()
        self.table, self._state = jax.block_until_ready(train(self.table, self._state, ids))
        return time.perf_counter() - start

    def turn_over(self, times: int) -> None:
        while jzch.stats(self.table).evicted < times * self.table.rows:
            for _ in range(8):
                self.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=2**18)
    parser.add_argument("--turnovers", type=int, default=100)
    args = parser.parse_args()
    print(f"capacity {args.capacity:,}, width 16, on {jax.devices()[0].device_kind}")
    print(f"{'':18}ms after 1  ms after {args.turnovers}  time ratio  process memory ratio")
    for name, policy in POLICIES.items():
        young, old = Stream(args.capacity, policy), Stream(args.capacity, policy)
        young.turn_over(1)
        old.turn_over(1)
        memory = resident.now()
        old.turn_over(args.turnovers)
        growth = resident.now() / memory
        first, last = np.median([(young.step(), old.step()) for _ in range(32)], axis=0)
        print(f"{name:18}{first * 1e3:10.2f}{last * 1e3:14.2f}{last / first:12.2f}{growth:22.2f}")


if __name__ == "__main__":
    main()
