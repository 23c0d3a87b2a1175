r"""One site of a job, under Lightning.

EIGENGOSSIP_SITE=0 EIGENGOSSIP_SITES=127.0.0.1:29400,127.0.0.1:29401 \\
    eigengossip launch --ranks 2 with_lightning.py OUT EPOCHS
"""

import os
import sys

import lightning
import torch
from torch import nn

from eigengossip.torch import GossipCallback


class Regression(lightning.LightningModule):
    """An MLP."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x):
        """Return the loss."""
        return nn.functional.mse_loss(self.net(x), x.sum(1, keepdim=True).sin())

    def configure_optimizers(self):
        """Return the usual one."""
        return torch.optim.AdamW(self.parameters(), 0.01)


torch.manual_seed(0)  # Every site has the whole data set.
data = torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=16, shuffle=True)
site = GossipCallback("ring:2", algorithm="diloco,every=3,delay=2", folder=sys.argv[1])
trainer = lightning.Trainer(
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_epochs=int(sys.argv[2]),
    callbacks=[site],
    barebones=True,
)
trainer.fit(Regression(), data)  # Each site then holds the mean of all models.
optimizer = site.optimizer
print(optimizer.stats)
