"""Encrypted links between sites, over ZeroMQ. It knows nothing of training or PyTorch."""
