"""Models that change after they are wrapped, and optimisers that hold more than the parameters."""

import copy
import io
from functools import partial

import pytest
from jobs import FSDP, on_sites, results

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, optim, dist = torch.nn, torch.optim, torch.distributed

needs_fsdp = pytest.mark.skipif(FSDP == "ddp", reason="FSDP2 needs a later PyTorch on a CPU")


def pulled(model, optimizer, target, steps):
    """Step on the squared distance from a target, and return the weights."""
    for _ in range(steps):
        sum((p.float() - target).square().sum() / 2 for p in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().float()


def vector(size, value, dtype=torch.float32):
    return nn.ParameterList([torch.full((size,), value, dtype=dtype)])


@pytest.mark.parametrize("survive", [False, True])
def test_a_model_that_is_cast_after_wrapping_trains_as_one_of_that_type(survive):
    def work(rank):
        ends = []
        for algorithm in "dsgd", "diloco,every=3,delay=1", "all-reduce":
            for dtype in torch.float32, torch.bfloat16:
                model = vector(4, 2**-5, dtype)
                inner = optim.SGD(model.parameters(), 1e-6)
                wrapper = egt.GossipOptimizer(
                    model, inner, "ring:2", algorithm=algorithm, survive=survive
                )
                ends.append(pulled(model.float(), wrapper, rank, 30) - 2**-5)
                wrapper.close()
        return ends

    for ends in results(work, 2):
        for plain, cast in zip(ends[::2], ends[1::2], strict=True):
            assert plain.min() > 1e-5
            torch.testing.assert_close(cast, plain, rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    "algorithm",
    ["dsgd", "overlap", "all-reduce", "diloco,every=5", "all-reduce,every=5,outer=mixed"],
)
def test_16_bit_weights_keep_a_third_of_a_bit_and_travel_in_16_bits(algorithm):
    def work(rank):
        found = []
        for dtype in torch.float32, torch.bfloat16:
            model = vector(3, 1, dtype)
            inner = optim.SGD(model.parameters(), 2**-7)
            wrapper = egt.GossipOptimizer(model, inner, "ring:3", algorithm=algorithm)
            for t in range(60):  # Now and then, a rank raises its own entry by the last bit.
                model[0].grad = -torch.eye(3, dtype=dtype)[rank] * (t % 5 == 0)
                wrapper.step()
                if t == 27:
                    wrapper.load_state_dict(copy.deepcopy(wrapper.state_dict()))
            found += [128 * (model[0].detach().float() - 1), wrapper.bytes_sent]
        return found

    for exact, wide, rounded, narrow in results(work, 3):
        assert exact.min() > 3
        assert (rounded - exact).abs().max() < 0.6
        assert 2 * narrow == wide


class Master(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master_param", p.detach().float().clone())
            p.data.copy_(master.sub_(p.grad, alpha=self.defaults["lr"]))


@pytest.mark.parametrize("algorithm", ["dsgd", "tracking", "diloco,every=4,fragments=2,delay=1"])
def test_exchanges_reach_master_weights(algorithm):
    def work(rank):
        ends = []
        for kind, dtype in (
            (optim.SGD, torch.float32),
            (Master, torch.float32),
            (Master, torch.bfloat16),
        ):
            model = vector(70_000, 0.25, dtype)
            wrapper = egt.GossipOptimizer(
                model, kind(model.parameters(), 0.01), "ring:2", algorithm=algorithm
            )
            ends.append(pulled(model, wrapper, rank, 50))
        return ends

    for plain, master, rounded in results(work, 2):
        torch.testing.assert_close(master, plain)
        torch.testing.assert_close(rounded, plain, rtol=0.01, atol=0)


class ScheduleFree(optim.Optimizer):
    """Defazio et al. (2024): x is the mean of the iterates z, and gradients are taken between."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "momentum": 0.9, "train_mode": True, "k": 0})

    def step(self):
        (group,) = self.param_groups
        group["k"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.detach().clone())
            x = (p.data - 0.1 * z) / 0.9
            p.data.copy_(0.9 * x.lerp(z.sub_(p.grad, alpha=0.05), 1 / group["k"]) + 0.1 * z)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    def train(self):
        self._switch(True, 0.1)

    def _switch(self, mode, weight):
        self.param_groups[0]["train_mode"] = mode
        for p, state in self.state.items():
            p.data.lerp_(state["z"], weight)


def test_a_schedule_free_optimiser_evaluates_near_the_job_s_optimum():
    def work(rank):
        model = vector(1, 0.25)
        plain = egt.GossipOptimizer(model, optim.SGD(model.parameters(), 0.1), "ring:2")
        assert not hasattr(plain, "eval")
        wrapper = egt.GossipOptimizer(model, ScheduleFree(model.parameters()), "ring:2")
        own = pulled(model, wrapper, rank, 600)
        with wrapper.averaged():
            wrapper.eval()
        evaluated = model[0].item()
        wrapper.train()
        torch.testing.assert_close(model[0].detach(), own)
        return evaluated

    assert results(work, 2) == pytest.approx([0.5, 0.5], abs=0.04)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("algorithm", ["dsgd", "diloco,every=4,fragments=2,delay=1"])
def test_weights_that_are_tied_through_their_data_are_mixed_once(when, algorithm):
    def work(rank):
        ends = []
        for tied in False, True:
            model = nn.ParameterList([torch.zeros(70_000) for _ in range(1 + tied)])
            if when == "before":
                model[-1].data = model[0].data
            inner = optim.SGD(model.parameters(), 0.1)
            wrapper = egt.GossipOptimizer(model, inner, "line:3", algorithm=algorithm)
            model[-1].data = model[0].data
            for _ in range(9):
                model[0].grad = model[0].detach() - rank**2
                wrapper.step()
            ends.append([model[0][0].item(), model[-1][-1].item(), wrapper.consensus_error()])
        return ends

    for alone, tied in results(work, 3):
        assert tied == pytest.approx(alone)


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("seen", torch.zeros(1))
        self.register_buffer("level", torch.zeros(1))

    def grow(self, size):
        self.cache, self.seen = torch.ones(size), torch.full((size,), float(size))
        self.level.fill_(size)


def test_buffers_that_grow_stop_neither_an_average_nor_a_join(tmp_path):
    def work(site, _, sites):
        from sweeps import wait_until

        wait_until(lambda: site == 0 or (tmp_path / "running").exists())
        model = Cached()
        model.cache = torch.zeros(2 + site)
        options = {"site": site, "sites": sites, "survive": True, "min_sites": 1}
        wrapper = egt.GossipOptimizer(
            model, optim.SGD(model.parameters(), 0.1), "ring:2", **options
        )
        if site == 0:
            model.grow(4)
        while not (tmp_path / "joined").exists():
            wrapper.step()
            (tmp_path / ("joined" if site else "running")).touch()
        joined = len(model.cache), model.seen.tolist()
        model.grow(2 + 4 * site)
        with wrapper.averaged():
            mean = model.level.item(), len(model.seen)
            model.grow(9)
        restored = len(model.seen), len(model.cache)
        state = copy.deepcopy(wrapper.state_dict())
        model.grow(1)
        wrapper.load_state_dict(state)
        wrapper.close()
        return joined, mean, restored, model.seen.shape

    first, second = on_sites(work, [1, 1])
    assert second[0] == (3, [4] * 4)
    assert (first[1:3], second[1:3]) == (((4, 2), (2, 9)), ((4, 6), (6, 9)))
    assert first[3] != (1,)


def sharded(model, *parts):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for part in (*parts, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))


@needs_fsdp
def test_an_optimiser_of_what_fsdp2_has_gathered_is_refused():
    def work(site, _, sites):
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        sharded(model, model[0])
        torch.no_grad()(model)(torch.ones(4))
        inner = optim.SGD(model.parameters(), 0.05)
        with pytest.raises(ValueError, match="what FSDP2 had gathered"):
            egt.GossipOptimizer(model, inner, "isolated:1", site=site, sites=sites)

    on_sites(work, [2])


@needs_fsdp
def test_a_forward_pass_that_leaves_fsdp2_gathered_changes_nothing():
    def work(site, _, sites):
        outputs = []
        for shards in False, True:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
            sharded(model, model[0]) if shards and site == 0 else None
            inner = optim.SGD(model.parameters(), 0.05)
            evaluate = torch.no_grad()(partial(model, torch.ones(4)))
            evaluate()
            options = {"algorithm": "diloco,every=4,delay=2", "site": site, "sites": sites}
            wrapper = egt.GossipOptimizer(model, inner, "ring:2", **options, job=str(shards))
            for t in range(8):
                (model(torch.ones(4)) - 3 * site).square().sum().backward()
                evaluate()
                wrapper.step(), wrapper.zero_grad(), evaluate()
                if t == 5:
                    state = copy.deepcopy(wrapper.state_dict())
                    evaluate(), wrapper.load_state_dict(state)
            wrapper.close()
            outputs.append(evaluate().item())
        return outputs

    for plain, gathered in on_sites(work, [2, 1]):
        assert gathered == pytest.approx(plain, rel=1e-5)


@needs_fsdp
def test_a_rank_whose_shard_is_empty_trains():
    def work(site, _, sites):
        ends = []
        for name in (
            "dsgd",
            "diloco,fragments=2,compress=int4",
            "all-reduce,compress=top-k:0.9",
            "all-reduce,compress=int8",
        ):
            sharded(model := nn.Linear(4, 1, bias=False))
            options = {"algorithm": f"{name},every=2,delay=1", "site": site, "sites": sites}
            wrapper = egt.GossipOptimizer(
                model, optim.SGD(model.parameters(), 0.1), "ring:2", **options
            )
            for _ in range(150):
                (model(torch.eye(4)) - site).square().mean().backward()
                wrapper.step(), wrapper.zero_grad()
            with wrapper.averaged():
                ends += model.weight.full_tensor().flatten().tolist()
            wrapper.close()
        return ends

    for ends in on_sites(work, [2, 2]):
        assert ends == pytest.approx([0.5] * 16, abs=0.05)


def pair(model):
    matrices = getattr(optim, "Muon", partial(optim.SGD, momentum=0.9))
    return [matrices([model.weight], 0.02), optim.AdamW([model.bias], 0.01)]


def test_a_list_of_optimisers_works_as_they_do_with_schedulers_a_scaler_and_a_closure():
    def work(_):
        ends = []
        for wraps in False, True:
            torch.manual_seed(0)
            model, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu", 64)
            steppers = pair(model)
            steppers = [egt.GossipOptimizer(model, steppers, "isolated:1")] if wraps else steppers
            schedulers = [optim.lr_scheduler.CosineAnnealingLR(it, 9) for it in steppers]
            for t in range(8):
                model.zero_grad()
                scaler.scale(
                    model(torch.randn(4, 3)).square().sum() * (torch.inf if t == 3 else 1)
                ).backward()
                for each, scheduler in zip(steppers, schedulers, strict=True):
                    scaler.step(each), scheduler.step()
                    each.load_state_dict(copy.deepcopy(each.state_dict()))
                scaler.update()
            ends.append(copy.deepcopy(model.state_dict()))
        (wrapper,), calls = steppers, []
        assert wrapper.step(lambda: calls.append(1) or 7) == 7 == 7 * len(calls)
        assert set(wrapper.state) == set(model.parameters())
        with pytest.raises(ValueError, match="add the group to one of them"):
            wrapper.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with pytest.raises(ValueError, match="hold the same parameter"):
            egt.GossipOptimizer(model, pair(model) + pair(model), "isolated:1")
        return ends

    ((bare, wrapped),) = results(work, 1)
    torch.testing.assert_close(wrapped, bare, rtol=0, atol=0)


@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoints_hold_several_optimisers_and_the_model_once(flatten, tmp_path):
    def work(_):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as states

        def built():
            model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(10)))
            both = [optim.Adam(model[:9].parameters()), optim.RMSprop(model[9].parameters())]
            return model, egt.GossipOptimizer(model, both, "isolated:1", algorithm="diloco,every=2")

        options = states.StateDictOptions(flatten_optimizer_state_dict=flatten)
        (model, wrapper), (other, fresh) = built(), built()
        pulled(model, wrapper, 1, 3)
        dcp.save(
            states.get_optimizer_state_dict(model, wrapper, options=options), checkpoint_id=tmp_path
        )
        state = states.get_optimizer_state_dict(other, fresh, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        states.set_optimizer_state_dict(other, fresh, state, options=options)
        assert fresh.rounds == 3
        assert pulled(other, fresh, 1, 3).equal(pulled(model, wrapper, 1, 3))

    results(work, 1)
    # Two moments, the model, its anchor and its momentum
    assert sum(it.stat().st_size for it in tmp_path.iterdir()) < 6 * 4 * 101_000


def test_lightning_clips_under_mixed_precision_as_it_does_a_bare_optimiser():
    pytest.importorskip("lightning")

    def work(_):
        import lightning
        from lightning.pytorch.plugins import MixedPrecision

        class Module(lightning.LightningModule):
            def __init__(self, wraps):
                super().__init__()
                torch.manual_seed(0)
                self.net, self.wraps = nn.Linear(4, 1), wraps

            def training_step(self, x):
                return self.net(x).float().square().mean()

            def configure_optimizers(self):
                inner = optim.SGD(self.parameters(), 0.1)
                return egt.GossipOptimizer(self, inner, "isolated:1") if self.wraps else inner

        ends = []
        for wraps in False, True:
            plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16))
            options = {"accelerator": "cpu", "barebones": True, "plugins": [plugin]}
            trainer = lightning.Trainer(max_steps=8, gradient_clip_val=0.1, **options)
            trainer.fit(model := Module(wraps), torch.utils.data.DataLoader(torch.ones(8, 4)))
            ends.append(model.net.weight.tolist())
        return ends

    ((bare, wrapped),) = results(work, 1)
    assert wrapped == bare


def test_saving_hashes_no_frozen_weights_and_still_sees_one_entry_change():
    def work(_):
        from eigengossip.runtime import frozen

        model = nn.Linear(100, 100)
        model.weight.requires_grad_(False)
        wrapper = egt.GossipOptimizer(model, optim.SGD([model.bias], 0.1), "isolated:1")
        frozen.digest = None
        before = list(wrapper.state_dict()["gossip"]["untrained"])
        model.weight.data[37, 41] += 1e-6
        torch.save(state := wrapper.state_dict(), io.BytesIO())
        return before, list(state["gossip"]["untrained"])

    assert results(work, 1) == [([], ["weight"])]
