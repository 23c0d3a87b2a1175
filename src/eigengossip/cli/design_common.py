"""What the design commands share: reading the network, and reporting the result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import GossipOptions
from eigengossip.cli.output import (
    INTERRUPTED,
    notice,
    print_json,
    print_table,
    status_line,
)
from eigengossip.gossip.formats.writer import check_export
from eigengossip.io.display import figure
from eigengossip.report.canvas import check_format

_search, _network = groups.panel("Search"), groups.panel("Network")
Result = TypeVar("Result", eg.design.Design, eg.design.Front, eg.design.Ranking)
_HEADINGS = {
    "max_degree": "degree",
    "spectral_gap": "gap p",
    "noise_gain": "noise gain Q",
    "optimal_noise_gain": "Q, optimal weights",
    "algorithm_noise_gain": "algorithm's gain",
    "loss_gap": "loss gap",
    "links_per_round": "links a round",
}


@dataclass(frozen=True)
class Common:
    """The options of every design."""

    plot: Annotated[
        Path | None, groups.output("Draw it, before and after, into a .png, .pdf or .svg file.")
    ] = None
    time_limit: Annotated[
        float | None, _search("Seconds after which the best so far is taken.")
    ] = None
    largest_component: Annotated[
        bool | None, _network("Keep the largest connected part.", "--largest-component")
    ] = None
    read_as: Annotated[
        str | None, _network("What a file holds: weights, adjacency, costs or edges.")
    ] = None
    as_json: groups.Json = False

    def load(self, source: str | None, out: Path | None = None, static: bool = True) -> Any:
        """Read the network, once it is clear that the results can be written."""
        if self.plot:
            check_format(self.plot)
        if out:
            check_export(out, static)
        if source is None:
            return None
        groups.protect(source, out)
        options = GossipOptions(largest_component=self.largest_component, read_as=self.read_as)
        (gossip,) = options.load([source])
        if gossip.period != 1 or not gossip.symmetric or gossip.steps.count > 1:
            notice(
                f"Only the links of {gossip.name} count, each as a two-way link that is always up."
            )
        return gossip

    def search(self, call: Callable[..., Result], *arguments: Any, **settings: Any) -> Result:
        """Run a design, showing its progress."""
        with status_line("Preparing (the first search compiles its kernel)") as show:

            def progress(value: float) -> None:
                show(f"the objective is at {value:.5g}; Ctrl-C takes the best so far", "Designing")

            return call(*arguments, **settings, time_limit=self.time_limit, progress=progress)

    def report(self, design: eg.design.Design, out: Path | None) -> None:
        """Save the design first, as its baselines may take a while."""
        if out:
            eg.save_topology(design.gossip, out)
            notice(str(out), "Saved")
        own, *baselines = rows = design.compare()
        gap, remarks = design.optimality_gap, [f"Designed in {design.seconds:.2g} s."]
        if gap is None:
            remarks.append("There is no proof of optimality, so there may be a better design.")
        else:
            remarks.append(
                f"The objective is proved to be within {gap:.2g} of its optimum, relatively."
            )
        self.show(design, own | {"optimality_gap": gap, "baselines": baselines}, rows, remarks)
        if not (out or self.as_json):
            notice("Nothing was saved; -o FILE.json keeps the design.")
        self.finish(design)

    def show(
        self,
        result: Result,
        summary: dict[str, Any],
        rows: list[dict[str, Any]],
        remarks: list[str],
    ) -> None:
        """Print the numbers."""
        if self.as_json:
            print_json(
                summary | {key: getattr(result, key) for key in ("seconds", "status", "notes")}
            )
        else:
            _print(rows)
            estimated = any(row.get("noise_gain_error") for row in rows)
            basis = (
                "A number with ± is an estimate, with its error." if estimated else "Q is exact."
            )
            print("", " ".join([basis, *remarks]), sep="\n")
        for note in result.notes:
            notice(note)

    def finish(self, result: Result) -> None:
        """Draw the result, and pass on Ctrl-C."""
        if self.plot:
            eg.plot_design(result, self.plot)
            notice(str(self.plot), "Saved")
        if result.status == "interrupted":
            raise typer.Exit(INTERRUPTED)


def _print(rows: list[dict[str, Any]]) -> None:
    def cell(row: dict[str, Any], key: str) -> str:
        value = row[key]
        if isinstance(value, str):
            return value
        return figure(value and round(value, 14) + 0, row.get(f"{key}_error"))

    hidden = ["noise_gain_error"]
    if all(row.get("period") == 1 for row in rows):
        hidden += ["links_per_round"]
    if all(row.get("period") in (1, None) for row in rows):
        hidden += ["period"]
    keys = [key for key in rows[0] if key not in hidden]
    print_table(
        [
            {_HEADINGS.get(key, key.replace("_", " ")): cell(row, key) for key in keys}
            for row in rows
        ],
        labels=sum(isinstance(value, str) for value in rows[0].values()),
    )
