"""Sites of any number of ranks, against the simulator, and what they say when they cannot meet."""

import os
import signal
import warnings
from contextlib import redirect_stderr

import numpy as np
import psutil
import pytest
from jobs import FSDP, on_sites, outcomes, results
from numpy.testing import assert_allclose
from site_jobs import ROUNDS, advance, built, flat, meet, simulated, task
from sweeps import wait_until

import eigengossip as eg
from eigengossip.core import striping

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, dist = torch.nn, torch.distributed

CASES = [
    *(("line:3", "dsgd"), ("one-peer-exp:3", "overlap-bfloat16"), ("line:3", "relaysum")),
    *(("random-matching:3", "tracking"), ("isolated:3", "dsgd"), ("line:3", "all-reduce")),
    ("one-peer-exp:3", "dsgd,every=2,outer=auto,fragments=2,delay=2"),
    ("line:3", "dsgd,every=3,outer=auto,compress=int4,fragments=2,delay=1"),
    ("line:3", "all-reduce,every=2,compress=top-k:0.2,delay=1"),
    ("ring:3,directed", "dsgd"),
]


@pytest.mark.parametrize(
    ("kinds", "ranks", "cases"),
    [
        (["plain", "ddp", FSDP], [1, 3, 2], CASES),
        (
            [FSDP] * 3,
            [2, 2, 2],
            [CASES[0], CASES[2], CASES[3], ("line:3", "dsgd,every=2,outer=mixed,delay=1")],
        ),
    ],
    ids=["unlike sites", "sharded alike"],
)
def test_sites_follow_the_simulator_and_send_each_message_once(kinds, ranks, cases):
    def work(site, rank, sites):
        found = []
        for case in cases:
            model, optimizer = built(kinds[site], *case, site=site, sites=sites)
            x = advance(model, optimizer, site, ROUNDS)
            with optimizer.averaged():
                mean = flat(model)
            found.append((site, x, mean, optimizer.consensus_error(), optimizer.bytes_sent))
            optimizer.close()
        return found

    for case, *found in zip(cases, *on_sites(work, ranks), strict=True):
        size, due = simulated(*case)
        for site, x, mean, error, _ in found:
            assert_allclose([x, mean], [due[site], due.mean(0)], 0, 1e-10, err_msg=str(case))
            assert error == pytest.approx(due.var(0).sum(), abs=1e-12)
        sent = [each[-1] for each in found]
        assert sum(sent) == pytest.approx(3 * size, rel=0.01), case
        if case == ("line:3", "dsgd") and ranks[1] == 3:
            assert sent[1:4] == [2 * ROUNDS * 2400, 0, 0]


@pytest.mark.parametrize("kinds", [["plain", "ddp", FSDP], [FSDP] * 3], ids=["unlike", "alike"])
def test_sites_resume_from_their_checkpoints_and_from_distributed_ones(kinds, tmp_path):
    case = "line:3", "dsgd,every=3,outer=auto,compress=int4,fragments=2,delay=2"

    def work(site, rank, sites):
        from torch.distributed import checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        def states():
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        endings, place = [], tmp_path / f"dcp-{site}"
        for attempt in "first", "ours", "theirs":
            model, optimizer = built(kinds[site], *case, site=site, sites=sites)
            if attempt == "first":
                before = advance(model, optimizer, site, 4)
                egt.save_checkpoint(tmp_path, optimizer)
                dcp.save(states(), checkpoint_id=place)
                assert (optimizer.rounds, flat(model).tolist()) == (4, before.tolist())
            elif attempt == "ours":
                egt.load_checkpoint(tmp_path, optimizer)
            else:
                dcp.load(loaded := states(), checkpoint_id=place)
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=loaded["model"],
                    optim_state_dict=loaded["optimizer"],
                )
            endings.append((optimizer.rounds, advance(model, optimizer, site, 5).tolist()))
            optimizer.close()
        return endings

    for first, ours, theirs in on_sites(work, [1 if kinds[0] == "plain" else 2, 2, 2]):
        assert first == ours == theirs


def test_sites_start_in_any_order_listen_where_told_and_connect_to_neighbours_alone(tmp_path):
    def work(site, rank, sites):
        sites = [address.replace(".1:", f".{k + 2}:") for k, address in enumerate(sites)]
        os.environ |= {"EIGENGOSSIP_SITE": str(site), "EIGENGOSSIP_SITES": ", ".join(sites)}
        wait_until(lambda: site or ((tmp_path / "1").exists() and (tmp_path / "1").read_text()))
        with (said := tmp_path / str(site)).open("w") as log, redirect_stderr(log):
            model, optimizer = built("plain")
        advance(model, optimizer, site, 2)
        sockets = psutil.Process().net_connections("tcp")
        listening = {it.laddr.ip for it in sockets if it.status == "LISTEN"}
        reached = {it.raddr.ip.removeprefix("::ffff:") for it in sockets if it.raddr}
        return (
            said.read_text(),
            listening,
            reached,
            list(optimizer.stats.links),
            dist.is_initialized(),
        )

    said, listening, reached, links, grouped = zip(*on_sites(work, [1, 1, 1]), strict=True)
    assert "Site 1 is waiting for site 0 at 127.0.0.2:" in said[1]
    assert listening == ({"127.0.0.2"}, {"127.0.0.3"}, {"127.0.0.4"})
    assert "127.0.0.4" not in reached[0]
    assert "127.0.0.2" not in reached[2]
    assert (links, any(grouped)) == (([1], [0, 2], [1]), False)


def wrapped(width=2, base=0.0, gossip="ring:2", lr=0.1, **options):
    model = nn.Linear(width, 2)
    nn.init.constant_(model.bias.requires_grad_(False), base)
    return egt.GossipOptimizer(
        model, torch.optim.SGD([model.weight], lr), gossip, **{"timeout": 100} | options
    )


def test_a_site_of_another_job_or_model_is_refused_by_both_and_the_difference_named():
    differences = {
        "weight is float32 of shape \\(2, .\\) on site .*, but float32 of shape": {"width": 3},
        "the algorithm is .* on site .*, but": {"algorithm": "diloco"},
        "the frozen parameter bias has other values on site 1": {"base": 1.0},
    }

    def work(site, rank, sites):
        for k, (words, options) in enumerate(differences.items()):
            own = [address.replace(".1:", f".{k + 2}:") for address in sites]
            with pytest.raises(ValueError, match=words):
                wrapped(**options if site else {}, site=site, sites=own)
        optimizer = wrapped(site=site, sites=sites)
        state = optimizer.state_dict()
        state["gossip"]["rounds"] = site
        optimizer.load_state_dict(state)
        with pytest.raises(ValueError, match=f"round is {site} on site {site}, but {1 - site} on"):
            optimizer.step()

    on_sites(work, [1, 1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"site": 0}, "needs the addresses of all"),
        ({"sites": "127.0.0.1:1,127.0.0.1:2"}, "Say which of the sites"),
        ({"site": 2, "sites": "127.0.0.1:1,127.0.0.1:2"}, "from 0 to 1"),
        ({"site": 0, "sites": ["127.0.0.1:1", "127.0.0.1"]}, "HOST:PORT"),
        ({"site": 0, "sites": ["127.0.0.1:1", "127.0.0.1:1"]}, "an address of its own"),
        ({"site": 0, "sites": ["0.0.0.0:1", "127.0.0.1:1"]}, "No site can be reached"),
        ({"site": 0, "sites": ["127.0.0.1:1"]}, "list as many sites, not 1"),
    ],
)
def test_bad_sites_are_refused_before_any_socket_is_opened(options, words):
    with pytest.raises(ValueError, match=words):
        wrapped(**options)


def test_a_site_that_never_comes_or_dies_is_named(tmp_path):
    def work(site, rank, sites):
        if site == 0:
            with pytest.raises(egt.PeerError, match=f"waited 0.5 s for site 1 at {sites[1]}"):
                wrapped(site=0, sites=[sites[0].replace(".1:", ".2:"), sites[1]], timeout=0.5)
        wait_until(meet(tmp_path, "start", site, 2))
        optimizer = wrapped(site=site, sites=sites)
        optimizer.step()
        if site:
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(3):
            optimizer.step()

    error, _ = on_sites(work, [1, 1], outcomes)
    assert "Site 0 lost its connection to site 1 in round" in str(error)


def test_a_site_that_closes_frees_its_address_and_its_neighbour_hears_at_once(tmp_path):
    def work(site, rank, sites):
        first = wrapped(site=site, sites=sites)
        with first.averaged():
            first.close()
            optimizer = wrapped(
                site=site, sites=sites, algorithm="dsgd,every=2,delay=1", timeout=600
            )
        for _ in range(3):
            optimizer.step()
        if site:
            optimizer.close()
            with pytest.raises(ValueError, match="before close"):
                egt.save_checkpoint(tmp_path, optimizer)
            return psutil.Process().net_connections("tcp")
        optimizer.step()
        for call in optimizer.step, optimizer.state_dict:
            with pytest.raises(egt.PeerError, match="lost its connection to site 1"):
                call()
        optimizer.close()
        return []

    assert on_sites(work, [1, 1]) == [[], []]


def test_all_reduce_across_sites_and_ranks_that_drift_apart_are_refused():
    def work(index):
        egt.join()
        model = nn.Linear(2, 2)
        spanning = nn.parallel.DistributedDataParallel(model)
        with pytest.raises(ValueError, match="would all-reduce between the nodes"):
            egt.GossipOptimizer(
                model,
                torch.optim.SGD(spanning.parameters()),
                "ring:2",
                site=index,
                sites="127.0.0.1:1 127.0.0.1:2",
            )
        optimizer = wrapped()
        later = nn.parallel.DistributedDataParallel(optimizer.model)  # as a framework would
        with pytest.raises(ValueError, match="start each node as a job of its own"):
            optimizer.step()
        return later.training

    def apart(site, rank, sites):
        optimizer = wrapped(gossip="isolated:1", site=site, sites=sites)
        optimizer.model.weight.grad = torch.full((2, 2), float(rank))
        with pytest.raises(ValueError, match="hold different models"):
            optimizer.step()

    results(work, 2)
    on_sites(apart, [2])


def test_a_delay_never_waits_and_close_finishes_without_the_neighbour(tmp_path):
    closed = tmp_path / "closed"

    def work(site, rank, sites):
        optimizer = wrapped(300_000, algorithm="dsgd,every=4,delay=3", site=site, sites=sites)
        optimizer.model.weight.data.fill_(site)
        for _ in range(4):
            optimizer.step()
        if site:
            wait_until(closed.exists)  # This site's training thread does nothing meanwhile.
            for _ in range(3):
                optimizer.step()
        optimizer.close()
        closed.touch()
        with pytest.raises(ValueError, match="has been closed"):
            optimizer.step()
        return optimizer.model.weight.unique().tolist(), optimizer.stats

    for values, stats in on_sites(work, [1, 1]):
        (link,) = stats.links.values()
        assert (values, stats.bytes_sent) == ([0.5], 2_400_000)
        assert link.rate > 0 < link.latency
        assert stats.as_dict()["gossip/bytes_sent"] == 2_400_000


def test_large_messages_take_several_streams_and_long_waits_bring_one_warning():
    def work(site, rank, sites):
        from eigengossip.runtime import monitor

        monitor._LEAST_SECONDS = monitor._MOST_WAITING = 0
        striping.stream_count = lambda *link: 5
        optimizer = wrapped(700_001, site=site, sites=sites)
        values = torch.arange(1_400_002.0).view(2, -1)
        optimizer.model.weight.data.copy_(values * site)
        with warnings.catch_warnings(record=True, action="always") as said:
            for _ in range(6):
                optimizer.step()
        assert torch.equal(optimizer.model.weight, values / 2)
        return [str(each.message) for each in said]

    (warning,), *_ = on_sites(work, [1, 2])
    assert "Site 0 waits for" in warning
    assert "delay=" in warning


def test_a_length_is_checked_before_anything_is_allocated():
    def work(site, rank, sites):
        from eigengossip.runtime.transport import collectives

        optimizer = wrapped(site=site, sites=sites)
        if site:
            optimizer.peers.swap("a test", {0: [torch.tensor([2**50])]}, {})
        else:
            with pytest.raises(egt.PeerError, match="site 1 announces 1,125,899,906,842,624 bytes"):
                collectives.share(optimizer.peers, "a test")

    on_sites(work, [1, 1])


def test_train_and_probe_run_across_sites(tmp_path):
    options = {
        "step_size": 0.01,
        "rounds": 12,
        "dtype": "float64",
        "algorithm": "diloco,every=3,delay=1",
    }

    def work(site, rank, sites):
        stats, place = [], {"site": site, "sites": sites}
        run = egt.train(
            "line:3", **options, out=tmp_path / str(site), monitor=stats.append, **place
        )
        return run, stats[-1].rounds, egt.probe(tmp_path / f"{site}.csv", seconds=0.01, **place)

    (due,) = eg.simulate("line:3", **options, evaluations=5).runs
    for site, (run, rounds, links) in enumerate(on_sites(work, [1, 1, 1])):
        assert_allclose(run.curve, due.curve, 0, 1e-10)
        assert (rounds, [link[:2] for link in links]) == (12, [(0, 1), (0, 2), (1, 2)])
        assert (tmp_path / str(site) / "model.pt").exists()
        assert eg.read_links(tmp_path / f"{site}.csv").n == 3


def test_a_probe_goes_round_a_pair_with_no_route_and_describes_each_site(tmp_path):
    def work(site, rank, sites):
        egt.probe(tmp_path / f"{site}.csv", seconds=0.01, site=site, sites=sites, no_route=[(2, 0)])
        return sites

    sites, *_ = on_sites(work, [1, 1, 1])
    links = eg.read_links(tmp_path / "0.csv")
    assert np.argwhere(~links.reachable).tolist() == [[0, 2], [2, 0]]
    assert [site.address for site in links.sites] == list(sites)
    assert all(
        site.window > 1e4 and site.mtu > 500 and site.memory_rate > 1e7 for site in links.sites
    )
    assert links.rates[1] >= links.between("1", "0").bandwidth > 1e6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("offload", [False, True])
def test_sites_on_a_gpu_follow_the_simulator(offload):
    def work(site, rank, sites):
        found = []
        for case in CASES:
            model, optimizer = built("plain", *case, site=site, sites=sites, offload=offload)
            model.cuda()  # after wrapping, as Trainer does
            for t in range(ROUNDS):
                x = torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy()
                model(torch.tensor(task().gradients(np.tile(x, (3, 1)), t)[site]).cuda()).backward()
                optimizer.step()
                optimizer.zero_grad()
            found.append(
                torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy()
            )
            optimizer.close()
        return found

    for case, *found in zip(CASES, *on_sites(work, [1, 1, 1]), strict=True):
        assert_allclose(found, simulated(*case)[1], 0, 1e-10, err_msg=str(case))
