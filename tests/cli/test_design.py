from pathlib import Path

import pandas as pd
import pytest

from eigengossip.design import time_limit

LATENCIES = ",Oslo,Lima,Pune,=Rome\nOslo,0,9,7,2\nLima,9,0,8,3\nPune,7,8,0,5\n=Rome,2,3,5,0"


@pytest.mark.parametrize(
    ("words", "convex"),
    [
        ("weights star:8", True),
        ("weights star:8 --objective gap --signed", True),
        ("weights tree:7 --noise 2 --heterogeneity 0.1 --damping 0.9", True),
        ("weights tree:7 --model ridge --l2 0.1 --partition shards:2", True),
        ("graph --nodes 12 --degree 3 --require 0,5 --effort 0.1", False),
        ("graph grid:3x4 --edges 13 --partition sorted --effort 0.1", False),
        ("schedule grid:3x3 --budget 0.5", False),
        ("schedule grid:3x3 --objective gap --non-negative", False),
        ("periodic --nodes 6 --undirected", False),
    ],
)
def test_a_design_is_printed_beside_its_baselines_and_saved(cli, words, convex):
    found = cli(f"design {words} -o best.json --json").rows
    (again,) = cli("analyze best.json --json").rows
    for key in ("noise_gain", "spectral_gap", "edges", "max_degree"):
        assert found[key] == pytest.approx(again[key])
    assert found["links_per_round"] == pytest.approx(
        again["messages_per_round"] * again["nodes"] / 2
    )
    assert found["optimality_gap"] <= 1e-4 if convex else found["optimality_gap"] is None
    assert found["seconds"] > 0
    table = cli(f"design {words}").out
    assert all(row["name"] in table for row in [found, *found["baselines"]])


def test_a_front_fills_a_folder(cli):
    Path("ms.csv").write_text(LATENCIES)
    found = cli("design front ms.csv --transfer 1 -o out --plot out/front.png --json").rows
    times = [row["round_time"] for row in found["points"]]
    assert pd.read_csv("out/front.csv").round_time[: len(times)].tolist() == times
    assert (times[0], times[-1]) == (8, 12)
    assert cli(f"analyze out/front-{len(times)}.json --json").rows[0]["noise_gain"] == 0
    assert Path("out/front.png").is_file()


def test_links_are_ranked_by_name(cli):
    Path("path.txt").write_text("a b\nb c\nc d\nd $e^$")
    none, best = cli("design links path.txt --count 1 --plot links.png --json").rows["edits"]
    assert (best["edit"], best["from"], best["to"]) == ("add", "a", "$e^$")
    assert best["noise_gain"] < none["noise_gain"]


def test_ctrl_c_saves_the_best_so_far(cli, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(time_limit.TimeLimit, "remaining", property(interrupt))
    assert cli("design weights tree:15 -o best.json").status == 130
    assert cli("analyze best.json --json").rows[0]["connected"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("weights ms.csv -o ms.csv", "is the file being read"),
        ("weights ring:8 -o best.txt", "Cannot tell a format"),
        ("weights ring:8 -o best.json --plot x.gif", "Cannot tell a figure's format"),
        ("weights ring:8 --noise 1 --data digits", "leave out --noise"),
        ("schedule ring:8 -o best.csv", "use .json"),
        ("graph ms.csv --degree 2 --require Oslo-Lima", "A,B"),
        ("graph ms.csv --degree 2 --require Oslo,Bern", "ends at Bern"),
        ("graph --degree 2 --partition sorted", "one of the two"),
        ("front ms.csv -o ms.csv", "needs a folder"),
    ],
)
def test_a_mistake_loses_nothing(cli, words, message):
    Path("ms.csv").write_text(LATENCIES)
    result = cli(f"design {words}")
    assert (result.status, message in result.err) == (1, True)
    assert [path.read_text() for path in Path().iterdir()] == [LATENCIES]
