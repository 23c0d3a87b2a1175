"""A pretrained model trains in full through a kill.

``python -m benchmarks.ranks.pretrained [MODEL]``.

Site 0 has two ranks under FSDP2, and site 1 is one process. The model is in bfloat16. Site 0 is
killed after a third of the steps, and started again. It takes 20 minutes on two cores.
"""

import json
import os
import signal
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from benchmarks.ranks.memory import (
    CONTEXT,
    DEVICE,
    forget_peak,
    memory,
    on_sites,
    planned_memory,
    wrapped,
)
from benchmarks.support.harness import print_table
from eigengossip.torch import load_checkpoint, save_checkpoint
from eigengossip.torch.models.hugging_face import Named

ALGORITHM = "diloco,every=8,outer-momentum=0.5,compress=int4,fragments=4,delay=2"
RANKS, STEPS, CONTEXT_LENGTH = [2, 1], 72, 32


def windows(tokenizer, package):
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)[:200_000]
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=DEVICE)
    return tokens.unfold(0, CONTEXT_LENGTH, CONTEXT_LENGTH)[:, None]


def train(name, folder, killed, ranks, site, rank, port):
    tokenizer = AutoTokenizer.from_pretrained(name)
    own, held_out = windows(tokenizer, ("asyncio", "email")[site]), windows(tokenizer, "unittest")
    before = memory("VmRSS")
    forget_peak()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE).train()
    for module in (*model.model.layers, model) if ranks[site] > 1 else ():
        fully_shard(module, mesh=init_device_mesh(DEVICE.type, (ranks[site],)))

    @torch.no_grad()
    def loss():
        return torch.stack([model(it, labels=it).loss for it in held_out[::40]]).mean().item()

    local, first = torch.optim.AdamW(model.parameters(), 5e-5), loss()
    options = {"survive": True, "timeout": 60}
    optimizer = wrapped(model, local, ranks, site, port, ALGORITHM, **options)
    load_checkpoint(folder, optimizer)
    start = None
    while optimizer.rounds < STEPS:
        batch = own[(37 * optimizer.rounds + 401 * rank) % len(own)]
        model(batch, labels=batch).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        start = start or optimizer.rounds
        if optimizer.rounds % (STEPS // 4) == 0:
            save_checkpoint(folder, optimizer)
        if killed and optimizer.rounds == STEPS // 3:
            Path(folder, f"peak-{rank}").write_text(json.dumps(memory() - before))
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    error = optimizer.consensus_error()
    with optimizer.averaged():
        last = loss()
    optimizer.close()
    earlier = Path(folder, f"peak-{rank}")
    peak = max(memory() - before, 0 if site else json.loads(earlier.read_text()))
    return model.num_parameters(), peak, start, first, last, error


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:

        def run(site, *, killed=False):
            return on_sites(partial(train, name, folder, killed), RANKS, [site], port=24000)

        plain = pool.submit(run, 1)
        with suppress(BrokenProcessPool):
            run(0, killed=True)
        found = run(0) + plain.result()

    def row(label, ranks, size, peak, start, first, last, error):
        due = planned_memory(size, "ring:2", ALGORITHM, ranks, Named(name).layout())
        losses = f"{first:.3f} to {last:.3f}"
        return label, f"{peak / 1e9:.2f}", f"{due / 1e9:.2f}", start, losses, f"{error:.3g}"

    header = "", "Peak, GB", "Plan, GB", "First round", "Held-out loss", "Consensus error"
    labels = ("FSDP2, rank 0", 2), ("FSDP2, rank 1", 2), ("Plain", 1)
    print_table(header, (row(*label, *it) for label, it in zip(labels, found, strict=True)))


if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["__main__", "torch._dynamo"])
    main(*sys.argv[1:])
