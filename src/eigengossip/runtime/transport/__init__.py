"""Moving tensors between nodes."""
