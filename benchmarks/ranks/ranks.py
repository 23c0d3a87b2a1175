"""GossipOptimizer beside DistributedDataParallel and decent-dp: 8 ranks, 4.1 million parameters.

``python -m benchmarks.ranks.ranks [loopback] [slow] [memory]``. The slow links need root.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.profiler import ProfilerActivity, profile

from benchmarks.support.harness import fashion_mnist, print_table, seconds
from benchmarks.support.hosts import on_ranks
from eigengossip.torch import GossipOptimizer, join

RANKS, BATCH, TARGET, SEEDS = 8, 32, 0.80, (0, 1, 2)
Step = Callable[[Tensor, Tensor], None]


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers = nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 1200), nn.ReLU(), nn.Linear(1200, 10)
    return nn.Sequential(*layers)


def sgd(parameters) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, fused=True)


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Step:
    def step(inputs: Tensor, targets: Tensor) -> None:
        nn.functional.cross_entropy(model(inputs), targets).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def ddp(model: nn.Module, half: bool = False, views: bool = False) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    if half:
        wrapped.register_comm_hook(None, fp16_compress_hook)
    return stepper(wrapped, sgd(model.parameters()))


def decent_dp(model: nn.Module) -> Step:
    from decent_dp.ddp import DecentralizedDataParallel

    def local(named):
        return sgd([parameter for _, parameter in named])

    return stepper(DecentralizedDataParallel(model, local, topology="one-peer-exp"), None)


def gossip(model: nn.Module, algorithm: str, topology: str = "one-peer-exp") -> Step:
    local = sgd(model.parameters())
    return stepper(model, GossipOptimizer(model, local, f"{topology}:{RANKS}", algorithm=algorithm))


CONTESTANTS = {
    "DDP": ddp,
    "DDP, float16 hook": partial(ddp, half=True),
    "decent-dp": decent_dp,
    **{
        name: partial(gossip, algorithm=name)
        for name in ("dsgd", "bfloat16", "overlap", "overlap-bfloat16")
    },
}


def examples() -> list[Tensor]:
    data = fashion_mnist()
    parts = data.train.stored, data.train.targets, data.test.stored, data.test.targets
    return [torch.tensor(part) for part in parts]


def minibatches(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    inputs, targets = (part[dist.get_rank() :: RANKS] for part in examples()[:2])
    generator = torch.Generator().manual_seed(seed * RANKS + dist.get_rank())
    while True:
        picks = torch.randint(len(inputs), (BATCH,), generator=generator)
        yield inputs[picks].flatten(1) / 255, targets[picks]


def timed(step: Step, batches: Iterator, count: int) -> float:
    def run() -> None:
        for _ in range(count):
            step(*next(batches))
        dist.barrier()

    dist.barrier()
    return seconds(run)


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    """Return the mean model's on the test set, of which each rank takes a part."""
    x, mean = torch.cat([p.flatten() for p in model.parameters()]), network(0)
    dist.all_reduce(x)
    nn.utils.vector_to_parameters(x / RANKS, mean.parameters())
    inputs, targets = (part[dist.get_rank() :: RANKS] for part in examples()[2:])
    hits = (mean(inputs.flatten(1) / 255).argmax(1) == targets).float().mean()
    dist.all_reduce(hits)
    return float(hits) / RANKS


def pace(count: int, laps: int) -> dict[str, float]:
    """Return the median seconds a step. After a lap of warm-up, the contestants take turns."""
    join()
    makers = CONTESTANTS | {
        "DDP, gradient_as_bucket_view": partial(ddp, views=True),
        "No messages": lambda model: stepper(model, sgd(model.parameters())),
    }
    steps, batches = [make(network(0)) for make in makers.values()], minibatches(0)
    times = [[timed(step, batches, count) / count for step in steps] for _ in range(laps + 1)]
    return dict(zip(makers, map(median, zip(*times[1:], strict=True)), strict=True))


def steps_to_target() -> dict[str, list[tuple[int, int]]]:
    """Return each seed's steps, in fives and in order. They do not depend on the links."""
    join()

    def count(make: Callable[[nn.Module], Step], seed: int) -> int:
        step, batches, taken = make(model := network(seed)), minibatches(seed), 0
        while taken < 40 or accuracy(model) < TARGET:
            timed(step, batches, 5)
            taken += 5
        return taken

    return {name: sorted((count(make, s), s) for s in SEEDS) for name, make in CONTESTANTS.items()}


def compare_times(runs: dict[str, tuple[int, int]]) -> dict[str, tuple[float, float]]:
    """Return the seconds that each contestant's steps take, and the accuracy after them."""
    join()
    results = {}
    for name, (count, seed) in runs.items():
        step = CONTESTANTS[name](model := network(seed))
        results[name] = timed(step, minibatches(seed), count), accuracy(model)
    return results


def resident() -> int:
    """Return the bytes in use, without those that are free but kept by the allocator."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def memory(topology: str) -> tuple[float, float]:
    """Return, in models, what gossip adds to the resident memory and its largest allocation."""
    join()
    model = network(0)
    size = sum(p.nbytes for p in model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    local = sgd(model.parameters())
    local.step()
    before = resident()
    optimizer = GossipOptimizer(model, local, topology)
    for _ in range(6):
        optimizer.step()
    added = resident() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        for _ in range(6):
            optimizer.step()
    return added / size, max(event.cpu_memory_usage for event in record.events()) / size


def loopback() -> None:
    times = on_ranks(partial(pace, 12, 15), RANKS)
    rows = ([name, f"{1000 * t:.0f}", f"{times['DDP'] / t:.2f}x"] for name, t in times.items())
    print_table(["Loopback", "ms a step", "Steps a second, against DDP"], rows)


def slow() -> None:
    counts = on_ranks(steps_to_target, RANKS)
    middle = {name: runs[len(SEEDS) // 2] for name, runs in counts.items()}
    results = on_ranks(partial(compare_times, middle), RANKS, "100mbit")
    paces = {name: results[name][0] / count for name, (count, _) in middle.items()}
    header = ["100 Mbit/s", "s a step", "Against DDP", f"Steps to {TARGET:.0%}, by seed"]
    rows = (
        [
            *(name, f"{paces[name]:.2f}", f"{paces['DDP'] / paces[name]:.2f}x"),
            ", ".join(str(count) for count, _ in counts[name]),
            *(f"{taken:.0f}", f"{results['DDP'][0] / taken:.2f}x", f"{reached:.1%}"),
        ]
        for name, (taken, reached) in results.items()
    )
    print_table([*header, "s, median seed", "Against DDP", "Accuracy then"], rows)


def memories() -> None:
    names = [f"{family}:{RANKS}" for family in ("one-peer-exp", "ring", "hypercube")]
    # The first turn is a warm-up, which loads the libraries.
    found = on_ranks(lambda: [memory(name) for name in (names[0], *names)], RANKS)[1:]
    rows = ([name, f"{a:.2f}", f"{b:.2g}"] for name, (a, b) in zip(names, found, strict=True))
    print_table(["Memory, in models", "Added", "Largest allocation in a step"], rows)


if __name__ == "__main__":
    parts = {"loopback": loopback, "slow": slow, "memory": memories}
    for part in sys.argv[1:] or parts:
        parts[part]()
