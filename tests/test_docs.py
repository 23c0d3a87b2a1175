"""Every example in the manual runs: `pycon` blocks as doctests, then `console` blocks."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

import eigengossip as eg
from eigengossip.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    session = "\n".join(blocks(page, "pycon"))
    examples = doctest.DocTestParser().get_doctest(session, {}, page.name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0
    script = "".join(blocks(page, "console")).replace("\\\n", "")
    for line in re.findall(r"^\$ eigengossip (.*)", script, re.M):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        assert stop.value.code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_manual():
    public = sorted(set(eg.__all__) - {"__version__"})
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in public if not re.search(rf"[`.]{name}\b", manual)] == []
