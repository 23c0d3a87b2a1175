"""Figures and tables for a paper, from Python, flags and TOML."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import eigengossip as eg
from eigengossip.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def sweep():
    return eg.simulate(
        {"a_b & 50%|$x$": "ring:4", "star": "star:4"},
        eg.quadratic(2),
        grid={"every": [1, 4, 16]},
        step_size=0.1,
        rounds=64,
        seeds=3,
        links=eg.read_links(4, latency="5ms", bandwidth="1Gbit"),
        compute="10ms",
    )


def test_panels_hold_the_curves_of_their_rows_in_modelled_seconds(sweep):
    labels = {"every": "$H$", "star": "Hub", "node_loss": "Ours"}
    options = {"against": "seconds", "panels": "every", "metrics": "node_loss", "labels": labels}
    figure = eg.plot_curves(sweep, **options)
    assert [panel.get_title() for panel in figure.axes] == ["$H$ = 1", "$H$ = 4", "$H$ = 16"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["a_b & 50%|$x$", "Hub"]
    assert [text.get_parse_math() for text in figure.legends[0].texts] == [False, True]
    assert figure.axes[0].get_ylabel() == "Ours"
    for panel, row, runs in zip(
        figure.axes, sweep.summary()[3:], sweep.best_runs()[3:], strict=True
    ):
        assert panel.lines[1].get_xydata()[-1] == pytest.approx(
            [64 * runs[0].modelled_seconds, row.node_loss]
        )
    with pytest.raises(ValueError, match="simulate it with epochs"):
        eg.plot_curves(sweep, against="epochs")


def test_a_final_value_against_an_option_and_against_q(sweep):
    rows = sweep.summary()
    (panel,) = eg.plot_final(sweep, against="every", metric="consensus_error").axes
    due = [[row.options["every"], row.consensus_error] for row in rows[:3]]
    np.testing.assert_allclose(panel.containers[0].lines[0].get_xydata(), due)
    (panel,) = eg.plot_final(sweep, against="Q").axes
    due = sorted([row.noise_gain, row.train_loss] for row in rows[2::3])
    np.testing.assert_allclose(panel.containers[2].lines[0].get_xydata(), due)


def test_tables_have_intervals_and_keep_text_as_text(sweep, tmp_path):
    table = eg.tabulate(sweep, "node_loss", across="every", labels={"every": "$H$"})
    assert table.cells[0] == ("", "$H$ = 1", "$H$ = 4", "$H$ = 16")
    finals = [run.curve.final.node_loss for run in sweep.best_runs()[4]]
    low, high = stats.ttest_1samp(finals, 0).confidence_interval()
    mean, half = map(float, table.cells[2][2].split("±"))
    assert (mean, half) == pytest.approx((np.mean(finals), (high - low) / 2), rel=0.05)
    table.save(tmp_path / "table.tex")
    assert r"a\_b \& 50\%\textbar{}\$x\$ & " in (latex := (tmp_path / "table.tex").read_text())
    assert "& $H$ = 4 &" in latex
    assert r"| a_b \& 50%\|\$x\$ |" in table.markdown()
    paired = eg.tabulate(sweep, "node_loss", versus="star")
    assert [bool(row[2]) for row in paired.cells[1:]] == [True] * 3 + [False] * 3


def test_flags_and_toml_give_the_same_sweep(tmp_path, capsys):
    (tmp_path / "sweep.toml").write_text(
        """topologies = ["ring:4"]
        algorithm = "momentum"
        target = "train_loss<2"
        metrics = ["gradient-norm"]
        [Grid]
        n = [3, 5]
        [tune]
        beta = [0.2, 0.6]"""
    )
    flags = "ring:4 --algorithm momentum --target train_loss<2 --metrics gradient-norm"
    flags += f" --grid n=3,5 --tune beta=0.2,0.6 --against n --versus n=3 -o {tmp_path}/out"
    found = []
    for words in flags, str(tmp_path / "sweep.toml"):
        with pytest.raises(SystemExit, match="0"):
            main(f"simulate {words} --epochs 0.1 --step-size 0.3 --json".split())
        rows = json.loads(capsys.readouterr().out)
        found.append(
            [[row[k] for k in ("n", "beta", "gradient_norm", "rounds_to_target")] for row in rows]
        )
    assert found[0] == found[1]
    assert [row[0] for row in found[0]] == [3, 5]
    assert {"final.png", "summary.tex"} <= {path.name for path in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize("name", ["relaysum", "tune_diloco"])
def test_the_examples_run_when_they_are_cut_short(name, tmp_path, monkeypatch, capsys):
    def briefly(*arguments, simulate=eg.simulate, **options):
        brief = {"rounds": 80, "seeds": 1, "step_size": options["step_size"][-3::2]}
        return simulate(*arguments, **options | brief)

    monkeypatch.setattr(eg, "simulate", briefly)
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    runpy.run_path(str(path := EXAMPLES / f"{name}.py"))
    assert len(path.read_text().splitlines()) < 60
    assert capsys.readouterr().out.count("\n|") >= 5
    assert list(tmp_path.glob("*.png"))


def test_each_metric_has_a_row_of_panels_on_one_scale():
    options = {"grid": {"every": [1, 2, 3, 4, 6]}, "step_size": 0.1, "rounds": 12}
    sweep = eg.simulate("ring:4", eg.quadratic(2), **options)
    axes = eg.plot_curves(sweep, panels="every", metrics="node_loss,consensus_error").axes
    for row, label in (axes[:5], "Node loss"), (axes[5:], "Consensus error"):
        assert row[0].get_ylabel() == label
        assert len({(panel.get_ylim(), panel.get_subplotspec().rowspan) for panel in row}) == 1


def test_a_topologys_label_keeps_the_name_of_each_algorithm():
    sweep = eg.simulate(
        "ring:4", eg.quadratic(2), algorithm=["dsgd", "tracking"], step_size=0.1, rounds=2
    )
    table = eg.tabulate(sweep, "node_loss", labels={"ring:4": "Ring"})
    assert [row[0] for row in table.cells[1:]] == ["dsgd on Ring", "tracking on Ring"]
