"""Sites that join, and what ``status`` and the sampler make of a job that changes."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import on_sites, outcomes
from site_jobs import egt, meet, torch
from sweeps import idle, wait_until

import eigengossip as eg
from eigengossip.gossip.repair import weighted_pairs
from eigengossip.runtime.data.lanes import dealt
from eigengossip.runtime.protocol.messages import Record, StatusReport
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.status.job import job_status

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def walker(gossip, site, sites, algorithm="dsgd", **options):
    model = torch.nn.Linear(300, 1, bias=False).double()
    torch.nn.init.ones_(model.weight)
    options = {"survive": True, "same_batches": True, "site": site, "sites": sites} | options
    local = torch.optim.SGD(model.parameters(), 0.1)
    return model, egt.GossipOptimizer(model, local, gossip, algorithm=algorithm, **options)


def step_until(optimizer, done):
    while not done():
        optimizer.step()
        idle()


@pytest.mark.parametrize(
    ("algorithm", "ranks"),
    [
        ("dsgd", [1, 1, 1, 1]),
        ("dsgd,every=4,outer=auto,compress=int4,fragments=2,delay=1", [2, 1, 1, 1]),
        ("all-reduce", [1, 1, 1, 1]),
        ("dsgd,every=50ms", [1, 1, 1, 1]),
    ],
)
def test_an_unlisted_site_joins_and_checkpoints_remember_it(algorithm, ranks, tmp_path):
    def work(site, rank, sites):
        def start():
            n = 4 if site == 3 else 3
            model, optimizer = walker(f"ring:{n}", site, sites[:n], algorithm)
            return model, optimizer, egt.load_checkpoint(tmp_path / str(site), optimizer)

        if site == 3:
            wait_until((tmp_path / "running").exists)
        model, optimizer, _ = start()
        end, joined = tmp_path / "end", optimizer.rounds
        step_until(optimizer, lambda: optimizer.rounds >= 8)
        (tmp_path / "running").touch()
        if site == 3:
            step_until(optimizer, lambda: optimizer.rounds >= joined + 20)
            model.weight.data += 1
            (tmp_path / "next").write_text(str(optimizer.rounds + 80))
            (tmp_path / "next").rename(end)
        step_until(optimizer, lambda: end.exists() and optimizer.rounds >= int(end.read_text()))
        while "ms" in algorithm and optimizer.consensus_error() > 0.01:  # A site may have lagged.
            for _ in range(20):
                optimizer.step(), idle()
        egt.save_checkpoint(tmp_path / str(site), optimizer)
        found = [joined, optimizer.gossip.matrix().toarray(), model.weight.mean().item()]
        with optimizer.averaged():
            optimizer.close()
        if site < 3:  # The old command, with the new site away
            _, optimizer, _ = start()
            found += [optimizer.gossip.n, optimizer.step()]
            optimizer.close(average=True)
        return found

    found = on_sites(work, ranks)
    due = eg.topology("complete:4" if algorithm == "all-reduce" else "ring:4").matrix().toarray()
    assert found[-1][0] >= 8
    for _, matrix, mean, *resumed in found:
        np.testing.assert_allclose(matrix, due)
        # The outer momentum carries on what the fourth site has added.
        assert mean == pytest.approx(1.25, abs=0.02) or ("outer" in algorithm and mean > 1.2)
        assert resumed in ([], [4, None])


def test_a_site_that_does_not_fit_is_told_why_and_the_job_stays_as_it_was(tmp_path):
    def work(site, _, sites):
        if site < 2:
            _, optimizer = walker("ring:2", site, sites[:2], timeout=2)
            (tmp_path / "running").touch()
            step_until(optimizer, lambda: len(list(tmp_path.glob("refused-*"))) == 2)
            return optimizer.gossip.n
        wait_until((tmp_path / "running").exists)
        try:
            if site == 2:
                walker("ring:3", 2, sites[:3], job="another")
            else:
                walker("ring:2", 1, [sites[0], sites[3]], timeout=2)
        finally:
            meet(tmp_path, "refused", site, 2)

    first, second, other, rival = on_sites(work, [1] * 4, outcomes)
    assert first == second == 2
    assert "the job's name is another on site 2" in str(other)
    assert "Another process is site 1 of this job already" in str(rival)


def test_status_tells_of_each_site_and_of_the_gossip_that_is_left(tmp_path):
    def command(*words):
        found = subprocess.run([sys.executable, "-m", "eigengossip", *words], capture_output=True)
        return found.returncode, found.stdout.decode()

    def work(site, _, sites):
        def when(states, finding):
            def asked():
                job = (tmp_path / "running").exists() and eg.status(sites[0], timeout=100)
                paced = job and all(
                    (it.rounds or 0) > 40 for it in job.sites if it.state == "training"
                )
                due = paced and [it.state for it in job.sites] == states
                return due and job.findings[0].startswith(finding) and job

            return wait_until(asked)

        if site == 5:
            whole = when(["training"] * 5, "Site 1 sets the pace")
            (tmp_path / "go").touch()
            rest = when(["training"] * 3 + ["lost", "left"], "Site 3 is lost")
            printed = command("status", sites[1]), command("status", sites[1], "--json")
            (tmp_path / "end").touch()
            return whole, rest, printed
        from eigengossip.runtime import monitor

        # A step takes 0.1 s, most of which all but site 1 wait for.
        mark, waits = monitor._Mark, 0.09 * (site != 1)
        monitor._Mark = lambda _, steps, __: mark(0.1 * steps, steps, waits * steps)
        _, optimizer = walker("ring:5", site, sites[:5], "dsgd,every=2")
        optimizer.log(loss=torch.tensor(2.0 + site), **{"\x1b[31m[red]loss": 1})
        egt.save_checkpoint(tmp_path / "out", optimizer)
        (tmp_path / "running").touch()
        done = (tmp_path / ("go" if site > 2 else "end")).exists
        step_until(optimizer, done)
        if site == 3:
            os._exit(1)
        return optimizer.close()

    *_, (whole, rest, (text, as_json)) = on_sites(work, [1] * 6)
    assert whole.healthy
    assert whole.noise_gain == pytest.approx(eg.analyze("ring:5").noise_gain)
    assert [it.metrics["loss"] for it in whole.sites] == [2, 3, 4, 5, 6]
    assert {(it.learning_rate, it.checkpoint_rounds) for it in whole.sites} == {(0.1, 0)}
    assert [it.steps_per_second for it in whole.sites] == pytest.approx([10] * 5)
    assert [it.sites for it in whole.links] == [(0, 1), (0, 4), (1, 2), (2, 3), (3, 4)]
    assert max(it.drift for it in whole.links) < 1e-12
    line = np.linalg.eigvalsh(np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3)[:-1]
    assert rest.noise_gain == pytest.approx(sum(line**2 / (1 - line**2)) / 3)
    assert (rest.healthy, rest.exact, text[0], as_json[0]) == (False, True, 3, 3)
    assert "\x1b" not in text[1]
    assert "\\x1b[31m[red]loss" in text[1]
    assert [it["state"] for it in json.loads(as_json[1])["sites"]][3:] == ["lost", "left"]


def test_status_of_a_job_that_needs_every_site_measures_drift_and_needs_the_key(tmp_path):
    def work(site, _, sites):
        if site == 2:
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
            job = eg.status(sites[0])
            os.environ["EIGENGOSSIP_KEY"] = "0" * 64
            with pytest.raises(ConnectionError, match="has another key; set EIGENGOSSIP_KEY"):
                eg.status(sites[0])
            with pytest.raises(ConnectionError, match="refuses the connection"):
                eg.status(sites[2])
            (tmp_path / "end").touch()
            return job
        model, optimizer = walker("ring:2", site, sites[:2], "dsgd,every=100", survive=False)
        model.weight.data += site
        optimizer.step()
        optimizer.log(loss=float("nan"))
        meet(tmp_path, "ready", site, 2)
        return wait_until((tmp_path / "end").exists)

    job = on_sites(work, [1] * 3)[2]
    assert [(it.state, it.rounds) for it in job.sites] == [("training", 1)] * 2
    assert job.links[0].drift == pytest.approx(1 / 1.5)
    assert not job.healthy
    assert "logs a loss that is not finite" in job.findings[0]


@pytest.mark.parametrize(
    ("spec", "exact"), [("base:4", True), ("ring:4,steps=2", True), ("random-matching:4", False)]
)
def test_any_gossip_has_a_noise_gain_once_a_site_is_lost(spec, exact):
    gossip = eg.topology(spec)
    roster = Roster.of([""] * 4, sorted(weighted_pairs(gossip)), gossip)
    near = [{sum(it) - k for it in roster.links if k in it} - {3} for k in range(3)]
    records = tuple(
        Record(k, 0, k, k, "", "", links=dict.fromkeys(it, 0.1), paired=frozenset(it), running=True)
        for k, it in enumerate(near)
    )
    job = job_status(StatusReport(0, 0, roster, records, "dsgd", True, False))
    assert (job.exact, job.sites[3].state) == (exact, "absent")
    assert 0 < job.noise_gain < 1
    if "steps" in spec:  # A line of three has the eigenvalues 2/3 and 0.
        assert job.noise_gain == pytest.approx((2 / 3) ** 4 / (1 - (2 / 3) ** 4) / 3)


@given(st.dictionaries(st.integers(0, 99), st.floats(1e-3, 1e3), min_size=1, max_size=12))
def test_each_node_gets_lanes_by_its_weight(weights):
    counts, total = Counter(dealt(weights, 840)), sum(weights.values())
    assert counts.keys() == weights.keys()
    assert all(abs(counts[k] - 840 * it / total) <= len(weights) for k, it in weights.items())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(240))


@pytest.mark.parametrize("survive", [False, True])
def test_the_shares_of_sites_and_ranks_make_up_each_epoch_and_resume(survive, tmp_path):
    def work(site, rank, sites):
        found = []
        for steps in 7, 13:
            _, optimizer = walker("ring:3", site, sites, survive=survive)
            egt.load_checkpoint(tmp_path, optimizer)
            data = torch.arange(240), Stream()
            loaders = [egt.GossipSampler(it, optimizer, [4, 4, 12][site]).loader() for it in data]
            for batches in islice(zip(*loaders, strict=True), steps):
                found.append(torch.stack(batches).numpy())
                optimizer.step()
            egt.save_checkpoint(tmp_path, optimizer)
            optimizer.close(average=True)
        return found

    steps = [np.hstack(it) for it in zip(*on_sites(work, [2, 1, 1]), strict=True)]
    epochs = np.hstack(steps[:10]), np.hstack(steps[10:])
    assert all((np.sort(it) == np.arange(240)).all() for it in epochs)
    assert not (epochs[0][0] == epochs[1][0]).all()
    assert (np.sort(steps[0][1]) == np.arange(24)).all()


@pytest.mark.parametrize("streamed", [False, True])
def test_little_is_repeated_or_lost_as_sites_go_return_and_join(streamed, tmp_path):
    def work(site, _, sites):
        n, seen, end = max(3, site + 1), [], tmp_path / "end"
        data = iter(range(10**6)) if streamed else range(10**6)

        def train(done):
            _, optimizer = walker(f"ring:{n}", site, sites[:n], "dsgd,every=5")
            for batch in egt.GossipSampler(data, optimizer, 4, shuffle=False):
                seen.append((optimizer.rounds, batch))
                optimizer.step(), idle()
                (tmp_path / str(optimizer.rounds)).touch()
                if len(seen) == 1 and site == 3:
                    (tmp_path / "next").write_text(str(optimizer.rounds + 240))
                    (tmp_path / "next").rename(end)
                if len(seen) == 60:
                    (tmp_path / f"far-{site}").touch()
                if done(optimizer.rounds):
                    break
            optimizer.close()

        if site == 2:
            train(lambda rounds: rounds >= 40)
            data = iter(range(10**6)) if streamed else data
        if site >= 2:
            wait_until((tmp_path / str(80 * (site - 1))).exists)
        wait_until(lambda: site < 3 or (tmp_path / "far-2").exists())
        train(lambda rounds: end.exists() and rounds >= int(end.read_text()))
        return seen

    found = on_sites(work, [1] * 4)
    counts = Counter(k for seen in found for _, batch in seen for k in batch)
    assert min(map(len, found)) > 50
    assert counts.total() - len(counts) < 0.02 * counts.total()
    front = min(seen[-1][1][0] for seen in found)
    assert sum(k in counts for k in range(front)) > 0.95 * front
