"""What the build does with and without a compiler. These only configure it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT

from jzch.ffi import _library

CMAKE, NINJA = (Path(sys.executable).with_name(name) for name in ("cmake", "ninja"))

pytestmark = pytest.mark.skipif(not CMAKE.exists(), reason="needs the dev extra")


@pytest.fixture
def configure(tmp_path):
    """With only `tmp_path` on PATH, and Python's compiler in CXX, as under scikit-build-core."""

    def run(native, cuda="AUTO", compiler=None):
        command = [CMAKE, "-S", ROOT, "-B", tmp_path / "build", "-GNinja"]
        command += [f"-DCMAKE_MAKE_PROGRAM={NINJA}", f"-DPython_EXECUTABLE={sys.executable}"]
        command += [f"-DJZCH_NATIVE={native}", f"-DJZCH_CUDA={cuda}"]
        compiler = compiler or sysconfig.get_config_var("CXX")
        settings = os.environ | {"PATH": str(tmp_path), "CXX": compiler}
        return subprocess.run(command, env=settings, capture_output=True, text=True)

    if shutil.which(sysconfig.get_config_var("CXX").split()[0], path=tmp_path):
        pytest.skip("Python names its compiler by a full path")
    return run


@pytest.mark.parametrize(("native", "advice"), [("AUTO", "no C++ compiler"), ("OFF", "=OFF")])
def test_the_reason_for_having_no_kernels_is_installed(configure, tmp_path, native, advice):
    assert "will use its JAX backend" in configure(native).stderr
    subprocess.run([CMAKE, "--install", tmp_path / "build", "--prefix", tmp_path], check=True)
    (note,) = (tmp_path / "jzch/ffi").iterdir()
    assert note.name == "unbuilt.txt"
    assert advice in _library._UNBUILT[note.read_text()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"native": "OF"}, "must be AUTO, ON or OFF"),
        ({"native": "AUTO", "cuda": "ON"}, "JZCH_CUDA=ON needs"),
        ({"native": "AUTO", "compiler": "no-such-compiler"}, "no-such-compiler"),
    ],
)
def test_what_was_asked_for_and_cannot_be_done_is_an_error(configure, settings, message):
    done = configure(**settings)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_compiler_that_fails_is_an_error(configure, tmp_path):
    broken = tmp_path / sysconfig.get_config_var("CXX").split()[0]
    broken.write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    done = configure("AUTO")
    assert done.returncode != 0
    assert "is not able to compile" in " ".join(done.stderr.split())
