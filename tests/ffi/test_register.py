"""`jzch.ffi`, for programs that were compiled in another process."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import jzch
from jzch.ffi import _library

HEADER = "xla/ffi/api/c_api.h"
SCRIPT = """
import pathlib, pickle, sys
import jax, jzch, numpy as np
from jax.experimental import serialize_executable

path, mode = pathlib.Path(sys.argv[1]), sys.argv[2]
if mode == "compile":
    ids = jzch.ids([2**40, 5])
    table = jzch.insert(jzch.Table.create(10, 2), ids, np.float32([[1, 2], [3, 4]]))
    program = serialize_executable.serialize(jax.jit(jzch.lookup).lower(table, ids).compile())
    path.write_bytes(pickle.dumps((program, jax.device_get((table, ids)))))
if mode == "register":
    jzch.ffi.register()
    jzch.ffi.register()
    jax.config.update("jax_num_cpu_devices", 2)  # This raises once a backend has started.
program, arguments = pickle.loads(path.read_bytes())
run = serialize_executable.deserialize_and_load(*program, execution_devices=jax.devices()[:1])
print(run(*arguments).tolist())
"""


def test_available_says_which_kernels_were_built():
    assert jzch.ffi.available("cpu")
    has_cuda = _library.find("cuda") is not None
    assert [jzch.ffi.available(name) for name in ("cuda", "CUDA", "gpu")] == [has_cuda] * 3
    assert not any(map(jzch.ffi.available, ("tpu", "rocm", "host", "")))
    with pytest.raises(TypeError, match="platform must be a name"):
        jzch.ffi.available(jax.devices()[0])


def test_without_kernels_none_is_available_and_register_says_how_to_build_them(monkeypatch):
    monkeypatch.setattr(_library, "find", lambda _: None)
    assert not jzch.ffi.available("cpu")
    with pytest.raises(ImportError, match="pip install"):
        jzch.ffi.register()


@pytest.mark.parametrize(("ahead", "loads"), [(-1, False), (0, True), (10, True), (None, True)])
def test_kernels_that_are_newer_than_jaxlib_are_explained(monkeypatch, tmp_path, ahead, loads):
    library = _library.load("cpu")
    major, minor = library.jzch_ffi_major(), library.jzch_ffi_minor()
    if ahead is not None:  # Or this jaxlib has no headers.
        text = Path(jax.ffi.include_dir(), HEADER).read_text()
        (tmp_path / HEADER).parent.mkdir(parents=True)
        (tmp_path / HEADER).write_text(re.sub(r"(?<=API_MINOR )\d+", str(minor + ahead), text))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", register := mock.Mock())
    cause = f"newer jaxlib.*version {major}.{minor} .*up to {major}.{minor - 1}.*no-build-isolation"
    with contextlib.nullcontext() if loads else pytest.raises(ImportError, match=cause):
        _library.load.__wrapped__("cpu")
    assert register.called == loads


@pytest.mark.slow
def test_a_program_compiled_earlier_runs_after_register(tmp_path):
    def run(mode):
        command = [sys.executable, "-c", SCRIPT, tmp_path / "program", mode]
        settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        return subprocess.run(command, capture_output=True, text=True, env=settings)

    assert run("compile").stdout == "[[1.0, 2.0], [3.0, 4.0]]\n"
    assert "No FFI handler registered" in run("only import").stderr
    assert run("register").stdout == "[[1.0, 2.0], [3.0, 4.0]]\n"
