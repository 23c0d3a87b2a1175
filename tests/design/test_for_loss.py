import numpy as np
import pytest
from scipy.optimize import minimize

import eigengossip as eg


def test_it_finds_the_weights_that_a_search_without_gradients_does():
    def gap(weights):
        w = np.diag(np.abs(weights)[[0, 1, 1, 0]], 1)
        w += w.T + np.diag(1 - (w + w.T).sum(axis=1))
        return eg.loss_gap(w, "muloco").value if w.min() >= 0 else 1

    least = minimize(gap, [0.3, 0.3], method="Nelder-Mead", options={"xatol": 1e-3}).fun
    design = eg.design.weights("line:5", objective="loss")
    own, usual = (row["loss_gap"] for row in design.compare()[:2])
    assert own == pytest.approx(least, rel=1e-3)
    assert own < usual
    assert design.optimality_gap is None


def test_a_graph_is_designed_for_a_job():
    job = {"algorithm": "muloco,every=10", "rounds": 5000, "parameters": 10**9}
    design = eg.design.graph(nodes=8, degree=3, objective="loss", **job)
    own, *baselines = (row["loss_gap"] for row in design.compare())
    assert own == eg.loss_gap(design.gossip, **job).value <= min(baselines)


@pytest.mark.parametrize("algorithm", ["choco", "all-reduce"])
def test_a_loss_that_the_eigenvalues_do_not_set_is_refused(algorithm):
    with pytest.raises(ValueError, match="cannot be designed for"):
        eg.design.weights("ring:6", objective="loss", algorithm=algorithm)
