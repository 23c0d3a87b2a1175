"""Leave out the examples that need PyTorch where it is not installed."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("torch") else ["src/eigengossip/torch"]
