"""The algorithm's state before a first step, with the common model that a codec codes against."""

from collections.abc import Iterable
from dataclasses import replace
from time import monotonic, sleep

import torch

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX, Exchanges, key_of
from eigengossip.algorithms.rows import within
from eigengossip.runtime.averaging import average
from eigengossip.runtime.lazy import computed
from eigengossip.runtime.node import Node
from eigengossip.runtime.transport.means import Means
from eigengossip.runtime.transport.peers import Transfer

_POLL_SECONDS, _PURPOSE = 0.02, "the choice of a model to code against"


@torch.no_grad()
def start_state(node: Node, parts: Composed) -> None:
    """Give a node the state before the first round. The model is copied only if that needs it."""
    node.state, x = {}, node.view.columns
    own = replace(parts, codec=None).start(x.to(x.dtype))
    node.state = computed(own) | Exchanges.start(parts, x)


def give_reference(node: Node, parts: Composed) -> None:
    """After a load, let a codec that sends changes have a model that all nodes hold.

    It has none if the job has resumed with another algorithm, and then it has none on any node.
    """
    names = {key.partition(".")[0] for key in within(node.state, key_of(0, 0))}
    if not parts.reduces:
        if parts.feeds_back and names.isdisjoint({"initial", "copy", "shared"}):
            node.state |= Exchanges.start(parts, node.view.columns)
            _average(node, [key_of(0, 0, "initial")])
    elif "error" not in names:
        if "anchor" not in names:
            node.state |= Exchanges.start(parts, node.view.columns)
        _average(node, [key_of(0, 0, name) for name in ("anchor", "momentum")])


def take_first_weights(node: Node, parts: Composed, *, changed: bool) -> None:
    """Before the first step, let the state start from weights that may have been loaded.

    If the weights have ``changed`` on all nodes, a codec starts from their mean. If only on some,
    it has the difference to send. A node whose weights are as they were wrapped waits for no other.
    """
    peers = node.peers
    changed = peers.decided(lambda: changed)
    peers.publish(f"new weights of {peers.rank}", [float(changed)])
    if not changed:
        return
    for other in range(peers.size):
        deadline = monotonic() + peers.timeout
        while not (theirs := peers.published(f"new weights of {other}")):
            if peers.decided(lambda until=deadline: monotonic() > until):  # type: ignore[misc]
                raise peers.fault(Transfer("the first step", 0, {}), [other], late=True)
            sleep(_POLL_SECONDS)
        if not theirs[0] and parts.reduces and parts.outer:
            raise ValueError(
                f"The weights of {peers.kind} {peers.rank} have changed since they were wrapped, "
                f"but not those of {peers.kind} {other}; load them before you wrap the optimiser."
            )
        if not theirs[0]:
            return
    if parts.reduces and parts.outer:  # The outer step's anchor is each node's own model.
        average(node.view.spread(node.view.distinct, node.row), Means(peers, _PURPOSE))
    start_state(node, parts)
    own = [key for key in node.state if not key.startswith(PREFIX)]
    _average(node, [*own, *(key_of(0, 0, name) for name in ("initial", "anchor"))])


def _average(node: Node, keys: Iterable[str]) -> None:
    """Give all nodes the mean of some entries, in all fragments."""
    state, means = node.view.spread_state(node.state), Means(node.peers, _PURPOSE)
    for key in keys:
        for row in state.rows(key):
            average(row, means)
