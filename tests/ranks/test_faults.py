"""Ranks that are killed, frozen or missing."""

import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from jobs import outcomes, results
from site_jobs import meet
from sweeps import wait_until

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")


def start(gossip, size=1000, **options):
    egt.join(timeout=60)
    torch.distributed.barrier()
    model = torch.nn.ParameterList([torch.zeros(size)])
    return egt.GossipOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), gossip, **options)


def stop(how):
    os.kill(os.getpid(), how)


def stepped(optimizer, steps):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", egt.PeerWarning)
        for _ in range(steps):
            optimizer.step()
    return " ".join(str(warning.message) for warning in said)


@pytest.mark.parametrize("trial", range(5))
def test_survivors_outlive_a_kill_at_a_random_moment(trial):
    chance = random.Random(trial)
    victim, delay = chance.randrange(4), chance.uniform(0, 0.03)
    gossip = ("ring:4", "hypercube:4", "random-matching:4", "complete:4")[trial % 4]
    algorithm = ("dsgd", "overlap", "momentum", "all-reduce", "dsgd")[trial % 5]

    def work(rank):
        optimizer = start(gossip, 500_000, algorithm=algorithm, survive=True, timeout=20)
        (x,) = optimizer.model
        x.grad = torch.full_like(x, rank * (algorithm != "momentum"))
        said = stepped(optimizer, 2)
        if rank == victim:
            threading.Timer(delay, stop, [signal.SIGKILL]).start()
            stepped(optimizer, 8)
            signal.pause()
        said += stepped(optimizer, 15)
        x.grad.zero_()
        x.data.add_(rank)
        said += stepped(optimizer, 1)
        with warnings.catch_warnings(action="ignore"), optimizer.averaged():
            mean = x[0].item()
        said += stepped(optimizer, 30)
        return mean, x.min().item(), x.max().item(), optimizer.lost, said

    found = results(work, 4)
    assert found.pop(victim) is None
    means, lows, highs, lost, said = zip(*found, strict=True)
    assert set(lost) == {(victim,)}
    assert np.ptp([means, lows, highs], axis=1).max() < 1e-3
    # The last slices of an all-reduce may have reached only some of their owners.
    assert np.ptp([means, lows, highs]) < (0.1 if algorithm == "all-reduce" else 1e-3)
    assert f"without rank {victim}, which closed its connection" in "".join(said)


def test_the_weight_of_a_dead_rank_returns_to_the_diagonal():
    def work(rank):
        optimizer = start("ring:4", survive=True)
        optimizer.step()
        torch.distributed.barrier()
        if rank == 3:
            stop(signal.SIGKILL)
        optimizer.model[0].data.fill_(3**rank)
        stepped(optimizer, 1)
        return optimizer.model[0][0].item()

    path = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
    np.testing.assert_allclose(results(work, 4)[:3], path @ [1, 3, 9], rtol=1e-6)


def test_the_ranks_beside_a_gap_link_up_and_keep_their_mean():
    def work(rank):
        optimizer = start("ring:6", survive=True)
        stepped(optimizer, 3)
        torch.distributed.barrier()
        if rank in (1, 4):
            stop(signal.SIGKILL)
        optimizer.model[0].data.fill_(rank**2)
        with warnings.catch_warnings(action="ignore"):
            while optimizer.consensus_error() > 1e-6:
                stepped(optimizer, 20)
        return optimizer.model[0][0].item()

    found = [value for value in results(work, 6) if value is not None]
    np.testing.assert_allclose(found, [(0 + 4 + 9 + 25) / 4] * 4, atol=1e-3)


def test_survivors_outlive_a_frozen_rank_and_keep_each_other():
    def work(rank):
        optimizer = start("ring:5", survive=True, timeout=2)
        optimizer.model[0].data.fill_(rank)
        said = stepped(optimizer, 3)  # Rank 0 may freeze before its last message has left.
        if rank == 0:
            stop(signal.SIGSTOP)
        said += stepped(optimizer, 80)
        found = said, optimizer.lost, optimizer.model[0][0].item()
        optimizer.close()
        return found

    said, lost, values = zip(*results(work, 5, frozen=[0])[1:], strict=True)
    assert [0 in each for each in lost] == [True, False, False, True]
    assert "without rank 0, which was silent for 1.2 s" in said[0]
    assert "".join(said).count("without") == 2
    assert np.ptp(values) < 1e-4


def test_a_rank_that_wakes_after_the_end_writes_nothing(tmp_path):
    def work(rank):
        def progress(rounds, _):
            if rank == 0 and rounds:
                (tmp_path / "process").write_text(str(os.getpid()))
                stop(signal.SIGSTOP)

        warnings.simplefilter("ignore", egt.PeerWarning)
        options = {"rounds": 50, "out": tmp_path, "survive": True, "timeout": 2}
        egt.train("ring:3", step_size=1, progress=progress, **options)
        written = (tmp_path / "model.pt").read_bytes() if rank == 1 else None
        wait_until(meet(tmp_path, "ended", rank, 2))
        wait_until(lambda: time.time() > (tmp_path / "process").stat().st_mtime + 2)
        os.kill(int((tmp_path / "process").read_text()), signal.SIGCONT)
        return written

    error, written, _ = outcomes(work, 3)
    assert "was frozen, and the others have given it up" in str(error)
    assert (tmp_path / "model.pt").read_bytes() == written


@pytest.mark.parametrize("algorithm", ["dsgd", "dsgd,every=3,outer=local,delay=2", "overlap"])
def test_a_model_that_is_not_finite_is_replaced_and_never_spreads(algorithm):
    def work(rank):
        optimizer = start("ring:3", algorithm=algorithm, survive=True)
        (x,), said = optimizer.model, ""
        while (t := optimizer.rounds) < 12:
            x.grad = torch.full_like(x, float("nan" if (rank, t, said) == (1, 4, "") else 1))
            said += stepped(optimizer, 1)
            assert rank == 1 or x.isfinite().all()
        with optimizer.averaged():
            return said, x.max().item()

    said, means = zip(*results(work, 3), strict=True)
    assert said[0] == said[2] == ""
    assert "takes the model of rank" in said[1]
    assert max(means) < -0.9


@pytest.mark.parametrize("survive", [False, True])
def test_unequal_numbers_of_batches_do_not_hang(survive):
    def work(rank):
        optimizer = start("ring:3", survive=survive, timeout=20)
        (x,) = optimizer.model
        x.grad = torch.ones_like(x)
        for _ in range(2):
            stepped(optimizer, 10 + 2 * rank)
            with optimizer.averaged():
                mean = x[0].item()
        return mean

    np.testing.assert_allclose(results(work, 3), -0.1 * 2 * 12, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["dsgd", "all-reduce", "overlap"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_otherwise_an_error_names_the_rank(how, algorithm):
    def work(rank):
        optimizer = start("ring:2", algorithm=algorithm)
        stepped(optimizer, 2)
        optimizer.peers.timeout = 1.5
        if rank == 1:
            stop(how)
        stepped(optimizer, 5)

    error = outcomes(work, 2, frozen=[1])[0]
    assert isinstance(error, egt.PeerError)
    assert error.ranks == (1,)
    assert "rank 1 in round" in str(error)


def test_a_rank_that_never_comes_is_named():
    def work(rank):
        if rank == 1:
            return egt.join()
        egt.join()
        model = torch.nn.Linear(1, 1)
        return egt.GossipOptimizer(model, torch.optim.SGD(model.parameters()), "ring:2", timeout=1)

    assert "waited 1 s for rank 1 in the start-up check" in str(outcomes(work, 2)[0])
