"""A user's module or factory, as a source of private copies."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from eigengossip.core.draws import Purpose
from eigengossip.core.tensors import CPU
from eigengossip.torch.engine.replicas import evaluating
from eigengossip.torch.generators import reseed

#: A module, or what makes one from nothing or from ``(input_shape, outputs)``.
Model: TypeAlias = nn.Module | Callable[..., nn.Module]


@dataclass(frozen=True, eq=False)
class Factory:
    """A module whose weights every seed starts from, or a factory with its arguments."""

    source: Model
    arguments: tuple[Any, ...] = ()
    label: str | None = None  # of a built-in model with options

    @classmethod
    def of(cls, model: Model, input_shape: tuple[int, ...], outputs: int) -> "Factory":
        """Copy a module, so that neither side sees the other's changes, or prepare a factory."""
        if isinstance(model, nn.Module):
            return cls(_copy(model).cpu())
        if callable(model):
            for arguments in ((), (input_shape, outputs)):
                with suppress(TypeError, ValueError):
                    inspect.signature(model).bind(*arguments)
                    return cls(model, arguments)
        raise ValueError(
            "The model must be a torch.nn.Module, or a function that makes one from no arguments "
            f"or from (input_shape, outputs), not {getattr(model, '__name__', model)!r}."
        )

    @property
    def name(self) -> str:
        """The name of the factory, or of the module's class."""
        source = self.source.func if isinstance(self.source, partial) else self.source
        return self.label or getattr(source, "__name__", type(source).__name__).strip("_<>")

    @property
    def reference(self) -> str:
        """What ``--model`` calls it: a built-in network's name, or else ``module:name``."""
        module = getattr(self.source, "__module__", "")
        return (
            self.name
            if self.label or module.startswith("eigengossip.")
            else f"{module}:{self.name}"
        )

    def build(self, seed: int, inputs: Tensor) -> nn.Module:
        """Return a new module on the CPU, in training mode. Lazy layers are sized to the inputs.

        It reseeds the global generators, so it belongs inside `forked_state`.
        """
        reseed(CPU, seed, Purpose.INITIALISATION)
        made = self.source if isinstance(self.source, nn.Module) else self.source(*self.arguments)
        if not isinstance(made, nn.Module):
            raise ValueError(
                f"{self.name} must return a torch.nn.Module, not a {type(made).__name__}."
            )
        module = _copy(made).cpu()  # A factory may hand out a module that its owner still uses.
        if hasattr(getattr(module, "config", None), "use_cache"):  # That is for generating text.
            module.config.use_cache = False  # type: ignore[union-attr]
        if not module.training:  # If only parts are in evaluation mode, that is on purpose.
            module.train()
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            _size_lazy_layers(module, inputs.cpu())
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained or any(parameter.is_complex() for parameter in trained):
            raise ValueError(
                f"{self.name} has {'complex' if trained else 'no'} parameters to train; "
                "give it real ones with requires_grad=True."
            )
        return module


def failure_on(inputs: Tensor, error: Exception) -> ValueError:
    """Return the error to raise when a model has failed on these inputs."""
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return ValueError(
        f"The model or its loss fails on a batch of shape {tuple(inputs.shape)} "
        f"({type(error).__name__}: {reason}); make them fit the data and the batch size."
    )


def _size_lazy_layers(module: nn.Module, inputs: Tensor) -> None:
    try:
        with evaluating(module.float()):
            module(inputs.float() if inputs.is_floating_point() else inputs)
    except Exception as error:
        raise failure_on(inputs, error) from error


def _copy(module: nn.Module) -> nn.Module:
    """Copy deeply, also where a layer keeps a tensor that it computed, as weight norm does."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ValueError("TorchScript cannot take each node's weights; give the module unscripted.")
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    kept = [v for part in module.modules() for v in vars(part).values() if isinstance(v, Tensor)]
    memo: dict[int, Any] = {id(v): v.detach().clone() for v in kept if not v.is_leaf}
    for buffer in filter(nn.parameter.is_lazy, module.buffers()):
        memo[id(buffer)] = nn.UninitializedBuffer()
    return copy.deepcopy(module, memo)


def description(value: Any) -> Any:
    """Return the code, options and weights of a module or a function, without any addresses."""
    if isinstance(value, BuiltinFunctionType):
        return value.__name__
    if isinstance(value, nn.Module):
        own = {key: description(v) for key, v in vars(value).items() if "hook" not in key}
        # Hooks are stored under numbers that count all the hooks of the process.
        hooks = {
            k: list(v.values())
            for k, v in vars(value).items()
            if "hook" in k and isinstance(v, dict) and v
        }
        return type(value), own, hooks
    if isinstance(value, nn.Parameter):
        return value.requires_grad, value
    if isinstance(value, dict):
        return [(key, description(v)) for key, v in value.items()]
    return [description(v) for v in value] if isinstance(value, list | tuple) else value
