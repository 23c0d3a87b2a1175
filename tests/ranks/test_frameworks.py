"""The examples for sites, each on a site of two ranks and a site of one, stopped and resumed."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from jobs import FSDP, on_sites

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples" / "sites"


def small_model(folder):
    import transformers

    tokens = {"vocab_size": 384, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(n_positions=64, n_embd=16, n_layer=1, n_head=2, **tokens)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)


@pytest.mark.parametrize(
    ("script", "needs", "lengths"),
    [
        ("plain_loop", "torch", (4, 8)),
        ("with_accelerate", "accelerate", (4, 8)),
        ("with_lightning", "lightning", (2, 4)),
        ("finetune_lora", "peft", (6, 12)),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(script, needs, lengths, tmp_path):
    if not find_spec(needs):
        pytest.skip(f"{needs} is not installed")

    def work(site, rank, sites):
        def whole(p):
            return (p.full_tensor() if hasattr(p, "full_tensor") else p).detach()

        os.environ |= {"EIGENGOSSIP_SITE": str(site), "EIGENGOSSIP_SITES": ",".join(sites)}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if site == 0:
            launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
            os.environ |= {key: str(value) for key, value in launched.items()}
            os.environ["TORCHELASTIC_RUN_ID"] = "test"
        more = [FSDP] * (site == 0) if script == "plain_loop" else []
        if needs == "peft":
            more = [str(model := tmp_path / f"model-{site}")]
            small_model(model)  # Only the first rank of a site writes it.
            if site == 0:
                torch.distributed.barrier()
        endings = []
        for out, length in ("broken", lengths[0]), ("broken", lengths[1]), ("whole", lengths[1]):
            sys.argv = [script, str(tmp_path / out), str(length), *more]
            optimizer = runpy.run_path(str(EXAMPLES / f"{script}.py"))["optimizer"]
            trained = [whole(p) for group in optimizer.param_groups for p in group["params"]]
            endings.append((optimizer.rounds, torch.cat([p.flatten() for p in trained]).tolist()))
            if site == 0:
                torch.distributed.barrier()
        return endings, optimizer.bytes_sent

    first, second, other = found = on_sites(work, [2, 1])
    for (stopped, resumed, unbroken), _ in found:
        assert stopped[0] < resumed[0]
        assert resumed == unbroken
    assert first[0] == second[0]
    assert (first[0] == other[0]) == (needs in ("lightning", "peft"))  # These end with the mean.
    assert first[1] == other[1] > 0 == second[1]


def test_the_tutorials_script_trains_with_a_tokenizer_that_cannot_pad(tmp_path):
    transformers = pytest.importorskip("transformers")
    small_model(model := tmp_path / "model")
    letters = {letter: k for k, letter in enumerate("abcdefgh")}
    tokenizer = transformers.GPT2Tokenizer(vocab=letters, merges=[])
    assert tokenizer.pad_token is None
    tokenizer.save_pretrained(model)
    (text := tmp_path / "text.txt").write_text(200 * "abcdefgh")

    def work(site, _, sites):
        os.environ |= {"EIGENGOSSIP_SITE": str(site), "EIGENGOSSIP_SITES": ",".join(sites)}
        flags = f"--output_dir={tmp_path / str(site)}", "--max_steps=40", "--learning_rate=0.03"
        sys.argv = ["pretrain", str(model), str(text), *flags, "--context=12", "--use_cpu"]
        runpy.run_path(str(EXAMPLES / "pretrain.py"))

    on_sites(work, [1, 1])
    row = torch.arange(12)[None] % 8
    ends = [transformers.GPT2LMHeadModel.from_pretrained(tmp_path / site) for site in "01"]
    first, second = (it(row, labels=row).loss.item() for it in ends)
    assert first == second < 1
