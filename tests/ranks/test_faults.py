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


@pytest.mark.parametrize("trial", range(20))
def test_survivors_outlive_a_kill_at_a_random_moment(trial):
    chance = random.Random(trial)
    victim, delay = chance.randrange(4), chance.uniform(0, 0.03)
    gossip = ("ring:4", "hypercube:4", "random-matching:4", "complete:4")[trial % 4]
    algorithm = ("dsgd", "overlap", "momentum", "all-reduce", "dsgd")[trial % 5]

    def work(rank):
        optimizer = start(gossip, 500_000, algorithm=algorithm, survive=True, timeout=20)
        (x,) = optimizer.model
        x.grad = torch.full_like(x, rank * (algorithm != "momentum"))
        stepped(optimizer, 2)
        if rank == victim:
            threading.Timer(delay, stop, [signal.SIGKILL]).start()
            stepped(optimizer, 8)
            time.sleep(60)
        said = stepped(optimizer, 15)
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
    np.testing.assert_allclose([means, lows, highs], means[0], atol=1e-3)
    assert f"without rank {victim}, which closed its connection" in "".join(said)
    assert "split" not in "".join(said)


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


def test_every_survivor_hears_of_a_split_that_none_sees_alone():
    def work(rank):
        optimizer = start("ring:6", survive=True)
        stepped(optimizer, 3)
        if rank in (1, 4):
            stop(signal.SIGKILL)
        return stepped(optimizer, 6)

    found = results(work, 6)
    assert ["split without rank 1, 4" in found[rank] for rank in (0, 2, 3, 5)] == [True] * 4


@pytest.mark.parametrize("hang", [lambda: stop(signal.SIGSTOP), lambda: time.sleep(100)])
def test_survivors_outlive_a_frozen_rank_and_keep_each_other(hang):
    def work(rank):
        optimizer = start("ring:5", survive=True, timeout=2)
        optimizer.model[0].data.fill_(rank)
        stepped(optimizer, 3)
        if rank == 0:
            hang()
        return stepped(optimizer, 60), optimizer.lost, optimizer.model[0][0].item()

    said, lost, values = zip(*results(work, 5, frozen=[0])[1:], strict=True)
    assert lost == ((0,), (), (), (0,))
    assert "without rank 0, which was silent for 2 s" in said[0]
    assert np.ptp(values) < 1e-4


@pytest.mark.parametrize("algorithm", ["dsgd", "all-reduce", "overlap"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_otherwise_an_error_names_the_rank(how, algorithm):
    def work(rank):
        optimizer = start("ring:2", algorithm=algorithm, timeout=1.5)
        stepped(optimizer, 2)
        if rank == 1:
            stop(how)
        stepped(optimizer, 5)

    error = outcomes(work, 2, frozen=[1])[0]
    assert isinstance(error, egt.PeerError)
    assert error.ranks == (1,)
    assert "rank 1 in round" in str(error)


def test_a_rank_at_another_call_ends_in_an_error_even_among_survivors():
    def work(rank):
        optimizer = start("ring:2", survive=True, timeout=30)
        optimizer.peers.timeout = 0.3
        return optimizer.consensus_error() if rank else optimizer.step()

    assert any(isinstance(error, egt.PeerError) for error in outcomes(work, 2))


def test_a_rank_that_never_comes_is_named():
    def work(rank):
        if rank == 1:
            return egt.join()
        egt.join()
        model = torch.nn.Linear(1, 1)
        return egt.GossipOptimizer(model, torch.optim.SGD(model.parameters()), "ring:2", timeout=1)

    assert "waited 1 s for rank 1 in the start-up check" in str(outcomes(work, 2)[0])
