"""How far the job has read in each lane of its data. Sites pass on whatever is news to them."""

from collections import defaultdict
from collections.abc import Mapping

from eigengossip.runtime.protocol.link import Link
from eigengossip.runtime.protocol.messages import DataPositions
from eigengossip.runtime.protocol.state import State


class Positions:
    """For each data set, the furthest position that any site has reached in each lane."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unread = defaultdict[str, dict[int, int]](dict)

    def advance(self, data: str, lanes: Mapping[int, int], source: Link | None = None) -> None:
        """Note what this site has drawn, or what it has heard from a neighbour."""
        state = self._state
        known = state.positions[data]
        if not (news := {k: it for k, it in lanes.items() if it > known.get(k, k)}):
            return
        known |= news
        if source:
            self._unread[data] |= news
        told = {source.site, *(source.record.links if source.record else ())} if source else ()
        for site, link in state.neighbours.items():
            if site not in told:
                state.send(link, DataPositions(data, news))

    def news(self, data: str) -> dict[int, int]:
        """Return what the other sites have drawn since the last call."""
        return self._unread.pop(data, {})
