"""What holds a job back, in words."""

import math
from collections.abc import Iterator, Mapping, Sequence

from eigengossip.io.display import duration
from eigengossip.runtime.status.parts import LinkStatus, SiteStatus

_MUCH_WAITING, _RATES_APART, _UNSAVED_SECONDS = 0.1, 0.25, 3 * 3600
_ADVICE = {
    "lost": "is lost{since}. Start it again with its own command.",
    "absent": "has not come. Start it, or read in its log for whom it waits.",
    "silent": "does not answer{since}. It is frozen or cut off, and will soon count as lost.",
    "stalled": "is alive, but does not step{since}. Look at its data loader and its GPUs.",
    "left": "has left{since}. If the job is not over, start it again.",
}


def findings(
    sites: Sequence[SiteStatus],
    links: Sequence[LinkStatus],
    cures: Mapping[int, str],
    *,
    by_clock: bool,
) -> Iterator[str]:
    """Yield sentences, the most urgent first. ``cures`` would hide each site's waiting."""
    for it in sites:
        known = math.isfinite(it.seconds_since_step)
        since = f"; its last known step was {duration(it.seconds_since_step)} ago" * known
        if it.state in _ADVICE:
            yield f"{it.label} {_ADVICE[it.state].format(since=since)}"
        for name in it.not_finite[:1]:
            yield f"{it.label} logs a {name} that is not finite. Lower the learning rate."
    training = [it for it in sites if it.state == "training" and it.steps_per_second > 0]
    if waiting := [str(it.site) for it in sites if it.state == "waiting"]:
        who = f"Site {waiting[0]} is" if len(waiting) == 1 else f"Sites {', '.join(waiting)} are"
        yield f"{who} in a call that all make, such as averaged(), until the others come to it."
    if training:
        yield from _pace(training, links, cures, by_clock=by_clock)
        yield from _rates(training)
    for it in training:
        if it.seconds_since_checkpoint > _UNSAVED_SECONDS:
            yield f"{it.label} has not saved for {duration(it.seconds_since_checkpoint)}."
    if training and all(it.checkpoint_rounds is None for it in sites):
        yield "No site has saved a checkpoint yet."


def _pace(
    sites: Sequence[SiteStatus],
    links: Sequence[LinkStatus],
    cures: Mapping[int, str],
    *,
    by_clock: bool,
) -> Iterator[str]:
    """Blame the links for what even the busiest site waits, and that site for the rest."""
    busiest, idlest = (pick(sites, key=lambda it: it.waiting) for pick in (min, max))
    if idlest.waiting - busiest.waiting > 2 * _MUCH_WAITING and not by_clock:
        own, other = (duration((1 - it.waiting) / it.steps_per_second) for it in (busiest, idlest))
        yield (
            f"{busiest.label} sets the pace: it computes for {own} a step, and site {idlest.site} "
            f"for {other}. Give it a smaller batch, or make every a time, such as every=30s."
        )
    elif busiest.waiting <= _MUCH_WAITING:
        yield f"No site waits for more than {math.ceil(100 * idlest.waiting) or 1}% of its time."
    if busiest.waiting > _MUCH_WAITING:
        rated = (it for it in links if math.isfinite(it.rate))
        slowest = min(rated, key=lambda it: it.rate, default=None)
        which = slowest and " The slowest joins sites {} and {}.".format(*slowest.sites)
        yield (
            f"Each site waits for {busiest.waiting:.0%} of its time or more, so the links are the "
            f"likely cause.{which or ''} If so, {cures[busiest.site]}."
        )


def _rates(sites: Sequence[SiteStatus]) -> Iterator[str]:
    low, high = (pick(sites, key=lambda it: it.learning_rate) for pick in (min, max))
    level = abs((low.rounds or 0) - (high.rounds or 0)) <= 0.01 * (high.rounds or 0)
    if level and low.learning_rate < (1 - _RATES_APART) * high.learning_rate:
        yield (
            f"{low.label} has a learning rate of {low.learning_rate:.3g}, and site {high.site} one "
            f"of {high.learning_rate:.3g}. A site's data count in proportion to its rate."
        )
