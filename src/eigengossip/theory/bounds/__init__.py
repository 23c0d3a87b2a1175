"""The paper's bounds and rates."""
