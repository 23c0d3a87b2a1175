"""The versioned files of a sweep, and what to say when one cannot be read or written."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eigengossip.io.files import strict_json, text_of, write_text
from eigengossip.problems.metrics import NAMES, Curve, Metrics
from eigengossip.simulation.results import Run


class _VersionError(ValueError):
    pass


class Format(NamedTuple):
    """A kind of file, and what to do about a damaged one."""

    name: str
    version: int
    remedy: str

    def check(self, path: Path, name: object, version: object) -> None:
        """Refuse another kind of file, or one from a later release."""
        if name != self.name or version not in range(1, self.version + 1):
            raise _VersionError(
                f"{path} is {name} of version {version}, and this release reads {self.name} up "
                f"to version {self.version}; check the path, or upgrade eigengossip."
            )

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Report whatever goes wrong in decoding as damage to the file."""
        try:
            yield
        except _VersionError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is damaged or is no {self.name}; {self.remedy}.") from error

    @contextmanager
    def document(self, path: Path) -> Iterator[dict[str, Any]]:
        """Yield the contents of a JSON file, to be decoded."""
        with self.reading(path):
            document = json.loads(text_of(path))
            self.check(path, document["format"], document["version"])
            yield document

    def write(self, path: Path, document: dict[str, Any]) -> None:
        """Write a JSON file."""
        stamp = {"format": self.name, "version": self.version}
        write_text(path, strict_json(stamp | document, indent=None))


SWEEP = Format("eigengossip.sweep", 3, "run the same simulation again to rewrite it")
_OF_SWEEPS = "outer", "rounds_of_bytes", "rounds_of_seconds"  # which the file of a run lacks
RUN = Format("eigengossip.run", 2, "delete it to have that run done again")
CHECKPOINT = Format("eigengossip.checkpoint", 2, "delete it to start that run afresh")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failure to write, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write results into {folder} ({error.strerror or error}); mend that and run "
            "again, which keeps the runs that were saved, or choose another folder."
        ) from error


def spelt(value: Any) -> Any:
    """Write infinity as text, since JSON has no number for it and null means missing."""
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def parameters_file(folder: Path, key: str) -> Path:
    """Return where a run's final parameters are kept."""
    return folder / "runs" / f"{key}.npy"


def encode_run(run: Run) -> dict[str, Any]:
    """Return a run as plain values, without its parameters."""
    columns = {"rounds": run.curve.rounds} | run.curve.named()
    curve = {name: list(map(spelt, values.tolist())) for name, values in columns.items()}
    fields = {key: spelt(value) for key, value in vars(run).items() if key != "parameters"}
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
