"""The manual's Python blocks run, each page from top to bottom, and its links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The page's Python, with blank lines in place of the prose so that line numbers hold."""
    source, inside = [], False
    for line in page.read_text().splitlines():
        fence = line.startswith("```")
        source.append(line if inside and not fence else "")
        inside = line == "```python" if fence else inside
    return "\n".join(source)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p).strip()], ids=lambda p: p.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(compile(blocks(page), str(page), "exec"), {"__name__": __name__})


def test_the_readme_has_a_model():
    assert "nnx.Module" in blocks(ROOT / "README.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
