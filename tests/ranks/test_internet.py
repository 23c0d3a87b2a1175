"""Sites behind NATs, relays that die, and strangers."""

import os
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path

import nat
import numpy as np
import psutil
import pytest
from jobs import FSDP, free_port, on_sites
from numpy.testing import assert_allclose
from site_jobs import ROUNDS, advance, built, flat, simulated
from sweeps import idle, wait_until

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")


def listening(process=None):
    found = (process or psutil.Process()).net_connections("tcp")
    return {it.laddr for it in found if it.status == "LISTEN"}


@pytest.mark.parametrize("survive", [False, True])
def test_sites_that_only_dial_out_follow_the_simulator_and_listen_nowhere(survive):
    case = "ring:3", "dsgd,every=2,outer=auto,fragments=2,delay=1"

    def work(site, _, sites):
        model, optimizer = built(
            "plain", *case, site=site, sites=["-", sites[1], "-"], survive=survive
        )
        x, ports = advance(model, optimizer, site, ROUNDS), len(listening())
        with optimizer.averaged():
            mean = flat(model)
        optimizer.close()
        return x, mean, ports

    xs, means, ports = zip(*on_sites(work, [1] * 3), strict=True)
    due = simulated(*case)[1]
    assert_allclose([xs, means], [due, [due.mean(0)] * 3], 0, 1e-10)
    assert ports == (0, 1, 0)


def test_two_that_only_dial_out_go_on_through_another_relay_and_one_returns_elsewhere(tmp_path):
    moved = f"127.0.0.2:{free_port()}"

    def work(index, _, sites):
        warnings.simplefilter("ignore", egt.PeerWarning)
        site, sites = index % 4, [*sites[:2], "-", "-"]
        if index == 4:
            wait_until((tmp_path / "rerouted").exists)
            sites[dead := int((tmp_path / "kill").read_text())] = moved
            site = dead
        _, optimizer = built("plain", "ring:4", site=site, sites=sites, survive=True)
        state, relays, first = optimizer.peers.network.protocol.state, [], optimizer.rounds
        while not (tmp_path / "done").exists():
            idle()
            optimizer.step()
            link = state.neighbours.get(3)
            if site == 2 and link and link.paired and link.relay not in relays:
                relays.append(link.relay)
                (tmp_path / "next").write_text(str(link.relay))
                (tmp_path / "next").replace(tmp_path / ("rerouted" if relays[1:] else "kill"))
            if (
                index < 4
                and (tmp_path / "kill").exists()
                and (tmp_path / "kill").read_text() == str(site)
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            if index == 4 and {1 - site, 3 - site} <= state.paired.keys():
                (tmp_path / "done").touch()
        optimizer.close()
        return relays, first

    found = on_sites(work, [1] * 5)
    assert sorted(found[2][0]) == [0, 1]
    assert found[4][1] > 0


@pytest.mark.parametrize(
    ("kinds", "ranks"), [(["plain"] * 3, [1] * 3), (["ddp", FSDP, "plain"], [2, 2, 1])]
)
def test_a_site_that_runs_out_of_batches_gossips_on(kinds, ranks):
    def work(site, _, sites):
        model, optimizer = built(kinds[site], site=site, sites=sites)
        if site == 1:  # as Accelerate does
            optimizer.load_state_dict(optimizer.state_dict())
        for _ in range(2):
            for _ in range(2 * site):
                model(torch.ones(300, dtype=torch.float64)).backward()
                optimizer.step(), optimizer.zero_grad()
            with optimizer.averaged():
                mean = flat(model)[0]
        optimizer.close()
        return optimizer.rounds, mean

    assert_allclose(on_sites(work, ranks), [(8, -0.1 * 2 * 2)] * sum(ranks))


def trained(site, sites, rounds, folder=None, lr=0.1, **options):
    warnings.simplefilter("ignore", egt.PeerWarning)
    model = torch.nn.ParameterList([torch.zeros(1)])
    optimizer = egt.GossipOptimizer(
        model, torch.optim.SGD(model.parameters(), lr), "ring:2", site=site, sites=sites, **options
    )
    with optimizer.peers.closing_on_error():
        if folder:
            egt.load_checkpoint(folder, optimizer)
        while rounds(optimizer):
            model[0].grad = torch.ones(1)
            idle()
            optimizer.step()
        if folder:
            egt.save_checkpoint(folder, optimizer)
    optimizer.close()
    return model[0].item() / optimizer.rounds


def test_the_checkpoint_of_an_earlier_run_at_the_same_addresses_is_refused(tmp_path):
    def work(site, _, sites):
        def confirmed(optimizer):
            return optimizer.peers.version.term > 3 or optimizer.lost

        trained(site, sites, lambda it: not confirmed(it), tmp_path / "old", survive=True)
        (tmp_path / f"ended-{site}").touch()
        wait_until(lambda: len(list(tmp_path.glob("ended-*"))) == 2)
        if site == 0:
            return trained(0, sites, lambda _: not (tmp_path / "done").exists(), survive=True)
        trained(1, sites, lambda it: not confirmed(it), survive=True)
        with pytest.raises(ValueError, match="saved state is of another job"):
            trained(1, sites, lambda _: False, tmp_path / "old", survive=True)
        return (tmp_path / "done").touch()

    assert on_sites(work, [1, 1])[0] == pytest.approx(-0.1, rel=0.01)


def test_sites_in_step_refuse_checkpoints_of_two_runs_and_a_job_of_another_name(tmp_path):
    def work(site, _, sites):
        for run in "01":
            trained(site, sites, lambda it: it.rounds < 3, tmp_path / run, job="a")
        with pytest.raises((ValueError, egt.PeerError)) as mixed:
            trained(site, sites, lambda it: it.rounds < 6, tmp_path / str(site), job="a")
        with pytest.raises(ValueError, match="the job's name is b now, but a in the saved state"):
            trained(site, sites, lambda it: it.rounds < 6, tmp_path / "0", job="b")
        with pytest.raises(ValueError, match=f"the job's name is {site} on site {site}, but"):
            trained(site, sites, lambda it: False, job=str(site))
        return str(mixed.value)

    assert "has resumed another job" in " ".join(on_sites(work, [1, 1]))
    for path in tmp_path.rglob("*.pt"):
        assert os.environ["EIGENGOSSIP_KEY"].encode() not in path.read_bytes()


def test_the_next_run_of_a_loop_waits_for_a_site_that_is_still_in_the_last(tmp_path):
    def work(index, _, sites):
        site, sites, options = index % 2, sites[:2], {"survive": True}
        if index == 2:  # A process of its own knows nothing of the run before it.
            wait_until((tmp_path / "ended").exists)
            return trained(0, sites, lambda it: it.rounds < 5, lr=0.001, **options)

        def goes_on(optimizer):
            told = optimizer.peers.network.protocol.state.reported
            return not any("started with lr=0.1, not lr=0.001" in it for it in told)

        trained(site, sites, goes_on if site else lambda it: it.rounds < 5, **options)
        (tmp_path / "ended").touch()
        return site and trained(1, sites, lambda it: it.rounds < 5, lr=0.001, **options)

    assert_allclose(on_sites(work, [1] * 3)[1:], -0.001, rtol=1e-5)


def test_sites_by_the_clock_outlast_a_relay_that_leaves_and_may_meet_in_different_calls(tmp_path):
    def work(site, _, sites):
        model = torch.nn.BatchNorm1d(1)
        optimizer = egt.GossipOptimizer(
            *(model, torch.optim.SGD(model.parameters()), "ring:4"),
            algorithm="dsgd,every=20ms",
            site=site,
            sites=[*sites[:2], "-", "-"],
        )
        state, relays = optimizer.peers.network.protocol.state, set()
        model.running_mean.fill_(site)
        while not (tmp_path / "rerouted").exists():
            idle(), optimizer.step()
            if site == 2 and (link := state.paired.get(3)):
                relays.add(link.relay)
                (tmp_path / ("rerouted" if len(relays) > 1 else str(link.relay))).touch()
            if (tmp_path / str(site)).exists():
                return optimizer.close()
        if site == 3:
            return optimizer.consensus_error()
        with optimizer.averaged():
            return model.running_mean.item()

    *relays, mean, error = on_sites(work, [1] * 4)
    assert relays in ([None, mean], [mean, None])
    assert (mean, error) == pytest.approx(((5 + relays.index(mean)) / 3, 0))


def test_a_dataloaders_workers_do_no_harm():
    def work(site, _, sites):
        model, optimizer = built("plain", "line:2", site=site, sites=sites)
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        for _ in range(3):
            for _ in torch.utils.data.DataLoader(range(4), **options):
                model(torch.full((300,), 2.0 * site, dtype=torch.float64)).backward()
                optimizer.step(), optimizer.zero_grad()
                assert not any(map(listening, psutil.Process().children()))
        optimizer.close()
        return flat(model)

    assert_allclose(on_sites(work, [1, 1]), -1.2)


RANK = """
import os, signal, sys, psutil, torch.distributed as dist
dist.init_process_group("gloo")
both = psutil.Process(), psutil.Process().parent()
hosts = {it.laddr.ip for own in both for it in own.net_connections("tcp") if it.status == "LISTEN"}
os.write(1, f"{dist.get_rank()} {sys.argv[1]} {' '.join(hosts)}\\n".encode())  # in one piece
dist.barrier()
os._exit(3) if dist.get_rank() else signal.pause()
"""


def test_launch_listens_on_loopback_alone_and_stops_all_ranks_when_one_fails(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, "-m", "eigengossip", "launch", "--ranks", "2", script, "--own"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert sorted(done.stdout.splitlines()) == ["0 --own 127.0.0.1", "1 --own 127.0.0.1"]
    assert done.returncode == 3


SCRIPT = """
import torch
from eigengossip.torch import GossipOptimizer
model = torch.nn.Linear(100, 100)
optimizer = GossipOptimizer(model, torch.optim.AdamW(model.parameters()), "plan/plan.json")
# The period follows from what the probe has measured, which is slow on a busy machine.
for _ in range(200 + optimizer.algorithm.timing.every * optimizer.gossip.local_steps):
    model(torch.randn(100)).sum().backward(), optimizer.step()
assert optimizer.bytes_sent > 0
optimizer.close()
"""


@pytest.mark.skipif(not nat.possible(), reason="NATs need root, iproute2 and nftables")
def test_the_manuals_commands_run_behind_nats_through_a_kill(tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/connect-sites.md").read_text("utf-8")
    lines = [
        line
        for line in page.replace("\\\n", "").splitlines()
        if line.startswith(("export", "eigen"))
    ]
    export, probe, plan, train = (
        next(line for line in lines if words in line)
        for words in ("SITES=", "eigengossip probe", "eigengossip plan", "eigengossip train")
    )
    own = ["", next(line for line in lines if "LISTEN=" in line), "", ""]
    train = train.replace("--rounds 2000", "--rounds 400 --checkpoint-rounds 20")

    with nat.sites() as names, ExitStack() as stack:

        def run(site, command, prepared=True):
            (folder := tmp_path / str(site)).mkdir(exist_ok=True)
            setting = f"{own[site]}\nexport EIGENGOSSIP_SITE={site}" * prepared
            script = f"{export}\n{setting}\nexec {command}"
            log = stack.enter_context((folder / "log").open("a"))
            path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            process = subprocess.Popen(
                ["ip", "netns", "exec", names[site], "bash", "-ec", script],
                cwd=folder,
                env=os.environ | path,
                stdout=log,
                stderr=log,
            )
            stack.callback(process.kill)
            return process

        def all_succeed(processes):
            ends = [process.wait(400) for process in processes]
            assert not any(ends), [it.read_text() for it in sorted(tmp_path.glob("*/log"))]

        all_succeed([run(site, f"{probe} --seconds 0.02") for site in range(4)])
        all_succeed([run(0, plan)])
        printed = (tmp_path / "0" / "log").read_text()
        commands = [
            it.strip() for it in printed.splitlines() if it.startswith("  ") and "#" not in it
        ]
        assert commands[-5] == export
        for site in range(1, 4):
            shutil.copytree(tmp_path / "0" / "plan", tmp_path / str(site) / "plan")
        for site in range(4):
            (tmp_path / str(site) / "train.py").write_text(SCRIPT)
        all_succeed([run(site, f"env {commands[site - 4]}", prepared=False) for site in range(4)])
        sites = [run(site, train) for site in range(4)]
        wait_until(lambda: list(tmp_path.glob("2/run/checkpoints/*/*/*.pt")))
        sites[2].kill()
        others = [sites[site] for site in (0, 1, 3)]
        sites[2] = run(2, train)
        all_succeed([*others, sites[2]])
    models = [torch.load(tmp_path / str(site) / "run" / "model.pt") for site in range(4)]
    for model in models[1:]:
        torch.testing.assert_close(model, models[0], rtol=0, atol=0)
    losses = np.genfromtxt(tmp_path / "0/run/curve.csv", delimiter=",", names=True)["test_loss"]
    assert losses[-1] < 0.6 * losses[0]
