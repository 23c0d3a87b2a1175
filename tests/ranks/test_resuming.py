"""What a job may change when it resumes, and what it may do to a folder of checkpoints."""

import errno
import math
import signal
import warnings
from functools import partial

import numpy as np
import pytest
from jobs import on_sites, results
from site_jobs import SharedClock
from sweeps import idle, wait_until

import eigengossip as eg
from eigengossip.runtime.protocol.messages import Rates

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, optim, schedulers = torch.nn, torch.optim, torch.optim.lr_scheduler


def built(gossip="isolated:1", lr=0.1, size=1, momentum=0, **options):
    model = nn.ParameterList([torch.zeros(size, dtype=torch.float64)])
    return egt.GossipOptimizer(
        model, optim.SGD(model.parameters(), lr, momentum), gossip, **options
    )


def stepped(optimizer, steps, target=1):
    (x,) = optimizer.model
    for _ in range(steps):
        x.grad = x.detach() - target
        optimizer.step()
    return x.detach().numpy().copy()


def test_a_job_that_has_not_loaded_a_folder_replaces_nothing_in_it(tmp_path):
    def work(_):
        def saved():
            return sorted(it.name for it in tmp_path.rglob("round-*"))

        first = built()
        for _ in range(2):
            stepped(first, 10), egt.save_checkpoint(tmp_path, first)
        state = torch.load(tmp_path / "rank-0" / "round-10.pt")["optimizer"]
        first.close()
        for steps, loads in (1, False), (30, False), (1, True):
            other = built()
            other.load_state_dict(state) if loads else None
            stepped(other, steps)
            with pytest.raises(ValueError, match="round 20, which this job has not loaded"):
                egt.save_checkpoint(tmp_path, other)
            assert saved() == ["round-10.pt", "round-20.pt"]
        stepped(other, 15), egt.save_checkpoint(tmp_path, other)
        return saved()

    assert results(work, 1) == [["round-20.pt", "round-26.pt"]]


def test_loading_a_folder_of_other_nodes_is_an_error(tmp_path):
    def save(site, _, sites):
        stepped(optimizer := built("ring:2", site=site, sites=sites), 3)
        egt.save_checkpoint(tmp_path / "checkpoints", optimizer), optimizer.close()

    def load(_):
        for folder in "", "checkpoints", "checkpoints/site-1/rank-0":
            for survive in False, True:
                with pytest.raises(FileNotFoundError, match=r"but finds .*round-3.pt. To resume"):
                    egt.load_checkpoint(tmp_path / folder, built(survive=survive))
        return egt.load_checkpoint(tmp_path / "new", built())

    on_sites(save, [1, 1])
    assert results(load, 1) == [0]


@pytest.mark.parametrize(
    ("other", "words"),
    [({"rounds": 2}, "resume all from the same step"), ({"lineage": "b"}, "resumed another job")],
)
def test_sites_that_load_states_which_do_not_belong_together_stop(other, words):
    def work(site, _, sites):
        stepped(optimizer := built("ring:2", site=site, sites=sites), 3)
        state = optimizer.state_dict()
        state["gossip"] |= other if site else {}
        optimizer.load_state_dict(state)
        with pytest.raises(ValueError, match=words):
            stepped(optimizer, 1)

    on_sites(work, [1, 1])


def test_a_full_disk_is_an_os_error_on_all_ranks_and_costs_no_checkpoint(tmp_path):
    def work(rank):
        import resource

        stepped(optimizer := built("ring:2", size=100_000), 1)
        egt.save_checkpoint(tmp_path, optimizer), stepped(optimizer, 1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=r"File too large.*rank-1") as caught:
            egt.save_checkpoint(tmp_path, optimizer)
        return caught.value.errno

    assert results(work, 2)[1] == errno.EFBIG
    assert sorted(it.name for it in tmp_path.glob("*/*")) == ["round-1.pt"] * 2


SCHEDULERS = {
    "none": None,
    "cosine": partial(schedulers.CosineAnnealingLR, T_max=20),
    "lambda": partial(schedulers.LambdaLR, lr_lambda=lambda t: 1 / (1 + t)),
    "restarts": lambda it: schedulers.CosineAnnealingWarmRestarts(
        it, 4, eta_min=it.defaults["lr"] / 9
    ),
    "cycles": lambda it: schedulers.CyclicLR(
        it, it.defaults["lr"], 5 * it.defaults["lr"], 4, cycle_momentum=False
    ),
    "sequence": lambda it: schedulers.SequentialLR(
        it, [schedulers.LinearLR(it, total_iters=7), schedulers.CosineAnnealingLR(it, 900)], [7]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_job_resumes_at_its_place_in_the_schedule_with_the_rate_that_it_is_built_with(
    name, tmp_path
):
    def work(_):
        def rates(folder, lr, momentum, steps):
            optimizer, used = built(lr=lr, momentum=momentum), []
            others = {"scheduler": SCHEDULERS[name](optimizer)} if SCHEDULERS[name] else {}
            for _ in range(egt.load_checkpoint(tmp_path / folder, optimizer, **others), steps):
                used.append(optimizer.param_groups[0]["lr"])
                stepped(optimizer, 1), [it.step() for it in others.values()]
            egt.save_checkpoint(tmp_path / folder, optimizer, **others), optimizer.close()
            assert optimizer.param_groups[0]["momentum"] == momentum
            return used

        rates("a", 0.5, 0.9, 5), rates("a", 0.05, 0.5, 5)  # The second saves without a step.
        return rates("a", 0.05, 0.5, 9) + rates("a", 0.05, 0.5, 12), rates("b", 0.05, 0.5, 12)

    ((resumed, unbroken),) = results(work, 1)
    assert resumed == pytest.approx(unbroken[5:])


def test_local_parameters_come_from_a_site_s_own_file_whosever_model_prevails(tmp_path):
    def work(site, _, sites):
        def wrapped(**options):
            model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
            options |= {"site": site, "sites": sites, "survive": True, "local": model[1]}
            return model, egt.GossipOptimizer(model, optim.SGD(model, 0.1), "ring:2", **options)

        warnings.simplefilter("ignore")
        model, optimizer = wrapped()
        model[1].data.fill_(site + 1)
        for _ in range(3 if site else 30):
            optimizer.step()
        egt.save_checkpoint(tmp_path, optimizer), optimizer.close()
        wait_until(lambda: len(list(tmp_path.glob("*/*/*.pt"))) == 2)
        model, optimizer = wrapped()
        heads = [egt.load_checkpoint(tmp_path, optimizer), model[1].item()]
        optimizer.step()
        if site:  # It leaves, and returns to a job that has gone on.
            optimizer.close(), wait_until((tmp_path / "far").exists)
            model, optimizer = wrapped()
            heads += [egt.load_checkpoint(tmp_path, optimizer) > 90, model[1].item()]
            (tmp_path / "back").touch()
        while not (tmp_path / "back").exists():
            optimizer.step(), optimizer.rounds > 100 and (tmp_path / "far").touch()
        optimizer.close()
        return heads

    assert on_sites(work, [1, 1]) == [[30, 1], [30, 2, True, 2]]


def test_a_rate_that_a_plateau_has_lowered_stays(tmp_path):
    def work(_):
        stepped(first := built(), 1)
        first.param_groups[0]["lr"] = 0.01
        (second := built()).load_state_dict(first.state_dict())
        return second.param_groups[0]["lr"]

    assert results(work, 1) == [0.01]


def test_the_outer_step_goes_on_under_another_timing_as_the_formula_says():
    def work(rank):
        first = built("ring:2", size=5, algorithm="diloco,every=4,outer=mixed")
        stepped(first, 6, rank)
        name = "dsgd,every=8,outer=mixed,outer-momentum=0.5"
        (second := built("ring:2", size=5, algorithm=name)).load_state_dict(first.state_dict())
        with pytest.raises(ValueError, match="another job: the algorithm is tracking"):
            built("ring:2", size=5, algorithm="tracking").load_state_dict(first.state_dict())
        return stepped(second, 2, rank)

    progress = (1 - 0.9**4) * 0.5
    anchor = 0.7 * 1.9 * progress
    d = (1 - 0.9**4) * (0.5 - anchor)
    due = anchor + 0.7 * (d + 0.5 * (0.5 * 2 * progress + d))  # A period is now twice as long.
    np.testing.assert_allclose(results(work, 2), due, rtol=1e-12)


NAMES = [
    "dsgd,every=3,fragments=3,delay=2,compress=int8",
    "all-reduce,every=4,compress=top-k:0.3,delay=4",
    "dsgd,every=2,compress=top-k:0.5",
    "local-sgd,every=3",
    "diloco,every=4,fragments=2,compress=int4,outer-momentum=0.3",
    "all-reduce,every=2,outer=mixed,outer-momentum=0.3,compress=int4",
    "dsgd,every=2,compress=bfloat16",
]


@pytest.mark.parametrize("survive", [False, True, None])
def test_a_job_passes_through_timings_and_codecs_without_a_jolt(survive, tmp_path):
    """At weights of 100, a codec that began from nothing would be off by far more than a step."""

    def work(site, _, sites):
        target, errors = 100 * torch.linspace(-1, 1, 70, dtype=torch.float64), []
        for k, name in enumerate(NAMES):
            options = {
                "site": site,
                "sites": sites,
                "survive": k % 2 if survive is None else survive,
            }
            optimizer = built("ring:3", size=70, algorithm=name, **options)
            if not egt.load_checkpoint(tmp_path, optimizer):
                stepped(optimizer, 200, target + site - 1)
            for _ in range(25):
                errors.append(abs(stepped(optimizer, 1, target + site - 1) - target.numpy()).max())
            egt.save_checkpoint(tmp_path, optimizer), optimizer.close()
        return max(errors), optimizer.rounds

    for error, rounds in on_sites(work, [1, 1, 1]):
        assert error < 1
        assert rounds == 200 + 25 * len(NAMES)


def test_a_job_that_survives_again_goes_on_from_what_it_has_trained_meanwhile(tmp_path):
    def work(site, _, sites):
        def acknowledged(protocol):
            return protocol.membership.version.term > 1 or len(protocol.state.heartbeat.acks) == 2

        firsts = []
        for survive in True, False, True:
            optimizer = built("ring:2", site=site, sites=sites, survive=survive)
            firsts.append(egt.load_checkpoint(tmp_path, optimizer))
            for _ in range(25):
                stepped(optimizer, 1, site)
                if firsts == [0]:
                    wait_until(partial(optimizer.peers.ask, acknowledged))
            assert firsts != [0] or optimizer.peers.version.term > 1
            egt.save_checkpoint(tmp_path, optimizer), optimizer.close()
        return firsts

    assert on_sites(work, [1, 1]) == [[0, 25, 50]] * 2


def test_train_resumes_with_another_rate_and_timing_unless_it_has_ended(tmp_path):
    def work(_):
        from eigengossip.torch.engine.rank import RankTrainer

        def evaluate(self):
            if self.optimizer.rounds > 10 and self._recipe.step_size == 1:
                raise KeyboardInterrupt
            return usual(self)

        usual, RankTrainer.evaluate = RankTrainer.evaluate, evaluate
        train = partial(
            egt.train, "ring:2", rounds=40, evaluations=4, checkpoint_rounds=5, out=tmp_path
        )
        with pytest.raises(KeyboardInterrupt):
            train(step_size=1)
        run = train(step_size=0.1, algorithm="dsgd,every=5")
        for other in {"step_size": 1, "algorithm": "dsgd,every=5"}, {"step_size": 0.1}:
            with pytest.raises(ValueError, match="The folder holds another job"):
                train(**other)
        return run.curve.rounds[-1]

    assert results(work, 2) == [40, 40]


def by_hand(optimizer, count):
    optimizer.param_groups[0]["lr"] = 0.1 * (0.2 if count >= 100 else 1)


@pytest.mark.parametrize(
    "name", ["cosine", "sequence", "thrice", "own count", "rounds", "epochs", "explicit"]
)
def test_a_site_that_joins_steps_at_the_job_s_rate(name, tmp_path):
    """PyTorch's schedulers are stepped on, and so stay right once the other site has gone."""

    def schedule(optimizer):
        if name in ("own count", "rounds"):
            counts = iter(range(1, 10**6))
            return lambda: by_hand(
                optimizer, optimizer.rounds if name == "rounds" else next(counts)
            )
        if name == "explicit":
            scheduler, counts = schedulers.MultiStepLR(optimizer, [100], 0.2), iter(range(1, 10**6))
            return lambda: scheduler.step(next(counts))
        if name == "epochs":
            scheduler, counts = schedulers.MultiStepLR(optimizer, [2], 0.2), iter(range(1, 10**6))
            return lambda: next(counts) % 50 or scheduler.step()
        kind = (
            SCHEDULERS["sequence"]
            if name == "sequence"
            else partial(schedulers.CosineAnnealingLR, T_max=3000)
        )
        scheduler = kind(optimizer)
        return lambda: [scheduler.step() for _ in range(3 if name == "thrice" else 1)]

    def work(site, _, sites):
        warnings.simplefilter("ignore", egt.PeerWarning)
        warnings.filterwarnings("error", "The learning rate is")
        wait_until(lambda: site == 0 or (tmp_path / "far").exists())
        optimizer = built("ring:2", site=site, sites=sites, survive=True, min_sites=1)
        advance, used = schedule(optimizer), {}
        optimizer.optimizer.register_step_pre_hook(
            lambda it, *_: used.update({optimizer.rounds: it.param_groups[0]["lr"]})
        )
        while len(used) < 40 if site else not (tmp_path / "joined").exists():
            stepped(optimizer, 1, site), advance()
            if len(used) == (20 if site else 300):
                (tmp_path / ("joined" if site else "far")).touch()
            if not site and len(used) > 300:
                idle()
        optimizer.close()
        return used

    late = on_sites(work, [1, 1])[1]
    optimizer = optim.SGD([torch.zeros(1)], 0.1)
    advance, due = schedule(optimizer), []
    for optimizer.rounds in range(1, max(late) + 2):
        due.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), advance()
    assert min(late) >= 300 > 0 < due[300] * 1.02 < 0.1
    for k, (rounds, rate) in enumerate(late.items()):
        assert rate == pytest.approx(due[rounds], rel=1e-9 if k > 5 else 0.06), rounds


@pytest.mark.parametrize(("unlike", "by_speed"), [(1, False), (0, False), (1, True)])
def test_by_the_clock_data_count_equally_and_all_end_together(unlike, by_speed, tmp_path):
    """The slow site takes one step for twelve of the quick one's, however busy the machine is."""
    clock = SharedClock(tmp_path, 2, seconds=0.002, slack=12)

    def work(site, _, sites):
        options = {
            "algorithm": "dsgd,every=30ms",
            "by_speed": by_speed,
            "site": site,
            "sites": sites,
        }
        (x,), path = (optimizer := built("ring:2", 0.01, 200, **options)).model, {}
        clock.start(site)
        torch.manual_seed(site)
        while optimizer.rounds < 2000:
            x.grad = x.detach() - unlike * site + 0.2 * torch.randn(200)
            optimizer.step()
            clock.reach(min(12 * (len(path) + 1), 2000) if site else optimizer.rounds)
            own = optimizer.peers.ask(lambda it: it.state.own.heterogeneity)
            path[optimizer.rounds] = x.mean().item(), own
        optimizer.consensus_error(), optimizer.close()
        return path

    quick, slow = on_sites(work, [1, 1])
    assert max(quick) == max(slow) == 2000
    assert len(slow) < len(quick)
    assert slow.keys() >= {*range(50, 2000, 50), *range(64, 2000, 64)}
    means = [np.mean([it for t, it in path.items() if t > 1400], 0) for path in (quick, slow)]
    mean, balancing = np.mean(means, 0)
    assert mean < 0.35 if by_speed else mean == pytest.approx(unlike / 2, abs=0.12)
    assert balancing == pytest.approx(unlike * (not by_speed), abs=0.1)


def test_the_advice_against_waiting_names_no_codec_that_is_in_use():
    def work(site, _, sites):
        from eigengossip.runtime import monitor

        options = {"site": site, "sites": sites, "survive": True}
        optimizer = built("ring:2", algorithm="diloco,every=8,compress=int4", **options)
        monitor.monotonic = lambda: optimizer.rounds  # A step takes a second, half in a wait.
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(50):
                stepped(optimizer, 1, site)
                optimizer._exchange.waited += 0.5
        optimizer.close()
        return " ".join(str(it.message) for it in said)

    advice = on_sites(work, [1, 1])[0]
    assert "waits for" in advice
    assert "compress" not in advice


def test_top_k_sends_long_positions_for_a_long_row():
    for width, size in (2**31, 8), (5 * 10**9, 12):
        message = eg.codec("top-k:1e-9")(torch.empty(1, width, device="meta"))
        positions = torch.tensor([[width - 1]])
        packed = message.packing.pack(torch.ones(1, 1), positions)
        assert message.packing.unpack(None, *packed)[1].equal(positions)
        assert message.bytes_each == math.floor(width / 1e9) * size


def test_a_scheduler_that_has_caught_up_does_not_follow_an_old_heartbeat():
    def work(_):
        optimizer = built()
        scheduler = schedulers.ExponentialLR(optimizer, 0.99)
        schedule, heard, used = optimizer._rounds.schedule, Rates(100, 0, (0.99**100,)), []
        for rounds in range(100, 130):
            with schedule.at(rounds, heard):
                used.append(optimizer.param_groups[0]["lr"])
                optimizer.optimizer.step()
            schedule.steps += 1
            scheduler.step()
        np.testing.assert_allclose(used[3:], 0.1 * 0.99 ** np.arange(103, 130))

    results(work, 1)
