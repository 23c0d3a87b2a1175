"""From the links of a network to the fastest way to train on it."""
