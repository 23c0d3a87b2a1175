"""One rank's checkpoint."""

import random
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from eigengossip.core.tensors import tree_map
from eigengossip.io.files import replacing
from eigengossip.runtime.row import mapped

FORMAT = "eigengossip.rank"
VERSION = 1


class Stateful(Protocol):
    """A scheduler, a gradient scaler, a data loader that can resume, and the like."""

    def state_dict(self) -> Any:
        """Return tensors and plain values."""

    def load_state_dict(self, state: Any, /) -> Any:
        """Load them again."""


class DamagedError(ValueError):
    """A file cannot be used, though an earlier one may."""


def write(path: Path, optimizer: Stateful, others: Mapping[str, Stateful]) -> None:
    """Save some states, and the global random generators."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "optimizer": optimizer.state_dict(),
        "others": {name: other.state_dict() for name, other in others.items()},
        "generators": generators(),
    }
    with replacing(path) as scratch:
        save(tree_map(_plain, document), scratch)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(scratch):
            raise ValueError(
                f"A state holds {', '.join(sorted(unsafe))}, which could not be loaded safely; "
                "keep tensors and plain values in it."
            )


def save(value: Any, path: Path) -> None:
    """Call ``torch.save``, which would hide an error of the disk behind an assertion of its own."""
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path.parent)) from None


def load(path: Path, *, verify: bool) -> Any:
    """Return a file's content, with `mapped` tensors. With ``verify``, check all checksums."""
    import torch.distributed.tensor  # which declares sharded tensors safe to load

    check_archive(path, verify=verify)
    try:
        return tree_map(mapped, torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise _damaged(path) from error


def check_archive(path: Path, *, verify: bool) -> None:
    """Raise `DamagedError` unless a file is a plain archive, and ``verify`` its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type for member in archive.infolist()):
                raise zipfile.BadZipFile  # PyTorch compresses nothing, and would unpack any size.
            if verify and torch.serialization.get_crc32_options() and archive.testzip():
                raise zipfile.BadZipFile  # PyTorch writes checksums, and does not read them.
    except Exception as error:
        raise _damaged(path) from error


def read(path: Path, *, verify: bool = True) -> dict[str, Any]:
    """Return the content of a rank's checkpoint, as `load` does."""
    document = load(path, verify=verify)
    if not (isinstance(document, dict) and isinstance(document.get("version"), int)):
        raise _damaged(path)
    if document["version"] > VERSION:
        raise ValueError(f"{path} is from a later release; upgrade eigengossip.")
    if "others" not in document:
        raise _damaged(path)
    return document


def _damaged(path: Path) -> DamagedError:
    return DamagedError(
        f"{path} is damaged, or holds objects other than tensors and plain values, which are not "
        "safe to load"
    )


def require_names(path: Path, document: dict[str, Any], others: Mapping[str, Stateful]) -> None:
    """Refuse a file that was saved with other states."""
    if (saved := set(document["others"])) != set(others):
        raise ValueError(
            f"{path} was saved with {', '.join(sorted(saved)) or 'nothing'} beside the optimiser; "
            "pass the same names to load_checkpoint."
        )


def _plain(value: Any) -> Any:
    """Turn NumPy's scalars into Python's. A schedule with ``np.cos`` makes the step size one."""
    return value.item() if isinstance(value, np.generic) else value


def generators() -> dict[str, Any]:
    """Return the state of the global random generators."""
    kind, keys, *rest = np.random.get_state()  # noqa: NPY002
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def restore_generators(generators: dict[str, Any]) -> None:
    """Load the saved state of the global random generators."""
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])  # noqa: NPY002
    torch.set_rng_state(generators["torch"])
    if generators["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(generators["cuda"])
