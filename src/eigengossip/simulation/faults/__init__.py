"""Nodes that leave, return and lag in a simulation, by the rules of real sites that survive."""
