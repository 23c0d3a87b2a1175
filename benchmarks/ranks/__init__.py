"""The time and the memory that `GossipOptimizer` takes on one machine."""
