"""The manual's code runs, what it points to exists, and its reference matches the package."""

import dataclasses
import inspect
import re
import types

import pytest
from flax import linen, nnx
from support import ROOT
from support.marks import slow_except

import jzch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LINEN_FIELDS = {"parent", "name", "scope"}  # Linen gives these to every module.

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """The page's Python, with blank lines in place of the prose so that line numbers hold."""
    source, inside = [], False
    for line in page.read_text().splitlines():
        fence = line.startswith("```")
        source.append(line if inside and not fence else "")
        inside = line == "```python" if fence else inside
    return "\n".join(source)


def prose(page):
    return FENCED.sub("", page.read_text())


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    slow_except([ROOT / "README.md"], [p for p in PAGES if blocks(p).strip()]),
    ids=lambda p: p.name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(compile(blocks(page), str(page), "exec"), {"__name__": __name__})


def test_the_readme_has_a_model():
    assert "nnx.Module" in blocks(ROOT / "README.md")


@each_page
def test_no_code_block_escapes_the_tests(page):
    assert {language for language, _ in FENCED.findall(page.read_text())} <= {
        "python",
        "sh",
        "text",
    }
    assert "```" not in prose(page)


@each_page
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_make_targets_and_scripts_exist(page):
    shell = [body for language, body in FENCED.findall(page.read_text()) if language == "sh"]
    code = re.sub(r"#.*", "", "\n".join(shell + spans(prose(page))))
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"\bmake (?:\w+=\S+ )*([a-z][\w-]*)", code)
    assert [target for target in named if target not in targets] == []
    folders = r"(?<![\w/.])(?:\.ci|benchmarks|csrc|examples|jzch|scripts|tests)/[\w/.-]*"
    paths = re.findall(folders, code) + re.findall(r"\bpython3? (\S+\.py)", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def public(module=jzch):
    """Every public object by its dotted name, with the members that jzch gives its classes."""
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if isinstance(value, types.ModuleType):
            yield from public(value)
            continue
        yield name, value
        if isinstance(value, type):
            yield from ((f"{name}.{key}", getattr(value, key, None)) for key in members(value))


def members(cls):
    def is_ours(value):  # Flax adds methods to the classes that it wraps.
        value = getattr(value, "fget", value)
        return not callable(value) or value.__module__.startswith("jzch.")

    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    inherited = {key for base in foreign for key in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(cls, linen.Module):
        inherited |= LINEN_FIELDS
    own = {*vars(cls), *inspect.get_annotations(cls)} - (inherited - {"__call__"})
    own = {key for key in own if is_ours(getattr(cls, key, None))}
    return {key for key in own if key == "__call__" or not key.startswith("_")}


def signature(value):
    """As the reference writes it: with no annotations, and none of Linen's own arguments."""

    class Shown(str):
        __repr__ = str.__str__

    def shown(default):
        text = default.__name__ if isinstance(default, type) else repr(default)
        return Shown(text.replace("'", '"').replace("e-0", "e-"))

    if isinstance(value, type) and issubclass(value, nnx.Module):  # Its metaclass hides this.
        value = value.__init__
    given = inspect.signature(value).parameters
    hidden = {"self", *LINEN_FIELDS} if "parent" in given else {"self"}
    kept = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else shown(p.default))
        for p in given.values()
        if p.name not in hidden
    ]
    return str(inspect.Signature(kept))


def reference():
    """The first column of the reference: each name with its signature, if it shows one."""
    found, owner = {}, None
    for cell in re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs/api.md"), re.MULTILINE):
        for span in spans(cell):
            name, arguments = re.fullmatch(r"([\w.]+)(.*)", span).groups()
            owner = owner if name.startswith(".") else name
            found[owner + name if name.startswith(".") else name] = arguments
    return found


def test_the_reference_has_every_public_name_and_no_other():
    shown, objects = reference(), dict(public())

    def is_covered(name):
        """A field is shown as an argument of its class, and an override as its base's member."""
        owner, _, key = name.rpartition(".")
        if not isinstance(cls := objects.get(owner), type):
            return False
        if dataclasses.is_dataclass(cls) and re.search(rf"[( ]{key}[,=)]", shown.get(owner, "")):
            return True
        bases = [
            other for other, value in objects.items() if any(value is b for b in cls.__bases__)
        ]
        return any(f"{base}.{key}" in shown for base in bases)

    assert [name for name in objects if name not in shown and not is_covered(name)] == []
    assert [name for name in shown if name not in objects] == []


def test_the_reference_has_exact_signatures():
    # Types that a function makes, so that their constructors are private.
    results = "Admission Bags Carry Eviction Ids Init SemiSync SparseGrad Stats Table TableInfo"
    uncalled = {*results.split(), "FrozenTable", "Published", "TableFullWarning"}
    objects, shown = dict(public()), reference()
    expected = {
        name: signature(value) if callable(value) and name.split(".")[-1] not in uncalled else ""
        for name, value in objects.items()
        if name in shown
    }
    assert shown == expected


@each_page
def test_the_names_in_the_prose_are_public(page):
    known = dict(public()).keys() | {f"jzch.{name}" for name in jzch.__all__}
    named = re.findall(r"\bjzch(?:\.[A-Za-z]\w*)+", "\n".join(spans(prose(page))))
    assert [name for name in named if name not in known] == []
