"""A small model that travels as a large one does: in chunks, and from shards of any kind."""

import os
import signal
import warnings
from contextlib import suppress
from itertools import count, islice

import numpy as np
import psutil
import pytest
from jobs import FSDP, in_chunks_of, on_sites, outcomes, results
from numpy.testing import assert_allclose
from site_jobs import SHAPES, SharedClock, flat, simulated, task
from sweeps import idle, wait_until

import eigengossip as eg
from eigengossip.algorithms import rows
from eigengossip.simulation.faults.settings import Faults

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, dist = torch.nn, torch.distributed
pytestmark = pytest.mark.skipif(FSDP == "ddp", reason="this needs a later PyTorch")

CHUNK, ROUNDS = 64, 7
STREAMED = "dsgd,every=2,outer=auto,compress=int4,fragments=2,delay=2"
#: For each kind of site, its mesh and the dimension of each parameter that this cuts, if any.
KINDS = {
    "plain": ((), ()),
    "replicas": ((2,), ()),
    "rows": ((2,), [(0,), (0,), (0,)]),
    "thirds": ((3,), [(0,), (0,), (0,)]),
    "columns": ((2,), [(1,), (None,), (1,)]),
    "hybrid": ((2, 2), [(None, 0), (None, 0), (None, 1)]),
    "transposed": ((2, 2), [(0, None), (0, None), (1, None)]),
    "grid": ((2, 2), [(0, 1), (None, 0), (1, None)]),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK", CHUNK)


def like(parameter, values):
    from torch.distributed.tensor import distribute_tensor

    if not hasattr(parameter, "to_local"):
        return values
    layout = parameter.device_mesh, parameter.placements
    return distribute_tensor(values, *layout, src_data_rank=None)


def built(kind, gossip, algorithm, dtype=torch.float64, momentum=0, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    in_chunks_of(CHUNK)
    warnings.simplefilter("ignore")
    (shape, cuts), tensors = KINDS[kind], [torch.zeros(it, dtype=dtype) for it in SHAPES]
    if cuts:
        mesh = built.__dict__.setdefault(kind, None) or init_device_mesh("cpu", shape)
        built.__dict__[kind] = mesh
        tensors = [
            distribute_tensor(it, mesh, [Replicate() if k is None else Shard(k) for k in own])
            for it, own in zip(tensors, cuts, strict=True)
        ]
    model = nn.ParameterList(tensors)
    local = torch.optim.SGD(model.parameters(), 0.1, momentum)
    options = {"algorithm": algorithm, "timeout": 60, "same_batches": True} | options
    return egt.GossipOptimizer(model, local, gossip, **options)


def step(optimizer, gradient):
    parts = torch.as_tensor(gradient).split([int(np.prod(it)) for it in SHAPES])
    for p, part in zip(optimizer.model, parts, strict=True):
        p.grad = like(p, part.view(p.shape).to(p.dtype))
    optimizer.step()


def advance(optimizer, node, rounds):
    for _ in range(rounds):
        x = np.tile(flat(optimizer.model), (3, 1))
        step(optimizer, task().gradients(x, optimizer.rounds)[node])
    return flat(optimizer.model)


def on(kinds, work, **options):
    return on_sites(work, [int(np.prod(KINDS[kind][0])) for kind in kinds], **options)


class Sparing(eg.Algorithm):
    """A user's own, which codes a whole message and scales by a norm."""

    def step(self, x, gradient, state, now):
        x = now.descend(x, gradient / (1 + (gradient * gradient).sum(1)[:, None] ** 0.5))
        return now.add_correction(x, eg.codec("top-k:0.5")(x)), state


CASES = [
    ("line:3", "dsgd"),
    ("line:3", STREAMED),
    ("one-peer-exp:3", "dsgd,every=2,outer=local,compress=int8,delay=1"),
    ("base:3", "dsgd,outer=auto,compress=top-k:0.2"),
    ("line:3", "all-reduce,every=2,outer=local,compress=int4,fragments=2,delay=1"),
    ("line:3", "all-reduce,delay=1"),
    ("line:3,local-steps=2", "dsgd,outer=mixed"),
    ("line:3,steps=3,chebyshev", "dsgd"),
    ("base:3", "overlap-bfloat16"),
    ("line:3", "overlap"),
    ("line:3", "tracking,compress=int8,delay=1"),
    ("line:3", "exact-diffusion,compress=int8"),
    ("line:3", "quasi-global,every=2,fragments=2"),
    ("line:3", "push-sum,delay=1"),
    ("line:3", "adam,every=2,outer=local"),
    ("line:3", "choco,bits=4"),
    ("line:3", "relaysum"),
    ("line:3", Sparing()),
    ("line:3", "dsgd,every=2,outer=local,outer-anneal=true,compress=int2,fragments=2,delay=1"),
    ("line:3", "ddp"),
]
SURVIVING = [CASES[k] for k in (0, 1, 3, 5, 7, 8, 12, 14, 17, 18)]


def trained(kind, node, cases, **options):
    found = []
    for number, case in enumerate(cases):
        optimizer = built(kind, *case, offload=number % 2, **options)
        x, error = advance(optimizer, node, ROUNDS), optimizer.consensus_error()
        with optimizer.averaged():
            mean = flat(optimizer.model)
        assert (flat(optimizer.model) == x).all()
        optimizer.state_dict()
        found.append((node, x, mean, error, optimizer.bytes_sent))
        optimizer.close()
    return found


def assert_simulated(cases, ranks, faults=None):
    for case, *found in zip(cases, *ranks, strict=True):
        size, due = simulated(*case, faults=faults)
        for node, x, mean, error, _ in found:
            assert_allclose([x, mean], [due[node], due.mean(0)], 0, 1e-9, err_msg=str(case))
            assert error == pytest.approx(due.var(0).sum(), 1e-9, 1e-15), case
        share = 6 / 7 if "local-steps" in case[0] else 1  # The last round sends nothing.
        assert sum(each[-1] for each in found) == pytest.approx(3 * share * size, rel=0.06), case


def test_the_ranks_of_a_group_follow_the_simulator():
    assert_simulated(CASES, results(lambda rank: trained("plain", rank, CASES), 3))


@pytest.mark.parametrize("survive", [False, True])
@pytest.mark.parametrize("half", [0, 1])
def test_sites_of_any_sharding_follow_the_simulator(half, survive):
    kinds = [("plain", "replicas", "thirds"), ("columns", "grid", "plain")][half]
    cases = (SURVIVING if survive else CASES)[half::2]

    def work(site, _, sites):
        return trained(kinds[site], site, cases, site=site, sites=sites, survive=survive)

    assert_simulated(cases, on(kinds, work), Faults(uptime=1e12) if survive else None)


@pytest.mark.parametrize(("kind", "survive"), [("thirds", True), ("hybrid", False)])
def test_each_column_of_the_state_is_on_one_rank(kind, survive):
    def work(site, rank, sites):
        options = {"site": site, "sites": sites, "survive": survive}
        optimizer = built([kind, "plain"][site], "ring:2", "diloco,every=2,fragments=2", **options)
        advance(optimizer, site, 4)
        optimizer.close()
        return sum(it.numel() for it in optimizer.node.state.values())

    *ranks, plain = on([kind, "plain"], work)
    assert sum(ranks) == plain == 2 * 300
    assert max(ranks) <= 2 * (300 / len(ranks) + CHUNK)


def resumed(kinds, folder, stop, algorithm, **options):
    def work(site, _, sites):
        place = {"site": site, "sites": sites, "momentum": 0.5}
        optimizer = built(kinds[site], "line:3", algorithm, **place | options)
        first = egt.load_checkpoint(folder, optimizer)
        x = advance(optimizer, site, stop - first)
        egt.save_checkpoint(folder, optimizer)
        with optimizer.averaged():
            optimizer.close()
        return site, x

    return np.array(list(dict(on(kinds, work)).values()))


PLAIN = ["plain"] * 3


@pytest.mark.parametrize(
    ("algorithm", "survive"), [(STREAMED, False), ("dsgd,every=2,outer=local,delay=1", True)]
)
def test_a_site_resumes_on_other_ranks_as_if_it_had_not_stopped(algorithm, survive, tmp_path):
    for stop, kind in enumerate(["rows", "thirds", "columns", "plain", "grid"], start=1):
        found = resumed([kind, *PLAIN[1:]], tmp_path / "cut", 2 * stop, algorithm, survive=survive)
    due = resumed(PLAIN, tmp_path / "whole", 2 * stop, algorithm, survive=survive)
    assert_allclose(found, due, 0, 1e-12)


def test_sites_that_were_sharded_alike_resume_with_other_shards_and_fragments(tmp_path):
    stages = [
        (["rows"] * 3, "dsgd,every=2,outer=local"),
        (["thirds", "rows", "plain"], "dsgd,every=2,outer=local,fragments=2"),
        (["thirds", "rows", "plain"], "dsgd,every=3,outer=local,fragments=3,compress=int8"),
    ]
    for stop, (kinds, algorithm) in enumerate(stages, start=1):
        found = resumed(kinds, tmp_path / "cut", 4 * stop, algorithm)
        assert_allclose(found, resumed(PLAIN, tmp_path / "whole", 4 * stop, algorithm), 0, 1e-12)


def test_a_site_resumes_on_as_many_ranks_of_which_some_keep_their_shards(tmp_path):
    resumed(["hybrid", *PLAIN[1:]], tmp_path / "cut", 2, STREAMED)
    found = resumed(["transposed", *PLAIN[1:]], tmp_path / "cut", 4, STREAMED)
    assert_allclose(found, resumed(PLAIN, tmp_path / "whole", 4, STREAMED), 0, 1e-12)


def test_a_rank_that_lacks_the_files_of_the_others_is_told_so(tmp_path):
    resumed(["rows", *PLAIN[1:]], tmp_path, 2, STREAMED)
    (tmp_path / "site-0/rank-1/round-2.pt").unlink()
    with pytest.raises(ValueError, match=r"saved by 2 ranks .* lacks its own"):
        resumed(PLAIN, tmp_path, 4, STREAMED)


def drift(optimizer, gradient):
    idle()
    step(optimizer, gradient)
    return flat(optimizer.model)


@pytest.mark.parametrize("kinds", [("columns", "thirds"), ("plain", "rows"), ("rows", "replicas")])
def test_a_late_site_takes_the_state_whatever_the_shards(kinds, tmp_path):
    """On one gradient all sites move alike, so the late one must equal the other from then on."""

    def work(site, rank, sites):
        wait_until(lambda: not site or (tmp_path / "running").exists())
        place = {"site": site, "sites": sites, "survive": True, "min_sites": 1}
        algorithm = "dsgd,every=2,outer=local,outer-momentum=0.5,fragments=2,delay=2"
        optimizer, path = built(kinds[site], "ring:2", algorithm, **place), {}
        while optimizer.rounds < int(end.read_text() if end.exists() else 10**6):
            x = drift(optimizer, np.linspace(-1, 1, 300) / 100)
            path[optimizer.rounds] = x
            if optimizer.rounds > 5:
                (tmp_path / "running").touch()
            if (site, rank, len(path)) == (1, 0, 3):
                (tmp_path / "next").write_text(str(optimizer.rounds + 30))
                (tmp_path / "next").replace(end)
        optimizer.close()
        return path

    end = tmp_path / "end"
    first, *_, last = on(kinds, work)
    assert min(last) > 5
    moves = [np.diff([path[t] for t in sorted(last)[-10:]], axis=0) for path in (first, last)]
    assert_allclose(*moves, 0, 1e-3 * abs(moves[0]).max())


@pytest.mark.parametrize(
    ("codec", "end"),
    [(codec, signal.SIGKILL) for codec in ("none", "bfloat16", "int4", "top-k:0.3")]
    + [(codec, signal.SIGSTOP) for codec in ("int4", "top-k:0.3")],
)
def test_a_surviving_all_reduce_sends_slices_keeps_the_mean_and_outlives_an_owner(
    codec, end, tmp_path
):
    """An owner that freezes first has a slice in one more exchange, which leaves a residual."""
    kinds, start = (
        ("rows", "plain", "plain", "plain"),
        np.random.default_rng(0).normal(size=(4, 300)),
    )

    def work(site, _, sites):
        place = {"site": site, "sites": sites, "survive": True}
        optimizer = built(kinds[site], "ring:4", f"all-reduce,compress={codec}", **place)
        step(optimizer, np.zeros(300))
        first = optimizer.bytes_sent
        ends = [[drift(optimizer, start[site] * (t == 0)) for t in range(40)][-1]]
        (tmp_path / f"{site}-{os.getpid()}").touch()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 5)
        if site == 3:
            os.kill(os.getpid(), end)
        owner = int(next(tmp_path.glob("3-*")).name[2:])
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: psutil.Process(owner).status() == psutil.STATUS_STOPPED)
        drift(optimizer, start[site])
        if end == signal.SIGSTOP and site == 1:
            os.kill(owner, signal.SIGKILL)
        ends.append([drift(optimizer, np.zeros(300)) for _ in range(39)][-1])
        with optimizer.averaged():
            optimizer.close()
        return first, *ends

    sent, before, after = zip(*on(kinds, work, run=outcomes)[:-1], strict=True)
    mean, tolerance = -0.1 * start.mean(0), 2e-3 if codec == "bfloat16" else 1e-5
    assert_allclose(before, [mean] * 4, 0, tolerance)
    assert_allclose(after, [mean - 0.1 * start[:3].mean(0)] * 4, 0, tolerance)
    if codec == "none":
        assert sum(sent) == 3 * 2 * (4 - 1) / 4 * 300 * 8


def test_by_the_clock_every_chunk_mixes_although_one_site_is_slow(tmp_path):
    """Site 2 takes one step for twenty of its neighbour's, which are eight turns."""
    kinds, start = ("rows", "plain", "plain"), np.random.default_rng(0).normal(size=(3, 300))
    clock = SharedClock(tmp_path, 3, seconds=0.01, slack=10)

    def work(site, _, sites):
        place = {"site": site, "sites": sites, "survive": True, "by_speed": True}
        optimizer = built(
            kinds[site], "line:3", "dsgd,every=50ms,fragments=2,compress=int8", **place
        )
        clock.start(site)
        ticks = count(1)
        step(optimizer, start[site])
        while (error := optimizer.consensus_error()) > 1e-8 and optimizer.rounds < 10**4:
            for t in islice(ticks, 100):
                clock.reach(t)
                if site < 2 or t % 20 == 10:
                    step(optimizer, np.zeros(300))
        optimizer.close()
        return error, flat(optimizer.model)

    for error, x in on(kinds, work):
        assert error <= 1e-8
        assert_allclose(x, -0.1 * start.mean(0), 0, 1e-4)


@pytest.mark.parametrize(
    ("gossip", "most"), [("ring:5", 1.7), ("complete:5", 1.7), ("line:5", 2.1)]
)
@pytest.mark.parametrize("survive", [False, True])
def test_the_mean_costs_each_site_about_two_models(gossip, most, survive):
    def work(site, _, sites):
        from eigengossip.runtime.sites.gateway import Gateway

        model, sizes, post = nn.ParameterList([torch.zeros(50_000)]), [], Gateway.post
        local = torch.optim.SGD(model.parameters())
        place = {"site": site, "sites": sites, "survive": survive}
        optimizer = egt.GossipOptimizer(model, local, gossip, **place)
        model[0].data.fill_(site)

        def counted(self, tag, payloads, held):
            sizes.extend(len(part) for own in payloads.values() for part in own)
            post(self, tag, payloads, held)

        Gateway.post = counted
        with optimizer.averaged():
            assert_allclose(model[0].detach(), 2, 1e-6)
        optimizer.close()
        return sum(sizes) / 200_000

    assert max(on_sites(work, [1] * 5)) < most


def test_ranks_that_all_gather_each_chunk_agree_on_the_window_of_a_new_link():
    def work(site, _, sites):
        place = {"site": site, "sites": sites, "survive": True}
        optimizer = built(["rows", "plain"][site], "line:2", "adam,compress=int8", **place)
        step(optimizer, np.full(300, 1.0 - 2 * site))
        optimizer.close()
        return flat(optimizer.model)

    assert_allclose(on(["rows", "plain"], work), 0, 0, 1e-12)


def test_a_lost_neighbour_is_named_on_all_ranks_of_a_site_that_sends_ahead():
    def work(site, _, sites):
        place = {"site": site, "sites": sites}
        optimizer = built(["rows", "plain"][site], "line:2", "overlap-bfloat16", **place)
        for t in range(6):
            if site and t == 2:
                os._exit(1)
            step(optimizer, np.ones(300))

    *ranks, _ = on(["rows", "plain"], work, run=outcomes)
    assert [type(it) for it in ranks] == [egt.PeerError] * 2


def at_rest(size, algorithm, **options):
    """Return an optimiser of a model of fives, with no gradient."""
    model = nn.ParameterList([torch.full((size,), 5.0)])
    local = torch.optim.SGD(model.parameters())
    return egt.GossipOptimizer(model, local, "line:2", algorithm=algorithm, **options)


def test_a_wait_that_was_interrupted_leaves_no_gain_behind(tmp_path):
    def interrupt(*_):
        from eigengossip.runtime.introspection import called_within

        if called_within("steps"):  # of the exchange's pipeline
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def work(site, _, sites):
        signal.signal(signal.SIGALRM, interrupt)
        optimizer = at_rest(10, "dsgd,every=2,delay=1", site=site, sites=sites)
        optimizer.step()
        if site:
            return wait_until((tmp_path / "interrupted").exists)
        optimizer.step()
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        with pytest.raises(egt.PeerError, match="round 1 was interrupted"):
            optimizer.state_dict()
        (tmp_path / "interrupted").touch()
        with suppress(egt.PeerError):
            optimizer.close()
        return flat(optimizer.model)

    assert (on_sites(work, [1, 1])[0] == 5).all()


def test_a_gain_is_used_once_although_its_step_is_interrupted():
    def work(_):
        from eigengossip.runtime.stepping.rank_round import RankRound

        def interrupt(*arguments, **options):
            raise KeyboardInterrupt

        in_chunks_of(CHUNK)
        optimizer = at_rest(1000, "dsgd,every=2,delay=2")
        for _ in range(3):
            optimizer.step()
        RankRound._work = interrupt  # just after the next fragment has been copied
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        optimizer.close()
        return flat(optimizer.model)

    assert (np.array(results(work, 2)) == 5).all()


def test_a_rank_that_ends_does_not_wait_for_the_timeout_of_its_background(tmp_path):
    def work(rank):
        from eigengossip.runtime.transport import messenger

        in_chunks_of(CHUNK)
        messenger.PARTING_SECONDS = 0.5
        optimizer = at_rest(1000, "dsgd,every=2,delay=1", timeout=1000)
        for _ in range(14 - rank):
            optimizer.step()
        if not rank:
            optimizer._leave(), (tmp_path / "left").touch()
        wait_until((tmp_path / "left").exists)
        return optimizer.rounds

    assert results(work, 2) == [14, 13]


def test_a_buffer_of_a_type_without_promotion_is_copied_and_loaded(tmp_path):
    def work(rank):
        model = nn.Linear(3, 3)
        model.register_buffer("seeds", torch.full((4,), 1 + rank).to(torch.uint32))
        optimizer = egt.GossipOptimizer(model, torch.optim.SGD(model.parameters()), "line:2")
        optimizer.step(), egt.save_checkpoint(tmp_path, optimizer)
        model.seeds.zero_()
        egt.load_checkpoint(tmp_path, optimizer)
        return model.seeds.tolist()

    assert results(work, 2) == [[1] * 4] * 2


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_the_fused_passes_of_narrower_models_follow_the_simulator(dtype, error):
    """Only float32 chunks of whole blocks are decoded in the pass that adds them."""
    kinds, algorithm = ("rows", "plain", "plain"), "dsgd,every=2,outer=local,compress=int8,delay=1"

    def work(site, _, sites):
        optimizer = built(kinds[site], "line:3", algorithm, dtype, site=site, sites=sites)
        x = advance(optimizer, site, ROUNDS)
        with optimizer.averaged():
            optimizer.close()
        return site, x

    due = simulated("line:3", algorithm)[1]
    for site, x in on(kinds, work):
        assert np.median(abs(x - due[site])) < error * abs(due).mean()
