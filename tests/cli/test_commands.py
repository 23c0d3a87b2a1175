import re
from pathlib import Path

import pytest

import eigengossip as eg
from eigengossip.simulation.storage.store import FILES


def test_version(cli):
    assert cli("--version").out == f"eigengossip {eg.__version__}\n"


def test_analyze_prints_strict_json(cli):
    ring, isolated, periodic = cli("analyze ring:64 isolated:3 one-peer-exp:16 --json").rows
    expected = {
        "nodes": 64,
        "edges": 64,
        "max_degree": 2,
        "connected": True,
        "spectral_gap": 0.00641005916719,
        "gap_bound": 155.004800255,
        "noise_gain": 7.44277832689,
        "noise_gain_error": 0,
        "method": "closed-form",
        "bytes_per_round": 8e6,
    }
    assert {key: ring[key] for key in expected} == pytest.approx(expected)
    assert (isolated["spectral_gap"], isolated["noise_gain"]) == (0, None)
    assert (periodic["gap_bound"], periodic["noise_gain"]) == (None, pytest.approx(0.6875))


def test_analyze_says_which_part_of_the_assumption_fails(cli):
    assert "Assumption 1 of the paper holds" in cli("analyze ring:8").out
    assert "eigenvalue of -1" in cli("analyze ring:8 --weights max-degree").out


def test_flags_apply_to_every_topology_files_included(cli):
    Path("ring.txt").write_text("".join(f"{i} {(i + 1) % 16}\n" for i in range(16)))
    rows = cli("analyze ring:16 ring.txt --drop 0.5 --json").rows
    assert [row["noise_gain"] for row in rows] == pytest.approx([3.77303899274] * 2)


def test_a_disconnected_file_has_its_components_named_and_the_largest_offered(cli):
    Path("links.csv").write_text("source,target\nOslo,Rome\nRome,Bern\nLima,\x1b[2JQuito\n")
    result = cli("analyze links.csv")
    assert r"(Oslo, Rome, Bern); (Lima, \x1b[2JQuito)" in result.out
    assert "--largest-component" in result.err
    (row,) = cli("analyze links.csv --largest-component --json").rows
    assert (row["nodes"], row["noise_gain"]) == (3, pytest.approx(4 / 15))


def test_analyze_in_full(cli):
    (equal,) = cli("analyze ring:64 --full --eigenvalues --json -o spectrum.png").rows
    (measured,) = cli("analyze ring:64 --data digits --json").rows
    assert equal["tracking_noise_gain"] == pytest.approx(3.89, abs=0.005)
    assert (len(equal["eigenvalues"]), equal["neglia_alpha_error"]) == (64, 0)
    # On shared data the noise is white, so its shares are equal too.
    assert (
        abs(measured["neglia_alpha"] - equal["neglia_alpha"]) < 4 * measured["neglia_alpha_error"]
    )
    assert Path("spectrum.png").stat().st_size > 10_000


def test_an_export_is_a_topology(cli):
    assert cli("export ring:16 --drop 0.5 -o lossy.json").status == 0
    assert cli("analyze lossy.json --json").rows[0]["noise_gain"] == pytest.approx(3.77303899274)
    assert "being read" in cli("export lossy.json -o lossy.json").err


def test_simulate_prints_what_the_library_returns_and_saves_it(cli):
    flags = "--rounds 100 --batch-size 2 --step-size 0.01,0.05 --seeds 2 --l2 0.1 --partition iid"
    result = cli(
        f"simulate ring:8 star:8 --model ridge {flags} --threads 1 -o out --forecast --json"
    )
    problem = eg.ridge("digits", l2=0.1, partition="iid")
    settings = {"rounds": 100, "batch_size": 2, "step_size": [0.01, 0.05], "seeds": 2}
    summary = eg.simulate(["ring:8", "star:8"], problem, **settings).summary()
    keys = ["topology", "algorithm", "noise_gain", "step_size", "status", "engine"]
    keys += [name + suffix for name in eg.Metrics._fields for suffix in ("", "_stderr")]
    for row, expected in zip(result.rows, summary, strict=True):
        assert [row[key] for key in keys] == [getattr(expected, key) for key in keys]
        assert row["seconds_per_round"] > 0
    assert {path.name for path in Path("out").glob("*.*")} == set(FILES) - {
        "final.png",
        "final.pdf",
    }
    assert "100% of 800 rounds" in result.err


def test_simulate_points_out_divergence_and_the_edge_of_the_grid(cli):
    result = cli("simulate ring:4 --model quadratic --rounds 300 --step-size 0.1 --step-size 9")
    assert "Diverged at learning rate 9" in result.err
    assert "is the smallest tried" in result.err
    (row,) = cli("simulate ring:4 --noise 2 --rounds 300 --step-size 9 --json").rows
    assert (row["status"], row["train_loss"]) == ("diverged", None)


def test_forecast(cli):
    flags = "--model ridge --rounds 50 --batch-size 2 --step-size 0.02,9 --l2 0.1 --json"
    stable, unstable = cli(f"forecast ring:8 {flags}").rows
    expected = eg.forecast("ring:8", eg.ridge(l2=0.1), step_size=0.02, rounds=50, batch_size=2)
    for key in ("train_loss", "node_loss", "consensus_error", "max_step_size"):
        assert stable[key] == pytest.approx(getattr(expected, key))
    assert (unstable["status"], unstable["train_loss"]) == ("unstable", None)
    assert "Exact expectations" in cli("forecast ring:8 --model quadratic").out


def test_bounds_from_stated_constants(cli):
    (row,) = cli("bounds ring:8 --noise 2 --heterogeneity 1 --rounds 1e4 --json").rows
    expected = eg.bounds("ring:8", eg.Constants(noise=2, heterogeneity=1))
    assert [each["value"] for each in row["guarantees"]] == [g.value for g in expected.guarantees]


@pytest.mark.parametrize("words", ["ring:32 --l2 0.01", "ring:16", "line:64 --model ridge"])
def test_bounds_give_one_answer_on_iid_data(cli, words):
    out = cli(f"bounds {words} --data digits --partition iid").out
    assert "Noise, and so Q, matters most" in out
    assert "Heterogeneity" not in out


def test_analyze_adds_an_algorithms_gain(cli):
    words = "analyze ring:16 one-peer-exp:16 --algorithm dsgd,outer=mixed"
    rows = cli(f"{words} --json").rows
    assert [row["algorithm_noise_gain"] for row in rows] == [pytest.approx(7.437795), None]
    assert [round(row["noise_gain"], 3) for row in rows] == [1.472, 0.688]
    assert all(text in cli(words).out for text in ("unstable", "below 1.02"))


def test_bounds_from_data(cli):
    result = cli("bounds ring:8 --data digits --partition shards:1")
    assert "local estimate" in result.out
    assert "Heterogeneity, and so p, matters most" in result.out
    assert "no minimiser" in result.err


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("analyze rign:8", "did you mean ring"),
        ("analyze hypercube:100", "use hypercube:64 or hypercube:128"),
        ("analyze nowhere.csv", "check the path"),
        ("analyze heavy.csv --read-as weights", "not stochastic"),
        ("analyze ring:8 -o spectrum.doc", "end it in .png"),
        ("bounds ring:8 --noise 1e200", "rescale"),
        ("bounds ring:8 --batch-size 4", "divide the noise"),
        ("analyze one-peer-exp:8 --drop 0.1", "leave drop out"),
        ("simulate ring:8 --data nan.csv", "NaN"),
        ("simulate ring:8 --data idx", "truncated"),
        ("simulate ring:2000 --partition iid", "use fewer nodes"),
        ("simulate ring:100000000 --batch-size 1000", "GB is free"),
        ("simulate ring:8 --step-size fast", "joined by commas"),
        ("simulate ring:8 --model quadratic --l2 1", "l2 does not apply"),
        ("simulate ring:8 --model forest", "choose from logistic"),
        ("simulate ring:8 --forecast", "add -o"),
        ("forecast ring:8 --model logistic", "never settle"),
        ("bounds one-peer-exp:8 --heterogeneity 1", "periodic"),
        ("export random-matching:8 -o matrix.csv", "use .json"),
    ],
)
def test_bad_input_gets_one_line_that_says_what_to_do(cli, line, advice):
    Path("heavy.csv").write_text("0.9,0.5\n0.5,0.9\n")
    Path("nan.csv").write_text("a,b,label\n1,2,0\nnan,1,1\n3,4,1\n")
    Path("idx").mkdir()
    for name in ("images-idx3", "labels-idx1"):
        Path(f"idx/train-{name}-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x09\x01")
    result = cli(f"{line} --json" if "export" not in line else line)
    (error,) = (text for text in result.err.splitlines() if not text.startswith("Note:"))
    assert (result.status, result.out) == (1, "")
    assert error.startswith("Error: ")
    assert advice in error


def test_a_topology_without_a_spectrum_costs_the_others_nothing(cli):
    result = cli("analyze ring:4 exponential:8 --eigenvalues -o spectrum.png --json")
    assert [row["eigenvalues"] and len(row["eigenvalues"]) for row in result.rows] == [4, None]
    assert "--plot leaves out exponential:8" in result.err
    assert Path("spectrum.png").exists()


def test_a_table_fits_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    table = re.sub(r"\x1b\[\d+m", "", cli("analyze ring:64").out.partition("Messages")[0])
    assert max(map(len, table.splitlines())) <= 50
    assert {"7.443", "155", "closed-form"} <= set(table.split())


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("simulate ring:4 --lr 0.1 0.3", "with commas, as in 0.1,0.3"),
        ("simulate ring:4 --algorithm mine.py:Rule", "for ./models.py, write models:factory"),
    ],
)
def test_a_slip_of_syntax_is_named(cli, line, advice):
    assert advice in cli(line).err
