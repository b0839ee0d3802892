import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "benchmarks/run.py"


@pytest.mark.slow
def test_the_plain_jax_peers_agree_with_jzch_and_their_results_join_earlier_ones(tmp_path):
    output = tmp_path / "results.json"
    output.write_text(json.dumps({"earlier": {"kept": True}, "jax-zipf": "stale"}))
    command = [sys.executable, RUN, "jax-zipf", "--small", "--turns", "1", "--output", output]
    one_device = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=one_device, timeout=300)
    assert done.returncode == 0, done.stderr

    results = json.loads(output.read_text())
    assert results["earlier"] == {"kept": True}
    timings, speeds = results["jax-zipf"]["timings"], results["jax-zipf"]["speeds"]
    assert set(speeds) == {"jax_scatter", "optax_dense"}
    for peer, speed in speeds.items():
        assert f"{peer} agrees to" in done.stdout
        assert speed["ratio"] == pytest.approx(timings[peer]["ms"] / timings["jzch"]["ms"])
