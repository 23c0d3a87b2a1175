"""The mean of the sites' latest models, as a file or as a folder of Transformers."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from eigengossip.io import files
from eigengossip.runtime.merging.saved import TRAINER_STATE, Saved, latest, trainer_checkpoints
from eigengossip.runtime.merging.tensors import Stored, read_safetensors, write_safetensors

#: The share of the job's rounds by which a site may be behind, and still be merged.
_MOST_BEHIND = 0.1
_OF_TRAINING = re.compile(rf".*\.(safetensors|bin|pt|pth|index\.json)|{TRAINER_STATE}|\..*")
_ADAPTER = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")  # which PEFT drops as it saves


@dataclass(frozen=True)
class Merged:
    """What `merge` has found and written.

    Attributes
    ----------
    rounds
        For each site that has a checkpoint, the round of its latest.
    merged, left_out, missing
        The sites that are in the mean, those that are stale, and those without a checkpoint.
    notes
        What the user should know of those, in sentences.
    """

    out: Path
    rounds: dict[int, int]
    merged: tuple[int, ...]
    left_out: tuple[int, ...]
    missing: tuple[int, ...]
    notes: tuple[str, ...]


def merge(folders: files.PathLike | Iterable[files.PathLike], out: files.PathLike) -> Merged:
    """Write the mean of the sites' latest checkpoints, a chunk at a time.

    If their rounds agree, it is the model of `GossipOptimizer.averaged`. A site is left out if it
    is over a tenth of the rounds behind, or has trained apart from the model that prevails.

    Parameters
    ----------
    folders
        Those of `save_checkpoint`, of `train`, or of a framework. One may hold several sites.
    out
        A ``.safetensors`` file, for the model's own names. Frozen parameters are not in it. For
        Trainer's checkpoints it may instead be a folder, for ``from_pretrained``.
    """
    given = [folders] if isinstance(folders, str | PathLike) else list(folders)
    places, target = [Path(it).expanduser() for it in given], Path(out).expanduser()
    notes: list[str] = []
    for place in places:
        if not place.exists():
            raise FileNotFoundError(f"{place} does not exist; copy that site's checkpoints here.")
    template = None if target.suffix == ".safetensors" else _template(places, target)
    if not (found := latest(places, notes)):
        raise ValueError(" ".join(["No site has a sound checkpoint.", *notes]))
    best = reduce(lambda a, b: a if a.version.prevails(b.version) else b, found.values())
    chosen = {site: it for site, it in found.items() if _belongs(it, best, notes)}
    missing = tuple(site for site in range(best.nodes) if site not in found)
    notes += [f"Site {site} is missing; add its folder, if it has one." for site in missing]
    first = next(iter(chosen.values()))
    tensors = dict(_means(chosen))
    tensors |= {alias: tensors[name] for alias, name in first.ties.items() if name in tensors}
    if template:
        _write_folder(target, template, tensors, first)
    else:
        write_safetensors(target, tensors)
        if first.frozen:
            notes.append("The file has no frozen parameters; load it with strict=False.")
    rounds = {site: it.version.rounds for site, it in found.items()}
    left_out = tuple(site for site in found if site not in chosen)
    return Merged(target, rounds, tuple(chosen), left_out, missing, tuple(notes))


def _belongs(saved: Saved, best: Saved, notes: list[str]) -> bool:
    """Return whether a site's model goes into the mean, and add a note if it is behind."""
    own, theirs = saved.version, best.version
    if _shapes(saved) != _shapes(best):
        raise ValueError(f"{saved.path} and {best.path} are of different jobs; give those of one.")
    behind, site = theirs.rounds - own.rounds, f"Site {own.site}"
    if own.site not in theirs.members and theirs.site not in own.members:
        notes.append(f"{site} is left out, as it has trained apart from site {theirs.site}.")
        return False
    near = behind <= _MOST_BEHIND * theirs.rounds
    if behind > 0:
        fate = "is merged all the same" if near else "is left out"
        lag = "a round" if behind == 1 else f"{behind:,} rounds"
        notes.append(f"{site} is {lag} behind site {theirs.site}, and {fate}.")
    return near


def _shapes(saved: Saved) -> dict[str, tuple[int, ...]]:
    return {name: saved.tensors[name].shape for name in saved.trained}


def _means(sites: Mapping[int, Saved]) -> Iterator[tuple[str, Stored]]:
    """Yield each tensor. One that has no mean, such as a count, is the lowest site's."""
    first = next(iter(sites.values()))
    for name, own in first.tensors.items():
        alike = {site: it.tensors[name] for site, it in sites.items() if name in it.tensors}
        numbers = own.dtype.is_floating_point or own.dtype.is_complex
        one_shape = all(it.shape == own.shape for it in alike.values())
        if numbers and one_shape and name not in first.local:
            own = own._replace(read=partial(_mean, name, alike, name in first.trained))
        yield name, own


def _mean(name: str, tensors: Mapping[int, Stored], trained: bool, columns: slice) -> Tensor:
    total, (first, *_) = torch.zeros(()), tensors.values()
    for site, it in tensors.items():
        values = it.read(columns).to(torch.complex128 if it.dtype.is_complex else torch.float64)
        if trained and not values.isfinite().all():
            raise ValueError(f"{name} is not finite at site {site}; leave that site's folder out.")
        total = total + values
    return (total / len(tensors)).to(first.dtype)


def _template(folders: Iterable[Path], target: Path) -> Path:
    """Return Trainer's latest checkpoint, which has the model's configuration."""
    if not (found := [it for folder in folders for it in trainer_checkpoints(folder)]):
        raise ValueError(
            f"Only Trainer's checkpoints make a folder; write to a file, as {target}.safetensors."
        )
    if target.is_file() or _OF_TRAINING.fullmatch(target.name) or (target / TRAINER_STATE).exists():
        raise ValueError(f"Cannot write to {target}; give a new folder, or a .safetensors file.")
    return max(found)[1]


def _write_folder(target: Path, template: Path, tensors: dict[str, Stored], first: Saved) -> None:
    """Write the tensors that the template has, unless Transformers has renamed those."""
    adapter, stored = (template / "adapter_config.json").exists(), read_safetensors(template)
    trained = set(first.trained)
    if adapter:
        tensors = {_ADAPTER.sub("", name): tensors[name] for name in trained}
    elif trained <= stored.keys() | {name for alias, name in first.ties.items() if alias in stored}:
        tensors = {name: it for name, it in tensors.items() if name in stored}
    elif first.frozen - stored.keys():
        raise ValueError(
            f"{template} lacks the model's frozen parameters under their own names; merge into a "
            ".safetensors file, and load that into the model with strict=False."
        )
    else:
        stored = {name: stored[name] for name in first.frozen}
    name = "adapter_model.safetensors" if adapter else "model.safetensors"
    write_safetensors(target / name, stored | tensors)
    for path in template.iterdir():
        if path.is_file() and not _OF_TRAINING.fullmatch(path.name):
            with files.replacing(target / path.name) as scratch:
                shutil.copyfile(path, scratch)
