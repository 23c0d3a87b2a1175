"""Grids of runs, and where they are executed."""
