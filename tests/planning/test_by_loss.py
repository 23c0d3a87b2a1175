"""Plans that take the steps of a language model from `loss_gap`."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import eigengossip as eg
from eigengossip.theory.loss.model import LossModel
from eigengossip.theory.stability import instability

SIZE = 1_300_000_000
JOB = {"parameters": SIZE, "compute": "2s", "rounds": 20_000, "local_steps": (8, 32, 128)}
AROUND = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
before = [p.clone() for p in model.parameters()]
{}
model(torch.ones(8)).sum().backward()
for it in [optimizer] if "optimizer" in dir() else local:
    it.step()
assert all((a != b).any() for a, b in zip(before, model.parameters()))
assert isinstance(local[0], torch.optim.Muon) == {}
assert [round(cosine(int(share * steps)), 2) for share in (0.025, 0.5, 1)] == [0.5, 0.5, 0]
"""


def links(n=4, bandwidth="1Gbit", **options):
    return eg.read_links(n, latency="50ms", bandwidth=bandwidth, **options)


@pytest.fixture(scope="module")
def plan():
    return eg.plan(links(), **JOB)


def log_loss(gossip, algorithm, rounds):
    return LossModel.of(algorithm.gossip(gossip), algorithm, SIZE).log_loss(rounds)


def test_a_candidate_has_the_gap_of_its_own_gossip_and_the_steps_to_ddps_loss(plan):
    target = log_loss(eg.topology("complete:4"), eg.algorithm("ddp,optimizer=adamw"), 20_000)
    for each in plan.candidates:
        steps, algorithm = each.rounds_to_target, eg.algorithm(each.algorithm)
        assert log_loss(each.gossip, algorithm, steps) <= target + 1e-9
        assert log_loss(each.gossip, algorithm, steps - each.local_steps) > target
        if each.gossip.n == 4:
            own = eg.loss_gap(each.gossip, each.algorithm, 20_000, SIZE)
            assert (each.loss_gap, each.loss_gap_error) == pytest.approx(own)


def test_no_choice_on_a_grid_is_much_quicker(plan):
    target = log_loss(eg.topology("complete:4"), eg.algorithm("ddp,optimizer=adamw"), 20_000)
    grid = ["ring:4", "complete:4"], [8, 32], ["int4", "int2"], [1, 2, 4], [0.5, 0.7, 0.8]
    for spec, every, codec, delay, momentum in product(*grid):
        keys = {"every": every, "compress": codec, "delay": delay, "outer_momentum": momentum}
        algorithm = eg.algorithm("muloco", fragments=8, **keys)
        pace = eg.seconds_per_round(
            spec, plan.links, parameters=SIZE, compute="2s", algorithm=algorithm
        )
        assert (
            log_loss(eg.topology(spec), algorithm, plan.best.seconds_to_target / 1.04 / pace)
            > target
        )


def test_the_baselines_are_listed_with_their_outlooks(plan):
    best, alike = plan.best, plan.baselines["DiLoCo with the same parts"]
    assert best.seconds_to_target == min(it.seconds_to_target for it in plan.candidates)
    assert plan.baselines["one site"].gossip.n == 1
    assert plan.baselines["DiLoCo"].definition.codec is None
    assert alike.definition.reduces
    assert alike.definition.codec == best.definition.codec
    assert bool(alike.definition.timing.delay) == bool(best.definition.timing.delay)
    seconds, excess, error = best.outlook
    assert np.interp(best.seconds_to_target, seconds, excess) == pytest.approx(0, abs=1e-4)
    assert (np.diff(excess) < 0).all()
    assert (error > 0).all()


def test_a_short_job_gets_less_momentum_than_a_long_one():
    job = {"parameters": 3_300_000, "compute": "50ms", "simulate": False, "local_steps": 16}
    short, long = (eg.plan(links(8), rounds=it, **job).baselines["DiLoCo"] for it in (300, 30_000))
    assert short.definition.outer.momentum < long.definition.outer.momentum


def test_without_a_length_it_says_what_it_assumed():
    notes = " ".join(eg.plan(links(2), **JOB | {"rounds": None}).notes)
    assert all(it in notes for it in ("25,000 steps", "--rounds", "extrapolation"))


def test_on_hopeless_links_it_says_first_that_one_site_is_best(tmp_path):
    plan = eg.plan(links(3, "100kbit", sites={"1": {"speed": 2, "ranks": 8}}), **JOB)
    assert plan.reason.startswith("site 1 alone")
    assert plan.commands() == [("1", "torchrun --nproc-per-node 8 train.py")]
    assert "GossipOptimizer" not in plan.script()
    eg.save_plan(plan, tmp_path)
    assert eg.topology(tmp_path / "plan.json").n == 1


def test_with_survive_it_recommends_what_survives():
    plan = eg.plan(links(6), **JOB, survive=True)
    plan.best.definition.require_elastic(plan.best.gossip)
    assert plan.outages
    assert plan.baselines["DDP"].obstacle == "cannot survive"
    assert "survive=True" in plan.script()


def test_quick_sites_do_not_wait_for_a_slow_one():
    plan = eg.plan(links(sites={"0": {"speed": 0.25}}), **JOB)
    best = plan.best
    assert best.definition.timing.seconds
    assert best.seconds_per_round == pytest.approx(2, rel=0.15)  # The quickest site counts rounds.
    even = eg.plan(links(), **JOB).best.seconds_to_target
    assert best.seconds_to_target == pytest.approx(even * 4 / 3.25, rel=0.07)


@pytest.mark.parametrize(("gigabytes", "offloaded"), [(80, False), (30, True)])
def test_what_it_recommends_fits_the_smallest_gpu(gigabytes, offloaded):
    plan = eg.plan(links(gpu_memory="141GB", sites={"2": {"gpu_memory": gigabytes}}), **JOB)
    assert plan.best.gossip.n == 4
    assert plan.best.memory_bytes <= 0.8e9 * gigabytes
    assert ("offload=True" in plan.script()) == offloaded
    assert all(
        it.runnable == (it.memory_bytes <= 0.8e9 * gigabytes)
        for it in plan.candidates
        if it.gossip.n > 1
    )


def test_a_model_that_fits_no_gpu_is_refused():
    with pytest.raises(ValueError, match="Nothing fits the GPUs"):
        eg.plan(links(2, gpu_memory=8), **JOB)


@pytest.mark.parametrize(("rate", "said"), [("2GB/s", True), ("900GB/s", False)])
def test_it_says_if_a_measurement_of_a_cpu_decides(rate, said):
    sites = {str(site): {"memory_rate": rate} for site in range(3)}
    notes = " ".join(eg.plan(links(3, sites=sites), **JOB).notes)
    assert ("that of a CPU, and decides" in notes) == said


def test_muon_keeps_one_copy_of_the_hidden_matrices_where_adamw_keeps_two():
    layout = eg.Layout.of({"embedding": (10**4, 5001), "hidden": (3 * 10**4, 5001)}, {"hidden"})
    plan = eg.plan(2, **JOB | {"parameters": layout, "local_steps": 32})
    memory = {it.name: it.memory_bytes for it in plan.candidates}
    assert memory["DDP"] - memory["DDP, Muon"] == pytest.approx(4 * 0.75 * layout.width, rel=0.01)


def test_an_all_reduce_in_two_bits_gets_little_momentum():
    alike = eg.plan(links(3, "50Mbit"), **JOB).baselines["DiLoCo with the same parts"].definition
    assert (str(alike.codec), alike.outer.momentum) == ("int2", 0.5)


@pytest.mark.parametrize("network", [3, "line:6"])
def test_a_job_accepts_every_candidate(network):
    for each in eg.plan(links(network, "50Mbit"), **JOB).candidates:
        assert not instability(each.definition, each.definition.gossip(each.gossip))


def test_named_algorithms_are_tried_once_each():
    plan = eg.plan(3, **JOB | {"algorithm": "diloco,muloco", "compute": 0})
    names = [name for name, *_ in plan.considered if "loco" in name]
    assert len(names) == len(set(names))
    assert not any("diloco" in name and "Muon" in name for name in names)


def test_an_algorithm_whose_codec_can_make_an_all_reduce_diverge_is_planned():
    plan = eg.plan(links(3, "100Mbit"), **JOB, algorithm="muloco,compress=sign")
    assert "compress=sign" in plan.best.algorithm


def test_a_16_bit_model_travels_in_16_bits():
    layout = eg.Layout.of({"weight": (10_000, 20_000)})
    sent = [
        it.bytes_per_day * it.seconds_per_round
        for size in (4, 2)
        for it in [
            eg.plan(
                2, **JOB | {"parameters": replace(layout, itemsize=size), "local_steps": 32}
            ).baselines["DiLoCo"]
        ]
    ]
    assert sent[0] == pytest.approx(2 * sent[1])


@pytest.mark.parametrize("which", [None, "DiLoCo", "DDP", "one site"])
def test_the_script_runs_as_it_is_printed(plan, which, tmp_path):
    pytest.importorskip("torch", "2.9")  # for Muon
    each = plan.baselines[which] if which else plan.best
    one = replace(eg.topology("complete:1"), training={"algorithm": each.algorithm})
    eg.save_topology(one, path := str(tmp_path / "a \"b'.json"))
    code = AROUND.format(replace(plan, candidates=(each,)).script(path), "muon" in each.algorithm)
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | group, check=True)


def test_the_summary_is_strict_json_with_each_gap(plan, tmp_path):
    eg.save_plan(plan, tmp_path)
    for each in json.loads((tmp_path / "plan.json").read_text())["plan"]["candidates"]:
        assert all(map(math.isfinite, (each["loss_gap"], each["loss_gap_error"])))


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ("momentum,beta=0.5", {"momentum": 0.5, "nesterov": False}),
        ("nesterov,beta=0.7", {"momentum": 0.7, "nesterov": True}),
        ("adamw,beta2=0.95,epsilon=1e-6", {"betas": (0.9, 0.95), "eps": 1e-6}),
        ("muon,beta=0.8,beta1=0.5", {"momentum": 0.8, "betas": (0.5, 0.999)}),
    ],
)
def test_the_script_builds_the_optimiser_that_was_planned(keys, due):
    torch = pytest.importorskip("torch")
    if "muon" in keys and not hasattr(torch.optim, "Muon"):
        pytest.skip("This PyTorch has no Muon.")
    job = {"parameters": 10**6, "compute": "10ms", "algorithm": f"dsgd,optimizer={keys}"}
    lines = eg.plan(links(2), eg.Constants(), **job).script().split("optimizer = ")[0]
    found = {"model": torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))}
    exec(lines, found)
    assert {
        key: it for own in found["local"] for key, it in own.defaults.items() if key in due
    } == due
