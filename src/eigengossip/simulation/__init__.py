"""Training on one machine as if on many."""
