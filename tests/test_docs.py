"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import doctest
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import typer
from jobs import free_port

import eigengossip as eg
from eigengossip.cli import build_app, main

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
REFERENCE = PAGES["docs/reference.md"]
BLOCK = re.compile(r"(?:Save this as `([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)


def printed(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line)[1:])
    out, err = capsys.readouterr()
    assert stop.value.code == 0, (line, err)
    return out


def shell(script):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = re.sub(r"(?<=127\.0\.0\.1:)2940\d", lambda _: str(free_port()), script)
    job = subprocess.Popen(["bash", "-ec", script], env=os.environ | path, start_new_session=True)
    try:
        assert job.wait(300) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if BLOCK.search(text)])
def test_examples_run(page, clone, capsys):
    names, blocks = {}, BLOCK.findall(PAGES[page])
    if any("eigengossip.torch" in code for file, kind, code in blocks if file or kind == "pycon"):
        pytest.importorskip("torch")
    for file, kind, code in blocks:
        if file:
            Path(file).write_text(code)
        elif kind == "sh":
            shell(code)
        elif kind == "pycon":
            examples = doctest.DocTestParser().get_doctest(code, names, page, None, 0)
            assert doctest.DocTestRunner().run(examples, clear_globs=False).failed == 0
            names = examples.globs
        elif kind == "console":
            for command in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.M)[1:]:
                line, _, shown = command.partition("\n")
                assert " ".join(shown.split()) in " ".join(printed(line, capsys).split())
    if "tutorials" in page:
        (picture,) = re.findall(r"images/(\w+\.png)", PAGES[page])
        assert Path(picture).stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page])
    assert [it for it in targets if not ((ROOT / page).parent / it).exists()] == []


@pytest.mark.parametrize("name", ["eigengossip", "eigengossip.design", "eigengossip.torch"])
def test_every_public_name_is_in_the_reference_and_on_an_api_page(name):
    table = REFERENCE.split(f"| `{name}` | Names |")[1].split("\n\n")[0]
    public = set(pytest.importorskip(name, exc_type=ImportError).__all__)
    public -= {"__version__", "design"}
    assert public <= set(re.findall(r"`(\w+)", table))
    assert public == set(re.findall(rf"^::: {name}\.(\w+)$", "".join(PAGES.values()), re.M))


def test_the_citation_has_this_version():
    assert f"\nversion: {eg.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def commands(group, prefix=""):
    for name, command in group.commands.items():
        nested = hasattr(command, "commands")
        yield from commands(command, f"{name} ") if nested else [(prefix + name, command)]


COMMANDS = dict(commands(typer.main.get_command(build_app())))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_in_the_reference_and_its_flags_are_grouped_and_explained(name):
    assert f"[`{name}`](" in REFERENCE
    flags = {each.opts[0]: each for each in COMMANDS[name].params if each.opts[0][0] == "-"}
    assert all(isinstance(each.rich_help_panel, str) and each.help for each in flags.values())
    if "--step-size" in flags:
        assert flags["--step-size"].opts[1:] == ["--lr", "--learning-rate"]


def test_the_manual_names_only_flags_that_exist():
    options = [each for command in COMMANDS.values() for each in command.params]
    flags = {"--help"}.union(*(each.opts + each.secondary_opts for each in options))
    manual = "".join(text for page, text in PAGES.items() if page.startswith("docs/"))
    assert set(re.findall(r"`(--[\w-]+)", manual)) <= flags


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_an_example_that_runs(name, clone, capsys):
    (example,) = re.findall(r"^Example: `(.*)`$", COMMANDS[name].help.split("\n\n")[1])
    assert f"eigengossip {name}" in example
    assert example in " ".join(printed(f"eigengossip {name} --help", capsys).split())
    if not example.startswith("torchrun") and name not in ("status", "merge"):  # See tests/ranks.
        Path("latencies.csv").write_text("from,to,ms\na,b,5\nb,c,9\na,c,20\n")
        printed(example, capsys)
