"""The manual's code runs, and what it points to exists."""

import ast
import re

import jax
import pytest
from support import ROOT
from support.harness import OPTIMIZERS
from support.marks import slow_except
from support.public import public

import jzch

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
FENCED = re.compile(r"^```(\S*).*?\n(.*?)^```$", re.DOTALL | re.MULTILINE)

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
    slow_except([ROOT / "README.md"], [p for p in PAGES if blocks(p).strip() and p != TUTORIAL]),
    ids=lambda p: p.name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    run(page, tmp_path, monkeypatch)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    def parts(text):
        pieces = re.split(r"(\d[\d.]*)", text)
        return pieces[::2], [float(number) for number in pieces[1::2]]

    run(TUTORIAL, tmp_path, monkeypatch)
    shown = [body for language, body in FENCED.findall(TUTORIAL.read_text()) if language == "text"]
    words, numbers = parts("".join(shown))
    assert parts(capsys.readouterr().out) == (words, pytest.approx(numbers, rel=0.002))


def test_the_messages_to_search_for_are_in_the_source():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "jzch").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    native = [(ROOT / "csrc" / name).read_text() for name in ("common/faults.h", "cpu/write.cc")]
    source = "\n".join(texts + native)
    section = prose(ROOT / "docs/troubleshooting.md").split("## Errors from jzch")[1].split("##")[0]
    _, *messages = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in source] == []


def test_each_optimizers_memory_is_as_stated():
    rows = re.findall(r"^\| `(\w+)` \| [^|]+ \| (\d+) \|", prose(ROOT / "docs/choosing.md"), re.M)
    assert {name for name, _ in rows} == set(OPTIMIZERS)
    table = jax.eval_shape(lambda: jzch.Table.create(10**7, 64))
    for name, stated in rows:
        leaves = jax.tree.leaves((table, jax.eval_shape(OPTIMIZERS[name].init, table)))
        assert round(sum(x.size * x.dtype.itemsize for x in leaves) / table.rows) == int(stated)


def run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(compile(blocks(page), str(page), "exec"), {"__name__": __name__})


def test_the_readme_has_a_model():
    assert "nn.Module" in blocks(ROOT / "README.md")


@each_page
def test_no_code_block_escapes_the_tests(page):
    assert {language for language, _ in FENCED.findall(page.read_text())} <= {
        "python",
        "sh",
        "text",
        *("{eval-rst}", "{include}", "{toctree}"),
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


@each_page
def test_the_names_in_the_prose_are_public(page):
    known = dict(public()).keys() | {f"jzch.{name}" for name in [*jzch.__all__, "keras"]}
    named = re.findall(r"\bjzch(?:\.[A-Za-z]\w*)+", "\n".join(spans(prose(page))))
    assert [name for name in named if name not in known] == []
