"""Checkpoints of a whole job, which stay whole whenever and wherever it is killed."""
