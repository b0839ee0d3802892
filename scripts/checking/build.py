"""Builds jzch into a folder of its own, against the installed jax."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from checking.commands import Shell
from checking.device import Device
from checking.summary import StageError, Status

NATIVE = ("CMakeLists.txt", "cmake", "csrc")
# An editable install of jzch would take precedence over PYTHONPATH.
CHECK_IMPORT = """
import pathlib, sys, jzch
print(jzch.__file__)
sys.exit(0 if pathlib.Path(jzch.__file__).is_relative_to(sys.argv[1]) else 3)
"""


def fingerprint(root: Path, names: Iterable[str], *settings: object) -> str:
    """Of the files' contents, since their times are not kept when a tree is sent to a machine."""
    digest = hashlib.sha256(repr((sys.executable, *settings)).encode())
    for path in sorted(each for name in names for each in [root / name, *(root / name).rglob("*")]):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def build(shell: Shell, device: Device, folder: Path, cores: int) -> str:
    """Makes `folder/site/jzch`, and compiles only if the libraries are missing or stale."""
    root, tree, site = shell.folder, folder / "cmake", folder / "site"
    cuda = not device.rehearsal or os.environ.get("JZCH_CUDA") == "ON"
    stamp, wanted = tree / "fingerprint", fingerprint(root, NATIVE, device, cuda)
    fresh = stamp.exists() and stamp.read_text() == wanted
    if not fresh:
        shutil.rmtree(tree, ignore_errors=True)
        compile_libraries(shell, tree, device.architecture if cuda else None, cores)
        stamp.write_text(wanted)

    shutil.rmtree(site, ignore_errors=True)
    unwanted = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(root / "jzch", site / "jzch", ignore=unwanted)
    shell.check("cmake", "--install", tree, "--prefix", site)
    if status := shell.run(sys.executable, "-c", CHECK_IMPORT, site):
        if status == 3:
            raise StageError(Status.NOT_RUN, "Python imports another jzch; uninstall that copy")
        raise StageError(Status.FAILED, "jzch cannot be imported")
    target = f"for sm_{device.architecture}" if cuda else "without CUDA"
    return f"{target}, up to date" if fresh else target


def compile_libraries(shell: Shell, tree: Path, architecture: str | None, cores: int) -> None:
    settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DJZCH_CUDA=OFF"]
    libraries = ["jzch_cpu", "jzch_host"]
    if architecture:
        if not shutil.which(os.environ.get("CUDACXX", "nvcc")):
            raise StageError(Status.NOT_RUN, "nvcc is not on PATH")
        settings[1:] = [
            "-DJZCH_CUDA=ON",
            f"-DCMAKE_CUDA_ARCHITECTURES={architecture}-real",
            "-DCMAKE_CUDA_FLAGS=-lineinfo",  # So that the sanitizer names source lines.
        ]
        libraries.insert(0, "jzch_cuda")
    generator = ["-GNinja"] if shutil.which("ninja") else []
    shell.check("cmake", "-S", shell.folder, "-B", tree, *generator, *settings)
    shell.check("cmake", "--build", tree, "-j", cores, "--target", *libraries)
