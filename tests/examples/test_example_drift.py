"""The drifting-stream example shows what the manual says that it shows."""

import drift
import matplotlib.pyplot as plt
import pytest


@pytest.mark.heavy
def test_forgetting_beats_hashing_and_keeping_and_the_picture_is_drawn(tmp_path):
    curves = drift.compare(700)
    loss, hit_rate = ({name: c[-100:, i].mean() for name, c in curves.items()} for i in (0, 1))
    assert loss["lfu(half_life=50)"] < loss["lru()"] < loss["hashing trick"] < loss["no eviction"]
    assert hit_rate["lru(), admit.after(2)"] > hit_rate["lru()"] > hit_rate["no eviction"]
    assert loss["adaptive()"] < loss["lru()"]
    drift.plot(curves, tmp_path / "drift.png")
    assert plt.imread(tmp_path / "drift.png")[..., :3].std() > 0.05
