"""Run each from the root of the checkout, as ``python -m benchmarks.simulation.kernel``."""
