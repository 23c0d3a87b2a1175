"""Plans beside sweeps and real sites."""
