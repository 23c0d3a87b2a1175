"""A user's optimiser, codec, outer step and topology are like the built-in ones."""

# ruff: noqa: E402

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import on_sites, results
from numpy.testing import assert_allclose

torch = pytest.importorskip("torch")

from lion import Lion
from outer_adam import OuterAdam
from power_gossip import PowerGossip

import eigengossip as eg
import eigengossip.torch as egt
from eigengossip.algorithms import rows
from eigengossip.cli import main

OWN = {"optimizer": Lion(), "compress": PowerGossip(), "outer": OuterAdam()}
ALL = eg.algorithm("dsgd", every=2, fragments=2, delay=1, **OWN)
SHORT = {"step_size": 0.003, "rounds": 8, "batch_size": 4, "evaluations": 1, "dtype": "float64"}


@pytest.mark.parametrize("part", OWN.values(), ids=str)
def test_each_example_is_short(part):
    assert len(Path(inspect.getfile(type(part))).read_text().splitlines()) < 25


@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=4), st.data())
def test_a_cut_layout_covers_its_columns_with_whole_rows(shapes, data):
    layout = eg.Layout.of({str(k): shape for k, shape in enumerate(shapes)})
    start = data.draw(st.integers(0, layout.width - 1))
    stop = data.draw(st.integers(start + 1, layout.width))
    pieces = layout.cut(slice(start, stop)).split(np.arange(start, stop)[None])
    assert np.concatenate([it.ravel() for _, it in pieces]).tolist() == list(range(start, stop))
    for piece, values in pieces:
        whole = layout.parameters[int(piece.name)]
        assert whole.offset <= values.min() <= values.max() < whole.offset + whole.size
        if len(piece.shape) > 1:
            assert piece.shape[1:] == whole.shape[1:]
            assert (values.min() - whole.offset) % np.prod(whole.shape[1:]) == 0


def test_a_codec_is_charged_its_true_bytes_and_feeds_its_error_back():
    problem, method = eg.logistic(partition="sorted"), eg.algorithm("dsgd", compress=PowerGossip)
    options = {"rounds": 400, "step_size": 0.1, "batch_size": 8, "evaluations": 1}
    coded, plain = eg.simulate("ring:4", problem, algorithm=[method, "dsgd"], **options).summary()
    assert coded.bytes_per_round == 2 * 4 * (10 + 65)
    assert coded.train_loss == pytest.approx(plain.train_loss, rel=0.1)


def test_an_optimiser_that_calls_torch_runs_on_arrays_and_on_tensors():
    problem = eg.logistic()
    found = [
        eg.simulate("line:3", it, algorithm=ALL, **SHORT).runs[0]
        for it in (problem, egt.on_device(problem, "cpu"))
    ]
    assert_allclose(found[0].curve, found[1].curve, atol=1e-3)  # A sign magnifies rounding.
    assert found[0].curve.train_loss[-1] < found[0].curve.train_loss[0]


@dataclass(frozen=True)
class Heavy(eg.OuterStep):
    def start(self, x):
        return {"m": 0 * x}

    def direction(self, gradient, state, now):
        m = 0.5 * state["m"] + gradient
        return gradient + 0.5 * m, {"m": m}


@pytest.mark.parametrize("rule", ["local", "mixed", "auto"])
def test_an_outer_step_of_ones_own_has_the_run_and_the_gain_of_the_built_in(rule):
    own = eg.algorithm("dsgd", every=2, outer=Heavy(rule, 0.7))
    both = [own, f"dsgd,every=2,outer={rule},outer-momentum=0.5"]
    first, second = eg.simulate("line:4", algorithm=both, **SHORT).runs
    assert_allclose(first.curve, second.curve, atol=1e-12)
    assert first.outer == second.outer != "auto"
    assert first.algorithm_noise_gain == pytest.approx(second.algorithm_noise_gain)


def test_a_rule_that_calls_torch_has_its_costs():
    class Signs(eg.Algorithm):
        def step(self, x, gradient, state, now):
            return now.mix(now.descend(x, torch.sign(gradient))), state

    links = eg.read_links(4, latency="1ms", bandwidth="1Mbit")
    options = SHORT | {"links": links, "compute": "1ms"}
    own, plain = eg.simulate("ring:4", egt.mlp(), algorithm=[Signs(), "dsgd"], **options).runs
    assert (own.bytes_per_round, own.algorithm_noise_gain) == (plain.bytes_per_round, None)
    assert own.modelled_seconds == pytest.approx(plain.modelled_seconds)


@pytest.mark.parametrize(
    ("way", "algorithm"),
    [("group", ALL), ("sites", ALL), ("survive", ALL), ("group", "muloco,every=2")],
)
def test_real_nodes_make_the_simulated_run(way, algorithm, monkeypatch):
    if algorithm != ALL:
        pytest.importorskip("torch", "2.9")  # for Muon

    def problem():
        rows.CHUNK = 2048  # which cuts the first matrix
        return egt.gpt(layers=1, width=16, context=8) if algorithm != ALL else egt.mlp()

    def work(site=None, _=None, sites=None):
        place = {"site": site, "sites": sites, "survive": way == "survive"} if sites else {}
        return egt.train("line:3", problem(), algorithm=algorithm, **SHORT | place).curve

    monkeypatch.setattr(rows, "CHUNK", rows.CHUNK)
    faults = {"faults": "uptime=1e12"} if way == "survive" else {}
    (due,) = eg.simulate("line:3", problem(), algorithm=algorithm, **SHORT | faults).runs
    found = results(lambda _: work(), 3) if way == "group" else on_sites(work, [1, 1, 1])
    for curve in found:
        assert_allclose(curve.train_loss, due.curve.train_loss, atol=1e-9)


def test_a_plan_prices_a_codec_by_the_shapes():
    layout = eg.Layout.of({"first": (100, 300), "second": (300, 100), "bias": (200,)})
    coded = eg.algorithm("dsgd", compress=PowerGossip())
    links = eg.read_links(2, latency="1ms", bandwidth="1Mbit")
    plan = eg.plan(links, parameters=layout, compute="1ms", algorithm=coded, local_steps=1)
    each = plan.best.bytes_per_day * plan.best.seconds_per_round / 86400
    assert each == pytest.approx(2 * 4 * (400 + 400 + 200))  # from the two sites


def test_parts_come_from_the_command_line(capsys):
    spec = "diloco,every=2,optimizer=lion:Lion,beta1=0.8,compress=power_gossip:PowerGossip"
    with pytest.raises(SystemExit) as stop:
        main(["simulate", "ring:4", "--algorithm", spec, "--rounds", "4", "--lr", "0.01", "--json"])
    assert stop.value.code == 0
    assert "optimizer=Lion(beta1=0.8)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"compress": np.sign}, "no eigengossip.Codec"),
        ({"outer": torch.optim.Adam}, "no eigengossip.OuterStep"),
        ({"optimizer": PowerGossip()}, "no eigengossip.Optimizer"),
        ({"outer": OuterAdam(), "outer_lr": 1}, "has its own options"),
    ],
)
def test_what_is_no_part_is_refused(keys, words):
    with pytest.raises(ValueError, match=words):
        eg.algorithm("diloco", **keys)


def ring_then_all(t):
    return "ring:8" if t % 100 < 70 else "complete:8"


@pytest.mark.parametrize("period", [None, 100])
def test_a_function_of_the_round_is_its_matrices_at_their_costs(period):
    links = eg.read_links(8, latency="1ms", bandwidth="1Mbit")
    options = {"rounds": 100, "evaluations": 10, "step_size": 0.1, "links": links, "compute": "1ms"}
    listed = [eg.topology(ring_then_all(t)).matrix() for t in range(100)]
    gossips = [eg.topology(ring_then_all, period=period), eg.topology(listed), "ring:8"]
    own, due, ring = eg.simulate(gossips, **options).runs
    assert_allclose(own.curve, due.curve, atol=1e-6)
    messages = np.cumsum([0] + [2] * 70 + [7] * 30)[own.curve.rounds]
    assert_allclose(own.bytes_sent, 4 * 650 * messages)
    early = own.curve.rounds <= 70
    assert_allclose(own.seconds[early], ring.seconds[early], rtol=0.05)
    assert own.seconds[-1] > 1.5 * ring.seconds[-1]


def test_a_function_without_a_period_says_what_it_cannot_do(tmp_path):
    gossip = eg.topology(ring_then_all)
    with pytest.raises(ValueError, match="give its period"):
        eg.analyze(gossip)
    with pytest.raises(ValueError, match="give that a period"):
        eg.save_topology(gossip, tmp_path / "it.json")
    with pytest.raises(ValueError, match="4 nodes in round 0 and 5 in round 1"):
        eg.simulate(lambda t: f"ring:{4 + t}", rounds=2)


def test_a_straggler_that_nobody_waits_for_does_not_set_the_pace():
    def seconds(speed, faults):
        links = eg.read_links(8, latency="1ms", bandwidth="1Gbit", sites={"0": {"speed": speed}})
        options = {"rounds": 10, "step_size": 0.1, "links": links, "compute": "10ms"}
        return eg.simulate("ring:8", faults=faults, **options).runs[0].modelled_seconds

    assert seconds(0.1, "stragglers=1,slowdown=10") == pytest.approx(seconds(1, "none"))
    assert seconds(0.1, "none") > 5 * seconds(1, "none")
