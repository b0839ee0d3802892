"""The tests and the package keep to their layout. `make lint` checks the package's imports."""

import ast
import re
from collections import Counter

from support import ROOT

TESTS = ROOT / "tests"
SOURCES = sorted(TESTS.rglob("*.py"))
COLLECTED = [path for path in SOURCES if path.name.startswith(("test_", "check_"))]


def imported(path):
    """Every part of every name that the file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(each.name for each in node.names)):
                yield from name.split(".")


def test_no_file_imports_a_test():
    tests = {"conftest", *(path.stem for path in COLLECTED)}
    assert [(path.name, name) for path in SOURCES for name in imported(path) if name in tests] == []


def test_tests_lie_one_folder_deep_with_no_helper_beside_them():
    folders = {path.parent for path in COLLECTED if path.name.startswith("test_")}
    assert {folder.parent for folder in folders} == {TESTS}
    beside = {path for path in SOURCES if path.parent in {TESTS, *folders}} - {*COLLECTED}
    assert beside == {TESTS / "conftest.py"}


def test_no_two_test_files_have_one_name():
    """The folders are not packages, so pytest and child processes import a file by its name."""
    assert repeated(path.name for path in COLLECTED) == []


PACKAGE = sorted((ROOT / "jzch").rglob("*.py"))


def repeated(names):
    return sorted(name for name, n in Counter(names).items() if n > 1)


def test_only_ffi_names_a_target_or_loads_a_library():
    native = re.compile(
        r"jax\.ffi|CDLL|load_host|jzch_(lookup|locate|search|merge|write|zeros|hold)"
    )
    assert {path.parent.name for path in PACKAGE if native.search(path.read_text())} == {"ffi"}
