"""Training that bypasses the gossip."""

from collections.abc import Callable, Collection, Iterable
from itertools import count
from typing import Any, ClassVar
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from eigengossip.runtime.guards.sampling import checksum
from eigengossip.runtime.row import memory_of, plain_name
from eigengossip.runtime.wrapped.optimizers import each_of

_MOST_DIRECT_STEPS = 1000


class Bypass:
    """Raises if a parameter that is not gossiped keeps getting gradients, and keeps changing.

    One that only changes, as a moving average of the model does, follows what is gossiped. It also
    raises if the wrapped optimiser is stepped for long before its wrapper ever is.
    """

    _all: ClassVar[WeakSet["Bypass"]] = WeakSet()  # Another wrapper may gossip the rest.

    def __init__(self, model: nn.Module, optimizer: Optimizer, local: Collection[str]) -> None:
        self._model, self._local = model, local
        self._gossiped: list[Tensor] = []
        self._checksums: dict[str, int] = {}
        self._learning: set[str] = set()
        self._hooks: dict[Any, RemovableHandle] = {
            each: each.register_step_pre_hook(_refusing()) for each in each_of(optimizer)
        }

    def start(self, gossiped: Iterable[Tensor]) -> None:
        """Begin to watch all other parameters, from their present values."""
        self.close()
        self._gossiped, self._checksums = list(gossiped), {}
        self._all.add(self)
        self.check()

    def check(self) -> None:
        """Look at the parameters. It takes one pass over those that are not gossiped or frozen."""
        gossiped = {p for each in self._all for p in each._gossiped}
        others = {
            plain_name(name): p
            for name, p in self._model.named_parameters()
            if p.requires_grad and p not in gossiped and plain_name(name) not in self._local
        }
        tied = set(map(memory_of, gossiped)) if others else set()
        for name, p in others.items():
            found = 0 if memory_of(p) in tied else int(checksum(p))
            if self._checksums.setdefault(name, found) == found:
                continue
            if name in self._learning:
                raise ValueError(
                    f"The parameter {name} is being trained, but is not gossiped, so the nodes "
                    "would drift apart; give GossipOptimizer a list of all your optimisers, or "
                    f"keep it on its node by local=[{name!r}]."
                )
            self._checksums[name] = found
            if name not in self._hooks:
                self._hooks[name] = p.register_post_accumulate_grad_hook(self._noting(name))

    def close(self) -> None:
        """Take the hooks away."""
        self._all.discard(self)
        self._learning.clear()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _noting(self, name: str) -> Callable[[Tensor], None]:
        learning = self._learning
        return lambda _: learning.add(name)


def _refusing() -> Callable[..., None]:
    steps = count(1)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if next(steps) > _MOST_DIRECT_STEPS:
            raise ValueError(
                f"The wrapped {type(optimizer).__name__} has taken {_MOST_DIRECT_STEPS} steps, and "
                "its GossipOptimizer none, so nothing is gossiped; step the GossipOptimizer."
            )

    return hook
