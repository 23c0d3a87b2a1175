"""A decoder-only transformer on bytes or tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eigengossip.core.limits import require_memory, whole
from eigengossip.io.files import PathLike
from eigengossip.problems.data.text import STDLIB, read_corpus
from eigengossip.torch.data.windows import windows
from eigengossip.torch.models.neural import NeuralProblem, problem

_DEFAULTS = {"layers": 2, "width": 64, "heads": 4, "context": 64}


def gpt(
    data: PathLike = STDLIB,
    *,
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    context: int = 64,
    **options: Any,
) -> NeuralProblem:
    """Return a language model that predicts the next byte of a text, or the next of its tokens.

    Parameters
    ----------
    data
        A corpus: a file, a folder of files, or ``stdlib``, the sources of Python's standard
        library. It is cut into windows, of which a fixed fifth is held out. An example is one.
    layers, width, heads, context
        The blocks, the size of an embedding, the attention heads, and the bytes of a window.
    **options
        ``l2``, ``partition``, ``device``, ``autocast`` and ``compile``, as for `problem`. A non-IID
        partition gives nodes different stretches of the text.

    Examples
    --------
    >>> gpt(layers=1, width=16, context=8).settings()["parameters"]
    11440
    """
    given = {"layers": layers, "width": width, "heads": heads, "context": context}
    shape = {key: whole(key, value, 1, 2**16) for key, value in given.items()}
    if width % heads:
        raise ValueError(f"{heads} heads cannot share a width of {width}; make it a multiple.")
    job = f"A gpt of {layers} layers of width {width:,} and context {context:,}"
    numbers = layers * (12 * width**2 + 16 * context * width + heads * context**2)
    require_memory(24 * numbers, job, "use a smaller one")
    corpus = read_corpus(data)
    splits = windows(corpus, context, tokens := max(2, corpus.vocabulary))
    sizes = shape if corpus.of_bytes else shape | {"tokens": tokens}
    made = problem(partial(GPT, **sizes), splits, **options)
    changed = "".join(f",{key}={size}" for key, size in shape.items() if size != _DEFAULTS[key])
    return replace(made, factory=replace(made.factory, label=f"gpt{changed}"))


class GPT(nn.Module):
    """Learned positions, blocks that normalise first, no biases, and an output layer of its own."""

    def __init__(
        self, *, layers: int, width: int, heads: int, context: int, tokens: int = 256
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.output = nn.Linear(width, tokens, bias=False)
        for embedding in self.tokens.weight, self.positions:  # GPT-2's 0.02 stalls narrow models.
            nn.init.normal_(embedding, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        """Return the logits of each next token, in the shape ``(batch, length, tokens)``."""
        x = self.tokens(text.long()) + self.positions[: text.shape[1]]
        return self.output(self.norm(self.blocks(x)))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        dense, self.heads = partial(nn.Linear, bias=False), heads
        self.norm = nn.LayerNorm(width, bias=False)
        self.attention_in, self.attention_out = dense(width, 3 * width), dense(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            dense(width, 4 * width),
            nn.GELU(),
            dense(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        heads = self.attention_in(self.norm(x)).view(batch, length, 3, self.heads, -1)
        queries, keys, values = (part.transpose(1, 2) for part in heads.unbind(2))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.perceptron(x)
