"""One model from the checkpoints of a job's sites, with none of them running."""
