"""Lightning's ``Trainer``, as one site of a job."""

import math
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from eigengossip.core.limits import whole
from eigengossip.gossip.building.build import Topology
from eigengossip.io.files import PathLike
from eigengossip.runtime.data.sampler import is_stream
from eigengossip.runtime.driving import Driver, Timetable, crossed
from eigengossip.runtime.optimizer import GossipOptimizer

_LOADING = "collate_fn", "num_workers", "prefetch_factor", "pin_memory", "worker_init_fn"


class GossipCallback(Callback):
    """Makes a Lightning ``Trainer`` one site of a job.

    ``fit`` then splits the data among the sites, resumes by itself, saves on SIGTERM, and leaves
    the mean of all sites in the model. Its steps, epochs and schedulers go by the job's.

    Parameters
    ----------
    gossip, **options
        The topology, and any other argument of `GossipOptimizer`.
    folder, save_steps
        Where and how often the job's checkpoints are saved. The default is ``default_root_dir``.
    split
        Whether every site is given the whole data set. If not, each reads all of its own.

    Attributes
    ----------
    optimizer
        The `GossipOptimizer`, once training has begun.

    Examples
    --------
    .. code-block:: python

        site = GossipCallback("ring:3", algorithm="diloco", survive=True)
        lightning.Trainer(max_steps=10_000, callbacks=[site]).fit(model, loader)
    """

    optimizer: GossipOptimizer

    def __init__(
        self,
        gossip: Topology,
        *,
        folder: PathLike | None = None,
        save_steps: int = 500,
        split: bool = True,
        **options: Any,
    ) -> None:
        self._gossip, self._folder, self._split, self._options = gossip, folder, split, options
        self._save_steps = whole("save_steps", save_steps)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Join the job, resume, and take this site's share of the data."""
        if trainer.fast_dev_run:
            raise ValueError(
                "Leave GossipCallback out of a fast_dev_run, or the job resumes from that."
            )
        source = trainer.fit_loop._data_source
        loader = _checked(trainer, module, source.dataloader(), split=self._split)
        length = len(loader.dataset) if self._split and not is_stream(loader.dataset) else None
        settings = {"the length of the data": length, "max_steps": trainer.max_steps}
        settings["max_epochs"] = trainer.max_epochs
        if not self._options.get("survive"):  # Such sites save together.
            settings["save_steps"] = self._save_steps
        settings |= self._options.get("settings") or {}
        options: dict[str, Any] = self._options | {"settings": settings}
        timetables = [
            Timetable(it.scheduler, it.frequency, by_epoch=it.interval == "epoch")
            for it in trainer.lr_scheduler_configs
        ]
        self.optimizer = GossipOptimizer(module, trainer.optimizers[0], self._gossip, **options)
        trainer.optimizers = [self.optimizer]
        folder = Path(self._folder or trainer.default_root_dir)
        others = {"precision": trainer.precision_plugin}
        self._driver = driver = Driver(self.optimizer, folder, others)
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        batches = driver.batches(
            *(loader.dataset, {name: getattr(loader, name) for name in _LOADING}),
            split=self._split,
            batch_size=loader.batch_size,
            accumulation=trainer.accumulate_grad_batches,
            shuffle=isinstance(loader.sampler, RandomSampler) or trainer.world_size > 1,
            seed=self._options.get("seed", 0),
            rank=place["rank"],
            ranks=place["num_replicas"],
        )
        count = (driver.steps_per_epoch or 0) * trainer.accumulate_grad_batches
        source.instance, source.name = _Epoch(batches, count), ""
        if count:
            limit = trainer.limit_train_batches
            limit = min(limit, count) if isinstance(limit, int) else int(limit * count)
            driver.steps_per_epoch = math.ceil(limit / trainer.accumulate_grad_batches)
        driver.start(timetables)
        self._catch_up(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Take SIGTERM over. Lightning's own handler would end the program without saving."""
        if handlers := trainer._signal_connector._original_handlers:
            earlier = handlers[signal.SIGTERM]
            ours = getattr(earlier, "__self__", None) is self.optimizer.peers.termination
            signal.signal(signal.SIGTERM, signal.SIG_DFL if ours else earlier)
        self._driver.listen()
        self._driver.follow(anew=True)
        self._catch_up(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        """After a step, go to the job's, and save and log if that is due."""
        before, rounds, driver = self._rounds, self.optimizer.rounds, self._driver
        if trainer.global_step == before:  # The gradients are being accumulated.
            return
        driver.follow()
        self._catch_up(trainer, stepped=True)
        if crossed(before, rounds, trainer.log_every_n_steps):
            metrics = {k: it for k, it in trainer.callback_metrics.items() if it.numel() == 1}
            if isinstance(outputs, Mapping) and torch.is_tensor(loss := outputs.get("loss")):
                metrics = {"loss": loss * trainer.accumulate_grad_batches} | metrics
            self.optimizer.log(**metrics)
            for logger in trainer.loggers:
                logger.log_metrics(self.optimizer.stats.as_dict(), rounds)
        if crossed(before, rounds, self._save_steps):
            driver.save()
        driver.look()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Save, and take the mean of all sites."""
        if not self.optimizer.closed:
            self._driver.save()
            self.optimizer.close(average=True)

    on_fit_end = on_train_end  # A job that had ended before it resumed comes to this alone.

    def on_exception(self, trainer: Trainer, module: LightningModule, *_: Any, **__: Any) -> None:
        """Leave the job."""
        if hasattr(self, "optimizer"):
            self.optimizer.close()

    def _catch_up(self, trainer: Trainer, *, stepped: bool = False) -> None:
        """Move Lightning's counts to the job's. An epoch that the job has left ends at once."""
        loop, length = trainer.fit_loop.epoch_loop, self._driver.steps_per_epoch
        self._rounds = rounds = self.optimizer.rounds
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = rounds
        loop._batches_that_stepped = rounds - stepped
        epoch, steps = divmod(rounds, length) if length else (trainer.current_epoch, rounds)
        if stepped and length and epoch != trainer.current_epoch:
            epoch, steps = epoch - 1, length
        trainer.fit_loop.epoch_progress.increment_by(epoch - trainer.current_epoch)
        if stepped:
            batches = steps * trainer.accumulate_grad_batches - loop.batch_progress.current.ready
            loop.batch_progress.increment_by(batches, is_last_batch=steps == length)


class _Epoch:
    """Each of Lightning's epochs goes on with the same iterator. A stream's has no length."""

    def __init__(self, batches: Iterator[Any], count: int) -> None:
        self._batches, self._count = batches, count

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        if not self._count:
            raise TypeError
        return self._count


def _checked(trainer: Trainer, module: LightningModule, loader: Any, *, split: bool) -> Any:
    """Return the loader, unless the job could not be driven."""
    if not (module.automatic_optimization and len(trainer.optimizers) == 1):
        raise ValueError(
            "GossipCallback needs one optimiser, which Lightning steps. With several, leave it "
            "out, and return a GossipOptimizer of their list from configure_optimizers."
        )
    plain = isinstance(loader, DataLoader) and loader.batch_size
    if not plain or not (
        is_stream(loader.dataset) or isinstance(loader.sampler, RandomSampler | SequentialSampler)
    ):
        raise ValueError(
            "GossipCallback draws the batches; give fit one DataLoader with a batch_size, and no "
            "sampler of your own."
        )
    if (is_stream(loader.dataset) or not split) and trainer.max_steps < 0:
        raise ValueError("With a stream, or with split=False, give the job's max_steps.")
    return loader
