"""Jobs that stop and go on."""

import copy
import io
import os
import random
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
from jobs import outcomes, results
from sweeps import wait_until

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn = torch.nn

FIXTURE = Path(__file__).parents[1] / "fixtures" / "ranks-v1"


def build(rank, gossip="random-matching:3", algorithm="tracking", **options):
    torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)  # noqa: NPY002
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    local = torch.optim.Adam(model.parameters(), 0.1)
    optimizer = egt.GossipOptimizer(
        model, local, gossip, algorithm=algorithm, timeout=30, **options
    )
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def advance(optimizer, scheduler, steps):
    for _ in range(steps):
        noise = random.random() + np.random.rand()  # noqa: NPY002
        optimizer.zero_grad()
        (optimizer.model(torch.randn(5, 3)) - noise).square().mean().backward()
        optimizer.step()
        scheduler.step()
    values = {name: tensor.tolist() for name, tensor in optimizer.model.state_dict().items()}
    return values, optimizer.bytes_sent, optimizer.rounds


def job(folder, rank, **options):
    optimizer, scheduler = build(rank, **options)
    resumed = egt.load_checkpoint(folder, optimizer, scheduler=scheduler)
    while optimizer.rounds < 9:
        advance(optimizer, scheduler, 3)
        egt.save_checkpoint(folder, optimizer, scheduler=scheduler)
    return resumed, advance(optimizer, scheduler, 1)


CASES = [
    *(("one-peer-exp:3", "dsgd"), ("random-matching:3", "tracking"), ("base:3", "overlap")),
    *(("line:3", "choco,bits=4"), ("line:3", "exact-diffusion"), ("line:3", "local-sgd,every=3")),
    *(("line:3,local-steps=2", "overlap-bfloat16"), ("line:3", "relaysum")),
    ("one-peer-exp:3", "diloco,every=4,compress=int4,fragments=2,delay=3"),
    ("random-matching:3", "diloco,every=2,compress=top-k:0.2,delay=2"),
    ("line:3", "all-reduce,every=2,outer=mixed,compress=int8,delay=2"),
]


def test_the_state_dict_alone_resumes_to_the_same_bits():
    def work(rank):
        for case in CASES:
            optimizer, scheduler = build(rank, *case)
            advance(optimizer, scheduler, 5)
            torch.save([optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
            endings = []
            for pair in (optimizer, scheduler), (optimizer, scheduler), build(7, *case):
                if endings:
                    states = torch.load(io.BytesIO(file.getvalue()))
                    for part, state in zip(pair, states, strict=True):
                        part.load_state_dict(state)
                torch.manual_seed(rank), random.seed(0), np.random.seed(0)  # noqa: NPY002
                endings.append(advance(*pair, 4))
            assert endings[0] == endings[1] == endings[2], case
        return True

    assert all(results(work, 3))


def test_a_state_that_does_not_fit_is_refused_on_every_rank():
    def work(rank):
        optimizer, scheduler = build(rank)
        early = optimizer.state_dict()
        advance(optimizer, scheduler, 1)
        late, other = optimizer.state_dict(), build(rank, "line:3")[0].state_dict()
        for words, state in {
            "must save and load its own": late | {"gossip": late["gossip"] | {"rank": 0}},
            "round of the saved state is 1 on rank 0, but 0 on rank 1": early,
            "is of another job: the seed of the gossip is 0 now": other,
            "not the state of a GossipOptimizer": optimizer.optimizer.state_dict(),
            "later release": late | {"gossip": late["gossip"] | {"version": 99}},
        }.items():
            with pytest.raises(ValueError, match=words):
                optimizer.load_state_dict(state if rank == 1 else late)
        return advance(optimizer, scheduler, 1)[2]

    assert results(work, 3) == [2] * 3


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, [ending for _, ending in results(lambda rank: job(folder, rank), 3)]


# A save writes, renames into place, renames once all have, and removes what is outdated.
MOMENTS = {"write": (1, 0), "write again": (2, 3), "replace": (4, 6), "unlink": (2, 6)}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_kill_while_saving_costs_no_bit(moment, unbroken, tmp_path):
    calls, rounds = MOMENTS[moment]

    def doomed(rank):
        owner, name = (torch, "save") if "write" in moment else (Path, moment)
        original, left = getattr(owner, name), iter(range(calls - 1))

        def fatal(*arguments, **options):
            if next(left, None) is None:
                if owner is torch:
                    arguments[1].write(b"PK half a file")
                    arguments[1].flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        if rank == 1:
            setattr(owner, name, fatal)
        job(tmp_path, rank)

    errors = outcomes(doomed, 3)
    assert errors[1] is None
    assert isinstance(errors[0], egt.PeerError)
    assert results(lambda rank: job(tmp_path, rank), 3) == [(rounds, end) for end in unbroken[1]]
    assert sorted(path.stem for path in tmp_path.glob("*/*")) == ["round-6"] * 3 + ["round-9"] * 3


def flip_a_bit(path):
    weight = torch.load(path)["optimizer"]["gossip"]["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:500]),
        lambda path: torch.save({"version": 1, "others": {}, "code": print}, path),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_it(spoil, unbroken, tmp_path):
    def work(rank):
        with pytest.warns(UserWarning, match="round-9.pt is damaged.*goes on from round 6"):
            return job(tmp_path, rank)

    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    spoil(tmp_path / "rank-2" / "round-9.pt")
    assert results(work, 3) == [(6, ending) for ending in unbroken[1]]
    for path in (tmp_path / "rank-2").iterdir():
        spoil(path)
    assert ["is damaged" in str(e) for e in outcomes(lambda k: job(tmp_path, k), 3)] == [True] * 3
    assert (tmp_path / "rank-0" / "round-9.pt").exists()


def test_ranks_in_step_say_what_is_missing_or_misplaced(unbroken, tmp_path):
    for rank in range(3):
        shutil.copytree(unbroken[0] / f"rank-{rank}", tmp_path / f"host-{rank}" / f"rank-{rank}")
    for error in outcomes(lambda rank: job(tmp_path / f"host-{(rank + 1) % 3}", rank), 3):
        assert "has no checkpoint in" in str(error)
    (tmp_path / "host-2" / "rank-2" / "round-9.pt").unlink()
    for error in outcomes(lambda rank: job(tmp_path / f"host-{rank}", rank), 3):
        assert "Rank 2 lacks its part of the checkpoint of round 9" in str(error)


def test_a_model_that_is_not_finite_replaces_no_checkpoint(tmp_path):
    def work(rank):
        optimizer, _ = build(rank)
        egt.save_checkpoint(tmp_path, optimizer)
        optimizer.step()
        optimizer.model[0].weight.data[0, 0] = float("nan" if rank == 1 else 0)
        egt.save_checkpoint(tmp_path, optimizer)

    assert [type(error) for error in outcomes(work, 3)] == [FloatingPointError] * 3
    assert [path.name for path in tmp_path.glob("*/*")] == ["round-0.pt"] * 3


def test_a_folder_has_one_writer(tmp_path):
    def work(index):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        optimizer, scheduler = build(index, "isolated:1")
        egt.load_checkpoint(tmp_path, optimizer)
        (tmp_path / f"loaded-{index}").touch()  # or the second would rightly resume the first
        advance(optimizer, scheduler, 1 + index)
        wait_until(lambda: list(tmp_path.glob("*/*.pt" if index else "loaded-1")))
        egt.save_checkpoint(tmp_path, optimizer)

    first, second = outcomes(work, 2)
    assert first is None
    assert "Another job writes its checkpoints" in str(second)
    assert [path.name for path in tmp_path.glob("*/*")] == ["round-1.pt"]


@pytest.mark.parametrize("places", [[0, 1, 2], [2, 0, 1]], ids=["in place", "on other hosts"])
def test_survivors_resume_from_the_latest_progress(places, tmp_path):
    def work(rank, host, end):
        warnings.simplefilter("ignore", egt.PeerWarning)
        optimizer, scheduler = build(rank, "ring:3", "dsgd", survive=True)
        resumed = egt.load_checkpoint(tmp_path / str(host), optimizer)
        with optimizer.averaged():
            start = optimizer.model[3].weight.tolist()
        while optimizer.rounds < end:
            advance(optimizer, scheduler, 5)
            egt.save_checkpoint(tmp_path / str(host), optimizer)
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return resumed, start, optimizer.model[3].weight.tolist()

    _, *ended = results(lambda rank: work(rank, rank, 20), 3)
    for resumed, start, _ in results(lambda rank: work(rank, places[rank], 0), 3):
        assert resumed == 20
        low, high = np.sort([ending for *_, ending in ended], axis=0)
        np.testing.assert_allclose(start, np.clip(start, low, high), atol=1e-6)


def test_a_checkpoint_of_version_1_resumes(unbroken, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    found = results(lambda rank: job(tmp_path, rank), 3)
    for (resumed, (values, *counts)), (due, *due_counts) in zip(found, unbroken[1], strict=True):
        assert (resumed, counts) == (6, due_counts)
        if torch.__version__.startswith("2.13."):  # Others may draw other dropout masks.
            np.testing.assert_allclose(values["3.weight"], due["3.weight"], atol=1e-3)


def test_what_is_saved_can_be_loaded(tmp_path):
    def work(rank):
        optimizer, _ = build(rank, "isolated:1")
        cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: np.cos(t / 10))
        advance(optimizer, cosine, 2)
        egt.save_checkpoint(tmp_path, optimizer, scheduler=cosine)
        advance(optimizer, cosine, 1)
        cosine.note = Path("an object")
        with pytest.raises(ValueError, match="pathlib"):
            egt.save_checkpoint(tmp_path, optimizer, scheduler=cosine)
        return egt.load_checkpoint(tmp_path, optimizer, scheduler=cosine), cosine.get_last_lr()

    assert results(work, 1) == [(2, [0.1 * np.cos(0.2)])]


def test_other_groups_on_one_rank_change_none():
    def work(rank):
        optimizer, scheduler = build(rank)
        saved = copy.deepcopy(optimizer.state_dict())
        advance(optimizer, scheduler, 2)
        if rank == 1:
            saved["param_groups"] *= 2
        with pytest.raises(ValueError, match="groups"):
            optimizer.load_state_dict(saved)
        return optimizer.rounds

    assert results(work, 3) == [2, 2, 2]
