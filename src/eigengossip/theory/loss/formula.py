"""The loss of a language model, from what an algorithm does on a noisy quadratic.

At its best learning rate, the part of the loss that training can remove is a power of the progress
times a power of the noise. That noise is the mean model's own, and what the nodes' disagreement
adds along flat and along sharp directions. ``benchmarks/loss/fit.py`` fits the constants, each of
which is linear in the `traits` of a job. All functions take one job, or arrays of many.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from eigengossip.theory.loss.quadratic import SHARP

#: The largest model that was trained for the fit, and the steps of most of its runs.
PARAMETERS, ROUNDS = 3_300_000, 2000
# The parameters of the smallest and the largest model on a CPU, and of the smallest published one.
_SMALLEST, _SMALL, _PUBLISHED = 20_000, 130_000, 150_000_000
_TOKENS_A_PARAMETER, _TOKENS_A_STEP = 20, 2**20
# For each factor of ten. The runs that were left out need less, but few of them lie far away.
_WIDENING = 0.5


class Dynamics(NamedTuple):
    """What the formula knows of a way to train.

    Attributes
    ----------
    flat_error, sharp_error, flat_mean, sharp_mean
        A `Quadratic`'s consensus error and the variance of its mean, at the two curvatures.
    normalises
        Whether each node's optimiser scales its own noisy gradient, which DDP's does not.
    outer_gain, outer_memory, anneals
        The factor by which the outer step lengthens steady progress, the steps that it remembers,
        and whether it forgets them as the learning rate falls.
    codec_lag
        The steps by which what a codec leaves out comes late.
    """

    nodes: Any
    muon: Any
    flat_error: Any
    sharp_error: Any
    flat_mean: Any
    sharp_mean: Any
    normalises: Any
    outer_gain: Any
    outer_memory: Any
    anneals: Any
    codec_lag: Any


@cache
def fitted() -> dict[str, Any]:
    """Return the constants' ``weights``, those of the ``error``, and the ``jobs`` measured."""
    return dict(json.loads(files(__package__).joinpath("fitted.json").read_text("utf-8")))


def usual_rounds(parameters: Any) -> Any:
    """Return the steps of 20 tokens a parameter, at a million tokens a step, or else 2,000."""
    return np.maximum(ROUNDS, _TOKENS_A_PARAMETER * parameters / _TOKENS_A_STEP)


def traits(parameters: Any, muon: Any) -> dict[str, Any]:
    """Return what the constants depend on. With AdamW at 3.3M, only ``base`` counts."""
    size = np.log(parameters / PARAMETERS)
    small = (size / np.log(_SMALL / PARAMETERS)).clip(0, 1)
    tiny = _SMALLEST / np.maximum(parameters, _SMALLEST)  # Such a model soon has learnt all it can.
    large = (size / np.log(_PUBLISHED / PARAMETERS)).clip(0)
    of_size = {
        "small": small,
        "tiny": tiny,
        "large": large.clip(0, 1),
        "larger": (large - 1).clip(0),
    }
    of_muon = {f"muon {key}": muon * of_size[key] for key in ("small", "large")}
    return {"base": 1.0, "muon": 1.0 * muon, **of_size, **of_muon}


def constants(weights: Mapping[str, Mapping[str, float]], of: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a job with some traits."""
    return {name: sum(it * of[key] for key, it in own.items()) for name, own in weights.items()}


def disagreement(c: Mapping[str, Any], run: Dynamics) -> Any:
    """Return the noise that comes of the nodes' differing, where one node's own is 1."""
    sharp = _saturated(run.sharp_error, np.exp(c["most_sharp"]) / (2 * SHARP))
    sharp = sharp + np.exp(c["normalising"]) * run.normalises * (1 - 1 / run.nodes)
    sharp = sharp + np.exp(c["codec"]) * run.codec_lag
    return (run.nodes / 8) ** c["nodes_power"] * (
        np.exp(c["sharp"]) * (sharp / 5) ** c["sharp_power"] * run.outer_gain ** c["sharp_gain"]
        + np.exp(c["flat"])
        * (run.flat_error / 100) ** c["flat_power"]
        * run.outer_gain ** c["flat_gain"]
    )


def log_loss(c: Mapping[str, Any], run: Dynamics, rounds: Any, parameters: Any) -> Any:
    """Return the logarithm of the final loss, over that which no training would remove."""
    flat, sharp = (_saturated(it, np.exp(c["most_mean"])) for it in (run.flat_mean, run.sharp_mean))
    share = 1 / (1 + np.exp(-c["sharp_mean"]))
    # DDP could take as long a step as the outer one, so that gains nothing for the mean.
    of_mean = np.maximum(1, (flat + share * (sharp - flat)) / run.outer_gain ** c["gain_power"])
    noise = of_mean * (1 / run.nodes + np.exp(c["least_noise"]))
    # A larger model at its usual length behaves as that of 3.3M parameters does at its own.
    length = rounds / usual_rounds(parameters)
    late = np.exp(c["memory"] + c["annealing"] * run.anneals) * run.outer_memory / (length * ROUNDS)
    progress = length / (1 + late)
    noise = 8 * (noise + disagreement(c, run))
    return np.log1p(
        np.exp(c["scale"]) * noise ** c["noise_power"] / progress ** c["progress_power"]
    )


def distance(jobs: Any, parameters: Any, nodes: Any, rounds: Any) -> Any:
    """Return how many factors of ten lie between a job and the nearest of some others."""
    own = np.stack(np.broadcast_arrays(parameters, nodes, rounds), axis=-1)[..., None, :]
    return np.linalg.norm(np.log10(own / np.asarray(jobs, float)), axis=-1).min(axis=-1)


def standard_error(weights: Any, level: Any, gap: Any, away: Any) -> Any:
    """Return that of the ``gap`` between two `log_loss` near a ``level``, at some `distance`."""
    least, share = weights
    return (least * -np.expm1(-level) + share * np.abs(gap)) * (1 + _WIDENING * away)


def _saturated(value: Any, most: Any) -> Any:
    """Bound what grows without end on a quadratic, as an optimiser that scales its steps does."""
    return most - most / (1 + value / most)
