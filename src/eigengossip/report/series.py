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
PERCENTAGES = ("test_accuracy", "node_accuracy")


class Series(NamedTuple):
    """A row of the summary with its runs, and a label without what the axes or panels show."""

    row: Summary
    runs: list[Run]
    label: str


class Names:
    """Our words for the things of a sweep, or the user's own where ``labels`` has them."""

    def __init__(self, sweep: Sweep, labels: Mapping[str, str] | None) -> None:
        self._sweep, self._labels = sweep, dict(labels or {})
        if not sweep.runs:
            raise ValueError("The sweep has no finished runs to show; run it again.")

    def key(self, written: str, *more: str) -> str:
        """Return the option of the grid that is meant, or one of some other names."""
        options = dict.fromkeys(key for run in self._sweep.runs for key in run.options)
        return name_among(written, [*options, *more])

    def is_own(self, text: str) -> bool:
        """Return whether a text has a user's label in it, which may hold mathematics."""
        return any(label in text for label in self._labels.values())

    def title(self, key: str) -> str:
        """Return the heading of a metric or an option."""
        spelt, settings = key.replace("_", "-"), self._sweep.settings
        if key == "test_loss" and "context" in settings:
            usual = "Test loss (nats a byte)"
        elif key in settings.get("grid", ()) or key in settings.get("tune", ()):
            usual = _TITLES.get(key, spelt)
        else:
            usual = _TITLES.get(key, key[:1].upper() + key[1:].replace("_", " "))
        return self._labels.get(key, self._labels.get(spelt, usual))

    def setting(self, key: str, value: Any) -> str:
        """Return the heading of one value of an option."""
        text = option_text(key, value)
        shown = self._labels.get(str(value), text.partition("=")[2])
        named = shown if key in ("topology", "algorithm") else f"{self.title(key)} = {shown}"
        return self._labels.get(text, named)

    def series(self, *shown: str | None) -> list[Series]:
        """Return the rows, where some options are shown otherwise. A baseline comes once."""
        hidden = {*shown, *self._sweep.settings.get("tune", ())}
        pairs = zip(self._sweep.summary(), self._sweep.best_runs(), strict=True)
        distinct = {row.label: (row, runs) for row, runs in pairs}.values()
        alone = all(value_of(row, "algorithm") == "dsgd" for row, _ in distinct)
        return [Series(row, runs, self._label(row, hidden, alone)) for row, runs in distinct]

    def _label(self, row: Summary, hidden: set[Any], alone: bool) -> str:
        where, algorithm = value_of(row, "topology"), value_of(row, "algorithm")
        usual, bare = row.label_without(hidden), row.label_without(row.options)
        options = usual.removeprefix(bare)
        if usual in self._labels:
            return self._labels[usual]
        if "topology" in hidden or (algorithm in self._labels and self._one_topology(algorithm)):
            return self._labels.get(algorithm, algorithm) + options
        place = self._labels.get(where, bare.removeprefix(f"{algorithm} on "))
        if alone or "algorithm" in hidden:
            return place + options
        return f"{self._labels.get(algorithm, algorithm)} on {place}{options}"

    def _one_topology(self, algorithm: str) -> bool:
        given = (run.given or (run.topology, run.algorithm) for run in self._sweep.runs)
        return len({where for where, name in given if name == algorithm}) == 1


def value_of(row: Summary, key: str) -> Any:
    """Return a row's option, column, or topology or algorithm as it was given, if it has that."""
    if key in ("topology", "algorithm") and row.given:
        return row.given[key == "algorithm"]
    return row.as_dict().get(key)


def panels_of(series: list[Series], key: str | None) -> dict[Any, list[Series]]:
    """Group some series by an option. One that lacks it is in every group."""
    values = dict.fromkeys(key and value_of(each.row, key) for each in series)
    return {
        value: [it for it in series if not key or value_of(it.row, key) in (value, None)]
        for value in values
        if value is not None or not key
    }
