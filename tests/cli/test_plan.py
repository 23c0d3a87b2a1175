import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import eigengossip as eg

LATENCIES = Path(__file__).parents[2] / "examples" / "latencies.csv"
QUICK = "--rounds 30 --seeds 2 --local-steps 1,4"


def test_json_has_what_scripts_expect(cli):
    done = cli(f"plan {LATENCIES} --bandwidth 100Mbit --partition dirichlet:1 {QUICK} -o p --json")
    first = done.rows["candidates"][0]
    assert first["name"] == done.rows["recommended"]
    assert first["noise_gain"] >= 0
    product = first["seconds_per_round"] * first["rounds_to_target"]
    assert first["seconds_to_target"] == pytest.approx(product)
    assert all(said in done.err for said in ("ms, one-way", "100 Mbit/s", "No target was given"))
    assert json.loads(Path("p/plan.json").read_text())["plan"] == done.rows
    assert Path("p/report.html").exists()


def test_round_trips_halve_the_time_of_small_messages(cli):
    line = f"plan {LATENCIES} --noise 1 --parameters 1 --compute 0 --json"
    one_way, halved = (cli(line + flag).rows["candidates"] for flag in ("", " --round-trip"))
    paces = [
        next(each["seconds_per_round"] for each in found if each["name"] == "Metropolis")
        for found in (one_way, halved)
    ]
    assert paces == pytest.approx([0.161, 0.0805], rel=0.02)


def test_simulate_runs_a_plan_from_anywhere_and_flags_override_it(cli, monkeypatch, tmp_path):
    generator = np.random.default_rng(0)
    rows = [f"{int(a + b > 0)},{a},{b}" for a, b in generator.normal(size=(200, 2))]
    Path("points.csv").write_text("\n".join(["kind,a,b", *rows]))
    best = cli(f"plan 4 --data points.csv --label kind {QUICK} -o p --json").rows["candidates"][0]
    monkeypatch.chdir("p")
    (row,) = cli("simulate plan.json --json").rows
    assert (row["algorithm"], row["step_size"]) == (best["algorithm"], best["step_size"])
    assert row["test_accuracy"] > 0.8
    assert cli("simulate plan.json --step-size 0.01 --json").rows[0]["step_size"] == 0.01
    assert cli("analyze plan.json --json").rows[0]["nodes"] == 4


def test_a_plan_never_runs_the_code_that_it_names(cli):
    plan = eg.plan(2, eg.Constants(noise=1))
    eg.save_plan(plan, "p", model="intruder:build")
    Path("intruder.py").write_text("open('ran', 'w')")
    assert "--model" in cli("simulate p/plan.json").err
    assert not Path("ran").exists()


def test_a_stored_plan_opens_whole(cli):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "plan-v1.json", "plan.json")
    stored, gossip = json.loads(Path("plan.json").read_text("utf-8")), eg.topology("plan.json")
    assert (gossip.training, gossip.network.names[2]) == (stored["training"], "São Paulo")
    (row,) = cli("simulate plan.json --json").rows
    assert row["noise_gain"] == pytest.approx(stored["plan"]["candidates"][0]["noise_gain"])
    assert row["node_loss"] == pytest.approx(stored["plan"]["target"]["value"], rel=0.3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan absent.csv", "absent.csv"),
        ("plan 4 --bandwidth 100", "needs a unit"),
        ("plan 4 --noise 1 --data digits", "by theory"),
        ("plan 4 --local-steps 1,x", "whole number"),
        (f"plan 4 -o {LATENCIES}", "folder"),
    ],
)
def test_bad_input_gets_one_message(cli, line, message):
    done = cli(line)
    assert done.status != 0
    assert message in done.err
    assert not done.out


def test_a_plan_joins_files_and_takes_sites(cli):
    Path("rtt.csv").write_text("from,to,rtt\na,b,10\nb,c,20\na,c,30\n")
    Path("rates.csv").write_text("from,to,day,night\na,b,10,90\nb,c,20,80\n")
    Path("sites.csv").write_text("name,line\na,1Gbit\n")
    flags = "--bandwidth-column night --site-table sites.csv --egress 0.1 --no-route a,c"
    done = cli(f"plan rtt.csv rates.csv {flags} --noise 1 --parameters 1000 --compute 1ms")
    assert done.status == 0
    assert all(
        said in done.err for said in ("'night'", "table of sites", "no route between a and c")
    )


def test_a_large_model_gets_costs_and_lines_to_paste(cli):
    Path("sites.csv").write_text("name,address,gpus,hourly\n0,10.0.0.1,8,20\n1,10.0.0.2,4,10\n")
    done = cli("plan 2 --latency 40ms --parameters 1.3B --compute 2s --site-table sites.csv -o p")
    assert done.out.startswith("Recommended: ")
    assert all(it in done.out for it in ("dollars", "SITES=10.0.0.1:29400,", "launch --ranks 4"))
    assert "Learning rate" not in done.out
    assert json.loads(Path("p/plan.json").read_text())["plan"]["parameters"] == 1_300_000_000
