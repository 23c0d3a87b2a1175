"""Any module, loss and data set as a problem."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from eigengossip.algorithms.layout import Layout
from eigengossip.core.limits import number
from eigengossip.core.tensors import CPU, precision, require_device
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems import partitions
from eigengossip.problems.data.text import STDLIB
from eigengossip.problems.partitions import Partition, Partitions
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.linearised import Survey
from eigengossip.torch.data.on_device import DeviceSplit
from eigengossip.torch.data.reading import Split
from eigengossip.torch.data.records import as_pairs
from eigengossip.torch.data.splits import Splits, splits
from eigengossip.torch.engine.replicas import Replicas
from eigengossip.torch.generators import forked_state
from eigengossip.torch.models import hugging_face, losses, trials
from eigengossip.torch.models.factory import Factory, Model, description
from eigengossip.torch.models.losses import Loss
from eigengossip.torch.models.nodes import NODE_LOSS_PAIRS, NeuralTask
from eigengossip.torch.models.survey import survey

_FEWEST_STACKED = 4  # If fewer nodes fit at once, each is work enough, and a loop is faster.
_TRIAL_BATCH = 2  # the fewest examples that batch normalisation trains on


class Size(NamedTuple):
    """How many numbers a model trains, and how many an example keeps for the backward pass."""

    parameters: int
    activations: int


@dataclass(frozen=True, eq=False, repr=False)
class NeuralProblem:
    """See `problem`."""

    factory: Factory
    data: Splits
    loss: Loss
    l2: float
    partition: Partition
    device: torch.device
    size: Size
    layout: Layout
    digest: str
    autocast: bool = False
    compile: bool = False
    _uploads: dict[tuple[Split, torch.dtype], DeviceSplit] = field(default_factory=dict, init=False)
    side_by_side = False  # PyTorch has one pool of threads.

    @property
    def notes(self) -> tuple[str, ...]:
        """What was assumed about the data."""
        return self.data.notes

    def settings(self) -> dict[str, Any]:
        """Return the model, the data, the partition and the device."""
        return {
            "model": self.factory.name,
            "parameters": self.size.parameters,
            "data": self.data.name,
            "training_examples": len(self.data.train),
            "classes": self.data.classes,
            "l2": self.l2,
            "partition": str(self.partition),
            "device": str(self.device),
            **({"context": self.data.train.shape[0]} if self.data.text else {}),
            **dict.fromkeys(self._speedups, True),
        }

    def identity(self) -> Any:
        """Return the model and the loss, the examples, the partition and the arithmetic."""
        arithmetic = self.device.type, *self._speedups
        return self.digest, self.data.identity(), self.l2, str(self.partition), *arithmetic

    def step_sizes(self) -> list[float]:
        """Return a grid that suits most networks at their usual initialisation."""
        return [0.01, 0.03, 0.1, 0.3]

    def evaluation_cost(self) -> int:
        """Count the examples evaluated, each of which takes half as long as one of training."""
        counts = len(self.data.train), len(self.data.test), NODE_LOSS_PAIRS
        return 3 * sum(min(count, self.data.evaluated or count) for count in counts)

    def footprint(self, n: int, batch_size: int) -> tuple[int, int]:
        """Count the parameters, and the inputs and activations that are alive at once."""
        if self.device.type != "cpu":  # The host holds a copy for a checkpoint, and no more.
            return n * self.size.parameters // 3, n * batch_size
        inputs = n * math.prod(self.data.train.shape)
        activations = self._at_once(n, batch_size) * self.size.activations
        return n * self.size.parameters, batch_size * (inputs + activations)

    def task(self, n: int, seed: int, batch_size: int, dtype: np.dtype[Any]) -> NeuralTask:
        """Partition the training examples among the nodes, and decide whether to stack them."""
        data, device, kind = self.data, self.device, precision(dtype)
        shares = self.partition.split(data.strata(), n, seed)
        with forked_state(device, threads=1):
            train, test = self._on_device(data.train, kind), self._on_device(data.test, kind)
            batch = _batch(train, batch_size)
            module = self.factory.build(seed, batch[0]).to(device, kind)
            loss = _placed(self.loss, device, kind)
            trials.activations(module, loss, data.classes, *batch)
            nodes = self._at_once(n, batch_size)
            stacks = trials.can_stack(module, loss, nodes, *batch, autocast=self.autocast)
            replicas = Replicas(
                module, nodes if stacks else None, autocast=self.autocast, compile=self.compile
            )
        return NeuralTask(
            replicas=replicas,
            loss=loss,
            l2=self.l2,
            classifies=data.classes is not None,
            train=train,
            test=test,
            evaluated=data.evaluated,
            shares=shares,
            weights=self.partition.weights(len(data.train)),
            batch_size=batch_size,
            block=trials.capacity(device, self.size.activations),
            seed=seed,
            device=device,
            dtype=dtype,
        )

    def survey(self, job: Job, stops: list[float]) -> Survey:
        """Measure it for a forecast, by products of its Hessian with vectors."""
        iid = self.partition.kind == "iid"
        heterogeneity = job.gossip.n / len(self.data.train) if iid else 0.0
        return survey(replace(self, partition=Partition("shared")).task, heterogeneity, job, stops)

    @property
    def _speedups(self) -> list[str]:
        return [key for key in ("autocast", "compile") if getattr(self, key)]

    def _on_device(self, split: Split, dtype: torch.dtype) -> DeviceSplit:
        """Return a split on the device, where all runs share it."""
        if (split, dtype) not in self._uploads:
            self._uploads[split, dtype] = DeviceSplit(split, self.device, dtype)
        return self._uploads[split, dtype]

    def _at_once(self, n: int, batch_size: int) -> int:
        room = trials.capacity(self.device, batch_size * self.size.activations)
        return min(n, room) if room >= _FEWEST_STACKED else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return NeuralProblem, tuple(getattr(self, f.name) for f in fields(self) if f.init)

    def __repr__(self) -> str:
        options = f"l2={self.l2:g}, partition='{self.partition}', device='{self.device}'"
        return f"problem({self.factory.name}, {self.data.name!r}, {options})"


def problem(
    model: Model | str,
    data: Any = None,
    *,
    context: int | None = None,
    test_data: Any = None,
    loss: Loss | None = None,
    l2: float = 0.0,
    partition: Partitions = "shared",
    device: str | torch.device = "cpu",
    autocast: bool = False,
    compile: bool = False,
) -> NeuralProblem:
    """Return the training of a PyTorch model as a problem for `eigengossip.simulate`.

    Nodes gossip the trainable parameters. Each keeps its own buffers and draws its own dropout.

    Parameters
    ----------
    model
        A module, whose weights are the start for every seed; it is copied and never changed. Or a
        factory, which is run under each seed: with no arguments, or with ``(input_shape, outputs)``
        if it requires two. Or ``hf:NAME``, a causal language model of Transformers, from a name on
        the hub, a folder or a ``config.json``.
    data
        Anything that `eigengossip.load_data` accepts, whose images reach the model as ``(batch,
        channels, H, W)``. Or a map-style ``Dataset`` of ``(input, target)``, whose integer inputs
        stay integers, and whose integer targets are classes. Or a data set of Transformers. For a
        causal language model it may be a corpus. The default is ``digits``, or ``stdlib``.
    context
        The tokens in a window of a corpus. The default is 128.
    test_data
        A second ``Dataset``, or a second ``(x, y)``. By default a fixed fifth is held out.
    loss
        ``loss(outputs, targets)``, a mean over the batch. The default is cross-entropy for classes
        and half the squared error for values.
    l2
        Adds ``l2/2 ||x||^2`` over the trainable parameters.
    partition
        As for `eigengossip.logistic`.
    device
        ``cpu``, ``cuda``, or one GPU, such as ``cuda:1``.
    autocast
        Compute gradients in bfloat16 where `torch.autocast` would. All else stays in float32.
    compile
        Put the gradients and the algorithm's step through `torch.compile`.

    Examples
    --------
    >>> def softmax():
    ...     return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    >>> problem(softmax, "digits", partition="iid")
    problem(softmax, 'digits', l2=0, partition='iid', device='cpu')
    """
    split, l2, device = partitions.partition(partition), number("l2", l2), require_device(device)
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise ValueError(
            f"The loss must be a function of (outputs, targets), such as nn.L1Loss(), not {loss!r}."
        )
    label = model if isinstance(model, str) else None
    model, examples = _with_examples(model, data, test_data, split, context)
    loss = _default_loss(examples) if loss is None else loss
    with forked_state(device):
        factory = Factory.of(model, examples.train.shape, examples.outputs)
        if label:
            factory = replace(factory, label=label + f",context={context}" * bool(context))
        few = examples.train.subset(np.arange(_TRIAL_BATCH) % len(examples.train))
        batch = _batch(DeviceSplit(few, device, torch.float32), _TRIAL_BATCH)
        module, loss = factory.build(0, batch[0]), _placed(loss, CPU)
        maker = None if isinstance(model, nn.Module) else model
        digest = fingerprint(description([maker, module, loss]))
        layout = Replicas(module).layout
        placed = module.to(device, torch.float32), _placed(loss, device, torch.float32)
        size = Size(layout.width, trials.activations(*placed, examples.classes, *batch))
        trials.refuse_hidden_state(*placed, examples.classes, *batch)
    return NeuralProblem(
        factory, examples, loss, l2, split, device, size, layout, digest, autocast, compile
    )


def _with_examples(
    model: Model | str, data: Any, test: Any, split: Partition, context: int | None
) -> tuple[Model, Splits]:
    if isinstance(data, Mapping) and "train" in data and test is None:  # a DatasetDict
        data, test = data["train"], data.get("validation", data.get("test"))
    named = None
    if isinstance(model, str):
        model = named = hugging_face.Named.of(model)
    causal = bool(named) or hugging_face.is_causal(model)
    data = data if data is not None else STDLIB if causal else "digits"
    if causal and hugging_face.is_corpus(data):
        config: Any = named.config() if named else model.config  # type: ignore[union-attr]
        named = named or hugging_face.Named(config.name_or_path)
        return model, hugging_face.corpus_splits(config, named, data, test, context)
    if context is not None:
        raise ValueError("context is for a causal language model on a corpus; leave it out.")
    return model, splits(as_pairs(data, causal=causal), as_pairs(test, causal=causal), split)


def _default_loss(examples: Splits) -> Loss:
    if not examples.classes:
        return losses.half_squared_error
    labels = examples.train.targets
    if (lowest := labels.min(initial=0)) < 0 and labels.ndim > 1:
        lowest = labels[labels != losses.PADDING].min(initial=0)
    if lowest < 0:
        raise ValueError(
            f"Cross-entropy needs labels from 0 up, and one is {lowest}; renumber them, "
            "make them floats if they are values, or pass a loss."
        )
    return losses.cross_entropy


def _batch(split: DeviceSplit, size: int) -> tuple[Tensor, Tensor]:
    return next(split.blocks(np.arange(size) % len(split), size))


def _placed(loss: Loss, device: torch.device, dtype: torch.dtype | None = None) -> Loss:
    """Move a copy of a loss that holds tensors, such as the weights of classes."""
    return copy.deepcopy(loss).to(device, dtype) if isinstance(loss, nn.Module) else loss
