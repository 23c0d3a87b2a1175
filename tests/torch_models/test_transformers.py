"""Models and data sets of Transformers, with no glue, and corpora of any size."""

import json

import numpy as np
import pytest
from jobs import results
from numpy.testing import assert_allclose

import eigengossip as eg
from eigengossip.cli import main

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
transformers = pytest.importorskip("transformers")

WORDS = ["<end>", "ash", "elm", "oak", "yew"]
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 16, "vocab_size": 256}
SHORT = {"algorithm": "diloco,every=2", "rounds": 4, "step_size": 0.01, "evaluations": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama with a tokenizer of words, and a corpus in which those take turns."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    path = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(path / "model")
    words = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(path / "model")
    (path / "trees.jsonl").write_text((json.dumps({"text": "ash elm oak yew"}) + "\n") * 60)
    return path


def test_a_name_a_module_and_each_kind_of_data_give_one_run(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    problems = [
        egt.problem(f"hf:{folder / 'model'}", folder / "trees.jsonl", context=5),
        egt.problem(model, [{"text": "ash elm oak yew"}] * 60, context=5),
        egt.problem(model, [{"input_ids": [1, 2, 3, 4, 0]}] * 60, context=5),
    ]
    first, *others = (eg.simulate("ring:3", it, **SHORT).runs[0].curve for it in problems)
    window = torch.tensor([[1, 2, 3, 4, 0, 1]])
    assert first.test_loss[0] == pytest.approx(model(window, labels=window).loss.item(), 1e-5)
    assert first.test_loss[-1] < first.test_loss[0] - 0.1
    assert_allclose(others, [first, first], atol=1e-6)


def test_labels_and_padding_count_as_transformers_counts_them(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    example = {"input_ids": [1, 2, 3, 4, 0], "attention_mask": [1, 1, 1, 1, 0]}
    example["labels"] = [-100, -100, 3, 4, -100]
    (run,) = eg.simulate("ring:3", egt.problem(model, [example] * 20), **SHORT).runs
    due = model(**{key: torch.tensor([it]) for key, it in example.items()}).loss
    assert run.curve.train_loss[0] == pytest.approx(due.item(), 1e-5)


def test_real_ranks_train_it_as_the_simulator_does(folder):
    def problem():
        return egt.problem(f"hf:{folder / 'model'}", folder / "trees.jsonl", context=5)

    (due,) = eg.simulate("ring:2", problem(), **SHORT).runs
    for run in results(lambda _: egt.train("ring:2", problem(), **SHORT), 2):
        assert_allclose(run.curve.test_loss, due.curve.test_loss, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "sizes", "due"),  # as Llama 7B and distilgpt2 have
    [
        ("LlamaConfig", {"dtype": "bfloat16"}, 6_738_415_616),
        ("GPT2Config", {"n_layer": 6}, 81_912_576),
    ],
)
def test_a_plan_takes_a_large_models_size_from_its_configuration(
    kind, sizes, due, tmp_path, capsys
):
    getattr(transformers, kind)(**sizes).save_pretrained(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(
            ["plan", "2", "--model", f"hf:{tmp_path / 'config.json'}", "--compute", "2s", "--json"]
        )
    assert stop.value.code == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == due
    assert f"numbers of {16 if 'dtype' in sizes else 32} bits" in " ".join(plan["notes"])
    assert all(it["loss_gap"] >= 0 <= it["loss_gap_error"] for it in plan["candidates"])


def test_what_cannot_be_loaded_or_fed_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="Cannot load"):
        egt.problem(f"hf:{tmp_path}")
    np.save(tmp_path / "tokens.npy", np.arange(300))
    with pytest.raises(ValueError, match="tokens up to 299, and the model knows 256"):
        egt.problem(f"hf:{folder / 'model'}", tmp_path / "tokens.npy")


def test_a_corpus_that_stays_in_its_file_gives_the_same_run(tmp_path, monkeypatch):
    from eigengossip.torch.data import windows

    np.save(path := tmp_path / "tokens.npy", np.random.default_rng(0).integers(300, size=2000))
    held = egt.gpt(path, layers=1, width=8, context=4)
    monkeypatch.setattr(windows, "MOST_HELD_BYTES", 0)
    mapped = egt.gpt(path, layers=1, width=8, context=4)
    assert mapped.data.train.held is None
    assert_allclose(*(eg.simulate("ring:3", it, **SHORT).runs[0].curve for it in (held, mapped)))


def test_an_evaluation_of_tokens_does_not_grow_with_the_corpus():
    def cost(count):
        tokens = torch.arange(count * 33).view(count, 33) * 7 % 32000
        data = torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])
        model = torch.nn.Sequential(torch.nn.Embedding(32000, 2), torch.nn.Linear(2, 32000))
        return egt.problem(model, data).evaluation_cost()

    assert cost(800) == cost(3200)
