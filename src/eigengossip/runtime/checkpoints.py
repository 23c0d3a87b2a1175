"""Checkpoints of a whole job, which stay whole whenever and wherever it is killed.

Each rank writes ``rank-R/round-N.partial``. Once all have, each renames its file to ``.pt`` and
removes its others. So there is always a round that every rank holds, and no disk need be shared.
"""

import random
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from eigengossip.io.files import PathLike, replacing
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.transport.collectives import share, share_by_name

FORMAT = "eigengossip.rank"
VERSION = 1


class Stateful(Protocol):
    """A scheduler, a gradient scaler, a data loader that can resume, and the like."""

    def state_dict(self) -> Any:
        """Return tensors and plain values."""

    def load_state_dict(self, state: Any, /) -> Any:
        """Take them up again."""


def save_checkpoint(folder: PathLike, optimizer: GossipOptimizer, **others: Stateful) -> None:
    """Save each rank's model, optimiser and global random generators. All ranks call it.

    ``others`` are saved too, as in ``scheduler=scheduler``. Only the latest checkpoint is kept, and
    beside it the last one from before any rank was lost.
    """
    if optimizer.closed and optimizer.peers.local:
        raise ValueError("The sites agree on a checkpoint, so save it before close().")
    path = _own_folder(folder, optimizer) / f"round-{optimizer.rounds}.partial"
    document = {
        "format": FORMAT,
        "version": VERSION,
        "optimizer": optimizer.state_dict(),
        "others": {name: other.state_dict() for name, other in others.items()},
        "generators": _generators(),
    }
    with replacing(path) as scratch:
        with scratch.open("wb") as file:
            torch.save(_plain(document), file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(scratch):
            raise ValueError(
                f"A state holds {', '.join(sorted(unsafe))}, which could not be loaded safely; "
                "keep tensors and plain values in it."
            )
    share(optimizer.peers, f"the checkpoint of round {optimizer.rounds}")
    if not optimizer.lost:
        path = path.replace(path.with_suffix(".pt"))
    # The first pattern also finds what a killed write has left.
    outdated = [*path.parent.glob("*.partial"), *path.parent.glob(f"round-*{path.suffix}")]
    for old in set(outdated) - {path}:
        old.unlink()


def load_checkpoint(folder: PathLike, optimizer: GossipOptimizer, **others: Stateful) -> int:
    """Go on from the latest checkpoint that all ranks hold, and return its number of rounds.

    Without one, it changes nothing. All ranks call it, with the ``others`` that were saved. No
    code in a file is ever run.
    """
    own, peers = _own_folder(folder, optimizer), optimizer.peers
    if not (peers.local or own.exists()):  # A group's ranks may have saved without its subfolder.
        own = Path(folder).expanduser() / own.name
    paths = {
        int(number): path
        for path in sorted(own.glob("round-*"))
        if (number := path.stem.removeprefix("round-")).isdecimal()
    }
    whole = max((rounds for rounds, path in paths.items() if path.suffix == ".pt"), default=-1)
    held = share_by_name(peers, "the search for a checkpoint", [whole, list(paths)])
    latest = max(set.intersection(*(set(rounds) for _, rounds in held.values())), default=-1)
    if (due := max(whole for whole, _ in held.values())) > latest:
        who = next(who for who, (_, rounds) in held.items() if due not in rounds)
        raise FileNotFoundError(
            f"{who.capitalize()} lacks its part of the checkpoint of round {due} in {folder}; "
            "bring back its subfolder, or start afresh in another folder."
        )
    if latest < 0:
        return optimizer.rounds
    with agreeing(peers, "the loading of a checkpoint"):
        document = _read(paths[latest], set(others))
    optimizer.load_state_dict(document["optimizer"])
    for name, other in others.items():
        other.load_state_dict(document["others"][name])
    _restore(document["generators"])
    return latest


def _own_folder(folder: PathLike, optimizer: GossipOptimizer) -> Path:
    """Return a folder that no rank of another group or site would use."""
    peers, top = optimizer.peers, Path(folder).expanduser()
    if peers.local:
        return top / f"site-{peers.rank}" / f"rank-{peers.local.rank}"
    if peers.group is dist.group.WORLD:
        return top / f"rank-{peers.rank}"
    return top / f"group-{dist.get_global_rank(peers.group, 0)}" / f"rank-{peers.rank}"


def _plain(value: Any) -> Any:
    """Turn NumPy's scalars into Python's. A schedule with ``np.cos`` makes the step size one."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _read(path: Path, names: set[str]) -> dict[str, Any]:
    try:
        document = torch.load(path, "cpu", weights_only=True)
        later, saved = document["version"] > VERSION, set(document["others"])
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise ValueError(
            f"{path} is damaged, or holds objects other than tensors and plain values, which are "
            "not safe to load; bring back a sound copy, or start afresh in another folder."
        ) from error
    if later:
        raise ValueError(f"{path} is from a later release; upgrade eigengossip.")
    if saved != names:
        raise ValueError(
            f"{path} was saved with {', '.join(sorted(saved)) or 'nothing'} beside the optimiser; "
            "pass the same names to load_checkpoint."
        )
    return document


def _generators() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()  # noqa: NPY002
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _restore(generators: dict[str, Any]) -> None:
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])  # noqa: NPY002
    torch.set_rng_state(generators["torch"])
    if generators["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(generators["cuda"])
