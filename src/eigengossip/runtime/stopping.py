"""SIGTERM in a job that needs every node, whose nodes must all stop at one round."""

from time import monotonic

from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.transport import collectives

_LEAST_SECONDS, _MOST_SECONDS = 2.0, 10.0  # between two looks
_SHARE = 0.02  # of the time, which is the most that they cost


class Stopping:
    """Now and then, the nodes ask each other whether any has had the signal."""

    def __init__(self, optimizer: GossipOptimizer) -> None:
        self._optimizer, self._due = optimizer, optimizer.rounds
        self._looked = monotonic(), self._due, 0.0  # when, at which round, and for how long
        optimizer.peers.termination.listen()

    def look(self) -> None:
        """After a step, save and end the program if any node has been told to."""
        optimizer, began = self._optimizer, monotonic()
        if optimizer.rounds < self._due:
            return
        (then, rounds, cost), termination = self._looked, optimizer.peers.termination
        seconds = min(max(_LEAST_SECONDS, cost / _SHARE), _MOST_SECONDS)
        steps = optimizer.rounds - rounds
        own = termination.requested, min(int(steps * seconds / (began - then)), 8 * steps)
        said = collectives.share_by_name(optimizer.peers, "a look for SIGTERM", own).values()
        if any(requested for requested, _ in said):
            termination.leave(optimizer)
        self._due = optimizer.rounds + min(steps for _, steps in said)
        self._looked = monotonic(), optimizer.rounds, monotonic() - began
