"""What algorithms are told of a module's tensors."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from eigengossip.algorithms.layout import Layout


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Return the trainable matrices that Muon is for, in the order of the modules.

    Those are all two-dimensional weights but the embeddings' and the output layer's. The output
    layer is the last, unless the model names its own by ``get_output_embeddings``.

    Examples
    --------
    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.Linear(6, 9))
    >>> [tuple(it.shape) for it in hidden_matrices(model)]
    [(6, 4)]
    """
    layers = [
        (module, p)
        for module in model.modules()
        for name, p in module.named_parameters(recurse=False)
        if p.ndim == 2 and "weight" in name
    ]
    named = [it for it in model.modules() if hasattr(it, "get_output_embeddings")][:1]
    output = named and named[0].get_output_embeddings()  # type: ignore[operator]
    outside = {p for module, p in layers if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    outside.update(output.parameters() if output else (p for _, p in layers[-1:]))
    return list(dict.fromkeys(p for _, p in layers if p.requires_grad and p not in outside))


def layout_of(
    model: nn.Module,
    named: Mapping[str, Tensor],
    shape: Callable[[Tensor], Sequence[int]] = lambda it: it.shape,
) -> Layout:
    """Return the layout of a row of some of a model's parameters."""
    hidden = set(hidden_matrices(model))
    shapes = {name: shape(p) for name, p in named.items()}
    return Layout.of(shapes, {name for name, p in named.items() if p in hidden})
