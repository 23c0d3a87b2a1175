r"""One site of a job that goes on training a language model on a text.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401 \
    python pretrain.py MODEL TEXT --output_dir out --max_steps 1000 [Trainer's other flags]
"""

import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, TrainingArguments

from eigengossip.torch import GossipTrainer

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--context", type=int, default=512)
arguments, given = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(given.model)
tokens = torch.tensor(tokenizer(given.text.read_text("utf-8"), verbose=False)["input_ids"])
rows = tokens.unfold(0, given.context, given.context)
sites = os.environ["EIGENGOSSIP_SITES"].split(",")

trainer = GossipTrainer(
    AutoModelForCausalLM.from_pretrained(given.model),
    arguments,
    train_dataset=torch.utils.data.StackDataset(input_ids=rows, labels=rows),
    data_collator=torch.utils.data.default_collate,  # Rows of one length need no padding.
    processing_class=tokenizer,
    gossip=f"ring:{len(sites)}",
    algorithm="diloco,every=25,outer-lr=1,outer-momentum=0.5,compress=int4,delay=5",
    survive=True,
)
trainer.train()
trainer.save_model()
