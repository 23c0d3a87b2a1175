"""What earlier releases stored is reused, resumed, and ends as it would have under them."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import stored
import stored_sites
from jobs import FSDP, results
from numpy.testing import assert_allclose, assert_equal

import eigengossip as eg

pytest.importorskip("torch")

NAMES = {1: [*stored.NAMES, "own"], 2: stored.PARTS}


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / "fixtures" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(scope="module", params=NAMES)
def release(request, tmp_path_factory):
    """The unpacked archive of a version, and the algorithms in it."""
    folder = tmp_path_factory.mktemp("stored")
    unpack(f"stored-v{request.param}", folder)
    # The key of a user's own algorithm covers its bytecode, which each Python compiles anew.
    same_python = sys.version_info[:2] == (3, 11)
    return folder, [name for name in NAMES[request.param] if name != "own" or same_python]


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_finished_runs_are_reused(release, engine):
    folder, names = release
    for name in names:
        out = folder / "finished" / engine / name
        (before,), (after,) = eg.load_sweep(out).runs, stored.simulate(engine, name, out=out).runs
        gains = {key: it for key, it in vars(after).items() if "algorithm_noise_gain" in key}
        assert_equal(vars(after), vars(before) | gains | {"outer": after.outer}, name)  # filled in
        assert not (out / "earlier-1").exists()


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_half_finished_runs_resume(release, engine):
    folder, names = release
    for name in names:
        out = folder / "stopped" / engine / name
        (path,) = out.glob("checkpoints/*.npz")
        arrays = dict(np.load(path))
        assert 0 < arrays["rounds"] < stored.ROUNDS
        np.savez(path, **arrays | {"seconds": [1000.0, 0.0]})  # A fresh start would forget this.
        (run,) = stored.simulate(engine, name, out=out).runs
        (due,) = eg.load_sweep(folder / "finished" / engine / name).runs
        assert run.training_seconds > 1000, name
        assert (run.algorithm, run.trained_on) == (due.algorithm, due.trained_on)
        assert_allclose(run.curve, due.curve, 0, 1e-12, err_msg=name)
        assert run.bytes_per_round == pytest.approx(due.bytes_per_round), name


def test_the_checkpoints_of_ranks_resume(release):
    folder, names = release

    def resume(rank, name):
        import stored

        from eigengossip.torch import GossipOptimizer

        first, ending = stored.own_loop(rank, name, folder / "loop" / name, stored.ROUNDS)
        with stored.interrupt_after(stored.ROUNDS - stored.STOP + 1, GossipOptimizer, "step"):
            return first, ending, stored.train(name, folder / "train" / name).curve

    found = results(lambda rank: {name: resume(rank, name) for name in names}, 3)
    for ours, due in zip(found, json.loads((folder / "endings.json").read_text()), strict=True):
        for name, (first, ending, curve) in ours.items():
            assert first == stored.STOP
            assert_allclose(ending, due[name]["loop"], 0, 1e-12, err_msg=name)
            assert_allclose(curve, due[name]["train"], 0, 1e-12, err_msg=name)


@pytest.mark.skipif(FSDP != "fsdp", reason="this PyTorch has no FSDP2 on a CPU")
@pytest.mark.parametrize("kinds", stored_sites.KINDS)
@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_the_checkpoints_of_sites_resume(version, kinds, tmp_path):
    unpack(f"sites-v{version}", tmp_path)
    found = stored_sites.resumed(tmp_path, kinds, stored_sites.ROUNDS)
    endings = json.loads((tmp_path / "endings.json").read_text())[kinds]
    for rank, due in zip(found, endings, strict=True):
        for case, (first, ending), (_, theirs) in zip(stored_sites.CASES, rank, due, strict=True):
            assert first == stored_sites.STOP
            assert_allclose(ending, theirs, 0, 1e-12, err_msg=str(case))
