import sys
from pathlib import Path

import pandas as pd
import pytest

import eigengossip as eg

SWEEP = """
Topologies = ["ring:6", "links.txt,weights=lazy"]
algorithms = ["dsgd", "momentum,beta=0.5", "all-reduce"]
rounds = 1e2
step-size = [0.01, 0.1]
seeds = 2
out = "results"

[problem]
model = "quadratic"
heterogeneity = 0.5
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/links.txt").write_text("".join(f"0 {leaf}\n" for leaf in range(1, 6)))
    (tmp_path / "study/sweep.toml").write_text(SWEEP, encoding="utf-8-sig", newline="\r\n")
    return "study/sweep.toml"


def test_a_file_flags_and_python_give_the_same_sweep(cli, config):
    flags = "--algorithm dsgd,momentum,beta=0.5,all-reduce --rounds 100 --step-size 0.01,0.1"
    topologies = "ring:6 study/links.txt,weights=lazy"
    by_flags = cli(f"simulate {topologies} {flags} --seeds 2 --heterogeneity 0.5 --json").rows
    by_file = cli(f"simulate {config} --json").rows
    by_python = eg.simulate(**eg.load_experiment(config)).summary()
    assert len(by_file) == 6
    for one, other, third in zip(by_flags, by_file, by_python, strict=True):
        assert one["node_loss"] == other["node_loss"] == third.node_loss
        assert one["algorithm"] == other["algorithm"] == third.algorithm


def test_results_are_a_tidy_table_and_a_baseline_runs_once(cli, config):
    result = cli(f"simulate --config {config} --rounds 20 --evaluations 4 --against bytes")
    table = pd.read_csv("study/results/curves.csv")
    keys = ["topology", "algorithm", "step_size", "seed", "round"]
    assert len(table) == len(table.drop_duplicates(keys)) == 2 * 3 * 2 * 2 * 5
    sent = table[table["round"] == 20].groupby(["topology", "algorithm"]).bytes_sent.mean()
    assert sent["ring:6", "dsgd"] == 20 * 2 * 10 * 4
    assert sent["ring:6", "all-reduce"] == pytest.approx(20 * 2 * 5 / 6 * 10 * 4)
    assert len(list(Path("study/results/runs").glob("*.json"))) == (2 * 2 + 1) * 2 * 2
    assert result.out.count("all-reduce") == 1
    assert eg.load_sweep("study/results").settings["rounds"] == 20


def test_an_algorithm_comes_from_a_module_in_the_working_folder(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_algorithms.py").write_text(
        "import eigengossip as eg\n"
        "class Still(eg.Algorithm):\n"
        "    def step(self, x, gradient, state, now):\n"
        "        return x, state\n"
    )
    flags = "--algorithm dsgd,my_algorithms:Still --model quadratic --step-size 0.1 --rounds 50"
    moving, still = cli(f"simulate ring:4 {flags} --json").rows
    assert (still["algorithm"], still["bytes_per_round"]) == ("Still", 0)
    assert moving["train_loss"] < still["train_loss"] == pytest.approx(0.275)


def test_an_imported_algorithm_takes_options_and_its_faults_are_named(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("more_algorithms.py").write_text(
        "import dataclasses, eigengossip as eg\n"
        "class Unfinished(eg.Algorithm): ...\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Shrink(eg.Algorithm):\n"
        "    by: float = 1.0\n"
        "    def step(self, x, gradient, state, now):\n"
        "        return self.by * x, state\n"
    )
    command = "simulate ring:4 --model quadratic --rounds 5 --json --algorithm more_algorithms:"
    assert cli(f"{command}Shrink,by=0.5").rows[0]["algorithm"] == "Shrink,by=0.5"
    assert "abstract method" in cli(f"{command}Unfinished").err


def test_a_sweep_is_not_forecast_for_another_problem():
    sweep = eg.simulate("ring:4", eg.quadratic(), rounds=5, step_size=0.1)
    with pytest.raises(ValueError, match="another noise"):
        eg.forecast_sweep(sweep, "ring:4", eg.quadratic(noise=2))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('topologies = ["ring:4"]\nround = 5', "did you mean rounds"),
        ("topologies = ring:4", "not valid TOML"),
        ("topologies = [4]", "must be text"),
        ("rounds = 5", "at least one"),
        ('topology = "ring:4"\nrounds = 1.5', "whole number"),
        ('topology = "ring:4"\nseeds = 2\n[more]\nseeds = 3', "twice"),
        ('topology = "ring:4"\nmodel = "os:abort"', "names code to run"),
        ('topology = "ring:4"\nalgorithm = ["dsgd,os:abort"]', "names code to run"),
        ('topology = "exponential:8"\nalgorithm = "exact-diffusion"', "symmetric"),
    ],
)
def test_a_faulty_file_is_explained(cli, text, advice):
    Path("sweep.toml").write_text(text)
    result = cli("simulate sweep.toml")
    assert result.status == 1
    assert advice in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "missing", "extra"),
    [("--model lenet", "torch", "torch"), ("--scheduler tcp://127.0.0.1:1", "distributed", "dask")],
)
def test_a_missing_extra_is_named(cli, monkeypatch, flags, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delattr(eg, "torch", raising=False)
    for name in ("eigengossip.torch", "eigengossip.simulation.sweeps.cluster"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    result = cli(f"simulate ring:4 {flags}")
    assert result.status == 1
    assert f"eigengossip[{extra}]" in result.err


@pytest.mark.parametrize(
    ("flags", "words"), [("--show node_loss,bogus", "no bogus"), ("--against seconds", "--links")]
)
def test_a_figure_that_cannot_be_drawn_is_refused_before_the_training(flags, words, cli):
    result = cli(f"simulate ring:4 --rounds 4 --lr 0.1 -o out {flags}")
    assert (result.status, words in result.err, Path("out").exists()) == (1, True, False)
    drawable = "--metrics gradient-norm --show Gradient_Norm --against seconds --compute 1ms"
    assert cli(f"simulate ring:4 --rounds 4 --lr 0.1 -o out {drawable} --latency 1ms").status == 0
