"""Muon on the hidden matrices, and AdamW on all else."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from eigengossip.algorithms.parts.optimizers import AdamW, Optimizer, require_decay
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State, cast, namespace, within

#: Those of `torch.optim.Muon`.
_COEFFICIENTS, _STEPS, _EPSILON = (3.4445, -4.7750, 2.0315), 5, 1e-7


@dataclass(frozen=True)
class Muon(Optimizer):
    """Along Nesterov's momentum, orthogonalised and scaled to the size of AdamW's steps."""

    weight_decay = 0.1
    beta: float = 0.95
    beta1: float = AdamW.beta1
    beta2: float = AdamW.beta2
    epsilon: float = AdamW.epsilon

    def __post_init__(self) -> None:
        require_decay("beta", self.beta)
        self.step_sizes([])  # which checks the rest

    @property
    def adam(self) -> AdamW:
        """What steps the other parameters."""
        return AdamW(self.beta1, self.beta2, self.epsilon)

    def direction(self, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Treat all matrices of one shape at once, on all nodes."""
        xp, rows, tensors = namespace(gradient), len(gradient), now.layout.split(gradient)
        groups = defaultdict[tuple[int, ...], list[int]](list)
        found, after = dict[int, Rows](), State()
        for k, (it, _) in enumerate(tensors):
            groups[it.shape if it.hidden and len(it.shape) == 2 else ()].append(k)
        for shape, members in groups.items():
            joined = xp.hstack([tensors[k][1].reshape(rows, -1) for k in members])
            if shape:
                key = "momentum.{}x{}".format(*shape)
                after[key] = self.beta * state.get(key, 0) + (1 - self.beta) * joined
                ahead = self.beta * after[key] + (1 - self.beta) * joined
                steps = orthogonalised(ahead.reshape(-1, *shape)).reshape(rows, -1)
                steps = 0.2 * max(shape) ** 0.5 * steps
            else:
                own = within(state, "adam.") or self.adam.start(joined)
                steps, own = self.adam.direction(joined, own, now)
                after |= {f"adam.{key}": it for key, it in own.items()}
            ends = list(accumulate((tensors[k][0].size for k in members), initial=0))
            found |= {k: steps[:, a:b] for k, a, b in zip(members, ends, ends[1:], strict=False)}
        return xp.hstack([found[k] for k in range(len(tensors))]), after

    def step_sizes(self, for_sgd: list[float]) -> list[float]:
        """Return AdamW's."""
        return self.adam.step_sizes(for_sgd)


def orthogonalised(matrices: Rows) -> Rows:
    """Bring each matrix's singular values near 1, by Newton-Schulz. A GPU takes bfloat16."""
    tall, (a, b, c) = matrices.shape[1] > matrices.shape[2], _COEFFICIENTS
    x = matrices.swapaxes(1, 2) if tall else matrices
    x = x / ((x * x).sum((1, 2))[:, None, None] ** 0.5).clip(_EPSILON, None)
    x = x.bfloat16() if getattr(x, "is_cuda", False) else x
    for _ in range(_STEPS):
        gram = x @ x.swapaxes(1, 2)
        x = _plus_product(a, x, _plus_product(b, gram, gram, gram, c), x, 1)
    return cast(x.swapaxes(1, 2) if tall else x, matrices.dtype)


def _plus_product(beta: float, base: Rows, left: Rows, right: Rows, alpha: float) -> Rows:
    if hasattr(base, "baddbmm"):
        return base.baddbmm(left, right, beta=beta, alpha=alpha)
    return beta * base + alpha * (left @ right)
