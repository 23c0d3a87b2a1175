"""What the benchmarks share: timing, emulated networks, and the peers' set-up."""
