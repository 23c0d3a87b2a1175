"""Digests of tensors, by which nodes tell whether theirs are equal without sending them."""

import hashlib
from collections.abc import Iterable

from torch import Tensor, nn

from eigengossip.runtime.membership.admission import plain_name
from eigengossip.runtime.row import is_sharded, local, whole
from eigengossip.runtime.transport.peers import as_bytes


def digest(tensors: Iterable[Tensor]) -> str:
    """Return what changes with any bit of some tensors."""
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor.numel():
            total.update(as_bytes(tensor.detach().contiguous().cpu()).numpy().data)
    return total.hexdigest()[:32]


class Frozen:
    """The parameters of a model that its optimiser does not train, with their digests at the start.

    Attributes
    ----------
    copied
        The names of those that differed between nodes, and which no rank could build again.
    """

    def __init__(self, model: nn.Module, trained: Iterable[nn.Parameter]) -> None:
        chosen, self._model = set(trained), model
        self._names = {plain_name(k) for k, p in model.named_parameters() if p not in chosen}
        self._first = self.digests()
        self.copied: set[str] = set()

    @property
    def tensors(self) -> dict[str, nn.Parameter]:
        """Each by its name."""
        named = ((plain_name(name), p) for name, p in self._model.named_parameters())
        return {name: p for name, p in named if name in self._names}

    def digests(self) -> dict[str, str]:
        """Return the digest of this rank's part of each, as it is now."""
        return {name: digest([local(tensor)]) for name, tensor in self.tensors.items()}

    def compared(self, shards: bool) -> dict[str, str]:
        """Return the digests for other nodes, which may not be sharded as this one is."""
        gathered = {} if shards else {k: p for k, p in self.tensors.items() if is_sharded(p)}
        return self._first | {name: digest([whole(p)]) for name, p in gathered.items()}

    def unchanged(self) -> dict[str, str]:
        """Return the digests of those that need not be saved, as they are still what was built."""
        now = self.digests()
        return {
            name: now[name]
            for name, tensor in self.tensors.items()
            if now[name] == self._first[name] and not (tensor.requires_grad or name in self.copied)
        }
