"""What a rank checks of its own job at start-up, and what it states for the others to compare."""

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.runtime.membership.agreement import Facts


def trained_parameters(
    model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup | None
) -> dict[str, nn.Parameter]:
    """Return the optimiser's trainable parameters by name, in the model's order."""
    if getattr(model, "process_group", None) is group:
        raise ValueError("Gossip takes the place of DistributedDataParallel; remove that.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers; run one batch through it first.")
    held = [p for each in optimizer.param_groups for p in each["params"] if p.requires_grad]
    chosen, known = set(held), set(model.parameters())
    if not chosen & known:
        raise ValueError("The optimiser trains no parameter of the model; build it on this one.")
    named = {name: p for name, p in model.named_parameters() if p in chosen}
    return named | {f"number {k} of the optimiser": p for k, p in enumerate(held) if p not in known}


def require_survivable(gossip: Gossip, algorithm: Algorithm, backend: str) -> None:
    """Refuse a job that could not go on soundly without one of its ranks."""
    if backend != "gloo":
        raise ValueError("NCCL cannot outlive a rank; to survive, start the group with gloo.")
    if not gossip.symmetric:
        raise ValueError(
            f"Survivors keep the mean only under symmetric gossip, and {gossip.name} is "
            "directed; use two-way links, such as those of base or random-matching."
        )
    if algorithm.needs_every_node:
        raise ValueError(
            f"The state of {algorithm.name} balances across all ranks, so survivors would "
            "be biased for good; use dsgd, or leave survive out."
        )


def describe_job(
    facts: Facts, gossip: Gossip, algorithm: Algorithm, seed: int, survive: bool
) -> None:
    """State what decides who sends what to whom."""
    facts.state("the seed", seed)
    facts.state("the algorithm", algorithm.name)
    if gossip.period is None:
        facts.state("the seed of the gossip", gossip.seed)
    facts.state("the topology", gossip.name, identity(gossip))
    facts.state("survive", survive)


def describe_model(facts: Facts, model: nn.Module, trained: dict[str, nn.Parameter]) -> None:
    """State each tensor's type and shape, and their order."""
    parameters, chosen = dict(model.named_parameters()) | trained, set(trained.values())
    for kind, tensors in ("parameter", parameters), ("buffer", dict(model.named_buffers())):
        for name, tensor in tensors.items():
            name = name.replace("_orig_mod.", "")  # which torch.compile adds
            form = f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
            frozen = kind == "parameter" and tensor not in chosen
            facts.state(f"the {kind} {name}", f"frozen {form}" if frozen else form)
    facts.state("the order of the tensors", "as the model lists them", list(facts))
