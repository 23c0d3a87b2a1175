r"""One site of a job, under Lightning.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401 \\
    eigengossip launch --ranks 2 with_lightning.py OUT EPOCHS
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from torch import nn

from eigengossip.torch import GossipOptimizer


class Regression(lightning.LightningModule):
    """An MLP whose optimiser gossips."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x):
        """Return the loss."""
        return nn.functional.mse_loss(self.net(x), x.sum(1, keepdim=True).sin())

    def configure_optimizers(self):
        """Wrap the usual one."""
        local = torch.optim.AdamW(self.parameters(), 0.01)
        return GossipOptimizer(self, local, "ring:2", algorithm="diloco,every=3,delay=2")


epochs, site = int(sys.argv[2]), int(os.environ["EIGENGOSSIP_SITE"])
ranks, saved = int(os.environ.get("WORLD_SIZE", 1)), Path(sys.argv[1], f"site-{site}.ckpt")
torch.manual_seed(site)
# All sites must take equally many steps, whatever their number of ranks.
data = torch.utils.data.DataLoader(torch.randn(32 * ranks, 8), batch_size=16)
model = Regression()
trainer = lightning.Trainer(devices=ranks, max_epochs=epochs, barebones=True)
trainer.fit(model, data, ckpt_path=saved if saved.exists() else None)
trainer.save_checkpoint(saved)
(optimizer,) = trainer.optimizers
print(optimizer.stats)
optimizer.close()
