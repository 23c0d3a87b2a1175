"""Causal language models of Transformers, and their data."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from eigengossip.algorithms.layout import Layout
from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory, whole
from eigengossip.problems.data.text import Corpus, joined, mapped, read_corpus, text_column
from eigengossip.problems.variants import PREFIX, is_named
from eigengossip.runtime.layout import layout_of
from eigengossip.torch.data.records import first_of
from eigengossip.torch.data.splits import Splits
from eigengossip.torch.data.windows import windows

_CONTEXT, _BATCH = 128, 256
_WEIGHTS = "*.safetensors", "pytorch_model*.bin"
_TOKENIZERS = "tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model"
_NO_CODE = {"trust_remote_code": False}


@dataclass(frozen=True)
class Named:
    """A model on the hub, in a folder, or in a ``config.json``. Called, it makes the module."""

    name: str

    @classmethod
    def of(cls, text: str) -> "Named":
        """Read ``hf:NAME``."""
        if not is_named(text) or not (name := text.strip()[len(PREFIX) :].strip()):
            raise ValueError(
                f"A model must be a torch.nn.Module, a factory or {PREFIX}NAME, not {text!r}."
            )
        return cls(name)

    def __call__(self) -> nn.Module:
        """Load its weights, or draw them if it has none."""
        require_memory(16 * self.layout().width, f"Training {self.name}", "use a smaller model")
        with self._loading() as library:
            path, kind = Path(self.name).expanduser(), library.AutoModelForCausalLM
            if path.is_file() or (path.is_dir() and not _has(path, _WEIGHTS)):
                return kind.from_config(self.config(), **_NO_CODE).float()
            return kind.from_pretrained(self._place, config=self.config(), **_NO_CODE).float()

    def config(self) -> Any:
        """Return its configuration."""
        with self._loading() as library:
            config = library.AutoConfig.from_pretrained(self._place, **_NO_CODE)
        config.use_cache = False
        return config

    def layout(self) -> Layout:
        """Return its trainable tensors, without making them."""
        with self._loading() as library, torch.device("meta"):
            model = library.AutoModelForCausalLM.from_config(self.config(), **_NO_CODE)
        return layout(model)

    def tokenizer(self) -> Any:
        """Return its tokenizer, or None if it is a local one that has none."""
        path = Path(self.name).expanduser()
        folder = path.parent if path.is_file() else path
        if not self.name or (path.exists() and not _has(folder, _TOKENIZERS)):
            return None
        with self._loading() as library:
            place = str(folder) if path.exists() else self.name
            return library.AutoTokenizer.from_pretrained(place, **_NO_CODE)

    @property
    def _place(self) -> str:
        return os.path.expanduser(self.name)  # noqa: PTH111

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        try:
            import transformers
        except ImportError:
            raise ValueError(
                f"{PREFIX}{self.name} needs eigengossip[text]; install that."
            ) from None
        transformers.utils.logging.disable_progress_bar()
        try:
            yield transformers
        except (OSError, ValueError, KeyError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(
                f"Cannot load {self.name} as a causal language model ({reason}); give a name on "
                "the hub, a folder or a config.json."
            ) from error


def layout(model: nn.Module | str) -> Layout:
    """Return the trainable tensors of a model and their type, for the ``parameters`` of a plan.

    For ``hf:NAME``, they come from its configuration, and no weights are loaded.

    Examples
    --------
    >>> found = layout(nn.Linear(3, 2).bfloat16())
    >>> found.width, found.itemsize
    (8, 2)
    """
    if not isinstance(model, nn.Module):
        return Named.of(model).layout()
    named = {key: p for key, p in model.named_parameters() if p.requires_grad}
    return replace(
        layout_of(model, named), itemsize=max((p.itemsize for p in named.values()), default=4)
    )


def is_causal(model: Any) -> bool:
    """Return whether a model is one of Transformers that predicts the next token, or holds one."""
    names = (type(it).__name__ for it in model.modules()) if isinstance(model, nn.Module) else ()
    return hasattr(model, "config") and any(
        it.endswith(("CausalLM", "LMHeadModel")) for it in names
    )


def is_corpus(data: Any) -> bool:
    """Return whether data are text or tokens, and not examples that have their own targets."""
    if isinstance(data, str | os.PathLike):
        return True
    first = first_of(data)
    if not isinstance(first, Mapping):
        return isinstance(first, str)
    return "labels" not in first or "input_ids" not in first


def corpus_splits(config: Any, named: Named, data: Any, test: Any, context: int | None) -> Splits:
    """Return the windows of a corpus, in the tokens of a model."""
    config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or 2**20
    context = whole("context", min(_CONTEXT, longest) if context is None else context, 1, longest)
    tokenizer = cache(named.tokenizer)
    corpora = [None if it is None else _corpus(it, tokenizer) for it in (data, test)]
    for corpus in filter(None, corpora):
        if corpus.vocabulary > config.vocab_size:
            raise ValueError(
                f"{corpus.name} has tokens up to {corpus.vocabulary - 1:,}, and the model knows "
                f"{config.vocab_size:,}; give it the tokens of its own tokenizer."
            )
    assert corpora[0]
    if corpora[0].of_bytes:
        notes = (*corpora[0].notes, "The model has no tokenizer, so it reads the text as bytes.")
        corpora[0] = replace(corpora[0], notes=notes)
    return windows(corpora[0], context, config.vocab_size, corpora[1])


def _corpus(data: Any, tokenizer: Callable[[], Any]) -> Corpus:
    tokenize = tokenizer() and partial(_tokenized, tokenizer())
    if isinstance(data, str | os.PathLike):
        return read_corpus(data, tokenize)
    name, first = type(data).__name__, data[0]
    batches = (range(k, min(k + _BATCH, len(data))) for k in range(0, len(data), _BATCH))
    if isinstance(first, Mapping) and "input_ids" in first:
        tokens = (np.concatenate([_unpadded(data[k]) for k in own]) for own in batches)
        return Corpus(name, [mapped(it.astype("<u4").tobytes() for it in tokens).view("<u4")])
    column = None if isinstance(first, str) else text_column(first, "The data set")
    texts = ([data[k] if column is None else data[k][column] for k in own] for own in batches)
    return joined(name, (list(filter(None, it)) for it in texts), tokenize)


def _unpadded(example: Mapping[str, Any]) -> Array:
    tokens = np.asarray(example["input_ids"])
    return tokens[np.asarray(example.get("attention_mask", tokens >= 0), bool)]


def _tokenized(tokenizer: Any, documents: list[str]) -> Array:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    rows = tokenizer(documents, verbose=False, return_attention_mask=False)["input_ids"]
    return np.fromiter(
        chain.from_iterable(row + end * (row[-1:] != end) for row in rows), np.uint32
    )


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(it)) for it in patterns)
