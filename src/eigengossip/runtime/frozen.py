"""Digests of tensors, by which nodes tell whether theirs are equal without sending them."""

import hashlib
from collections.abc import Iterable

from torch import Tensor, nn

from eigengossip.runtime.membership.admission import plain_name
from eigengossip.runtime.row import local, whole
from eigengossip.runtime.transport.peers import as_bytes


def digest(tensors: Iterable[Tensor]) -> str:
    """Return what changes with any bit of some tensors."""
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor.numel():
            total.update(as_bytes(tensor.detach().contiguous().cpu()).numpy().data)
    return total.hexdigest()[:32]


class Frozen:
    """The parameters of a model that are not trained.

    Attributes
    ----------
    copied
        The names of those that differed at the start. No rank could build them again, so they alone
        are saved.
    """

    def __init__(self, model: nn.Module, trained: Iterable[nn.Parameter], shards: bool) -> None:
        chosen, self._read = set(trained), local if shards else whole
        self.tensors = {plain_name(k): p for k, p in model.named_parameters() if p not in chosen}
        self.copied: set[str] = set()
        self._known: dict[str, tuple[int, str]] = {}

    def digests(self) -> dict[str, str]:
        """Return the digest of each that is not saved. It is taken again only after a change."""
        for name, tensor in self.tensors.items():
            if self._known.get(name, [None])[0] != tensor._version:
                self._known[name] = tensor._version, digest([self._read(tensor)])
        return {name: found for name, (_, found) in self._known.items() if name not in self.copied}
