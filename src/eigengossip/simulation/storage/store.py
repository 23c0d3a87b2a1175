"""A sweep's folder: its lock, one versioned JSON file with all its results, and two tables."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from itertools import chain, count
from pathlib import Path
from typing import Any

from eigengossip.io.files import PathLike, text_of, write_csv, write_text
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.checkpoint import CHECKPOINTS
from eigengossip.simulation.storage.formats import SWEEP, inf_as_text, writing
from eigengossip.simulation.storage.runs import decode_run, encode_run, parameters_file
from eigengossip.simulation.sweep import Sweep
from eigengossip.theory.analysis import Analysis

#: What a sweep, or the drawing of one, leaves in its folder.
FILES = (
    *("curves.png", "curves.pdf", "final.png", "final.pdf", "curves.csv"),
    *("summary.csv", "summary.md", "summary.tex", "sweep.json", "provenance.txt"),
)
_UNBOUNDED = ("noise_gain", "gap_bound", "algorithm_noise_gain")
_SCRATCH = "." + 32 * "[0-9a-f]" + ".*"  # what `replacing` leaves if its process is killed


@contextmanager
def locked(out: PathLike) -> Iterator[Path]:
    """Create the folder and lock it, which shows before any training that it can be written to."""
    from filelock import FileLock, Timeout

    folder = Path(out).expanduser()
    parts = folder, folder / "runs", folder / CHECKPOINTS
    lock = FileLock(folder / "runs" / ".lock", timeout=0)
    with writing(folder):
        for part in parts:
            part.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another simulation is writing into {folder}; wait for it to end, or choose "
                "another folder."
            ) from None
    try:
        for leftover in [path for part in parts for path in part.glob(_SCRATCH)]:
            leftover.unlink(missing_ok=True)
        yield folder
    finally:
        lock.release()


def move_other_results(folder: Path, fingerprint: str) -> Path | None:
    """Move the results of any other sweep into a subfolder, and return that."""
    with suppress(OSError, ValueError), SWEEP.reading(folder / "sweep.json") as document:
        if document["fingerprint"] == fingerprint:
            return None
    present = [path for name in FILES if (path := folder / name).exists()]
    if not present:
        return None
    earlier = next(path for k in count(1) if not (path := folder / f"earlier-{k}").exists())
    with writing(folder):
        earlier.mkdir()
        for path in present:
            path.rename(earlier / path.name)
    return earlier


def stored_runs(folder: Path, fingerprint: str) -> tuple[Run, ...]:
    """Return the runs in the folder's results, if those can be read and have this fingerprint."""
    try:
        sweep = load_sweep(folder)
    except (OSError, ValueError):
        return ()
    return sweep.runs if sweep.fingerprint == fingerprint else ()


def save(sweep: Sweep, folder: Path, keys: list[str]) -> None:
    """Write a sweep that has at least one run, given the key of each."""
    analyses = {
        name: analysis and {key: inf_as_text(value) for key, value in asdict(analysis).items()}
        for name, analysis in sweep.analyses.items()
    }
    rows = sweep.curves()
    first = next(rows)
    summaries = [
        row.as_dict() | {"diverged_step_sizes": " ".join(map(str, row.diverged_step_sizes))}
        for row in sweep.summary()
    ]
    with writing(folder):
        runs = [
            encode_run(run) | ({} if run.parameters is None else {"parameters": key})
            for run, key in zip(sweep.runs, keys, strict=True)
        ]
        document = {field.name: getattr(sweep, field.name) for field in fields(sweep)}
        SWEEP.write(folder / "sweep.json", document | {"analyses": analyses, "runs": runs})
        write_csv(folder / "curves.csv", list(first), map(dict.values, chain([first], rows)))
        header = list(dict.fromkeys(chain(*summaries)))
        write_csv(folder / "summary.csv", header, (map(row.get, header) for row in summaries))
        write_text(folder / "provenance.txt", _provenance(sweep))


def _provenance(sweep: Sweep) -> str:
    """Return what makes a sweep again, with the text of any TOML file that its command names."""
    versions = ", ".join(f"{name} {version}" for name, version in sweep.versions.items())
    lines = [f"Command: {sweep.command}", f"In: {Path.cwd()}", f"Versions: {versions}"]
    lines += [f"{key}: {value}" for key, value in sweep.settings.items()]
    for path in (Path(word.removeprefix("--config=")) for word in shlex.split(sweep.command)):
        if path.suffix.lower() == ".toml" and path.is_file():
            lines += [f"\n{path}:", text_of(path)]
    return "\n".join(lines) + "\n"


def _parameters(path: Path, entry: dict[str, Any]) -> Path | None:
    """Return a run's file of parameters, if it is there. Earlier tables are a level down."""
    key = str(entry.get("parameters"))
    places = (parameters_file(folder, key) for folder in path.resolve().parents[:2])
    return next((it for it in places if key.isalnum() and it.exists()), None)


def load_sweep(path: PathLike) -> Sweep:
    """Read what `simulate` saved, given its folder or its ``sweep.json``."""
    path = Path(path).expanduser()
    path = path / "sweep.json" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}; give the folder of a simulation, or run a killed one again."
        )
    with SWEEP.reading(path) as document:
        analyses = {
            name: entry
            and Analysis(**entry | {k: math.inf for k in _UNBOUNDED if entry.get(k) == "inf"})
            for name, entry in document["analyses"].items()
        }
        return Sweep(
            settings=document["settings"],
            versions=document["versions"],
            fingerprint=document["fingerprint"],
            analyses=analyses,
            runs=tuple(decode_run(it, _parameters(path, it)) for it in document["runs"]),
            complete=document["complete"],
            notes=tuple(document["notes"]),
            command=document.get("command", ""),
        )
