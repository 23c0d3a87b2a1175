"""The versioned files of a sweep, and what to say when one cannot be read or written."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from eigengossip.io.files import arrays_of, strict_json, text_of, write_text


class Format(NamedTuple):
    """A kind of file, and what to do about a damaged one."""

    name: str
    version: int
    remedy: str

    @contextmanager
    def reading(self, path: Path) -> Iterator[dict[str, Any]]:
        """Yield the contents of a JSON or ``.npz`` file. A failure to decode them is damage."""
        try:
            document: Any = arrays_of(path) if path.suffix == ".npz" else json.loads(text_of(path))
            name, version = document["format"], document["version"]
            if name == self.name and version in range(1, self.version + 1):
                yield document
                return
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is damaged or is no {self.name}; {self.remedy}.") from error
        raise ValueError(
            f"{path} is {name} of version {version}, and this release reads {self.name} up "
            f"to version {self.version}; check the path, or upgrade eigengossip."
        )

    def write(self, path: Path, document: dict[str, Any]) -> None:
        """Write a JSON file."""
        stamp = {"format": self.name, "version": self.version}
        write_text(path, strict_json(stamp | document, indent=None))


SWEEP = Format("eigengossip.sweep", 3, "run the same simulation again to rewrite it")
RUN = Format("eigengossip.run", 2, "delete it to have that run done again")
CHECKPOINT = Format("eigengossip.checkpoint", 2, "delete it to start that run afresh")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failure to write, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write results into {folder} ({error.strerror or error}); fix that and run "
            "again, which keeps the runs that were saved, or choose another folder."
        ) from error


def inf_as_text(value: Any) -> Any:
    """Write infinity as text, since JSON has no number for it and null means missing."""
    return str(value) if isinstance(value, float) and math.isinf(value) else value
