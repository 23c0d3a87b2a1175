"""What a rank checks of its own job at start-up, and what it states for the others to compare."""

import sys
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.gossip_file import identity
from eigengossip.runtime.introspection import instances
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import is_sharded, plain_name
from eigengossip.runtime.wrapped.optimizers import parameters_of

#: Parameters that stay on their node: those, their modules, or the names of either.
Local: TypeAlias = str | nn.Module | nn.Parameter | Iterable[str | nn.Module | nn.Parameter]
_SETTINGS = "lr", "momentum", "betas", "weight_decay"


def trained_parameters(
    model: nn.Module, optimizer: Optimizer, local: Collection[str]
) -> dict[str, nn.Parameter]:
    """Return the optimiser's trainable parameters that are not local, in the model's order."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy layers; run one batch through it first.")
    held = [p for p in parameters_of(optimizer) if p.requires_grad]
    chosen, known = set(held), set(model.parameters())
    if not chosen & known:
        raise ValueError("The optimiser trains no parameter of the model; build it on this one.")
    if any(type(p) is nn.Parameter and p.numel() and not p.data_ptr() for p in chosen - known):
        raise ValueError(
            "The optimiser holds what FSDP2 had gathered for a forward pass, and would not train "
            "it; build the optimiser before that pass, or call model.reshard() first."
        )
    named = {plain_name(name): p for name, p in model.named_parameters() if p in chosen}
    named |= {f"number {k} of the optimiser": p for k, p in enumerate(held) if p not in known}
    if named.keys() <= set(local):
        raise ValueError("All that the optimiser trains is local, so nothing would be gossiped.")
    return {name: p for name, p in named.items() if name not in local}


def local_names(model: nn.Module, given: Local) -> frozenset[str]:
    """Return the names of some parameters, given as such, by their modules, or by their names."""
    if isinstance(given, str | nn.Module | nn.Parameter):
        given = [given]
    chosen: set[Tensor] = set()
    every = [(plain_name(name), p) for name, p in model.named_parameters(remove_duplicate=False)]
    for it in given:
        if isinstance(it, str):
            patterns = it, f"{it}.*", f"module.{it}", f"module.{it}.*"
            found = {p for name, p in every if any(fnmatchcase(name, own) for own in patterns)}
        else:
            found = set(it.parameters() if isinstance(it, nn.Module) else [it])
        if found.isdisjoint(p for _, p in every):
            what = repr(it) if isinstance(it, str) else f"a {type(it).__name__}"
            raise ValueError(
                f"local has {what}, which is no part of the model; give a name such as "
                f"{every[-1][0]!r}, a pattern with *, or one of its modules."
            )
        chosen |= found
    return frozenset(name for name, p in every if p in chosen)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of the ``state_dict``. The others are caches, and stay on their rank."""
    return {
        plain_name(name): buffer
        for name, buffer in model.named_buffers()
        for owner, _, own in [name.rpartition(".")]
        if own not in model.get_submodule(owner)._non_persistent_buffers_set
    }


def require_supported(*given: object) -> None:
    """Refuse a module, optimiser or parameter of a library that hides parameters in flat shards."""
    found = set(map(_flattening, set(map(type, given))))
    found |= {"FSDP1" for it in given if "_fsdp_flattened" in getattr(it, "__dict__", ())}
    for library in filter(None, found):
        raise ValueError(
            f"{library} is not supported, as it steps flat shards of its own in place of the "
            "parameters; use DDP, ZeroRedundancyOptimizer or FSDP2's fully_shard within a site."
        )


def _flattening(kind: type) -> str | None:
    for base in kind.__mro__:
        if str(base.__module__).startswith("deepspeed.runtime"):
            return "DeepSpeed"
        if base.__name__ in ("FullyShardedDataParallel", "FlatParameter"):
            return "FSDP1"
    return None


def require_apart(
    model: nn.Module, parameters: Iterable[nn.Parameter], nodes: Mapping[int, int]
) -> None:
    """Refuse a model that DDP or FSDP2 spreads over several nodes, given the node of each rank.

    A framework keeps its wrapper of the model to itself, so that is looked for among all objects.
    """
    trained: set[Any] = set(parameters)
    apart = len(set(nodes.values())) > 1
    candidates = instances(DistributedDataParallel) if apart else []
    candidates += instances(nn.Module, _flattening) if "deepspeed" in sys.modules else []
    wrappers = [
        it
        for it in candidates
        if "_modules" in vars(it)
        if model in it.children() or not trained.isdisjoint(it.parameters())
    ]
    require_supported(*wrappers, *model.modules(), *trained)
    spans = {
        "FSDP": [r for p in trained if is_sharded(p) for r in p.device_mesh.mesh.flatten().tolist()]
    }
    if apart and spans["FSDP"] and torch.__version__ < "2.7":
        raise ValueError(f"FSDP2 needs PyTorch 2.7 here, not {torch.__version__}; upgrade it.")
    for wrapper in wrappers:
        if isinstance(wrapper, DistributedDataParallel) and hasattr(wrapper, "reducer"):
            spans["DistributedDataParallel"] = dist.get_process_group_ranks(wrapper.process_group)
    for name, ranks in spans.items():
        if len({nodes[rank] for rank in ranks if rank in nodes}) > 1:
            raise ValueError(
                f"{name} would all-reduce between the nodes, where gossip takes the place of that. "
                "Trainer, Accelerate and Lightning add it across all ranks of a job, so start each "
                "node as a job of its own and give it site and sites; in your own loop, remove it."
            )


def describe_job(
    facts: Facts, gossip: Gossip, algorithm: Algorithm, seed: int, survive: bool
) -> None:
    """State what decides who sends what to whom."""
    facts.state("the seed", seed)
    facts.state("the algorithm", algorithm.name)
    describe_gossip(facts, gossip, algorithm)
    facts.state("survive", survive)


def describe_gossip(facts: Facts, gossip: Gossip, algorithm: Algorithm) -> None:
    """State the topology, and what follows from it."""
    if gossip.period is None:
        facts.state("the seed of the gossip", gossip.seed)
    facts.state("the topology", gossip.name, identity(gossip))
    if outer := Composed.of(algorithm).outer:
        facts.state("the outer rule", outer.rule)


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
    parameters = {plain_name(name): p for name, p in model.named_parameters()} | trained
    chosen = set(trained.values())
    for kind, tensors in ("parameter", parameters), ("buffer", saved_buffers(model)):
        for name, tensor in tensors.items():
            form = f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
            frozen = kind == "parameter" and tensor not in chosen
            facts.state(f"the {kind} {name}", f"frozen {form}" if frozen else form)
    facts.state("the order of the tensors", "as the model lists them", list(facts))
