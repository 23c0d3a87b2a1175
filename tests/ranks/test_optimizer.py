"""GossipOptimizer in the training loops that people write, against copies in one process."""

import copy
from functools import partial

import numpy as np
import pytest
from jobs import in_chunks_of, outcomes, results

import eigengossip as eg

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, optim, dist = torch.nn, torch.optim, torch.distributed

N, GOSSIP = 3, "line:3"


class Awkward(nn.Module):
    """Channels-last, transposed, tied, frozen, unused and empty parameters, of two types."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(3)
        self.transposed = nn.Parameter(torch.randn(4, 12).T)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.unused, self.empty = nn.Parameter(torch.randn(2)), nn.Parameter(torch.zeros(0))
        self.wide = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        x = self.norm(self.conv(x.view(-1, 2, 3, 3))).flatten(1) @ self.transposed
        return self.second(self.first(x).tanh()) * self.frozen * self.wide


def plain():
    return nn.Sequential(nn.Linear(18, 5, bias=False), nn.Tanh(), nn.Linear(5, 4, bias=False))


def loss_of(model, rank, t):
    inputs = torch.randn(6, 18, generator=torch.Generator().manual_seed(100 * t + rank))
    return (model(inputs) - rank).square().mean()


def ordinary(model, optimizer, rank):
    for t in range(4):
        optimizer.zero_grad()
        loss_of(model, rank, t).backward()
        optimizer.step()
        yield


def accumulated_and_clipped(model, optimizer, rank):
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
    for t in range(4):
        for part in range(3):
            with torch.autocast("cpu", torch.bfloat16, enabled=t == 0):
                loss = loss_of(model, rank, 3 * t + part)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        scheduler.step()
        yield


def overflowing_on_one_rank(model, optimizer, rank):
    scaler = torch.amp.GradScaler("cpu", 256)
    for t in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank, t) * (torch.inf if t == rank == 1 else 1)).backward()
        if t % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        yield


def with_a_closure(model, optimizer, rank):
    def closure(t):
        optimizer.zero_grad()
        (loss := loss_of(model, rank, t)).backward()
        return loss

    for t in range(4):
        assert optimizer.step(partial(closure, t)) > 0
        yield


def rebinding(model, optimizer, rank):
    for _ in ordinary(model, optimizer, rank):
        yield
        for parameter in model.parameters():
            parameter.data = 0.9 * parameter.data


def two_groups(parameters):
    first, second = parameters
    return optim.SGD([{"params": [second], "lr": 0.01}, {"params": [first]}], 0.1, momentum=0.9)


LOOPS = {
    "awkward": (Awkward, partial(optim.SGD, lr=0.01, momentum=0.9), ordinary),
    "accumulation": (plain, optim.AdamW, accumulated_and_clipped),
    "scaler": (plain, partial(optim.Adam, lr=0.01), overflowing_on_one_rank),
    "closure": (plain, partial(optim.LBFGS, lr=0.1, max_iter=1, history_size=1), with_a_closure),
    "rebinding": (plain, partial(optim.RMSprop, lr=0.01), rebinding),
    "groups": (plain, two_groups, ordinary),
}


def by_hand(name):
    """Copies of rank 0's model, with optimisers of their own, and W applied after each step."""
    build, local, loop = LOOPS[name]
    torch.manual_seed(0)
    first, matrix = build(), torch.tensor(eg.topology(GOSSIP).matrix().toarray())
    models = [copy.deepcopy(first) for _ in range(N)]
    for _ in zip(*(loop(m, local(m.parameters()), k) for k, m in enumerate(models)), strict=True):
        for copies in zip(*(model.parameters() for model in models), strict=True):
            mixed = torch.tensordot(matrix, torch.stack(copies).detach().double(), 1)
            for parameter, values in zip(copies, mixed, strict=True):
                parameter.data.copy_(values)
    return [model.state_dict() for model in models]


def trained(rank, name, algorithm):
    build, local, loop = LOOPS[name]
    torch.manual_seed(rank)
    model = build()
    optimizer = egt.GossipOptimizer(model, local(model.parameters()), GOSSIP, algorithm=algorithm)
    list(loop(model, optimizer, rank))
    before = copy.deepcopy(model.state_dict())
    with optimizer.averaged():
        mean = copy.deepcopy(model.state_dict())
        loss_of(model, rank, 0)  # In training mode this moves BatchNorm's statistics.
    return before, mean, model.state_dict(), optimizer.rounds


# On this gossip push-sum is D-SGD, but goes the way of algorithms that look at the gradient.
CASES = [(n, a) for n in LOOPS for a in ("dsgd", "push-sum") if (n, a) != ("closure", "push-sum")]


@pytest.fixture(scope="module")
def loops():
    found = results(lambda rank: [trained(rank, *case) for case in CASES], N)
    return dict(zip(CASES, zip(*found, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_loop_does_what_copies_and_a_matrix_do(case, loops):
    expected = by_hand(case[0])
    for own, (before, mean, after, rounds) in zip(expected, loops[case], strict=True):
        torch.testing.assert_close(before, own, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert rounds == 4
        for key, values in mean.items():
            due = torch.stack([each[0][key] for each in loops[case]]).double().mean(0)
            torch.testing.assert_close(values, due.to(values.dtype))


def test_quasi_global_divides_by_each_groups_own_rate():
    def work(rank):
        model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        groups = [{"params": [model[0]], "lr": 0.5}, {"params": [model[1]], "lr": 0.001}]
        optimizer = egt.GossipOptimizer(
            model, optim.SGD(groups), "ring:2", algorithm="quasi-global"
        )
        model[0].grad, model[1].grad = torch.ones(1), torch.ones(1)
        optimizer.step()
        return optimizer.state_dict()["gossip"]["algorithm"]["momentum"].numpy()

    np.testing.assert_allclose(results(work, 2), 0.1, rtol=1e-5)


def start(rank, gossip=GOSSIP, width=2, frozen=False, **options):
    model = nn.Linear(width, 2)
    model.bias.requires_grad_(not frozen)
    return egt.GossipOptimizer(model, optim.SGD(model.parameters()), gossip, timeout=30, **options)


MISMATCHES = {
    "the topology is line:3 on rank 0, but star:3 on rank 2": {"gossip": "star:3"},
    "the seed is 0 on rank 0, but 1 on rank 2": {"seed": 1},
    "the algorithm is dsgd on rank 0, but tracking on rank 2": {"algorithm": "tracking"},
    "weight is float32 of shape (2, 2) on rank 0, but float32 of shape (2, 3)": {"width": 3},
    "bias is float32 of shape (2,) on rank 0, but frozen float32": {"frozen": True},
    "survive is False on rank 0, but True on rank 2": {"survive": True},
    "ring:4 has 4 nodes, and each needs a process, but the job has 3": {"gossip": "ring:4"},
    "There is no file plan.json": {"gossip": "plan.json"},
    "is directed": {"gossip": "one-peer-exp:3", "survive": True},
    "would bias the rest for good": {"algorithm": "tracking", "survive": True},
}


def test_a_mismatch_fails_on_every_rank_and_is_named():
    def work(rank):
        for words, options in MISMATCHES.items():
            with pytest.raises((ValueError, OSError)) as caught:
                start(rank, **(options if rank == 2 else {}))
            assert words in str(caught.value)
        with pytest.raises(ValueError, match="seed of the gossip is 0 on rank 0, but 1 on rank 1"):
            start(rank, f"random-matching:3,seed={rank}")
        return start(rank, eg.topology(GOSSIP, name=f"copy {rank}")).rounds

    assert results(work, N) == [0] * N


def test_misuse_is_refused():
    def work(rank):
        optimizer = start(rank, "ring:2", frozen=True)
        with optimizer.averaged(), pytest.raises(ValueError, match="inside averaged"):
            optimizer.step()
        optimizer.model.bias.requires_grad_()
        with pytest.raises(ValueError, match="has become trainable"):
            optimizer.step()
        model = nn.Linear(2, 2)
        for module, parameters, words in [
            (nn.parallel.DistributedDataParallel(model), model.parameters(), "takes the place"),
            (nn.LazyLinear(2), model.parameters(), "lazy layers"),
            (nn.Linear(2, 2), model.parameters(), "trains no parameter of the model"),
        ]:
            with pytest.raises(ValueError, match=words):
                egt.GossipOptimizer(module, optim.SGD(parameters), "ring:2")
        return True

    assert all(results(work, 2))


def test_without_torchrun_the_error_says_how_to_launch():
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 3"):
        start(0)
    assert not dist.is_initialized()


def test_one_rank_is_plain_sgd():
    def work(_):
        model = plain()
        twin = copy.deepcopy(model)
        optimizer = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.1), "ring:1")
        list(ordinary(model, optimizer, 1))
        list(ordinary(twin, optim.SGD(twin.parameters(), 0.1), 1))
        return model.state_dict(), twin.state_dict(), optimizer.consensus_error()

    ((ours, theirs, error),) = results(work, 1)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert error == 0


def test_groups_and_several_optimisers_keep_apart():
    def work(rank):
        egt.join()
        own = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        both = start(rank, "ring:2", group=own), start(rank, "complete:4", algorithm="overlap")
        for optimizer in both:
            optimizer.model.bias.data.fill_(rank)
        for k in (0, 1, 1, 0, 1):
            both[k].step()
        return [optimizer.model.bias[0].item() for optimizer in both]

    assert results(work, 4) == [[1, 1.5], [2, 1.5]] * 2


def test_plain_gossip_allocates_nothing_but_chunks_and_overlap_does_not_wait():
    def work(rank):
        in_chunks_of(2**12)
        optimizer = start(rank, width=400_000)
        optimizer.step()
        with torch.profiler.profile(profile_memory=True) as record:
            optimizer.step()
        spare = [it for each in optimizer._exchange._spare.values() for it in each]
        inboxes = [
            it for each in optimizer._exchange._expected.values() for it in each.inboxes.values()
        ]
        held = sum(part.numel() for parts in spare + inboxes for part in parts) / 800_002
        # The next round's messages are out already, so a step needs nothing from the others.
        early = start(rank, algorithm="overlap")
        early.step()
        for turn in range(N):
            if turn == rank:
                early.step()
            dist.barrier()
        return max(event.cpu_memory_usage for event in record.events()), held

    largest, held = zip(*results(work, N), strict=True)
    assert max(largest) <= 4 * 2**13  # A model of so many chunks has them twice as large.
    assert max(held) < 0.25


def test_batches_as_nccl_takes_them_do_the_same():
    def work(rank):
        from eigengossip.runtime.transport.peers import Peers

        found, batches = [], []
        build, post = Peers.__init__, dist.batch_isend_irecv

        def as_nccl(self, *arguments):
            build(self, *arguments)
            self.backend = "nccl"

        dist.batch_isend_irecv = lambda batch: batches.append(len(batch)) or post(batch)
        for Peers.__init__ in build, as_nccl:
            for gossip, algorithm in (
                ("base:3", "dsgd"),
                (GOSSIP, "all-reduce"),
                (GOSSIP, "overlap"),
                (GOSSIP, "dsgd,every=2,compress=int4,fragments=2,delay=2"),
                (GOSSIP, "all-reduce,compress=int8,delay=1"),
                (GOSSIP, "relaysum"),
            ):
                torch.manual_seed(rank)
                model = plain()
                local = optim.SGD(model.parameters(), 0.1)
                optimizer = egt.GossipOptimizer(model, local, gossip, algorithm=algorithm)
                list(ordinary(model, optimizer, rank))
                optimizer._exchange.settle()
                found.append((model[0].weight.tolist(), optimizer.consensus_error()))
        assert min(batches) > 0
        return found

    for found in results(work, N):
        assert found[:6] == found[6:]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_gpus_average(backend):
    def work(rank):
        model = nn.Linear(2, 2).to(egt.join(f"cuda:{rank}", backend=backend))
        optimizer = egt.GossipOptimizer(model, optim.SGD(model.parameters()), "ring:2")
        model.bias.data.fill_(rank)
        optimizer.step()
        return model.bias.tolist()

    assert outcomes(work, 2) == [[0.5, 0.5]] * 2


def path_of(local, algorithm, gossip="isolated:1", dtype=torch.float64, slope=lambda x: x - 1):
    model = nn.ParameterList([torch.zeros(4, dtype=dtype)])
    optimizer, path = local(model.parameters()), []
    if algorithm:
        optimizer = egt.GossipOptimizer(model, optimizer, gossip, algorithm=algorithm)
    for _ in range(16):
        model[0].grad = slope(model[0].detach())
        optimizer.step()
        path.append(model[0][0].item())
    return path


def test_nothing_is_applied_on_top_of_the_wrapped_optimiser():
    def work(_):
        plain, adam = partial(optim.SGD, lr=0.1), partial(optim.Adam, lr=0.1)
        heavy = partial(plain, momentum=0.9)
        for local, name in (adam, "adam"), (heavy, "momentum"), (adam, "dsgd,optimizer=adamw"):
            assert path_of(local, name) == path_of(local, None)
        assert path_of(plain, "diloco") == path_of(plain, None)
        for local, name in (plain, "dsgd,optimizer=adam"), (adam, "momentum"):
            with pytest.warns(UserWarning, match="is the one that steps"):
                assert path_of(local, name) == path_of(local, None)
        with pytest.raises(ValueError, match="momentum of its own"):
            path_of(heavy, "quasi-global")
        # Plain SGD only descends, so these two names bring their optimiser to it.
        assert path_of(plain, "adam") == pytest.approx(path_of(adam, None))
        assert path_of(plain, "momentum") == pytest.approx(path_of(heavy, None))

    results(work, 1)


def test_a_bfloat16_model_keeps_all_its_progress():
    names = [
        *("overlap-bfloat16", "bfloat16", "dsgd,compress=bfloat16,delay=1"),
        *("dsgd,compress=int4,delay=1", "all-reduce,every=2,compress=int8,fragments=2,delay=1"),
        "dsgd,every=4,outer=local,outer-lr=1,outer-momentum=0,compress=top-k:1",
    ]

    def work(_):
        setting = "ring:2", torch.bfloat16, lambda x: -torch.ones_like(x)
        return [path_of(partial(optim.SGD, lr=1 / 16), name, *setting)[-1] for name in names]

    np.testing.assert_allclose(results(work, 2), 1, atol=0.01)


def test_a_delayed_exchange_does_not_wait_and_all_reduce_keeps_the_local_steps():
    def work(rank):
        for name in ("dsgd", "all-reduce", "dsgd,compress=int4", "all-reduce,compress=int4"):
            late = start(rank, algorithm=f"{name},every=3,delay=2")
            for turn in range(
                N
            ):  # One rank at a time starts an exchange, and takes a further step.
                for _ in range(4 * (turn == rank)):
                    late.step()
                dist.barrier()
            late.step()
        rare = start(rank, "line:3,local-steps=4", algorithm="all-reduce")
        for _ in range(8):
            rare.step()
        return rare.bytes_sent

    assert results(work, N) == [2 * 24 * 4 / 3] * N


@pytest.mark.parametrize("rule", ["diloco", "all-reduce,outer=mixed"])
def test_weights_that_are_loaded_after_wrapping_are_no_progress(rule):
    def work(rank):
        for codec in "none", "int4", "top-k:0.1":
            optimizer = start(rank, algorithm=f"{rule},every=2,compress={codec}")
            optimizer.model.bias.data.copy_(torch.tensor([5, 0.01]))
            optimizer.step(), optimizer.step()
            assert optimizer.model.bias.tolist() == pytest.approx([5, 0.01])
            # The codec is free to send what has been learnt since.
            optimizer.model.bias.data[1] += rank
            optimizer.step(), optimizer.step()
            assert optimizer.model.bias[1] > 0.1
        optimizer = start(rank, algorithm=f"{rule},every=2,compress=int8")
        optimizer.model.bias.data += rank == 1
        if rank == 1 and rule != "diloco":
            with pytest.raises(ValueError, match="load them before you wrap"):
                optimizer.step()
        else:
            optimizer.step()

    results(work, N)


def test_closing_leaves_the_quotient_of_push_sum_alone():
    def work(rank):
        optimizer = start(rank, np.array([[0.9, 0.5], [0.1, 0.5]]), algorithm="push-sum,delay=1")
        optimizer.model.bias.data.fill_(1)
        optimizer.step()
        optimizer.close()
        return optimizer.model.bias.tolist()

    assert results(work, 2) == [[1, 1]] * 2
