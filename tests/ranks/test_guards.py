"""Jobs that would go wrong unnoticed stop with the cause, and sound ones that look alike go on."""

import copy
import sys
import types
import warnings
from functools import partial

import pytest
from jobs import on_sites, outcomes, results
from sweeps import wait_until

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, optim = torch.nn, torch.optim


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Linear(8, 16))


def backward(model, seed, shift=0):
    tokens = torch.randint(16, (32,), generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    nn.functional.cross_entropy(model(tokens), (tokens + shift) % 16).backward()


def train(model, optimizers, node, steps=40, after=lambda: None):
    for t in range(steps):
        backward(model, 2 * t + node, shift=node)
        for each in optimizers:
            each.step()
        with torch.no_grad():
            after()


def test_a_parameter_that_trains_outside_is_named_unless_it_is_local():
    def work(rank):
        def job(hold_all, **options):
            model = net()
            body, head = optim.SGD(model[:3].parameters(), 0.1), optim.Adam(model[3].parameters())
            wrapper = egt.GossipOptimizer(
                model, [body, head] if hold_all else body, "ring:2", **options
            )
            train(model, [wrapper] if hold_all else [wrapper, head], rank)
            with wrapper.averaged():
                return model[2].bias.tolist(), model[3].bias.tolist()

        with pytest.raises(ValueError, match=r"3\.weight is being trained, but is not gossiped"):
            job(hold_all=False)
        with pytest.raises(ValueError, match="local has 'head', which is no part"):
            job(hold_all=False, local="head")
        return job(False, local="3"), job(True, local=["3.w*", "3.bias"]), job(True)

    first, second = results(work, 2)
    for k in 0, 1:
        assert first[k][0] == second[k][0]
        assert first[k][1] != second[k][1]
    assert first[2] == second[2]


def test_parameters_outside_that_do_not_train_or_are_gossiped_otherwise_pass():
    def work(rank):
        model = net()
        model[2].add_module("average", average := copy.deepcopy(model[2]))
        model[2].twin = nn.Parameter(model[2].weight.data)
        model[2].register_forward_hook(lambda it, _, out: out + 0 * it.twin.sum())
        first = egt.GossipOptimizer(model, optim.SGD([model[2].weight], 0.1), "ring:2")
        second = egt.GossipOptimizer(model, optim.SGD(model[3].parameters(), 0.1), "ring:2")
        # The embedding gets gradients and is never stepped. The average changes and gets none.
        train(
            model, [first, second], rank, after=lambda: average.weight.lerp_(model[2].weight, 0.1)
        )
        return first.rounds

    assert results(work, 2) == [40, 40]


def test_a_wrapper_that_is_never_stepped_says_so():
    def work(_):
        inner = optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
        wrapper = egt.GossipOptimizer(model, inner, "isolated:1")
        with pytest.raises(ValueError, match="step the GossipOptimizer"):
            [inner.step() for _ in range(1001)]
        wrapper.step()
        return len([inner.step() for _ in range(2000)])  # Local steps of one's own are fine.

    assert results(work, 1) == [2000]


class Hidden(optim.Optimizer):
    """Adam, on master weights that are in no state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), {"lr": lr})
        self.pairs = [(p, p.detach().clone()) for p in parameters]
        self.adam = optim.Adam([master for _, master in self.pairs], lr)

    def step(self):
        for p, master in self.pairs:
            master.grad = p.grad
        self.adam.step()
        for p, master in self.pairs:
            p.data.copy_(master)


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [("dsgd", 70), ("diloco,every=10", 40), ("dsgd,every=8,fragments=2,delay=3", 80)],
)
def test_exchanges_that_are_undone_stop_the_job(algorithm, steps):
    def work(rank):
        model = net()
        inner = Hidden(model.parameters(), 0.003)
        train(
            model, [egt.GossipOptimizer(model, inner, "ring:2", algorithm=algorithm)], rank, steps
        )

    said = [str(it) for it in outcomes(work, 2)]
    assert any("Exchanges have no effect on" in it and "optimiser's next step" in it for it in said)


def test_a_loop_that_puts_its_own_copy_back_stops_at_the_second_exchange():
    def work(rank):
        model, own = net(), []
        inner = optim.SGD(model.parameters(), 0.1)
        inner.register_step_post_hook(lambda *_: own.append(model[2].weight.detach().clone()))
        wrapper = egt.GossipOptimizer(model, inner, "ring:2", algorithm="dsgd,every=3")
        with pytest.raises(ValueError, match=r"no effect on 2\.weight, as the code between"):
            train(model, [wrapper], rank, after=lambda: model[2].weight.copy_(own[-1]))
        return wrapper.rounds

    assert results(work, 2) == [6, 6]


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            moment = self.state[p].setdefault("moment", torch.zeros_like(p))
            p.data.mul_(0.999).sub_(moment.lerp_(p.grad, 0.1).sign(), alpha=self.defaults["lr"])


class Heavy(optim.SGD):
    """To the guard it is a stranger."""


class Clamped(optim.Adam):
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.data.clamp_(-0.05, 0.05)


@pytest.mark.parametrize(
    "algorithm", ["dsgd", "diloco,every=5", "dsgd,every=20,fragments=2,delay=4"]
)
def test_sound_optimisers_on_opposed_data_pass_although_every_exchange_is_watched(algorithm):
    def work(rank):
        from eigengossip.runtime.guards.effect import Effect

        Effect.due, counts = True, []
        kinds = (
            partial(Lion, lr=0.01),
            partial(Heavy, lr=0.003, momentum=0.99),
            Clamped,
            optim.AdamW,
        )
        for kind, clamps in zip(kinds, [False, False, False, True], strict=True):
            model = net().eval()
            wrapper = egt.GossipOptimizer(
                model, kind(model.parameters()), "ring:2", algorithm=algorithm
            )
            clamp = partial(model[3].bias.clamp_, -0.01, 0.01)
            train(model, [wrapper], rank, 400, clamp if clamps else lambda: None)
            counts.append(wrapper.rounds)
        return counts

    assert results(work, 2) == [[400] * 4] * 2


@pytest.mark.parametrize("nodes", ["ranks", "sites", "survivors"])
@pytest.mark.parametrize("evidence", ["gradients", "tokens"])
def test_nodes_that_take_the_same_batches_are_told_to_split_them(nodes, evidence):
    def work(node, _=None, sites=None):
        def job(name, seed, **options):
            model = net() if evidence == "tokens" else nn.Linear(16, 1)
            if sites:
                options |= {
                    "site": node,
                    "sites": sites,
                    "survive": nodes == "survivors",
                    "job": name,
                }
            wrapper = egt.GossipOptimizer(
                model, optim.Adam(model.parameters()), "ring:2", **options
            )
            torch.manual_seed(node)  # so that their dropout differs
            for t in range(16):
                if (name, t) == ("same", 13):  # These steps can outrun the other's fingerprint.
                    wait_until(lambda: len(wrapper.peers.published(f"batches of {1 - node}")))
                if evidence == "tokens":
                    backward(model, 2 * t + seed)
                else:
                    model(
                        torch.randn(16, generator=torch.Generator().manual_seed(2 * t + seed))
                    ).backward()
                wrapper.step()
            wrapper.close()
            assert not model._forward_pre_hooks

        warnings.simplefilter("ignore")
        job("split", node)
        job("meant", 0, same_batches=True)
        job("same", 0)

    found = outcomes(work, 2) if nodes == "ranks" else on_sites(work, [1, 1], outcomes)
    assert any(isinstance(it, ValueError) for it in found)
    for error in filter(None, found):
        assert "0 and 1 take the same batches" in str(error)


def test_equal_inputs_with_other_targets_and_constant_gradients_are_no_same_batches():
    def work(rank):
        for constant in False, True:
            model = nn.Linear(4, 1)
            wrapper = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.01), "ring:2")
            torch.manual_seed(0)
            for _ in range(40):
                loss = model.weight.sum() if constant else (model(torch.randn(4)) - rank).square()
                loss.backward(), wrapper.step(), wrapper.zero_grad()
        return wrapper.rounds

    assert results(work, 2) == [40, 40]


@pytest.mark.parametrize(
    ("algorithm", "factor"), [("dsgd", 1e8), ("diloco,every=4,compress=int8", 1e4)]
)
def test_a_model_that_blows_up_reaches_no_neighbour_and_no_checkpoint(algorithm, factor, tmp_path):
    def work(site, _, sites):
        nn.init.zeros_((model := nn.Linear(500, 1, bias=False)).weight)
        options = {"algorithm": algorithm, "site": site, "sites": sites, "survive": True}
        inner = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        wrapper, worst = egt.GossipOptimizer(model, inner, "ring:3", **options), 0
        torch.manual_seed(site)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            struck = False
            while wrapper.rounds < 150:
                strikes = site == 1 and wrapper.rounds >= 100 and not struck
                gradient = model.weight.detach() - 1 - 0.1 * torch.randn(500)
                model.weight.grad, struck = gradient * (factor if strikes else 1), struck or strikes
                wrapper.step()
                egt.save_checkpoint(tmp_path, wrapper) if wrapper.rounds > 99 else None
                worst = max(worst, float(model.weight.detach().abs().max()))
        wrapper.close()
        return worst, sum("has blown up in round" in str(it.message) for it in said)

    worst, blown = zip(*on_sites(work, [1, 1, 1]), strict=True)
    assert max(worst) < 3
    assert blown == (0, 1, 0)  # Its momentum has gone too, or it would blow up again.


def test_a_job_whose_sites_all_grow_at_once_goes_on():
    def work(site, _, sites):
        warnings.simplefilter("ignore")
        model, target = nn.Linear(20, 1, bias=False), 1e5 * torch.linspace(-1, 1, 20) + site
        options = {"site": site, "sites": sites, "survive": True}
        wrapper = egt.GossipOptimizer(
            model, optim.SGD(model.parameters(), 0.5), "ring:2", **options
        )
        while wrapper.rounds < 40:
            model.weight.grad = model.weight.detach() - target
            wrapper.step()
        wrapper.close()
        return float((model.weight.detach() - target).abs().max())

    assert max(on_sites(work, [1, 1])) < 1.1


class Timed(nn.Linear):
    def forward(self, images, time):
        return super().forward(sum(images.values() if hasattr(images, "values") else images)) * time


def test_equal_integers_beside_other_data_are_no_same_batches_and_copies_get_no_hook():
    def work(rank):
        from collections import UserDict

        for holder in list, lambda it: UserDict(enumerate(it)):
            model = Timed(4, 1)
            wrapper = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.01), "ring:2")
            assert not copy.deepcopy(model)._forward_pre_hooks
            torch.manual_seed(rank)
            for t in range(17):
                time = torch.tensor([[t + 1, 0]])[:1, 0]
                (
                    model(holder([torch.randn(4) + 3]), time).backward(),
                    wrapper.step(),
                    wrapper.zero_grad(),
                )
        model = getattr(torch.jit, "script", lambda it: it)(nn.Linear(4, 1))  # Gone in new releases
        wrapper = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.01), "ring:2")
        return [wrapper.step() for _ in range(17)] and wrapper.rounds

    assert results(work, 2) == [17, 17]


def test_what_cannot_be_gossiped_rightly_is_refused():
    def work(_):
        model = nn.ParameterList([torch.ones(3, dtype=torch.complex64)])
        with pytest.raises(ValueError, match="would drop the imaginary part"):
            egt.GossipOptimizer(model, optim.SGD(model, 0.1), "isolated:1", algorithm="bfloat16")
        model = nn.ParameterList([torch.ones(3), torch.ones(3)])
        with pytest.raises(ValueError, match="LBFGS evaluates the closure itself"):
            egt.GossipOptimizer(
                model, [optim.LBFGS(model[:1]), optim.Adam(model[1:])], "isolated:1"
            )
        model[1].data = model[0].data
        (wrapper := egt.GossipOptimizer(model, optim.SGD(model, 0.1), "isolated:1")).step()
        model.double()
        with pytest.raises(ValueError, match="has lost its tie"):
            wrapper.step()

    results(work, 1)


def test_fsdp1_and_deepspeed_are_refused_by_name():
    def work(_):
        from torch.distributed.fsdp import FullyShardedDataParallel

        egt.join()
        engine = type(
            "DeepSpeedEngine", (nn.Sequential,), {"__module__": "deepspeed.runtime.engine"}
        )
        sys.modules["deepspeed"] = types.ModuleType("deepspeed")
        flat = partial(
            FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True
        )
        for name, wrap in ("DeepSpeed", engine), ("FSDP1", flat):
            model = wrap(nn.Linear(2, 2))
            with pytest.raises(ValueError, match=f"{name} is not supported"):
                egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.1), "isolated:1")
            model = nn.Linear(2, 2)
            wrapper = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.1), "isolated:1")
            kept = wrap(model)  # as a framework does, after the optimiser has been wrapped
            with pytest.raises(ValueError, match=f"{name} is not supported"):
                wrapper.step()
        return kept is not None

    assert results(work, 1) == [True]
