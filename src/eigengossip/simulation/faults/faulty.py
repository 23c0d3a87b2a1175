"""An algorithm under faults, which any engine can run."""

from dataclasses import dataclass, field, fields
from itertools import count, groupby
from typing import Any, NoReturn

import numpy as np

from eigengossip.algorithms.composed import OPTIMIZER, Composed
from eigengossip.algorithms.parts.codecs import Codec
from eigengossip.algorithms.parts.optimizers import Optimizer
from eigengossip.algorithms.round import Handle, Message, Round, one_or_all
from eigengossip.algorithms.rows import Rows, State, namespace
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Indices
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.repair import links_of
from eigengossip.simulation.faults.churn import Churn, ChurnTraffic

_LINK = "link."  # A key of the state is ``link.A.B.F.M``, for fragment F of the M-th message.
_BATCH_NUMBERS = 2**15  # in the links that are encoded together, which then stay in the cache


@dataclass(frozen=True)
class Faulty(Composed):
    """Only the nodes that are present mix, and one that returns takes the nearest one's model.

    An absent node's row holds the mean of the others, so any engine's evaluation can be corrected.
    """

    churn: Churn = field(kw_only=True)
    plain: Composed = field(kw_only=True)
    link_codec: Codec | None = None

    @classmethod
    def under(cls, algorithm: Composed, churn: Churn) -> "Faulty":
        """Return an algorithm under the faults of one run."""
        rest, codec = algorithm.split_codec()
        parts = {it.name: getattr(rest, it.name) for it in fields(rest)}
        parts["optimizer"] = _Intermittent(rest.optimizer, churn)
        return cls(**parts, churn=churn, plain=algorithm, link_codec=codec)

    @property
    def depends_on_chunks(self) -> bool:
        """Whether the codec of its links does, or its outer step."""
        coded = self.link_codec and not self.link_codec.by_entry
        return bool(coded or (self.outer and not self.outer.built_in))

    @property
    def brings_optimizer(self) -> bool:
        """Whether a real site would hand the optimiser's state over with its model."""
        return self.plain.brings_optimizer

    @property
    def built_in(self) -> bool:
        """Whether it has no code of the user's."""
        return self.plain.built_in

    def traffic(self, gossip: Gossip) -> Traffic:
        """Return what those who are present send, link by link."""
        return ChurnTraffic(gossip, self.timing, churn=self.churn)

    def _step(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Advance one round, and then let nodes leave and return."""
        links = {key: rows for key, rows in state.items() if key.startswith(_LINK)}
        own = {key: rows for key, rows in state.items() if key not in links}
        x, own = super()._step(x, gradient, own, linked := _Links(self, links, now))
        now.sent = linked.sent * self._share_sent(now)
        before, after = self.churn.present(now.index), self.churn.present(now.index + 1)
        if (stayed := before & after).all():
            return x, own | links
        sources = np.where(stayed, np.arange(len(x)), before.argmax())
        if (returned := after & ~before).any():
            sources[returned] = self.churn.nearest(before)[returned]
        kept = () if self.brings_optimizer else OPTIMIZER
        own = {key: rows if key.startswith(kept) else rows[sources] for key, rows in own.items()}
        x = x[sources]
        x[np.flatnonzero(~after)] = x[np.flatnonzero(after)].mean(0)
        gone = set(map(str, np.flatnonzero(~after)))
        links = {key: rows for key, rows in links.items() if gone.isdisjoint(key.split(".")[1:3])}
        return x, own | links

    def _share_sent(self, now: Round) -> float:
        """Return this round's messages, as a share of those that the rule would have sent."""
        assert now.traffic
        gossip, turn = now.traffic.gossip, now.traffic.turn(now.index)
        planned = gossip.n * gossip.local_steps * self.rule.messages_per_round(gossip)
        if turn is None or not planned:
            return 0.0
        share = 2 / self.churn.present(now.index).sum() if self.reduces else gossip.steps.count
        return float(share * self.churn.hop(now.index, turn).degrees()[0] / planned)


@dataclass(frozen=True)
class _Intermittent(Optimizer):
    """An optimiser that leaves the nodes that take no step as they are."""

    inner: Optimizer
    churn: Churn

    def start(self, x: Rows) -> State:
        return self.inner.start(x)

    def descend(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        y, changed = self.inner.descend(x, gradient, state, now)
        idle = self.churn.idle(now.index)
        y[idle] = x[idle]
        for key, rows in changed.items():
            rows[idle] = state[key][idle] if key in state else 0
        return y, changed


class _Links(Round):
    """A round that applies any coarse codec on each link, against a model that its ends share."""

    def __init__(self, algorithm: Faulty, shared: State, now: Round) -> None:
        vars(self).update(vars(now))
        self._codec, self._gamma = algorithm.link_codec, algorithm.gamma or 1.0
        self._shared, self._messages = shared, count()

    def mix(self, *messages: Message) -> Any:
        if self._codec and self.exchanges:
            return one_or_all([self.add_correction(y, y) for y in messages])
        return super().mix(*messages)

    def start_correction(self, message: Rows) -> Handle:
        if not (self._codec and self.exchanges and self.traffic):
            return super().start_correction(message)
        links, weights = links_of(self.traffic.mixing(self.index))
        slot = f"{self.starting}.{next(self._messages)}"
        keys = [f"{_LINK}{a}.{b}.{slot}" for a, b in links.tolist()]
        size, correction = _BATCH_NUMBERS // message.shape[1] + 1, 0 * message
        for _, group in groupby(range(len(keys)), lambda k: (k // size, keys[k] in self._shared)):
            batch = list(group)
            gaps, sent = self._exchange(message, links[batch], [keys[k] for k in batch])
            self.sent += sent * len(batch) / len(keys)
            for k, (a, b), gap in zip(batch, links[batch].tolist(), gaps, strict=True):
                correction[a] += (flow := float(self._gamma * weights[k]) * gap)
                correction[b] -= flow
        return lambda: correction

    def _exchange(self, message: Rows, links: Indices, keys: list[str]) -> tuple[Rows, float]:
        """Return the difference across each link as it is decoded, and the bytes of a message.

        The links are all new or all in use. A new one has no shared model yet, and sends in full.
        """
        assert self._codec
        ends, sent, shared = message[links.T], message[0].nbytes, 0
        if keys[0] in self._shared:
            shared = namespace(message).vstack([self._shared[key] for key in keys])
            coded = self._codec((ends - shared).reshape(2 * len(keys), -1), self.layout)
            ends, sent = coded.decoded().reshape(ends.shape), coded.bytes_each
        for key, row in zip(keys, shared + (ends[0] + ends[1]) / 2, strict=True):
            self._shared[key] = 1 * row[None]  # A view would keep the whole batch in memory.
        return ends[1] - ends[0], sent

    def start_swap(self, message: Message) -> NoReturn:
        raise ValueError("An algorithm that uses swap needs every node; leave faults out.")
