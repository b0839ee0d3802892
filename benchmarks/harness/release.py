"""Builds the released jzch from git, so that it can race the working tree."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

COMMIT = "c4bdb4f5d354da574944e9e8acecc2b325c2a8a5"
ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "build" / f"release-{COMMIT[:7]}"


def import_path() -> str:
    """A PYTHONPATH with the release and this environment's packages, for `python -S`.

    Without -S, an editable install of the working tree would be imported in its place.
    """
    if not SITE.exists():
        print(f"Building {COMMIT[:7]} in {SITE}", flush=True)
        try:
            _build()
        except subprocess.CalledProcessError:
            sys.exit(f"error: could not build {COMMIT[:7]}. It needs a clone with its history.")
    return os.pathsep.join([str(SITE), *map(sysconfig.get_path, ("purelib", "platlib"))])


def _build() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, site = Path(folder, "source"), Path(folder, "site")
        subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, source], check=True)
        subprocess.run(["git", "-C", source, "checkout", "-q", "--detach", COMMIT], check=True)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
        subprocess.run([*install, source], check=True, env=os.environ | {"JZCH_CUDA": "OFF"})
        SITE.parent.mkdir(exist_ok=True)
        shutil.move(site, SITE)
