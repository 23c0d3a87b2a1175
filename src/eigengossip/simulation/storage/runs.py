"""Finished runs, each in a file that is named by its key.

The key is a fingerprint, so a run is reused only under the very settings, data and code that made
it, and is never overwritten.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from eigengossip.io.files import replacing
from eigengossip.problems.metrics import NAMES, Curve, Metrics
from eigengossip.simulation.results import Run
from eigengossip.simulation.storage.formats import RUN, inf_as_text, writing

#: The fields that only the file of a sweep has, and only if they are set.
_OF_SWEEPS = "outer", "rounds_of_bytes", "rounds_of_seconds"


def save_run(folder: Path, key: str, run: Run, **provenance: Any) -> None:
    """Write a run, with the settings and the versions that made it."""
    with writing(folder):
        if run.parameters is not None:
            with replacing(parameters_file(folder, key)) as scratch:
                np.save(scratch, run.parameters)
        RUN.write(folder / "runs" / f"{key}.json", provenance | {"run": encode_run(run)})


def load_run(folder: Path, key: str, *, parameters: bool) -> tuple[Run, dict[str, str]] | None:
    """Return a run if it is stored, with the versions of the libraries that made it."""
    path = folder / "runs" / f"{key}.json"
    models = parameters_file(folder, key) if parameters else None
    if not path.exists() or (models and not models.exists()):
        return None
    with RUN.reading(path) as document:
        return decode_run(document["run"], models), document["versions"]


def parameters_file(folder: Path, key: str) -> Path:
    """Return where a run's final parameters are kept."""
    return folder / "runs" / f"{key}.npy"


def encode_run(run: Run) -> dict[str, Any]:
    """Return a run as plain values, without its parameters."""
    columns = {"rounds": run.curve.rounds} | run.curve.named()
    curve = {name: list(map(inf_as_text, values.tolist())) for name, values in columns.items()}
    fields = {key: inf_as_text(value) for key, value in vars(run).items() if key != "parameters"}
    fields = {key: it for key, it in fields.items() if it or key not in _OF_SWEEPS}
    return fields | {"curve": curve}


def decode_run(entry: dict[str, Any], parameters: Path | None) -> Run:
    """Undo `encode_run`, given the file of the parameters. Version 1 has no test loss."""
    columns = dict(entry["curve"])
    rounds = np.array(columns.pop("rounds"), int).tolist()
    names = list(dict.fromkeys([*NAMES[:4], *columns]))
    rows = np.array([columns[name] for name in names], float).T
    points = (Metrics.of(dict(zip(names, row, strict=True))) for row in rows)
    decoded: dict[str, Any] = {
        "curve": Curve.of(dict(zip(rounds, points, strict=True))),
        **{key: tuple(entry.get(key, ())) for key in ("given", *_OF_SWEEPS[1:])},
        "parameters": parameters and np.load(parameters),
    }
    decoded |= {key: entry.get(key) or math.nan for key in ("modelled_seconds", "rounds_per_epoch")}
    if entry.get("algorithm_noise_gain") == "inf":
        decoded["algorithm_noise_gain"] = math.inf
    return Run(**entry | decoded)
