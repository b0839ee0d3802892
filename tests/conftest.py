import gc
import importlib.metadata
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

# Compiling is most of the tests' time. So LLVM does not optimise, and programs are kept between
# tests and runs. XLA's own passes still run.
FAST_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# jaxlib 0.10 still has XLA's older code generator, which takes half the time. The runs on the
# newest jax use the default one.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FAST_COMPILE += " --xla_cpu_use_fusion_emitters=false"

# These are set before JAX starts, and subprocesses inherit them.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_FLAGS", FAST_COMPILE)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share one GPU.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / "build/programs"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

pytest.register_assert_rewrite("support.harness", "support.invariants")


def pytest_sessionstart():
    import jax

    # Or every test of sharding would skip.
    assert jax.device_count("cpu") == int(os.environ["JAX_NUM_CPU_DEVICES"])


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_itemcollected(item):
    if item.get_closest_marker("heavy"):
        item.add_marker("slow")
    if item.get_closest_marker("native") and os.environ.get("JZCH_BACKEND") == "jax":
        item.add_marker(pytest.mark.skip("is about the native kernels"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """rocksdict has no release for Python 3.15, so there the tests that open a DiskStore skip."""
    report = yield
    if (
        call.excinfo
        and sys.version_info >= (3, 15)
        and "needs rocksdict" in str(call.excinfo.value)
    ):
        report.outcome, report.longrepr = "skipped", (*item.location[:2], "needs rocksdict")
    return report


@pytest.fixture(autouse=True)
def _within_the_limit_on_mappings():
    """XLA maps memory for each operation that it compiles, and crashes at Linux's limit."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture
def uncached():
    """Stores no program. One that XLA loads may run a CPU mesh's collectives in any order."""
    import jax

    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    jax.config.update(name, float("inf"))
    yield
    jax.config.update(name, before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def backend(request):
    from jzch._backend import use

    with use(request.param):
        yield request.param


@pytest.fixture(params=["native", "python"])
def host_library(request, monkeypatch):
    """Runs a test with the host library, and as an installation that has none."""
    if request.param == "python":
        monkeypatch.setattr("jzch.ffi._id_arrays._library", lambda: None)
