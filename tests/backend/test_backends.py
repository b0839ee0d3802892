"""The CUDA kernels, on a GPU or emulated, agree with the CPU kernels and repeat bit for bit."""

import os

import jax
import pytest
from support import scenarios
from support.harness import assert_same_bits, on_the_stock_cpu
from support.scenarios import SCENARIOS, assert_agree, run

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(
        jax.default_backend() == "cpu" and not os.environ.get("JZCH_CPU_LIBRARY"),
        reason="the backend is the stock CPU one; use a GPU, or `make emulate`",
    ),
]


@pytest.fixture(scope="module")
def on_the_cpu(request, tmp_path_factory):
    """The stock CPU library's results, for the scenarios that are to be tested."""
    tests = [item for item in request.session.items if item.path == request.path]
    names = [test.callspec.params["name"] for test in tests]
    return on_the_stock_cpu(scenarios.__file__, tmp_path_factory.mktemp("backends"), *names)


@pytest.mark.parametrize("name", SCENARIOS)
def test_results_match_the_cpu_and_repeat(name, on_the_cpu, monkeypatch):
    results = run(name)
    assert_agree(results, on_the_cpu[name])
    seed = int(os.environ.get("JZCH_EMULATION_SEED", "0"))
    monkeypatch.setenv("JZCH_EMULATION_SEED", str(seed + 1))
    assert_same_bits(run(name), results)
