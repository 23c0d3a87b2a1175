"""Leave out the docstring examples of modules whose optional dependency is not installed."""

from importlib.util import find_spec

_NEEDED_BY = {
    "torch": ["torch", "runtime", "core/tensors.py"],
    "lightning": ["torch/frameworks/lightning.py"],
    "transformers": ["torch/frameworks/trainer.py"],
}
collect_ignore = [
    f"src/eigengossip/{part}"
    for package, parts in _NEEDED_BY.items()
    if not find_spec(package)
    for part in parts
]
