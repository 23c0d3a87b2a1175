"""The chunks that one rank of an elastic site exchanges, link by link.

Each link adds ``w (theirs - own)`` at both ends, where w is the smaller of the weights that the
two offer. So W is doubly stochastic even while they differ on who is there.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.parts.codecs import Codec, Encoded, decoded
from eigengossip.algorithms.round import Message
from eigengossip.core.tensors import all_finite, empty, on_host
from eigengossip.runtime.guards.growth import Growth
from eigengossip.runtime.protocol.messages import Key
from eigengossip.runtime.shards.columns import Columns
from eigengossip.runtime.sites.tensors import payloads_of, received
from eigengossip.runtime.transport.exchange import Exchange, device_of, unpacked
from eigengossip.runtime.transport.messenger import Slot
from eigengossip.runtime.transport.peers import Forms, forms_of

#: Waits for an exchange, and returns what is to be added to the chunk, each with its factor.
Pulls: TypeAlias = Callable[[], list[tuple[float, Tensor]]]


class Unanswered(NamedTuple):
    """A message that was sent, the form in which it travels, and the owners of its slices."""

    message: Message
    forms: Forms
    owners: int


class Answer(NamedTuple):
    """An exchange that counts, with both messages as they were decoded."""

    site: int
    kept: "PairingState"
    round: int
    weight: float
    owners: int
    own: Tensor
    theirs: Tensor


@dataclass
class PairingState:
    """What a rank keeps for one pairing: its unanswered messages, and a codec's references."""

    sent: dict[Key, Unanswered] = field(default_factory=dict)
    references: dict[tuple[int, ...], Tensor] = field(default_factory=dict)
    owners: dict[tuple[int, ...], int] = field(default_factory=dict)


class LinkMixer:
    """Exchanges chunks on each link by itself.

    A coarse codec encodes the difference from a reference, which both ends of a link keep. A link's
    first message is sent in full, so it does not matter who has come or gone.
    """

    def __init__(self, exchange: Exchange, codec: Codec | None, gamma: float, growth: Growth):
        self._exchange, self._codec, self._gamma, self._growth = exchange, codec, gamma, growth
        self._kept = defaultdict[int, PairingState](PairingState)
        self.columns: Columns

    def forget(self) -> None:
        """Let go of all that was kept for a model that has been replaced."""
        self._kept.clear()

    def start(self, slot: Slot, message: Message) -> Pulls:
        """Offer a chunk to the neighbours of its round, unless it is not finite or has blown up."""
        key = self._next_key(slot)
        # By the clock, a late answer would otherwise keep this chunk's link from its next exchange.
        late = slot.background and self._exchange.traffic.timing.seconds and self._awaits(key)
        earlier = self._pulls(slot, key) if late else []
        for weight, pull in earlier if isinstance(message, Tensor) else ():
            message = torch.add(decoded(message), pull, alpha=weight)  # or it would overshoot
        messages, full = {}, None
        for site, pairing in self._begin(slot, key, message)[0].items():
            if self._codec and (reference := self._kept[pairing].references.get(key)) is not None:
                messages[site, pairing] = self._coded(decoded(message), reference, slot.layout)
            else:
                full = _snapshot(message) if full is None else full
                messages[site, pairing] = full
        self._send(slot, key, messages)
        return lambda: earlier + self._pulls(slot, key)

    def _pulls(self, slot: Slot, key: Key) -> list[tuple[float, Tensor]]:
        found = []
        for it in self._collect(slot, key):
            pull = it.theirs.sub_(it.own)
            found.append((self._gamma * it.weight, pull))
            if self._codec:
                middle = torch.add(it.own, pull, alpha=0.5, out=_like(pull))
                self._add_to_reference(it.kept, key, middle)
        return found

    def _add_to_reference(self, kept: PairingState, key: tuple[int, ...], change: Tensor) -> None:
        if (reference := kept.references.get(key)) is None:
            kept.references[key] = self.columns.empty(change.shape, change.dtype).copy_(change)
        else:
            reference.copy_(self.columns.fetched(reference).add_(change))

    def _coded(self, values: Tensor, reference: Tensor, layout: Layout | None = None) -> Message:
        assert self._codec
        change = torch.sub(values, self.columns.fetched(reference), out=_like(values))
        return self._codec(change, layout)

    def _next_key(self, slot: Slot) -> Key:
        slot.transfers += 1
        return *slot.key, slot.chunk, slot.transfers - 1

    def _awaits(self, key: Key) -> bool:
        return any(key in kept.sent for kept in self._kept.values())

    def _begin(self, slot: Slot, key: Key, message: Message) -> tuple[dict[int, int], list[int]]:
        parts = message.parts if isinstance(message, Encoded) else [message]
        numbers = [it for it in parts if it.is_floating_point() or it.is_complex()]
        if not self._growth.allows(numbers, key):
            slot.gateway.invalidate(all_finite(numbers))
        return slot.gateway.begin(key, None)

    def _send(
        self, slot: Slot, key: Key, messages: Mapping[tuple[int, int], Message], owners: int = 0
    ) -> None:
        packed, outboxes = dict[int, list[Tensor]](), {}
        for (site, pairing), message in messages.items():
            if id(message) not in packed:
                packed[id(message)] = on_host(self._exchange.packed(message))
            outboxes[site] = parts = packed[id(message)]
            self._kept[pairing].sent[key] = Unanswered(message, forms_of(parts), owners)
        self._exchange.count(slot, outboxes)
        slot.gateway.send(key, payloads_of(outboxes), owners)

    def _collect(self, slot: Slot, key: Key) -> list[Answer]:
        """Wait for an exchange, and return each link on which it, or an earlier one, counts."""
        with self._exchange.waiting(slot):
            counted, uncollected, current = slot.gateway.collect(key)
        answers = []
        for site, pairing, t, weight, payload in counted:
            message, forms, owners = (kept := self._kept[pairing]).sent[key]
            parts = received(payload, forms, slot.name, self._exchange.peers.kind, site)
            parts = [it.to(device_of(message)) for it in parts]
            if all_finite(parts):
                both = decoded(message), unpacked(message, parts)
                answers.append(Answer(site, kept, t, weight, owners, *both))
            else:
                slot.gateway.refuse(site)
        for pairing, kept in list(self._kept.items()):
            if pairing not in uncollected:
                kept.sent.pop(key, None)
            if pairing not in current and not kept.sent:
                del self._kept[pairing]
        return answers


def _snapshot(message: Message) -> Message:
    """Return a message that outlasts changes to the model, as an answer may be late."""
    return message if isinstance(message, Encoded) else _like(message).copy_(message)


def _like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)
