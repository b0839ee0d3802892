"""A step lowers for each platform that has kernels, with no device."""

import re
import subprocess
import sys
from unittest import mock

import jax
import pytest
from support.harness import UNIT_SGD, apply

import jzch
from jzch.ffi import _library, _probe

HAS_CUDA = bool(_library.find("cuda"))


def lower_step(platform):
    def step(table, state, ids):
        _, grad = jzch.value_and_grad(lambda t: jzch.lookup(t, ids).sum())(table)
        return apply(UNIT_SGD, table, state, grad)

    table = jzch.Table.create(100, 4)
    traced = jax.jit(step).trace(table, UNIT_SGD.init(table), jzch.ids([1, 2]))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.native
@pytest.mark.skipif(not HAS_CUDA, reason="this build has no CUDA kernels")
def test_the_cuda_library_loads_and_takes_the_same_targets_with_or_without_a_driver():
    for text in (lower_step("cuda"), lower_step("cpu")):
        assert "@jzch_lookup" in text
        assert "@jzch_update" in text


@pytest.mark.skipif(not HAS_CUDA, reason="this build has no CUDA kernels")
def test_the_cuda_library_says_why_it_cannot_use_a_card(monkeypatch):
    """No machine has this one, and some have no driver either."""
    card = mock.Mock(local_hardware_id=999, device_kind="card", compute_capability="9.0")
    monkeypatch.setattr(_probe, "_cards", lambda: [card])
    text = _probe.obstacle.__wrapped__("cuda")
    assert re.search(
        r"CUDA 1\d\.\d.*\(cudaError(InsufficientDriver|InvalidDevice|NoDevice)\)", text
    )


@pytest.mark.heavy
def test_importing_starts_no_backend_and_leaves_x64_off():
    script = """
import jzch, jax
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
print(jax.config.x64_enabled)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
