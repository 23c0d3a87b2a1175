import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.algorithms.composed import Composed
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe
from eigengossip.spectral import estimate
from eigengossip.theory.gains import monte_carlo
from eigengossip.theory.response import Response, _Prober
from eigengossip.theory.stability import affordable_gain, resolved


def gain(gossip, algorithm, **options):
    return eg.analyze(gossip, algorithm=algorithm, **options).algorithm_noise_gain


class Noise:
    def __init__(self, n, width):
        self._shape, self._generator = (n, width), np.random.default_rng(1)

    def start(self):
        return np.zeros(self._shape)

    def gradients(self, x, t):
        return self._generator.normal(size=x.shape)


def simulated(spec, algorithm, rounds=480, width=500):
    """The simulator's mean consensus error over the last three quarters of the rounds."""
    algorithm = eg.algorithm(algorithm)
    gossip = algorithm.gossip(eg.topology(spec))
    engine = StepwiseEngine(Noise(gossip.n, width), Recipe(gossip, 1.0, rounds, algorithm))
    errors = [(engine.advance(1), engine.parameters().var(axis=0).mean())[1] for _ in range(rounds)]
    return np.mean(errors[rounds // 4 :])


@pytest.mark.parametrize(
    ("spec", "gains", "rule"),
    [
        ("hypercube:16", (0.201823, 1.480732, 0.500884), "mixed"),
        ("ring:16", (1.472075, 42.327313, 7.437795), "mixed"),
        ("one-peer-exp:16", (0.6875, 3.774035, math.inf), "local"),
    ],
)
def test_the_outer_rules_have_their_worked_values(spec, gains, rule):
    found = [gain(spec, f"dsgd,outer={outer}") for outer in ("none", "local", "mixed")]
    assert found == pytest.approx(gains, abs=1e-6)
    auto = eg.analyze(spec, algorithm="diloco,every=1")
    assert (auto.outer, auto.algorithm_noise_gain) == (rule, pytest.approx(min(gains[1:]), 1e-5))
    assert auto.noise_gain == eg.analyze(spec).algorithm_noise_gain == pytest.approx(gains[0], 1e-5)


@dataclass(frozen=True)
class MixedMomentum(eg.Algorithm):
    def start(self, x):
        return {"momentum": 0 * x, "steps": 0 * x[:, :1]}

    def step(self, x, gradient, state, now):
        momentum = now.mix(0.5 * state["momentum"] + gradient)
        x = now.mix(now.descend(x, momentum))
        return x, {"momentum": momentum, "steps": state["steps"] + 1}


class EveryThird(eg.Algorithm):
    def step(self, x, gradient, state, now):
        x = now.descend(x, gradient)
        return (now.mix(x) if now.index % 3 == 2 else x), state


class Signs(eg.Algorithm):
    def step(self, x, gradient, state, now):
        return now.mix(now.descend(x, 2 * np.sign(gradient))), state


class Normalised(eg.Algorithm):
    def step(self, x, gradient, state, now):
        size = np.sqrt((gradient**2).mean(axis=1, keepdims=True))
        return now.mix(now.descend(x, 3 * gradient / size)), state


@pytest.mark.parametrize(
    ("spec", "algorithm", "exact"),
    [
        *(("line:4", it, True) for it in ("momentum,beta=0.5", "overlap-bfloat16", "push-sum")),
        *(("line:4", it, True) for it in ("quasi-global", "exact-diffusion", "tracking,every=2")),
        ("line:4", "dsgd,outer=mixed,every=4,fragments=2,delay=3", True),
        ("line:4,local-steps=2", "dsgd,outer=local,outer-momentum=0.5,every=2", True),
        ("ring:8,steps=3,chebyshev", "dsgd,optimizer=nesterov,beta=0.6", True),
        ("one-peer-exp:6", "dsgd,outer=local,every=2,delay=1", True),
        ("base:6", "tracking", True),
        ("line:4", MixedMomentum(), True),
        ("base:4", EveryThird(), True),
        ("line:4", "local-sgd,every=4,outer=auto,delay=2", True),
        ("random-matching:8", "momentum,beta=0.5,every=2", False),
        ("line:4", "relaysum", False),
        ("ring:4", "choco,top-k=0.5", False),
        ("line:4", "dsgd,compress=top-k:0.1,every=2", False),
    ],
    ids=lambda it: getattr(it, "name", str(it)),
)
def test_the_gain_is_what_the_simulator_gives_under_white_noise(spec, algorithm, exact):
    found = eg.analyze(spec, algorithm=algorithm)
    assert (found.algorithm_noise_gain_error == 0) == exact
    assert found.algorithm_noise_gain == pytest.approx(simulated(spec, algorithm), rel=0.07)


@pytest.mark.parametrize(("algorithm", "factor"), [(Signs(), 4), (Normalised(), 9)])
def test_a_rule_that_is_not_linear_is_run_and_not_probed(algorithm, factor):
    found = eg.analyze("ring:6", algorithm=algorithm)
    assert 0 < found.algorithm_noise_gain_error < 0.011 * found.algorithm_noise_gain
    assert found.algorithm_noise_gain == pytest.approx(factor * found.noise_gain, rel=0.03)


def test_push_sum_has_a_gain_where_the_gossip_has_none():
    gossip = eg.topology(np.array([[0.5, 0.3, 0], [0.5, 0.4, 0.5], [0, 0.3, 0.5]]))
    found = eg.analyze(gossip, algorithm="push-sum")
    assert found.noise_gain is None
    assert found.algorithm_noise_gain == pytest.approx(simulated(gossip, "push-sum"), rel=0.05)


@settings(max_examples=25)
@given(
    st.sampled_from(
        ["tree:9", "star:5", "exponential:7", "one-peer-exp:6", "base:5", "ring:7,steps=2"]
    ),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_probing_agrees_with_the_formulas_for_dsgd_and_tracking(spec, every, local_steps):
    gossip, both = (eg.topology(spec, local_steps=k) for k in (local_steps, every * local_steps))
    assert gain(gossip, f"push-sum,every={every}") == pytest.approx(eg.analyze(both).noise_gain)
    assert gain(gossip, f"adam,every={every}") == pytest.approx(eg.analyze(both).noise_gain)
    tracking = eg.tracking_noise_gain(both).value
    assert gain(gossip, f"tracking,every={every}") == pytest.approx(tracking)


@pytest.mark.parametrize("algorithm", ["tracking", "diloco,every=3,delay=1", "exact-diffusion"])
def test_every_method_gives_the_dense_value(algorithm, monkeypatch):
    monkeypatch.setattr(estimate, "TARGET", 0.03)
    gossip = eg.topology("geometric:30")
    dense = gain(gossip, algorithm, method="dense")
    factorised = eg.analyze(gossip, algorithm=algorithm, method="factorisation")
    assert factorised.algorithm_noise_gain == pytest.approx(dense, rel=1e-8)
    assert factorised.algorithm_noise_gain_error == 0
    probed = eg.analyze(gossip, algorithm=algorithm, method="stochastic")
    assert 0 < abs(probed.algorithm_noise_gain - dense) < 4 * probed.algorithm_noise_gain_error


@pytest.mark.parametrize("local_steps", [1, 2])
@pytest.mark.parametrize("delay", [0, 1, 2, 7, 13, 14])
@pytest.mark.parametrize(
    "algorithm",
    ["dsgd,outer=local", "momentum,outer=mixed", "tracking", "quasi-global", "local-sgd"],
)
def test_the_steps_of_a_preset_that_are_not_probed_are_copies(algorithm, delay, local_steps):
    parts = eg.algorithm(algorithm, every=14, delay=delay)
    gossip = eg.topology("ring:4", local_steps=local_steps)
    traffic = parts.traffic(gossip)
    every_step = _Prober(parts, traffic, 1.0).run(list(range(2 * traffic.gap)))
    np.testing.assert_allclose(Response.of(parts, gossip).maps[0], every_step[traffic.gap :])


def test_a_large_ring_keeps_its_digits():
    expected = eg.tracking_noise_gain("ring:1000000").value
    assert gain("ring:1000000", "tracking") == pytest.approx(expected, rel=1e-6)
    assert gain("torus:100x100", "diloco,every=1,outer=mixed,outer-lr=0.9") == math.inf


@pytest.mark.parametrize("spec", ["base:6", "exponential:8"])
def test_an_estimate_lies_within_its_error_of_the_exact_gain(spec):
    gossip, parts = eg.topology(spec), eg.algorithm("dsgd,outer=local,every=3,delay=2")
    for response in Response.of(parts, gossip), None:
        value, error = monte_carlo.algorithm_gain(parts, gossip, response, 0.1, 0)
        assert 0 < abs(value - gain(gossip, parts)) < 4 * error


@pytest.mark.parametrize(
    "spec",
    ["hypercube:16", "ring:300", "tree:1200", "star:5,weights=max-degree", "star:5", "complete:4"],
)
def test_the_largest_outer_rate_follows_the_lowest_eigenvalue(spec):
    found = eg.analyze(spec, algorithm="dsgd,outer=mixed,outer-momentum=0.8")
    assert found.max_outer_lr == pytest.approx(3.6 / 2.6 / (1 - eg.eigenvalues(spec)[-1]), 1e-5)
    assert eg.analyze(spec, algorithm="dsgd,outer=local").max_outer_lr == math.inf


def test_the_gain_is_finite_just_below_the_largest_outer_rate_and_not_above():
    limit = eg.analyze("base:6", algorithm="dsgd,outer=mixed").max_outer_lr
    below, above = (f"dsgd,outer=mixed,outer-lr={limit * k}" for k in (0.95, 1.05))
    assert gain("base:6", below) < gain("base:6", above) == math.inf
    assert simulated("base:6", above, width=8) > 1e3 * simulated("base:6", below, width=8)


@pytest.mark.parametrize("spec", ["complete:4", "complete:5000", "star:5"])
def test_a_mixed_outer_step_is_unstable_also_where_only_rounding_disturbs_it(spec):
    """Nesterov's limit is 2 (1 + 0.9) / (1 + 1.8) = 1.357, at the eigenvalue 0."""
    below, above = (f"dsgd,every=10,outer=mixed,outer-lr={it}" for it in (1.35, 1.37))
    assert gain(spec, below) < gain(spec, above) == math.inf
    assert eg.analyze(spec, algorithm="diloco,outer-lr=1.37").outer == "local"


def test_what_never_agrees_has_no_finite_gain_and_one_node_has_none_at_all():
    assert gain("isolated:4", "momentum") == gain("ring:4", "no-communication") == math.inf
    assert gain("ring:4,weights=max-degree", "momentum") == math.inf
    assert gain("ring:8", "dsgd,outer=mixed,outer-lr=2,compress=int8") == math.inf
    assert gain("ring:8", "all-reduce") == gain("complete:1", "momentum") == 0


@pytest.mark.parametrize(
    ("spec", "keys", "rule"),
    [
        ("complete:4", "", "mixed"),
        ("ring:8", ",outer-lr=1.2", "local"),
        ("ring:8,drop=0.1", "", "mixed"),
    ],
)
def test_auto_takes_the_quieter_rule_and_keeps_its_name(spec, keys, rule):
    algorithm = eg.algorithm(f"diloco,every=2{keys}")
    found = resolved(algorithm, eg.topology(spec))
    assert (Composed.of(found).outer.rule, found.name) == (rule, algorithm.name)
    both = [algorithm, eg.algorithm(algorithm, outer=rule)]
    auto, named = eg.simulate(spec, algorithm=both, rounds=10, step_size=0.01).summary()
    assert auto.node_loss == named.node_loss


def test_an_estimate_that_would_take_too_long_is_refused_at_once():
    assert affordable_gain(eg.algorithm("choco"), eg.topology("ring:100")) is None
    with pytest.raises(ValueError, match="settles too slowly"):
        gain("ring:5000", "choco")


def test_a_sweep_warns_before_an_unstable_pair_starts_and_stores_each_gain(tmp_path):
    options = {"algorithm": ["dsgd", "dsgd,outer=mixed"], "rounds": 4, "step_size": 0.01}
    with pytest.warns(UserWarning, match="unstable on one-peer-exp:16.*below 0.697") as caught:
        sweep = eg.simulate(["ring:16", "one-peer-exp:16"], out=tmp_path, **options)
    assert len(caught) == 1
    for found in sweep, eg.load_sweep(tmp_path):
        gains = [row.algorithm_noise_gain for row in found.summary()]
        assert gains == pytest.approx([1.472075, 7.437795, 0.6875, math.inf])
    labels = [text.get_text() for text in eg.plot_curves(sweep).legends[0].get_texts()]
    assert ["gain = " in label for label in labels] == [False, True, False, True]
    assert eg.tabulate(sweep, "algorithm_noise_gain").markdown().count("7.438") == 1


def test_a_sweep_warns_of_a_sparse_all_reduce_only_where_a_job_would_refuse_it(recwarn):
    options = {"algorithm": "all-reduce,outer=mixed,compress=top-k:0.01", "step_size": 0.01}
    eg.simulate("ring:3", rounds=2, faults="uptime=1000", **options)
    assert not recwarn
    with pytest.warns(UserWarning, match="is unstable"):
        eg.simulate("ring:3", rounds=2, **options)
    with pytest.warns(UserWarning, match="is unstable") as caught:
        eg.simulate("ring:3", rounds=2, faults=["uptime=1000", "none"], **options)
    assert len(caught) == 1
