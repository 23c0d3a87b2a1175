"""Figures, drawn from results. Matplotlib is imported only when one is asked for."""
