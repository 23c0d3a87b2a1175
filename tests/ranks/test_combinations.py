"""A site under each kind of parallelism, precision, optimiser, framework and start.

It gossips with a plain site, and both must do what bare optimisers and a dense outer step do.
A sample runs by default, and all with ``EIGENGOSSIP_ALL_COMBINATIONS=1``.
"""

import itertools
import logging
import os
import warnings
from importlib.util import find_spec
from typing import NamedTuple

import pytest
from jobs import FSDP, on_sites
from sweeps import wait_until

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, optim, dist = torch.nn, torch.optim, torch.distributed

RANKS = {"plain": 1, "ddp": 2, "fsdp2": 2, "hsdp": 4, "zero": 2}
FRAMEWORKS = {"loop": "torch", "trainer": "transformers"} | {
    it: it for it in ("accelerate", "lightning")
}
ALGORITHM, EVERY, BREAK, STEPS = "dsgd,every=2,outer=mixed,outer-momentum=0.5", 2, 5, 10


class Case(NamedTuple):
    parallel: str
    framework: str
    precision: str
    optimizers: int
    start: str


class Net(nn.Module):
    """It makes its own batch, from its site and the job's round, whatever a loader gives it."""

    def __init__(self, precision, site):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.hidden = nn.Linear(4, 8), nn.Linear(8, 8, bias=False)
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.site, self.rounds = site, None
        self.to(self.dtype)

    def forward(self, x=None):
        draws = torch.Generator().manual_seed(2 * self.rounds() + self.site)
        inputs = torch.randn(16, 4, generator=draws).to(self.dtype)
        outputs = self.hidden(self.first(inputs).tanh()).float()
        return {"loss": (outputs - (2 * self.site - 1)).square().mean()}


def bare(case, model, *, zero=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def built(kind, parameters, **options):
        if zero:
            return ZeroRedundancyOptimizer(list(parameters), kind, lr=0.1, **options)
        return kind(parameters, lr=0.1, **options)

    if case.optimizers == 1:
        return [built(optim.AdamW, model.parameters(), eps=0.1)]
    # Muon magnifies rounding errors, which differ in bfloat16 and between shards.
    exact = case.precision == "float32" and case.parallel not in ("fsdp2", "hsdp")
    matrices = getattr(optim, "Muon", optim.SGD) if exact and case.start == "fresh" else optim.SGD
    return [
        built(matrices, model.hidden.parameters(), momentum=0.5),
        built(optim.AdamW, model.first.parameters(), eps=0.1),
    ]


def factor(step):
    return 1 if step < 3 else 0.5


def weights(model):
    parts = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(parts).detach().float()


def dense(case, *, mixes=True):
    """Return both sites' weights. An exchange works in float32, on messages of the model's type."""
    models = [Net(case.precision, site) for site in (0, 1)]
    optimizers, dtype = [bare(case, model) for model in models], models[0].dtype
    anchor = torch.stack([weights(model) for model in models])
    momentum, rest = 0 * anchor, 0 * anchor
    for t in range(STEPS):
        present = [1] if case.start == "rejoined" and t < BREAK else [0, 1]
        if case.start == "rejoined" and t == BREAK:
            models[0].load_state_dict(models[1].state_dict())
            anchor[0], momentum[0], rest[0] = anchor[1], momentum[1], 0
        for site in present:
            models[site].rounds = t.__index__
            with torch.autocast("cpu", enabled=case.precision == "autocast"):
                models[site]()["loss"].backward()
            for each in optimizers[site]:
                each.param_groups[0]["lr"] = 0.1 * factor(t)
                each.step()
                each.zero_grad()
        if t % EVERY == EVERY - 1:
            y = torch.stack([weights(model) for model in models]) + rest
            sent = y.to(dtype).float()
            d = anchor - y - (sent.mean(0) - sent) * (mixes and len(present) == 2)
            momentum = 0.5 * momentum + d
            anchor = anchor - 0.7 * (d + 0.5 * momentum)
            rest = anchor - anchor.to(dtype).float()
            for model, x in zip(models, anchor, strict=True):
                nn.utils.vector_to_parameters(x.to(dtype, copy=True), model.parameters())
    return torch.stack([weights(model) for model in models])


def sharded(case, model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape = {"fsdp2": (2,), "hsdp": (2, 2)}.get(case.parallel)
    if shape and model.site == 0:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        fully_shard(model.hidden, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def in_a_loop(case, model, wrap, folder, steps, resumes):
    optimizer = wrap(sharded(case, model))
    replicated = case.parallel in ("ddp", "zero") and model.site == 0
    forward = nn.parallel.DistributedDataParallel(model) if replicated else model
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, factor)
    save, load = egt.save_checkpoint, egt.load_checkpoint
    if case.framework != "loop":  # The other site saves on its own, so this one must too.
        save, load = save_alone, load_alone
    for step in range(load(folder, optimizer, scheduler=scheduler) if resumes else 0, steps):
        if (case.start, model.site, step) == ("rejoined", 1, BREAK):
            await_site_0(optimizer, folder)
        with torch.autocast("cpu", enabled=case.precision == "autocast"):
            forward(torch.zeros(1))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    save(folder, optimizer, scheduler=scheduler)
    return optimizer


def save_alone(folder, optimizer, scheduler):
    folder.mkdir(exist_ok=True)
    torch.save(
        [optimizer.state_dict(), scheduler.state_dict()], folder / os.environ.get("RANK", "0")
    )


def load_alone(folder, optimizer, scheduler):
    states = torch.load(folder / os.environ.get("RANK", "0"))
    optimizer.load_state_dict(states[0]), scheduler.load_state_dict(states[1])
    return optimizer.rounds


def await_site_0(optimizer, folder):
    """Hand the model over without a step, so that the result does not depend on the clock."""

    def joined():
        optimizer.peers.call(lambda it: it.membership.sync_models())
        return optimizer.peers.ask(lambda it: any(it.running for it in it.state.paired.values()))

    optimizer.peers.ask(lambda it: it.state.send_heartbeat())
    (folder.parent / "running").touch()
    wait_until(joined)


def under_accelerate(case, model, wrap, folder, steps, resumes):
    from accelerate import Accelerator

    precision = "bf16" if case.precision == "autocast" else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    optimizer = wrap(sharded(case, model))
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, factor)
    accelerator.register_for_checkpointing(scheduler)
    if case.parallel in ("fsdp2", "hsdp"):  # On a CPU it would add DDP, and cannot save shards.
        forward, prepared = model, accelerator.prepare(optimizer)
        first = load_alone(folder, optimizer, scheduler) if resumes else 0
    else:
        forward, prepared = accelerator.prepare(model, optimizer)
        if resumes:
            accelerator.load_state(str(folder))
        first = optimizer.rounds * resumes
    for _ in range(first, steps):
        with accelerator.autocast():
            accelerator.backward(forward(torch.zeros(1))["loss"])
        prepared.step()
        prepared.zero_grad()
        scheduler.step()
    if forward is model and dist.is_initialized():
        save_alone(folder, optimizer, scheduler)
    else:
        accelerator.save_state(str(folder))
    return optimizer


def under_trainer(case, model, wrap, folder, steps, resumes):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        use_cpu=True,
        bf16=case.precision == "autocast",
        max_grad_norm=0,
        save_strategy="steps" if case.start == "resumed" else "no",
        save_steps=BREAK,
        report_to=[],
        logging_strategy="no",
        disable_tqdm=True,
    )
    optimizer = wrap(sharded(case, model))
    both = optimizer, optim.lr_scheduler.LambdaLR(optimizer, factor)
    data = [{"x": torch.zeros(1)}] * 1000
    Trainer(model, arguments, train_dataset=data, optimizers=both).train(resumes or None)
    return optimizer


def under_lightning(case, model, wrap, folder, steps, resumes):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def configure_model(self):
            sharded(case, model)

        def training_step(self, x):
            return self.net(x)["loss"]

        def configure_optimizers(self):
            scheduler = optim.lr_scheduler.LambdaLR(optimizer := wrap(model), factor)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    ranks, shards = RANKS[case.parallel], case.parallel in ("fsdp2", "hsdp")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1, process_group_backend="gloo")
        if shards
        else "auto",
        precision="bf16-mixed" if case.precision == "autocast" else "32-true",
        max_steps=steps,
        barebones=True,
    )
    saved = folder / "last.ckpt"
    data = torch.utils.data.DataLoader(torch.zeros(100, 1))
    trainer.fit(Module(), data, ckpt_path=saved if resumes else None)
    trainer.save_checkpoint(saved)
    return trainer.optimizers[0]


FITS = {
    "loop": in_a_loop,
    "accelerate": under_accelerate,
    "trainer": under_trainer,
    "lightning": under_lightning,
}


def trained(case, site, sites, top):
    folder = top / str(site)
    fit, late = FITS[case.framework if site == 0 else "loop"], case.start == "rejoined"
    options = {"survive": True, "min_sites": 1} if late else {}

    def wrap(model):
        optimizer = egt.GossipOptimizer(
            *(model, bare(case, model, zero=(case.parallel, site) == ("zero", 0)), "ring:2"),
            **{"algorithm": ALGORITHM, "site": site, "sites": sites, "job": top.name} | options,
            timeout=60,
        )
        model.rounds = lambda: optimizer.rounds
        return optimizer

    wait_until(lambda: site or not late or (top / "running").exists())
    lengths = {
        "fresh": [STEPS],
        "resumed": [BREAK, STEPS],
        "rejoined": [STEPS - BREAK * (not site)],
    }
    top.mkdir(exist_ok=True)
    for resumes, steps in enumerate(lengths[case.start]):
        model = Net(case.precision, site)
        optimizer = fit(case, model, wrap, folder, steps, bool(resumes))
        optimizer.close()
        if dist.is_initialized():
            dist.barrier()
        if site == 0 and case.framework in ("accelerate", "trainer"):
            from accelerate.state import AcceleratorState

            AcceleratorState._reset_state()
    return optimizer.rounds, weights(model).tolist()


def possible(case):
    """Trainer cannot do these with the bare optimiser either: shard on a CPU, or save ZeRO."""
    if case.framework != "trainer":
        return True
    return case.parallel in ("plain", "ddp") or (
        case.parallel == "zero" and case.start != "resumed"
    )


def cases_of(parallel, framework):
    rest = itertools.product(
        ("float32", "autocast", "bfloat16"), (1, 2), ("fresh", "resumed", "rejoined")
    )
    cases = [it for each in rest if possible(it := Case(parallel, framework, *each))]
    if os.environ.get("EIGENGOSSIP_ALL_COMBINATIONS"):
        return cases
    turn = 4 * [*RANKS].index(parallel) + [*FRAMEWORKS].index(framework)
    return [cases[(5 * turn + 7 * k) % len(cases)] for k in range(3)] if cases else []


@pytest.mark.parametrize(
    ("parallel", "framework"), [it for it in itertools.product(RANKS, FRAMEWORKS) if cases_of(*it)]
)
def test_sites_do_what_bare_optimisers_and_a_dense_exchange_do(parallel, framework, tmp_path):
    if not find_spec(FRAMEWORKS[framework]) or (FSDP == "ddp" and parallel in ("fsdp2", "hsdp")):
        pytest.skip("this needs a framework, or a later PyTorch")
    cases, ranks = cases_of(parallel, framework), RANKS[parallel]

    def work(site, rank, sites):
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        if site == 0 and ranks > 1:
            launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            launched |= {"LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "test"}
            os.environ |= {key: str(value) for key, value in launched.items()}
        return [trained(case, site, sites, tmp_path / f"case-{k}") for k, case in enumerate(cases)]

    found = on_sites(work, [ranks, 1], seconds=60 + 10 * len(cases))
    for case, *ends in zip(cases, *found, strict=True):
        rounds, x = zip(*ends, strict=True)
        due, apart = dense(case), dense(case, mixes=False)
        exact = case.precision == "float32" and (case.optimizers, case.start) != (2, "fresh")
        tolerance = 1e-5 if exact else 0.02 * float((due - apart).abs().max())
        assert set(rounds) == {STEPS}, case
        assert float((torch.tensor(x) - due[[0] * ranks + [1]]).abs().max()) < tolerance, case
