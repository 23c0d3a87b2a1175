"""A sweep on disk: one versioned JSON file that holds all of it, and two tables for other tools."""

import json
import math
import tempfile
from dataclasses import asdict, fields
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from eigengossip.files import PathLike, lines_of, strict_json, write_csv, write_text
from eigengossip.problems.metrics import Curve
from eigengossip.simulation.results import Run, Summary, Sweep
from eigengossip.theory.analysis import Analysis

FORMAT = "eigengossip.sweep"
VERSION = 1
#: Everything that a sweep, or the drawing of one, leaves in its folder.
FILES = ("sweep.json", "curves.csv", "summary.csv", "curves.png", "curves.pdf")
_UNBOUNDED = ("noise_gain", "gap_bound")


def prepare(out: PathLike) -> Path:
    """Create the folder, and find out before any training whether it can be written to."""
    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"Cannot write results into {folder} ({error.strerror}); choose another folder."
        ) from None
    return folder


def save(sweep: Sweep, folder: Path) -> Path | None:
    """Write the sweep, and return the subfolder to which earlier results moved, if any did."""
    earlier = None
    if present := [path for name in FILES if (path := folder / name).exists()]:
        earlier = next(path for k in count(1) if not (path := folder / f"earlier-{k}").exists())
        earlier.mkdir()
        for path in present:
            path.rename(earlier / path.name)
    write_text(folder / "sweep.json", strict_json(_encode(sweep), indent=None))
    rows = sweep.curves()
    first = next(rows)
    write_csv(folder / "curves.csv", list(first), (row.values() for row in chain([first], rows)))
    summaries = (
        asdict(row) | {"diverged_step_sizes": " ".join(map(str, row.diverged_step_sizes))}
        for row in sweep.summary()
    )
    header = [field.name for field in fields(Summary)]
    write_csv(folder / "summary.csv", header, (row.values() for row in summaries))
    return earlier


def load_sweep(path: PathLike) -> Sweep:
    """Read what `simulate` saved, given its folder or its ``sweep.json``."""
    path = Path(path).expanduser()
    path = path / "sweep.json" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}; give the folder that a simulation wrote.")
    text = "".join(lines_of(path))
    try:
        document = json.loads(text)
        if (stored := (document["format"], document["version"])) == (FORMAT, VERSION):
            return _decode(document)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged or is not a saved sweep; simulate again.") from error
    raise ValueError(
        f"{path} is {stored[0]} of version {stored[1]}, and this release reads {FORMAT} of version "
        f"{VERSION}; check the path, or upgrade eigengossip."
    )


def _encode(sweep: Sweep) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": sweep.settings,
        "versions": sweep.versions,
        "complete": sweep.complete,
        "notes": sweep.notes,
        "analyses": {
            name: analysis and {key: _spelt(value) for key, value in asdict(analysis).items()}
            for name, analysis in sweep.analyses.items()
        },
        "runs": [vars(run) | {"curve": _encode_curve(run.curve)} for run in sweep.runs],
    }


def _encode_curve(curve: Curve) -> dict[str, list[Any]]:
    return {name: list(map(_spelt, values.tolist())) for name, values in curve._asdict().items()}


def _spelt(value: Any) -> Any:
    """Write infinity as text, since JSON has no number for it and null means missing."""
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _decode(document: dict[str, Any]) -> Sweep:
    analyses = {
        name: entry
        and Analysis(**entry | {key: math.inf for key in _UNBOUNDED if entry[key] == "inf"})
        for name, entry in document["analyses"].items()
    }
    runs = tuple(Run(**run | {"curve": _decode_curve(run["curve"])}) for run in document["runs"])
    settings, versions, notes = document["settings"], document["versions"], document["notes"]
    return Sweep(settings, versions, analyses, runs, document["complete"], tuple(notes))


def _decode_curve(columns: dict[str, list[Any]]) -> Curve:
    rounds, *metrics = (columns[name] for name in Curve._fields)
    return Curve(np.array(rounds, int), *(np.array(values, float) for values in metrics))
