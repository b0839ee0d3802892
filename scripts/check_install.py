"""Installs jzch as a user would, outside the checkout, and runs the README's example.

Each source gets a fresh environment on the oldest jax, and another on the newest.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

SCRIPT = Path(__file__).resolve()
ROOT = SCRIPT.parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="wheel (from dist/) or git (the last commit)")
    parser.add_argument("--oldest", metavar="PYTHON", help="a Python that has the oldest jax")
    parser.add_argument("--newest", metavar="PYTHON", help="a Python that has the newest jax")
    parser.add_argument("--installed", action="store_true", help="only try this Python's jzch")
    options = parser.parse_args()
    if options.installed:
        run_example()
        return
    if not (options.oldest or options.newest) or {*options.sources} - {"wheel", "git"}:
        parser.error("name --oldest or --newest, and for a source, wheel or git")
    for url in map(url_of, options.sources or ["wheel", "git"]):
        if options.oldest:
            try_in_a_new_environment(options.oldest, url, *oldest_jax())
        if options.newest:
            try_in_a_new_environment(options.newest, url)


def url_of(source: str) -> str:
    if source == "git":
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        url = ROOT.as_uri().replace("file://", "file://localhost", 1)  # pip 23 wants a host.
        return f"git+{url}@{commit.strip()}"
    if len(wheels := [*ROOT.glob("dist/*.whl")]) != 1:
        sys.exit("error: dist/ must hold one wheel, as after `make wheel`.")
    return wheels[0].as_uri()


def oldest_jax() -> list[str]:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    jax, jaxlib = (need.replace(">=", "==") for need in needs if re.match(r"jax(lib)?>=", need))
    return [jax, jaxlib]


def try_in_a_new_environment(python: str, url: str, *pins: str) -> None:
    print(f"Installing {url}", *pins, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "venv", folder], check=True)
        own = [f"{folder}/bin/python", "-I"]
        install = ["-m", "pip", "install", "-q", "--no-compile", f"jzch @ {url}", *pins]
        for command in (install, [str(SCRIPT), "--installed"]):
            subprocess.run([*own, *command], check=True, cwd=folder)


def run_example() -> None:
    """NNX must also import, or say why it cannot. A failure raises."""
    os.environ["JZCH_BACKEND"] = "native"  # So a build with no kernels does not pass.
    jax, jzch = map(importlib.import_module, ("jax", "jzch"))
    if Path(str(jzch.__file__)).parent == ROOT / "jzch":
        sys.exit("error: jzch is imported from the checkout, and not from an installation.")
    text = (ROOT / "README.md").read_text("utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    exec(compile(example, "README.md", "exec"), {"__name__": "__main__"})
    print(f"The README's example ran on Python {sys.version.split()[0]} and jax {jax.__version__}.")
    try:
        importlib.import_module("jzch.nnx")
    except ImportError as error:
        if f"flax.nnx, which cannot be imported with jax {jax.__version__}" not in str(error):
            raise
        print(error)


if __name__ == "__main__":
    main()
