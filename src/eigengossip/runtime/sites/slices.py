"""An all-reduce that goes on without the sites that are lost, and needs no vote.

Each site that is present owns a slice of every chunk. It averages what the others send it, and
sends each the way from its own values to that mean. So a slice whose owner is lost stays unmixed
for once. What a site has not been sent is owed to the mean, and goes into the next one.
"""

import torch
from torch import Tensor

from eigengossip.algorithms.parts.codecs import Encoded, decoded, narrowed
from eigengossip.algorithms.round import Message
from eigengossip.runtime.protocol.messages import Key
from eigengossip.runtime.sites.links import Answer, Kept, Links, Pulls
from eigengossip.runtime.sites.offers import name_of
from eigengossip.runtime.transport.messenger import Slot

_THEIRS, _OWN = 0, 1  # the two slices that pass along a link, by their owners


class Slices(Links):
    """For a coarse codec, both ends of a link keep what the owner of each slice knows of it."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)  # type: ignore[arg-type]
        self._owed: dict[tuple[int, ...], tuple[int, Tensor]] = {}

    def forget(self) -> None:
        """Let go of all that was kept for a model that has been replaced."""
        super().forget()
        self._owed.clear()

    def start(self, slot: Slot, message: Message) -> Pulls:
        """Send each owner its slice of a chunk."""
        first, second, me = self._next_key(slot), self._next_key(slot), self._exchange.peers.rank
        pairings, owners = self._begin(slot, first, message)
        name, chunk, values = name_of(owners), first[:3], decoded(message)
        width, narrow = values.shape[1], isinstance(message, Encoded) and message.parts[0].dtype
        padded = torch.nn.functional.pad(values, (0, -width % len(owners)))
        rows = dict(zip(owners, padded.view(len(owners), 1, -1), strict=True))

        def plain(v: Tensor) -> Message:
            return narrowed(v, narrow) if narrow else v.clone()

        def offered(site: int, kept: Kept) -> Message:
            row = rows.get(site, rows[me])
            if self._codec and kept.owners.get(chunk) == name:
                return self._coded(row, kept.shared[*chunk, _THEIRS])
            return plain(row)

        messages = {(site, it): offered(site, self._kept[it]) for site, it in pairings.items()}
        self._send(slot, first, messages, name)
        pull, owed = torch.zeros_like(padded), dict[int, Tensor]()
        pulls = dict(zip(owners, pull.view(len(owners), 1, -1), strict=True))

        def hand_out() -> None:
            heard = self._heard(slot, first, name)
            total = sum(heard.values(), rows[me] + self._take_owed(chunk, name))
            mean = total.div_(len(heard) + 1)
            pulls[me] += mean - rows[me]
            owed.update({site: mean - theirs for site, theirs in heard.items()})
            pairings = slot.courier.begin(second, list(heard))[0]
            encode = self._codec or plain
            self._send(slot, second, {it: encode(owed[it[0]]) for it in pairings.items()}, name)

        def finish() -> list[tuple[float, Tensor]]:
            slot.pass_on()
            answers, paid = self._collect(slot, second), []
            for it in answers:
                if self._codec and it.kept.owners.get(chunk) == it.owners:
                    self._share(it.kept, (*chunk, _THEIRS), it.theirs)
                    self._share(it.kept, (*chunk, _OWN), it.own)
                if it.owners == name:
                    pulls[it.site] += it.theirs
                    paid.append(it.own)
            in_full = not self._codec and owed.keys() == {it.site for it in answers}
            if (owed or paid) and not in_full:
                self._owed[chunk] = name, sum(owed.values()) - sum(paid)  # type: ignore[assignment]
            return [(1.0, pull[:, :width])]

        slot.halfway.append(hand_out)
        return finish

    def _heard(self, slot: Slot, key: Key, name: int) -> dict[int, Tensor]:
        """Return this site's slice as each other has sent it in time."""
        found = {}
        for it in self._collect(slot, key):
            theirs = self._recorded(it, key[:3]) if self._codec else it.theirs
            if (it.round, it.owners) == (slot.round, name):
                found[it.site] = theirs
        return found

    def _recorded(self, answer: Answer, chunk: tuple[int, ...]) -> Tensor:
        kept = answer.kept
        if kept.owners.get(chunk) != answer.owners:  # These two are whole, and start anew.
            kept.owners[chunk] = answer.owners
            kept.shared.pop((*chunk, _THEIRS), None), kept.shared.pop((*chunk, _OWN), None)
        self._share(kept, (*chunk, _THEIRS), answer.own)
        self._share(kept, (*chunk, _OWN), answer.theirs)
        return self._fetched(kept.shared[*chunk, _OWN])

    def _take_owed(self, chunk: tuple[int, ...], name: int) -> Tensor | int:
        owners, owed = self._owed.pop(chunk, (None, 0))
        return owed if owners == name else 0
