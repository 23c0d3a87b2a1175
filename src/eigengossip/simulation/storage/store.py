"""A sweep's results: one versioned JSON file that holds them all, and two tables."""

import math
from dataclasses import asdict, fields
from itertools import chain, count
from pathlib import Path

from eigengossip.io.files import PathLike, write_csv
from eigengossip.simulation.results import Summary, Sweep
from eigengossip.simulation.storage.formats import SWEEP, decode_run, encode_run, spelt, writing
from eigengossip.theory.analysis import Analysis

#: What a sweep, or the drawing of one, leaves in its folder.
FILES = ("curves.png", "curves.pdf", "curves.csv", "summary.csv", "sweep.json")
_UNBOUNDED = ("noise_gain", "gap_bound")


def make_room(folder: Path, fingerprint: str) -> Path | None:
    """Move the results of any other sweep into a subfolder, and return that."""
    present = [path for name in FILES if (path := folder / name).exists()]
    if not present or same_sweep(folder, fingerprint):
        return None
    earlier = next(path for k in count(1) if not (path := folder / f"earlier-{k}").exists())
    with writing(folder):
        earlier.mkdir()
        for path in present:
            path.rename(earlier / path.name)
    return earlier


def same_sweep(folder: Path, fingerprint: str) -> Sweep | None:
    """Return the sweep that the folder holds, if it has this fingerprint."""
    try:
        sweep = load_sweep(folder)
    except (OSError, ValueError):
        return None
    return sweep if sweep.fingerprint == fingerprint else None


def save(sweep: Sweep, folder: Path) -> None:
    """Write a sweep that has at least one run."""
    analyses = {
        name: analysis and {key: spelt(value) for key, value in asdict(analysis).items()}
        for name, analysis in sweep.analyses.items()
    }
    rows = sweep.curves()
    first = next(rows)
    summaries = (
        asdict(row) | {"diverged_step_sizes": " ".join(map(str, row.diverged_step_sizes))}
        for row in sweep.summary()
    )
    with writing(folder):
        runs = list(map(encode_run, sweep.runs))
        SWEEP.write(folder / "sweep.json", vars(sweep) | {"analyses": analyses, "runs": runs})
        write_csv(folder / "curves.csv", list(first), map(dict.values, chain([first], rows)))
        header = [field.name for field in fields(Summary)]
        write_csv(folder / "summary.csv", header, map(dict.values, summaries))


def load_sweep(path: PathLike) -> Sweep:
    """Read what `simulate` saved, given its folder or its ``sweep.json``."""
    path = Path(path).expanduser()
    path = path / "sweep.json" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}; give the folder of a simulation, or run a killed one again."
        )
    with SWEEP.document(path) as document:
        analyses = {
            name: entry
            and Analysis(**entry | {k: math.inf for k in _UNBOUNDED if entry[k] == "inf"})
            for name, entry in document["analyses"].items()
        }
        return Sweep(
            settings=document["settings"],
            versions=document["versions"],
            fingerprint=document["fingerprint"],
            analyses=analyses,
            runs=tuple(map(decode_run, document["runs"])),
            complete=document["complete"],
            notes=tuple(document["notes"]),
        )
