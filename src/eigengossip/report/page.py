"""A plan as files: one for programs, and one page for people."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from eigengossip.gossip.formats import gossip_file
from eigengossip.io.display import duration, figure, money, volume
from eigengossip.io.files import PathLike, strict_json, write_text
from eigengossip.planning import reasons
from eigengossip.planning.result import Plan
from eigengossip.report import canvas, plans
from eigengossip.version import __version__


def save_plan(
    plan: Plan,
    folder: PathLike,
    *,
    model: str | None = None,
    data: PathLike | None = None,
    label: str | None = None,
    targets: str | None = None,
) -> None:
    """Write ``plan.json`` and ``report.html`` into a folder.

    The first is a gossip file, with the plan's settings and summary. The second is one page, with
    no script and nothing to load.

    A plan knows its model and data by name. For the commands to find others, give their flags, as
    in ``data="/data/cells.csv", label="kind"``.
    """
    folder = Path(folder)
    if data is not None and (path := Path(data).expanduser()).exists():
        data = path.resolve()
    flags = {"model": model, "data": data, "label": label, "targets": targets}
    given = {key: str(value) for key, value in flags.items() if value is not None}
    plan = replace(plan, workload={**plan.workload, **given})
    document = gossip_file.encode(plan.gossip) | {"plan": plan.summary()}
    write_text(folder / "plan.json", strict_json(document, indent=None))
    write_text(folder / "report.html", _page(plan))


def _page(plan: Plan) -> str:
    templates = Environment(
        loader=PackageLoader("eigengossip.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "figure": figure, "unbroken": _unbroken}
    templates.filters |= {"volume": volume, "money": money}
    with warnings.catch_warnings():
        # The browser draws the text, and has more scripts' letters than Matplotlib.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawings = {name: _svg(each) for name, each in plans.figures(plan).items()}
    return templates.get_template("plan.html").render(
        plan=plan,
        best=plan.best,
        drawings=drawings,
        outages=reasons.outage_table(plan),
        legend=reasons.LEGEND,
        on_outages=reasons.on_outages(plan),
        version=__version__,
    )


def _unbroken(text: str) -> str:
    """Keep a number on one line with its error and its unit."""
    return re.sub(r"(?<=\d) (?=±|(?:m?s|min|h|.bit)\b)|(?<=±) ", "\N{NO-BREAK SPACE}", text)


def _svg(drawing: Figure) -> str:
    text = canvas.rendered(drawing, "svg", {"svg.fonttype": "none"}).decode()
    return text[text.index("<svg") :]
