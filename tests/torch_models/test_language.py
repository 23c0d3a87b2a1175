"""Text, the built-in transformer, and the commands that train it."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import results
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.cli import main
from eigengossip.problems.data import text

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")

SMALL = {"layers": 1, "width": 16, "heads": 2, "context": 8}
MODEL = "gpt,layers=1,width=16,heads=2,context=8"


@pytest.fixture(scope="module")
def bytes_file(tmp_path_factory):
    """Bytes in no valid encoding, each followed by one of two others."""
    steps = np.random.default_rng(0).choice([1, 7], 4000)
    path = tmp_path_factory.mktemp("text") / "bytes.txt"
    path.write_bytes((steps.cumsum() % 255 + 1).astype(np.uint8).tobytes())
    return path


@given(st.binary(min_size=17, max_size=200), st.integers(1, 8))
def test_windows_cover_the_text_and_each_target_is_the_next_byte(content, context):
    from eigengossip.torch.data.windows import Windows

    windows = Windows([np.frombuffer(content, np.uint8)], context)
    inputs, targets = (windows.stacked(shift, np.uint8) for shift in (0, 1))
    assert_allclose([windows[k] for k in range(len(windows))], np.stack([inputs, targets], 1))
    assert inputs.tobytes() == content[: inputs.size]
    assert targets.tobytes() == content[1 : inputs.size + 1]
    assert len(content) - inputs.size <= context


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    for name, content in {
        "b.txt": b"2",
        "a.md": b"1",
        "c/d": b"4",
        ".git/x": b"no",
        ".x": b"no",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"3"))
    assert text.read_corpus(tmp_path).runs[0].tobytes() == b"1234"


def test_text_that_is_missing_or_short_is_refused(tmp_path):
    path = tmp_path / "text"
    with pytest.raises(FileNotFoundError, match="give a corpus"):
        egt.gpt(path)
    with pytest.raises(ValueError, match="is empty"):
        egt.gpt(tmp_path)
    for content, words in (b"", "is empty"), (16 * b"a", "has 16 bytes.*need 17"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            egt.gpt(path, **SMALL)
    path.write_bytes(17 * b"\xff")
    assert eg.simulate("ring:3", egt.gpt(path, **SMALL), rounds=2, step_size=0.1).complete


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("gpt,width=30", "4 heads cannot share"),
        ("gpt,depth=3", "Unknown option of gpt"),
        ("gpt,layers=0", "layers must be a whole number"),
        ("mlp,width=3", "has no options"),
    ],
)
def test_a_bad_shape_is_refused(model, words):
    with pytest.raises(ValueError, match=words):
        eg.load_experiment(topologies="ring:4", model=model)
    with pytest.raises(MemoryError, match="use a smaller one"):
        egt.gpt(layers=1000, width=2**16)


def test_no_byte_sees_a_later_one(bytes_file):
    module = egt.gpt(bytes_file, **SMALL).factory.build(0, torch.empty(0))
    first = torch.arange(8)[None]
    second = torch.where(first == 5, 99, first)
    assert (module(first) != module(second)).any(-1).tolist() == [[False] * 5 + [True] * 3]


def test_stacked_nodes_have_the_gradients_and_the_test_loss_of_plain_pytorch(bytes_file):
    problem = egt.gpt(bytes_file, **SMALL)
    task = problem.task(4, 0, 9, np.dtype(float))
    x = task.start() + 0.1 * torch.randn(
        task.start().shape, generator=torch.Generator().manual_seed(0)
    )
    found, metrics, (module, _) = task.gradients(x, 0), task.measure(x, {}), task.node()
    assert task.method == "stacked"

    def loss(row, split, examples):
        torch.nn.utils.vector_to_parameters(row, module.parameters())
        inputs, targets = (torch.tensor(a[examples]).long() for a in (split.held, split.targets))
        return torch.nn.functional.cross_entropy(module(inputs).mT, targets)

    for row, examples, own in zip(x, task.minibatches(0, 1)["examples"][0], found, strict=True):
        due = torch.autograd.grad(
            loss(row, problem.data.train, examples), list(module.parameters())
        )
        assert_allclose(own, torch.cat([part.flatten() for part in due]), atol=1e-12)
    assert metrics.test_loss == pytest.approx(loss(x.mean(0), problem.data.test, ...).item())


def test_it_learns_down_to_the_entropy_of_the_text_and_no_further(bytes_file):
    options = {"rounds": 300, "batch_size": 8, "step_size": 0.02, "evaluations": 1}
    problem = egt.gpt(bytes_file, **SMALL, partition="iid")
    (run,) = eg.simulate("ring:4", problem, algorithm="diloco,every=5,outer=none", **options).runs
    assert run.curve.test_loss[0] == pytest.approx(math.log(256), abs=0.3)
    assert math.log(2) < run.curve.final.test_loss < 2


def test_a_skewed_partition_gives_each_node_its_own_stretch(bytes_file):
    shares = egt.gpt(bytes_file, **SMALL, partition="sorted").task(4, 0, 1, np.dtype(float)).shares
    assert all(shares.of(k).max() < shares.of(k + 1).min() for k in range(3))


def test_real_ranks_make_the_simulated_run(bytes_file):
    options = {
        "rounds": 12,
        "batch_size": 2,
        "step_size": 0.01,
        "dtype": "float64",
        "evaluations": 2,
    }
    options["algorithm"] = "diloco,every=4,compress=int4,fragments=2,delay=1"
    problem = egt.gpt(bytes_file, **SMALL)
    (due,) = eg.simulate("line:3", problem, **options).runs
    for run in results(lambda _: egt.train("line:3", problem, **options), 3):
        assert_allclose(
            [*run.curve, run.curve.test_loss], [*due.curve, due.curve.test_loss], 0, 1e-10
        )
        assert run.bytes_per_round == pytest.approx(due.bytes_per_round)


def test_a_plan_brings_its_model_and_its_algorithm(bytes_file, tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert stop.value.code == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    spec = "diloco,every=4,compress=top-k:0.5"
    flags = f"--model {MODEL} --data {bytes_file} --algorithm {spec} --batch-size 2"
    plan = run(f"plan 3 {flags} --rounds 8 --max-rounds 24 --local-steps 1 --seeds 1 -o . --json")
    assert {4} == {it["local_steps"] for it in plan["candidates"] if it["algorithm"] == spec}
    (row,) = run("simulate plan.json --json -o out")
    assert 0 < row["test_loss"] < 6
    assert eg.load_sweep("out").settings["model"] == MODEL
    assert Path("out/curves.png").exists()
