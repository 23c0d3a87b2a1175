"""What a rank checks of its own job at start-up, and what it states for the others to compare."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import is_sharded

_SETTINGS = "lr", "momentum", "betas", "weight_decay"


def trained_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    """Return the optimiser's trainable parameters by name, in the model's order."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers; run one batch through it first.")
    held = [p for each in optimizer.param_groups for p in each["params"] if p.requires_grad]
    chosen, known = set(held), set(model.parameters())
    if not chosen & known:
        raise ValueError("The optimiser trains no parameter of the model; build it on this one.")
    named = {name: p for name, p in model.named_parameters() if p in chosen}
    return named | {f"number {k} of the optimiser": p for k, p in enumerate(held) if p not in known}


def require_apart(parameters: Iterable[nn.Parameter], nodes: Mapping[int, int]) -> None:
    """Refuse a model that DDP or FSDP2 spreads over several nodes, given the node of each rank.

    A framework keeps its DDP to itself, so that is looked for among all objects.
    """
    if len(set(nodes.values())) < 2:
        return
    trained: set[Any] = set(parameters)
    spans = {
        "FSDP": [r for p in trained if is_sharded(p) for r in p.device_mesh.mesh.flatten().tolist()]
    }
    if spans["FSDP"] and torch.__version__ < "2.7":
        raise ValueError(f"FSDP2 needs PyTorch 2.7 here, not {torch.__version__}; upgrade it.")
    for wrapper in gc.get_objects():
        is_ddp = issubclass(type(wrapper), DistributedDataParallel) and hasattr(wrapper, "reducer")
        if is_ddp and trained & set(wrapper.parameters()):
            spans["DistributedDataParallel"] = dist.get_process_group_ranks(wrapper.process_group)
    for name, ranks in spans.items():
        if len({nodes[rank] for rank in ranks if rank in nodes}) > 1:
            raise ValueError(
                f"{name} would all-reduce between the nodes, where gossip takes the place of that. "
                "Trainer, Accelerate and Lightning add it across all ranks of a job, so start each "
                "node as a job of its own and give it site and sites; in your own loop, remove it."
            )


def plain_name(name: str) -> str:
    """Return a tensor's name without what ``torch.compile`` and checkpointing add to it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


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


def hyperparameters(optimizer: Optimizer) -> str:
    """Describe how an optimiser was built, or return nothing if a loaded state may hide that.

    >>> hyperparameters(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1, momentum=0.9))
    'lr=0.1, momentum=0.9'
    """
    if optimizer.state:
        return ""
    groups = [it | {"lr": it.get("initial_lr", it.get("lr"))} for it in optimizer.param_groups]
    values = {key: sorted({str(it[key]) for it in groups if it.get(key)}) for key in _SETTINGS}
    return ", ".join(f"{key}={' or '.join(own[:8])}" for key, own in values.items() if own)


def describe_model(facts: Facts, model: nn.Module, trained: dict[str, nn.Parameter]) -> None:
    """State each tensor's type and shape, and their order."""
    parameters, chosen = dict(model.named_parameters()) | trained, set(trained.values())
    for kind, tensors in ("parameter", parameters), ("buffer", dict(model.named_buffers())):
        for name, tensor in tensors.items():
            name = plain_name(name)
            form = f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
            frozen = kind == "parameter" and tensor not in chosen
            facts.state(f"the {kind} {name}", f"frozen {form}" if frozen else form)
    # Checkpoints hold this digest of all subjects so far, so a new fact must be stated after it.
    facts.state("the order of the tensors", "as the model lists them", list(facts))
