import numpy as np
import pytest
import twins
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.algorithms.step_schedules import step_schedule
from eigengossip.simulation.engines.fused import FusedEngine
from eigengossip.simulation.recipe import Recipe


@pytest.mark.parametrize("weight_decay", [0, 0.3])
@pytest.mark.parametrize(
    "schedule", ["constant", "cosine,warmup=4", "linear", "step", "inverse", lambda t: t % 3]
)
def test_the_fused_kernel_follows_the_stepwise_engine(schedule, weight_decay, train):
    task = eg.logistic(twins.blobs(), l2=0.05).task(6, 0, 2, np.dtype(float))
    expected = train(task, "ring:6", "dsgd", 0.3, 15, schedule, weight_decay=weight_decay)
    recipe = Recipe(
        eg.topology("ring:6"), 0.3, 15, schedule=step_schedule(schedule), weight_decay=weight_decay
    )
    fused = FusedEngine(task, recipe)
    sent = fused.advance(4) + fused.advance(11)
    assert_allclose(fused.parameters(), expected.parameters(), atol=1e-12)
    assert sent == 15 * expected.parameters()[0].nbytes


def test_weight_decay_moves_dsgd_as_a_penalty_does(train):
    def trained(l2, weight_decay):
        task = eg.ridge(twins.blobs(), l2=l2).task(4, 0, 1, np.dtype(float))
        return train(task, "ring:4", "dsgd", 0.1, 20, "cosine", weight_decay=weight_decay)

    assert_allclose(trained(0, 0.2).parameters(), trained(0.2, 0).parameters(), atol=1e-12)


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "inverse", "step"])
def test_a_run_of_one_round_or_within_its_warm_up_never_decays(name):
    assert step_schedule(name).factors(np.arange(1), 1).tolist() == [1]
    assert_allclose(step_schedule(f"{name},warmup=10").factors(np.arange(3), 3), [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosin", "did you mean cosine"),
        ("cosine,every=3", "option of cosine"),
        ("linear,warmup=-1", "warmup must be a whole number"),
        ("step,warmup=0.1", "warmup must be a whole number"),
        ("step,every=0", "every must be"),
        ("step,factor=2", "factor must be"),
        ("inverse,scale=0", "scale must be"),
        ("inverse,power=-1", "power must be"),
        (lambda t: 1 - t, "factor must be a number of at least 0, not -1"),
        (lambda t: None, "factor must be"),
    ],
)
def test_bad_schedules_are_refused(schedule, message):
    with pytest.raises(ValueError, match=message):
        step_schedule(schedule).factors(np.arange(5), 5)
