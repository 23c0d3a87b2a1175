"""Train a small network on handwritten digits, with gossip in place of DistributedDataParallel.

    torchrun --nproc-per-node 4 --max-restarts 3 examples/gossip_training.py one-peer-exp:4 out

The first argument is any topology with a node for each rank, or a plan. If the job is killed, it
goes on from the checkpoint in the folder, and ends with the same bits.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from eigengossip.torch import GossipOptimizer, join, load_checkpoint, save_checkpoint

STEPS, BATCH_SIZE, HELD_OUT = 300, 16, 360
topology, folder = sys.argv[1], Path(sys.argv[2])

device = join("cuda" if torch.cuda.is_available() else "cpu")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

pixels, digits = load_digits(return_X_y=True)
inputs = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
labels = torch.tensor(digits, device=device)
own = torch.arange(HELD_OUT + rank, len(inputs), ranks)

layers = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
model = nn.Sequential(*layers).to(device)
optimizer = GossipOptimizer(model, torch.optim.AdamW(model.parameters(), lr=0.01), topology)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(load_checkpoint(folder, optimizer, scheduler=scheduler), STEPS):
    batch = own[torch.randint(len(own), (BATCH_SIZE,))]
    nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if (step + 1) % 50 == 0:
        save_checkpoint(folder, optimizer, scheduler=scheduler)

disagreement = optimizer.consensus_error()
with optimizer.averaged(), torch.no_grad():  # Every rank enters.
    if rank == 0:
        guesses = model.eval()(inputs[:HELD_OUT]).argmax(1)
        print(f"Accuracy of the mean model: {(guesses == labels[:HELD_OUT]).float().mean():.1%}")
        print(f"Consensus error {disagreement:.2g}; {optimizer.bytes_sent / 1e6:.1f} MB sent")
        torch.save(model.state_dict(), folder / "model.pt")
dist.destroy_process_group()
