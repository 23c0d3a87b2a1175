"""The built-in networks."""

import math
from typing import Any

from torch import nn

from eigengossip.torch.models.neural import NeuralProblem, problem

_LENET_SIDE = 32
_HIDDEN = 128


def lenet(data: Any = "digits", **options: Any) -> NeuralProblem:
    """Return LeNet-5 with ReLU and max pooling, on images that are padded to 32 by 32.

    It has convolutions of 6 and 16 channels (5 by 5), each pooled, and dense layers of 120, 84 and
    the classes. The arguments are those of `problem`.

    Examples
    --------
    >>> lenet("digits").settings()["parameters"]
    61706
    """
    return problem(_lenet, data, **options)


def mlp(data: Any = "digits", **options: Any) -> NeuralProblem:
    """Return an MLP with one hidden layer of 128 ReLUs. The arguments are those of `problem`.

    Examples
    --------
    >>> mlp("digits").settings()["parameters"]
    9610
    """
    return problem(_mlp, data, **options)


def _lenet(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    if len(input_shape) != 3:
        raise ValueError(
            f"lenet needs images of shape (channels, H, W), and these examples have the shape "
            f"{input_shape}; use mlp, or reshape them."
        )
    channels, *sides = input_shape
    margins = [max(0, _LENET_SIDE - side + 1) // 2 for side in sides]
    pooled = [(side + 2 * margin - 12) // 4 for side, margin in zip(sides, margins, strict=True)]
    # Pooling commutes with ReLU, and leaves it a quarter of the work if it goes first.
    return _network(
        *(nn.Conv2d(channels, 6, 5, padding=(margins[0], margins[1])), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * math.prod(pooled), 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, outputs),
    )


def _mlp(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    hidden = nn.Linear(math.prod(input_shape), _HIDDEN)
    return _network(nn.Flatten(), hidden, nn.ReLU(), nn.Linear(_HIDDEN, outputs))


def _network(*layers: nn.Module) -> nn.Module:
    """Chain layers, with He's initialisation before each ReLU.

    PyTorch's own shrinks the signal at every layer, which stalls LeNet on small, padded images.
    """
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(*layers)
