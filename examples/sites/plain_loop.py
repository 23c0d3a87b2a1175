r"""One site of a job, as one process, or as several with DDP or FSDP2.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401 \\
    eigengossip launch --ranks 2 plain_loop.py OUT STEPS [fsdp]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from eigengossip.torch import GossipOptimizer, join, load_checkpoint, save_checkpoint

out, steps, site = sys.argv[1], int(sys.argv[2]), int(os.environ["EIGENGOSSIP_SITE"])
join()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
if "fsdp" in sys.argv[3:]:
    fully_shard(model)
else:
    model = nn.parallel.DistributedDataParallel(model)
local = torch.optim.AdamW(model.parameters(), 0.01)
optimizer = GossipOptimizer(model, local, "ring:2", algorithm="diloco,every=3,delay=2")

torch.manual_seed(1000 * site + dist.get_rank())  # Each rank has its own data.
for _ in range(load_checkpoint(out, optimizer), steps):
    x = torch.randn(16, 8)
    nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
save_checkpoint(out, optimizer)
print(optimizer.stats)
optimizer.close()
