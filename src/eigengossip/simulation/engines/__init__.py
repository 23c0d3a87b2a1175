"""What holds the nodes of a run and takes its steps."""
