"""Every example in the manual runs: `pycon` blocks as doctests, then `console` blocks."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
import typer

from eigengossip.cli import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name in ("pytorch.md", "training.md", "language-models.md"):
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


@pytest.mark.parametrize("name", ["eigengossip", "eigengossip.design", "eigengossip.torch"])
def test_every_public_name_is_in_the_reference(name):
    table = REFERENCE.split(f"| `{name}` | Gives |")[1].split("\n\n")[0]
    public = set(pytest.importorskip(name, exc_type=ImportError).__all__)
    assert public - set(re.findall(r"`(\w+)", table)) <= {"__version__", "design"}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        nested = hasattr(command, "commands")
        yield from commands(command, f"{name} ") if nested else [(prefix + name, command)]


def flags_in(row):
    """Those of a row, and of the shared groups that its last cell names."""
    groups = re.findall(r"^\| (\w+) \| (.*--.*)", REFERENCE, re.M)
    named = re.sub(r"`.*`", "", f"|{row}".split("|")[-2]).lower()
    shared = (flags_in(text) for key, text in groups if key.lower() in named)
    return set(re.findall(r"--[\w-]+", row)).union(*shared)


def test_the_reference_has_the_flags_of_each_command():
    for name, command in commands(typer.main.get_command(app)):
        (row,) = re.findall(rf"^\| \[`{name}`\].*", REFERENCE, re.M)
        flags = {max(each.opts, key=len) for each in command.params if each.opts[0][0] == "-"}
        assert flags - {"--json"} == flags_in(row), name
