"""Asking a running job how it is doing. None of this needs PyTorch."""
