"""What a topology costs, worked out without training."""
