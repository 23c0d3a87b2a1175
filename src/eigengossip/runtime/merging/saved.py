"""Finding each site's latest checkpoint, whichever release or framework has written it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eigengossip.runtime.checkpoints import file, snapshot
from eigengossip.runtime.checkpoints.file import DamagedError
from eigengossip.runtime.merging.tensors import Stored, read_safetensors
from eigengossip.runtime.protocol.version import ModelVersion
from eigengossip.runtime.row import plain_name
from eigengossip.runtime.shards.share import Box

TRAINER_STATE = "trainer_state.json"
_FILES = re.compile(r"round-\d+\.(pt|partial)|optimizer\.(pt|bin)|.*\.ckpt")
_PARAMETER = "the parameter "


@dataclass(frozen=True)
class Saved:
    """One site's model.

    Attributes
    ----------
    nodes
        How many sites its job had, as far as it says.
    trained, frozen, local
        The names of the parameters that are gossiped, of those that the checkpoint leaves out, and
        of those that stay on their site.
    ties
        The first name of each tied parameter, by its other names.
    """

    path: Path
    version: ModelVersion
    nodes: int
    tensors: dict[str, Stored]
    trained: Set[str]
    frozen: Set[str] = frozenset()
    local: Set[str] = frozenset()
    ties: dict[str, str] = field(default_factory=dict)


def latest(folders: Sequence[Path], notes: list[str]) -> dict[int, Saved]:
    """Return each site's latest intact checkpoint, and add a note on each that is passed over."""
    parts = defaultdict[tuple[int, int], dict[Path, Any]](dict)  # by site and round
    runs: dict[str, tuple[Path, ModelVersion]] = {}
    weights = defaultdict[Path, dict[int, Path]](dict)  # of sites with no other checkpoints
    for folder in folders:
        states = list(_states(folder, notes))
        for path, own in states:
            parts[own["rank"], own["rounds"]][path] = own
            runs[own.get("lineage", "")] = path, snapshot.version(own, 0)
        exports = [] if states else sorted(trainer_checkpoints(folder), key=lambda it: it[1])
        for rounds, path in exports:
            weights[path if path == folder else path.parent][rounds] = path
        if not (states or exports):
            raise FileNotFoundError(
                f"{folder} has no checkpoint that can be read. Give each site's folder of "
                "save_checkpoint or of train, or its Trainer's output_dir. " + " ".join(notes)
            )
    for (path, ours), (other, theirs) in combinations(runs.values(), 2):
        if not ours.related(theirs):
            raise ValueError(f"{path} and {other} are of different jobs; give those of one.")
    if parts and weights:
        raise ValueError(
            f"{next(iter(weights))} has weights alone, which do not say whose they are; give that "
            "site's whole output_dir, as for the others."
        )
    readers: dict[tuple[int, int], Callable[[], Saved]]
    readers = {key: partial(_from_states, states) for key, states in parts.items()}
    for site, saved in enumerate(weights.values()):
        for rounds, path in saved.items():
            readers[site, rounds] = partial(_from_weights, path, site, rounds, len(weights))
    found: dict[int, Saved] = {}
    for site, rounds in sorted(readers, reverse=True):
        try:
            found[site] = found.get(site) or readers[site, rounds]()
        except DamagedError as error:
            which = f"The checkpoint of site {site} at round {rounds}"
            notes.append(f"{which} is passed over: {error}.")
    return dict(sorted(found.items()))


def trainer_checkpoints(folder: Path) -> Iterator[tuple[int, Path]]:
    """Yield the step and the folder of each that Trainer has finished writing."""
    for path in folder.rglob(TRAINER_STATE):
        with suppress(ValueError, KeyError, TypeError):
            yield int(json.loads(path.read_bytes())["global_step"]), path.parent


def _states(folder: Path, notes: list[str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the files that hold a `GossipOptimizer`'s state, in the order of their ranks."""
    within = (it for it in folder.rglob("*") if "given-up" not in it.relative_to(folder).parts)
    paths = [folder] if folder.is_file() else [it for it in within if _FILES.fullmatch(it.name)]
    for path in sorted(paths, key=lambda it: list(map(int, re.findall(r"\d+", str(it))))):
        try:
            if path.is_file() and (own := _state(path)):
                yield path, own
        except DamagedError as error:
            notes.append(f"{error}.")


def _state(path: Path) -> dict[str, Any] | None:
    found = file.load(path, verify=False)
    for key in "optimizer", "optimizer_states", 0, "gossip":  # Ours, Lightning's and any other's
        with suppress(LookupError, TypeError):
            found = found[key]
    if not isinstance(found, dict) or found.get("format") != snapshot.FORMAT:
        return None
    if found["version"] > snapshot.VERSION:
        raise ValueError(f"{path} is from a later release; upgrade eigengossip.")
    return found


def _from_weights(folder: Path, site: int, rounds: int, nodes: int) -> Saved:
    if not (tensors := read_safetensors(folder)):
        raise DamagedError(f"{folder} has no safetensors file")
    version = ModelVersion(rounds, rounds * nodes, site, frozenset(range(nodes)))
    return Saved(folder, version, nodes, tensors, frozenset(tensors))


def _from_states(files: dict[Path, Any]) -> Saved:
    """Put a site's model together from its ranks' files. If it is not sharded, one will do."""
    (path, own), *rest = files.items()
    file.check_archive(path, verify=True)
    forms = {
        plain_name(key.removeprefix(_PARAMETER)): form
        for key, (form, _) in own["facts"].items()
        if key.startswith(_PARAMETER)
    }
    trained = [name for name, form in forms.items() if not form.startswith("frozen")]
    model = {plain_name(k): Stored.full(v) for k, v in own["model"].items() if torch.is_tensor(v)}

    def others(state: dict[str, Any]) -> dict[str, Tensor]:
        """Return a rank's part of the parameters that are not in the model's state."""
        names = (name for name in trained if name not in model)
        return dict(zip(names, state["parameters"], strict=True)) | state.get("untrained", {})

    shapes = {name: _shape(form) for name, form in forms.items()}
    sharded = any(it.shape != shapes[name] for name, it in others(own).items())
    states = [own]
    for other, state in rest if sharded else ():
        file.check_archive(other, verify=True)
        states.append(state)
    held = list(map(others, states))
    for name in held[0]:
        parts = [it[name] for it in held]
        boxes = [it.get("layout", {}).get("boxes", {}).get(name) for it in states]
        boxes = boxes if all(boxes) else _stacked(shapes[name], parts)
        model[name] = Stored.of(shapes[name], parts[: len(boxes)], boxes)
    nodes = own.get("nodes") or _nodes(own)
    frozen, local = set(own.get("frozen", ())), set(own.get("untrained", ()))
    version, ties = snapshot.version(own, nodes), own.get("ties", {})
    return Saved(path, version, nodes, model, set(trained), frozen, local, ties)


def _shape(form: str) -> tuple[int, ...]:
    """Return the shape in a fact such as ``float32 of shape (2, 3)``."""
    return tuple(map(int, re.findall(r"\d+", form.partition("(")[2])))


def _stacked(shape: Sequence[int], parts: Sequence[Tensor]) -> list[Box | None]:
    """Return the boxes of shards that do not say where they lie: in turn, along one dimension."""
    cut = [k for k, size in enumerate(shape) if parts[0].shape[k] != size]
    if not cut:
        return [None]
    ends = list(accumulate((it.shape[cut[0]] for it in parts), initial=0))
    return [
        [(start, stop) if k == cut[0] else (0, size) for k, size in enumerate(parts[0].shape)]
        for start, stop in pairwise(ends)
        if start < shape[cut[0]]
    ]


def _nodes(own: dict[str, Any]) -> int:
    """Return the size of a job whose checkpoints give it only by a topology, such as torus:4x4."""
    spec = re.match(r"[\w-]+:(\d+(?:x\d+)*)(,|$)", own["facts"]["the topology"][0])
    named = math.prod(map(int, spec[1].split("x"))) if spec else 0
    return max(named, 1 + max([own["rank"], *own.get("company", ())]))
