"""An all-reduce that goes on without the sites that are lost, and needs no vote.

Each site that is present owns a slice of every chunk. It averages what the others send it, and
sends each the difference between that mean and its values. So a slice whose owner is lost stays
unmixed for once. What was rounded off or not delivered is a residual, and goes into the next mean.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from eigengossip.algorithms.parts.codecs import Encoded, decoded, narrowed
from eigengossip.algorithms.round import Message
from eigengossip.runtime.protocol.messages import Key
from eigengossip.runtime.sites.links import Answer, LinkMixer, PairingState, Pulls
from eigengossip.runtime.transport.messenger import Slot

_THEIRS, _OWN = 0, 1  # the two slices that pass along a link, by their owners


class _Residual(NamedTuple):
    """What a slice's mean has left over, with a checksum of the owners and its first column."""

    owners: int
    column: int
    values: Tensor


class SlicedAllReduce(LinkMixer):
    """For a coarse codec, both ends of a link keep a reference for the slice of each."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)  # type: ignore[arg-type]
        self._residuals: dict[tuple[int, ...], _Residual] = {}

    def forget(self) -> None:
        """Let go of all that was kept for a model that has been replaced."""
        super().forget()
        self._residuals.clear()

    def start(self, slot: Slot, message: Message) -> Pulls:
        """Send each owner its slice of a chunk."""
        first, second, me = self._next_key(slot), self._next_key(slot), self._exchange.peers.rank
        pairings, owners = self._begin(slot, first, message)
        name, chunk, values = zlib.crc32(repr(owners).encode()), first[:3], decoded(message)
        width, narrow = values.shape[1], isinstance(message, Encoded) and message.parts[0].dtype
        padded = torch.nn.functional.pad(values, (0, -width % len(owners)))
        rows = dict(zip(owners, padded.view(len(owners), 1, -1), strict=True))

        def plain(v: Tensor) -> Message:
            return narrowed(v, narrow) if narrow else v.clone()

        def offered(site: int, kept: PairingState) -> Message:
            row = rows.get(site, rows[me])
            if self._codec and kept.owners.get(chunk) == name:
                return self._coded(row, kept.references[*chunk, _THEIRS])
            return plain(row)

        messages = {(site, it): offered(site, self._kept[it]) for site, it in pairings.items()}
        self._send(slot, first, messages, name)
        pull, due = torch.zeros_like(padded), dict[int, Tensor]()
        pulls = dict(zip(owners, pull.view(len(owners), 1, -1), strict=True))

        def send_mean() -> None:
            heard = self._heard(slot, first, name)
            total = sum(heard.values(), rows[me] + self._pop_residual(chunk, name, pull))
            mean = total.div_(len(heard) + 1)
            pulls[me] += mean - rows[me]
            due.update({site: mean - theirs for site, theirs in heard.items()})
            pairings = slot.gateway.begin(second, list(heard))[0]
            encode = self._codec or plain
            self._send(slot, second, {it: encode(due[it[0]]) for it in pairings.items()}, name)

        def finish() -> list[tuple[float, Tensor]]:
            slot.run_second_step()
            answers, delivered = self._collect(slot, second), []
            for it in answers:
                if self._codec and it.kept.owners.get(chunk) == it.owners:
                    self._add_to_reference(it.kept, (*chunk, _THEIRS), it.theirs)
                    self._add_to_reference(it.kept, (*chunk, _OWN), it.own)
                if it.owners == name:
                    pulls[it.site] += it.theirs
                    delivered.append(it.own)
            in_full = not self._codec and due.keys() == {it.site for it in answers}
            if (due or delivered) and not in_full:
                left = sum(due.values(), torch.zeros_like(rows[me])) - sum(delivered)
                self._residuals[chunk] = _Residual(name, owners.index(me) * left.shape[1], left)
            return [(1.0, pull[:, :width])]

        slot.second_step.append(send_mean)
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
            kept.references.pop((*chunk, _THEIRS), None), kept.references.pop((*chunk, _OWN), None)
        self._add_to_reference(kept, (*chunk, _THEIRS), answer.own)
        self._add_to_reference(kept, (*chunk, _OWN), answer.theirs)
        return self.columns.fetched(kept.references[*chunk, _OWN])

    def _pop_residual(self, chunk: tuple[int, ...], name: int, pull: Tensor) -> Tensor | int:
        """Return the residual of this site's slice.

        One of other slices is added to this site's own ``pull`` instead, which keeps the mean.
        """
        if not (residual := self._residuals.pop(chunk, None)):
            return 0
        if residual.owners == name:
            return residual.values
        columns = pull[:, residual.column : residual.column + residual.values.shape[1]]
        columns += residual.values[:, : columns.shape[1]]
        return 0
