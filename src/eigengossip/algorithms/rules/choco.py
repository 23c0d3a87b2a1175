"""CHOCO-SGD as published: the error feedback of ``compress``, on the whole model at once."""

from dataclasses import dataclass
from functools import partial

from eigengossip.algorithms.base import Algorithm, require_one_step, require_static
from eigengossip.algorithms.parts import codecs, feedback, qsgd
from eigengossip.algorithms.parts.codecs import Encoded
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.limits import number, whole
from eigengossip.gossip.core import Gossip

_DEFAULT_SHARE = 0.1


@dataclass(frozen=True)
class Choco(Algorithm):
    """Keep a public copy of each node, send compressed corrections to it, and gossip on the copies.

    Attributes
    ----------
    top_k, random_k, bits
        One of: the share of entries to send, the largest or at random, or the bits of each entry,
        from 2 to 8. The default is ``top_k=0.1``.
    gamma
        The consensus step size. A larger one brings the nodes closer, until it diverges. The
        default follows the compressor's contraction delta: twice it, up to 1, for ``top_k``, half
        of it for ``random_k``, and delta itself for ``bits``.
    """

    label = "choco"
    needs_every_node = True
    refuses = dict.fromkeys(
        ("compress", "delay", "fragments", "outer"),
        "it codes its own messages (dsgd with compress=top-k:0.1 takes them all)",
    )
    top_k: float | None = None
    random_k: float | None = None
    bits: int | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if sum(option is not None for option in (self.top_k, self.random_k, self.bits)) > 1:
            raise ValueError("choco has one compressor; keep one of top-k, random-k and bits.")
        for name in ("top_k", "random_k", "gamma"):
            if getattr(self, name) is not None:
                number(name.replace("_", "-"), getattr(self, name), positive=True, most=1)
        if self.bits is not None:
            whole("bits", self.bits, 2, 8)

    def gossip(self, given: Gossip) -> Gossip:
        """Accept static gossip of one step a round."""
        require_static(self, super().gossip(given), "it keeps a running sum of its neighbours")
        return require_one_step(self, given, "pass a compressed message on")

    def start(self, x: Rows) -> State:
        """All nodes start at the same point, so their copies can too, and nothing pulls them."""
        return {"public": 1 * x, "pull": 0 * x}

    def step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round."""
        x = now.descend(x, gradient)
        if not now.exchanges:
            return x, state
        encode, gamma = partial(self._compress, now), self.consensus_step(x.shape[1])
        correction = feedback.choco(x, encode, gamma, state := dict(state), ["public", "pull"], now)
        return x + correction(), state

    def consensus_step(self, width: int) -> float:
        """Return gamma for a model of so many parameters."""
        if self.gamma or self.bits:
            return self.gamma or qsgd.quantised_delta(width, self.bits or 0)
        delta = codecs.sparse_delta(width, self.random_k or self.top_k or _DEFAULT_SHARE)
        return delta / 2 if self.random_k else min(1, 2 * delta)

    def _compress(self, now: Round, v: Rows) -> Encoded:
        if self.bits:
            return qsgd.quantised(v, self.bits, now.uniform)
        if self.random_k:
            return codecs.random_k(v, self.random_k, now.uniform)
        return codecs.top_k(v, self.top_k or _DEFAULT_SHARE)
