"""What the nodes minimise: data sets, their partition, and the models."""
