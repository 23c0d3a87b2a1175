import csv
import json
import math
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal, assert_equal

import eigengossip as eg

FIXTURES = Path(__file__).parents[1] / "fixtures"


def run(folder, name="ring", rounds=40):
    topologies = [eg.topology("ring:6", name=name), "isolated:3", "one-peer-exp:4"]
    settings = {"rounds": rounds, "step_size": [0.1, 1e30], "seeds": 2, "evaluations": 4}
    return eg.simulate(topologies, eg.quadratic(), out=folder, **settings)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_sweep_comes_back_whole(tmp_path):
    sweep, loaded = run(tmp_path), eg.load_sweep(tmp_path)
    for field in ("settings", "versions", "analyses", "complete", "notes"):
        assert getattr(loaded, field) == getattr(sweep, field)
    assert_equal([vars(each) for each in loaded.runs], [vars(each) for each in sweep.runs])
    json.loads((tmp_path / "sweep.json").read_text(), parse_constant=pytest.fail)


def test_the_tables_hold_the_curves_and_the_summary(tmp_path):
    sweep = run(tmp_path, name="=1+1")
    curves, summary = table(tmp_path / "curves.csv"), table(tmp_path / "summary.csv")
    assert len(curves) == sum(len(each.curve.rounds) for each in sweep.runs)
    assert_array_equal(
        [float(row["node_loss"]) for row in curves[:5]], sweep.runs[0].curve.node_loss
    )
    assert [float(row["train_loss"]) for row in summary] == [r.train_loss for r in sweep.summary()]
    assert curves[0]["topology"] == summary[0]["topology"] == "'=1+1"


def test_another_sweeps_results_are_moved_aside(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    notes = [run(tmp_path, rounds=rounds).notes for rounds in (10, 20, 30)]
    folders = tmp_path / "earlier-1", tmp_path / "earlier-2", tmp_path
    assert [eg.load_sweep(folder).settings["rounds"] for folder in folders] == [10, 20, 30]
    assert "earlier-2" in notes[2][-1]
    assert (tmp_path / "mine.txt").read_text() == "kept"


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="choose another folder"):
        run(tmp_path / "file", rounds=10**12)


def test_version_3_opens():
    (run,) = eg.load_sweep(FIXTURES / "sweep-v3.json").runs
    assert (run.outer, run.curve.rounds.tolist()) == ("local", [0, 2, 4])
    assert run.bytes_sent.tolist() == pytest.approx([0, 2 * 8, 5 * 8])  # 2 neighbours, then 3


def test_version_1_opens():
    path = FIXTURES / "sweep-v1.json"
    sweep, stored = eg.load_sweep(path), json.loads(path.read_text())
    assert [each.status for each in sweep.runs] == ["ok", "diverged"] * 6
    assert sweep.runs[0].curve.node_loss.tolist() == stored["runs"][0]["curve"]["node_loss"]
    ring, isolated, periodic = sweep.summary()
    assert (isolated.noise_gain, periodic.gap_bound, ring.step_size) == (math.inf, None, 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "eigengossip.sweep", "version": 99}', "upgrade"),
        ('{"format": "eigengossip.sweep", "version": 1}', "damaged"),
        ('{"format": "eigen', "damaged"),
    ],
)
def test_an_unreadable_sweep_is_explained(tmp_path, text, message):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        eg.load_sweep(tmp_path)
