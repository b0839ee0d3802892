"""The API reference, which comes from the docstrings, is whole, and no signature drifts."""

import inspect
import re
import runpy

import pytest
from support import ROOT
from support.public import public

HOOKS = runpy.run_path(str(ROOT / "docs/extensions/reference.py"))
PAGES = sorted((ROOT / "docs/api").glob("*.md"))
RECORDED = ROOT / "tests/data/public_signatures.txt"
OBJECTS = dict(public())
MAIN = {
    "jzch": "ids bags Table.create lookup locate items insert remove prune resize stats top_k "
    "sample frequency value_and_grad lookup_grad accumulate check_in_place plan",
    "jzch.admit": "after",
    "jzch.checkpoint": "save restore describe",
    "jzch.evict": "adaptive lru lfu ttl",
    "jzch.interop": "from_torchrec",
    "jzch.keras": "ids Embed EmbedBag EmbedCollection Model",
    "jzch.linen": "Embed EmbedBag EmbedCollection",
    "jzch.nnx": "Embed EmbedBag EmbedCollection value_and_grad",
    "jzch.optim": "sgd adagrad rowwise_adagrad adagradw ftrl adam per_row partition",
    "jzch.pipeline": "semi_sync",
    "jzch.serving": "freeze load Publisher Replica",
    "jzch.tiers": "Tier",
}


def entries():
    """The names that the pages give to autodoc."""
    directive = r"^\.\. auto(?:class|exception|function):: (\S+)(?:\n +:members: (.*))?"
    for page in PAGES:
        for name, members in re.findall(directive, page.read_text(), re.MULTILINE):
            yield name
            yield from (f"{name}.{member}" for member in re.findall(r"\w+", members))


def docstring(name):
    """Its own, and not a base's."""
    return inspect.cleandoc(OBJECTS[name].__doc__ or "")


def listed(text):
    """The names that a docstring lists, as under Args or Attributes."""
    heads = re.findall(r"^    ((?:\*{0,2}\w+, )*\*{0,2}\w+):", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(heads)))


ENTRIES = list(entries())


def test_the_reference_has_every_public_name_once_and_no_other():
    def is_a_listed_field(name):
        owner, _, key = name.rpartition(".")
        return owner in ENTRIES and key in listed(docstring(owner))

    assert [name for name in OBJECTS if name not in ENTRIES and not is_a_listed_field(name)] == []
    assert [name for name in ENTRIES if name not in OBJECTS or ENTRIES.count(name) > 1] == []


def test_the_index_has_every_page():
    index = (ROOT / "docs/api.md").read_text()
    assert sorted(re.findall(r"\(api/(\w+)\.md\)", index)) == [page.stem for page in PAGES]


def test_each_docstring_names_its_arguments():
    def unnamed(name):
        text = docstring(name).partition("\nExamples:")[0]
        named = listed(text) | set(re.findall(r"`(\w+)`", text))
        return [p.name for p in HOOKS["parameters"](OBJECTS[name]) or () if p.name not in named]

    assert [name for name in ENTRIES if not docstring(name)] == []
    assert {name: unnamed(name) for name in ENTRIES if unnamed(name)} == {}


@pytest.mark.parametrize("module", MAIN)
def test_the_main_names_have_an_example(module):
    def has_one(name):
        return ">>>" in docstring(f"{module}.{name}").partition("\nExamples:\n")[2]

    assert [name for name in MAIN[module].split() if not has_one(name)] == []


def test_the_signatures_are_those_recorded():
    """Users' code depends on each line. Change one only in a way that keeps old calls working."""
    current = [
        name + (HOOKS["signature"](value) if name in ENTRIES else "")
        for name, value in sorted(OBJECTS.items())
    ]
    assert current == RECORDED.read_text().splitlines()
