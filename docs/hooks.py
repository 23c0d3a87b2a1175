"""Give the site a page for each file in ``examples``, to which the manual links as to a file."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Add the pages."""
    for path in ROOT.glob("examples/**/*.*"):
        if language := {".py": "python", ".csv": "text"}.get(path.suffix):
            name = path.relative_to(ROOT).as_posix()
            page = f"# {name}\n\n```{language}\n{path.read_text('utf-8')}```\n"
            files.append(File.generated(config, f"{name}.md", content=page))


def on_page_markdown(markdown, **_):
    """Point the links at them."""
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/[^)]+)\)", r"](\1.md)", markdown)
