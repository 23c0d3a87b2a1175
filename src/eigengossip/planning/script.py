"""The lines that set up a plan's optimisers in the user's own script."""

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts import optimizers
from eigengossip.algorithms.parts.muon import Muon
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.options import ALONE, DDP

_MUON = """hidden = hidden_matrices(model)
others = [p for p in model.parameters() if p not in set(hidden)]
local = [
    torch.optim.Muon(hidden, lr=lr{}, adjust_lr_fn="match_rms_adamw"),
    torch.optim.AdamW(others, lr=lr{}, weight_decay=0.1),
]"""
_DDP = """torch.distributed.init_process_group()
model = torch.nn.parallel.DistributedDataParallel(model)
model.register_comm_hook(None, fp16_compress_hook)"""
_COSINE = """

def cosine(step):
    return min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)

"""


def script(best: Candidate, path: str, learning_rate: float | None, *, scheduled: bool) -> str:
    """Return code that needs a ``model``. A ``scheduled`` job has a length and a cosine."""
    machines, own = best.option.machines, Composed.of(best.definition).optimizer
    muon, gossips = isinstance(own, Muon), best.baseline not in (DDP, ALONE)
    lines = [*["import math"] * scheduled, "import torch"]
    if best.baseline == DDP:
        hooks = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
        lines.append(f"from {hooks} import fp16_compress_hook")
    if names := ["GossipOptimizer"] * gossips + ["hidden_matrices"] * muon:
        lines.append(f"from eigengossip.torch import {', '.join(names)}")
    lines += ["", *[f"steps = {best.rounds_to_target:.0f}"] * scheduled]
    if learning_rate:
        lines.append(f"lr = {learning_rate:g}")
    else:
        # The best rates of the runs that `loss_gap` is fitted to fall about so with the size.
        guess = 0.4 * (1 + muon) * machines.parameters ** (-1 / 3)
        lines.append(f"lr = {guess:.1g}  # YOUR_LEARNING_RATE. Tune this guess for a new model.")
    if best.baseline == DDP:
        lines.append(_DDP)
    elif any(site.ranks > 1 for site in machines.links.sites):
        lines.append(
            "# A site of several ranks must have sharded the model by now, with fully_shard."
        )
    lines.append(_local(own))
    if gossips:
        flags = "".join(f", {it}=True" for it in ("survive", "offload") if getattr(machines, it))
        lines.append(f"optimizer = GossipOptimizer(model, local, {path!r}{flags})")
    if scheduled and gossips:
        lines += [_COSINE, "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)"]
        lines.append("# Step the optimizer and the schedule while optimizer.rounds < steps.")
    elif scheduled:
        lines += [
            _COSINE,
            "schedules = [torch.optim.lr_scheduler.LambdaLR(it, cosine) for it in local]",
        ]
    if gossips:
        lines.append("# End with optimizer.close(average=True), which leaves the mean in model.")
    return "\n".join(lines)


def _local(own: optimizers.Optimizer) -> str:
    """Return the lines that build PyTorch's own form of the planned optimiser."""
    name, options = "SGD", ""  # which also steps along the direction of a user's own part
    if own.built_in and isinstance(own, Muon):
        momentum = f", momentum={own.beta!r}" * (own.beta != Muon.beta)
        return _MUON.format(momentum, _adam_options(own.adam))
    if own.built_in and isinstance(own, optimizers.Adam):
        name, options = "AdamW" if isinstance(own, optimizers.AdamW) else "Adam", _adam_options(own)
    elif own.built_in and isinstance(own, optimizers.Momentum) and own.beta:
        nesterov = ", nesterov=True" * isinstance(own, optimizers.Nesterov)
        options = f", momentum={own.beta!r}{nesterov}"
    return f"local = [torch.optim.{name}(model.parameters(), lr=lr{options})]"


def _adam_options(own: optimizers.Adam) -> str:
    """Return those that differ from the defaults, which are PyTorch's too."""
    usual, betas = optimizers.Adam(), (own.beta1, own.beta2)
    options = f", betas={betas!r}" * (betas != (usual.beta1, usual.beta2))
    return options + f", eps={own.epsilon!r}" * (own.epsilon != usual.epsilon)
