"""An algorithm's state, for a job that goes on with other weights, timing, codec or outer step."""

from collections.abc import Iterable
from dataclasses import replace
from time import monotonic, sleep
from typing import Any

import torch

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX, RATES, Exchanges, by_fragment, key_of
from eigengossip.algorithms.options import parsed
from eigengossip.algorithms.presets import KEYS, PRESETS
from eigengossip.algorithms.rows import State, within
from eigengossip.algorithms.rules.dsgd import DSGD, Baseline
from eigengossip.runtime.averaging import average
from eigengossip.runtime.lazy import computed
from eigengossip.runtime.node import Node
from eigengossip.runtime.shards.placement import SpreadState
from eigengossip.runtime.transport.means import Means
from eigengossip.runtime.transport.peers import Transfer
from eigengossip.runtime.view import View

_POLL_SECONDS, _PURPOSE = 0.02, "the choice of a model to code against"


def free_facts(*names: str) -> set[str]:
    """Return what may differ between the jobs of two algorithms, if their rules keep one state."""
    if _rule(names[0]) != _rule(names[1]):
        return set()
    presets = filter(None, (PRESETS.get(parsed(name)[0]) for name in names))
    own_gossip = any(issubclass(preset.rule, Baseline) for preset in presets)
    return {"the algorithm", "the topology"} if own_gossip else {"the algorithm"}


def converted(saved: SpreadState, name: str, parts: Composed, view: View) -> State:
    """Return the state of the algorithm of some name, for another.

    Exchanges that were under way take effect, and so does what an all-reduce had yet to send. The
    outer step goes on. A codec starts again, once `give_reference` has given it a model.
    """
    keys, held = keys_of(name), [it.held for it in view.placements]
    for pending in "gain", "error":
        for source in saved.rows(key_of(0, 0, pending)):
            for span, values in source.dealt(held):
                view.row.add(span, values)

    def moved(key: str) -> State:
        return saved.entries(key, view.placements, view.allocate, parts.timing.fragments)

    new = {
        k: it
        for key in saved.names
        if not key.startswith((PREFIX, RATES))
        for k, it in moved(key).items()
    }
    if parts.outer or (parts.reduces and parts.feeds_back):
        new |= moved(key_of(0, 0, "anchor")) or by_fragment(parts, view.columns, "anchor")
    if parts.outer and parts.outer.built_in:
        in_steps = isinstance(keys["every"], int) and not parts.timing.seconds
        longer = parts.timing.every / keys["every"] if in_steps else 1  # It sums whole periods.
        new |= {key: it.mul_(longer) for key, it in moved(key_of(0, 0, "momentum")).items()}
    return new


def keys_of(name: str) -> dict[str, Any]:
    """Return the timing and the other keys of the algorithm of some name."""
    head, options = parsed(name)
    return KEYS | (PRESETS[head].keys if head in PRESETS else {}) | options


@torch.no_grad()
def start_state(node: Node, parts: Composed) -> None:
    """Give a node the state before the first round. The model is copied only if that needs it."""
    node.state, x = {}, node.view.columns
    own = replace(parts, codec=None).start(x.to(x.dtype))
    node.state = computed(own) | Exchanges.start(parts, x)


def give_reference(node: Node, parts: Composed) -> None:
    """After a load, let a codec that sends changes have a model that all nodes hold.

    It has none after a conversion, and that is so on all nodes alike.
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

    If they have on all nodes, a codec starts from their mean. Otherwise the nodes really differ,
    and it has that to send. A node whose weights have not ``changed`` waits for no other.
    """
    peers = node.peers
    peers.publish(
        f"new weights of {peers.rank}", [float(changed := peers.decided(lambda: changed))]
    )
    for other in range(peers.size) if changed else ():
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
    if not changed:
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


def _rule(name: str) -> object:
    head, options = parsed(name)
    preset, own = PRESETS.get(head), {key: it for key, it in options.items() if key not in KEYS}
    if preset is None or preset.optimizer:
        return head, own
    return None if issubclass(preset.rule, DSGD) else (preset.rule, own)
