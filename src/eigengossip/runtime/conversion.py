"""An algorithm's state, for a job that goes on with other weights, timing, codec or outer step."""

from functools import partial
from time import monotonic, sleep

from torch import Tensor

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX, Exchanges, arrived, by_fragment, joined
from eigengossip.algorithms.options import parsed
from eigengossip.algorithms.presets import KEYS, PRESETS
from eigengossip.algorithms.rows import State, within
from eigengossip.algorithms.rules.dsgd import DSGD, Baseline
from eigengossip.runtime.row import Row
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers, Transfer

_POLL_SECONDS = 0.02


def free_facts(*names: str) -> set[str]:
    """Return what may differ between the jobs of two algorithms, if their rules keep one state."""
    if _rule(names[0]) != _rule(names[1]):
        return set()
    presets = filter(None, (PRESETS.get(parsed(name)[0]) for name in names))
    own_gossip = any(issubclass(preset.rule, Baseline) for preset in presets)
    return {"the algorithm", "the topology"} if own_gossip else {"the algorithm"}


def converted(state: State, saved: str, parts: Composed, then: Row, row: Row) -> State:
    """Return the state of one algorithm for another. ``then`` is the row that it was kept for.

    Exchanges that were under way take effect, and so does what an all-reduce had yet to send. The
    outer step goes on. A codec starts again, once `with_reference` has given it a model.
    """
    head, options = parsed(saved)
    keys = KEYS | (PRESETS[head].keys if head in PRESETS else {}) | options
    state, cut = arrived(keys["fragments"], then, state), partial(joined, state, then.shape[1])
    if (unsent := cut(keys["fragments"], "error")) is not None:
        then[:, :] = then.clone() + unsent
    kept = then.columns_of(row)
    new = {
        key: rows[:, kept] if rows.shape[1:] == then.shape[1:] else rows
        for key, rows in state.items()
        if not key.startswith(PREFIX)
    }
    if parts.outer or (parts.reduces and parts.feeds_back):
        anchor = cut(keys["fragments"], "anchor")
        new |= by_fragment(parts, row.clone() if anchor is None else anchor[:, kept], "anchor")
    if parts.outer and (momentum := cut(keys["fragments"], "momentum")) is not None:
        in_steps = isinstance(keys["every"], int) and not parts.timing.seconds
        longer = parts.timing.every / keys["every"] if in_steps else 1  # It sums whole periods.
        new |= by_fragment(parts, longer * momentum[:, kept], "momentum")
    return new


def with_reference(peers: Peers, parts: Composed, row: Row, state: State) -> State:
    """Return a loaded state in which a codec that sends changes has a model that all nodes hold.

    It has none after a conversion, and that is so on all nodes alike.
    """
    names = {key.partition(".")[0] for key in within(state, PREFIX + "0.0.")}
    if not parts.reduces:
        lacking = parts.feeds_back and names.isdisjoint({"initial", "copy", "shared"})
        return state | Exchanges.start(parts, _mean(peers, row.clone())) if lacking else state
    if "error" in names:
        return state
    state = Exchanges.start(parts, row.clone()) | state
    alike = sorted(key for key in within(state, PREFIX) if key.endswith(("anchor", "momentum")))
    return state | {PREFIX + key: _mean(peers, state[PREFIX + key]) for key in alike}


def first_state(peers: Peers, parts: Composed, row: Row, state: State, *, changed: bool) -> State:
    """Return the state for the first step, before which weights may have been loaded.

    If they have on all nodes, a codec starts from their mean. Otherwise the nodes really differ,
    and it has that to send. A node whose weights have not ``changed`` waits for no other.
    """
    peers.publish(
        f"new weights of {peers.rank}", [float(changed := peers.decided(lambda: changed))]
    )
    for node in range(peers.size) if changed else ():
        deadline = monotonic() + peers.timeout
        while not (theirs := peers.published(f"new weights of {node}")):
            if peers.decided(lambda until=deadline: monotonic() > until):  # type: ignore[misc]
                raise peers.fault(Transfer("the first step", 0, {}), [node], late=True)
            sleep(_POLL_SECONDS)
        if not theirs[0] and parts.reduces and parts.outer:
            raise ValueError(
                f"The weights of {peers.kind} {peers.rank} have changed since they were wrapped, "
                f"but not those of {peers.kind} {node}; load them before you wrap the optimiser."
            )
        if not theirs[0]:
            return state
    if not changed:
        return state
    shared = _mean(peers, row.clone())
    if parts.reduces and parts.outer:  # The outer step's anchor is each node's own model.
        row[:, :] = shared
    return parts.start(shared)


def _mean(peers: Peers, x: Tensor) -> Tensor:
    return collectives.mean(peers, "the choice of a model to code against", x)


def _rule(name: str) -> object:
    head, options = parsed(name)
    preset, own = PRESETS.get(head), {key: it for key, it in options.items() if key not in KEYS}
    if preset is None or preset.optimizer:
        return head, own
    return None if issubclass(preset.rule, DSGD) else (preset.rule, own)
