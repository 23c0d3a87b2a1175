"""A rank's own subfolder of checkpoints, which has one writer."""

import math
import weakref
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock, Timeout

from eigengossip.io.files import PathLike
from eigengossip.runtime.checkpoints import file
from eigengossip.runtime.checkpoints.resharding import saved_ranks
from eigengossip.runtime.transport.peers import Peers

_LOCK_SECONDS = 2.0  # for the children of a killed writer, which hold its lock, to end
_OPENED = weakref.WeakKeyDictionary[Peers, dict[Path, "RankFolder"]]()
_WRITTEN: dict[Path, int] = {}  # by this process, with the time


class RankFolder:
    """The files ``round-N.pt``, and ``round-N.partial`` until all ranks have written theirs.

    Attributes
    ----------
    top, own
        The job's folder, and that of this rank, which no other group or site would use.
    continued
        Whether this job has loaded from it or saved to it, and so may replace what it holds.
    """

    def __init__(self, top: Path, peers: Peers) -> None:
        if peers.local:
            self.own = top / f"site-{peers.rank}" / f"rank-{peers.local.rank}"
        elif peers.group is dist.group.WORLD:
            self.own = top / f"rank-{peers.rank}"
        else:
            self.own = top / f"group-{dist.get_global_rank(peers.group, 0)}" / f"rank-{peers.rank}"
        self.top, self._of_site, self._seen = top, bool(peers.local), self._times()
        self._rank = peers.local.rank if peers.local else 0
        self._lock: FileLock | None = None
        self.continued = False

    @classmethod
    def of(cls, folder: PathLike, peers: Peers) -> "RankFolder":
        """Return the one that a rank has opened before, or else open it."""
        top, opened = Path(folder).expanduser().absolute(), _OPENED.setdefault(peers, {})
        if top not in opened:
            opened[top] = cls(top, peers)
            peers.on_close.append(opened[top].release)
        return opened[top]

    @property
    def folder(self) -> Path:
        """Where its files are. In earlier releases, a group had no subfolder."""
        return self.own if self._of_site or self.own.exists() else self.top / self.own.name

    def saved(self) -> dict[int, Path]:
        """Return its files by their rounds. Where the site had fewer ranks, those are rank 0's."""
        first = _files(self.own.with_name("rank-0"), "") if self._of_site and self._rank else []
        borrowed = [path for path in first if _ranks_of(path) <= self._rank]
        return {rounds_of(path): path for path in (*_files(self.folder, ""), *borrowed)}

    def of_others(self) -> list[Path]:
        """Return the files of the job's other ranks that are on this disk."""
        top = self.top if self._of_site else self.own.parent
        found = _files(top, "site-*/rank-*/" if self._of_site else "rank-*/")
        return [path for path in found if path.parent != self.own]

    def of_any_job(self) -> list[Path]:
        """Return the finished files of any rank or site, also one level above or below."""
        groups = () if self.own.parent.name.startswith("group-") else ("group-*/rank-*/",)
        places = "", "rank-*/", "site-*/rank-*/", *groups
        found = (_files(top, it) for top in (self.top, self.top / "checkpoints") for it in places)
        return [path for paths in found for path in paths if path.suffix == ".pt"]

    def claim(self) -> None:
        """Become its writer, unless another job is, or has written since this one looked."""
        if self._lock:
            return
        self.own.mkdir(parents=True, exist_ok=True)
        path = self.own.with_name(f".{self.own.name}.lock")
        lock = FileLock(path, _LOCK_SECONDS, thread_local=False, is_singleton=True)
        try:
            lock.acquire()
        except Timeout:
            raise self._taken() from None
        if self._times().items() - self._seen.items() - _WRITTEN.items():
            lock.release()
            raise self._taken()
        self._lock = lock

    def mark_seen(self) -> None:
        """Note that this job has seen all that it holds."""
        self._seen = self._times()

    def prune(self, path: Path) -> None:
        """Remove all but a new file and the one before it, which stands in if that is damaged."""
        earlier = [it for it in _files(self.own, "") if rounds_of(it) < rounds_of(path)]
        kept = {path, max(earlier, key=rounds_of, default=path)}
        # The patterns also find what a killed write has left.
        for old in {*self.own.glob("*.partial"), *self.own.glob("*.pt")} - kept:
            if old.name.startswith((".", "round-")):
                old.unlink()
                _WRITTEN.pop(old, None)
        _WRITTEN.update(self._times())
        self.continued = True

    def release(self) -> None:
        """Let another job write."""
        if self._lock:
            self._lock.release()
        self._lock = None

    def _times(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in _files(self.own, "")}

    def _taken(self) -> ValueError:
        return ValueError(
            f"Another job writes its checkpoints to {self.top}; stop that one and resume from "
            "them, or choose another folder."
        )


def rounds_of(path: Path) -> int:
    """Return the round that a file is named for."""
    return int(path.stem.removeprefix("round-"))


def _ranks_of(path: Path) -> float:
    try:
        return saved_ranks(file.read(path, verify=False)) or math.inf
    except (file.DamagedError, KeyError):  # Its writer may have just removed it.
        return math.inf


def _files(folder: Path, pattern: str) -> list[Path]:
    found = sorted(folder.glob(f"{pattern}round-*.p*"))
    return [path for path in found if path.stem.removeprefix("round-").isdecimal()]
