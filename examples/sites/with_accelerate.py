r"""One site of a job, under Accelerate.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401 \\
    eigengossip launch --ranks 2 with_accelerate.py OUT STEPS
"""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from eigengossip.torch import GossipOptimizer

steps, site = int(sys.argv[2]), int(os.environ["EIGENGOSSIP_SITE"])
out = Path(sys.argv[1], f"site-{site}")
accelerator = Accelerator(cpu=not torch.cuda.is_available())  # This starts the process group.
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
local = torch.optim.AdamW(model.parameters(), 0.01)
optimizer = GossipOptimizer(model, local, "ring:2", algorithm="diloco,every=3,delay=2")
model, prepared = accelerator.prepare(model, optimizer)

torch.manual_seed(1000 * site + accelerator.process_index)
if out.exists():
    accelerator.load_state(str(out))
for _ in range(optimizer.rounds, steps):
    x = torch.randn(16, 8, device=accelerator.device)
    accelerator.backward(nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin()))
    prepared.step()
    prepared.zero_grad()
accelerator.save_state(str(out))
accelerator.print(optimizer.stats)
optimizer.close()
