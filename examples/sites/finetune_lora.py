r"""One site of a job that fine-tunes a language model with Trainer and LoRA.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401,127.0.0.1:29402 \\
    python finetune_lora.py OUT [STEPS [MODEL]]
"""

import os
import sys
import sysconfig
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from eigengossip.torch import GossipTrainer

folder, steps, name = *sys.argv[1:], *["60", "distilbert/distilgpt2"][len(sys.argv) - 2 :]
site, sites = int(os.environ["EIGENGOSSIP_SITE"]), os.environ["EIGENGOSSIP_SITES"].split(",")
out, tokenizer = Path(folder), AutoTokenizer.from_pretrained(name)


def windows(package):
    """Return examples of 64 tokens from the start of a package of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)[:200_000]
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, 64, 64)
    return [{"input_ids": row, "labels": row} for row in tokens]


arguments = TrainingArguments(  # This starts the site's process group, if it has several ranks.
    out,
    max_steps=int(steps),
    per_device_train_batch_size=2,
    learning_rate=0.002,
    lr_scheduler_type="constant",
    eval_on_start=True,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
    disable_tqdm=True,
)
torch.manual_seed(0)
lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
trainer = GossipTrainer(
    model,
    arguments,
    train_dataset=windows("asyncio") + windows("email") + windows("logging"),
    eval_dataset=windows("unittest")[::50],
    gossip=f"ring:{len(sites)}",
    algorithm="diloco,every=5,compress=int8,delay=2",
)
trainer.train()  # Each site then holds the mean of all adapters.
trainer.save_model(str(out / "adapter"))
before = next(log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
after, optimizer = trainer.evaluate()["eval_loss"], trainer.gossip_optimizer
print(f"Site {site}: held-out loss {before:.2f} -> {after:.2f}; {optimizer.stats}")
