import itertools
import math

import numpy as np
import pytest
import twins
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.theory.bounds.rates import CASES

CONSTANTS = eg.Constants(
    smoothness=2, strong_convexity=0.3, noise=1.5, heterogeneity=0.2, squared_distance=3
)
RING = {"n": 16, "p": 0.0989187008424, "Q": 1.4720752025}


def by_label(result):
    return {(each.statement, each.case, each.form): each for each in result.guarantees}


def test_explicit_bounds_have_the_documented_constants():
    (n, p, q), eta, t = RING.values(), 5e-4, 1001
    (big_l, mu, sigma, zeta, r0, f0), z = (2, 0.3, 1.5, 0.2, 3, 3), (1 - p) / p**2
    s = math.sqrt(1 - p)
    g = s / (1 - s)
    k = (sigma * math.sqrt(q) + g * zeta) ** 2
    xi = eta**2 * k / (1 - eta * big_l * g) ** 2
    noise = eta * sigma**2 / n
    expected = {
        ("lemma-4", "consensus", "repaired"): eta**2 * (4 * sigma**2 * q + 24 * z * zeta**2),
        ("lemma-4", "consensus", "sharper"): xi,
        ("theorem-1", "non-convex", "sharper"): 2 * f0 / (eta * t) + big_l * noise + big_l**2 * xi,
        ("theorem-1", "convex", "sharper"): 1.6 * r0 / (eta * t)
        + 3.2 * noise
        + 7.5 * big_l * eta**2 * k,
    }
    for name, gain in [("theorem-1", q), ("proposition-1", (1 - p) / p)]:
        apart = (big_l * eta) ** 2 * (16 * sigma**2 * gain + 96 * z * zeta**2)
        expected[name, "non-convex", "repaired"] = 4 * f0 / (eta * t) + 4 * big_l * noise + apart
        floor = 4 * noise + big_l * eta**2 * (120 * sigma**2 * gain + 216 * z * zeta**2)
        expected[name, "convex", "repaired"] = 2 * r0 / (eta * t) + floor
        start = mu * r0 / ((1 - mu * eta / 2) ** -t - 1)
        expected[name, "strongly-convex", "repaired"] = start + floor
    found = by_label(eg.bounds("ring:16", CONSTANTS, rounds=t - 1, step_size=eta))
    assert {label: bound.value for label, bound in found.items()} == pytest.approx(expected)
    limits = [found["theorem-1", case, "repaired"].step_size_limit for case in CASES]
    assert limits == pytest.approx([p / (5 * big_l), p / (48 * big_l), p / (60 * big_l)])


def test_rates_have_the_papers_terms():
    (n, p, q), r = RING.values(), 10**5
    result = eg.bounds("ring:16", CONSTANTS, rounds=r)
    rates = {(rate.statement, rate.case): rate for rate in result.rates}
    for name, gain in [("theorem-1", q), ("proposition-1", (1 - p) / p)]:
        apart = 1.5**2 * gain + (1 - p) * 0.2**2 / p**2
        expected = {
            "non-convex": [
                (2 * 1.5**2 * 3 / (n * r)) ** 0.5,
                (apart * 36 / r**2) ** (1 / 3),
                6 / (r * p),
            ],
            "convex": [(3 * 1.5**2 / (n * r)) ** 0.5, (apart * 18 / r**2) ** (1 / 3), 6 / (r * p)],
            "strongly-convex": [
                1.5**2 / (n * 0.3 * r),
                apart * 2 / (0.3 * r) ** 2,
                6 / p * math.exp(-0.3 * p * (r + 1) / 240),
            ],
        }
        for case, terms in expected.items():
            assert list(rates[name, case].terms.values()) == pytest.approx(terms)
            assert rates[name, case].dominant == ("noise", "topology", "start")[np.argmax(terms)]


def test_transient_iterations_on_a_ring_grow_as_in_table_1():
    small, large = (eg.bounds(f"ring:{n}").transient_iterations for n in (2000, 4000))
    orders = {name: math.log2(large[name] / small[name]) for name in small}
    assert orders == pytest.approx({"theorem-1": 5, "proposition-1": 7}, abs=0.02)


def test_the_noise_term_takes_over_at_the_transient_iterations():
    constants = eg.Constants(heterogeneity=0.3)
    count = eg.bounds("torus:4x4", constants).transient_iterations["theorem-1"]
    before, after = (eg.bounds("torus:4x4", constants, rounds=int(count * k)) for k in (0.9, 1.1))
    assert (before.rates[0].dominant, after.rates[0].dominant) == ("topology", "noise")


def outcomes(gossip):
    """Return a function that lists the equally likely matrices of a round."""
    if gossip.period:
        return lambda t: [gossip.matrix(t).toarray()]
    eye = np.eye(4)
    links = [np.outer(eye[i] - eye[i - 1], eye[i] - eye[i - 1]) / 3 for i in range(4)]
    options = [eye - np.tensordot(up, links, 1) for up in itertools.product((0, 1), repeat=4)]
    return lambda t: options


def ratios_to_the_truth(spec, problem, rounds):
    gossip = eg.topology(spec)
    ratios = {}
    for label, bound in by_label(eg.bounds(gossip, problem, rounds=rounds)).items():
        pulls = problem.pulls(gossip.n, 0)
        moments = twins.quadratic_moments(problem, pulls, outcomes(gossip), bound.step_size, rounds)
        weights = (1 - problem.strong_convexity * bound.step_size / 2) ** -np.arange(rounds + 1.0)
        truth = {
            "non-convex": moments[:, 1].mean(),
            "convex": moments[:, 0].mean(),
            "strongly-convex": np.average(moments[:, 0], weights=weights),
            "consensus": moments[:, 3].max(),
        }
        ratios[label] = (truth[bound.case] - 1e-13) / max(bound.value, 1e-300)
    return ratios


@given(
    st.sampled_from(
        [
            *("ring:8", "star:6", "complete:4", "line:6,steps=3,chebyshev"),
            *("star:5,weights=best-constant", "exponential:6", "ring:4,drop=0.5"),
        ]
    ),
    st.floats(0.1, 10),
    st.floats(0.01, 1),
    st.sampled_from([0, 0.1, 3]),
    st.sampled_from([0, 0.1, 3]),
    st.integers(1, 200),
)
def test_no_bound_is_below_the_exact_moments(spec, smoothness, share, noise, zeta, rounds):
    curvatures = {"smoothness": smoothness, "strong_convexity": share * smoothness}
    problem = eg.quadratic(2, **curvatures, noise=noise, heterogeneity=zeta)
    assert max(ratios_to_the_truth(spec, problem, rounds).values()) <= 1


@pytest.mark.parametrize("spec", ["isolated:3", "one-peer-exp:6", "ring:6,local-steps=4"])
def test_without_a_usable_gap_only_the_topology_free_bound_holds(spec):
    ratios = ratios_to_the_truth(spec, eg.quadratic(2), 300)
    assert {statement for statement, _, _ in ratios} == {"proposition-2"}
    assert 0.01 < max(ratios.values()) <= 1
    with pytest.raises(ValueError, match="use simulate"):
        eg.bounds(spec, eg.quadratic(heterogeneity=0.1))


def test_the_sharper_consensus_bound_is_nearly_tight():
    ratios = ratios_to_the_truth("torus:3x3", eg.quadratic(2, noise=10), 2000)
    assert 0.95 < ratios["lemma-4", "consensus", "sharper"] <= 1


def test_bounds_from_measured_constants_hold_in_simulation():
    problem = eg.ridge(twins.blobs(features=5), l2=0.1, partition="dirichlet:0.5")
    constants = eg.measure_constants(problem, 8)
    for case in ("convex", "consensus"):
        bound = eg.bounds("torus:2x4", constants, rounds=1000).best(case)
        settings = {"rounds": 1000, "evaluations": 1000, "step_size": bound.step_size}
        curve = eg.simulate("torus:2x4", problem, **settings).runs[0].curve
        excess = curve.train_loss - curve.train_loss[0] + constants.initial_excess
        seen = excess.mean() if case == "convex" else curve.consensus_error.mean()
        assert bound.value / 1000 < seen < bound.value


@pytest.mark.parametrize("rounds", [10, 10**4, 10**9])
def test_each_step_size_is_the_best_one_allowed(rounds):
    best = by_label(eg.bounds("ring:16", CONSTANTS, rounds=rounds))
    for label, bound in best.items():
        for factor in (0.99, 1.01) if bound.case != "consensus" else ():
            other = eg.bounds(
                "ring:16", CONSTANTS, rounds=rounds, step_size=factor * bound.step_size
            )
            assert by_label(other)[label].value > bound.value


@pytest.mark.parametrize("target", [0.9, 1e-3])
def test_the_rounds_to_a_target_are_the_fewest_that_reach_it(target):
    constants = eg.Constants(strong_convexity=0.1, squared_distance=10)
    for label, bound in by_label(eg.bounds("ring:16", constants, target=target)).items():
        if bound.case != "consensus":
            enough, too_few = (
                by_label(eg.bounds("ring:16", constants, rounds=int(bound.rounds_to_target) - k))
                for k in (0, 1)
            )
            assert enough[label].value <= target < too_few[label].value


def test_heterogeneity_takes_over_where_its_term_equals_the_noise_term():
    _, p, q = RING.values()
    zeta = math.sqrt(q * p**2 / (1 - p))
    below, above = (eg.bounds("ring:16", eg.Constants(heterogeneity=k * zeta)) for k in (0.9, 1.1))
    assert below.heterogeneity_threshold == pytest.approx(zeta)
    assert (below.limited_by, above.limited_by) == ("noise", "heterogeneity")


@pytest.mark.parametrize("spec", ["exponential:8", "random-matching:8", "ring:8,drop=0.1"])
def test_directed_and_random_gossip_get_the_sharper_bounds_marked_as_beyond_the_paper(spec):
    result = eg.bounds(spec, CONSTANTS)
    assert {(bound.form, bound.beyond_paper) for bound in result.guarantees} == {("sharper", True)}
    assert (result.rates, result.transient_iterations) == ((), {})


def test_gossip_that_no_proof_covers_is_refused():
    with pytest.raises(ValueError, match="only the columns"):
        eg.bounds([[1, 0.5], [0, 0.5]])
    with pytest.raises(ValueError, match="push nodes apart"):
        eg.bounds(eg.topology([[-0.5, 1.5], [1.5, -0.5]], signed=True))
