from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import spearmanr

from eigengossip.paper import language, training
from eigengossip.simulation.sweeps.job import Job

QUICK = "--quick --data digits -o out"


def test_a_table_is_printed_and_saved(cli):
    result = cli("reproduce Table2 -o out")
    assert result.status == 0
    assert "grows more slowly" in result.out
    saved = {path.name for path in Path("out").iterdir()}
    assert saved == {f"table2.{suffix}" for suffix in ("png", "pdf", "csv")}


def test_figure_2_varies_the_gain_alone_and_is_not_run_twice(cli, monkeypatch):
    (first,) = cli(f"reproduce figure2 {QUICK} --json").rows
    assert first["title"].startswith("Quick trial")
    table = pd.read_csv("out/figure2.csv")
    assert table.groupby(["case", "series"]).ngroups == 6
    for _, series in table.groupby(["case", "series"]):
        assert series.spectral_gap.min() == pytest.approx(series.spectral_gap.max())
        assert series.noise_gain.is_monotonic_increasing
        assert series.consensus_error.is_monotonic_increasing

    monkeypatch.setattr(Job, "run", None)
    assert cli(f"reproduce figure2 {QUICK} --json").rows == [first]


def test_figure_4_names_the_data_that_it_ran_on(cli):
    assert "digits (1,438 examples)" in cli(f"reproduce figure4 {QUICK}").out
    assert set(pd.read_csv("out/figure4.csv").model) == {"logistic"}
    assert "at unit length with l2" in cli(f"reproduce figure4-scaled {QUICK}").out


def test_the_language_experiment_ranks_as_scipy_does(cli, monkeypatch):
    pytest.importorskip("torch")
    specs = ["complete:4", "ring:4", "line:4", "star:4", "one-peer-exp:4"]
    monkeypatch.setattr(language, "TOPOLOGIES", specs)
    monkeypatch.setattr(language, "STAR", "star:4")
    monkeypatch.setattr(language, "RING", "ring:4")
    (result,) = cli("reproduce language --quick -o out --json").rows
    table = pd.read_csv("out/language.csv")
    losses = table.set_index("topology").test_loss
    said = f"less the ring's is {losses['star:4'] - losses['ring:4']:+.3f}"
    assert said in cli("reproduce language --quick -o out").out
    found = [it for it in result["findings"] if it["measure"] in table]
    assert len(found) == 6
    for it in found:
        expected = spearmanr(table[it["measure"]].round(9), table[it["metric"]]).statistic
        assert it["correlation"] == pytest.approx(expected)


def test_the_converse_varies_one_number_at_a_time(cli):
    assert cli(f"reproduce converse {QUICK}").status == 0
    table = pd.read_csv("out/converse.csv")
    assert set(table.partition) == {"shared", "dirichlet:0.1", "sorted"}
    for (_, label), series in table.groupby(["case", "series"]):
        gain, gap = (series[key].to_numpy() for key in ("noise_gain", "spectral_gap"))
        growth = [gain[-1] / gain[0], gap[0] / gap[-1]]
        assert growth == pytest.approx([60, 1] if label.startswith("Q") else [1, 60], rel=0.03)


def test_figure_3_is_measured_on_seeds_that_did_not_tune_it(cli, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(
        training, "LENET_QUICK", training.LENET_QUICK | {"rounds": 2, "batch_size": 2}
    )
    assert cli(f"reproduce figure3 {QUICK}").status == 0
    for path in Path("out/sweeps").glob("*/curves.csv"):
        assert set(pd.read_csv(path).seed) == ({1, 2} if "step" in path.parent.name else {0})
    rows = pd.read_csv("out/figure3.csv")
    assert list(rows.seeds) == [2] * 4
    edges = rows.step_size.map({0.001: "smallest", 0.01: "", 0.1: "largest"})
    assert edges.any()
    assert list(rows.grid_edge.fillna("")) == list(edges)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("figure5", "figure4"),
        ("all --data nowhere", "no file or folder nowhere"),
        ("figure1 figure2 --data digits --threads 0", "threads"),
    ],
)
def test_a_mistake_shows_before_anything_runs(cli, words, message):
    result = cli(f"reproduce {words} -o out")
    assert result.status != 0
    assert message in result.err
    assert not Path("out").exists()
