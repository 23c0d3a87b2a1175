"""Sites that come, go and lag."""

import os
import signal
import warnings
from functools import partial
from unittest.mock import MagicMock

import chaos
import numpy as np
import pytest
from jobs import FSDP, free_port, in_chunks_of, on_sites, outcomes
from numpy.testing import assert_allclose
from site_jobs import ROUNDS, advance, built, flat, meet, set_clock, simulated
from sweeps import idle, wait_until

from eigengossip.simulation.faults.settings import Faults

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")

CASES = [
    *(("line:3", "dsgd"), ("base:3", "overlap-bfloat16"), ("random-matching:3", "momentum")),
    *(("line:3", "all-reduce"), ("line:3,steps=2", "dsgd"), ("isolated:3", "dsgd")),
    ("line:3", "dsgd,every=2,outer=auto,compress=int4,fragments=2,delay=1"),
    ("base:3", "dsgd,outer=auto,compress=top-k:0.2"),
]
OUTER = "dsgd,every=2,outer=local,outer-momentum=0.5,delay=1"


def surviving(site, sites, kind="plain", gossip="line:3", algorithm=OUTER, **options):
    warnings.simplefilter("ignore", egt.PeerWarning)
    return built(kind, gossip, algorithm, site=site, sites=sites, survive=True, **options)


def drift(model, optimizer, gradient=1.0):
    """Take a step along a constant gradient, and return the first parameter."""
    model(torch.full((300,), gradient, dtype=torch.float64)).backward()
    idle()
    optimizer.step()
    optimizer.zero_grad()
    return flat(model)[0]


@pytest.mark.parametrize(
    ("kinds", "ranks", "cases"),
    [(["plain"] * 3, [1, 1, 1], CASES), (["plain", "ddp", FSDP], [1, 2, 2], CASES[::6])],
    ids=["processes", "jobs"],
)
def test_undisturbed_sites_follow_the_simulator(kinds, ranks, cases):
    def work(site, rank, sites):
        found = []
        for case in cases:
            model, optimizer = surviving(site, sites, kinds[site], *case)
            x = advance(model, optimizer, site, ROUNDS)
            with optimizer.averaged():
                found.append((site, x, flat(model), optimizer.bytes_sent))
            optimizer.close()
        return found

    for case, *found in zip(cases, *on_sites(work, ranks), strict=True):
        size, due = simulated(*case, faults=Faults(uptime=1e12))
        for site, x, mean, _ in found:
            assert_allclose([x, mean], [due[site], due.mean(0)], 0, 1e-9, err_msg=str(case))
        assert sum(each[-1] for each in found) == pytest.approx(3 * size, rel=0.01), case


@pytest.mark.parametrize(("kind", "ranks"), [("plain", 1), ("ddp", 2), (FSDP, 2)])
def test_a_late_site_takes_the_model_the_outer_state_and_the_round(kind, ranks, tmp_path):
    """On a constant gradient all sites move alike, so the late one must equal the others."""

    def work(site, rank, sites):
        wait_until(lambda: site or (tmp_path / "running").exists())
        model, optimizer = surviving(site, sites, "plain" if site else kind, min_sites=2)
        first, path = optimizer.rounds, {}
        while not (tmp_path / "done").exists() or (ranks > 1 and not site):
            x = drift(model, optimizer)
            path[optimizer.rounds] = x
            if len(path) == 30 and site < 2:
                (tmp_path / ("running" if site else "done")).touch()
                if not site:
                    break
        optimizer.close()
        return first, path

    (first, late), *_, (_, early) = on_sites(work, [ranks, 1, 1])
    assert first >= 30
    last = max(late.keys() & early.keys())
    assert late[last] - late[last - 10] == pytest.approx(early[last] - early[last - 10], rel=0.1)
    assert late[last] == pytest.approx(early[last], abs=0.5)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_a_restarted_site_brings_in_no_stale_model(how, tmp_path):
    def work(index, _, sites):
        site = index % 3
        wait_until(lambda: index < 3 or (tmp_path / "far").exists())
        model, optimizer = surviving(site, sites[:3], algorithm="dsgd")
        resumed, path = egt.load_checkpoint(tmp_path / str(site), optimizer), []
        while not (tmp_path / "done").exists():
            path.append(drift(model, optimizer))
            if (index, optimizer.rounds) == (0, 5):
                egt.save_checkpoint(tmp_path / "0", optimizer)
            if (index, optimizer.rounds) == (0, 8):
                os.kill(os.getpid(), how)
            if (index, len(path)) in ((1, 100), (3, 20)):
                (tmp_path / ("done" if index == 3 else "far")).touch()
        optimizer.close()
        return resumed, path

    gone, (_, path), _, (resumed, late) = on_sites(work, [1] * 4, outcomes)
    assert gone is None if how == signal.SIGKILL else gone.code == 143
    saved = max(it.name for it in tmp_path.glob("0/*/*/*.pt"))
    assert saved == ("round-5.pt" if how == signal.SIGKILL else "round-8.pt")
    assert resumed >= 100
    assert late[0] < -9.9
    assert np.diff(path).max() < 1  # The checkpoint would have moved it by 3.


def test_a_lone_site_gives_way_to_a_majority_with_less_work_and_saves_its_model_first(tmp_path):
    def work(site, _, sites):
        from eigengossip.runtime.protocol import membership

        membership.GRACE = 0.5
        chaos.silence_links(lambda other: 0 in (site, other) and (tmp_path / "cut").exists())
        model, optimizer = surviving(site, sites, algorithm="dsgd", timeout=2)
        egt.load_checkpoint(tmp_path / str(site), optimizer)

        def apart(protocol):
            present = protocol.state.directory.view.present
            return len(present) < 3 and not protocol.membership.just_lost()

        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", egt.PeerWarning)
            while not (tmp_path / "done").exists():
                work = optimizer.peers.version.work
                gradient = 1.0 if site else -1.0 * bool(optimizer.lost)
                x = drift(model, optimizer, gradient)
                if site == 1 and optimizer.rounds == 5:
                    (tmp_path / "cut").touch()
                far = (x < -9 if site else x > 20) and optimizer.peers.ask(apart)
                if far and not site:
                    optimizer.peers.ask(lambda it: it.membership.set_version(work=10**9))
                if far and meet(tmp_path, "far", site, 3)():
                    (tmp_path / "cut").unlink(missing_ok=True)
                if not site and "takes" in "".join(str(it.message) for it in said):
                    assert work > 2 * optimizer.peers.version.work
                    (tmp_path / "done").touch()
        optimizer.close()
        if not site:
            model, optimizer = surviving(0, sites[:1], gossip="isolated:1", algorithm="dsgd")
            egt.load_checkpoint(tmp_path / "0" / "given-up", optimizer)
            assert flat(model)[0] > 20
        return x, " ".join(str(it.message) for it in said)

    (alone, told), (one, other), (two, _) = on_sites(work, [1] * 3)
    assert "is not a majority's" in told
    assert "takes" not in other
    assert max(alone, one, two) < -7
    assert [path.parts[-2] for path in tmp_path.glob("*/given-up")] == ["0"]


def test_by_speed_data_count_in_proportion_to_their_steps(tmp_path):
    """With losses (x - c)^2 / 2, the sites settle at the mean of c, weighted by their steps."""

    def work(site, _, sites):
        options = {"site": site, "sites": sites, "by_speed": True}
        model, optimizer = built("plain", "ring:3", "dsgd,every=50ms", **options)
        optimizer.param_groups[0]["lr"], x, steps, sums = 0.004, 0.0, 0, np.zeros(2)
        set_clock(lambda: 0.051 * period)
        for period in range(50):
            wait_until(meet(tmp_path, period, site, 3))
            for _ in range(1 if site == 2 else 12):
                sums += 1, x - site
                x, steps = drift(model, optimizer, x - site), steps + 1
        with optimizer.averaged():
            mean = flat(model)[0]
        optimizer.close()
        return steps, mean, sums[1]

    steps, means, gradients = np.array(on_sites(work, [1] * 3)).T
    assert_allclose(means, -0.004 * gradients.sum() / 3, rtol=0.03)
    approach = 1 - np.exp(-0.004 * steps.mean())
    assert_allclose(means, approach * np.average([0, 1, 2], weights=steps), rtol=0.15)


@pytest.mark.parametrize("seed", [3, 4])
def test_a_job_outlives_chaos(seed, tmp_path):
    losses, faults = chaos.run(chaos.Case(seed, tmp_path, 5))
    assert len(faults) > 2
    assert_allclose(losses, chaos.least_loss(), rtol=0.02)


def test_a_site_of_another_job_is_refused_and_the_right_one_still_joins(tmp_path):
    def work(site, _, sites):
        if site:
            wait_until((tmp_path / "running").exists)
            with pytest.raises(ValueError, match="the seed is 1 on site 1, but 0 on site 0"):
                surviving(site, sites, gossip="line:2", seed=1)
        model, optimizer = surviving(site, sites, gossip="line:2", min_sites=1)
        first = optimizer.rounds
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", egt.PeerWarning)
            while not (tmp_path / "done").exists():
                drift(model, optimizer)
                (tmp_path / ("done" if site else "running")).touch()
        optimizer.close()
        return first, " ".join(str(it.message) for it in said)

    (_, said), (joined, _) = on_sites(work, [1, 1])
    assert said.count("has refused a site") == 1
    assert joined > 0


class Position:
    """Stands for a data loader that can resume."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


@pytest.mark.parametrize("algorithm", ["dsgd", "dsgd,every=1min"])
def test_in_a_shared_folder_only_the_model_is_taken_from_another_site(algorithm, tmp_path):
    """By the clock, the two also save the same round at different times."""

    def work(site, _, sites):
        model, optimizer = surviving(site, sites, gossip="line:2", algorithm=algorithm)
        for _ in range(5 if site or "every" in algorithm else 40):
            x = drift(model, optimizer, site + 1.0)
        if "every" in algorithm and not site:
            optimizer.peers.ask(lambda it: it.membership.set_version(work=1000))
            optimizer.peers.stepped(5, None)
        egt.save_checkpoint(tmp_path, optimizer, loader=Position(site))
        optimizer.close()
        wait_until(lambda: len(list(tmp_path.glob("*/*/*.pt"))) == 2)
        model, optimizer = surviving(site, sites_after, gossip="line:2", algorithm=algorithm)
        egt.load_checkpoint(tmp_path, optimizer, loader=(loader := Position(None)))
        return x, flat(model)[0], loader.value

    sites_after = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    ended, resumed, positions = zip(*on_sites(work, [1, 1]), strict=True)
    assert resumed == (ended[0], ended[0]) != ended
    assert positions == (0, 1)


@pytest.mark.parametrize("chunk", [64, 300])
def test_by_the_clock_a_slow_site_exchanges_every_fragment_and_no_count_goes_back(chunk, tmp_path):
    def work(site, _, sites):
        in_chunks_of(chunk)
        algorithm = "dsgd,every=0.1s,fragments=2"
        model, optimizer = surviving(site, sites, gossip="line:2", algorithm=algorithm)
        state, counts = optimizer.peers.network.protocol.state, [0]
        set_clock(lambda: 0.003 * len(counts))
        drift(model, optimizer, 0.0)
        while not (tmp_path / "done").exists():
            due, other = state.heartbeat.turns + 2, state.neighbours.get(1)
            while other and other.heartbeat.turns < due and other.paired and other.heartbeat.finite:
                idle()  # So site 0 skips one turn each time.
            if site and len(counts) == 100:
                next(model.parameters()).data.fill_(float("nan"))
            for parameter in model.parameters() if site and len(counts) == 150 else ():
                parameter.data.fill_(1)
            drift(model, optimizer, 0.0)
            counts.append(optimizer.rounds)
            if np.abs(flat(model) - 0.5).max() < 0.05:
                (tmp_path / f"mixed-{site}").touch()
            if site and len(counts) >= 700 and len(list(tmp_path.glob("mixed-*"))) == 2:
                (tmp_path / "done").touch()
        optimizer.close()
        return counts, flat(model)

    (_, slow), (quick, x) = on_sites(work, [1, 1])
    assert_allclose(slow, x, atol=0.2)
    assert np.diff(quick).min() >= 0


def test_by_the_clock_a_late_answer_is_part_of_the_next_message():
    """A site at 0 meets one at 1, and hears of it only as the next exchange starts."""
    from eigengossip.runtime.sites.links import LinkMixer
    from eigengossip.runtime.sites.tensors import payload_of

    def answer(value):
        return [(1, 0, 0, 0.5, payload_of([torch.full((1, 2), value)]))], [], [0]

    slot, exchange = MagicMock(fragment=0, message=0, chunk=0, transfers=0), MagicMock()
    exchange.packed.side_effect = lambda message: [message]
    slot.gateway.begin.return_value = {1: 0}, [0, 1]
    slot.gateway.collect.side_effect = [([], [0], [0]), answer(1.0), answer(0.5)]
    links, x = LinkMixer(exchange, None, 1.0, MagicMock()), torch.zeros(1, 2)
    assert links.start(slot, x)() == []
    slot.transfers = 0
    assert sum(weight * pull for weight, pull in links.start(slot, x)()).tolist() == [[0.5, 0.5]]


def test_buffers_that_are_not_finite_are_replaced_before_they_are_saved_or_averaged(tmp_path):
    def work(site, _, sites):
        warnings.simplefilter("ignore", egt.PeerWarning)
        model = torch.nn.BatchNorm1d(2)
        model.register_buffer("mask", torch.tensor([-np.inf]))
        local = torch.optim.SGD(model.parameters())
        optimizer = egt.GossipOptimizer(
            model, local, "line:2", site=site, sites=sites, survive=True
        )
        model(torch.ones(2, 2))
        optimizer.step()
        if site:
            model(torch.full((2, 2), np.nan))
        egt.save_checkpoint(tmp_path, optimizer)
        with optimizer.averaged():
            return model.running_mean.tolist()

    assert_allclose(on_sites(work, [1, 1]), 0.1)
    (saved,) = tmp_path.glob("site-1/*/*.pt")
    assert_allclose(torch.load(saved)["optimizer"]["gossip"]["model"]["running_mean"], 0.1)


@pytest.mark.parametrize("spoiled", [0, 1])
def test_those_that_wait_for_the_mean_wait_on_for_a_site_that_takes_a_model(spoiled, tmp_path):
    def work(site, _, sites):
        model, optimizer = surviving(site, sites, algorithm="dsgd")
        drift(model, optimizer, gradient=site**2)
        if site == spoiled:
            records = optimizer.peers.network.protocol.state.directory.records
            wait_until(lambda: sum(it.waits for it in [*records.values()]) == 2)
            next(model.parameters()).data.fill_(np.nan)
            egt.save_checkpoint(tmp_path, optimizer)
        own = flat(model)[0]
        with optimizer.averaged():
            return own, flat(model)[0]

    own, means = np.transpose(on_sites(work, [1, 1, 1]))
    assert np.ptp(own) > 1e-3
    assert_allclose(means, own.mean())


def test_a_dead_site_is_noticed_though_its_forks_live_on(tmp_path):
    def work(site, _, sites):
        model, optimizer = surviving(site, sites, gossip="line:2", algorithm="dsgd")
        drift(model, optimizer)
        (tmp_path / f"stepped-{site}").touch()
        wait_until((tmp_path / "stepped-0").exists)
        if site and not os.fork():
            try:
                wait_until((tmp_path / "noticed").exists)
            finally:
                os._exit(0)
        if site:
            os._exit(1)
        with pytest.warns(egt.PeerWarning, match="which closed its connection"):
            drift(model, optimizer), drift(model, optimizer)
        (tmp_path / "noticed").touch()
        return optimizer.lost

    assert on_sites(work, [1, 1], partial(outcomes, frozen=[1]))[0] == (1,)
