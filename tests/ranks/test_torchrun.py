"""The example and the commands, started as users start them."""

import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from jobs import free_port, outcomes, results

import eigengossip as eg
from eigengossip.cli import main

torch = pytest.importorskip("torch")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "gossip_training.py")

KILLER = """
import os, runpy, sys, torch

saves, save = [], torch.save

def fatal(document, file):
    saves.append(None)
    if len(saves) == 3 and os.environ["RANK"] == "1" and not os.path.exists("killed"):
        open("killed", "w").close()
        file.write(b"half a file")
        file.flush()
        os.kill(os.getpid(), 9)
    save(document, file)

torch.save = fatal
sys.argv.pop(0)
runpy.run_path(sys.argv[0])
"""


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", *arguments]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, cwd=folder, env=settings, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def printed(call, *arguments):
    with redirect_stdout(StringIO()) as out:
        try:
            call(*arguments)
        except SystemExit as stop:
            return stop.code, out.getvalue()
    return 0, out.getvalue()


def test_the_example_ends_with_the_same_bits_when_torchrun_restarts_it(tmp_path):
    def unbroken(_):
        sys.argv = [EXAMPLE, "ring:2,drop=0.5", str(tmp_path / "unbroken")]
        return printed(runpy.run_path, EXAMPLE)[1]

    (tmp_path / "killer.py").write_text(KILLER)
    said = torchrun(tmp_path, "--max-restarts=1", "killer.py", EXAMPLE, "ring:2,drop=0.5", "broken")
    assert (tmp_path / "killed").exists()
    assert said == results(unbroken, 2)[0]
    assert float(said.split(": ")[1].split("%")[0]) > 90
    models = (torch.load(tmp_path / name / "model.pt") for name in ("unbroken", "broken"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_train_under_torchrun_prints_once_what_simulate_finds(tmp_path):
    flags = "ring:2", "--local-steps=3", "--lr", "0.5", "--rounds=50", "--json"
    found = json.loads(torchrun(tmp_path, "-m", "eigengossip", "train", *flags))
    (row,) = eg.simulate("ring:2,local-steps=3", step_size=0.5, rounds=50).summary()
    for key in "train_loss", "node_loss", "consensus_error", "test_accuracy":
        assert found[key] == pytest.approx(getattr(row, key), rel=1e-3)


def command(line, ranks):
    return results(lambda _: printed(main, line.split()), ranks)


def test_the_commands_run_on_each_site(tmp_path):
    sites = ",".join(f"127.0.0.1:{free_port()}" for _ in range(2))
    flags = f"train ring:2 --step-size 0.5 --rounds 20 --json --sites {sites} --site"
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "eigengossip", *flags.split(), site],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for site in "01"
    ]
    (first, said), (second, _) = (process.communicate(timeout=120) for process in started)
    assert json.loads(first)["test_loss"] == json.loads(second)["test_loss"] < 2.3
    assert "s waiting, 0.1 MB sent; site 1: " in said


def test_train_resumes_its_own_job_and_no_other(tmp_path, capfd):
    line = f"train line:3 --model mlp --step-size 0.1 --rounds 20 -o {tmp_path} --json"
    first, again = command(line, 3), command(line, 3)
    assert first == again  # The very timings, as nothing is trained again.
    assert [bool(out) for _, out in first] == [True, False, False]
    assert [status for status, _ in command(f"{line} --batch-size 2", 3)] == [1] * 3
    assert json.loads(command(line, 3)[0][1]) == json.loads(first[0][1])


@pytest.mark.parametrize("flag", ["", "--survive"])
def test_a_diverged_run_fails_and_keeps_its_last_finite_checkpoint(flag, tmp_path):
    line = "train ring:2 --model ridge --step-size 100 --rounds 50 --evaluations 1 --json"
    (status, out), (other, _) = command(f"{line} --checkpoint-rounds 2 -o {tmp_path} {flag}", 2)
    assert (json.loads(out)["status"], status, other) == ("diverged", 1, 1)
    assert not (tmp_path / "model.pt").exists()
    saved = [torch.load(path)["optimizer"]["gossip"] for path in tmp_path.glob("*/*/*.pt")]
    assert [all(it.isfinite().all() for it in own["model"].values()) for own in saved] == [True] * 4


@pytest.mark.parametrize("survive", [False, True])
def test_train_saves_and_leaves_on_sigterm(survive, tmp_path):
    import eigengossip.torch as egt

    def work(rank):
        def progress(rounds, _):
            if (rank, rounds) == (0, 100):
                os.kill(os.getpid(), signal.SIGTERM)

        options = {"out": tmp_path, "checkpoint_rounds": 10**6, "survive": survive}
        rounds = (
            {"rounds": 400, "evaluations": 2} if survive else {"rounds": 10**6, "evaluations": 100}
        )
        return egt.train("ring:2", step_size=1, progress=progress, **options, **rounds)

    first, second = outcomes(work, 2)
    assert first.code == 143
    assert second.curve.rounds[-1] == 400 if survive else second.code == 143
    (saved,) = (tmp_path / "checkpoints" / "rank-0").glob("*.pt")
    assert int(saved.stem.removeprefix("round-")) >= 100


def test_train_goes_on_without_rank_0(tmp_path):
    import eigengossip.torch as egt

    def work(rank):
        def progress(rounds, _):
            if rank == 0 and rounds:
                os.kill(os.getpid(), 9)

        options = {"rounds": 100, "batch_size": 8, "out": tmp_path, "checkpoint_rounds": 3}
        return egt.train("ring:4", step_size=1, survive=True, progress=progress, **options)

    dead, *runs = outcomes(work, 4)
    assert dead is None
    assert [(run.nodes, run.curve.final.test_accuracy > 0.85) for run in runs] == [(3, True)] * 3
    assert (tmp_path / "model.pt").exists()
    kept = sorted(path.name for path in (tmp_path / "checkpoints" / "rank-1").iterdir())
    assert kept == ["round-100.pt", "round-99.pt"]


def test_probe_writes_what_a_design_reads(tmp_path):
    (_, out), *others = command(f"probe --seconds 0.01 -o {tmp_path}/links.csv --json", 3)
    links = json.loads(out)
    assert others == [(0, "")] * 2
    assert [(link["source"], link["target"]) for link in links] == [(0, 1), (0, 2), (1, 2)]
    assert all(link["bandwidth_mbit"] > 0 for link in links)
    slowest = max(link["one_way_latency_ms"] for link in links)
    assert eg.design.round_time(tmp_path / "links.csv") == slowest > 0
