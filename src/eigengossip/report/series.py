"""The rows of a sweep, as figures and tables name and arrange them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from eigengossip.simulation.results import Run, Summary, option_text
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.targets import name_among

_TITLES = {
    "train_loss": "Train loss (mean model)",
    "test_accuracy": "Test accuracy (%)",
    "node_accuracy": "Node accuracy (%)",
    "noise_gain": "Noise gain Q",
    "algorithm_noise_gain": "Noise gain of the algorithm",
    "n": "Nodes",
    "alpha": "Dirichlet \N{GREEK SMALL LETTER ALPHA}",
}


class Series(NamedTuple):
    """A row of the summary with its runs, and a label without what the axes or panels show."""

    row: Summary
    runs: list[Run]
    label: str


class Group(NamedTuple):
    """The series of one panel, or of one set of columns. A lone group has an empty heading."""

    heading: str
    series: list[Series]


class Labelled:
    """A sweep with our words for its parts, or the user's own where ``labels`` has them."""

    def __init__(self, sweep: Sweep, labels: Mapping[str, str] | None) -> None:
        if not sweep.runs:
            raise ValueError("The sweep has no finished runs to show; run it again.")
        self.sweep, self.labels, self.rows = sweep, dict(labels or {}), sweep.summary()

    def key(self, written: str, *more: str) -> str:
        """Return the option of the grid that is meant, or one of some other names."""
        options = dict.fromkeys(key for run in self.sweep.runs for key in run.options)
        return name_among(written, [*options, *more])

    def is_own(self, text: str) -> bool:
        """Return whether a text has a user's label in it, which may hold mathematics."""
        return any(label in text for label in self.labels.values())

    def title(self, key: str) -> str:
        """Return the heading of a metric or an option."""
        spelt, settings = key.replace("_", "-"), self.sweep.settings
        if key == "test_loss" and "context" in settings:
            usual = "Test loss (nats a token)"
        elif key in settings.get("grid", ()) or key in settings.get("tune", ()):
            usual = _TITLES.get(key, spelt)
        else:
            usual = _TITLES.get(key, key[:1].upper() + key[1:].replace("_", " "))
        return self.labels.get(key, self.labels.get(spelt, usual))

    def arranged(self, by: str | None, *on_axis: str) -> tuple[list[Series], list[Group]]:
        """Return the series, and their groups ``by`` an option. One that lacks it is in each.

        A baseline, which is the same under every topology, comes once.
        """
        by = by and self.key(by, "topology", "algorithm")
        hidden = {by, *on_axis, *self.sweep.settings.get("tune", ())}
        pairs = zip(self.rows, self.sweep.best_runs(), strict=True)
        distinct = {row.label: (row, runs) for row, runs in pairs}.values()
        only_dsgd = all(value_of(row, "algorithm") == "dsgd" for row in self.rows)
        series = [Series(row, runs, self._label(row, hidden, only_dsgd)) for row, runs in distinct]
        if not by:
            return series, [Group("", series)]
        values = [value_of(each.row, by) for each in series]
        groups = []
        for value in dict.fromkeys(value for value in values if value is not None):
            members = [it for it, own in zip(series, values, strict=True) if own in (value, None)]
            groups.append(Group(self._heading(by, value), members))
        return series, groups

    def _heading(self, key: str, value: Any) -> str:
        text = option_text(key, value)
        shown = self.labels.get(str(value), text.partition("=")[2])
        named = shown if key in ("topology", "algorithm") else f"{self.title(key)} = {shown}"
        return self.labels.get(text, named)

    def _label(self, row: Summary, hidden: set[Any], only_dsgd: bool) -> str:
        topology, algorithm = value_of(row, "topology"), value_of(row, "algorithm")
        usual, bare = row.label_without(hidden), row.label_without(row.options)
        if usual in self.labels and usual != topology:  # D-SGD's row has its topology's name.
            return self.labels[usual]
        method, options = self.labels.get(algorithm, algorithm), usual.removeprefix(bare)
        if "topology" in hidden or (algorithm in self.labels and self._one_topology(algorithm)):
            return method + options
        place = self.labels.get(topology, bare.removeprefix(f"{algorithm} on "))
        if only_dsgd or "algorithm" in hidden:
            return place + options
        return f"{method} on {place}{options}"

    def _one_topology(self, algorithm: str) -> bool:
        rows = (row for row in self.rows if value_of(row, "algorithm") == algorithm)
        return len({value_of(row, "topology") for row in rows}) == 1


def value_of(row: Summary, key: str) -> Any:
    """Return a row's option, column, or topology or algorithm as it was given, if it has that."""
    if key in ("topology", "algorithm") and row.given:
        return row.given[key == "algorithm"]
    return row.as_dict().get(key)


def scale_of(metric: str) -> int:
    """Return 100 for a metric that is shown as a percentage, and 1 for any other."""
    return 100 if metric in ("test_accuracy", "node_accuracy") else 1
