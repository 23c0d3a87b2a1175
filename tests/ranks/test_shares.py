"""Shards and rows against an array of indices, and a user's rule without copies."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import results

import eigengossip as eg

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")

from eigengossip.runtime.row import TensorRow  # noqa: E402
from eigengossip.runtime.shards.share import Share  # noqa: E402

SHAPES = st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=1, max_size=4)


def two_up_to(most):
    return st.lists(st.integers(0, most), min_size=2, max_size=2).map(sorted)


@given(SHAPES, st.data())
def test_a_share_finds_its_columns(shapes, data):
    boxes = [[data.draw(two_up_to(size)) for size in shape] or None for shape in shapes]
    row = torch.arange(sum(sizes := list(map(math.prod, shapes))))
    held = torch.cat(
        [
            part.view(shape)[tuple(slice(*it) for it in box or ())].flatten()
            for part, shape, box in zip(row.split(sizes), shapes, boxes, strict=True)
        ]
    )
    share, columns = Share.of(shapes, boxes), slice(*data.draw(two_up_to(len(row))))
    due = held[(columns.start <= held) & (held < columns.stop)].tolist()
    assert share.width == len(held)
    assert held[share.span(columns)].tolist() == due
    assert share.extract(columns, row[None, columns])[0].tolist() == due


@given(SHAPES, st.data())
def test_a_row_reads_writes_and_adds_in_any_memory_order(shapes, data):
    tensors = [
        torch.rand(shape[::-1]).permute(*range(len(shape))[::-1]) if shape else torch.rand(())
        for shape in shapes
    ]
    dense, row = torch.cat([it.flatten() for it in tensors])[None], TensorRow(tensors)
    columns = slice(*data.draw(two_up_to(dense.shape[1])))
    assert torch.equal(row.read(columns), dense[:, columns])
    row[columns] = dense[:, columns] = torch.rand_like(dense[:, columns])
    row.add(columns, dense[:, columns])
    dense[:, columns] *= 2
    assert torch.equal(torch.cat([it.flatten() for it in tensors]), dense[0])


class Plain(eg.Algorithm):
    def step(self, x, gradient, state, now):
        return now.mix(now.descend(x, gradient)), state


class Rarely(eg.Algorithm):
    def start(self, x):
        return {"last": 1 * x}

    def step(self, x, gradient, state, now):
        x = now.descend(x, gradient)
        if now.index % 4 < 3 or x.shape[1] < 2:
            return x, state
        return now.mix(2 * x - state["last"]), {"last": x}


@pytest.mark.parametrize(
    "algorithm",
    [
        eg.algorithm(Plain(), every=4, outer="local", compress="int4"),
        Rarely(),
        *("choco,every=4", "relaysum,every=4", "overlap,every=4"),
    ],
    ids=lambda it: getattr(it, "name", it),
)
def test_a_local_step_allocates_nothing_of_the_models_size(algorithm):
    def work(rank):
        model = torch.nn.ParameterList([torch.zeros(50_000), torch.zeros(50_000)])
        groups = [{"params": [p], "lr": 0.1 * k} for k, p in enumerate(model, start=1)]
        optimizer = egt.GossipOptimizer(
            model, torch.optim.SGD(groups), "line:2", algorithm=algorithm
        )
        for p in model:
            p.grad = torch.full_like(p, rank + 1)
        for _ in range(5):
            optimizer.step()
        before = model[1][0].item()
        with torch.profiler.profile(profile_memory=True) as record:
            optimizer.step()
        assert model[1][0].item() == pytest.approx(before - 0.2 * (rank + 1))
        return max(event.cpu_memory_usage for event in record.events())

    assert max(results(work, 2)) < 10_000


def test_a_rule_sees_each_value_as_it_was_whenever_it_looks():
    class Late(eg.Algorithm):
        def step(self, x, gradient, state, now):
            moved = now.descend(x, gradient)
            mixed = now.mix(moved)
            self.kept = now.descend(mixed, gradient)
            return mixed, {"mixed": 1 * mixed, "moved": moved, "x": x, "gradient": gradient}

    def work(rank):
        model, rule = torch.nn.ParameterList([torch.ones(3)]), Late()
        local = torch.optim.SGD(model.parameters(), 0.1, 0.5, nesterov=True, foreach=True)
        optimizer = egt.GossipOptimizer(model, local, "line:2", algorithm=rule)
        model[0].grad = torch.full((3,), 2.0 * rank)
        optimizer.step()
        with pytest.raises(ValueError, match="keep it in the state"):
            rule.kept.sum()
        state = optimizer.state_dict()["gossip"]["algorithm"]
        return [model[0][0].item(), *(it[0, 0].item() for it in state.values())]

    np.testing.assert_allclose(results(work, 2), [[0.85, 0.85, 1, 1, 0], [0.85, 0.85, 0.7, 1, 2]])
