"""Examples for a network."""
