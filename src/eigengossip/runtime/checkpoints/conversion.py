"""An algorithm's state, for a job that goes on with other weights, timing, codec or outer step."""

from typing import Any

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import PREFIX, RATES, by_fragment, key_of
from eigengossip.algorithms.options import parsed
from eigengossip.algorithms.presets import KEYS, PRESETS
from eigengossip.algorithms.rows import State
from eigengossip.algorithms.rules.dsgd import DSGD, Baseline
from eigengossip.runtime.shards.placement import SpreadState
from eigengossip.runtime.view import View


def free_facts(*names: str) -> set[str]:
    """Return what may differ between the jobs of two algorithms, if their rules keep one state."""
    if _rule(names[0]) != _rule(names[1]):
        return set()
    presets = filter(None, (PRESETS.get(parsed(name)[0]) for name in names))
    own_gossip = any(issubclass(preset.rule, Baseline) for preset in presets)
    return {"the algorithm", "the topology"} if own_gossip else {"the algorithm"}


def converted(saved: SpreadState, name: str, parts: Composed, view: View) -> State:
    """Return the state that was saved under the algorithm of some name, as ``parts`` need it.

    Exchanges that were under way take effect, and so does what an all-reduce had yet to send. The
    outer step goes on. A codec starts again, once `give_reference` has given it a model.
    """
    keys, held = keys_of(name), [it.held for it in view.placements]
    for pending in "gain", "error":
        for source in saved.rows(key_of(0, 0, pending)):
            source.copy_to(view.row, held, add=True)

    def moved(key: str) -> State:
        return saved.entries(key, view.placements, view.allocate, parts.timing.fragments)

    new: State = {}
    for key in saved.names:
        if not key.startswith((PREFIX, RATES)):
            new |= moved(key)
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


def _rule(name: str) -> object:
    """Return what is equal for two algorithms if their rules keep the same state."""
    head, options = parsed(name)
    preset, own = PRESETS.get(head), {key: it for key, it in options.items() if key not in KEYS}
    if preset is None or preset.optimizer:
        return head, own
    return None if issubclass(preset.rule, DSGD) else (preset.rule, own)
