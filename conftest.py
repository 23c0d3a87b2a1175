"""Leave out the examples that need PyTorch where it is not installed."""

from importlib.util import find_spec

_NEED_TORCH = "torch", "runtime", "core/tensors.py"
collect_ignore = [] if find_spec("torch") else [f"src/eigengossip/{part}" for part in _NEED_TORCH]
