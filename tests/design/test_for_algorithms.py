import math

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize

import eigengossip as eg

NETWORK = "geometric:12,radius=0.6,seed=1"


def gain(gossip, algorithm):
    return eg.analyze(gossip, algorithm=algorithm).algorithm_noise_gain


def test_the_weights_for_tracking_are_those_of_a_general_solver_on_its_formula():
    links = eg.topology(NETWORK).network.links
    incidence = np.eye(12)[links[:, 0]] - np.eye(12)[links[:, 1]]

    def formula(weights):
        lam = 1 - np.linalg.eigvalsh(incidence.T * weights @ incidence)[1:]
        return (2 * lam**2 / ((1 - lam) * (1 + lam) ** 3)).sum() / 12

    rules = {
        "bounds": [(0, 1)] * len(links),
        "constraints": LinearConstraint(abs(incidence.T), ub=1),
    }
    best = minimize(formula, np.full(len(links), 0.1), method="SLSQP", tol=1e-12, **rules).fun
    design = eg.design.weights(NETWORK, algorithm="tracking")
    assert design.optimality_gap <= 1e-4
    assert best * (1 - 1e-6) <= gain(design.gossip, "tracking") <= best * (1 + 1e-4)


def test_the_weights_for_dsgd_are_the_usual_optimum():
    usual = eg.design.weights(NETWORK).noise_gain
    assert eg.design.weights(NETWORK, algorithm="dsgd").noise_gain == pytest.approx(usual, 2e-4)


@pytest.mark.parametrize("network", [NETWORK, "complete:5", "star:6"])
@pytest.mark.parametrize(
    "algorithm", ["diloco,every=2", "exact-diffusion", "momentum,compress=int8"]
)
def test_no_baseline_is_better_for_the_algorithm(network, algorithm):
    own, *others = eg.design.weights(network, algorithm=algorithm).compare()
    assert own["algorithm_noise_gain"] <= 1.0001 * min(it["algorithm_noise_gain"] for it in others)


def test_a_design_is_stable_where_metropolis_weights_are_not():
    algorithm = "dsgd,outer=mixed,outer-lr=1"
    assert gain("hypercube:16", algorithm) == math.inf
    assert gain(eg.design.weights("hypercube:16", algorithm=algorithm).gossip, algorithm) < 2


def test_a_graph_for_an_algorithm_beats_the_one_for_q():
    limits = {"nodes": 10, "degree": 3, "effort": 0.1}
    own, usual = eg.design.graph(**limits, algorithm="tracking"), eg.design.graph(**limits)
    assert own.compare()[0]["algorithm_noise_gain"] == pytest.approx(gain(own.gossip, "tracking"))
    assert gain(own.gossip, "tracking") < 0.9 * gain(usual.gossip, "tracking")


@pytest.mark.parametrize(
    ("network", "options", "reason"),
    [
        ("line:4", {"algorithm": "relaysum"}, "cannot be designed for"),
        ("line:4", {"algorithm": "all-reduce"}, "cannot be designed for"),
        ("line:4", {"algorithm": "tracking", "objective": "gap"}, "whole objective"),
        ("ring:3000", {"algorithm": "tracking"}, "up to 2,000"),
    ],
)
def test_what_cannot_be_designed_for_is_refused(network, options, reason):
    with pytest.raises(ValueError, match=reason):
        eg.design.weights(network, **options)
