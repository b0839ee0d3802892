"""A step lowers for each platform that has kernels, and is refused clearly on the others."""

import subprocess
import sys

import jax
import pytest
from support.harness import UNIT_SGD, apply

import jzch
from jzch.ffi import _library

HAS_CUDA = bool(_library.find("cuda"))


def lower_step(platform):
    def step(table, state, ids):
        _, grad = jzch.value_and_grad(lambda t: jzch.lookup(t, ids).sum())(table)
        return apply(UNIT_SGD, table, state, grad)

    table = jzch.Table.create(100, 4)
    traced = jax.jit(step).trace(table, UNIT_SGD.init(table), jzch.ids([1, 2]))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_a_platform_without_kernels_is_named(platform):
    with pytest.raises(NotImplementedError, match=f"no kernels for {platform}"):
        lower_step(platform)


@pytest.mark.skipif(HAS_CUDA, reason="this build has CUDA kernels")
def test_a_cpu_build_gives_a_gpu_user_the_install_command():
    with pytest.raises(NotImplementedError, match=r"pip install .*JZCH_CUDA=ON"):
        lower_step("cuda")


@pytest.mark.skipif(not HAS_CUDA, reason="this build has no CUDA kernels")
def test_the_cuda_library_loads_and_takes_the_same_targets_with_or_without_a_driver():
    for text in (lower_step("cuda"), lower_step("cpu")):
        assert "@jzch_lookup" in text
        assert "@jzch_write" in text


@pytest.mark.heavy
def test_importing_starts_no_backend_and_leaves_x64_off():
    script = """
import jzch, jax
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
print(jax.config.x64_enabled)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
