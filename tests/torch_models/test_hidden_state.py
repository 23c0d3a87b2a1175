"""State that a model keeps outside its parameters and buffers."""

import pytest
import torch
from torch import nn

import eigengossip as eg
import eigengossip.torch as egt


class Keeping(nn.Linear):
    def __init__(self, start, update, buffer=False):
        super().__init__(64, 10)
        self.update = update
        if buffer:
            self.register_buffer("kept", start)
        else:
            self.kept = start

    def forward(self, x):
        outputs = nn.functional.dropout(super().forward(x.flatten(1)), 0.5, self.training)
        self.kept = self.update(self.kept, outputs)
        return outputs


def running_mean(kept, outputs):
    return 0.9 * kept + 0.1 * outputs.detach().mean(0)


@pytest.mark.parametrize(
    ("start", "update"),
    [
        (0, lambda kept, _: kept + 1),
        (1.0, lambda kept, _: kept / 2),
        (torch.zeros(10), running_mean),
    ],
)
def test_state_that_nodes_would_share_is_refused(start, update):
    with pytest.raises(ValueError, match=r"Keeping\.kept changes.*register_buffer"):
        egt.problem(nn.Sequential(Keeping(start, update)), "digits")


@pytest.mark.parametrize(
    "arguments",
    [
        (None, lambda kept, _: torch.arange(3) if kept is None else kept),
        (None, lambda _, outputs: outputs),
        (torch.zeros(10), running_mean, True),
    ],
    ids=["a cache", "the last outputs", "a buffer"],
)
def test_what_is_no_shared_state_trains(arguments):
    problem = egt.problem(lambda: Keeping(*arguments), "digits")
    assert eg.simulate("ring:3", problem, rounds=2, step_size=0.1).summary()[0].status == "ok"
