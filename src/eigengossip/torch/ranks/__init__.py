"""Real training: one node in each process, on ``torch.distributed``."""
