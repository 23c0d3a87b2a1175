import errno
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import twins
from numpy.testing import assert_allclose
from sweeps import assert_same_numbers, wait_until

import eigengossip as eg
from eigengossip.simulation.storage.store import locked

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"rounds": 30, "step_size": [0.01, 0.1], "seeds": 2, "evaluations": 2, "threads": 1}


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("runs/[!.]*")}


def reused(sweep):
    return next((int(note.split()[1]) for note in sweep.notes if note.startswith("Reused")), 0)


def test_sigkill_at_any_moment_loses_no_finished_run_and_changes_no_number(tmp_path):
    flags = "--rounds 500 --step-size 0.01,0.1 --seeds 4 --checkpoint-seconds 0 --threads 2"
    line = f"simulate ring:8,drop=0.2 --model quadratic --algorithm dsgd,adam {flags} -o {tmp_path}"
    kept = {}
    for runs in (0, 3, 9):
        command = [sys.executable, "-m", "eigengossip", *line.split()]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(
                lambda runs=runs: (
                    len(stamps(tmp_path)) >= runs and any(tmp_path.glob("checkpoints/*.npz"))
                )
            )
            process.kill()
        assert kept.items() <= (kept := stamps(tmp_path)).items()
    arguments = "ring:8,drop=0.2", eg.quadratic()
    settings = {"algorithm": "dsgd,adam", "rounds": 500, "step_size": [0.01, 0.1], "seeds": 4}
    resumed = eg.simulate(*arguments, out=tmp_path, **settings)
    assert 9 <= reused(resumed) == len(kept) < 16
    assert kept.items() <= stamps(tmp_path).items()
    assert_same_numbers(resumed, eg.simulate(*arguments, **settings))
    assert list(tmp_path.glob("checkpoints/*")) == []


def test_a_checkpoint_that_outlived_its_run_is_cleared_and_no_other(tmp_path):
    eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    finished = tmp_path / "checkpoints" / Path(min(stamps(tmp_path))).with_suffix(".npz")
    under_way = finished.with_stem(32 * "0")
    finished.touch()
    under_way.touch()
    assert reused(eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)) == 4
    assert list(tmp_path.glob("checkpoints/*")) == [under_way]


def fill_disk_at(monkeypatch, write):
    """Let so many files be written, and no more."""
    calls = count()

    def fsync(descriptor):
        if next(calls) >= write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("write", range(7))
def test_a_full_disk_at_any_write_is_explained_and_survived(tmp_path, monkeypatch, write):
    with monkeypatch.context() as patch:
        fill_disk_at(patch, write)
        with pytest.raises(OSError, match=r"No space left on device\); fix that and run again"):
            eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    resumed = eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    assert reused(resumed) == min(write, 4)
    assert_same_numbers(eg.load_sweep(tmp_path), eg.simulate("ring:4", eg.quadratic(), **SMALL))
    assert not any(tmp_path.glob("earlier*"))


LONG = {"rounds": 40, "batch_size": 2, "step_size": 0.05, "step_schedule": "cosine", "threads": 1}


@pytest.mark.parametrize("algorithm", ["dsgd", "adam", "tracking", "choco,random-k=0.5"])
@pytest.mark.parametrize("saves", [1, 5])
def test_a_long_run_goes_on_from_its_checkpoint(tmp_path, monkeypatch, algorithm, saves):
    arguments = "tree:5", eg.logistic(twins.blobs(), partition="iid")
    with monkeypatch.context() as patch:
        fill_disk_at(patch, saves)
        with pytest.raises(OSError, match="No space"):
            eg.simulate(*arguments, algorithm=algorithm, out=tmp_path, checkpoint_seconds=0, **LONG)
    (path,) = tmp_path.glob("checkpoints/*")
    # A mark in the checkpoint shows that the run was not simply done again.
    np.savez(path, **dict(np.load(path)) | {"seconds": [1000.0, 0.0]})
    resumed = eg.simulate(*arguments, algorithm=algorithm, out=tmp_path, **LONG)
    assert resumed.runs[0].training_seconds > 1000
    assert_same_numbers(resumed, eg.simulate(*arguments, algorithm=algorithm, **LONG))


def test_ctrl_c_saves_the_runs_that_are_under_way(tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    settings = {"rounds": 10**9, "step_size": 0.1, "out": tmp_path, "progress": interrupt}
    reached = []
    for _ in range(2):
        with pytest.raises(eg.Interrupted):
            eg.simulate("ring:4", eg.quadratic(), **settings)
        reached += [int(np.load(path)["rounds"]) for path in tmp_path.glob("checkpoints/*")]
    assert 0 < reached[0] < reached[1]


def test_a_wider_grid_reuses_the_runs_that_it_shares(tmp_path):
    eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    arguments = ["star:4", eg.topology("ring:4", name="renamed")], eg.quadratic()
    wider = SMALL | {"seeds": 3, "step_size": [0.1, 0.3]}
    sweep = eg.simulate(*arguments, out=tmp_path, **wider)
    assert reused(sweep) == 2
    assert_same_numbers(sweep, eg.simulate(*arguments, **wider))
    assert len(eg.load_sweep(tmp_path / "earlier-1").runs) == 4


def data(first):
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    x[0, 0] = first
    return x, y


def scaled(factor):
    class Scaled(eg.Algorithm):
        def step(self, x, gradient, state, now):
            return now.mix(now.descend(x, factor * gradient)), state

    return Scaled()


@pytest.mark.parametrize(
    "change",
    [
        {"topologies": eg.topology("ring:4,weights=lazy", name="ring:4")},
        {"problem": eg.logistic(data(0.5))},
        {"problem": eg.ridge(data(0))},
        {"problem": eg.logistic(data(0), l2=0.1)},
        {"problem": eg.logistic(data(0), partition="iid")},
        {"algorithm": scaled(2)},
        {"step_schedule": lambda t: 0.5},
        {"rounds": 31},
        {"batch_size": 2},
        {"weight_decay": 0.1},
        {"dtype": "float64"},
        {"evaluations": 3},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_neither_reuse_nor_overwrite(tmp_path, change):
    settings = SMALL | {"topologies": "ring:4", "problem": eg.logistic(data(0)), "out": tmp_path}
    settings |= {"algorithm": scaled(1), "step_schedule": lambda t: 1}
    first, other = eg.simulate(**settings), eg.simulate(**settings | change)
    assert reused(other) == 0
    assert "moved to" in other.notes[-1]
    assert_same_numbers(eg.load_sweep(tmp_path / "earlier-1"), first)
    assert reused(eg.simulate(**settings | {"algorithm": scaled(1)})) == 4


def test_a_folder_takes_one_sweep_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(ValueError, match="Another simulation"):
        eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)


def test_a_damaged_run_is_named_and_left_alone(tmp_path):
    eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    path = next(tmp_path.glob("runs/*.json"))
    path.write_text("{")
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*delete it"):
        eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    assert path.read_text() == "{"


def stopped_sweep(algorithm, **more):
    x = np.arange(60.0).reshape(20, 3) % 7 / 8
    problem = eg.logistic((x, np.arange(20) % 2), l2=0.25)
    return eg.simulate("ring:4", problem, algorithm=algorithm, seeds=2, **LONG, **more)


@pytest.mark.parametrize("algorithm", ["dsgd", "momentum"])
def test_runs_and_checkpoints_of_version_1_are_taken_up(tmp_path, algorithm):
    shutil.copytree(FIXTURES / "stopped-sweep-v1", tmp_path, dirs_exist_ok=True)
    resumed = stopped_sweep(algorithm, out=tmp_path)
    assert reused(resumed) == 1
    assert resumed.runs[1].training_seconds > 1000
    for run, fresh in zip(resumed.runs, stopped_sweep(algorithm).runs, strict=True):
        assert_allclose(run.curve, fresh.curve, rtol=1e-4)


def test_a_smaller_topology_leaves_the_runs_of_a_larger_one_valid(tmp_path):
    settings = {"problem": eg.logistic(twins.blobs()), "rounds": 100, "step_size": 0.1}
    eg.simulate("ring:40", out=tmp_path, **settings)
    assert reused(eg.simulate(["ring:40", "ring:4"], out=tmp_path, **settings)) == 1


def test_the_results_outlive_the_files_of_their_runs(tmp_path):
    first = eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    shutil.rmtree(tmp_path / "runs")
    again = eg.simulate("ring:4", eg.quadratic(), out=tmp_path, **SMALL)
    assert reused(again) == 4
    assert_same_numbers(again, first)
