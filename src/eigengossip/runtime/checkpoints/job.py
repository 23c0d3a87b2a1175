"""Saving a job, and finding the checkpoint to go on from.

Ranks that are in step each write ``round-N.partial``, and rename it once all have. So there is
always a round that every rank holds, and no disk need be shared. The nodes of an elastic job save
on their own, and any one's checkpoint serves all.
"""

import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from eigengossip.io.files import PathLike, replacing
from eigengossip.runtime.checkpoints import file, resharding, snapshot
from eigengossip.runtime.checkpoints.file import DamagedError, Stateful
from eigengossip.runtime.checkpoints.folder import RankFolder, rounds_of
from eigengossip.runtime.errors import PeerError, PeerWarning
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.protocol.version import ModelVersion
from eigengossip.runtime.row import in_memory, is_sharded
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.transport.collectives import share_by_name
from eigengossip.runtime.transport.peers import Peers
from eigengossip.runtime.wrapped.optimizers import parameters_of

_FAULTS = FloatingPointError, OSError, ValueError
_LOADING = "the loading of a checkpoint"
_MOST_GIVEN_UP = 3  # how many models that gave way to another are kept


def save_checkpoint(folder: PathLike, optimizer: GossipOptimizer, **others: Stateful) -> None:
    """Save each rank's model, optimiser and global random generators. All ranks call it.

    ``others`` are saved too, as in ``scheduler=scheduler``. The checkpoint before it is kept.

    Raises
    ------
    FloatingPointError
        If a model is not finite, and cannot be replaced by a neighbour's. Nothing is saved then.
    ValueError
        If another job writes to the folder, or it has checkpoints that this job does not continue.
    OSError
        If the disk is full. The earlier checkpoints stay.
    """
    peers = optimizer.peers
    if optimizer.closed and (peers.local or peers.elastic):
        raise ValueError("The nodes agree on a checkpoint, so save it before close().")
    own = RankFolder.of(folder, peers)
    peers.termination.save = partial(_save, folder, others)
    finite = optimizer.node.finite()
    path = own.own / f"round-{optimizer.rounds}.partial"
    purpose = f"the checkpoint of round {optimizer.rounds}"
    with _raising_on_all(peers, purpose):
        own.claim()
        _require_continued(own, optimizer)
        if not finite:
            raise FloatingPointError(
                f"The model of {peers.kind} {peers.rank} is not finite at round "
                f"{optimizer.rounds}, so {own.top} keeps the checkpoint that it has; resume from "
                "that, with a smaller learning rate or with survive."
            )
    try:
        with _raising_on_all(peers, purpose):
            file.write(path, optimizer, others)
    except PeerError:
        raise  # The other ranks may have finished theirs, and then need this one.
    except _FAULTS:
        path.unlink(missing_ok=True)
        raise
    own.prune(path := path.replace(path.with_suffix(".pt")))
    optimizer.monitor.saved(rounds_of(path), path.stat().st_mtime)


def load_checkpoint(folder: PathLike, optimizer: GossipOptimizer, **others: Stateful) -> int:
    """Go on from the latest checkpoint, and return its number of rounds.

    In a folder without any, it changes nothing. All ranks call it, with the ``others`` that were
    saved. A damaged checkpoint gives way to the one before it, and no code in a file is ever run.
    With ``survive``, the latest is the model that prevails, on any node's disk or in a running job.
    """
    peers = optimizer.peers
    (own := RankFolder.of(folder, peers)).mark_seen()
    peers.termination.save = partial(_save, folder, others)
    paths = _by_work(own, optimizer) if peers.elastic else _held_by_all(own, peers)
    found, damage = _first_readable(paths, optimizer, others)
    if found:
        (best, latest), mine = found, list(own.saved().values())
        # All but the model is this node's own, if it has any: another's would repeat its data.
        if peers.elastic and any(_share(peers, _LOADING, best not in mine).values()):
            paths = [it for it in paths if it in mine]
            found = _first_readable(paths, optimizer, others)[0] or found
        path, document = found
        optimizer.load_state_dict(document["optimizer"] | {"gossip": latest["optimizer"]["gossip"]})
        for name, other in others.items():
            other.load_state_dict(in_memory(document["others"][name]))
        if path.parent == own.folder:
            optimizer.monitor.saved(rounds_of(path), path.stat().st_mtime)
            file.restore_generators(document["generators"])
        if best not in mine and optimizer.rounds == rounds_of(best):
            taken = "model" if path in mine else "whole state"
            text = f"{peers.kind.title()} {peers.rank} takes the {taken} in {best}, as it has none"
            warnings.warn(f"{text} with as much work.", PeerWarning, stacklevel=2)
        if isinstance(peers, ElasticPeers):
            peers.keep_count(rounds_of(path))
            if path in mine and _trained_apart(document["optimizer"]["gossip"], peers):
                _set_aside(own, peers, rounds_of(path), partial(_copy, path))
    elif isinstance(peers, ElasticPeers):
        with nullcontext() if peers.local else agreeing(peers, "the loading of a state"):
            pass  # The ranks that do load one check it together.
        peers.resume(None)
    if damage and not (found or optimizer.rounds):
        raise ValueError(f"{damage}; bring back a sound copy, or start afresh in another folder.")
    if not (found or optimizer.rounds):
        _require_empty(own, peers)
    own.continued = True
    if damage:
        warnings.warn(f"{damage}; the job goes on from round {optimizer.rounds}.", stacklevel=2)
    return optimizer.rounds


def surpassed(folder: PathLike, optimizer: GossipOptimizer) -> bool:
    """Return whether a folder has a checkpoint that prevails, from a node that went on apart."""
    if not isinstance(peers := optimizer.peers, ElasticPeers):
        return False
    found = _versions(RankFolder.of(folder, peers).of_others(), peers.size).values()
    own = peers.version
    return any(
        it.prevails(own) and peers.rank not in it.members for it in found if it.site in peers.lost
    )


def _require_continued(own: RankFolder, optimizer: GossipOptimizer) -> None:
    """Refuse to replace checkpoints that the job's model does not descend from."""
    if own.continued or not (saved := [it for it in own.saved().values() if it.suffix == ".pt"]):
        return
    latest, peers = max(map(rounds_of, saved)), optimizer.peers
    related = not isinstance(peers, ElasticPeers) or all(
        it.related(peers.version) for it in _versions(saved, peers.size).values()
    )
    if not (optimizer.node.resumed and related and latest <= optimizer.rounds):
        raise ValueError(
            f"{own.top} has a checkpoint of round {latest}, which this job has not loaded and "
            f"would delete by saving round {optimizer.rounds}; call load_checkpoint first to go on "
            "from it, or choose another folder."
        )


def _require_empty(own: RankFolder, peers: Peers) -> None:
    """Refuse to start afresh beside checkpoints that are not this rank's to load."""
    seen = [str(path) for path in own.of_any_job()[-1:]]
    for who, found in _share(peers, _LOADING, seen).items():
        for path in found:
            raise FileNotFoundError(
                f"{who.capitalize()} has no checkpoint in {own.own}, but finds {path}. To resume, "
                "give the folder that was saved to, and start each site or rank as it was; with "
                "survive=True, one site may take another's. To get the model alone, use "
                "eigengossip merge."
            )


def _save(
    folder: PathLike,
    others: Mapping[str, Stateful],
    optimizer: GossipOptimizer,
    given_up: bool = False,
) -> None:
    if not given_up:
        save_checkpoint(folder, optimizer, **others)
        return
    own = RankFolder.of(folder, optimizer.peers)
    write = partial(file.write, optimizer=optimizer, others=others)
    _set_aside(own, optimizer.peers, optimizer.rounds, write)


def _set_aside(own: RankFolder, peers: Peers, rounds: int, write: Callable[[Path], None]) -> None:
    """Keep a model that gives way to another, in a folder that `load_checkpoint` can read."""
    folder = own.top / "given-up" / own.own.relative_to(own.top)
    write(path := folder / f"round-{rounds}.pt")
    by_age = sorted(folder.glob("round-*.pt"), key=lambda it: it.stat().st_mtime_ns)
    for old in by_age[:-_MOST_GIVEN_UP]:
        old.unlink()
    logger.warning(
        "%s %d has saved the model that it gives up, as %s.", peers.kind.title(), peers.rank, path
    )


def _copy(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        shutil.copyfile(source, scratch)


def _trained_apart(own: dict[str, Any], peers: ElasticPeers) -> bool:
    """Return whether a saved model has work that the one which has prevailed over it lacks."""
    saved, now = snapshot.version(own, peers.size), peers.version
    return not now.fits(saved) and (saved.work > now.work or now.site not in saved.members)


@contextmanager
def _raising_on_all(peers: Peers, purpose: str) -> Iterator[None]:
    """If a block fails on one of the ranks that must agree on a checkpoint, raise on all."""
    fault = None
    try:
        yield
    except _FAULTS as error:
        fault = error
    report = fault and [[isinstance(fault, it) for it in _FAULTS].index(True), str(fault)]
    for who, theirs in _share(peers, purpose, report).items():
        if theirs:
            raise fault or _FAULTS[theirs[0]](f"On {who}: {theirs[1]}")


def _share(peers: Peers, purpose: str, value: Any) -> dict[str, Any]:
    """Share a value among the ranks that must agree on a checkpoint."""
    if not peers.elastic:
        return share_by_name(peers, purpose, value)
    return share_by_name(peers.local, purpose, value) if peers.local else {"this rank": value}


def _held_by_all(own: RankFolder, peers: Peers) -> list[Path]:
    """Return this rank's files of the rounds that all hold, from the latest."""
    paths = own.saved()
    finished = max((rounds for rounds, path in paths.items() if path.suffix == ".pt"), default=-1)
    held = share_by_name(peers, "the search for a checkpoint", [finished, list(paths)])
    common = set.intersection(*(set(rounds) for _, rounds in held.values()))
    if (due := max(finished for finished, *_ in held.values())) > max(common, default=-1):
        who = next(who for who, (_, rounds) in held.items() if due not in rounds)
        raise FileNotFoundError(
            f"{who.capitalize()} lacks its part of the checkpoint of round {due} in {own.top}; "
            "bring back its subfolder, or let it take another's by survive=True."
        )
    return [paths[rounds] for rounds in sorted(common, reverse=True)]


def _by_work(own: RankFolder, optimizer: GossipOptimizer) -> list[Path]:
    """Return all files that this rank could use, from the best. Of one moment, its own is."""
    mine = list(own.saved().values())
    sharded = any(map(is_sharded, parameters_of(optimizer)))
    found = _versions([*mine, *([] if sharded else own.of_others())], optimizer.peers.size)

    def merit(path: Path) -> tuple[Any, ...]:
        it = found[path]
        like = [other for other in found.values() if other is it or other.fits(it)]
        outvoted = all(any(other.outvotes(each) for other in found.values()) for each in like)
        most_work = max(each.work for each in like)
        return not outvoted, most_work, it.rounds, path in mine, it.work, -it.site

    unread = sorted(set(mine) - found.keys())  # which are damaged, as the user should hear
    return [*unread, *sorted(found, key=merit, reverse=True)]


def _versions(paths: list[Path], nodes: int) -> dict[Path, ModelVersion]:
    found = {}
    for path in paths:
        with suppress(DamagedError, KeyError):  # Its writer may have just removed it.
            own = file.read(path, verify=False)["optimizer"]["gossip"]
            found[path] = snapshot.version(own, nodes)
    return found


def _first_readable(
    paths: list[Path], optimizer: GossipOptimizer, others: Mapping[str, Stateful]
) -> tuple[tuple[Path, dict[str, Any]] | None, str | None]:
    """Return the first file of a round that all ranks can read, and the first damage on the way."""
    damage, peers = None, optimizer.peers
    while True:
        document, harm = None, None
        with _raising_on_all(peers, _LOADING):
            try:
                if paths:
                    file.require_names(paths[0], read := file.read(paths[0]), others)
                    document = resharding.resharded(paths[0], read, optimizer.node)
            except DamagedError as error:
                harm = str(error) if paths[0].exists() else None
        rounds = rounds_of(paths[0]) if paths else -1
        said = _share(peers, _LOADING, [rounds, document is None, harm]).values()
        damage = damage or next((text for *_, text in said if text), None)
        if (least := min(rounds for rounds, *_ in said)) < 0:
            return None, damage
        if document and all(it[:2] == [least, False] for it in said):
            return (paths[0], document), damage
        if document is None or rounds > least:
            paths = paths[1:]
