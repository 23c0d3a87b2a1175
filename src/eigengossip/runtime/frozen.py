"""Digests of tensors, by which nodes tell whether theirs are equal without sending them."""

import hashlib
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from eigengossip.algorithms.rows import chunks
from eigengossip.core.tensors import pieces
from eigengossip.runtime.guards.sampling import checksum
from eigengossip.runtime.row import is_sharded, local, plain_name
from eigengossip.runtime.shards.spread import Spread
from eigengossip.runtime.transport.peers import as_bytes
from eigengossip.runtime.view import View


def digest(tensors: Iterable[Tensor]) -> str:
    """Return a hash of some tensors' bytes."""
    total = hashlib.sha256()
    for tensor in pieces(tensors):
        if tensor.numel():
            total.update(as_bytes(tensor.detach().contiguous().cpu()).numpy().data)
    return total.hexdigest()[:32]


def digest_of(row: Spread) -> str:
    """Return the `digest` of a node's row, however that is sharded."""
    return digest(row[columns] for columns in chunks(slice(0, row.width), row.width))


class Frozen:
    """The parameters of a model that are not gossiped, with their digests at the start.

    Attributes
    ----------
    copied
        The names of those that were copied from node 0, and so must be saved.
    """

    def __init__(
        self, model: nn.Module, trained: Iterable[nn.Parameter], local_names: Collection[str]
    ) -> None:
        chosen, self._model, self._local = set(trained), model, local_names
        self._names = {plain_name(k) for k, p in model.named_parameters() if p not in chosen}
        self._first = {name: digest([local(tensor)]) for name, tensor in self.tensors.items()}
        self._checksums = {name: _checksums(tensor) for name, tensor in self.tensors.items()}
        self.copied: set[str] = set()

    @property
    def tensors(self) -> dict[str, nn.Parameter]:
        """The parameters by their names."""
        named = ((plain_name(name), p) for name, p in self._model.named_parameters())
        return {name: p for name, p in named if name in self._names}

    def digests(self) -> dict[str, str]:
        """Return the digest of this rank's part of each, as it is now."""
        built = self._as_built()
        return {name: built.get(name) or digest([local(p)]) for name, p in self.tensors.items()}

    def compared(self, view: View) -> dict[str, str]:
        """Return the digests for other nodes, which may not be sharded as this one is."""
        return {
            name: digest_of(view.spread({name: p})) if is_sharded(p) else self._first[name]
            for name, p in self.tensors.items()
            if name not in self._local
        }

    def unchanged(self) -> dict[str, str]:
        """Return the digests of those that need not be saved, as they are still what was built."""
        tensors = self.tensors
        return {
            name: found
            for name, found in self._as_built().items()
            if not (tensors[name].requires_grad or name in self.copied or name in self._local)
        }

    def _as_built(self) -> dict[str, str]:
        """Return the first digests that still hold. A checksum tells that far sooner."""
        same = (name for name, p in self.tensors.items() if _checksums(p) == self._checksums[name])
        return {name: self._first[name] for name in same}


def _checksums(tensor: Tensor) -> tuple[int, ...]:
    """Return the checksums of a tensor's halves, which also show most reorderings."""
    return tuple(int(checksum(half)) for half in local(tensor).flatten().chunk(2))
