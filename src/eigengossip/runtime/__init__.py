"""Training on real ranks. It imports neither the simulator nor Numba."""
