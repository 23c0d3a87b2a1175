"""What theory promises for a topology and a problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from eigengossip.core.limits import number, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import html_table, picked
from eigengossip.problems.constants import Constants, measure_constants
from eigengossip.problems.task import Problem
from eigengossip.theory.analysis import Analysis, analyze
from eigengossip.theory.assumption import is_periodic, require_covered
from eigengossip.theory.bounds import inequalities, rates
from eigengossip.theory.bounds.inequalities import Inequality
from eigengossip.theory.bounds.rates import CASES, MixingConstants, Rate

MAX_ROUNDS = 10**30
_STANDARD_ERRORS = 3  # added to a noise gain that is an estimate


@dataclass(frozen=True)
class Guarantee:
    """An upper bound on an expected error, under the assumptions of its case.

    Attributes
    ----------
    statement
        ``theorem-1``, ``proposition-1``, ``proposition-2`` or ``lemma-4``.
    case
        What is bounded, on average over rounds: ``||grad f(mean)||^2`` if ``non-convex``, and
        ``f(mean) - f*`` if ``convex`` or, with weights that favour late rounds,
        ``strongly-convex``. ``consensus`` bounds the consensus error in every round.
    form
        ``repaired``, the paper's proof with its constants corrected, or ``sharper``, another proof.
    value, step_size
        The bound and the step size at which it holds. It is infinite above ``step_size_limit``.
    rounds_to_target, step_size_for_target
        The fewest rounds after which the bound meets the target, and their step size. They are
        infinite if it never does, and None for the consensus error.
    beyond_paper
        Whether the paper leaves this kind of gossip out.
    """

    statement: str
    case: str
    form: str
    value: float
    step_size: float
    step_size_limit: float
    rounds_to_target: int | float | None
    step_size_for_target: float | None
    beyond_paper: bool


@dataclass(frozen=True)
class Bounds:
    """What `bounds` found.

    Attributes
    ----------
    transient_iterations
        By statement, the order of the rounds after which n nodes are n times as fast as one.
    limited_by
        ``noise`` if ``sigma^2 Q`` is the larger part of the topology term, ``heterogeneity`` if
        ``zeta^2 (1 - p) / p^2`` is, and None if there is no such term. On IID shares it is
        ``noise``: their zeta is a sampling error, which is spread over all modes as noise is.
    heterogeneity_threshold
        The zeta above which heterogeneity, and so the gap, matters more than Q. Infinite if IID.
    notes
        What was left out or assumed, in sentences for the user.
    """

    topology: str
    nodes: int
    spectral_gap: float | None
    noise_gain: float | None
    constants: Constants
    rounds: int
    target: float
    rates: tuple[Rate, ...]
    guarantees: tuple[Guarantee, ...]
    transient_iterations: dict[str, float]
    limited_by: str | None
    heterogeneity_threshold: float | None
    notes: tuple[str, ...]

    def _repr_html_(self) -> str:
        keys = "statement case form value step_size rounds_to_target"
        said = f"Upper bounds for {self.topology} after {self.rounds:,} rounds."
        return html_table((picked(each, keys) for each in self.guarantees), said, *self.notes)

    def best(self, case: str) -> Guarantee:
        """Return the lowest of the guarantees for a case."""
        if not (found := [bound for bound in self.guarantees if bound.case == case]):
            cases = ", ".join(dict.fromkeys(bound.case for bound in self.guarantees))
            raise ValueError(f"{self.topology} has no {case!r} bound; choose from {cases}.")
        return min(found, key=lambda bound: bound.value)


def bounds(
    gossip: Topology,
    problem: Problem | Constants | None = None,
    *,
    rounds: int = 10_000,
    target: float = 0.01,
    step_size: float | None = None,
    batch_size: int = 1,
    seed: int = 0,
) -> Bounds:
    """Return the paper's rates and explicit bounds for D-SGD, in every case that applies.

    Bounds are certificates, and may be hundreds of times above the truth. Choose step sizes by
    `forecast` or `simulate`.

    Parameters
    ----------
    problem
        `Constants`, or a problem to `measure_constants` with this ``batch_size`` and ``seed``. The
        default is ``L = sigma = r0 = 1`` and ``mu = zeta = 0``.
    target
        The error for which each bound gives the rounds needed.
    step_size
        By default, each bound takes the step size that is best for it.

    Examples
    --------
    >>> ring = bounds("ring:32", Constants(heterogeneity=0.1), rounds=10**6)
    >>> f"{ring.best('convex').value:.2g}", ring.limited_by
    ('0.0024', 'heterogeneity')
    """
    rounds = whole("rounds", rounds, 1, MAX_ROUNDS)
    target = number("target", target, positive=True)
    if step_size is not None:
        step_size = number("step_size", step_size, positive=True)
    require_covered(gossip := topology(gossip))
    analysis, paper = analyze(gossip, seed=seed), gossip.period == 1 and gossip.symmetric
    given = problem or Constants()
    if not isinstance(given, Constants):
        given = measure_constants(given, gossip.n, batch_size=batch_size, seed=seed)
    elif batch_size != 1:
        raise ValueError(
            "The noise in stated constants is that of a whole minibatch; leave the batch size out, "
            "and divide the noise by its square root."
        )
    given = given.completed()

    mixing, notes = _mixing_constants(gossip, analysis, paper)
    convex = given.squared_distance < math.inf
    cases = CASES[: 1 + convex + (convex and given.strong_convexity > 0)]
    alone = convex and given.peak_heterogeneity == 0
    if mixing is None and not alone:
        raise ValueError(
            f"{notes[0]} The only bound that needs no gap is for a convex loss with a minimiser, "
            "the same on every node; use simulate instead."
        )

    def state(statement: str, case: str, form: str, options: list[Inequality]) -> Guarantee:
        step = step_size
        if case == "consensus":  # It has no best step size, so it borrows one.
            assert mixing is not None
            proof = inequalities.repaired if paper else inequalities.sharper
            step = proof("non-convex", mixing, given).at(rounds, step_size)[1]
        value, step, limit = min((*bound.at(rounds, step), bound.limit) for bound in options)
        needed = min(bound.rounds_to(target, step_size) for bound in options)
        count, pace = (None, None) if case == "consensus" else needed
        return Guarantee(statement, case, form, value, step, limit, count, pace, not paper)

    found = [state(*proof) for proof in _proofs(mixing, given, cases, paper, alone)]
    statements = (
        {"theorem-1": mixing, "proposition-1": mixing.by_gap_alone()} if mixing and paper else {}
    )
    orders = [
        Rate.of(statement, case, *rates.terms(case, variant, given, rounds))
        for case in cases
        for statement, variant in statements.items()
    ]
    if alone and paper:
        branches = [rates.terms_alone(given, rounds)]
        branches += [rates.terms("convex", mixing, given, rounds)] if mixing else []
        orders.append(Rate.of("proposition-2", "convex", *min(branches, key=sum)))
    if any(bound.step_size > bound.step_size_limit for bound in found):
        notes += (
            "A bound says nothing above its limit on the step size, and is given as infinite.",
        )
    limited_by, threshold = _larger_term(mixing, given)
    return Bounds(
        topology=gossip.name,
        nodes=gossip.n,
        spectral_gap=analysis.spectral_gap,
        noise_gain=analysis.noise_gain,
        constants=given,
        rounds=rounds,
        target=target,
        rates=tuple(orders),
        guarantees=tuple(found),
        transient_iterations={
            statement: rates.transient_iterations(variant, given)
            for statement, variant in statements.items()
        },
        limited_by=limited_by,
        heterogeneity_threshold=threshold,
        notes=notes,
    )


def _mixing_constants(
    gossip: Gossip, analysis: Analysis, paper: bool
) -> tuple[MixingConstants | None, tuple[str, ...]]:
    """Return n, p and Q if the proofs may use them, with what the user should know."""
    name, gap, gain = gossip.name, analysis.spectral_gap, analysis.noise_gain
    if is_periodic(gossip):
        return None, (f"{name} is periodic, and its gap and gain may not be put into the bounds.",)
    if not gap or gain is None:
        return None, (f"{name} has a spectral gap of 0, so Theorem 1 says nothing of it.",)
    notes: tuple[str, ...] = ()
    if not paper:
        notes += (f"{name} is beyond the paper. Only the sharper bounds carry over to it.",)
    if analysis.noise_gain_error or analysis.spectral_gap_error:
        gain += _STANDARD_ERRORS * (analysis.noise_gain_error or 0)
        gap = max(gap - (analysis.spectral_gap_error or 0), gap / 2)
        notes += ("Q and p are estimates, so the bounds take each at the worse end of its error.",)
    return MixingConstants(gossip.n, gap, gain), notes


def _proofs(
    mixing: MixingConstants | None,
    given: Constants,
    cases: tuple[str, ...],
    paper: bool,
    alone: bool,
) -> Iterator[tuple[str, str, str, list[Inequality]]]:
    """Yield each statement, case and form that applies, with inequalities to take the best of."""
    if mixing:
        for case in cases:
            if paper:
                older = inequalities.repaired(case, mixing.by_gap_alone(), given)
                yield "proposition-1", case, "repaired", [older]
                yield "theorem-1", case, "repaired", [inequalities.repaired(case, mixing, given)]
            if case != "strongly-convex":
                yield "theorem-1", case, "sharper", [inequalities.sharper(case, mixing, given)]
    if alone and paper:
        own = [inequalities.repaired("convex", mixing, given)] if mixing else []
        yield "proposition-2", "convex", "repaired", [inequalities.repaired_alone(given), *own]
    if alone:
        own = [inequalities.sharper("convex", mixing, given)] if mixing else []
        yield "proposition-2", "convex", "sharper", [inequalities.sharper_alone(given), *own]
    if mixing and paper:
        yield "lemma-4", "consensus", "repaired", [inequalities.consensus(mixing, given)]
    if mixing:
        yield "lemma-4", "consensus", "sharper", [inequalities.sharper_consensus(mixing, given)]


def _larger_term(
    mixing: MixingConstants | None, given: Constants
) -> tuple[str | None, float | None]:
    if mixing is None or mixing.gap == 1 or given.noise == given.heterogeneity == 0:
        return None, None
    threshold = math.inf if given.iid else given.noise * math.sqrt(mixing.gain / mixing.drift_gain)
    return "heterogeneity" if given.heterogeneity > threshold else "noise", threshold
