"""Checkpoints of a whole job, which stay usable whenever and wherever it is killed."""
