"""A plan in plain words."""

import math
from collections.abc import Iterator

from eigengossip.io.display import duration, figure, money
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.options import ALIKE, ALONE, DDP, DILOCO
from eigengossip.planning.outages import MOST_LINKS
from eigengossip.planning.shortlist import Shortlist

#: What the name of a candidate says.
LEGEND = (
    'In a name, "every 8" exchanges the model every 8 steps, "outer 0.5" is the outer momentum, '
    '"int4" is the compression, "fragments" are parts of the model that take turns, and "delay 2" '
    "trains on for 2 steps while a message travels."
)
_CLOSE = 0.05  # Prices that differ by less are as good as each other.


def reason(plan: Shortlist) -> Iterator[str]:
    """Yield the sentences that say why."""
    best = plan.best
    if plan.status == "interrupted":
        yield "The search was interrupted, and this is the best until then."
    elif best.baseline == ALIKE:
        yield f"{DILOCO} with these settings is best here. No topology of gossip did better."
    elif best.baseline:
        yield f"{_called(best)}, a baseline, is best here: nothing else did better."
    elif alike := next((it for it in plan.baselines.values() if _as_good(plan, it)), None):
        yield f"A simpler baseline is as good, so you may prefer it: {alike.name}."
    reaches, price = f"recommended job reaches {plan.target} in", _price(plan, best)
    if plan.basis == "costs":
        yield f"The {reaches} an estimated {price}."
    elif plan.basis == "theory":
        yield f"By theory alone, the {reaches} about {price}."
    elif plan.stand_in:
        yield f"The stand-in, {_workload(plan)}, reaches {plan.target} in {price}."
    else:
        yield f"The {reaches} {price}."
    rivals = [
        f"{_called(each)}: {_price(plan, each)}" + (f" ({each.obstacle})" if each.obstacle else "")
        for name, each in plan.baselines.items()
        if name in (DILOCO, DDP, ALIKE, ALONE) and each is not best
    ]
    if rivals:
        yield f"Compare {'; '.join(rivals)}."
    if plan.stand_in:
        yield "That loss and its learning rate are not your model's: tune your own."


def method(plan: Shortlist) -> str:
    """Say what kind of number each one is."""
    said = (
        f"A shortlist from {len(plan.considered)} options. Times, bytes and memory are estimates. "
        "Bytes are those of all sites together. Memory is without activations, for a model that a "
        "site's ranks shard."
    )
    if plan.basis == "costs":
        return (
            f"{said} A step includes the time of the optimiser and the codec. Nothing was trained. "
            "The loss gap is the estimated loss above that of DDP with the same optimiser and "
            "steps, if both are tuned and the data are IID. ± is a standard error of that model, "
            "and leaves out the error of the time model."
        )
    said += " Gains are exact unless they have an error, and leave out the rounding of int4."
    if plan.basis == "theory":
        return f"{said} Rounds and step sizes are theory's orders of magnitude."
    return (
        f"{said} Steps are simulated until the nodes' own models reach the target on a fixed "
        "sample; ± is a standard error over seeds, without the error of the time model."
    )


def outage_table(plan: Shortlist) -> list[dict[str, str]]:
    """Return the whole job, each lost site, and each lost link, the worst first."""
    ranked = sorted(
        plan.outages,
        key=lambda it: (len(it.lost), round(it.throughput, 2), -(it.algorithm_noise_gain or 0)),
    )
    return [
        {
            "without": " to ".join(it.lost) or "nothing",
            "examples a second": f"{it.throughput:.0%}" if it.throughput else "falls apart",
            "a step": duration(it.seconds_per_round),
            "algorithm's gain": _gain(it.algorithm_noise_gain) if it.throughput else "-",
        }
        for it in ranked
    ]


def on_outages(plan: Shortlist) -> str:
    """Introduce that table, or say why there is none."""
    if plan.best.baseline == ALONE:
        return "The loss of that one site stops this job."
    if not plan.outages:
        return (
            "The loss of any site or link stops this job. To go on with survive=True, plan "
            "with --survive."
        )
    said = "This is the job if a site or a link is lost, with survive=True"
    if len(plan.outages) == 1 + plan.links.n:
        said += f" (links are left out, as it has over {MOST_LINKS})"
    return f"{said}. A lower gain keeps the sites' models closer."


def _gain(value: float | None) -> str:
    return "unstable" if value == math.inf else figure(value and round(value, 12), digits=3)


def _as_good(plan: Shortlist, each: Candidate) -> bool:
    best = plan.best
    if not each.runnable:
        return False
    if plan.basis == "costs":  # Most of the error is common to both.
        return plan.price(each) <= (1 + _CLOSE) * plan.price(best)
    errors = (it.seconds_to_target_stderr / it.seconds_to_target for it in (best, each))
    noise = 2 * math.hypot(*(0 if math.isnan(error) else error for error in errors))
    return plan.price(each) <= (1 + max(noise, _CLOSE)) * plan.price(best)


def _price(plan: Shortlist, each: Candidate) -> str:
    if math.isinf(price := plan.price(each)):
        return "did not reach it"
    if plan.minimize == "dollars":
        return f"{duration(each.seconds_to_target)} for {money(price)}"
    known = each is plan.best or plan.basis != "costs"
    return duration(price, each.seconds_to_target_stderr if known else None)


def _called(each: Candidate) -> str:
    """Return a baseline's name, and that of its site or its optimiser if there is a choice."""
    return each.name if each.baseline in (DDP, ALONE) else str(each.baseline)


def _workload(plan: Shortlist) -> str:
    return " on ".join(str(plan.workload[key]) for key in ("model", "data") if key in plan.workload)
