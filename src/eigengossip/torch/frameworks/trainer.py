"""Transformers' ``Trainer``, as one site of a job."""

import inspect
import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from eigengossip.gossip.building.build import Topology
from eigengossip.runtime.checkpoints import file
from eigengossip.runtime.data.sampler import is_stream
from eigengossip.runtime.driving import Driver, Timetable, crossed
from eigengossip.runtime.optimizer import GossipOptimizer

_OPTIONS = set(inspect.signature(GossipOptimizer).parameters) - {"model", "optimizer", "gossip"}
_ENDLESS = 2**40  # steps, until the sites have agreed on the length of an epoch
_HISTORY = (
    *("log_history", "total_flos", "num_input_tokens_seen"),
    *("best_metric", "best_global_step"),
)


class GossipTrainer(Trainer):
    """Takes the place of ``transformers.Trainer`` at each site of a job.

    ``train()`` splits the data among the sites, resumes from ``output_dir`` by itself, saves on
    SIGTERM, and leaves the mean of all sites in the model. ``max_steps`` is the job's, and the
    schedule, the evaluations and the checkpoints go by the job's step.

    Parameters
    ----------
    gossip
        The topology. Any other argument of `GossipOptimizer` may be given too, beside Trainer's.
    split
        Whether every site is given the whole data set. If not, each reads all of its own.

    Attributes
    ----------
    gossip_optimizer
        The `GossipOptimizer`, once training has begun.

    Examples
    --------
    .. code-block:: python

        trainer = GossipTrainer(
            model, arguments, train_dataset=data, gossip="ring:3", algorithm="diloco", survive=True
        )
        trainer.train()
    """

    gossip_optimizer: GossipOptimizer

    def __init__(self, *args: Any, gossip: Topology, split: bool = True, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _OPTIONS & kwargs.keys()}
        super().__init__(*args, **kwargs)
        self._site = _SiteCallback(self, gossip, split, options)
        # It comes first, so that all other callbacks see the job's step and the mean model.
        self.callback_handler.callbacks.insert(0, self._site)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train up to the job's last step, from the latest checkpoint of any site."""
        self._site.prepare(resume_from_checkpoint)
        try:
            return super().train(None, *args, **kwargs)
        finally:
            self._site.close()

    def get_train_dataloader(self) -> Any:
        """Return this rank's batches, which have no end."""
        return _Batches(lambda: self._site.batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Return the batches of a step, unless the sites stop before it."""
        self._site.driver.look()
        return super().get_batch_samples(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Pass Trainer's numbers on to ``eigengossip status``, and add the gossip's to them."""
        if "train_steps_per_second" in logs:
            examples = self.get_total_train_batch_size(self.args)
            logs["train_samples_per_second"] = round(logs["train_steps_per_second"] * examples, 3)
        if (optimizer := getattr(self, "gossip_optimizer", None)) and not optimizer.closed:
            optimizer.log(**{k: it for k, it in logs.items() if k.endswith(("loss", "grad_norm"))})
            logs |= optimizer.stats.as_dict() if "loss" in logs else {}
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Save the model. Sites that share the folder take turns."""
        with self._folder_lock():
            super().save_model(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self.control.should_training_stop:  # The job may have ended before it resumed.
            super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._site.driver.save()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Write the configuration of a sharded model. The job's checkpoint has all else."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self.args.should_save and not any(Path(output_dir).glob("*.safetensors")):
            config = getattr(model, "active_peft_config", getattr(model, "config", None))
            for each in config, self.processing_class:
                if save := getattr(each, "save_pretrained", None):
                    save(output_dir)

    def _export(self) -> None:
        """Write Trainer's own checkpoint, after each of the job's."""
        self._site.catch_up()
        with self._folder_lock():
            super()._save_checkpoint(self.model_wrapped, None)

    def _folder_lock(self) -> AbstractContextManager[Any]:
        lock = Path(self.args.output_dir, ".sites.lock").absolute()
        return FileLock(lock, is_singleton=True) if self.args.should_save else nullcontext()


class _Batches:
    """Each of Trainer's epochs goes on with the same iterator, which does not exist at first."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class _SiteCallback(TrainerCallback):
    """Joins the job once Trainer has wrapped the model, and keeps Trainer at the job's step."""

    driver: Driver
    batches: Iterator[Any]

    def __init__(
        self, trainer: GossipTrainer, gossip: Topology, split: bool, options: dict[str, Any]
    ) -> None:
        self._trainer, self._gossip, self._split, self._options = trainer, gossip, split, options
        self._unwrapped: torch.optim.Optimizer | None = None

    def prepare(self, resumed: Any) -> None:
        """Refuse what cannot work, before any other site has to wait for this one."""
        args, data = self._trainer.args, self._trainer.train_dataset
        if data is None:
            raise ValueError("Training needs a train_dataset.")
        streamed = is_stream(data)
        self._length = len(data) if self._split and not streamed else None
        save_together = not self._options.get("survive")
        refused = {
            "auto_find_batch_size": args.auto_find_batch_size,
            "load_best_model_at_end": args.load_best_model_at_end,
            "sampling by length": args.train_sampling_strategy not in ("random", "sequential"),
            "evaluating a stream by epoch": streamed and args.eval_strategy == "epoch",
            "saving by epoch, with a stream or with split=False": args.save_strategy == "epoch"
            and (streamed or (save_together and not self._split)),
        }
        for name in filter(refused.get, refused):
            raise ValueError(f"GossipTrainer does not support {name}; leave it out.")
        if self._length is None and args.max_steps <= 0:
            raise ValueError("With a stream, or with split=False, give the job's max_steps.")
        self._plain_state = _plain_trainer_state(Path(args.output_dir), resumed)
        self._max_steps, args.max_steps = args.max_steps, max(args.max_steps, 0) or _ENDLESS

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, args.max_steps = self._trainer, self._max_steps
        trainer.gossip_optimizer = optimizer = self._wrap(args)
        others = {"history": self} | ({"scaler": it} if (it := trainer.accelerator.scaler) else {})
        timetable = Timetable(trainer.lr_scheduler)
        if self._plain_state:
            optimizer.load_state_dict(self._plain_state)
            self._plain_state = None
        self.driver = driver = Driver(optimizer, args.output_dir, others, trainer._export)
        self.batches = self._batches(args, driver)
        if args.max_steps <= 0:
            state.max_steps = math.ceil(args.num_train_epochs * (driver.steps_per_epoch or 0))
            state.compute_steps(args, state.max_steps)
            if trainer._created_lr_scheduler and timetable.counts:
                timetable.rewind()
                trainer.lr_scheduler = None
                trainer.callback_handler.lr_scheduler = trainer.create_scheduler(state.max_steps)
                timetable = Timetable(trainer.lr_scheduler)
        driver.start([timetable])
        state.num_train_epochs = math.ceil(state.max_steps / (driver.steps_per_epoch or math.inf))
        self._before = optimizer.rounds
        self.catch_up()
        control.should_training_stop = optimizer.rounds >= state.max_steps
        driver.listen()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.driver.follow()
        self.catch_up()
        due, self._before = partial(crossed, self._before, state.global_step), state.global_step
        control.should_log |= args.logging_strategy == "steps" and due(state.logging_steps)
        control.should_save |= args.save_strategy == "steps" and due(state.save_steps)
        if args.eval_strategy == "steps" and state.global_step >= args.eval_delay:
            control.should_evaluate |= due(state.eval_steps)
        control.should_epoch_stop |= due(self.driver.steps_per_epoch)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._trainer.gossip_optimizer.close(average=True)

    def catch_up(self) -> None:
        """Move Trainer to the job's step. Its mean losses stay those of the steps that it took."""
        trainer, state = self._trainer, self._trainer.state
        skipped = self.driver.optimizer.rounds - state.global_step
        trainer._globalstep_last_logged += skipped
        trainer._initial_global_step += skipped
        state.global_step += skipped
        endless = not self.driver.steps_per_epoch
        state.epoch = state.global_step / state.max_steps if endless else self.driver.epoch

    def close(self) -> None:
        """Leave the job, and give Trainer its own optimiser back."""
        trainer = self._trainer
        trainer.args.max_steps, self.batches = self._max_steps, iter(())
        if self._unwrapped:
            self._use(self._unwrapped)
            self._unwrapped = None
            trainer.gossip_optimizer.close()

    def state_dict(self) -> str:
        """Return what Trainer has logged and counted."""
        return json.dumps({key: getattr(self._trainer.state, key) for key in _HISTORY})

    def load_state_dict(self, state: str) -> None:
        """Restore what `state_dict` returned."""
        own = self._trainer.state
        for key, value in json.loads(state).items():
            setattr(own, key, value)
        best = Path(self._trainer.args.output_dir, f"checkpoint-{own.best_global_step}")
        own.best_model_checkpoint = str(best) if best.is_dir() else None

    def _wrap(self, args: Any) -> GossipOptimizer:
        trainer, options = self._trainer, self._options
        duration = args.max_steps if args.max_steps > 0 else f"{args.num_train_epochs} epochs"
        settings = {
            "the length of the data": self._length,
            "data_seed": args.data_seed,
            "max_steps": duration,
        }
        if not options.get("survive"):  # Such sites save together.
            settings["the saving"] = f"{args.save_strategy}, {args.save_steps}"
        options = options | {"settings": settings | dict(options.get("settings") or {})}
        unwrapped = trainer.optimizer.optimizer
        while hasattr(
            unwrapped, "accelerator_state"
        ):  # Each call of train has wrapped it once more.
            unwrapped = unwrapped.optimizer
        optimizer = GossipOptimizer(trainer.model, unwrapped, self._gossip, **options)
        self._unwrapped = unwrapped
        self._use(optimizer)
        return optimizer

    def _use(self, optimizer: torch.optim.Optimizer) -> None:
        """Put an optimiser into Accelerate's wrapper, which the scheduler and the scaler know."""
        wrapper = self._trainer.optimizer
        type(wrapper).__init__(wrapper, optimizer, device_placement=False, scaler=wrapper.scaler)

    def _batches(self, args: Any, driver: Driver) -> Iterator[Any]:
        trainer = self._trainer
        size, accumulation = args.train_batch_size, args.gradient_accumulation_steps
        ranks = trainer.get_total_train_batch_size(args) // (size * accumulation)
        loading = {
            "collate_fn": trainer._get_collator_with_removed_columns(trainer.data_collator),
            "num_workers": args.dataloader_num_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        }
        return driver.batches(
            *(trainer.train_dataset, loading),
            split=self._split,
            batch_size=size,
            accumulation=accumulation,
            shuffle=args.train_sampling_strategy != "sequential",
            seed=self._options.get("seed", 0) if args.data_seed is None else args.data_seed,
            rank=args.process_index // (args.world_size // ranks),
            ranks=ranks,
        )


def _plain_trainer_state(folder: Path, resumed: Any) -> Any:
    """Return the state that a plain Trainer has saved of a `GossipOptimizer`, if there is no later.

    Checkpoints that the job could not go on from are refused, as it would overwrite them.
    """
    last = folder.is_dir() and get_last_checkpoint(folder)
    if isinstance(resumed, str | Path) and not (
        last and Path(resumed).resolve() == Path(last).resolve()
    ):
        raise ValueError(
            f"GossipTrainer resumes from the latest checkpoint in {folder}. To start from "
            f"{resumed}, load that by from_pretrained, and give a new output_dir."
        )
    if not last or any(folder.glob("site-*")):
        return None
    path = Path(last, "optimizer.pt")
    if not (path.exists() and "gossip" in (saved := file.load(path, verify=True))):
        raise ValueError(
            f"{last} is no checkpoint of a job of sites, and would be overwritten. To start from "
            "its model, load that by from_pretrained, and give a new output_dir."
        )
    return saved
