"""Every example in the package's docstrings gives the output that it shows."""

import ast
import doctest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jzch

PACKAGE = Path(jzch.__file__).parent
# What docs/api.md says that the examples assume.
IMPORTED = {"jax": jax, "jnp": jnp, "jzch": jzch, "nnx": nnx, "np": np, "optax": optax}


def examples():
    """They are read from the source, so that no decorator or metaclass can hide one."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                continue
            if ">>>" in (text := ast.get_docstring(node, clean=False) or ""):
                name = f"{path.relative_to(PACKAGE)}:{getattr(node, 'name', '')}"
                line = node.body[0].lineno - 1
                yield doctest.DocTestParser().get_doctest(text, IMPORTED, name, str(path), line)


@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted
    if result.failed:
        pytest.fail("".join(report), pytrace=False)
