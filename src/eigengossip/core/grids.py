"""Grids of step sizes."""


def grid_around(scale: float, factors: tuple[float, ...]) -> list[float]:
    """Return the multiples of a scale, each rounded to one digit."""
    return sorted({float(f"{scale * factor:.0e}") for factor in factors})
