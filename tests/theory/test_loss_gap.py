"""`loss_gap`: its quadratic against a simulation, and its formula against real runs."""

import math
import runpy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

import eigengossip as eg
from eigengossip.theory.loss import formula, quadratic
from eigengossip.theory.loss.quadratic import FLAT, SHARP, Quadratic

TUNED = "all-reduce,optimizer={},every=25,outer=mixed,outer-lr=1,outer-momentum=0.7"


def by_hand(gossip, every, rule, rate, beta, curvature, exchanges):
    """Return the variances between nodes and of their mean, under heavy-ball SGD and DiLoCo."""
    generator, found = np.random.default_rng(0), []
    pull, noise = -math.expm1(-curvature), (-math.expm1(-2 * curvature) / (2 * curvature)) ** 0.5
    x, inner, anchor, outer = np.zeros((4, gossip.n, 3000))
    for t in range(exchanges * every):
        inner = 0.8 * inner + 0.2 * (pull * x + noise * generator.standard_normal(x.shape))
        x = x - inner
        if (t + 1) % every == 0:
            w = gossip.matrix(t // every)
            progress = anchor - (w @ x if rule == "mixed" else x)
            outer = beta * outer + progress
            anchor = anchor - rate * (progress + beta * outer)
            x = anchor = w @ anchor if rule == "local" else anchor
        found.append((x.var(axis=0).mean(), np.square(x.mean(axis=0)).mean()))
    return np.mean(found, axis=0)


@pytest.mark.parametrize("spec", ["ring:6", "star:5", "one-peer-exp:8", "base:6", "equidyn:6"])
@pytest.mark.parametrize(("rule", "curvature"), [("local", SHARP), ("mixed", 0.01)])
def test_the_quadratic_has_the_variances_of_a_simulation(spec, rule, curvature):
    gossip = eg.topology(spec)
    parts = eg.algorithm("diloco", every=5, outer=rule, outer_lr=0.8, outer_momentum=0.4)
    own = Quadratic.of(parts, gossip, curvature)
    apart, mean = by_hand(gossip, 5, rule, 0.8, 0.4, curvature, own.exchanges)
    assert own.consensus_error(gossip) == pytest.approx(apart, rel=0.07)
    assert own.of_modes(np.zeros(1))[0] / gossip.n == pytest.approx(mean, rel=0.07)


@pytest.mark.parametrize("curvature", [FLAT, 0.01])
def test_sixteen_steps_stand_for_a_long_period(curvature):
    gossip = eg.topology("ring:4")
    own = Quadratic.of(eg.algorithm("muloco,every=64"), gossip, curvature)
    apart, _ = by_hand(gossip, 64, "local", 1, 0.5, curvature, own.exchanges)
    assert own.consensus_error(gossip) == pytest.approx(apart, rel=0.1)


def test_large_gossip_is_sampled_to_the_value_of_its_spectrum(monkeypatch):
    exact = eg.loss_gap("torus:6x6", "muloco")
    monkeypatch.setattr(quadratic, "SPECTRAL_NODES", 0)
    sampled = eg.loss_gap(eg.topology("torus:6x6").matrix(), "muloco")
    assert sampled.value != exact.value
    assert sampled.value == pytest.approx(exact.value, rel=0.02)


@pytest.fixture(scope="module")
def fit():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "loss" / "fit.py"))
    return script, script["Runs"](script["tuned_losses"]())


def test_the_script_fits_the_constants_that_are_shipped(fit):
    script, runs = fit
    shipped = [formula.fitted()["weights"][name][key] for name, key in script["TERMS"]]
    fresh = runs.fit(np.ones(len(runs.own), bool))
    assert runs.predicted(fresh) == pytest.approx(runs.predicted(shipped), abs=0.003)


def test_it_ranks_the_runs_of_sizes_that_it_was_not_fitted_to(fit):
    _, runs = fit
    (predicted, level, away), measured = runs.held_out(runs.sizes), runs.measured[runs.gaps]
    errors = formula.standard_error(formula.fitted()["error"], level, predicted, away)
    assert spearmanr(predicted, measured)[0] > 0.88
    assert np.median(abs(predicted - measured)) < 0.025
    assert 0.75 < np.mean(abs(predicted - measured) < 2 * errors) < 0.98


@pytest.mark.parametrize(
    ("gossip", "algorithm", "job", "measured"),
    [
        ("complete:8", TUNED.format("muon"), (), 0.8237 / 0.7848),
        ("complete:8", TUNED.format("adamw"), (), 0.9478 / 0.8305),
        (
            "star:8",
            "diloco,every=25,outer=local,outer-lr=1,outer-momentum=0.55",
            (),
            1.0531 / 0.8305,
        ),
        ("complete:16", TUNED.format("muon"), (7900, 416_000_000), 2.713 / 2.641),
    ],
)
def test_it_is_near_real_runs(gossip, algorithm, job, measured):
    value, error = eg.loss_gap(gossip, algorithm, *job)
    assert abs(1 + value - measured) < min(error, 0.03)


def test_a_star_has_a_wider_gap_than_a_ring_and_trains_worse():
    assert eg.analyze("star:16").spectral_gap > eg.analyze("ring:16").spectral_gap
    gaps = [eg.loss_gap(it, "muloco").value for it in ("complete:16", "ring:16", "star:16")]
    assert all(b > a + 0.02 for a, b in pairwise(gaps))


@pytest.mark.parametrize("algorithm", ["ddp", "ddp,optimizer=muon", "all-reduce"])
def test_ddp_costs_exactly_nothing(algorithm):
    assert eg.loss_gap("ring:8", algorithm) == (0, 0)


def test_an_unstable_outer_step_costs_everything():
    assert (
        eg.loss_gap("ring:8,weights=max-degree", "diloco,outer=mixed,outer-lr=1").value == math.inf
    )
    assert eg.loss_gap("ring:8", "diloco,outer=mixed,outer-lr=2").value == math.inf


def test_a_large_model_is_an_extrapolation_with_a_lower_gap_and_a_wider_error():
    near, far = (eg.loss_gap("ring:8", "muloco", parameters=it) for it in (3_300_000, 10**9))
    assert (near.extrapolated, far.extrapolated) == ((), ("over 3.3M parameters",))
    assert isinstance(far, eg.Estimate)
    assert "extrapolated" in repr(far)
    assert far.value < near.value
    assert far.error > near.error


def test_a_codec_of_the_users_is_tried_on_noise():
    @dataclass(frozen=True)
    class Halves(eg.Codec):
        share = None

        def encode(self, v, parameter):
            return (v / 2,)

        def decode(self, arrays, parameter):
            return arrays[0]

    own = eg.loss_gap("ring:8", eg.algorithm("muloco", compress=Halves()))
    fine, coarse = (eg.loss_gap("ring:8", f"muloco,compress={it}") for it in ("int2", "sign"))
    assert fine.value < own.value < coarse.value  # They lose 12%, 25% and 36% of the square.
    assert own.extrapolated == ("parts of your own",)


@pytest.mark.parametrize(
    "algorithm",
    ["choco", "relaysum", "tracking", "push-sum", "quasi-global", "overlap", "local-sgd"],
)
def test_every_rule_costs_less_than_no_communication(algorithm):
    found = eg.loss_gap("line:6", algorithm)
    assert 0 < found.value < eg.loss_gap("line:6", "no-communication").value
    assert "this optimiser" in found.extrapolated


def test_a_rule_of_the_users_is_read_afresh_when_it_changes():
    @dataclass
    class Partial(eg.Algorithm):
        share: float

        def step(self, x, gradient, state, now):
            x = now.descend(x, gradient)
            return x + self.share * now.correction(x), state

    half = eg.loss_gap("ring:8", rule := Partial(0.5))
    rule.share = 1.0
    assert eg.loss_gap("ring:8", rule).value < half.value
    assert half.value == pytest.approx(eg.loss_gap("ring:8,weights=lazy", rule).value)


def test_local_steps_are_a_factor_on_every():
    gossip = replace(eg.topology("ring:8"), local_steps=5)
    assert eg.loss_gap(gossip, "muloco,every=5") == eg.loss_gap("ring:8", "muloco")


@settings(max_examples=25)
@given(
    st.sampled_from(["ring", "star", "complete", "one-peer-exp", "random-matching"]),
    st.integers(2, 12).map(lambda it: 2 * it),
    st.sampled_from([2, 10, 50, 300]),
    st.sampled_from(["muon", "adamw"]),
    st.integers(2, 6).map(lambda it: 10**it),
    st.integers(3, 11).map(lambda it: 10**it),
)
def test_a_longer_job_and_a_finer_codec_never_cost_more(family, n, every, optimizer, rounds, size):
    def gap(rounds, codec):
        algorithm = eg.algorithm("muloco", every=every, optimizer=optimizer, compress=codec)
        return eg.loss_gap(f"{family}:{n}", algorithm, rounds, size)

    usual = gap(rounds, "int4")
    assert 0 < gap(10 * rounds, "int4").value < usual.value <= gap(rounds, "int2").value
    assert 0 < usual.error < math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("muloco", 0), "rounds"),
        (("muloco", 10, 1.5), "parameters"),
        (("muloco,every=2s",), "by the clock"),
        (("muloco,diloco",), "one algorithm"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        eg.loss_gap("ring:4", *arguments)
